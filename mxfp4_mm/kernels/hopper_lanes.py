"""Hopper, few rows: one launch in which a lane owns a scale group and the warps of a block split K.

Both operands go from global memory to `mma.sync` in registers, with B as the 16-row operand. The only shared memory
and the only barrier are those of the final sum.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.kernels.hopper_tiles import keep_loads_above, quad_indices, quad_layout, write_sums
from mxfp4_mm.kernels.hopper_values import as_operand, decode_pairs, quantize_pairs
from mxfp4_mm.schedule import Launch, Plan, Problem, Schedule


@gluon.jit
def warp_slices(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Indices of a [warps x ROWS, 4, WIDTH] tile in which every warp has the same rows and its own four groups."""
    ALL: tl.constexpr = gl.num_warps() * ROWS
    row, group, place = quad_indices(ALL, WIDTH, quad_layout(ALL, WIDTH, ROWS, 1))
    return row % ROWS, row // ROWS * 4 + group, place


@gluon.jit
def load_a_groups(
    a: tl.tensor,
    rows_left: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    g0: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Rows past the end repeat the last, and groups past the end are zero."""
    row, group, place = warp_slices(BLOCK_M, 32)
    offsets = gl.minimum(row, rows_left - 1) * row_stride + (group * 32 + place) * column_stride
    inside = group < K // 32 - g0 if K % (128 * gl.num_warps()) else True
    return gl.load(a + g0 * 32 * column_stride + offsets, inside, 0)


@gluon.jit
def load_b_groups(
    b: tl.tensor,
    scales: tl.tensor,
    n0: tl.tensor,
    g0: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Words of codes and scale bytes. Groups past the end get scale byte 0, never the padding."""
    row, group, word = warp_slices(BLOCK_N, 4)
    inside = group < K // 32 - g0 if K % (128 * gl.num_warps()) else True
    strip = gl.minimum(row // 16, (N - 1 - n0) // 16) if N % BLOCK_N else row // 16
    b = b.to(gl.pointer_type(gl.int32)) + (n0 * (K // 8) + g0 * 64)
    words = gl.load(b + (strip * (2 * K) + group * 64 + row % 16 * 4 + word), inside, eviction_policy=EVICTION)

    PITCH: tl.constexpr = (K + 255) // 256 * 256
    scales += n0 // 32 * PITCH + n0 // 16 % 2 + g0 * 32
    of_row = row // 32 * PITCH + row % 16 * 4 + row // 16 % 2
    return words, gl.load(scales + (of_row + group // 8 * 256 + group % 4 * 64 + group // 4 % 2 * 2), inside, 0)


@gluon.constexpr_function
def warp_sum_layout(warps: int, block_n: int, block_m: int) -> Any:
    """[warps, columns, rows] with the first axis in registers, and lanes along the result's columns."""
    lanes = min(block_n, 32)
    down = min(warps, block_m * lanes // 32)
    return gl.BlockedLayout([warps, 1, 1], [1, lanes, 32 // lanes], [1, warps // down, down], [1, 2, 0])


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
    EVICTION: tl.constexpr,
) -> None:
    WARPS: tl.constexpr = gl.num_warps()
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    n0, m0 = gl.program_id(0) * BLOCK_N, gl.program_id(1) * BLOCK_M
    acc = gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, MMA)
    for g0 in range(0, K // 32, 4 * WARPS):
        x = load_a_groups(a + m0 * row_stride, m - m0, row_stride, column_stride, g0, K, BLOCK_M)
        keep_loads_above()  # A goes first, to be quantized while B is on its way.
        words, exponent = load_b_groups(b, scales, n0, g0, N, K, BLOCK_N, EVICTION)
        keep_loads_above()
        rows = as_operand(quantize_pairs(x)).reshape(WARPS, BLOCK_M, 128).permute(0, 2, 1)
        columns = as_operand(decode_pairs(words, exponent.to(gl.int32), True)).reshape(WARPS, BLOCK_N, 128)
        acc = gl.nvidia.ampere.mma_v2(
            gl.convert_layout(columns, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True),
            gl.convert_layout(rows, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True),
            acc,
        )
    total = gl.sum(gl.convert_layout(acc, warp_sum_layout(WARPS, BLOCK_N, BLOCK_M)), 0)
    write_sums(out, bias, total, m0, n0, m, N, False)


@dataclass(frozen=True)
class HopperLanesPlan(Plan):
    """A block computes block_m x block_n of the result, and each of its warps takes 128 of K a step."""

    kernel = "hopper_lanes"

    block_m: int
    block_n: int
    warps: int = 4

    def __post_init__(self) -> None:
        self.require("block_m", (8, 16))
        self.require("block_n", (16, 32, 64))
        self.require("warps", (2, 4, 8, 16))

    def prepare(self, problem: Problem) -> Schedule:
        m, n, k, _, (row_stride, column_stride), _ = problem
        arguments = {
            "m": m,
            "row_stride": row_stride,
            "column_stride": column_stride,
            "N": n,
            "K": k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            # Weights that are read once should replace each other in L2, not lines that need writing back.
            "EVICTION": "evict_first" if m <= self.block_m else "",
            "num_warps": self.warps,
            "maxnreg": 128,
        }
        grid = (triton.cdiv(n, self.block_n), triton.cdiv(m, self.block_m))
        return Schedule((Launch(hopper_lanes_gemm, grid, ("a", "b", "scales", "bias", "out"), arguments),))
