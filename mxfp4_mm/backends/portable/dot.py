"""Multiplies with no FP4 hardware. MXFP4 values are exact in bfloat16, so the product is a bf16 dot.

Triton's own emulation of tl.dot_scaled will not do: it reads scale byte 0 as zero, and lacks FP4 x FP4 on gfx942.
"""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import bfloat16_parts
from mxfp4_mm.backends.common.values import scale_values


@triton.jit
def weight_of(spread: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """With its sign in bit 31 and its magnitude in bits 24 to 22, a code reads as 2^-126 times its value."""
    value = (spread & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126 * scales
    # Nothing needs rounding, which takes several instructions on older AMD GPUs.
    return (value.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode_tile(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """[n, k], from codes [k / 2, n] and scales [n, k / 32]. One pair of shifts spreads four codes of a word."""
    N: tl.constexpr = exponents.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    even, odd = tl.split(codes.trans().reshape(N, GROUPS, 4, 2, 2).to(tl.uint32))
    low, high = tl.split(even | odd << 8)
    words = low | high << 16
    low = words << 2 & 0x01DC01DC | words << 8 & 0xFE23FE23
    high = words >> 6 & 0x01DC01DC | words & 0xFE23FE23
    pairs = tl.join(tl.join(low << 16, low), tl.join(high << 16, high))
    scales = scale_values(exponents)[:, :, None, None, None]
    return tl.join(weight_of(pairs << 4, scales), weight_of(pairs, scales)).reshape(N, 32 * GROUPS)


@triton.jit
def add_product(acc: tl.tensor, x: tl.tensor, weights: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.dot(weights, x.trans(), acc.trans()).trans() if PLAN.weights_first else tl.dot(x, weights.trans(), acc)


@triton.jit
def decoded_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """acc + x @ B."""
    weights = decode_tile(codes, exponents)
    if x.dtype == tl.float16:
        x, rest = bfloat16_parts(x)
        acc = add_product(acc, rest, weights, PLAN)
    return add_product(acc, x, weights, PLAN)
