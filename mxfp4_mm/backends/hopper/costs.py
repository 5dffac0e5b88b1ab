"""An estimate of the wgmma kernel's time, in µs on an H100, for choosing among its plans."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan, dense_config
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
    tile: float  # scanning its scales, starting and ending
    tile_row: float
    split: float  # summing a K that warpgroups or blocks split
    split_row: float
    cluster: float  # on top of that, if blocks do
    restart: float  # of a block that splits K. It has one tile, so nothing hides its start.
    stream: float  # stream-K's second start of a tile, and its flags
    left_kb: float  # of partial sums that a block leaves
    added_kb: float  # and that one adds
    spill: float  # for each step of an 8-bit tile that is too tall for the registers
    starved: float  # for each step, with only two stages
    idle: float  # The share of an idle SM's time that the others gain, by a higher clock and a freer L2.


# As `python -m benchmarks.hopper.fit` prints them.
COSTS = Costs(
    launch=6.88,
    quantize=0.967,
    quantize_mb=0.265,
    written_mb=0.534,
    l2_mb=10.6,
    fused_group=0.411,
    dram_mb=0.405,
    tile=0.394,
    tile_row=0.00729,
    split=0.0524,
    split_row=0.01,
    cluster=0.767,
    restart=1.72,
    stream=1.43,
    left_kb=0.00817,
    added_kb=0.0121,
    spill=0.141,
    starved=0.651,
    idle=0.153,
)
LOOP_COSTS = {
    "4 bits": LoopCosts(0.233, 0.00267, 0.143, 0.166, 0.00172, 0.02, 0.00257, 0.00837),
    "8 bits": LoopCosts(0.259, 0.00219, 0.143, 0.158, 0.0019, 0.02, 0.0025, 0.0104),
    "16 bits": LoopCosts(0.433, 0.00108, 0.0363, 0.255, 0.00255, 0.000353, 0.00475, 0.00962),
    "16 bits, gathered": LoopCosts(0.183, 0.000866, 0.229, 0.286, 0.00277, 0.00595, 0.00479, 0.0122),
}


class Features(NamedTuple):
    """Of a plan on a problem. Each is a number, or an array over several M or several plans."""

    block_m: Any
    warpgroups: Any
    further_stages: Any  # in a step
    steps: Any  # that a warpgroup takes in a tile
    step_kb: Any  # that an SM loads, times the share of the SMs that load
    rows: Any  # of a tile
    width: Any  # of a tile, in 128 columns
    spills: Any
    starves: Any
    splits: Any
    clustered: Any
    waves: Any  # of tiles
    tile_waves: Any  # the same, with stream-K's last share as a fraction
    idle: Any  # the share of the SMs' time
    fused_groups: Any  # that a consumer thread quantizes
    repeats_head: Any  # Each tile quantizes them again.
    read_mb: Any  # by the quantizing launch, or 0
    written_mb: Any
    weight_mb: Any
    partial_kb: Any  # that a block leaves under stream-K, or 0
    partials_added: Any


def loop_kind(plan: HopperWgmmaPlan, bits: int) -> str:
    return f"{bits} bits" + ", gathered" * (plan.source(bits) == "gathered")


def clusters_at_once(split_k: int, processors: int) -> int:
    """A cluster must lie within one GPC, and those have unequal numbers of SMs."""
    return max(processors // split_k if split_k <= 2 else processors * 7 // 8 // split_k, 1)


def smooth_max(*bounds: Rows | float) -> Rows:
    """Two limits that are close both show."""
    return np.asarray(sum(bound**8 for bound in bounds)) ** (1 / 8)


def features(plan: HopperWgmmaPlan, problem: Problem, m: Rows) -> Features:
    _, n, k, gpu, _, _, _, bits, *_ = problem
    config, resident = dense_config(plan, n, k, bits), plan.source(bits) == "resident"
    down = np.ceil(m / plan.block_m)
    tiles, rows = down * ceil_div(n, plan.block_n), np.minimum(m, plan.block_m)
    waves = np.ceil(tiles / clusters_at_once(plan.split_k, gpu.processors))
    stages, unit = plan.split_steps(k, bits), config.step_unit
    share = np.ceil(tiles * stages / (gpu.processors * unit)) * unit
    tile_waves = share / stages if plan.stream_k else waves
    busy = 1 if plan.stream_k else np.minimum(tiles * plan.split_k / gpu.processors, 1)
    step_kb = plan.block_n * 0.136 + (0 if resident else rows * (0.512 if bits == 16 else 0.26))
    read_mb = 2e-6 * m * k * (not plan.fused)
    return Features(
        block_m=plan.block_m,
        warpgroups=plan.warpgroups,
        further_stages=256 / config.stage_k - 1,
        steps=min(ceil_div(stages, plan.interleave * unit) * unit, stages) * config.stage_k / 256,
        step_kb=busy * step_kb * plan.interleave,
        rows=rows,
        width=plan.block_n / 128,
        spills=bits == 8 and plan.block_m > 176,
        starves=resident and config.smem.stages < 3,
        splits=plan.splits,
        clustered=plan.split_k > 1,
        waves=waves,
        tile_waves=tile_waves,
        idle=1 - tiles * plan.split_k / (tile_waves * gpu.processors),
        fused_groups=resident * np.ceil(rows * stages * config.stage_k / (2048 * plan.warpgroups)) / 2,
        repeats_head=resident & ((down > 1) | plan.splits),
        read_mb=read_mb,
        written_mb=read_mb if bits == 16 else read_mb / 2,
        weight_mb=n * k * 17 / 32e6,
        partial_kb=plan.stream_k * config.partial_bytes / 1000,
        partials_added=np.ceil(stages / share),
    )


def modelled_time(f: Features, c: Costs, loop: LoopCosts) -> Rows:
    step = smooth_max(
        loop.latency + loop.latency_row * f.block_m,
        loop.step + f.warpgroups * (loop.decode + loop.multiply_row * f.block_m + loop.stage * f.further_stages),
        f.warpgroups * loop.tensor_row * f.block_m,
        loop.l2_kb * f.step_kb,
    )
    step = step + c.spill * f.spills + c.starved * f.starves
    tile = c.tile + c.tile_row * f.rows * f.width
    tile = tile + f.splits * (c.split + c.split_row * f.rows) + f.clustered * c.cluster
    fused = c.fused_group * f.fused_groups
    again = c.restart * f.splits + (fused + 1.0) * f.repeats_head
    loops = (f.tile_waves * f.steps * step + f.waves * tile + (f.waves - 1) * again) * (1 - c.idle * f.idle)
    quantize = c.quantize + c.quantize_mb * f.read_mb + c.written_mb * f.written_mb**2 / (f.written_mb + c.l2_mb)
    stream_k = c.stream + f.partial_kb * (c.left_kb + c.added_kb * f.partials_added)
    ends = c.launch + fused + (f.read_mb > 0) * quantize + (f.partial_kb > 0) * stream_k
    return np.asarray(ends + smooth_max(loops, c.dram_mb * f.weight_mb))


def estimate(plan: HopperWgmmaPlan, problem: Problem, m: Rows) -> Rows:
    """The time of one weight, for each of several M."""
    return modelled_time(features(plan, problem, m), COSTS, LOOP_COSTS[loop_kind(plan, problem.activation_bits)])
