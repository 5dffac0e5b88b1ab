"""MXFP4 values as pairs of bf16 in a register, for tensor cores that have no FP4.

MXFP4 reaches beyond bf16's largest value, and bf16's subnormals reach below MXFP4's smallest. So A is held at 2^-1 of
its value and B at 2^-5, where every value is exact. The functions work on a tile or on one thread's scalars.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.ptx import Pairs, as_float, compute, permute_bytes, repeated

BOTH_EXPONENTS = gl.constexpr(0x00800080)  # e times this is 2^(e - 127) in both halves of a register.
# An E2M1 value times 2^s is exact in E5M2 for s from -15 to 13.
LEAST_SHIFT, GREATEST_SHIFT = gl.constexpr(-15), gl.constexpr(13)

# With a code's sign at bit 15 and its magnitude at bits 8 to 6, a bf16 reads as 2^-126 of the code's value: E2M1's
# subnormal lands on a subnormal. One pair of shifts places two codes in each half, the second of them 4 bits too low.
MAGNITUDES_OF_TWO = 0x01DC01DC  # bits 8 to 6, and 4 to 2
SIGN_AND_MAGNITUDE = 0x81C081C0
SELECT = 0xE4  # lop3's table for (a & c) | (b & ~c), with a = 0xF0, b = 0xCC and c = 0xAA
SPREAD_NIBBLES = gl.constexpr(
    "{.reg .b32 x, y;"
    f"shl.b32 x, $4, 2; shl.b32 y, $4, 8; lop3.b32 $1, x, y, {MAGNITUDES_OF_TWO}, {SELECT}; shl.b32 $0, $1, 4;"
    f"shr.u32 x, $4, 6; lop3.b32 $3, x, $4, {MAGNITUDES_OF_TWO}, {SELECT}; shl.b32 $2, $3, 4;"
    + "".join(f"and.b32 ${pair}, ${pair}, {SIGN_AND_MAGNITUDE};" for pair in range(4))
    + "}"
)

# Rounds half-scale values to half the E2M1 grid. With u = x, or 0.75 of its sign if that is larger, the bf16 step of
# x - 64u is the grid's step at x, and its ties go to the even code. Nothing needs a clamp: |x| < 3.5 rounds to <= 3.
THREE_QUARTERS, MINUS_64, PLUS_64 = 0x3F403F40, 0xC280C280, 0x42804280
ROUND_TO_GRID = gl.constexpr(
    "{.reg .b32 u, c, t;"
    f"mov.b32 c, {THREE_QUARTERS}; max.xorsign.abs.bf16x2 u, $1, c;"
    f"mov.b32 c, {MINUS_64}; fma.rn.bf16x2 t, u, c, $1;"
    f"mov.b32 c, {PLUS_64}; fma.rn.bf16x2 $0, u, c, t;}}"
)


@gluon.jit
def widen_pair(pair: tl.tensor, IS_HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if IS_HALF:
        low = pair.to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
        high = (pair >> 16).to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
    else:
        low, high = as_float(pair << 16), as_float(pair & -0x10000)
    return low, high


@gluon.jit
def narrow_pair(low: tl.tensor, high: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "cvt.rn." + ("f16x2" if IS_HALF else "bf16x2") + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def pair_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return compute("mul.rn.bf16x2 $0, $1, $2;", (x, y))


@gluon.jit
def pair_fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Before sm90, this is bf16's only arithmetic."""
    return compute("fma.rn.bf16x2 $0, $1, $2, $3;", (x, y, z))


@gluon.jit
def pair_max(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return compute("max.NaN.bf16x2 $0, $1, $2;", (x, y))


@gluon.jit
def pair_amax(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The larger magnitudes, under signs that mean nothing. A NaN wins."""
    return compute("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", (x, y))


@gluon.jit
def pair_of_scale(exponent: tl.tensor) -> tl.tensor:
    """2^(exponent - 127) twice. Exponent 0 is a subnormal, and 255 gives infinity."""
    return gl.maximum(exponent * BOTH_EXPONENTS, 0x00400040)


@gluon.jit
def round_to_odd(x: tl.tensor) -> tl.tensor:
    """A float32 whose high half is a bf16 on the same side as x of every threshold of the quantizer."""
    bits = x.to(gl.int32, bitcast=True)
    return bits | ((bits & 0xFFFF) + 0xFFFF)


@gluon.jit
def scale_exponent(amax: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The E8M0 scale for the bits of a bf16 amax. E2M1 rounds it up from 1.75 x 2^n, and E4M3 from just above that."""
    return gl.maximum((amax + 0x20 >> 7) - 2 if BITS == 4 else (amax + 0x1F >> 7) - 8, 0)


@gluon.jit
def halves_on_grid(pairs: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Half the E2M1 elements of pairs with this scale."""
    return compute(ROUND_TO_GRID, (pair_product(pairs, pair_of_scale(253 - exponent)),))


@gluon.jit
def spread_nibbles(words: tl.tensor) -> Pairs:
    """Pair j holds codes j and j + 4 of a word, at 2^-126 of their values."""
    return gl.inline_asm_elementwise(SPREAD_NIBBLES, "=&r,=&r,=&r,=&r,r", [words], repeated(gl.int32, 4), True, 1)


@gluon.jit
def paired_as_spread(pairs: Pairs) -> Pairs:
    """Pair 4w + j of the result holds elements 8w + j and 8w + j + 4, as `spread_nibbles` leaves the weights."""
    result: Pairs = ()
    for i in gl.static_range(len(pairs)):
        low, high = pairs[i // 4 * 4 + i % 4 // 2], pairs[i // 4 * 4 + i % 4 // 2 + 2]
        result += (permute_bytes(low, high, 0x7632 if i % 2 else 0x5410),)
    return result


@gluon.jit
def weight_scale(exponent: tl.tensor) -> tl.tensor:
    """0 x scale + scale turns byte 255's infinity into NaN."""
    return compute("fma.rn.bf16x2 $0, $1, $2, $1;", (pair_of_scale(exponent), 0))


@gluon.jit
def scale_any_pairs(spread: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """2^121 times the scale is no bf16 beyond byte 133, so it takes two multiplies."""
    return pair_product(pair_product(spread, (127 + 121) * BOTH_EXPONENTS), scale)
