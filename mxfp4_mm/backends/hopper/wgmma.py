"""The plan of the wgmma kernel: its options, and the launches that they give."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from mxfp4_mm.backends.common.experts_sort import most_tiles
from mxfp4_mm.backends.common.rows import copy_rows
from mxfp4_mm.backends.hopper.config import (
    COUNTERS_BYTES,
    MOST_STAGES,
    PROMOTION_K,
    SHARED_BYTES,
    Config,
    Routing,
    SourceMode,
)
from mxfp4_mm.backends.hopper.prepare import QUANTIZE_WARPS, hopper_quantize
from mxfp4_mm.backends.hopper.rotation import ROTATING_WARPS
from mxfp4_mm.backends.hopper.wgmma_kernel import hopper_wgmma_gemm
from mxfp4_mm.runtime.problem import GateConstants, Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, Schedule, Scratch, TorchCall, ceil_div

# The tallest tiles that fit in registers, by consumer warpgroups. FP8 needs a second set of sums, for its totals.
TALLEST, TALLEST_FP8 = {1: 256, 2: 256, 3: 208}, {1: 192, 2: 192, 3: 96}
# DRAM serves a flood of requests in no useful order. About 70 KB of weights an SM keep it busy. Tall tiles need less.
STAGES = {64: 9, 128: 4, 192: 4}
# Lines of weights that the quantizing launch prefetches. It ends only when they have come, so a short GEMM gets fewer.
PREFETCH_LINES, FEWER_LINES, SHORT_GEMM_BYTES = 8192, 4096, 2**24
STAGES_BYTES = 204 * 1024  # of shared memory, for codes and A
QUANTIZE_K = PROMOTION_K.value
ROUTING_TENSORS = {"dense": (), "sorted": ("tile_experts", "tile_count", "tile_rows"), "ids": ("ids",)}


class Launches(NamedTuple):
    """What a plan's launches have in common for every M."""

    config: Config
    gemm: dict[str, Any]
    quantize: dict[str, Any]  # empty if there is no such launch
    tile_bytes: int  # of the prepared A of one tile of rows
    prefetch_blocks: int


@dataclass(frozen=True, kw_only=True)
class HopperWgmmaPlan(Plan):
    """A block computes block_m x block_n of the result at a time."""

    kernel = "hopper_wgmma"

    block_m: int
    block_n: int = 128
    interleave: int = 1  # This many warpgroups of a block share a tile's K.
    split_k: int = 1  # This many blocks, a cluster, share a tile's K.
    stream_k: bool = False  # Blocks take equal shares of the last tiles' steps.
    fused: bool = False  # One launch: each block prepares its own A, or gathers 16-bit rows.
    stages: int = 0  # At most, as shared memory may hold fewer. 0 is the usual number.

    def __post_init__(self) -> None:
        self.require("block_n", tuple(STAGES))
        self.require("interleave", (1, 2, 3) if self.block_n == 64 else (1,))
        self.require("block_m", range(8, TALLEST[self.warpgroups] + 1, 8))
        self.require("split_k", (1, 2, 4, 8))
        self.require("fused", (False, True))
        # It needs a spare warpgroup, and a launch before that clears its flags.
        can_share = self.block_n == 128 and not self.splits and not self.fused
        self.require("stream_k", (False, True) if can_share else (False,))
        self.require("stages", (0, *range(2, MOST_STAGES + 1)))

    @property
    def warpgroups(self) -> int:
        return self.block_n // 64 * self.interleave

    @property
    def splits(self) -> bool:
        return self.split_k * self.interleave > 1

    def source(self, bits: int) -> SourceMode:
        return "prepared" if not self.fused else "gathered" if bits == 16 and self.block_m > 16 else "resident"

    def stage_k(self, bits: int) -> int:
        """Each stage costs a wait and a release, so they are as long as leaves three, or two for each turn."""
        most = STAGES_BYTES // max(3, 2 * self.interleave) // (self.block_n // 2 + 2 * self.block_m)
        return 256 if most >= 256 or bits != 16 else 128 if most >= 128 else 64

    def split_steps(self, k: int, bits: int) -> int:
        """The stages in one block's part of K. With 8 bits, parts and shares are whole spans."""
        unit = QUANTIZE_K // self.stage_k(bits) if bits == 8 and (self.split_k > 1 or self.stream_k) else 1
        return ceil_div(k, self.stage_k(bits) * self.split_k * unit) * unit

    def fits(self, n: int, k: int, bits: int) -> bool:
        """Whether the tile fits in an SM's registers and shared memory."""
        config = dense_config(self, n, k, bits)
        if bits != 16 and self.block_m > TALLEST_FP8[self.warpgroups]:
            return False
        # With the shortest stage, a consumer waits for the next before it has released the last.
        fewest = (3 if config.stage_k == 64 else 2) * self.interleave
        return config.smem.stages >= fewest and config.smem.size <= SHARED_BYTES

    def prepare(self, problem: Problem) -> Schedule:
        return self.schedule(problem, "sorted" if problem.experts else "dense")

    def prepare_unsorted(self, problem: Problem) -> Schedule | None:
        """For one token. The first GEMM is then the call's first launch."""
        # The grid has a row of tiles for each expert that may be named.
        if self.source(problem.activation_bits) != "resident" or problem.m > problem.experts:
            return None
        return self.schedule(problem, "ids")

    def schedule(self, problem: Problem, routing: Routing) -> Schedule:
        m, n, k, gpu, dtype, _, _, bits, experts, top_k, gate, aligned, follows_gemm, rotation = problem
        common = launches(self, n, k, bits, dtype == torch.float16, gate, routing, follows_gemm, rotation)
        config, (row_stride, column_stride) = common.config, problem.a_strides
        vectors = aligned and column_stride == 1 and row_stride % 8 == 0
        copied = config.source == "gathered" and not vectors
        strides: dict[str, Any] = {
            "row_stride": k if copied else row_stride,
            "column_stride": None if vectors or copied else column_stride,
        }
        arguments: dict[str, Any] = common.gemm | strides | {"m": m, "top_k": top_k}
        if routing == "ids":
            arguments["experts"] = experts
        a = "a_rows" if copied else "a"
        tensors = (a, "b", "scales", "bias", "out", a if self.fused else "prepared", *ROUTING_TENSORS[routing])
        down = most_tiles(m, experts, self.block_m) if experts else ceil_div(m, self.block_m)
        tiles, rows = down * ceil_div(n, self.block_n), m // top_k
        clusters = tiles if self.splits else min(tiles, gpu.processors)
        size = COUNTERS_BYTES.value + down * common.tile_bytes
        if self.stream_k:
            clusters, arguments["partials_start"] = gpu.processors, size
            size += clusters * config.partial_bytes
        gemm = Launch(hopper_wgmma_gemm, (clusters,), tensors, arguments)
        if copied:
            return Schedule((TorchCall(copy_rows, ("a", a)), gemm), (Scratch(a, (rows, k), dtype),))
        if self.fused:
            return Schedule((gemm,))

        arguments = common.quantize | strides | {"m": rows, "top_k": top_k}
        tensors = (
            "a",
            "prepared",
            "b",
            "scales",
            "rotation" if rotation else "a",
            *(("pair_places",) if experts else ()),
        )
        blocks = ceil_div(rows * ceil_div(k, QUANTIZE_K), arguments["num_warps"])
        spare = common.prefetch_blocks if down == 1 and not experts else 0  # With more rows, DRAM is not the bound.
        quantize = Launch(hopper_quantize, (blocks + spare,), tensors, arguments)
        return Schedule((quantize, gemm), (Scratch("prepared", (size,), torch.uint8),))


def dense_config(plan: HopperWgmmaPlan, n: int, k: int, bits: int) -> Config:
    stage_k, source = plan.stage_k(bits), plan.source(bits)
    usual = 3 if plan.block_m >= 128 and plan.block_n > 64 and not plan.splits else STAGES[plan.block_n]
    return Config(
        bits=bits,
        source=source,
        scheduling="stream_k" if plan.stream_k else "strided",
        block_m=plan.block_m,
        block_n=plan.block_n,
        interleave=plan.interleave,
        split_k=plan.split_k,
        stage_k=stage_k,
        most_stages=plan.stages or min(usual * 256 // stage_k, MOST_STAGES),
        resident_steps=plan.split_steps(k, bits) if source == "resident" else 0,
        store_width=8 if n % 8 == 0 else 4 if n % 4 == 0 else 1,
        ragged_k=k % 256 != 0,
    )


@functools.lru_cache(maxsize=2**14)
def launches(
    plan: HopperWgmmaPlan,
    n: int,
    k: int,
    bits: int,
    is_half: bool,
    gate: GateConstants | None,
    routing: Routing,
    follows_gemm: bool,
    rotation: int,
) -> Launches:
    if plan.fused and rotation:
        raise ValueError(f"'{plan}' has no launch that could rotate A")
    if not plan.fits(n, k, bits):
        raise ValueError(f"'{plan}' does not fit in an SM with K = {k} and {bits}-bit activations")
    constants = tuple(map(float, gate)) if gate else None
    config = dense_config(plan, n, k, bits)
    config = replace(config, is_half=is_half, gate=constants, routing=routing, follows_gemm=follows_gemm)
    if routing == "sorted" and not (plan.fused or plan.splits or plan.stream_k):
        config = replace(config, scheduling="dynamic")
    steps, smem = plan.split_steps(k, bits), config.smem
    unused = ("tile_experts", "tile_count", "tile_rows")[len(ROUTING_TENSORS[routing]) :]
    gemm: dict[str, Any] = dict.fromkeys((*unused, "experts", "partials_start")) | {
        "n": n,
        "k": k,
        "split_steps": steps,
        "CONFIG": config,
        "maxnreg": config.registers.at_launch,
        "num_warps": 8 if plan.warpgroups == 1 else 16,
        "num_ctas": plan.split_k,
        "launch_pdl": routing == "sorted" or follows_gemm or not plan.fused,
    }
    if plan.fused:
        return Launches(config, gemm, {}, 0, 0)
    quantize: dict[str, Any] = {
        "n": n,
        "k": k,
        "block_m": plan.block_m,
        "splits": plan.split_k * plan.interleave,
        "part": ceil_div(steps, plan.interleave) * config.stage_k,
        "row_shift": smem.row_shift,
        "BITS": bits,
        "FOLLOWS_SORT": routing == "sorted" and not follows_gemm,
        "ROTATION": rotation,
        "num_warps": ROTATING_WARPS.value if rotation else QUANTIZE_WARPS,
        "launch_pdl": routing == "sorted",
    }
    if routing == "dense":
        quantize["pair_places"] = None
    most = PREFETCH_LINES if n * k // 2 > SHORT_GEMM_BYTES else FEWER_LINES
    lines = min(ceil_div(n, 32) * 32 * plan.split_k * plan.interleave * min(ceil_div(steps, plan.interleave), 2), most)
    size = ceil_div(k, config.stage_k) * (smem.factor_bytes + plan.block_m * smem.row_bytes)
    return Launches(config, gemm, quantize, size, lines // (32 * quantize["num_warps"]))
