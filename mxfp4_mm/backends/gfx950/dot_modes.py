"""How the plain GEMM multiplies 8- and 16-bit activations on gfx950."""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import bfloat16_parts
from mxfp4_mm.backends.gfx950.mxfp8 import quantize_tile_8


@triton.jit
def quantized_dot_8(
    x: tl.tuple, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    return tl.dot_scaled(x[0], x[1], "e4m3", codes, exponents, "e2m1", acc)


@triton.jit
def scaled_dot_8(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return quantized_dot_8(quantize_tile_8(x, PLAN.warps), codes, exponents, acc, PLAN)


@triton.jit
def widened_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """With `fast_math`, a NaN scale is left to the convert. Triton's own check would triple the instructions."""
    if x.dtype == tl.float16:
        x, low = bfloat16_parts(x)
        acc = tl.dot_scaled(low, None, "bf16", codes, exponents, "e2m1", acc, fast_math=True)
    return tl.dot_scaled(x, None, "bf16", codes, exponents, "e2m1", acc, fast_math=True)
