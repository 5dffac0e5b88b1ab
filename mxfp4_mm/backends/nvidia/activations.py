"""Loads a thread's elements of A, in pairs, and rounds them: to FP8 for tensor cores that have it, or within bf16.

In FP8, a warp takes a span of 512 elements of a row, and takes one power of two, the factor, out of it. With 4 bits the
elements become E5M2, which holds the MXFP4 values exactly. With 8 bits they are rounded to E4M3, under the least factor
that does not saturate.

A span is wide if its factor is too large, or if its MXFP4 scales lie too far apart for E5M2. In place of the factor's
float32 it then has a word with some of the WIDE bits set, from which `group_factor` gives a factor for each group.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.ptx import (
    Pairs,
    Words,
    as_bits,
    as_float,
    compute,
    divide,
    from_lane_xor,
    load_global,
    permute_bytes,
    reduce_warp,
    special_register,
)
from mxfp4_mm.backends.nvidia.values import (
    BOTH_EXPONENTS,
    GREATEST_SHIFT,
    LEAST_SHIFT,
    halves_on_grid,
    pair_amax,
    pair_fma,
    pair_max,
    pair_of_scale,
    pair_product,
    paired_as_spread,
    round_to_odd,
    scale_exponent,
    widen_pair,
)

NAN_BITS = gl.constexpr(0x7FC00000)
INFINITE_BF16 = gl.constexpr(0x7F80)
# Between these exponent fields, a factor times an FP8 sum neither loses a bit nor overflows in float32.
LEAST_E5M2_FACTOR, LEAST_E4M3_FACTOR, GREATEST_FACTOR = gl.constexpr(10), gl.constexpr(3), gl.constexpr(200)
WIDE = gl.constexpr(15)
# In a wide span of 4 bits, each group has a digit from 1 to 15. Its factor has the exponent field 17 x digit - 2.
DIGIT_STEP, DIGIT_OFFSET = gl.constexpr(17), gl.constexpr(2)


class Source(NamedTuple):
    """A as the caller gave it. The strides count elements."""

    a: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor  # None for contiguous rows that are 16-byte aligned


@gluon.jit
def load_pairs(source: Source, row: tl.tensor, start: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> Pairs:
    """Zeros where not `inside`."""
    a, row_stride, column_stride = source
    pairs: Pairs = ()
    if column_stride is None:
        for i in gl.static_range(0, 2 * COUNT, 8):
            pairs += load_global(a + (row * row_stride + start) + i, inside, 4)
    else:
        a = a.to(gl.pointer_type(gl.uint16)) + (row * row_stride + start * column_stride)
        for i in gl.static_range(0, 2 * COUNT, 2):
            low, high = gl.load(a + i * column_stride, inside, 0), gl.load(a + (i + 1) * column_stride, inside, 0)
            pairs += (low.to(gl.int32) | high.to(gl.int32) << 16,)
    return pairs


@gluon.jit
def as_bf16_pair(pair: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    if IS_HALF:
        low, high = widen_pair(pair, True)
        pair = permute_bytes(round_to_odd(low), round_to_odd(high), 0x7632)
    return pair


@gluon.jit
def amax_of(pairs: Pairs) -> tl.tensor:
    """The bits of the largest magnitude among bf16 pairs, or of a NaN."""
    for _ in gl.static_range(3 if len(pairs) == 8 else 4):
        larger: Pairs = ()
        for i in gl.static_range(0, len(pairs), 2):
            larger += (pair_amax(pairs[i], pairs[i + 1]),)
        pairs = larger
    return gl.maximum(pairs[0] >> 16 & 0x7FFF, pairs[0] & 0x7FFF)


@gluon.jit
def e4m3_pair(pair: tl.tensor, exponent: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    low, high = widen_pair(pair, IS_HALF)
    inverse = as_float(254 - exponent << 23)
    code: tl.constexpr = "{.reg .b16 x; cvt.rn.satfinite.e4m3x2.f32 x, $2, $1; cvt.u32.u16 $0, x;}"
    return compute(code, (as_bits(low * inverse), as_bits(high * inverse)))


@gluon.jit
def e5m2_pair(pair: tl.tensor, exponent: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The MXFP4 elements times 2^shift, in bytes 1 and 3. The product has E5M2's exponent field, subnormals too."""
    small = pair_product(halves_on_grid(pair, exponent), (shift + 16) * BOTH_EXPONENTS)
    return small << 3 | small & -0x7FFF8000


@gluon.jit
def digits_word(digit: tl.tensor) -> tl.tensor:
    """The digits of a half-warp's eight groups. Lane 8i + 4h + q must have half h of group 4i + q."""
    lane = special_register("%laneid")
    word = digit << (lane & 8) * 2 + (lane & 3) * 4
    for bit in gl.static_range(4):
        if bit != 2:
            word |= from_lane_xor(word, 1 << bit)
    return word


@gluon.jit
def group_factor(word: tl.tensor, group: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For one of the eight groups of 256 elements, whether their span is wide or not."""
    if BITS == 4:
        word = gl.where(word & WIDE == 0, word, (word >> 4 * group & 15) * (DIGIT_STEP << 23) - (DIGIT_OFFSET << 23))
    else:
        word &= ~WIDE
    return as_float(word)


@gluon.jit
def round_to_fp8(pairs: Pairs, BITS: tl.constexpr, IS_HALF: tl.constexpr) -> tuple[Words, tl.tensor]:
    """A lane's 16 elements as four words, and the word for their factor. A NaN or an Inf makes that NaN."""
    narrow = [as_bf16_pair(pair, IS_HALF) for pair in pairs]
    amax = amax_of(narrow)
    largest = reduce_warp(amax, "max.s32")
    if BITS == 4:
        amax = gl.maximum(amax, from_lane_xor(amax, 4))
        exponent = scale_exponent(amax, 4)
        least = reduce_warp(gl.where(amax == 0, 255, exponent), "min.s32")
        factor = gl.maximum(scale_exponent(largest, 4) - GREATEST_SHIFT, LEAST_E5M2_FACTOR)
        # Factors of 1 are quicker to apply. They are for values that stay clear of E5M2's subnormals.
        factor = gl.where((factor <= 127) & (least - 127 >= LEAST_SHIFT + 2), 127, factor)
        word = factor << 23
        if (least - factor < LEAST_SHIFT) | (factor > GREATEST_FACTOR):
            digit = gl.maximum(divide(exponent + DIGIT_OFFSET + DIGIT_STEP // 2, DIGIT_STEP)[0], 1)
            factor, word = DIGIT_STEP * digit - DIGIT_OFFSET, digits_word(digit)
        shift = gl.maximum(exponent - factor, LEAST_SHIFT)
        converted = [e5m2_pair(pair, exponent, shift) for pair in narrow]
    else:
        factor = gl.maximum(scale_exponent(largest, 8), LEAST_E4M3_FACTOR)
        word = factor << 23 | gl.where(factor > GREATEST_FACTOR, WIDE, 0)
        converted = [e4m3_pair(pair, factor, IS_HALF) for pair in pairs]
    words: Words = ()
    for i in gl.static_range(0, 8, 2):
        words += (permute_bytes(converted[i], converted[i + 1], 0x7531 if BITS == 4 else 0x5410),)
    return words, gl.where(largest < INFINITE_BF16, word, NAN_BITS)


@gluon.jit
def half_of_e4m3(pair: tl.tensor, exponent: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "{.reg .b16 x; cvt.u16.u32 x, $1; cvt.rn.f16x2.e4m3x2 $0, x;}"
    low, high = widen_pair(compute(code, (e4m3_pair(pair, exponent, IS_HALF),)), True)
    return permute_bytes(as_bits(low * 0.5), as_bits(high * 0.5), 0x7632)


@gluon.jit
def bf16_part(pair: tl.tensor, REST: tl.constexpr) -> tl.tensor:
    """An fp16 is the sum of two bf16: its leading bits, and the rest."""
    low, high = widen_pair(pair, True)
    if REST:
        low, high = low - as_float(as_bits(low) & -0x10000), high - as_float(as_bits(high) & -0x10000)
    return permute_bytes(as_bits(low), as_bits(high), 0x7632)


@gluon.jit
def round_to_bf16(pairs: Pairs, BITS: tl.constexpr, IS_HALF: tl.constexpr) -> list[Pairs]:
    """A group of A as a sum of terms in bf16. Rounded values, which can reach 2^128, are halved."""
    if BITS != 16:
        narrow = [as_bf16_pair(pair, IS_HALF) for pair in pairs]
        amax = amax_of(narrow)
        exponent = scale_exponent(amax, BITS)
        if BITS == 4:
            halves = [halves_on_grid(pair, exponent) for pair in narrow]
        else:
            halves = [half_of_e4m3(pair, exponent, IS_HALF) for pair in pairs]
        scale = gl.where(amax >= INFINITE_BF16, 0x7FFF7FFF, pair_of_scale(exponent))
        terms: tl.tuple = ([pair_product(pair, scale) for pair in halves],)
    elif IS_HALF:
        terms = ([bf16_part(pair, False) for pair in pairs], [bf16_part(pair, True) for pair in pairs])
    else:
        terms = (pairs,)
    return [paired_as_spread(term) for term in terms]


@gluon.jit
def round_half_group(pairs: Pairs, BITS: tl.constexpr, IS_HALF: tl.constexpr) -> Pairs:
    """The MXFP4 or MXFP8 values, as bf16, of 16 elements whose group's others the next lane has. It runs on sm80.

    The sum of an element and 96 or 24 times its binade has E2M1's or E4M3's spacing, so bf16 does the rounding.
    """
    LEAST_BINADE: tl.constexpr = (127 if BITS == 4 else 121) * BOTH_EXPONENTS
    SHIFT: tl.constexpr = 0x42C042C0 if BITS == 4 else 0x41C041C0
    pairs = [as_bf16_pair(pair, IS_HALF) for pair in pairs]
    amax = pairs[0] & 0x7FFF7FFF
    for i in gl.static_range(1, len(pairs)):
        amax = pair_max(amax, pairs[i] & 0x7FFF7FFF)
    amax = pair_max(amax, from_lane_xor(amax, 1))
    amax = gl.maximum(amax >> 16, amax & 0xFFFF)
    exponent = scale_exponent(amax, BITS)
    scale = gl.where(amax >= INFINITE_BF16, 0x7FFF7FFF, pair_of_scale(exponent))
    rounded: Pairs = ()
    for i in gl.static_range(len(pairs)):
        element = pair_fma(pairs[i], (254 - exponent) * BOTH_EXPONENTS, 0)
        binade = pair_max(element & 0x7F807F80, LEAST_BINADE)
        rounded += (pair_fma(pair_fma(binade, SHIFT - 0x7FFF8000, pair_fma(binade, SHIFT, element)), scale, 0),)
    return rounded
