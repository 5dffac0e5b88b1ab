"""Quantizes a tile of A to MXFP8 in registers, with gfx950's convert."""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import mxfp8_exponents
from mxfp4_mm.backends.gfx950.convert import convert_constraints, largest_magnitude, split_fours, word_bytes


@triton.constexpr_function
def fp8_convert_asm(words: int) -> str:
    """Fills `words` registers, from four values each and then the divisors. It keeps convert_asm's wait states.

    Triton's own cast to FP8 switches the wave to clamping, after which a float16 result would never overflow.
    """
    lines = [
        "v_cvt_scalef32_pk_fp8_f32 "
        + ", ".join([f"${place * words + word}" for place in (0, 1 + 2 * half, 2 + 2 * half, 5)])
        + f" op_sel:[0,0,0,{half}]"
        for half in range(2)
        for word in range(words)
    ]
    return "\n".join([*lines, "s_nop 1"])


@triton.jit
def quantize_tile_8(tile: tl.tensor, CONVERT: tl.constexpr, WAVES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The E4M3 bytes [rows, k] and scales [rows, k / 32] of a tile that WAVES waves hold. It is always widened."""
    WORDS: tl.constexpr = 4 if tile.numel >= 1024 * WAVES else 2  # in a lane
    floats = split_fours(tile.reshape(tile.numel // 32, 32).to(tl.float32))
    exponents = mxfp8_exponents(tl.max(largest_magnitude(floats), 1))
    inputs = floats + (exponents[:, None] << 23,)  # noqa: RUF005
    ASM: tl.constexpr = fp8_convert_asm(WORDS)
    words = tl.inline_asm_elementwise(ASM, convert_constraints(5, WORDS), inputs, tl.uint32, True, WORDS)
    return word_bytes(words).reshape(tile.shape), exponents.to(tl.uint8).reshape(tile.shape[0], tile.shape[1] // 32)
