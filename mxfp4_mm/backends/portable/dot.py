"""Quantizes and multiplies with no FP4 hardware. MXFP4 values are exact in bfloat16, so the product is a bf16 dot.

Triton's own emulation of tl.dot_scaled will not do: it reads scale byte 0 as zero, and lacks FP4 x FP4 on gfx942.
"""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import amax_bits, amax_exponents, bfloat16_parts, mxfp8_exponents, split_pairs
from mxfp4_mm.backends.common.values import decode_nibbles, scale_values


@triton.jit
def round_tile(tile: tl.tensor) -> tl.tensor:
    """The values that a tile has in MXFP4."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = amax_exponents(amax_bits(x))[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    # A sum with 1.5 x 2^22 binades has E2M1's spacing, so float32 does the rounding. Nothing reaches 7 to saturate.
    shift = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    return (((scaled + shift) - shift) * scale_values(exponents)).to(tl.bfloat16).reshape(tile.shape)


@triton.jit
def decoded_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + x @ B, for a bfloat16 x and B's codes [k / 2, n] and scales [n, k / 32]."""
    scales = scale_values(exponents).trans()[:, None, :]
    scales = scales.broadcast_to(scales.shape[0], 16, scales.shape[2]).reshape(codes.shape)
    even, odd = split_pairs(x)
    acc = tl.dot(even, decode_nibbles(codes, scales).to(tl.bfloat16), acc)
    return tl.dot(odd, decode_nibbles(codes >> 4, scales).to(tl.bfloat16), acc)


@triton.jit
def software_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return decoded_dot(round_tile(x), codes, exponents, acc)


@triton.jit
def software_dot_8(
    x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Rounds x to its MXFP8 values, which bfloat16 holds."""
    groups = x.reshape(x.numel // 32, 32)
    scales = mxfp8_exponents(amax_bits(groups))[:, None]
    scaled = groups.to(tl.float32) * ((254 - scales) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, (127 - 6) << 23)  # E4M3's least is 2^-6.
    # A sum with 1.5 x 2^20 binades has E4M3's spacing, so float32 does the rounding.
    shift = (binade + ((20 << 23) + 0x400000)).to(tl.float32, bitcast=True)
    rounded = (((scaled + shift) - shift) * scale_values(scales)).to(tl.bfloat16)
    return decoded_dot(rounded.reshape(x.shape), codes, exponents, acc)


@triton.jit
def software_dot_16(
    x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    if x.dtype == tl.float16:
        x, low = bfloat16_parts(x)
        acc = decoded_dot(low, codes, exponents, acc)
    return decoded_dot(x, codes, exponents, acc)
