"""An estimate of the wgmma kernel's time, in µs on an H100, for choosing among its plans."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxfp4_mm.backends.hopper.wgmma import QUANTIZE_K, HopperWgmmaPlan
from mxfp4_mm.runtime.problem import Problem

Rows = NDArray[np.float64]


class LoopCosts(NamedTuple):
    """Of a step, which is 256 of K."""

    latency: float  # of a warpgroup's step
    latency_row: float
    step: float  # that it takes of its SM, however many warpgroups work
    decode: float  # and for each of them
    multiply_row: float
    stage: float  # each stage beyond a step's first
    load_kb: float  # that an SM loads
    l2_kb: float  # on top of that, with all of them loading


class Costs(NamedTuple):
    launch: float  # and the wait for the first stage
    quantize: float  # a launch of its own
    quantize_mb: float  # that it reads and writes
    fused_group: float  # that each consumer thread quantizes
    dram_mb: float
    tile: float  # starting and ending one
    tile_row: float
    split: float  # summing a K that warpgroups or blocks split
    split_row: float
    cluster: float  # on top of that, if blocks do


# Fitted to timings of plans over M, N and K.
COSTS = Costs(
    launch=6.83,
    quantize=0.985,
    quantize_mb=0.37,
    fused_group=0.58,
    dram_mb=0.375,
    tile=0.803,
    tile_row=0.00687,
    split=0.393,
    split_row=0.00637,
    cluster=0.774,
)
LOOP_COSTS = {
    "fp8": LoopCosts(0.322, 0.000709, 0.0855, 0.153, 0.00175, 0.02, 0.00122, 0.00778),
    "fp8, long span": LoopCosts(0.0142, 0.00374, 0.0448, 0.143, 0.00166, 0.0445, 0.00188, 0.00899),
    "16 bits": LoopCosts(0.432, 0.00122, 0.00813, 0.168, 0.00365, 0.00023, 0.0004, 0.0116),
    "16 bits, gathered": LoopCosts(0.237, 0.000943, 0.241, 0.186, 0.00349, 0.00132, 0.00935, 0.00624),
}


def loop_costs(plan: HopperWgmmaPlan, bits: int) -> LoopCosts:
    if bits == 16:
        return LOOP_COSTS["16 bits, gathered" if plan.gathers(bits) else "16 bits"]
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
    c, loop, resident = COSTS, loop_costs(plan, bits), plan.fused and not plan.gathers(bits)
    down = np.ceil(m / plan.block_m)
    tiles, rows = down * -(-n // plan.block_n), m / down
    waves = np.ceil(tiles / clusters_at_once(plan.split_k, gpu.processors))
    steps = plan.split_steps(k, bits) * plan.stage_k(bits) / 256

    step_kb = plan.block_n * 0.136 + (0 if resident else rows * (0.512 if bits == 16 else 0.26))
    busy = np.minimum(tiles * plan.split_k / gpu.processors, 1)
    further_stages = 256 / plan.stage_k(bits) - 1
    step = smooth_max(
        loop.latency + loop.latency_row * plan.block_m,
        loop.step + plan.warpgroups * (loop.decode + loop.multiply_row * plan.block_m + loop.stage * further_stages),
        (loop.load_kb + loop.l2_kb * busy) * step_kb * plan.interleave,
    )
    tile = np.ceil(steps / plan.interleave) * step + c.tile + c.tile_row * rows * plan.block_n / 128
    tile += plan.splits * (c.split + c.split_row * rows) + (plan.split_k > 1) * c.cluster
    again = 1.5 * plan.splits  # Such a block has one tile, so nothing hides its start.
    if resident:
        head = c.fused_group * np.ceil(rows * steps / (8 * plan.warpgroups)) / 2
        again += (head + 1.0) * ((down > 1) | plan.splits)
    else:
        head = (c.quantize + c.quantize_mb * m * k * (4 if bits == 16 else 3) / 1e6) * (not plan.fused)
    return c.launch + head + smooth_max(waves * tile + (waves - 1) * again, c.dram_mb * n * k * 17 / 32e6)
