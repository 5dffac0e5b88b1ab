"""Hopper (H100, H200): which kernel and tile suit a call."""

import bisect
import functools
import math

import numpy as np

from mxfp4_mm.backends.common.experts_schedule import experts_schedule
from mxfp4_mm.backends.hopper.costs import Rows, estimate
from mxfp4_mm.backends.hopper.lanes import HopperLanesPlan
from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan
from mxfp4_mm.leaderboard.configs import Entry, Shape
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, ceil_div

# The fastest of the plans raced on an H100.
# fmt: off
PINS: dict[Shape, Entry] = {
    (4, 2880, 512):    {"kernel": "hopper_lanes", "block_m": 8, "block_n": 32, "warps": 8, "share": 2},
    (16, 2112, 7168):  {"kernel": "hopper_wgmma", "block_m": 16, "block_n": 64, "interleave": 2, "split_k": 2},
    (32, 4096, 512):   {"kernel": "hopper_lanes", "block_m": 16, "block_n": 64, "warps": 16, "share": 4},
    (32, 2880, 512):   {"kernel": "hopper_lanes", "block_m": 16, "block_n": 64, "warps": 16, "share": 4},
    (64, 7168, 2048):  {"kernel": "hopper_wgmma", "block_m": 64, "block_n": 64, "stages": 6},
    (256, 3072, 1536): {"kernel": "hopper_wgmma", "block_m": 128, "block_n": 64, "stages": 4},
}
# fmt: on

FEW_ROWS_PLANS = [
    HopperWgmmaPlan(block_m=rows, block_n=columns, interleave=interleave, split_k=parts, fused=True)
    for rows in (8, 16)
    for columns, interleave in ((64, 3), (128, 1), (192, 1))
    for parts in (1, 2, 4, 8)
]
DENSE_PLANS = [
    *(HopperWgmmaPlan(block_m=rows) for rows in (8, 16, 32, 48, *range(64, 193, 8))),
    *(HopperWgmmaPlan(block_m=rows, split_k=2) for rows in (8, 16, 32, 48, 64, 72, 96, 128, 136, 160, 176, 192)),
    *(HopperWgmmaPlan(block_m=rows, split_k=parts) for rows in (16, 32, 48, 72, 128) for parts in (4, 8)),
    *(HopperWgmmaPlan(block_m=rows, block_n=192) for rows in (8, 16, 32, 48, *range(64, 193, 8))),
    *(
        HopperWgmmaPlan(block_m=rows, block_n=192, split_k=parts)
        for rows in (16, 32, 48, 72, 96)
        for parts in (2, 4, 8)
    ),
    *(HopperWgmmaPlan(block_m=rows, block_n=64) for rows in (64, 96, 128)),
    *(
        HopperWgmmaPlan(block_m=rows, block_n=64, interleave=3 if rows <= 24 else 2, split_k=parts)
        for rows in (8, 16, 24, 32, 40, 48, 64, 72, 96)
        for parts in (1, 2, 4)
    ),
    *(HopperWgmmaPlan(block_m=rows, stream_k=True) for rows in (32, 40, 48, 64, 72, 96, *range(128, 193, 8))),
    *FEW_ROWS_PLANS,
]
# The tallest tiles do better to gather A.
PLANS_FOR_16_BITS = [
    *DENSE_PLANS,
    *(HopperWgmmaPlan(block_m=rows, fused=True) for rows in (32, 64, 96, 128, 160, 192, 224, 240, 256)),
    *(HopperWgmmaPlan(block_m=rows, block_n=192, fused=True) for rows in range(96, 209, 8)),
    *(HopperWgmmaPlan(block_m=rows, block_n=64, fused=True) for rows in (32, 64, 128)),
]
# Up to the rows that an expert gets on average. Tiles are taller, since routing is uneven and spare rows cost little.
EXPERTS_PLANS = [
    (1.5, HopperWgmmaPlan(block_m=16, stages=6)),
    (8, HopperWgmmaPlan(block_m=32, stages=6)),
]
# Up to this many pairs in all. With few waves of tiles, a launch more costs less than the last wave's idle SMs.
FEW_PAIRS_PLANS = [
    (12, HopperWgmmaPlan(block_m=8, fused=True, stages=6)),
    (40, HopperWgmmaPlan(block_m=8, stream_k=True, stages=6)),
]
WIDE_96, WIDE_128, WIDE_160, WIDE_192 = (HopperWgmmaPlan(block_m=rows, block_n=192) for rows in (96, 128, 160, 192))
ROWS_48, ROWS_64 = (HopperWgmmaPlan(block_m=rows, stages=6) for rows in (48, 64))
FP8_EXPERTS_PLANS = [(40, ROWS_64), (80, WIDE_96), (math.inf, HopperWgmmaPlan(block_m=160))]
TALL_EXPERTS_PLANS = {
    4: FP8_EXPERTS_PLANS,
    8: FP8_EXPERTS_PLANS,
    16: [(28, ROWS_48), (40, ROWS_64), (96, WIDE_128), (224, WIDE_192), (math.inf, WIDE_160)],
}
FEW_EXPERTS_PLANS = [*FEW_ROWS_PLANS, *(HopperWgmmaPlan(block_m=rows, block_n=64) for rows in (32, 128))]
FEW_ROWS_SHORT_K = HopperLanesPlan(block_m=8, block_n=32, warps=8, share=2)
MORE_ROWS_SHORT_K = HopperLanesPlan(block_m=16, block_n=64, warps=16, share=4)
# Plans change only at these M, to which the dispatcher rounds.
ROW_LIMITS = np.array(
    [1, 2, 4, *range(8, 512, 8), *(step << shift for shift in range(4, 10) for step in range(32, 64))], dtype=np.float64
)
# How much each matters. Batches and chunks of prompts are often round numbers, and seldom above 8192.
ROUND_ROWS = 0.5 * (np.log2(ROW_LIMITS) % 1 == 0) + 0.2 * ((ROW_LIMITS % 128 == 0) & (ROW_LIMITS < 1024))
ROW_WEIGHTS = (np.gradient(np.log(ROW_LIMITS)) + ROUND_ROWS) * (ROW_LIMITS <= 8192)
MOST_VARIANTS = 16  # that one weight has to compile


def fits(plan: HopperWgmmaPlan, problem: Problem) -> bool:
    return not (plan.fused and problem.rotation) and plan.fits(problem.n, problem.k, problem.activation_bits)


def fitting_plans(problem: Problem) -> list[HopperWgmmaPlan]:
    plans = PLANS_FOR_16_BITS if problem.activation_bits == 16 else DENSE_PLANS
    return [plan for plan in plans if fits(plan, problem)]


@functools.lru_cache(maxsize=1024)
def plans_by_rows(problem: Problem) -> tuple[list[int], list[HopperWgmmaPlan]]:
    """Limits of M, and the plan up to each.

    Plans are added greedily while they still gain anything on some M. Then each is chosen again, given the others.
    """
    plans = fitting_plans(problem)
    times = np.log([estimate(plan, problem, ROW_LIMITS) for plan in plans])
    losses, chosen = times - times.min(axis=0), list[int]()

    def loss() -> Rows:
        return np.asarray(losses[chosen].min(axis=0, initial=np.inf))

    def best_addition() -> int:
        return int(np.argmin(np.minimum(losses, loss()) ** 2 @ ROW_WEIGHTS))

    others = 1 + (3 if lanes_plan(problem) else 0)  # of the other kernels
    while len(chosen) + others < MOST_VARIANTS and loss()[ROW_WEIGHTS > 0].max() > 0.015:
        chosen.append(best_addition())
    for _ in range(2 * len(chosen)):
        del chosen[0]
        chosen.append(best_addition())
    best = np.array(chosen)[times[chosen].argmin(axis=0)]
    last = np.flatnonzero(np.append(best[1:] != best[:-1], True))
    return ROW_LIMITS[last[:-1]].astype(int).tolist(), [plans[index] for index in best[last]]


def fitting_experts_plans(problem: Problem) -> list[tuple[float, HopperWgmmaPlan]]:
    """Each with the most pairs that it is for."""
    by_rows = [*EXPERTS_PLANS, *TALL_EXPERTS_PLANS[problem.activation_bits]]
    plans = [(min(pairs, problem.experts), plan) for pairs, plan in FEW_PAIRS_PLANS]
    return [
        each for each in (*plans, *((rows * problem.experts, plan) for rows, plan in by_rows)) if fits(each[1], problem)
    ]


def experts_plan(problem: Problem) -> HopperWgmmaPlan:
    """If few tiles are to fill the SMs, the experts are estimated as one wide weight."""
    m, n, k = problem.shape
    plan = next(plan for pairs, plan in fitting_experts_plans(problem) if m <= pairs)
    hit = min(m, problem.experts)
    rows = ceil_div(m, hit)
    if hit * ceil_div(rows, plan.block_m) * ceil_div(n, plan.block_n) > 1.5 * problem.gpu.processors:
        return plan

    def waves_and_time(plan: HopperWgmmaPlan) -> tuple[int, float]:
        across = hit * ceil_div(n, plan.block_n)
        wide = Problem(rows, across * plan.block_n, k, problem.gpu, activation_bits=problem.activation_bits)
        waves = ceil_div(across * ceil_div(rows, plan.block_m) * plan.split_k, problem.gpu.processors)
        return waves, estimate(plan, wide, np.array([rows], dtype=np.float64))[0]

    return min((each for each in (plan, *FEW_EXPERTS_PLANS) if fits(each, problem)), key=waves_and_time)


def lanes_plan(problem: Problem) -> HopperLanesPlan | None:
    """With little to read, one trip to memory is most of the time, and a pipeline only adds to it."""
    m, n, k = problem.shape
    if problem.activation_bits != 4 or m > 32 or problem.rotation:
        return None
    if k <= 1024 and n <= 64 * problem.gpu.processors:
        return FEW_ROWS_SHORT_K if m <= 8 else MORE_ROWS_SHORT_K
    if k <= (4096 if m <= 8 else 2048) and -(-m // 16) * n <= 16 * problem.gpu.processors:
        return HopperLanesPlan(block_m=8 if m <= 8 else 16, block_n=16, warps=16)
    return None


def hopper_heuristic(problem: Problem) -> Plan:
    if problem.experts:
        return experts_plan(problem)
    if plan := lanes_plan(problem):
        return plan
    weight = Problem(1, *problem[1:4], activation_bits=problem.activation_bits, rotation=problem.rotation)
    limits, plans = plans_by_rows(weight)
    return plans[bisect.bisect_left(limits, problem.m)]


def hopper_candidates(problem: Problem) -> list[Plan]:
    """The wgmma plans with the lowest estimates and, for few rows, the other kernel's tiles."""
    if problem.experts:
        return [plan for _, plan in fitting_experts_plans(problem)]
    m = np.array([problem.m], dtype=np.float64)
    plans: list[Plan] = [*sorted(fitting_plans(problem), key=lambda plan: estimate(plan, problem, m)[0])[:12]]
    if problem.m <= 32 and problem.activation_bits == 4 and not problem.rotation:
        plans += [
            HopperLanesPlan(block_m=8 if problem.m <= 8 else 16, block_n=columns, warps=warps, share=share)
            for columns, warps, share in ((16, 16, 1), (32, 8, 1), (32, 8, 2), (64, 8, 2), (64, 16, 4))
        ]
    return plans


HOPPER_BACKEND = Backend(
    (HopperLanesPlan, HopperWgmmaPlan), hopper_heuristic, hopper_candidates, experts_schedule, PINS
)
