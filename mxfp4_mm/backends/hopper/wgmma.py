"""The plan of the wgmma kernel: its options, and the launches that they give."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mxfp4_mm.backends.common.experts_sort import most_tiles
from mxfp4_mm.backends.hopper.activations import QUANTIZE_WARPS, hopper_quantize
from mxfp4_mm.backends.hopper.geometry import COUNTERS_BYTES, MOST_STAGES, PROMOTION_K, SHARED_BYTES, tile_geometry
from mxfp4_mm.backends.hopper.wgmma_kernel import hopper_wgmma_gemm
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, Schedule, Scratch, TorchCall, ceil_div


class Tallest(NamedTuple):
    """The tallest tile that fits in registers: with promoted totals in float32, with them packed, and without any."""

    float32: int
    packed: int
    without: int


TALLEST = {1: Tallest(192, 192, 256), 2: Tallest(192, 256, 256), 3: Tallest(96, 160, 208)}  # by consumer warpgroups
# DRAM serves a flood of requests in no useful order. About 70 KB of weights an SM keep it busy. Tall tiles need less.
STAGES = {64: 9, 128: 4, 192: 4}
# Lines of weights that the quantizing launch prefetches. It ends only when they have come, so a short GEMM gets fewer.
PREFETCH_LINES, FEWER_LINES, SHORT_GEMM_BYTES = 8192, 4096, 2**24
STAGES_BYTES = 204 * 1024  # of shared memory, for codes and A
QUANTIZING_WARPS, QUANTIZE_K = QUANTIZE_WARPS.value, PROMOTION_K.value


def copy_rows(a: torch.Tensor, rows: torch.Tensor) -> None:
    rows.view(a.shape).copy_(a)


class Arguments(NamedTuple):
    """What a plan's launches have in common for every M."""

    gemm: dict[str, Any]
    quantize: dict[str, Any]  # empty if there is no such launch
    tile_bytes: int  # of the quantized A of one tile of rows
    prefetch_blocks: int
    partial_bytes: int


@dataclass(frozen=True, kw_only=True)
class HopperWgmmaPlan(Plan):
    """A block computes block_m x block_n of the result at a time."""

    kernel = "hopper_wgmma"

    block_m: int
    block_n: int = 128
    interleave: int = 1  # This many warpgroups of a block share a tile's K.
    split_k: int = 1  # This many blocks, a cluster, share a tile's K.
    balanced: bool = False  # Stream-K. Pinned plans go into submission.py, which must not hold that word.
    fused: bool = False  # One launch: each block prepares its own A, or reads it as it lies.
    stages: int = 0  # At most, as shared memory may hold fewer. 0 is the usual number.

    def __post_init__(self) -> None:
        self.require("block_n", tuple(STAGES))
        self.require("interleave", (1, 2, 3) if self.block_n == 64 else (1,))
        self.require("block_m", range(8, TALLEST[self.warpgroups].without + 1, 8))
        self.require("split_k", (1, 2, 4, 8))
        self.require("fused", (False, True))
        # It needs a spare warpgroup, and a launch before that clears its flags.
        can_balance = self.block_n == 128 and not self.splits and not self.fused
        self.require("balanced", (False, True) if can_balance else (False,))
        self.require("stages", (0, *range(2, MOST_STAGES + 1)))

    @property
    def warpgroups(self) -> int:
        return self.block_n // 64 * self.interleave

    @property
    def splits(self) -> bool:
        return self.split_k * self.interleave > 1

    def span(self, bits: int) -> int:
        """Of K, from one promotion to the next. Over four times the usual, sums still lose less than E4M3 does."""
        longer = bits == 8 and self.block_m > 64 and not self.splits and not self.fused
        return 0 if bits == 16 else 4 * QUANTIZE_K if longer else QUANTIZE_K

    def gathers(self, bits: int) -> bool:
        return self.fused and bits == 16 and self.block_m > 16

    def stage_k(self, bits: int) -> int:
        """Each stage costs a wait and a release, so they are as long as leaves three, or two for each turn."""
        most = STAGES_BYTES // max(3, 2 * self.interleave) // (self.block_n // 2 + self.block_m * ceil_div(bits, 8))
        return 256 if most >= 256 else 128 if most >= 128 or bits != 16 else 64

    def prepare(self, problem: Problem) -> Schedule:
        m, n, k, gpu, dtype, _, _, bits, experts, top_k, gate, aligned, _ = problem
        if (common := self.arguments(n, k, bits)) is None:
            raise ValueError(f"'{self}' does not fit in an SM with K = {k} and {bits}-bit activations")
        row_stride, column_stride = problem.a_strides
        vectors = aligned and column_stride == 1 and row_stride % 8 == 0
        copied = self.gathers(bits) and not vectors
        strides: dict[str, Any] = {
            "row_stride": k if copied else row_stride,
            "column_stride": None if vectors or copied else column_stride,
        }
        arguments: dict[str, Any] = common.gemm | strides | {"m": m, "top_k": top_k, "experts": None}
        if gate:
            arguments |= dict(zip(("LIMIT", "ALPHA", "OFFSET"), map(float, gate), strict=True))
        a = "a_rows" if copied else "a"
        tensors: tuple[str, ...] = (a, "b", "scales", "bias", "out", a if self.fused else "a_tiles")
        if experts:
            down = most_tiles(m, experts, self.block_m)
            tensors += ("tile_experts", "tile_count", "tile_rows")
        else:
            down = ceil_div(m, self.block_m)
            arguments["tile_count"] = arguments["tile_experts"] = arguments["tile_rows"] = None
        tiles, rows = down * ceil_div(n, self.block_n), m // top_k
        clusters = tiles if self.splits else min(tiles, gpu.processors)
        arguments["CLAIMS"] = bool(experts) and not self.fused and not self.splits and not self.balanced
        arguments["partials_start"] = None
        size = COUNTERS_BYTES.value + down * common.tile_bytes
        if self.balanced:
            clusters, arguments["partials_start"] = gpu.processors, size
            size += clusters * common.partial_bytes
        arguments["launch_pdl"] = bool(experts) or not self.fused
        gemm = Launch(hopper_wgmma_gemm, (clusters,), tensors, arguments)
        if copied:
            return Schedule((TorchCall(copy_rows, ("a", a)), gemm), (Scratch(a, (rows, k), dtype),))
        if self.fused:
            return Schedule((gemm,))

        arguments, tensors = common.quantize | strides | {"m": rows, "top_k": top_k}, ("a", "a_tiles", "b", "scales")
        arguments |= {"FOLLOWS_SORT": bool(gate), "launch_pdl": bool(experts)}
        if experts:
            tensors += ("pair_places",)
        else:
            arguments["pair_places"] = None
        sharers = arguments["SHARERS"]
        blocks = ceil_div(rows * ceil_div(k, sharers * QUANTIZE_K) * sharers, QUANTIZING_WARPS)
        spare = common.prefetch_blocks if down == 1 and not experts else 0  # With more rows, DRAM is not the bound.
        quantize = Launch(hopper_quantize, (blocks + spare,), tensors, arguments)
        return Schedule((quantize, gemm), (Scratch("a_tiles", (size,), torch.uint8),))

    def prepare_unsorted(self, problem: Problem) -> Schedule | None:
        """For one token. The first GEMM is then the call's first launch."""
        # The grid has a row of tiles for each expert that may be named.
        if not self.fused or self.gathers(problem.activation_bits) or problem.m > problem.experts:
            return None
        (gemm,) = self.prepare(problem).steps
        assert isinstance(gemm, Launch)
        unsorted = {"experts": problem.experts, "tile_count": None, "tile_rows": None, "launch_pdl": not problem.gate}
        return Schedule((gemm._replace(tensors=(*gemm.tensors[:-3], "ids"), arguments=gemm.arguments | unsorted),))

    def split_steps(self, k: int, bits: int) -> int:
        """The stages in one block's part of K. Sums that are promoted together must lie under one factor of A."""
        stage_k = self.stage_k(bits)
        any_start = self.split_k == 1 or self.interleave > 1 or self.fused or bits == 16
        unit = 1 if any_start else QUANTIZE_K // stage_k
        return ceil_div(k, stage_k * self.split_k * unit) * unit

    @functools.lru_cache(maxsize=2**14)  # noqa: B019
    def arguments(self, n: int, k: int, bits: int) -> Arguments | None:
        """None if the tile does not fit in an SM."""
        steps, stage_k, span = self.split_steps(k, bits), self.stage_k(bits), self.span(bits)
        gathers, tallest = self.gathers(bits), TALLEST[self.warpgroups]
        if self.block_m > {0: tallest.without, QUANTIZE_K: tallest.float32}.get(span, tallest.packed):
            return None
        if stage_k < 128 and self.interleave > 1:  # `exact_sums` takes 128 of K at a time, all from one turn.
            return None
        usual = 3 if self.block_m >= 128 and self.block_n > 64 and not self.splits else STAGES[self.block_n]
        compiled = {
            "RUN": 8 if n % 8 == 0 else 4 if n % 4 == 0 else 1,
            "RAGGED_K": k % 256 != 0,
            "BITS": bits,
            "SPAN": span,
            "PACKS": span > 0 and self.block_m > tallest.float32,
            "GATHERS": gathers,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "INTERLEAVE": self.interleave,
            "SPLIT_K": self.split_k,
            "STREAM_K": self.balanced,
            "CLAIMS": False,
            "RESIDENT": steps if self.fused and not gathers else 0,
            "STAGE_K": stage_k,
            "STAGES": self.stages or min(usual * 256 // stage_k, MOST_STAGES),
        }
        tile = tile_geometry(False, None, None, None, *compiled.values())
        # With the shortest stage, a consumer waits for the next before it has released the last.
        if tile.stages.value < (3 if stage_k == 64 else 2) * self.interleave or tile.size.value > SHARED_BYTES:
            return None
        # A block that leaves registers free can start beside the launch before it.
        small = not gathers and self.block_m <= (64 if self.warpgroups == 2 else 32)
        registers = 255 if self.warpgroups == 1 else 96 if small else 128
        gemm = compiled | {"n": n, "k": k, "split_steps": steps, "LIMIT": None, "ALPHA": None, "OFFSET": None}
        gemm |= {"REGISTERS": registers, "maxnreg": registers, "num_warps": 8 if self.warpgroups == 1 else 16}
        gemm |= {"num_ctas": self.split_k}
        if self.fused:
            return Arguments(gemm, {}, 0, 0, 0)
        quantize: dict[str, Any] = {
            "n": n,
            "k": k,
            "block_m": self.block_m,
            "splits": self.split_k,
            "part": steps * stage_k,
            "run": 1 if self.splits or self.balanced else max(span // stage_k, 1),
            "BITS": bits,
            "SHARERS": max(span // QUANTIZE_K, 1),
            "row_shift": tile.row_shift.value,
            "num_warps": QUANTIZING_WARPS,
        }
        most = PREFETCH_LINES if n * k // 2 > SHORT_GEMM_BYTES else FEWER_LINES
        lines = min(ceil_div(n, 32) * 32 * self.split_k * min(steps, 2 * self.interleave), most)
        size = ceil_div(k, stage_k) * (tile.factor_bytes.value + self.block_m * tile.row_bytes.value)
        return Arguments(gemm, quantize, size, lines // (32 * QUANTIZING_WARPS), tile.partial_bytes.value)
