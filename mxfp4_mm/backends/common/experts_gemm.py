"""The plain GEMM over a stack of experts: a tile takes its rows and its expert from the sort."""

from typing import Any

import triton
import triton.language as tl

from mxfp4_mm.backends.common.experts import apply_gate
from mxfp4_mm.backends.common.experts_sort import most_tiles
from mxfp4_mm.backends.common.groups import split_pairs
from mxfp4_mm.backends.common.plain_gemm import PlainPlan, tile_product
from mxfp4_mm.backends.common.tiles import load_bias, tile_origin
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule


@triton.jit(do_not_specialize=["m"])
def grouped_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    a_scales: tl.tensor,
    tile_experts: tl.tensor,
    tile_rows: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    row_stride: tl.constexpr,
    column_stride: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
    TOP_K: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """`m` is the length of `tile_rows`. With no gate, LIMIT, ALPHA and OFFSET are None."""
    tl.static_assert(not PARTIAL)
    m0, n0 = tile_origin(m, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    expert = tl.load(tile_experts + m0 // PLAN.block_m).to(tl.int64)  # A stack may pass 2 GiB.
    if expert < 0:
        return
    pairs = tl.load(tile_rows + m0 + tl.arange(0, PLAN.block_m))
    rows = tl.where(pairs >= 0, pairs // TOP_K, -1)
    inputs = a, b + expert * (N * K // 2), scales + expert * (N * ((K + 255) // 256 * 8)), a_scales
    strides = row_stride, column_stride
    acc = tile_product(inputs, strides, rows, n0, N, K, STEPS, PLAN)
    if bias is not None:
        acc += load_bias(bias + expert * N, n0 + tl.arange(0, PLAN.block_n), N)
    SOURCES: tl.constexpr = 1 if LIMIT is None else 2  # columns of the product to one of the result
    if LIMIT is not None:
        g, u = split_pairs(acc)
        acc = apply_gate(g, u, LIMIT, ALPHA, OFFSET)
    columns = (n0 // SOURCES + tl.arange(0, PLAN.block_n // SOURCES))[None, :]
    inside = (pairs >= 0)[:, None] & (columns < N // SOURCES)
    offsets = pairs[:, None] * (N // SOURCES) + columns
    tl.store(out + offsets, acc.to(out.dtype.element_ty), inside, cache_modifier=PLAN.out_cache)


def rows_per_weight(problem: Problem) -> int:
    """M, or what a tile should hold of an expert's pairs: half again their mean, as routing is uneven."""
    return -(-3 * problem.m // (2 * problem.experts)) if problem.experts else problem.m


def grouped_schedule(plan: PlainPlan, problem: Problem, inputs: tuple[str, ...], **extra: Any) -> Schedule:
    plan.require("split_k", (1,))
    limit, alpha, offset = map(float, problem.gate) if problem.gate else (None, None, None)
    extra |= {"TOP_K": problem.top_k, "LIMIT": limit, "ALPHA": alpha, "OFFSET": offset}
    padded = problem._replace(m=most_tiles(problem.m, problem.experts, plan.block_m) * plan.block_m)
    return plan.schedule(grouped_gemm, padded, (*inputs, "tile_experts", "tile_rows"), **extra)
