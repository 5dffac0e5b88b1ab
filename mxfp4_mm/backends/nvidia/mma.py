"""The plan of the mma.sync kernel: its options, its shared memory, and the launches that they give."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from mxfp4_mm.backends.common.experts_sort import most_tiles
from mxfp4_mm.backends.common.reduce import reduce_launch
from mxfp4_mm.backends.common.rounding import rounding_schedule
from mxfp4_mm.backends.nvidia.mma_kernel import mma_gemm
from mxfp4_mm.backends.nvidia.mma_rounding import with_prefetch
from mxfp4_mm.runtime.problem import GateConstants, Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, PlanText, Schedule, Scratch, as_constexpr, ceil_div

# The kernel's `tile_experts` and `tile_rows`, where it has any.
ROUTING_TENSORS = {"dense": ("b", "b"), "sorted": ("tile_experts", "tile_rows"), "ids": ("ids", "ids")}


@dataclass(frozen=True, kw_only=True)
class MmaPlan(Plan):
    """A block computes block_m x block_n of the result, in stages of block_k."""

    kernel = "mma"

    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    k_warps: int = 1  # Warps along K. The rest split N, and take 32 or 64 columns each.
    stages: int = 3
    split_k: int = 1  # At most this many blocks share a tile's K, and a second launch sums their parts.
    fused: bool = False  # Each warp rounds its own A to 4 or 8 bits. Otherwise a first launch does it once.

    def __post_init__(self) -> None:
        self.require("block_m", (8, 16, 32, 48, 64))
        self.require("warps", (4, 8))
        self.require("k_warps", [parts for parts in (1, 2, 4, 8) if parts <= self.warps])
        self.require("block_n", [n for each in (32, 64) if (n := each * self.warps // self.k_warps) <= self.threads])
        self.require("block_k", [size for size in (128, 256, 512, 1024) if size >= 64 * self.k_warps])
        self.require("stages", range(2, 9))
        self.require("split_k", range(1, 65))
        self.require("fused", (False, True) if self.block_m <= 16 else (False,))

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def panels(self) -> int:
        """Of 16 columns, that a warp has."""
        return self.block_n * self.k_warps // (16 * self.warps)

    @property
    def registers(self) -> int:
        """The most that a thread may use. An SM has 2^16."""
        sums = self.block_m * self.panels // 2
        return 128 if sums <= 16 else 168 if sums <= 32 and self.warps == 4 else 255

    @property
    def crowded(self) -> bool:
        """Whether the loop over K leaves no register to spare."""
        return self.block_m * self.panels > 192

    @property
    def scales_k(self) -> int:
        """The K that a stage has scales for, which is also their bytes for 32 rows."""
        return max(256, self.block_k)

    @property
    def scales_start(self) -> int:
        return self.block_n * self.block_k // 2

    @property
    def rows_start(self) -> int:
        return self.scales_start + self.block_n // 32 * self.scales_k

    @property
    def stage_bytes(self) -> int:
        return self.rows_start + 2 * self.block_m * self.block_k

    @property
    def sums_rows(self) -> int:
        """The rows that pass through shared memory at a time."""
        return min(self.block_m, 16)

    @property
    def sums_pitch(self) -> int:
        return 4 * (self.block_n + 4)

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.k_warps * self.sums_rows * self.sums_pitch)

    def part(self, k: int) -> int:
        """The K of one block."""
        return ceil_div(k, self.block_k * self.split_k) * self.block_k

    def prepare(self, problem: Problem) -> Schedule:
        return self.schedule(problem, "sorted" if problem.experts else "dense")

    def prepare_unsorted(self, problem: Problem) -> Schedule:
        """For one token, each of whose slots gets a tile."""
        return self.schedule(problem, "ids")

    def schedule(self, problem: Problem, routing: str) -> Schedule:
        (m, n, k), (row_stride, column_stride) = problem.shape, problem.a_strides
        if problem.experts:
            self.require("split_k", (1,))
        a, bits, dtype, before = "a", problem.activation_bits, problem.dtype, Schedule(())
        vectors = problem.aligned and column_stride == 1 and row_stride % 8 == 0
        if (bits != 16 and not self.fused) or problem.rotation or not vectors:
            dtype = dtype if bits == 16 else torch.bfloat16
            a, bits, row_stride, before = "a_rounded", 16, k, rounding_schedule(problem, dtype)
            if routing == "dense" and not problem.rotation:
                before = with_prefetch(before, problem, self.part(k))
        if routing == "sorted":
            down = most_tiles(m, problem.experts, self.block_m)
        else:
            down = m if routing == "ids" else ceil_div(m, self.block_m)
        grid = down * ceil_div(n, self.block_n), ceil_div(k, self.part(k))
        constants = compiled_for(self, routing, problem.experts, problem.top_k, problem.gate, bits, dtype)
        arguments: dict[str, Any] = {"m": m, "n": n, "k": k, "part": self.part(k), "row_stride": row_stride}
        arguments |= {"PLAN": constants, "num_warps": self.warps, "maxnreg": self.registers}
        if grid[1] == 1:
            gemm = Launch(mma_gemm, grid, (a, "b", "scales", "out", *ROUTING_TENSORS[routing], "bias"), arguments)
            return before.then(Schedule((gemm,)))
        tensors = a, "b", "scales", "partials", *ROUTING_TENSORS[routing]
        launches = Launch(mma_gemm, grid, tensors, arguments | {"bias": None}), reduce_launch(problem, grid[1])
        return before.then(Schedule(launches, (Scratch("partials", (grid[1], m, n), torch.float32),)))


@functools.lru_cache(maxsize=1024)
def compiled_for(
    plan: MmaPlan, routing: str, experts: int, top_k: int, gate: GateConstants | None, bits: int, dtype: torch.dtype
) -> PlanText:
    """Every split of K shares a variant, and so does every shape."""
    parts = dict(zip(("limit", "alpha", "offset"), map(float, gate or ()), strict=False))
    modes = {"routing": routing, "bits": bits, "is_half": dtype == torch.float16, "sources": 2 if gate else 1}
    return as_constexpr(replace(plan, split_k=1, fused=False), experts=experts, top_k=top_k, **modes, **parts)
