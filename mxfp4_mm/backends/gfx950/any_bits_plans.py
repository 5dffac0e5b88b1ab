"""Which tile of the any_bits kernel suits a problem. The rules come from counts, not from timings."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mxfp4_mm.backends.common.experts_gemm import rows_per_weight
from mxfp4_mm.backends.gfx950.dot_scaled import DotScaledPlan
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, ceil_div


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    mfma: int = 16
    waves_per_eu: int = 2  # With 1, a wave may take all 512 registers.


# From the largest down. Small tiles take long steps, to keep more of B in flight; large ones would spill.
SCALED_TILES = (
    Tile(128, 256, 256, warps=8),
    Tile(128, 128, 256, warps=8),
    Tile(64, 128, 256),
    Tile(64, 64, 512),
    Tile(32, 128, 512, warps=8),
    Tile(32, 64, 512),
    Tile(16, 128, 512, warps=8),
    Tile(16, 64, 512),
    Tile(16, 32, 512, warps=2),
)
WIDENED_TILES = (
    Tile(128, 128, 256, mfma=32, waves_per_eu=1),
    Tile(64, 128, 256, waves_per_eu=1),
    Tile(64, 64, 256),
    Tile(32, 64, 512),
    Tile(16, 64, 512),
    Tile(16, 32, 512, warps=2),
)
FLOAT16_TILES = (  # A's two bfloat16 parts take twice the registers.
    Tile(64, 64, 256, waves_per_eu=1),
    Tile(16, 64, 256),
    Tile(16, 32, 256, warps=2),
)


def tiles_for(bits: int, dtype: torch.dtype) -> tuple[Tile, ...]:
    return SCALED_TILES if bits < 16 else FLOAT16_TILES if dtype == torch.float16 else WIDENED_TILES


def count_workgroups(problem: Problem, tile: Tile) -> int:
    """Those with work to do, if routing is even."""
    return max(ceil_div(problem.m, tile.block_m), min(problem.experts, problem.m)) * ceil_div(problem.n, tile.block_n)


def parts_of_k(problem: Problem, tile: Tile) -> int:
    """As many as fill the CUs. Only a long K repays the launch that sums them."""
    if problem.k < 4096 or problem.experts or tile.block_m > 16:
        return 1
    return max(1, min(problem.gpu.processors // count_workgroups(problem, tile), problem.k // 1024, 16))


@functools.cache
def tile_plan(tile: Tile, split_k: int, quantize_once: bool) -> DotScaledPlan:
    """Checking a plan's options takes longer than choosing it."""
    group_m = 4 if tile.block_m >= 64 else 1
    return DotScaledPlan(**tile._asdict(), split_k=split_k, group_m=group_m, quantize_once=quantize_once)


def any_bits_plan(problem: Problem, tile: Tile) -> DotScaledPlan:
    if problem.k <= 256:
        tile = tile._replace(block_k=256)
    # Each tile across N would quantize its rows again. With many rows or tiles, a launch that does it once costs less.
    many_tiles = count_workgroups(problem, tile) > 4 * problem.gpu.processors
    once = problem.activation_bits < 16 and (tile.block_m > 32 or many_tiles)
    return tile_plan(tile, parts_of_k(problem, tile), once)


def any_bits_heuristic(problem: Problem) -> DotScaledPlan:
    """The largest tile that its rows half fill and that gives most CUs a workgroup."""
    rows, enough = max(rows_per_weight(problem), 16), 2 * problem.gpu.processors // 3
    tiles = [tile for tile in tiles_for(problem.activation_bits, problem.dtype) if tile.block_m < 2 * rows]
    if problem.experts:  # The height follows the rows alone, so that one sort serves both GEMMs.
        tiles = [tile for tile in tiles if tile.block_m == tiles[0].block_m]
    filling = (tile for tile in tiles if count_workgroups(problem, tile) * parts_of_k(problem, tile) >= enough)
    return any_bits_plan(problem, next(filling, tiles[-1]))


def any_bits_candidates(problem: Problem) -> list[Plan]:
    """The tiles of about the usual height, then the usual one with one option changed."""
    usual = any_bits_heuristic(problem)
    tiles = [
        tile for tile in tiles_for(problem.activation_bits, problem.dtype) if 1 / 2 <= tile.block_m / usual.block_m <= 2
    ]
    changes: list[dict[str, Any]] = [{"block_k": 256}, {"stages": 1}, {"b_cache": ".cg"}, {"split_k": 1}, {"mfma": 16}]
    if problem.activation_bits < 16:
        changes.append({"quantize_once": not usual.quantize_once})
    return [*(any_bits_plan(problem, tile) for tile in tiles), *(replace(usual, **change) for change in changes)]
