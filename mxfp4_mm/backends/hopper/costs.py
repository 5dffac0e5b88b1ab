"""An estimate of the wgmma kernel's time, in µs on an H100, for choosing among its plans."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxfp4_mm.backends.hopper.wgmma import QUANTIZE_K, HopperWgmmaPlan
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import ceil_div

Rows = NDArray[np.float64]


class LoopCosts(NamedTuple):
    """Of a step, which is 256 of K."""

    latency: float  # of a warpgroup's step
    latency_row: float
    step: float  # that it takes of its SM, however many warpgroups work
    decode: float  # and for each of them
    multiply_row: float
    stage: float  # each stage beyond a step's first
    tensor_row: float  # the least that a warpgroup takes of the tensor cores
    l2_kb: float  # that an SM loads, with all of them loading


class Costs(NamedTuple):
    launch: float  # and the wait for the first stage
    quantize: float  # a launch of its own
    quantize_mb: float  # that it reads
    written_mb: float  # that it writes, past what L2 keeps
    l2_mb: float  # written at half that cost
    fused_group: float  # that each consumer thread quantizes
    dram_mb: float
    tile: float  # starting and ending one
    tile_row: float
    split: float  # summing a K that warpgroups or blocks split
    split_row: float
    cluster: float  # on top of that, if blocks do
    stream: float  # stream-K's second start of a tile, and its flags
    left_kb: float  # of partial sums that a block leaves
    added_kb: float  # and that one adds
    idle: float  # The share of an idle SM's time that the others gain, by a higher clock and a freer L2.


# Fitted to timings of plans over M, N and K.
COSTS = Costs(
    launch=6.87,
    quantize=1.21,
    quantize_mb=0.489,
    written_mb=0.428,
    l2_mb=20.7,
    fused_group=0.641,
    dram_mb=0.382,
    tile=0.397,
    tile_row=0.00827,
    split=0.386,
    split_row=0.00594,
    cluster=0.92,
    stream=1.26,
    left_kb=0.015,
    added_kb=0.00885,
    idle=0.0702,
)
LOOP_COSTS = {
    "fp8": LoopCosts(0.29, 0.0013, 0.0948, 0.164, 0.0016, 0.02, 0.00229, 0.00795),
    "fp8, long span": LoopCosts(0.00306, 0.00254, 0.113, 0.162, 0.00129, 0.0484, 0.00243, 0.00501),
    "16 bits": LoopCosts(0.341, 0.00214, 0.041, 0.229, 0.00252, 0.000318, 0.00456, 0.0104),
    "16 bits, gathered": LoopCosts(0.216, 0.000884, 0.245, 0.209, 0.00324, 0.00215, 0.00397, 0.0155),
}


def loop_costs(plan: HopperWgmmaPlan, bits: int) -> LoopCosts:
    if bits == 16:
        return LOOP_COSTS["16 bits, gathered" if plan.source(bits) == "gathered" else "16 bits"]
    return LOOP_COSTS["fp8, long span" if plan.span(bits) > QUANTIZE_K else "fp8"]


def clusters_at_once(split_k: int, processors: int) -> int:
    """A cluster must lie within one GPC, and those have unequal numbers of SMs."""
    return max(processors // split_k if split_k <= 2 else processors * 7 // 8 // split_k, 1)


def smooth_max(*bounds: Rows | float) -> Rows:
    """Two limits that are close both show."""
    return np.asarray(sum(bound**8 for bound in bounds)) ** (1 / 8)


def estimate(plan: HopperWgmmaPlan, problem: Problem, m: Rows) -> Rows:
    """The time of one weight, for each of several M."""
    _, n, k, gpu, _, _, _, bits, *_ = problem
    c, loop, resident = COSTS, loop_costs(plan, bits), plan.source(bits) == "resident"
    down = np.ceil(m / plan.block_m)
    tiles, rows = down * ceil_div(n, plan.block_n), np.minimum(m, plan.block_m)
    waves = np.ceil(tiles / clusters_at_once(plan.split_k, gpu.processors))
    steps = plan.split_steps(k, bits) * plan.stage_k(bits) / 256

    step_kb = plan.block_n * 0.136 + (0 if resident else rows * (0.512 if bits == 16 else 0.26))
    busy = 1 if plan.stream_k else np.minimum(tiles * plan.split_k / gpu.processors, 1)
    further_stages = 256 / plan.stage_k(bits) - 1
    step = smooth_max(
        loop.latency + loop.latency_row * plan.block_m,
        loop.step + plan.warpgroups * (loop.decode + loop.multiply_row * plan.block_m + loop.stage * further_stages),
        plan.warpgroups * loop.tensor_row * plan.block_m,
        loop.l2_kb * busy * step_kb * plan.interleave,
    )
    tile = np.ceil(steps / plan.interleave) * step + c.tile + c.tile_row * rows * plan.block_n / 128
    tile += plan.splits * (c.split + c.split_row * rows) + (plan.split_k > 1) * c.cluster
    again: Rows | float = 1.5 * plan.splits  # Such a block has one tile, so nothing hides its start.
    if resident:
        head = c.fused_group * np.ceil(rows * steps / (8 * plan.warpgroups)) / 2
        again += (head + 1.0) * ((down > 1) | plan.splits)
    else:
        read, written = 2e-6 * m * k, (2e-6 if bits == 16 else 1e-6) * m * k
        head = (c.quantize + c.quantize_mb * read + c.written_mb * written**2 / (written + c.l2_mb)) * (not plan.fused)
    total, ends = waves * tile + (waves - 1) * again, c.launch + head
    if plan.stream_k:
        stages, kb = plan.split_steps(k, bits), plan.block_m * (0.256 if bits == 8 else 0.512)
        share = np.ceil(tiles * stages / gpu.processors)
        total += (share / stages - waves) * steps * step
        waves = share / stages
        ends += c.stream + kb * (c.left_kb + c.added_kb * np.ceil(stages / share))
    total *= 1 - c.idle * (1 - tiles * plan.split_k / (waves * gpu.processors))
    return ends + smooth_max(total, c.dram_mb * n * k * 17 / 32e6)
