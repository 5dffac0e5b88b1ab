"""Estimates a plan's time in SM clocks, from counts of its work and the GPU's own rates.

The constants are published rates and round guesses. They are not fitted to timings.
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
L2_BYTES_A_CLOCK, LATENCY, LAUNCH = 32, 1200, 3500
RESERVED_BYTES = 1024  # of shared memory, for each block
# Instructions of a lane: to decode a word of codes, and to load and ready the 8 elements of A that meet it.
DECODE, READY, ROUND, SPLIT = 19, 5, 40, 28


def slowest(*times: float) -> float:
    """Work on different units overlaps, but not wholly."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def resident_blocks(plan: MmaPlan, gpu: Gpu) -> int:
    by_memory = (gpu.shared_bytes + RESERVED_BYTES) // (plan.shared_bytes + RESERVED_BYTES)
    return min(by_memory, 2**16 // (plan.registers * plan.threads))


def streaming(size: float, gpu: Gpu) -> float:
    """An integrated GPU may report no memory clock."""
    return size / (0.85 * max(gpu.bytes_a_clock, 1) * gpu.processors)


def rounding(problem: Problem) -> float:
    return LAUNCH + streaming(4 * problem.m // problem.top_k * problem.k, problem.gpu)


def terms_of(problem: Problem) -> int:
    return 2 if problem.activation_bits == 16 and problem.dtype == torch.float16 else 1


def mma_clocks(plan: MmaPlan, problem: Problem) -> float:
    (m, n, k), gpu, terms = problem.shape, problem.gpu, terms_of(problem)
    weights = problem.experts * -math.expm1(-m / problem.experts) if problem.experts else 1  # that are read
    down, part = weights * math.ceil(m / weights / plan.block_m), plan.part(k)
    splits = ceil_div(k, part)
    blocks = math.ceil(down * ceil_div(n, plan.block_n) * splits / gpu.processors)  # of the busiest SM
    together = min(blocks, resident_blocks(plan, gpu))

    eights = plan.block_m // 8
    ready = READY + ROUND * plan.fused + SPLIT * (terms - 1)
    lane_words = part // 32 * plan.warps // plan.k_warps
    instructions = lane_words * (2 * plan.panels * (DECODE + eights * terms) + eights * ready)
    instructions += part // plan.block_k * plan.warps * (20 + plan.stage_bytes // (4 * plan.threads))
    issue = instructions / 4 * (1 + 4 / (together * plan.warps))  # Few warps leave a scheduler idle.
    mma = plan.block_m * plan.block_n * part * terms / RATES.get(gpu.arch, OTHER_RATES).mma
    loaded = (BYTES_A_WEIGHT * plan.block_n + 2 * m / down) * part
    steps = part / plan.block_k
    memory = max(loaded / L2_BYTES_A_CLOCK, steps * LATENCY / ((plan.stages - 1) * together))
    busy = max(blocks * slowest(issue, mma, memory), streaming(weights * BYTES_A_WEIGHT * n * k, gpu))
    total = busy + 0.1 * blocks * slowest(issue, mma, memory) + LATENCY * (1 + blocks / together**2)
    if splits > 1:
        total += LAUNCH + 8 * splits * m * n / (L2_BYTES_A_CLOCK / 2 * gpu.processors)
    return total + (rounding(problem) if problem.activation_bits != 16 and not plan.fused else 0)


def expanded_clocks(plan: ExpandedPlan, problem: Problem) -> float:
    (m, n, k), gpu, terms = problem.shape, problem.gpu, terms_of(problem)
    product = terms * ceil_div(m, 64) * 64 * n * k / (0.8 * RATES.get(gpu.arch, OTHER_RATES).best * gpu.processors)
    total = max(product, streaming(2 * n * k, gpu)) + streaming((2 + BYTES_A_WEIGHT) * n * k + 6 * terms * m * n, gpu)
    total += 3 * LAUNCH * ceil_div(n, plan.block_n)
    return total + (rounding(problem) if problem.activation_bits != 16 or terms > 1 else 0)
