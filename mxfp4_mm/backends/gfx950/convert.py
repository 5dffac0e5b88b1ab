"""Quantizes a tile of A in registers, with gfx950's convert. Triton and Gluon kernels share this code."""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import amax_bits, amax_exponents, max_with_nan, split_pairs


@triton.constexpr_function
def convert_asm(operands: int, words: int) -> str:
    """Assembly that fills `words` registers with codes. Its inputs are `operands` values a byte, then the divisors.

    A convert's result needs one wait state before the next convert into that word, so the words take turns.
    An MFMA needs two, and the compiler cannot see into the string: hence the closing s_nop.
    """
    opcode = "v_cvt_scalef32_pk_fp4_f32" if operands == 2 else "v_cvt_scalef32_pk_fp4_bf16"
    first = 1 if operands == 2 else 2  # Pairs follow an input that is only there to be overwritten.
    lines = []
    for byte in range(4):
        for word in range(words):
            places = [0, *range(first + byte * operands, first + (byte + 1) * operands), first + 4 * operands]
            registers = ", ".join([f"${place * words + word}" for place in places])
            lines.append(f"{opcode} {registers} op_sel:[0,0,{byte & 1},{byte >> 1}]")
    return ("\n" if words > 1 else "\ns_nop 0\n").join(lines) + "\ns_nop 1"


@triton.constexpr_function
def convert_constraints(inputs: int, words: int) -> str:
    """Each word overwrites its first input. Any other register might be one that an MFMA in flight has yet to write."""
    return ",".join(["=&v"] * words + [f"{word}" for word in range(words)] + ["v"] * ((inputs - 1) * words))


@triton.constexpr_function
def narrow_shape(shape: list[int], factor: int) -> list[int]:
    return [*shape[:-1], shape[-1] // factor]


@triton.jit
def split_fours(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Elements 0, 1, 2 and 3 of every four in [groups, n]."""
    even, odd = split_pairs(x)
    x0, x2 = split_pairs(even)
    x1, x3 = split_pairs(odd)
    return x0, x1, x2, x3


@triton.jit
def largest_magnitude(floats: tl.tuple) -> tl.tensor:
    """As bits, which order as the magnitudes do, with NaN on top."""
    largest = tl.abs(floats[0])
    for i in tl.static_range(1, len(floats)):
        largest = max_with_nan(largest, tl.abs(floats[i]))
    return largest.to(tl.uint32, bitcast=True)


@triton.jit
def word_bytes(words: tl.tensor) -> tl.tensor:
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    return tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))


@triton.jit
def quantize_tile(tile: tl.tensor, CONVERT: tl.constexpr, WAVES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The uint8 codes [..., k / 2] and scales [..., k / 32] of a tile [..., k] that WAVES waves hold."""
    WORDS: tl.constexpr = 4 if tile.numel >= 2048 * WAVES else 2 if tile.numel >= 1024 * WAVES else 1  # in a lane
    x = tile.reshape(tile.numel // 32, 32)
    low, high = split_pairs(x)
    # Each of these is [groups, 4], with an element for each word of codes.
    if CONVERT == "bf16" and x.dtype == tl.bfloat16:
        pairs = low.to(tl.uint16, bitcast=True).to(tl.uint32) | high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        # Read as a float32, a pair is its high half with extra bits too low to change the scale.
        floats = split_fours(pairs.to(tl.float32, bitcast=True)) + split_fours(low.to(tl.float32))
        # A word takes the register of a widened half. If it took a part of a load's, LLVM would crash in a loop.
        inputs = floats[4:5] + split_fours(pairs)
    else:
        l0, l1, l2, l3 = split_fours(low.to(tl.float32))
        h0, h1, h2, h3 = split_fours(high.to(tl.float32))
        inputs = (l0, h0, l1, h1, l2, h2, l3, h3)
        floats = inputs
    SPREAD: tl.constexpr = tile.numel < 512 * WAVES  # A word spans lanes, so each of `floats` would pass through LDS.
    exponents = amax_exponents(amax_bits(x) if SPREAD else tl.max(largest_magnitude(floats), 1))
    inputs += (exponents[:, None] << 23,)
    ASM: tl.constexpr = convert_asm(len(inputs) // 4, WORDS)
    words = tl.inline_asm_elementwise(ASM, convert_constraints(len(inputs), WORDS), inputs, tl.uint32, True, WORDS)
    codes = word_bytes(words).reshape(narrow_shape(tile.shape, 2))
    return codes, exponents.to(tl.uint8).reshape(narrow_shape(tile.shape, 32))
