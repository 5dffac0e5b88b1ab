"""Quantizes a tile of A that is in registers. Triton and Gluon kernels share this code."""

import triton
import triton.language as tl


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


@triton.constexpr_function
def narrow_shape(shape: list[int], factor: int) -> list[int]:
    return [*shape[:-1], shape[-1] // factor]


@triton.jit
def max_with_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def scale_exponents(groups: tl.tensor) -> tl.tensor:
    """The E8M0 scale of each row of [groups, 32]. Inf and NaN give 255, which makes the product NaN."""
    amax = tl.reduce(tl.abs(groups.to(tl.float32)), 1, max_with_nan).to(tl.uint32, bitcast=True)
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
def quantize_tile(tile: tl.tensor, CONVERT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The uint8 codes [..., k / 2] and scales [..., k / 32] of a tile [..., k], by gfx950's convert."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = scale_exponents(x)
    # Splitting the divisors as x is split gives them the same layout.
    divisors = split_fours(split_pairs(tl.broadcast(exponents[:, None] << 23, x)[0])[0])[0]
    if CONVERT == "bf16" and x.dtype == tl.bfloat16:
        low, high = split_pairs(x.to(tl.uint16, bitcast=True).to(tl.uint32))
        p0, p1, p2, p3 = split_fours(low | (high << 16))
        inputs = [p0, p1, p2, p3, divisors]
        words = tl.inline_asm_elementwise(CONVERT_BF16_ASM, "=&v," * 4 + "v," * 19 + "v", inputs, tl.uint32, True, 4)
    else:
        low, high = split_pairs(x.to(tl.float32))
        l0, l1, l2, l3 = split_fours(low)
        h0, h1, h2, h3 = split_fours(high)
        inputs = [l0, h0, l1, h1, l2, h2, l3, h3, divisors]
        words = tl.inline_asm_elementwise(CONVERT_F32_ASM, "=&v," * 4 + "v," * 35 + "v", inputs, tl.uint32, True, 4)
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    codes = tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))
    return codes.reshape(narrow_shape(tile.shape, 2)), exponents.to(tl.uint8).reshape(narrow_shape(tile.shape, 32))


@triton.jit
def round_tile(tile: tl.tensor) -> tl.tensor:
    """The values that a tile has in MXFP4, as bfloat16, which holds them exactly. This needs no FP4 hardware."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = scale_exponents(x)[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    # A sum with 1.5 x 2^22 binades has E2M1's spacing, so float32 does the rounding. Nothing reaches 7 to saturate.
    shift = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    scales = tl.maximum(exponents << 23, 0x400000).to(tl.float32, bitcast=True)  # 2^-127 is subnormal.
    return (((scaled + shift) - shift) * scales).to(tl.bfloat16).reshape(tile.shape)
