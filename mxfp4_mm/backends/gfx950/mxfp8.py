"""Quantizes A to MXFP8 with gfx950's convert: a tile in registers, or all of it into memory."""

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import mxfp8_exponents
from mxfp4_mm.backends.gfx950.convert import convert_constraints, split_fours
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, ceil_div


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
def quantize_tile_8(tile: tl.tensor, WAVES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The E4M3 bytes [rows, k] and scales [rows, k / 32] of a tile [rows, k] that WAVES waves hold."""
    WORDS: tl.constexpr = 4 if tile.numel >= 1024 * WAVES else 2  # in a lane
    x = tile.reshape(tile.numel // 32, 32).to(tl.float32)
    exponents = mxfp8_exponents(x)
    inputs = split_fours(x)
    # Splitting the divisors as x is split gives them the same layout.
    inputs += (split_fours(tl.broadcast(exponents[:, None] << 23, x)[0])[0],)
    words = tl.inline_asm_elementwise(
        fp8_convert_asm(WORDS), convert_constraints(5, WORDS), inputs, tl.uint32, True, WORDS
    )
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    elements = tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))
    return elements.reshape(tile.shape), exponents.to(tl.uint8).reshape(tile.shape[0], tile.shape[1] // 32)


@triton.jit(do_not_specialize=["m"])
def quantize_groups_8(
    a: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    place = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group, element = place // (K // 32), place % (K // 32), tl.arange(0, 32)[None, :]
    x = tl.load(a + (tl.minimum(row, m - 1) * row_stride + (group * 32 + element) * column_stride))
    elements, exponents = quantize_tile_8(x, 4)
    tl.store(a_codes + (place * 32 + element), elements, row < m)
    tl.store(a_scales + place, exponents, row < m)


def quantize_schedule_8(problem: Problem) -> Schedule:
    """Fills the scratch "a_codes" [M, K] and "a_scales" [M, K / 32]."""
    (m, _, k), (row_stride, column_stride), groups = problem.shape, problem.a_strides, 128
    arguments = {"m": m, "row_stride": row_stride, "column_stride": column_stride, "K": k, "GROUPS": groups}
    grid = (ceil_div(m * k // 32, groups),)
    launch = Launch(quantize_groups_8, grid, ("a", "a_codes", "a_scales"), arguments | {"num_warps": 4})
    return Schedule(
        (launch,), (Scratch("a_codes", (m, k), torch.uint8), Scratch("a_scales", (m, k // 32), torch.uint8))
    )
