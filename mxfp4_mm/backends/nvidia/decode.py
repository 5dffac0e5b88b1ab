"""Decodes MXFP4 weights in registers for an MMA, with one power of two, the base, taken out of each row.

A table in shared memory gives, for a scale byte less its row's base, the eight magnitudes as E5M2 bytes, or for bf16
their common multiplier. The base follows from the row's largest scale. A scale that is out of reach gives NaN, which
marks the sums that must be computed again. In bf16 one that is too small gives 0, as NaN would spoil a group of zeros.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.ptx import Words, as_float, byte_dot, compute, high_half, load_shared, permute_bytes
from mxfp4_mm.backends.nvidia.values import BOTH_EXPONENTS, GREATEST_SHIFT, LEAST_SHIFT, pair_product, spread_nibbles

TABLE_ENTRIES = gl.constexpr(512)  # of up to 8 bytes
# 32 times each magnitude. As the low byte of a bf16, that reads as 2^-128 of the magnitude.
SMALL_MAGNITUDES, LARGE_MAGNITUDES = gl.constexpr(0x30201000), gl.constexpr(0xC0806040 - 2**32)
# The eight magnitudes in E5M2.
SMALL_E5M2, LARGE_E5M2 = gl.constexpr(0x3E3C3800), gl.constexpr(0x46444240)
LEAST_BF16_SHIFT = gl.constexpr(-132)


@dataclass(frozen=True)
class Decode:
    """What the codes become."""

    to: Literal["e5m2", "f16", "bf16"]
    in_order: bool  # K keeps its own order. Otherwise A has been reordered to suit the decode, which is quicker.

    def __repr__(self) -> str:
        """Triton puts this in the names of functions."""
        return f"{self.to}_{self.in_order}"


class Constants(NamedTuple):
    """ptxas would copy a constant or a uniform value for every use, so the decode keeps these in registers."""

    sign_picks: tl.tensor
    small_magnitudes: tl.tensor
    own_bytes: tl.tensor  # picks this lane's byte of two words


@gluon.jit
def e5m2_bytes(unit: tl.tensor, V0: tl.constexpr, V1: tl.constexpr, V2: tl.constexpr, V3: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = (
        "{.reg .b16 x, y; cvt.rn.satfinite.e5m2x2.f32 x, $2, $1; cvt.rn.satfinite.e5m2x2.f32 y, $4, $3;"
        "mov.b32 $0, {x, y};}"
    )
    return gl.inline_asm_elementwise(
        code, "=r,f,f,f,f", [unit * V0, unit * V1, unit * V2, unit * V3], gl.int32, True, 1
    )


@gluon.jit
def make_table_entry(index: tl.tensor, decode: tl.constexpr) -> Words:
    shift = index - TABLE_ENTRIES // 2
    if decode.to == "bf16":
        exponent = shift + (255 if decode.in_order else 253)
        multiplier = gl.where(exponent < 255, exponent * BOTH_EXPONENTS, 0x7FFF7FFF)
        entry: Words = (gl.where(shift < LEAST_BF16_SHIFT, 0, multiplier),)
    else:
        unit, fits = as_float(shift + 127 << 23), (shift >= LEAST_SHIFT) & (shift <= GREATEST_SHIFT)
        poison = gl.where(shift < 0, 0x7F7F7F00, 0x7F7F7F7F)  # A group of zeros may have any small scale.
        low = gl.where(fits, e5m2_bytes(unit, 0.0, 0.5, 1.0, 1.5), poison)
        high = gl.where(fits, e5m2_bytes(unit, 2.0, 3.0, 4.0, 6.0), 0x7F7F7F7F)
        entry = low, high
    return entry


@gluon.jit
def row_base(largest: tl.tensor, decode: tl.constexpr) -> tl.tensor:
    """Byte 255 stays out of reach. In bf16, the least base reaches down to byte 0."""
    if decode.to == "bf16":
        base = gl.minimum(gl.maximum(largest + 1, -LEAST_BF16_SHIFT), 254 if decode.in_order else 253)
    else:
        base = gl.minimum(gl.maximum(largest - GREATEST_SHIFT, 1), 254 - GREATEST_SHIFT)
    return base


@gluon.jit
def reach(base: tl.tensor, decode: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest scale byte that the table has."""
    if decode.to == "bf16":
        ends = base + LEAST_BF16_SHIFT, base + (-1 if decode.in_order else 1)
    else:
        ends = base + LEAST_SHIFT, base + GREATEST_SHIFT
    return ends


@gluon.jit
def row_factor(base: tl.tensor, decode: tl.constexpr) -> tl.tensor:
    """What a row's sums are to be multiplied by. `decode_four` negates."""
    return as_float(base << 23) * (1.0 if decode.to == "bf16" and not decode.in_order else -1.0)


@gluon.jit
def row_table(table: tl.tensor, base: tl.tensor, decode: tl.constexpr) -> tl.tensor:
    """The address of the entry for scale byte 0."""
    return table + (TABLE_ENTRIES // 2 - base) * (4 if decode.to == "bf16" else 8)


@gluon.jit
def table_entry(row: tl.tensor, scale_word: tl.tensor, BYTE: tl.constexpr, decode: tl.constexpr) -> Words:
    WORDS: tl.constexpr = 1 if decode.to == "bf16" else 2
    return load_shared(byte_dot(scale_word, 4 * WORDS << 8 * BYTE, row), WORDS)


@gluon.jit
def decode_constants(table: tl.tensor, lane: tl.tensor, decode: tl.constexpr) -> Constants:
    """They are cut from the table's NaNs, a word a lane, so that ptxas cannot know them."""
    nan = load_shared(table + 8 * lane + (4 * TABLE_ENTRIES - 256 if decode.to == "bf16" else 4), 1)[0]
    return Constants(nan & 0x40404040, nan & SMALL_MAGNITUDES, 0x40 + 0x11 * (lane & 3))


@gluon.jit
def decode_four(
    nibbles: tl.tensor, unsigned: tl.tensor, entry: Words, constants: Constants, decode: tl.constexpr
) -> Words:
    """The four low codes of a word, as one register of E5M2 or two of bf16 or fp16."""
    # A negative code picks the sign of 0x40, which is 0. The multiply-add spares the busier integer pipe.
    signs = permute_bytes(constants.sign_picks, constants.sign_picks, nibbles)
    if decode.to == "bf16":
        low, high = permute_bytes(constants.small_magnitudes, LARGE_MAGNITUDES, unsigned), signs * 2
        values: Words = [pair_product(permute_bytes(low, high, pair), entry[0]) for pair in (0x5140, 0x7362)]
    else:
        four = compute("mad.lo.u32 $0, $1, 2, $2;", (signs, permute_bytes(entry[0], entry[1], unsigned)))
        # E5M2 is the high byte of an fp16.
        values = (permute_bytes(four, 0, 0x1404), permute_bytes(four, 0, 0x3424)) if decode.to == "f16" else (four,)
    return values


@gluon.jit
def decode_group(codes: Words, entry: Words, constants: Constants, decode: tl.constexpr) -> Words:
    """A lane's eight codes of a group. Where A was reordered to match, they are one word.

    In K's own order, lane q of a quad needs byte q of each of the group's four words.
    """
    if decode.to == "bf16" and not decode.in_order:  # The spread nibbles read as 2^-126 of their values.
        values = [pair_product(pair, entry[0]) for pair in spread_nibbles(codes[0])]
    else:
        if decode.in_order:
            own = constants.own_bytes
            halves = permute_bytes(codes[0], codes[1], own), permute_bytes(codes[2], codes[3], own)
            unsigned = halves[0] & 0x7777, halves[1] & 0x7777
        else:
            halves = codes[0], high_half(codes[0])
            unsigned = codes[0] & 0x77777777, high_half(codes[0] & 0x77777777)
        values = decode_four(halves[0], unsigned[0], entry, constants, decode)
        values += decode_four(halves[1], unsigned[1], entry, constants, decode)
    return values
