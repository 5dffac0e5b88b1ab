"""The plans that `mxfp4-mm tune` races for a dense call on gfx950."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mxfp4_mm.backends.gfx950.aiter import AiterPlan, aiter_can_run
from mxfp4_mm.backends.gfx950.costs import (
    PIPELINED_COSTS,
    PIPELINED_COSTS_8,
    fused_choice,
    pipelined_choice,
    pipelined_tile,
)
from mxfp4_mm.backends.gfx950.dot_scaled import DotScaledPlan, gfx950_plain_plan, quantize_once_plan
from mxfp4_mm.backends.gfx950.pipelined import PipelinedPlan
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan, shared_rows_plan
from mxfp4_mm.backends.gfx950.tiles import eight_wave_plan, float_choice, lds_bytes_an_element
from mxfp4_mm.leaderboard.configs import GFX950_GLUON, GFX950_PLAIN, Entry, Shape
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, ceil_div, plan_from_entry

# What executes the fewest instructions. The estimate puts these behind the pinned plans, but the card may not.
FEWEST_INSTRUCTIONS: dict[Shape, Plan] = {
    (64, 7168, 2048): SharedRowsPlan(block_m=16, block_n=128, block_k=2048, warps=8, b_cache=".cg"),
    (256, 3072, 1536): SharedRowsPlan(block_m=16, block_n=256, block_k=1536, warps=8, group_lanes=2),
}


def pinned_in(table: dict[Shape, Entry], problem: Problem) -> Plan | None:
    entry = table.get(problem.shape)
    return plan_from_entry(entry, (SharedRowsPlan, PipelinedPlan, DotScaledPlan, AiterPlan)) if entry else None


def fused_tiles(problem: Problem) -> Iterator[Plan]:
    """The tiles that give a fair share of the CUs work, and none much more than the others."""
    m, n, k = problem.shape
    processors = problem.gpu.processors
    for block_m in (16, 32) if m > 16 else (16,):
        for block_n in (16, 32, 64, 128, 256):
            tiles = ceil_div(m, block_m) * ceil_div(n, block_n)
            for split_k in {1, max(1, min(processors // tiles, k // 512, 16))} if k > 2048 else (1,):
                if processors // 3 <= tiles * split_k <= 3 * processors // 2:
                    yield shared_rows_plan(block_m, block_n, k, split_k)


def variations(usual: SharedRowsPlan, problem: Problem) -> Iterator[Plan]:
    """The choices that public entries disagree on, or that the estimate cannot settle, one at a time."""
    changes: list[dict[str, Any]] = [{"convert": "bf16"}, {"b_cache": ".cg"}, {"out_cache": ""}, {"xcds": 8}]
    changes += [{"group_lanes": 4}, {"interleave": not usual.interleave}]
    if problem.m > usual.block_m:
        changes.append({"group_m": 4})
    yield from (replace(usual, **change) for change in changes)
    if problem.m > 16:
        yield SharedRowsPlan(block_m=32, block_n=128, block_k=512, mfma=32, group_lanes=2)


def four_bit_candidates(problem: Problem) -> list[Plan]:
    m, n, _ = problem.shape
    pinned, (fused_us, usual) = pinned_in(GFX950_GLUON, problem), fused_choice(problem)
    pipelined_us, pipelined = pipelined_choice(problem)
    plans = [pinned, usual, FEWEST_INSTRUCTIONS.get(problem.shape), pipelined, quantize_once_plan(m, n)]
    plans.append(pinned_in(GFX950_PLAIN, problem) or gfx950_plain_plan(problem))
    if fused_us < 1.5 * pipelined_us:
        plans += [*fused_tiles(problem), *variations(pinned if isinstance(pinned, SharedRowsPlan) else usual, problem)]
    if pipelined_us < fused_us:
        plans += [*(plan for plan, _ in PIPELINED_COSTS), pipelined_tile(128, 128, warps=8, stages=2)]
        plans += [replace(pipelined, xcds=1), replace(pipelined, out_cache="")]
    if aiter_can_run(problem):
        plans.append(AiterPlan())
    return [plan for plan in dict.fromkeys(plans) if plan]


def float_candidates(problem: Problem) -> list[Plan]:
    """For 8 or 16 bits: the usual tile with one option changed, and other tiles of about its height."""
    (_, usual), bits, in_lds = float_choice(problem), problem.activation_bits, lds_bytes_an_element(problem)
    changes: list[dict[str, Any]] = [{}, {"b_cache": ".cg"}, {"out_cache": ""}, {"xcds": 9 - usual.xcds}]
    plans: list[Plan] = [replace(usual, **change) for change in changes]
    heights = [rows for rows in (16, 32, 64, 128) if 1 / 2 <= rows / usual.block_m <= 2 and rows * in_lds <= 256]
    plans += [eight_wave_plan(rows, width, problem.k, bits, 2, in_lds) for rows in heights for width in (128, 256)]
    return plans + [plan for plan, _ in PIPELINED_COSTS_8 if bits == 8 and problem.m > 16]


def gfx950_candidates(problem: Problem) -> list[Plan]:
    if problem.experts:
        return []
    return four_bit_candidates(problem) if problem.activation_bits == 4 else float_candidates(problem)
