"""Quantizes a tile of A that is in registers. Triton and Gluon kernels share this code."""

import triton
import triton.language as tl

# How a plan turns floats into FP4 codes: gfx950's convert from float32, its convert from bf16 pairs, or arithmetic.
CONVERTS = ("f32", "bf16", "software")


def convert_asm(source: str, operands: int) -> str:
    """Assembly that fills four words with codes. Its inputs are `operands` values a byte, then the divisors.

    A convert's result needs one wait state before the next convert into that word, so the four words take turns.
    An MFMA needs two, and the compiler cannot see into the string: hence the closing s_nop.
    """
    lines = []
    for byte in range(4):
        for word in range(4):
            inputs = [4 * (1 + byte * operands + operand) + word for operand in range(operands)]
            registers = ", ".join(f"${index}" for index in (word, *inputs, 4 * (1 + 4 * operands) + word))
            lines.append(f"v_cvt_scalef32_pk_fp4_{source} {registers} op_sel:[0,0,{byte & 1},{byte >> 1}]")
    return "\n".join([*lines, "s_nop 1"])


CONVERT_F32_ASM = tl.constexpr(convert_asm("f32", 2))
CONVERT_BF16_ASM = tl.constexpr(convert_asm("bf16", 1))


@triton.jit
def max_with_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def scale_exponents(amax: tl.tensor) -> tl.tensor:
    """E8M0 scales from the float32 bits of each group's amax. Inf and NaN give 255, which makes the product NaN."""
    exponent = tl.maximum((amax + 0x200000) >> 23, 2) - 2
    return tl.where(amax >= 0x7F800000, 255, exponent)


@triton.jit
def split_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd elements of [groups, n]."""
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def split_fours(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Elements 0, 1, 2 and 3 of every four in [groups, n]."""
    even, odd = split_pairs(x)
    x0, x2 = split_pairs(even)
    x1, x3 = split_pairs(odd)
    return x0, x1, x2, x3


@triton.jit
def word_bytes(words: tl.tensor) -> tl.tensor:
    """The bytes of 32-bit words, lowest first, along two new dimensions of size 2."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    return tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))


@triton.jit
def hardware_codes(x: tl.tensor, exponents: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    # Splitting the divisors as x is split gives them the same layout.
    divisors, _ = split_pairs(tl.broadcast(exponents << 23, x)[0])
    divisors = split_fours(divisors)[0]
    if PAIRS:
        low, high = split_pairs(x.to(tl.uint16, bitcast=True).to(tl.uint32))
        p0, p1, p2, p3 = split_fours(low | (high << 16))
        words = tl.inline_asm_elementwise(
            CONVERT_BF16_ASM, "=&v," * 4 + "v," * 19 + "v", [p0, p1, p2, p3, divisors], tl.uint32, True, 4
        )
    else:
        low, high = split_pairs(x.to(tl.float32))
        l0, l1, l2, l3 = split_fours(low)
        h0, h1, h2, h3 = split_fours(high)
        words = tl.inline_asm_elementwise(
            CONVERT_F32_ASM,
            "=&v," * 4 + "v," * 35 + "v",
            [l0, h0, l1, h1, l2, h2, l3, h3, divisors],
            tl.uint32,
            True,
            4,
        )
    return word_bytes(words)


@triton.jit
def software_codes(x: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    scaled = tl.abs(x) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)  # Below 7, by the choice of scale.
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    # Adding 2^22 times the binade rounds to E2M1's spacing there, ties to even, and leaves the count in the low bits.
    steps = (scaled + (binade + (22 << 23)).to(tl.float32, bitcast=True)).to(tl.uint32, bitcast=True)
    sign = (x.to(tl.uint32, bitcast=True) >> 28) & 8
    low, high = split_pairs((steps + ((binade - 0x3F800000) >> 22)) & 7 | sign)
    return (low | (high << 4)).to(tl.uint8)


@triton.jit
def quantize_tile(tile: tl.tensor, CONVERT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """MXFP4 of [rows, k]: uint8 codes [rows, k / 2] and scales [rows, k / 32]."""
    ROWS: tl.constexpr = tile.shape[0]
    GROUPS: tl.constexpr = tile.shape[1] // 32
    PAIRS: tl.constexpr = CONVERT == "bf16" and tile.dtype == tl.bfloat16
    x = tile.reshape(ROWS * GROUPS, 32)
    amax = tl.reduce(tl.abs(x.to(tl.float32)), 1, max_with_nan).to(tl.uint32, bitcast=True)
    exponents = scale_exponents(amax)
    if CONVERT == "software":
        codes = software_codes(x, exponents[:, None])
    else:
        codes = hardware_codes(x, exponents[:, None], PAIRS)
    return codes.reshape(ROWS, GROUPS * 16), exponents.to(tl.uint8).reshape(ROWS, GROUPS)
