"""The mma kernel's operands, as tiles [rows, 4, x]: 128 of K is four scale groups, one for each lane of a quad.

Pair 4w + j of a group holds its elements 8w + j and 8w + j + 4. A and B permute K alike, so the product stays the same.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.ptx import repeated
from mxfp4_mm.backends.nvidia.values import (
    halves_on_grid,
    pair_amax,
    pair_of_scale,
    pair_product,
    round_to_odd,
    scale_any_pairs,
    scale_exponent,
    spread_nibbles,
    weight_scale,
)

# Takes 8 elements in four registers. Its even results are their four pairs, and its odd results are unused.
PAIR_UP = gl.constexpr(
    "prmt.b32 $0, $8, $10, 0x5410; prmt.b32 $2, $8, $10, 0x7632;"
    "prmt.b32 $4, $9, $11, 0x5410; prmt.b32 $6, $9, $11, 0x7632;"
)


@gluon.constexpr_function
def quad_layout(rows: int, width: int, slices: int, copies: int, parts: int) -> Any:
    """[slices x rows, 4, width] as an MMA wants it: a quad has a row, and each of its lanes one scale group.

    Warps go first along the `parts` of a slice, which take 16 rows in turn, then along its `copies`, then along slices.
    """

    def doublings(start: int, stop: int) -> list[int]:
        return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]

    own_rows = doublings(8, min(rows, 16)) + doublings(16 * parts, rows)
    warp_rows = doublings(16, 16 * parts) + [0] * len(doublings(1, copies)) + doublings(rows, rows * slices)
    registers = [[0, 0, x] for x in doublings(1, width)] + [[row, 0, 0] for row in own_rows]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(
        registers, lanes, [[row, 0, 0] for row in warp_rows], [], [slices * rows, 4, width]
    )


@gluon.constexpr_function
def run_layout(run: int, warps: int) -> Any:
    """[rows, 4, 32] of A with `run` consecutive elements a lane. With short runs, a load touches fewer lines."""
    return gl.BlockedLayout([1, 1, run], [run // 4, 4, 32 // run], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def quad_indices(ROWS: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row, the scale group and the place in it of each element of [ROWS, 4, WIDTH]."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    group = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    place = gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return row, group, place


@gluon.jit
def quantize_pairs(x: tl.tensor) -> tl.tensor:
    """[rows, 4, 32] of A to [rows, 4, 16] pairs of its MXFP4 values. NaN and Inf come out as NaN."""
    if x.dtype == gl.float16:
        x = (round_to_odd(x.to(gl.float32)) >> 16).to(gl.int16).to(gl.bfloat16, bitcast=True)
    pairs = gl.inline_asm_elementwise(PAIR_UP, "=&r," * 8 + "r,r,r,r", [x], gl.int32, True, 8)
    pairs = gl.split(pairs.reshape(x.shape[0], 4, 16, 2))[0]
    amax = gl.reduce(pairs, 2, pair_amax) & 0x7FFF7FFF
    exponent = scale_exponent(gl.maximum(amax >> 16, amax & 0xFFFF), 4)[:, :, None]
    return pair_product(halves_on_grid(pairs, exponent), pair_of_scale(exponent))


@gluon.jit
def decode_pairs(words: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """[rows, 4, x] words of B's codes and their [rows, 4, 1] scale bytes to [rows, 4, 4x] pairs."""
    p0, p1, p2, p3 = spread_nibbles(words)
    pairs = gl.join(gl.join(p0, p2), gl.join(p1, p3)).reshape(words.shape[0], 4, words.shape[2] * 4)
    scale = weight_scale(exponent).reshape(words.shape[0], 4)
    return scale_any_pairs(pairs, gl.convert_layout(scale, gl.SliceLayout(2, pairs.type.layout), True)[:, :, None])


@gluon.jit
def as_operand(pairs: tl.tensor) -> tl.tensor:
    """Relabel [rows, 4, x] pairs as the [rows, 8x] matrix that an MMA sees in those registers."""
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], repeated(gl.bfloat16, 2), True, 1
    )
    return gl.join(low, high).permute(0, 2, 1, 3).reshape(pairs.shape[0], pairs.shape[2] * 8)
