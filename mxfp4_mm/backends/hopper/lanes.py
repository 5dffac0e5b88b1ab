"""Hopper, few rows and a short K: a lane owns a scale group, and the warps of a block split K into slices of 128.

B goes from global memory to `mma.sync` in registers, as the 16-row operand, with no pipeline to set up. The warps of a
slice quantize a part of its A each, and share it.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.hopper.quads import (
    as_operand,
    decode_pairs,
    quad_indices,
    quad_layout,
    quantize_pairs,
    run_layout,
)
from mxfp4_mm.backends.nvidia.ptx import keep_loads_above
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, Schedule, ceil_div

SUM_SCALE = gl.constexpr(64.0)  # undoes the 2^-1 of A and the 2^-5 of B


@dataclass(frozen=True)
class Lanes:
    """A block's tile, and how its warps divide it: `share` of them side by side in each slice."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    slices: tl.constexpr
    share: tl.constexpr
    eviction: tl.constexpr


@gluon.constexpr_function
def lanes_geometry(*values: int | str) -> Lanes:
    return Lanes(*map(gl.constexpr, values))


@gluon.jit
def slice_indices(
    ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Indices of a [slices x ROWS, 4, WIDTH] tile in which every slice has the same rows and its own four groups."""
    row, group, place = quad_indices(TILE.slices * ROWS, WIDTH, LAYOUT)
    return row % ROWS, row // ROWS * 4 + group, place


@gluon.jit
def load_a(source: tl.tuple, g0: tl.tensor, K: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last, and groups past the end are zero."""
    a, m0, m, row_stride, column_stride = source
    OWN: tl.constexpr = quad_layout(TILE.block_m, 32, TILE.slices, 1, 1)
    LAYOUT: tl.constexpr = (
        OWN if TILE.share == 1 else run_layout(min(16, 4 * TILE.block_m // TILE.share), gl.num_warps())
    )
    row, group, place = slice_indices(TILE.block_m, 32, TILE, LAYOUT)
    inside = group < K // 32 - g0 if K % (128 * TILE.slices) else True
    a += gl.minimum(m0 + row, m - 1) * row_stride + group * 32 * column_stride
    return gl.load(a + g0 * 32 * column_stride + place * column_stride, inside, 0)


@gluon.constexpr_function
def line_layout(tile: Lanes) -> Any:
    """The MMA's layout of A's pairs, for the same tile cut into lines of 32 words."""
    quads = quad_layout(tile.block_m.value, 16, tile.slices.value, tile.share.value, 1)
    registers, lanes, warps = (
        [[2 * row + group // 2, group % 2 * 16 + pair] for row, group, pair in bases]
        for bases in (quads.reg_bases, quads.lane_bases, quads.warp_bases)
    )
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [2 * quads.shape[0], 32])


@gluon.jit
def share_pairs(pairs: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Give every warp of a slice all its pairs. `convert_layout` would take four rounds of barriers."""
    lines = pairs.reshape(2 * pairs.shape[0], 32)
    buffer = gl.allocate_shared_memory(gl.int32, lines.shape, gl.SwizzledSharedLayout(4, 1, 4, [1, 0]), lines)
    return buffer.load(line_layout(TILE)).reshape(pairs.shape)


@gluon.jit
def load_b(
    weights: tl.tuple, g0: tl.tensor, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, RAGGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Words of codes and scale bytes. With RAGGED, groups past the end get scale byte 0, never the padding."""
    b, scales, n0 = weights
    LAYOUT: tl.constexpr = quad_layout(TILE.block_n, 4, TILE.slices, 1, TILE.share)
    row, group, word = slice_indices(TILE.block_n, 4, TILE, LAYOUT)
    inside = group < K // 32 - g0 if RAGGED else True
    if N % TILE.block_n:  # Panels of 16 rows past the end repeat the last.
        row = gl.minimum(row // 16, (N - 1 - n0) // 16) * 16 + row % 16
    b = (b + code_offset(n0, 16 * g0, K)).to(gl.pointer_type(gl.int32)) + code_offset(row, 16 * group, K) // 4
    words = gl.load(b + word, inside, eviction_policy=TILE.eviction)
    exponent = gl.load(scales + scale_offset(n0, g0, K) + scale_offset(row, group, K), inside, 0)
    return words, exponent.to(gl.int32)


@gluon.jit
def multiply(acc: tl.tensor, pairs: tl.tensor, weights: tl.tuple) -> tl.tensor:
    """Add a step to each slice's [columns, rows] sums."""
    MMA: tl.constexpr = acc.type.layout
    rows = as_operand(pairs).reshape(acc.shape[0], acc.shape[2], 128).permute(0, 2, 1)
    columns = as_operand(decode_pairs(weights[0], weights[1])).reshape(acc.shape[0], acc.shape[1], 128)
    return gl.nvidia.ampere.mma_v2(
        gl.convert_layout(columns, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True),
        gl.convert_layout(rows, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True),
        acc,
    )


@gluon.constexpr_function
def slice_sum_layout(tile: Lanes) -> Any:
    """[slices, columns, rows] with the first axis in registers, and lanes along the result's columns."""
    warps, lanes = tile.slices.value * tile.share.value, min(tile.block_n.value, 32)
    down = min(warps, tile.block_m.value * lanes // 32)
    return gl.BlockedLayout([tile.slices.value, 1, 1], [1, lanes, 32 // lanes], [1, warps // down, down], [1, 2, 0])


@gluon.jit(do_not_specialize=["m"])
def hopper_lanes_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SHARE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    TILE: tl.constexpr = lanes_geometry(BLOCK_M, BLOCK_N, gl.num_warps() // SHARE, SHARE, EVICTION)
    n0, m0 = gl.program_id(0) * BLOCK_N, gl.program_id(1) * BLOCK_M
    source, weights = (a, m0, m, row_stride, column_stride), (b, scales, n0)
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [TILE.slices, SHARE, 1], [1, 16, 8])
    acc = gl.zeros([TILE.slices, BLOCK_N, BLOCK_M], gl.float32, MMA)
    for g0 in range(0, K // 32, 4 * TILE.slices):
        x = load_a(source, g0, K, TILE)
        keep_loads_above()  # A goes first, to be quantized while B is on its way.
        step = load_b(weights, g0, N, K, TILE, K % (128 * TILE.slices))
        keep_loads_above()
        pairs = quantize_pairs(x)
        acc = multiply(acc, pairs if SHARE == 1 else share_pairs(pairs, TILE), step)
    c = gl.sum(gl.convert_layout(acc, slice_sum_layout(TILE)), 0) * SUM_SCALE
    columns = n0 + gl.arange(0, BLOCK_N, gl.SliceLayout(1, c.type.layout))[:, None]
    rows = m0 + gl.arange(0, BLOCK_M, gl.SliceLayout(0, c.type.layout))[None, :]
    if bias is not None:
        c += gl.load(bias + gl.minimum(columns, N - 1)).to(gl.float32)
    inside = (rows < m) & (columns < N) if N % BLOCK_N else rows < m
    gl.store(out + (rows * N + columns), c.to(out.dtype.element_ty), inside)


@dataclass(frozen=True, kw_only=True)
class HopperLanesPlan(Plan):
    """A block computes block_m x block_n of the result, and each slice of its warps takes 128 of K a step."""

    kernel = "hopper_lanes"

    block_m: int
    block_n: int
    warps: int = 4
    share: int = 1  # This many warps have one slice. They split its columns, and share its A.

    def __post_init__(self) -> None:
        self.require("block_m", (8, 16))
        self.require("block_n", (16, 32, 64))
        self.require("warps", (2, 4, 8, 16))
        self.require("share", [share for share in (1, 2, 4) if share <= min(self.block_n // 16, self.warps // 2)])

    def prepare(self, problem: Problem) -> Schedule:
        if problem.activation_bits != 4 or problem.experts or problem.rotation:
            raise ValueError("the hopper_lanes kernel takes one weight and 4-bit activations, with no rotation")
        (m, n, k), (row_stride, column_stride) = problem.shape, problem.a_strides
        arguments = {
            "m": m,
            "row_stride": row_stride,
            "column_stride": column_stride,
            "N": n,
            "K": k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "SHARE": self.share,
            # Weights that are read once should replace each other in L2, not lines that need writing back.
            "EVICTION": "evict_first" if m <= self.block_m else "",
            "num_warps": self.warps,
            "maxnreg": 128,
        }
        grid = ceil_div(n, self.block_n), ceil_div(m, self.block_m)
        return Schedule((Launch(hopper_lanes_gemm, grid, ("a", "b", "scales", "bias", "out"), arguments),))
