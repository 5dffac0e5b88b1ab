"""What the gfx950 and portable GEMMs share: their options, which tile a workgroup takes, and where its result goes."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.reduce import reduce_launch
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, Schedule, Scratch, as_constexpr, ceil_div


@triton.jit
def tile_origin(
    m: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
    XCDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of this workgroup's tile."""
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    down = (m.to(tl.uint32) + BLOCK_M - 1) // BLOCK_M
    tile = tl.program_id(0).to(tl.uint32)  # Unsigned division is shorter.
    if XCDS > 1:  # Workgroups go to the XCDs in turn. This gives each XCD, and so each L2, a run of tiles.
        xcd, tiles = tile % XCDS, down * ACROSS
        tile = xcd * (tiles // XCDS) + tl.minimum(xcd, tiles % XCDS) + tile // XCDS
    if GROUP_M > 1:
        top, place = tile // (GROUP_M * ACROSS) * GROUP_M, tile % (GROUP_M * ACROSS)
        height = tl.minimum(down - top, GROUP_M)
        row, column = top + place % height, place // height
    else:
        row, column = tile // ACROSS, tile % ACROSS
    return row.to(tl.int32) * BLOCK_M, column.to(tl.int32) * BLOCK_N


@triton.jit
def load_bias(bias: tl.tensor, columns: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(bias + tl.minimum(columns, end - 1))[None, :]


@triton.jit
def result_offsets(
    rows: tl.tensor, columns: tl.tensor, m: tl.tensor, N: tl.constexpr, PARTIAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile goes in the result, or if PARTIAL in the partial sums [splits, M, N], and what lies inside."""
    inside = (rows < m)[:, None]
    if N % columns.shape[0] != 0:
        inside &= (columns < N)[None, :]
    if PARTIAL:
        rows += tl.program_id(1) * m
    return rows[:, None] * N + columns[None, :], inside


@dataclass(frozen=True)
class TiledPlan(Plan):
    """A workgroup of `warps` computes block_m x block_n of the result, in steps of block_k."""

    widths: ClassVar[Container[int]] = (16, 32, 64, 128, 256)  # The scales are padded to 256 rows, and no further.
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    split_k: int = 1  # At most this many workgroups share a tile's K, and a second launch sums their parts.
    group_m: int = 1  # Tiles are ordered down this many rows of tiles before moving right.

    def __post_init__(self) -> None:
        self.require("block_m", (4, 8, 16, 32, 64, 128, 256))
        self.require("block_n", self.widths)
        self.require("warps", (1, 2, 4, 8, 16))
        self.require("split_k", range(1, 65))
        self.require("group_m", range(1, 65))

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def steps(self, k: int) -> int:
        """How many steps of block_k a workgroup takes."""
        return ceil_div(ceil_div(k, self.block_k), self.split_k)

    def options(self, problem: Problem) -> dict[str, Any]:
        """The kernel's further arguments, and Triton's options."""
        return {}

    def splits(self, k: int) -> int:
        """How many workgroups share a tile's K."""
        return ceil_div(k, self.steps(k) * self.block_k)

    def arguments(self, problem: Problem) -> dict[str, Any]:
        row_stride, column_stride = problem.a_strides
        return {
            "m": problem.m,
            "row_stride": row_stride,
            "column_stride": column_stride,
            "N": problem.n,
            "K": problem.k,
            "STEPS": self.steps(problem.k),
            "PARTIAL": False,
            "PLAN": as_constexpr(self),
            "num_warps": self.warps,
            **self.options(problem),
        }

    def schedule(self, kernel: Any, problem: Problem, inputs: tuple[str, ...], **extra: Any) -> Schedule:
        """Launch `kernel(out, *inputs, bias, ...)` over the tiles, and the reduce kernel if K is split."""
        m, n, k = problem.shape
        splits, arguments = self.splits(k), self.arguments(problem) | extra
        grid = (self.tiles(m, n), splits)
        if splits == 1:
            return Schedule((Launch(kernel, grid, ("out", *inputs, "bias"), arguments),))
        gemm = Launch(kernel, grid, ("partials", *inputs), arguments | {"bias": None, "PARTIAL": True})
        return Schedule((gemm, reduce_launch(problem, splits)), (Scratch("partials", (splits, m, n), torch.float32),))
