"""NVIDIA GPUs from sm80 on, but for Hopper: which tile of the mma.sync kernel suits a call, or torch's matmul."""

import functools
from dataclasses import replace

from mxfp4_mm.backends.common.expanded import ExpandedPlan, expanded_plan
from mxfp4_mm.backends.common.experts_gemm import rows_per_weight
from mxfp4_mm.backends.common.experts_schedule import experts_schedule
from mxfp4_mm.backends.nvidia.costs import RESERVED_BYTES, clocks
from mxfp4_mm.backends.nvidia.mma import MmaPlan
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan

HEIGHTS = (8, 16, 32, 48, 64)
# (block_n, block_k, warps, k_warps). Narrow tiles fill the GPU with no second launch, and wide ones read less of A.
SHORT_TILES = ((32, 512, 8, 8), (64, 256, 4, 2))
TALL_TILES = ((32, 256, 4, 4), (32, 512, 8, 8), (128, 128, 4, 2), (128, 256, 8, 4))
MOST_STAGES = 6


@functools.cache
def tiles_of(block_m: int, shared_bytes: int) -> list[MmaPlan]:
    """Each with the stages of a block that has an SM to itself, and of one among as many as the registers allow."""
    plans = []
    for block_n, block_k, warps, k_warps in SHORT_TILES if block_m <= 16 else TALL_TILES:
        plan = MmaPlan(block_m=block_m, block_n=block_n, block_k=block_k, warps=warps, k_warps=k_warps)
        most = 2**16 // (plan.registers * plan.threads)
        room = [(shared_bytes + RESERVED_BYTES) // blocks - RESERVED_BYTES for blocks in range(1, most + 1)]
        alone, *shared = (min(size // plan.stage_bytes, MOST_STAGES) for size in room)
        counts = {alone, min((count for count in shared if count >= 3), default=alone)}
        plans += [replace(plan, stages=count) for count in sorted(counts) if count >= 2]
    return plans


@functools.cache
def plans_of(block_m: int, shared_bytes: int, rounds: bool, grouped: bool) -> list[MmaPlan]:
    return [
        replace(plan, split_k=split_k, fused=fused)
        for plan in tiles_of(block_m, shared_bytes)
        for split_k in ((1,) if grouped else (1, 2, 4, 8))
        for fused in ((False, True) if rounds and block_m <= 16 else (False,))
    ]


def ranked_plans(problem: Problem) -> list[Plan]:
    """The quickest first. Experts' tiles take their height from the routing alone, so one sort serves both GEMMs."""
    rows = rows_per_weight(problem)
    heights = [next((height for height in HEIGHTS if height >= rows), HEIGHTS[-1])]
    if rows > 32 and not problem.experts:
        heights = [32, 48, 64]
    kind = problem.gpu.shared_bytes, problem.activation_bits != 16 and not problem.rotation, bool(problem.experts)
    plans: list[MmaPlan | ExpandedPlan] = [plan for height in heights for plan in plans_of(height, *kind)]
    if rows > 64 and not problem.experts:
        plans.append(expanded_plan(problem))
    return [*sorted(plans, key=lambda plan: clocks(plan, problem))]


MMA_BACKEND = Backend(
    plans=(MmaPlan, ExpandedPlan),
    heuristic=lambda problem: ranked_plans(problem)[0],
    candidates=lambda problem: ranked_plans(problem)[:16],
    experts=experts_schedule,
)
