"""The launches of a layer of experts on gfx950: any sort, a grouped GEMM with the gate, a grouped GEMM, and the sum."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from mxfp4_mm.backends.common.experts_schedule import ends_of, ends_scratch, renamed
from mxfp4_mm.backends.common.experts_sort import most_tiles
from mxfp4_mm.backends.common.experts_sum import sum_launch
from mxfp4_mm.backends.common.rounding import rounding_schedule
from mxfp4_mm.backends.gfx950.grouped_pipelined import (
    GATHERED_K,
    GATHERED_ROWS,
    gather_and_quantize,
    grouped_pipelined_gemm,
)
from mxfp4_mm.backends.gfx950.grouped_rows import XCDS, grouped_rows_gemm, one_token_gemm
from mxfp4_mm.backends.gfx950.modes import MODES, QUANTIZED, QUANTIZERS
from mxfp4_mm.backends.gfx950.options import NO_AGPRS
from mxfp4_mm.backends.gfx950.pipelined import PipelinedPlan
from mxfp4_mm.backends.gfx950.routing import FEW_PAIRS, FROM_IDS, FROM_SORT, TALLEST
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan, with_parts
from mxfp4_mm.backends.gfx950.sort import GROUPS, sort_and_quantize
from mxfp4_mm.formats.layouts import shuffled_scales_shape
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.problem import ExpertOperands, Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, as_constexpr, ceil_div

SHUFFLED = {"convert": "f32", "shuffle_codes": True, "shuffle_scales": True}


def count_bins(experts: int) -> int:
    return max(64, 1 << (experts - 1).bit_length())


def routing_parts(problem: Problem) -> dict[str, Any]:
    """What every kernel of a layer is compiled for."""
    parts = {"experts": problem.experts, "bins": count_bins(problem.experts), "top_k": problem.top_k}
    return parts | {"quantize": QUANTIZERS.get(problem.activation_bits)}


def gemm_parts(problem: Problem) -> dict[str, Any]:
    gate = dict(zip(("limit", "alpha", "offset"), map(float, problem.gate or ()), strict=False))
    dtype = tl.float16 if problem.dtype == torch.float16 else tl.bfloat16
    return routing_parts(problem) | gate | {"has_gate": bool(gate), "dtype": dtype}


def quantized_scratch(name: str, problem: Problem, plan: Any) -> tuple[Scratch, ...]:
    """A GEMM's A. The pipelined kernel's has a row for each of its tiles', and shuffled scales."""
    rows, k = problem.m // problem.top_k, problem.k
    scales = rows, k // 32
    if isinstance(plan, PipelinedPlan):
        rows = most_tiles(problem.m, problem.experts, plan.block_m) * plan.block_m
        scales = shuffled_scales_shape(rows, k)
    codes = rows, k * problem.activation_bits // 8
    return Scratch(f"{name}_codes", codes, torch.uint8), Scratch(f"{name}_scales", scales, torch.uint8)


def sort_launch(problem: Problem, quantizes: bool) -> Launch:
    groups = problem.m // problem.top_k * problem.k // 32 if quantizes else 0
    arguments = {"m": problem.m, "groups": groups, "PLAN": as_constexpr(None, **routing_parts(problem)), "num_warps": 8}
    grid = (problem.experts + ceil_div(groups, GROUPS.value),)
    if quantizes:
        return Launch(sort_and_quantize, grid, ("ids", "sort", "x", "x_codes", "x_scales"), arguments)
    return Launch(sort_and_quantize, grid, ("ids", "sort", "x"), arguments | {"x_codes": None, "x_scales": None})


def gather_launch(problem: Problem, block_m: int) -> Launch:
    plan = as_constexpr(
        None, block_m=block_m, warps=4, bits=problem.activation_bits, **routing_parts(problem), **SHUFFLED
    )
    grid = (
        most_tiles(problem.m, problem.experts, block_m) * block_m // GATHERED_ROWS.value,
        ceil_div(problem.k, GATHERED_K.value),
    )
    arguments = {"m": problem.m, "K": problem.k, "PLAN": plan, "num_warps": 4}
    return Launch(gather_and_quantize, grid, ("sort", "x", "x_codes", "x_scales"), arguments)


def one_token_launch(problem: Problem, plan: SharedRowsPlan) -> Launch:
    plan = for_one_token(plan, 16 * ceil_div(problem.n, 16 * max(1, problem.gpu.processors // problem.m)), problem.k)
    constants = with_parts(plan, problem.activation_bits, **MODES[problem.activation_bits], **gemm_parts(problem))
    grid = (problem.m * ceil_div(problem.n, plan.block_n),)
    return Launch(one_token_gemm, grid, (), {"STEPS": plan.steps(problem.k), "PLAN": constants})


@functools.cache
def for_one_token(plan: SharedRowsPlan, columns: int, k: int) -> SharedRowsPlan:
    """With no loop over tiles to narrow them, they are as wide as fills the CUs."""
    block_n = columns if plan.width // 2 < columns < plan.block_n else plan.block_n
    return replace(
        plan, block_n=block_n, interleave=2 * plan.slice_k < k <= plan.block_k, paced=plan.paced and k > plan.block_k
    )


def rows_launch(problem: Problem, plan: SharedRowsPlan, is_sorted: bool) -> Launch:
    bits = problem.activation_bits
    parts = (QUANTIZED if is_sorted and bits < 16 else MODES[bits]) | (FROM_SORT if is_sorted else FROM_IDS)
    # With one slice to a tile, nothing is in flight while it is multiplied. A second workgroup fills that gap.
    per_cu = 2 if problem.k <= plan.slice_k <= 256 and plan.block_m == 16 and bits < 16 else 1
    workgroups = ceil_div(per_cu * problem.gpu.processors, XCDS.value) * XCDS.value
    constants = with_parts(plan, bits, workgroups=workgroups, **parts, **gemm_parts(problem))
    arguments = {"m": problem.m, "STEPS": plan.steps(problem.k), "PLAN": constants, "waves_per_eu": 2 * per_cu}
    return Launch(grouped_rows_gemm, (workgroups,), (), arguments)


def pipelined_launch(problem: Problem, plan: PipelinedPlan) -> Launch:
    constants = as_constexpr(None, width=plan.block_n, **plan.constants(problem), **gemm_parts(problem), **SHUFFLED)
    grid = (most_tiles(problem.m, problem.experts, plan.block_m) * ceil_div(problem.n, plan.block_n),)
    return Launch(grouped_pipelined_gemm, grid, (), {"m": problem.m, "steps": plan.steps(problem.k), "PLAN": constants})


def rotated_experts(gemms: Mapping[str, Gemm], top_k: int) -> Schedule:
    """Each GEMM as a layer of its own, after any rotation of its input."""
    layer = Schedule((), ends_scratch(gemms))
    for name, (problem, plan) in gemms.items():
        a, out = ends_of(name, gemms).values()
        if problem.rotation:
            rotating = rounding_schedule(problem._replace(activation_bits=16), problem.dtype)
            layer, a = layer.then(renamed(rotating, name, {"a": a})), f"{name}_a_rounded"
        steps, scratch = gfx950_experts({name: Gemm(problem._replace(rotation=0), plan)}, top_k)
        names = {each: each for each in (*ExpertOperands._fields, "results", "out")} | {"x": a}
        names |= {"out": out} if name == "gate_up" else {}
        layer = layer.then(renamed(Schedule(steps, tuple(s for s in scratch if s.name != "results")), name, names))
    return layer


def gfx950_experts(gemms: Mapping[str, Gemm], top_k: int) -> Schedule:
    """Few pairs need no sort, and each GEMM rounds its own A. With more, A is quantized ahead of its GEMM."""
    if any(gemm.problem.rotation for gemm in gemms.values()):
        return rotated_experts(gemms, top_k)
    first, first_plan = next(iter(gemms.values()))
    is_sorted, is_pipelined = first.m > FEW_PAIRS.value, isinstance(first_plan, PipelinedPlan)
    quantized = {"x", "gated"} if is_sorted and first.activation_bits < 16 else set()
    launches, scratch = [], [each for each in ends_scratch(gemms) if each.name not in quantized]
    if is_sorted:
        launches.append(sort_launch(first, bool(quantized) and not is_pipelined))
        places = count_bins(first.experts) + first.experts * (first.m + TALLEST.value)
        scratch.append(Scratch("sort", (places,), torch.int32))
    for name, (problem, plan) in gemms.items():
        assert isinstance(plan, PipelinedPlan if is_pipelined else SharedRowsPlan)
        a, out = ends_of(name, gemms).values()
        if a in quantized:
            scratch += quantized_scratch(a, problem, plan)
        if isinstance(plan, PipelinedPlan):
            launches += [gather_launch(problem, plan.block_m)] if a == "x" else []
            kernel, grid, _, arguments = pipelined_launch(problem, plan)
        elif problem.m == top_k:
            kernel, grid, _, arguments = one_token_launch(problem, plan)
        else:
            kernel, grid, _, arguments = rows_launch(problem, plan, is_sorted)
        a_name, out_name = (f"{each}_codes" if each in quantized else each for each in (a, out))
        tensors = ["sort" if is_sorted else "ids", a_name, f"{name}_b", f"{name}_scales", out_name, f"{name}_bias"]
        tensors += [f"{each}_scales" for each in (a, out) if each in quantized]
        absent = {each: None for each in kernel.arg_names[len(tensors) :] if each in ("a_scales", "out_scales")}
        common = {"N": problem.n, "K": problem.k, "num_warps": plan.warps, "waves_per_eu": 2} | NO_AGPRS
        launches.append(Launch(kernel, grid, tuple(tensors), absent | common | arguments))
    if "down" in gemms:
        launches.append(sum_launch(gemms["down"].problem, top_k))
    return Schedule(tuple(launches), tuple(scratch))
