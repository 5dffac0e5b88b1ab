"""Hopper (H100, H200): which kernel and tile suit a call."""

import bisect
import functools
import math

import numpy as np

from mxfp4_mm.backends.common.backend import Backend
from mxfp4_mm.backends.hopper.costs import estimate
from mxfp4_mm.backends.hopper.lanes import HopperLanesPlan
from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, ceil_div

FEW_ROWS_PLANS = [
    HopperWgmmaPlan(block_m=rows, block_n=columns, interleave=interleave, split_k=parts, fused=True)
    for rows in (8, 16)
    for columns, interleave in ((64, 3), (128, 1), (192, 1))
    for parts in (1, 2, 4, 8)
]
DENSE_PLANS = [
    *(HopperWgmmaPlan(block_m=rows) for rows in (8, 16, 32, 48, *range(64, 257, 8))),
    *(HopperWgmmaPlan(block_m=rows, split_k=2) for rows in (8, 16, 32, 48, 64, 72, 96, 128, 136, 160, 176, 192)),
    *(HopperWgmmaPlan(block_m=rows, split_k=parts) for rows in (16, 32, 48, 72, 128) for parts in (4, 8)),
    *(HopperWgmmaPlan(block_m=rows, block_n=192) for rows in (8, 16, 32, 48, *range(64, 209, 8))),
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
    *FEW_ROWS_PLANS,
]
# These read 16-bit A as it lies.
GATHERING_PLANS = [
    *(HopperWgmmaPlan(block_m=rows, fused=True) for rows in (32, 64, 96, 128, 160, 192, 224, 240, 256)),
    *(HopperWgmmaPlan(block_m=rows, block_n=192, fused=True) for rows in range(96, 209, 8)),
    *(HopperWgmmaPlan(block_m=rows, block_n=64, fused=True) for rows in (32, 64, 128)),
]
# By the rows that an expert gets on average. Tiles are taller, since routing is uneven and spare rows cost little.
EXPERTS_PLANS = [
    (0.5, HopperWgmmaPlan(block_m=8, fused=True)),
    (1.5, HopperWgmmaPlan(block_m=16, stages=6)),
    (8, HopperWgmmaPlan(block_m=32, stages=6)),
    (40, HopperWgmmaPlan(block_m=64, stages=6)),
    (96, HopperWgmmaPlan(block_m=128, block_n=192)),
    (224, HopperWgmmaPlan(block_m=192, block_n=192)),
    (math.inf, HopperWgmmaPlan(block_m=160, block_n=192)),
    (math.inf, HopperWgmmaPlan(block_m=128)),
]
FEW_EXPERTS_PLANS = [*FEW_ROWS_PLANS, *(HopperWgmmaPlan(block_m=rows, block_n=64) for rows in (32, 128))]
FEW_ROWS_SHORT_K = HopperLanesPlan(block_m=8, block_n=32, warps=8, share=2)
MORE_ROWS_SHORT_K = HopperLanesPlan(block_m=16, block_n=64, warps=16, share=4)
# Plans change only at these M, to which the dispatcher rounds.
ROW_LIMITS = np.array(
    [1, 2, 4, *range(8, 512, 8), *(step << shift for shift in range(4, 10) for step in range(32, 64))], dtype=np.float64
)
MOST_PLANS = {4: 21, 8: 22, 16: 23}  # With the other kernels, one weight then has at most 24 variants to compile.


def fits(plan: HopperWgmmaPlan, problem: Problem) -> bool:
    return plan.arguments(problem.n, problem.k, problem.activation_bits) is not None


def fitting_plans(problem: Problem) -> list[HopperWgmmaPlan]:
    plans = DENSE_PLANS + GATHERING_PLANS if problem.activation_bits == 16 else DENSE_PLANS
    return [plan for plan in plans if fits(plan, problem)]


@functools.lru_cache(maxsize=1024)
def plans_by_rows(problem: Problem) -> tuple[list[int], list[HopperWgmmaPlan]]:
    """Limits of M, and the plan up to each. Plans are added greedily while they still gain anything on some M."""
    plans = fitting_plans(problem)
    times = np.log([estimate(plan, problem, ROW_LIMITS) for plan in plans])
    losses, weights = times - times.min(axis=0), np.gradient(np.log(ROW_LIMITS))
    # Batches and chunks of prompts are often round numbers.
    weights += 0.5 * (np.log2(ROW_LIMITS) % 1 == 0) + 0.2 * ((ROW_LIMITS % 128 == 0) & (ROW_LIMITS < 1024))
    chosen: list[int] = []
    loss = np.full(len(ROW_LIMITS), np.inf)
    while len(chosen) < MOST_PLANS[problem.activation_bits] and loss.max() > 0.015:
        chosen.append(int(np.argmin(np.minimum(losses, loss) ** 3 @ weights)))
        loss = np.minimum(loss, losses[chosen[-1]])
    best = np.array(chosen)[times[chosen].argmin(axis=0)]
    last = np.flatnonzero(np.append(best[1:] != best[:-1], True))
    return ROW_LIMITS[last[:-1]].astype(int).tolist(), [plans[index] for index in best[last]]


def experts_plan(problem: Problem) -> HopperWgmmaPlan:
    """If few tiles are to fill the SMs, the experts are estimated as one wide weight."""
    m, n, k = problem.shape
    plan = next(plan for rows, plan in EXPERTS_PLANS if m <= rows * problem.experts and fits(plan, problem))
    hit = min(m, problem.experts)
    rows = ceil_div(m, hit)
    if hit * ceil_div(rows, plan.block_m) * ceil_div(n, plan.block_n) > 1.5 * problem.gpu.processors:
        return plan

    def waves_and_time(plan: HopperWgmmaPlan) -> tuple[int, float]:
        across = hit * ceil_div(n, plan.block_n)
        wide = Problem(rows, across * plan.block_n, k, problem.gpu, activation_bits=problem.activation_bits)
        waves = ceil_div(across * ceil_div(rows, plan.block_m) * plan.split_k, problem.gpu.processors)
        return waves, estimate(plan, wide, np.array([rows]))[0]

    return min((each for each in (plan, *FEW_EXPERTS_PLANS) if fits(each, problem)), key=waves_and_time)


def lanes_plan(problem: Problem) -> HopperLanesPlan | None:
    """With little to read, one trip to memory is most of the time, and a pipeline only adds to it."""
    m, n, k = problem.shape
    if problem.activation_bits != 4 or m > 32:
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
    weight = Problem(1, problem.n, problem.k, problem.gpu, activation_bits=problem.activation_bits)
    limits, plans = plans_by_rows(weight)
    return plans[bisect.bisect_left(limits, problem.m)]


def hopper_candidates(problem: Problem) -> list[Plan]:
    """The wgmma plans with the lowest estimates and, for few rows, the other kernel's tiles."""
    if problem.experts:
        return [plan for _, plan in EXPERTS_PLANS if fits(plan, problem)]
    m = np.array([problem.m], dtype=np.float64)
    plans: list[Plan] = [*sorted(fitting_plans(problem), key=lambda plan: estimate(plan, problem, m)[0])[:12]]
    if problem.m <= 32 and problem.activation_bits == 4:
        plans += [
            HopperLanesPlan(block_m=8 if problem.m <= 8 else 16, block_n=columns, warps=warps, share=share)
            for columns, warps, share in ((16, 16, 1), (32, 8, 1), (32, 8, 2), (64, 8, 2), (64, 16, 4))
        ]
    return plans


HOPPER_BACKEND = Backend((HopperLanesPlan, HopperWgmmaPlan), hopper_heuristic, hopper_candidates)
