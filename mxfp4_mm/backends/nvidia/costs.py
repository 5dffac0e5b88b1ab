"""Estimates a plan's time in SM clocks, from counts of its work and the GPU's own rates.

`benchmarks/mma/fit.py` fits the constants to timings on an H200. On other GPUs they are an assumption.
"""

import math
from typing import NamedTuple

import torch

from mxfp4_mm.backends.common.expanded import ExpandedPlan
from mxfp4_mm.backends.nvidia.mma import MmaPlan
from mxfp4_mm.runtime.problem import Gpu, Problem
from mxfp4_mm.runtime.schedule import ceil_div


class Rates(NamedTuple):
    """An SM's multiply-adds a clock, in bfloat16 with float32 sums."""

    mma: int  # by mma.sync
    best: int  # by the instructions that cuBLAS uses


RATES = {"sm80": Rates(1024, 1024), "sm90": Rates(1280, 2048), "sm100": Rates(1024, 4096), "sm103": Rates(1024, 4096)}
OTHER_RATES = Rates(256, 256)  # GeForce's
BYTES_A_WEIGHT = 1 / 2 + 1 / 32
RESERVED_BYTES = 1024  # of shared memory, for each block


class Costs(NamedTuple):
    # A lane's instructions: to decode a word of codes; to load the 8 elements of A that meet it, and to round them; for
    # a step; and for each of its copies.
    decode: float = 22.3
    ready: float = 14.5
    rounding: float = 53.1
    step: float = 14.9
    copy: float = 2.32
    idle_warps: float = 2.8  # With this many warps on an SM, its schedulers are idle half the time.
    mma_share: float = 0.691  # of the published rate
    pass_share: float = 0.653  # of DRAM's, in a launch that rounds A
    expand_share: float = 0.779  # and in those that dequantize and store
    l2_bytes: float = 91.3  # that an SM gets in a clock
    latency: float = 458  # of a load
    ends: float = 1760  # of a block, before and after its loop
    fill: float = 0.00803  # for each byte of the first stages, which nothing overlaps
    store: float = 0.117  # for each sum of a block
    partial: float = 0.218  # for each partial sum, on one SM
    launch: float = 5120
    overlap: float = 2.26  # The exponent with which the times of different units are added.


COSTS = Costs()
DRAM_SHARE = 0.85  # of its peak, for reads. An H200's is not what bounds these kernels, so this is not fitted.
DENSE_SHARE = 0.76  # of the published rate, which cuBLAS reaches on an H200
SPLIT_INSTRUCTIONS = 28  # to split 8 elements of float16, by count


def resident_blocks(plan: MmaPlan, gpu: Gpu) -> int:
    by_memory = (gpu.shared_bytes + RESERVED_BYTES) // (plan.shared_bytes + RESERVED_BYTES)
    return min(by_memory, 2**16 // (plan.registers * plan.threads))


def streaming(size: float, gpu: Gpu, share: float = DRAM_SHARE) -> float:
    """An integrated GPU may report no memory clock."""
    return size / (share * max(gpu.bytes_a_clock, 1) * gpu.processors)


def rounding(problem: Problem, costs: Costs) -> float:
    return costs.launch + streaming(4 * problem.m // problem.top_k * problem.k, problem.gpu, costs.pass_share)


def terms_of(problem: Problem) -> int:
    return 2 if problem.activation_bits == 16 and problem.dtype == torch.float16 else 1


def wave_clocks(plan: MmaPlan, problem: Problem, rows: float, blocks: int, costs: Costs) -> float:
    """For so many blocks together on an SM, each with so many rows."""
    part, terms, eights = plan.part(problem.k), terms_of(problem), plan.block_m // 8
    steps, copies = part / plan.block_k, plan.stage_bytes / (16 * plan.threads)
    ready = costs.ready + costs.rounding * plan.fused + SPLIT_INSTRUCTIONS * (terms - 1)
    instructions = part / (32 * plan.k_warps) * (2 * plan.panels * (costs.decode + eights * terms) + eights * ready)
    issue = (instructions + steps * (costs.step + costs.copy * copies)) * (blocks * plan.warps + costs.idle_warps) / 4
    rate = costs.mma_share * RATES.get(problem.gpu.arch, OTHER_RATES).mma
    mma = blocks * plan.block_m * plan.block_n * part * terms / rate
    loading = blocks * (BYTES_A_WEIGHT * plan.block_n + 2 * rows) * part / costs.l2_bytes
    waiting = steps * costs.latency / (plan.stages - 1)
    loop = sum(time**costs.overlap for time in (issue, mma, loading, waiting)) ** (1 / costs.overlap)
    ends = costs.ends + costs.fill * plan.stage_bytes * min(plan.stages - 1, steps)
    return float(loop) + ends + costs.store * plan.block_m * plan.block_n * plan.k_warps


def mma_clocks(plan: MmaPlan, problem: Problem, costs: Costs) -> float:
    (m, n, k), gpu = problem.shape, problem.gpu
    weights = problem.experts * -math.expm1(-m / problem.experts) if problem.experts else 1  # that are read
    down, splits = weights * math.ceil(m / weights / plan.block_m), ceil_div(k, plan.part(k))
    blocks = math.ceil(down * ceil_div(n, plan.block_n) * splits / gpu.processors)  # of the busiest SM
    waves, rest = divmod(blocks, together := resident_blocks(plan, gpu))
    busy = waves * wave_clocks(plan, problem, m / down, together, costs) if waves else 0
    busy += wave_clocks(plan, problem, m / down, rest, costs) if rest else 0
    reading = streaming(weights * BYTES_A_WEIGHT * n * k, gpu)
    total = float((busy**costs.overlap + reading**costs.overlap) ** (1 / costs.overlap))
    if splits > 1:
        total += costs.launch + costs.partial * splits * m * n / gpu.processors
    return total + (rounding(problem, costs) if problem.activation_bits != 16 and not plan.fused else 0)


def expanded_clocks(plan: ExpandedPlan, problem: Problem, costs: Costs) -> float:
    (m, n, k), gpu, terms = problem.shape, problem.gpu, terms_of(problem)
    rate = DENSE_SHARE * RATES.get(gpu.arch, OTHER_RATES).best * gpu.processors
    total = max(terms * ceil_div(m, 64) * 64 * n * k / rate, streaming(2 * n * k, gpu))
    total += streaming((2 + BYTES_A_WEIGHT) * n * k + (4 * terms + 2) * m * n, gpu, costs.expand_share)
    total += (3 * ceil_div(n, plan.block_n) - 1) * costs.launch
    return total + (rounding(problem, costs) if problem.activation_bits != 16 or terms > 1 else 0)


def clocks(plan: MmaPlan | ExpandedPlan, problem: Problem, costs: Costs = COSTS) -> float:
    return mma_clocks(plan, problem, costs) if isinstance(plan, MmaPlan) else expanded_clocks(plan, problem, costs)
