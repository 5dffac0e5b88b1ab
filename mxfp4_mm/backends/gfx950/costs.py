"""Which tile of each gfx950 kernel suits a dense call, and at what cost. The costs follow the emulator's estimate."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from mxfp4_mm.backends.gfx950.pipelined import PipelinedPlan
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan, rotates_in_gemm, shared_rows_plan
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import ceil_div

Costs = tuple[tuple[PipelinedPlan, float], ...]

LAUNCH_US = 2.2  # what a further launch adds, even if it has little to do
CU_BYTES_PER_US = 46_000  # L1's bytes in flight over the latency of memory
DISPATCH_US = 0.0037  # for each workgroup of the first round
ROTATING_LAUNCH_US = 2.6
ROTATED_PER_US = 1.1e5  # elements of A by a CU, for each product of two terms
STORED_PER_US = 2.9e6  # elements of the result, by all CUs
WEIGHT_BYTES = 17 / 32  # of a code and its share of a scale


def reduce_us(m: int, n: int, split_k: int) -> float:
    """The launch that sums the parts of K, with their writing and reading."""
    return 1.9 + split_k * m * n / 5e5 + DISPATCH_US * m * n / 256 if split_k > 1 else 0


@functools.lru_cache(maxsize=4096)
def best_fused_tile(m: int, n: int, k: int, processors: int) -> tuple[float, SharedRowsPlan]:
    """The tile that fills the CUs with the fewest bytes through each, and its cost in microseconds."""
    options = []
    for block_m in (16, 32, 64)[: 1 + (m > 16) + (m > 32)]:
        for split_k in (1, 2, 4, 8) if k > 2048 and block_m < 64 else (1,):
            down = ceil_div(m, block_m) * split_k
            rounds = ceil_div(down * ceil_div(n, 256), processors)
            block_n = 16 * ceil_div(n, 16 * (rounds * processors // down))
            loaded = (2 * min(m, block_m) + WEIGHT_BYTES * block_n) * ceil_div(k, 512 * split_k) * 512
            if block_m > 16 and k > split_k * (2048 if block_m == 32 else 512):
                loaded *= 1.3  # It takes a loop, where quantizing so many rows is not hidden behind the loads.
            us = rounds * (0.7 + loaded / CU_BYTES_PER_US) + DISPATCH_US * min(down * n / block_n, processors)
            options.append((us + reduce_us(m, n, split_k), block_m, block_n, split_k))
    us, block_m, block_n, split_k = min(options)
    return us + m * n / STORED_PER_US, shared_rows_plan(block_m, block_n, k, split_k)


def fused_choice(problem: Problem) -> tuple[float, SharedRowsPlan]:
    """Chosen for 4 rows or for a power of two from 16 on, as every tile is a kernel to compile."""
    m, n, k = problem.shape
    return best_fused_tile(4 if m <= 4 else max(16, 1 << (m - 1).bit_length()), n, k, problem.gpu.processors)


def rotation_choice(problem: Problem, plan: SharedRowsPlan) -> tuple[float, SharedRowsPlan]:
    """The microseconds that any rotation adds, and the plan with the cheaper place for it."""
    if not problem.rotation:
        return 0, plan
    (m, n, k), bits = problem.shape, problem.activation_bits
    weights, part = min(m, problem.experts) or 1, plan.steps(k) * plan.block_k
    workgroups = weights * plan.tiles(ceil_div(m, weights), n) * plan.splits(k)
    rounds, mfmas = ceil_div(workgroups, problem.gpu.processors), 5 if problem.dtype == torch.float16 else 3
    in_gemm = rounds * (0.4 + mfmas * plan.block_m * part / ROTATED_PER_US)
    spared = rounds * min(m / weights, plan.block_m) * part * (16 - bits) / 8 / CU_BYTES_PER_US  # of A's loads
    once = ROTATING_LAUNCH_US - spared
    # Taller tiles have no registers to spare, nor have 16-bit experts, which load one tile during another.
    crowded = plan.block_m > 16 or (bits == 16 and problem.experts and m > problem.top_k)
    fits = rotates_in_gemm(plan, problem) and not crowded
    return (in_gemm, plan) if fits and in_gemm < once else (once, replace(plan, rotate_once=True))


def pipelined_tile(block_m: int, block_n: int, *, warps: int, stages: int, split_k: int = 1) -> PipelinedPlan:
    """Runs of tiles, 4 high, give each XCD a block of the result, so that its L2 serves both operands."""
    shape: dict[str, Any] = {"block_m": block_m, "block_n": block_n, "block_k": 256, "split_k": split_k}
    return PipelinedPlan(**shape, warps=warps, stages=stages, group_m=4, xcds=8)


# Each plan's microseconds a step, from the largest tile down.
PIPELINED_COSTS = (
    (pipelined_tile(256, 256, warps=8, stages=2), 1.95),
    (pipelined_tile(128, 256, warps=8, stages=2), 1.33),
    (pipelined_tile(128, 128, warps=4, stages=3), 0.8),
    (pipelined_tile(64, 128, warps=4, stages=3), 0.57),
    (pipelined_tile(64, 64, warps=4, stages=3), 0.4),
    (pipelined_tile(64, 64, warps=4, stages=3, split_k=4), 0.4),
)
PIPELINED_COSTS_8 = (
    (pipelined_tile(128, 256, warps=8, stages=2), 1.75),
    (pipelined_tile(128, 128, warps=8, stages=2), 1.3),
    (pipelined_tile(64, 128, warps=4, stages=3), 0.75),
    (pipelined_tile(64, 64, warps=4, stages=3), 0.58),
    (pipelined_tile(64, 64, warps=4, stages=3, split_k=4), 0.58),
)


def best_pipelined_tile(m: int, n: int, steps: int, processors: int, costs: Costs) -> tuple[float, PipelinedPlan]:
    """The tile whose rounds of workgroups take least, and their microseconds."""
    least, best = math.inf, costs[0][0]
    for plan, step_us in costs:
        split_k = plan.split_k
        workgroups = -(-m // plan.block_m) * -(-n // plan.block_n) * split_k
        us = -(-workgroups // processors) * (1 + steps / split_k * step_us) + DISPATCH_US * min(workgroups, processors)
        if split_k > 1:
            us += reduce_us(m, n, split_k)
        if us < least:
            least, best = us, plan
    return least, best


@functools.lru_cache(maxsize=1024)
def after_large_rows(plan: PipelinedPlan, rows: int) -> PipelinedPlan:
    return replace(plan, large_rows=rows)


def pipelined_costs(problem: Problem) -> Costs:
    return PIPELINED_COSTS if problem.activation_bits == 4 else PIPELINED_COSTS_8


def pipelined_choice(problem: Problem) -> tuple[float, PipelinedPlan]:
    """The microseconds of the call's launches, and one tile for all rows, or for those left over by full rounds."""
    m, n, k = problem.shape
    processors, steps, across = problem.gpu.processors, ceil_div(k, 256), ceil_div(n, 256)
    us, plan = best_pipelined_tile(m, n, steps, processors, pipelined_costs(problem))
    rounds = ceil_div(m, 256) * across // processors if problem.activation_bits == 4 else 0
    if 0 < (large_rows := rounds * processors // across * 256) < m:
        rest_us, rest = best_pipelined_tile(m - large_rows, n, steps, processors, PIPELINED_COSTS[1:-1])
        if (both_us := rounds * (1 + steps * PIPELINED_COSTS[0][1]) + LAUNCH_US + rest_us) < us:
            us, plan = both_us, after_large_rows(rest, large_rows)
    return us + m * n / STORED_PER_US + LAUNCH_US + DISPATCH_US * ceil_div(m, 32) * steps, plan
