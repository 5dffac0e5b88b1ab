"""Multiplies with no FP4 hardware. MXFP4 values are exact in bfloat16, so the product is a bf16 dot.

Triton's own emulation of tl.dot_scaled will not do: it reads scale byte 0 as zero, and lacks FP4 x FP4 on gfx942.
"""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import bfloat16_parts, split_pairs
from mxfp4_mm.backends.common.values import decode_nibbles, scale_values


@triton.jit
def decoded_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """acc + x @ B, for B's codes [k / 2, n] and scales [n, k / 32]: the even elements, then the odd ones."""
    groups = codes.trans().reshape(exponents.shape[0], exponents.shape[1], 16).to(tl.int32)
    scales, halves = scale_values(exponents)[:, :, None], split_pairs(x)
    for i in tl.static_range(2):
        values = decode_nibbles(groups << 28 - 4 * i, scales).to(tl.uint32, bitcast=True)
        # Nothing needs rounding, which takes several instructions on older AMD GPUs.
        weights = (values >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        weights, half = weights.reshape(codes.shape[1], codes.shape[0]).trans(), halves[i]
        if half.dtype == tl.float16:
            half, rest = bfloat16_parts(half)
            acc = tl.dot(rest, weights, acc)
        acc = tl.dot(half, weights, acc)
    return acc
