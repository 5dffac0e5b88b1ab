"""The scaled MFMA's activation mode: A's codes and scales pass through LDS, from the lanes that loaded them."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.gfx950.convert import quantize_tile
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.lanes import read_parts, scale_layout
from mxfp4_mm.runtime.compat import batched_mfma_scaled


@gluon.constexpr_function
def a_codes_lds(row_bytes: int) -> Any:
    """The 16 rows that a wave reads at once lie in different banks."""
    return gl.SwizzledSharedLayout(16, max(1, 256 // row_bytes), min(16, row_bytes // 16), [1, 0])


@gluon.constexpr_function
def a_scales_lds(rows: int, groups: int) -> Any:
    """A word holds four scales that one lane needs, and the 64 words that a wave reads lie in 64 banks."""
    down, along = ([1 << bit for bit in range(size.bit_length() - 1)] for size in (rows, groups))
    low, high = [[0, group] for group in along[2:4] + along[:2]], [[0, group] for group in along[4:]]
    return gl.SharedLinearLayout(low + [[row, 0] for row in down] + high)


@gluon.jit
def round_to_mxfp4(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    return quantize_tile(asm_fence(loaded[0]), PLAN.convert, PLAN.warps)


@gluon.jit
def share_scaled(rounded: tl.tuple) -> tl.tuple:
    codes, exponents = rounded
    SCALES: tl.constexpr = a_scales_lds(exponents.shape[0], exponents.shape[1])
    codes_lds = gl.allocate_shared_memory(gl.uint8, codes.shape, a_codes_lds(codes.shape[1]), codes)
    return codes_lds, gl.allocate_shared_memory(gl.uint8, exponents.shape, SCALES, exponents)


@gluon.jit
def read_scaled(shared: tl.tuple, PARTS: tl.constexpr, MFMA: tl.constexpr) -> tl.tuple:
    CODES: tl.constexpr = gl.DotOperandLayout(0, MFMA, 16)
    AS_FP4: tl.constexpr = gl.to_linear_layout(CODES, [PARTS, shared[1].shape[0], shared[1].shape[1] * 16 // PARTS])
    return read_parts(shared[0], PARTS, CODES), read_parts(shared[1], PARTS, scale_layout(AS_FP4, 0))


@gluon.jit
def multiply_scaled(a: tl.tuple, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor) -> tl.tensor:
    FORMAT: tl.constexpr = "E2M1" if a[0].shape[2] == codes.shape[1] else "E4M3"
    return batched_mfma_scaled(a[0], a[1], FORMAT, codes, exponents, acc)


MXFP4 = {
    "b_type": gl.uint8,
    "round": round_to_mxfp4,
    "share": share_scaled,
    "read": read_scaled,
    "multiply": multiply_scaled,
}
