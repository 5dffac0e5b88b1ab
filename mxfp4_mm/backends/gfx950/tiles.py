"""Which tile suits 8- and 16-bit activations, and stacks of experts. The rules follow the estimate."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from mxfp4_mm.backends.gfx950.costs import (
    CU_BYTES_PER_US,
    DISPATCH_US,
    STORED_PER_US,
    WEIGHT_BYTES,
    pipelined_tile,
    reduce_us,
)
from mxfp4_mm.backends.gfx950.routing import FEW_PAIRS
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan, padded_width, shared_rows_plan
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, ceil_div

CU_PRODUCTS_PER_US = 3.4e6  # of bfloat16
GROUPED_PIPELINED = pipelined_tile(128, 256, warps=8, stages=2)
ROWS_LDS_BYTES = 96 * 1024  # The rest is for B's scales and the sums.


def lds_bytes_an_element(problem: Problem) -> float:
    """Of A. A float16 is the sum of two bfloat16."""
    return 4 if problem.activation_bits == 16 and problem.dtype == torch.float16 else problem.activation_bits / 8


def even_step(k: int, longest: int, unit: int) -> int:
    """The shortest step, in whole units, that takes no more steps than the longest."""
    return unit * ceil_div(k, unit * ceil_div(k, max(unit, longest // unit * unit)))


def slice_for(block_m: int, k_warps: int, in_lds: float, longest: int) -> int:
    """LLVM may read a whole slice of A from LDS at once, so that should take no more than 32 registers."""
    shortest = 256 if block_m == 16 or in_lds < 1 else 128  # that gives every lane something to load
    return max(shortest, 128 * k_warps, min(longest, int(8192 * k_warps / (block_m * in_lds))))


@functools.cache
def eight_wave_plan(block_m: int, block_n: int, k: int, bits: int, loaded: float, in_lds: float) -> SharedRowsPlan:
    """For an A of so many bytes an element as it is loaded, and in LDS."""
    width, tall = padded_width(block_n), block_m >= 64
    k_warps = 1 if tall else min(4, 256 // width)
    registers = 96 if block_m == 16 and in_lds < 4 else 88 if loaded < 1 and block_m < 128 else 52  # for a step's loads
    longest = min(3072, registers * 2048 / (block_m * loaded + width / 2), ROWS_LDS_BYTES / (block_m * in_lds))
    # With two slices or more, one's loads are in flight while another is multiplied.
    slice_k = slice_for(block_m, k_warps, in_lds, 512 if min(k, longest) >= 1024 else 256)
    return SharedRowsPlan(
        block_m=block_m,
        block_n=block_n,
        block_k=even_step(k, int(longest), max(256, slice_k)),
        warps=8,
        slice_k=slice_k,
        group_lanes=4 if bits == 16 else 2,
        k_warps=k_warps,
        paced=tall or bits == 16,
    )


def float_tiles(problem: Problem) -> Iterator[tuple[int, int, int]]:
    """The height, width and split of K of each tile worth costing. Short ones are as wide as fills whole rounds."""
    (m, n, k), processors = problem.shape, problem.gpu.processors
    for split_k in (1, 2, 4, 8) if k > 2048 else (1,):
        for block_m in (16, 32)[: 1 + (m > 16)]:
            down = ceil_div(max(16, 1 << (m - 1).bit_length()), block_m) * split_k  # As for a power of two of rows.
            rounds = ceil_div(down * ceil_div(n, 256), processors)
            yield block_m, 16 * ceil_div(n, 16 * (rounds * processors // down)), split_k
        for block_m in (64, 128)[: (m > 32) + (m > 64 and lds_bytes_an_element(problem) == 2)]:
            yield from ((block_m, block_n, split_k) for block_n in (128, 192, 256))


def float_us(problem: Problem, block_m: int, block_n: int, split_k: int) -> float:
    """As in costs.best_fused_tile, but the MFMAs may take longer than the loads."""
    (m, n, k), processors = problem.shape, problem.gpu.processors
    workgroups, part = ceil_div(m, block_m) * ceil_div(n, block_n) * split_k, ceil_div(k, 512 * split_k) * 512
    loads = (2 * min(m, block_m) + WEIGHT_BYTES * block_n) * part / CU_BYTES_PER_US
    rows = block_m * lds_bytes_an_element(problem) / 2 + 16  # Preparing B costs as much as 16 rows more.
    products = rows * padded_width(block_n) * part / CU_PRODUCTS_PER_US
    us = ceil_div(workgroups, processors) * (2 + max(loads, products) + 0.3 * min(loads, products))
    return us - 1 + DISPATCH_US * min(workgroups, processors) + reduce_us(m, n, split_k) + m * n / STORED_PER_US


@functools.cache
def float_plan(block_m: int, block_n: int, split_k: int, k: int, bits: int, in_lds: float) -> SharedRowsPlan:
    part = ceil_div(k, split_k)
    if block_m >= 64:
        return replace(eight_wave_plan(block_m, block_n, part, bits, 2, in_lds), split_k=split_k, group_m=4, xcds=8)
    plan = shared_rows_plan(block_m, block_n, k, split_k)
    longest = min(plan.block_k, int(ROWS_LDS_BYTES / (block_m * in_lds)), 2**16 // block_m)  # More of A would spill.
    step = even_step(part, longest if part <= longest else min(longest, 2048), 512)
    plan = replace(plan, block_k=step, interleave=plan.interleave and step == plan.block_k)
    if bits == 16 and block_m == 16 and plan.width >= 128:  # Widening a long step would leave memory idle at the end.
        plan = replace(plan, block_k=min(step, 2**17 // plan.width), interleave=False)
    if bits == 16:
        plan = replace(plan, slice_k=slice_for(block_m, plan.k_warps, in_lds, 512), group_lanes=4)
    return replace(plan, paced=plan.block_k < part and block_m * plan.width > 512)


def float_choice(problem: Problem) -> tuple[float, SharedRowsPlan]:
    """For 8 or 16 bits. Up to 256 rows it is made for 4 or a power of two, as every tile is a kernel to compile."""
    if problem.m <= 256:
        problem = problem._replace(m=4 if problem.m <= 4 else max(16, 1 << (problem.m - 1).bit_length()))
    us, tile = min((float_us(problem, *tile), tile) for tile in float_tiles(problem))
    return us, float_plan(*tile, problem.k, problem.activation_bits, lds_bytes_an_element(problem))


def grouped_tile(problem: Problem, block_m: int, width: int) -> SharedRowsPlan:
    bits, in_lds = problem.activation_bits, lds_bytes_an_element(problem)
    quantized = bits < 16 and problem.m > FEW_PAIRS.value
    return eight_wave_plan(block_m, width, problem.k, bits, (bits + 1) / 8 if quantized else 2, in_lds)


def grouped_heuristic(problem: Problem) -> Plan:
    """A tile well over an expert's mean rows, as routing is uneven, and as wide as fills the CUs if it is even."""
    hit = min(problem.m, problem.experts)
    rows, tallest = problem.m / hit, 64 if lds_bytes_an_element(problem) == 4 or problem.m <= FEW_PAIRS.value else 128
    block_m = 16 if rows <= 10 else 32 if rows <= 22 else 64 if rows <= 52 else tallest
    # The pipelined kernel needs its A gathered first, which only wide experts repay.
    intermediate = problem.n // 2 if problem.gate else problem.k
    if block_m == 128 and problem.activation_bits < 16 and intermediate >= 1024:
        return GROUPED_PIPELINED
    tiles = max(hit, ceil_div(problem.m, block_m))
    columns = ceil_div(problem.n, max(1, problem.gpu.processors // tiles))
    return grouped_tile(problem, block_m, min(256, max(128 if block_m >= 64 else 64, padded_width(columns))))
