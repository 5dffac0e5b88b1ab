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
from mxfp4_mm.backends.gfx950.modes import QUANTIZERS, rows_mode
from mxfp4_mm.backends.gfx950.options import NO_AGPRS
from mxfp4_mm.backends.gfx950.pipelined import PipelinedPlan
from mxfp4_mm.backends.gfx950.quantize_once import quantize_schedule
from mxfp4_mm.backends.gfx950.rotation import LARGEST_IN_GEMM
from mxfp4_mm.backends.gfx950.routing import FEW_PAIRS, FROM_IDS, FROM_SORT, TALLEST
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan, rotates_in_gemm, with_parts
from mxfp4_mm.backends.gfx950.sort import GROUPS, sort_and_quantize
from mxfp4_mm.backends.gfx950.tiles import even_step
from mxfp4_mm.formats.layouts import shuffled_scales_shape
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, TorchCall, as_constexpr, ceil_div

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


def sort_launch(name: str, problem: Problem, quantizes: bool) -> Launch:
    groups = problem.m // problem.top_k * problem.k // 32 if quantizes else 0
    plan = as_constexpr(None, rotation=problem.rotation, **routing_parts(problem))
    arguments = {"m": problem.m, "groups": groups, "PLAN": plan, "num_warps": 8}
    grid, tensors = (problem.experts + ceil_div(groups, GROUPS.value),), ("ids", "sort", "x", f"{name}_rotation")
    if quantizes:
        return Launch(sort_and_quantize, grid, (*tensors, "x_codes", "x_scales"), arguments)
    return Launch(sort_and_quantize, grid, tensors, arguments | {"x_codes": None, "x_scales": None})


def gather_launch(name: str, a: str, problem: Problem, block_m: int) -> Launch:
    parts = routing_parts(problem) | SHUFFLED
    plan = as_constexpr(
        None, block_m=block_m, warps=4, bits=problem.activation_bits, rotation=problem.rotation, **parts
    )
    grid = (
        most_tiles(problem.m, problem.experts, block_m) * block_m // GATHERED_ROWS.value,
        ceil_div(problem.k, GATHERED_K.value),
    )
    arguments = {"m": problem.m, "K": problem.k, "PLAN": plan, "num_warps": 4}
    return Launch(gather_and_quantize, grid, ("sort", a, f"{name}_rotation", f"{a}_codes", f"{a}_scales"), arguments)


def one_token_launch(problem: Problem, plan: SharedRowsPlan, mode: dict[str, Any]) -> Launch:
    plan = for_one_token(plan, 16 * ceil_div(problem.n, 16 * max(1, problem.gpu.processors // problem.m)), problem.k)
    constants = with_parts(plan, problem.activation_bits, **mode, **gemm_parts(problem))
    grid = (problem.m * ceil_div(problem.n, plan.block_n),)
    return Launch(one_token_gemm, grid, (), {"STEPS": plan.steps(problem.k), "PLAN": constants})


@functools.cache
def for_one_token(plan: SharedRowsPlan, columns: int, k: int) -> SharedRowsPlan:
    """With no loop over tiles to narrow them, they are as wide as fills the CUs."""
    block_n = columns if plan.width // 2 < columns < plan.block_n else plan.block_n
    return replace(
        plan, block_n=block_n, interleave=2 * plan.slice_k < k <= plan.block_k, paced=plan.paced and k > plan.block_k
    )


def rows_launch(problem: Problem, plan: SharedRowsPlan, mode: dict[str, Any]) -> Launch:
    bits = problem.activation_bits
    parts = mode | (FROM_SORT if problem.m > FEW_PAIRS.value else FROM_IDS)
    # With one slice to a tile, nothing is in flight while it is multiplied. A second workgroup fills that gap.
    per_cu = 2 if problem.k <= plan.slice_k <= 256 and plan.block_m == 16 and bits < 16 else 1
    workgroups = ceil_div(per_cu * problem.gpu.processors, XCDS.value) * XCDS.value
    constants = with_parts(plan, bits, workgroups=workgroups, **parts, **gemm_parts(problem))
    arguments = {"m": problem.m, "STEPS": plan.steps(problem.k), "PLAN": constants, "waves_per_eu": 2 * per_cu}
    return Launch(grouped_rows_gemm, (workgroups,), (), arguments)


def pipelined_launch(problem: Problem, plan: PipelinedPlan, out_rotation: int) -> Launch:
    parts = plan.constants(problem) | gemm_parts(problem) | SHUFFLED
    constants = as_constexpr(None, width=plan.block_n, out_rotation=out_rotation, **parts)
    grid = (most_tiles(problem.m, problem.experts, plan.block_m) * ceil_div(problem.n, plan.block_n),)
    return Launch(grouped_pipelined_gemm, grid, (), {"m": problem.m, "steps": plan.steps(problem.k), "PLAN": constants})


def preparing_steps(name: str, a: str, problem: Problem, plan: Any) -> tuple[Launch | TorchCall, ...]:
    """The launch that makes a GEMM's A from the floats in `a`. With 16 bits it only rotates them."""
    if isinstance(plan, PipelinedPlan):
        return (gather_launch(name, a, problem, plan.block_m),)
    if problem.activation_bits == 16:
        schedule = rounding_schedule(problem, problem.dtype)
    else:
        schedule = quantize_schedule(problem._replace(m=problem.m // problem.top_k), "f32")
    names = {"a": a, "a_codes": f"{a}_codes", "a_scales": f"{a}_scales", "a_rounded": f"{a}_rounded"}
    return renamed(schedule, name, names).steps


@functools.cache
def with_room_to_rotate(plan: SharedRowsPlan, k: int) -> SharedRowsPlan:
    """A longer step would spill beside the rotation of the result."""
    return replace(plan, block_k=even_step(k, min(plan.block_k, 1536), max(256, plan.slice_k)))


def gfx950_experts(gemms: Mapping[str, Gemm], top_k: int) -> Schedule:
    """Few pairs need no sort, and each GEMM rounds its own A. With more, A is quantized ahead of its GEMM.

    The sort does that for x, and the first GEMM for the gate's result. What they cannot do takes a launch of its own.
    """
    first_name, (first, first_plan) = next(iter(gemms.items()))
    is_sorted, is_pipelined = first.m > FEW_PAIRS.value, isinstance(first_plan, PipelinedPlan)
    ahead = is_sorted and first.activation_bits < 16
    by_sort = ahead and not is_pipelined
    by_gemm = ahead and len(gemms) == 2 and gemms["down"].problem.rotation <= LARGEST_IN_GEMM
    launches: list[Launch | TorchCall] = []
    scratch = [each for each in ends_scratch(gemms) if not (by_gemm and each.name == "gated")]
    if is_sorted:
        launches.append(sort_launch(first_name, first, by_sort))
        places = count_bins(first.experts) + first.experts * (first.m + TALLEST.value)
        scratch.append(Scratch("sort", (places,), torch.int32))
    for name, (problem, plan) in gemms.items():
        assert isinstance(plan, PipelinedPlan if is_pipelined else SharedRowsPlan)
        a, out = ends_of(name, gemms).values()
        in_gemm = not ahead and isinstance(plan, SharedRowsPlan) and rotates_in_gemm(plan, problem)
        if not (in_gemm or (by_sort if a == "x" else by_gemm)):
            launches += preparing_steps(name, a, problem, plan)
            problem = problem._replace(rotation=0)
        a_scales = []
        if not in_gemm and problem.activation_bits < 16:
            scratch += quantized_scratch(a, problem, plan)
            a, a_scales = f"{a}_codes", [f"{a}_scales"]
        elif not in_gemm:
            scratch.append(Scratch(a := f"{a}_rounded", (problem.m // problem.top_k, problem.k), problem.dtype))
        out, out_scales = ("gated_codes", ["gated_scales"]) if by_gemm and out == "gated" else (out, [])
        tensors = ["sort" if is_sorted else "ids", a, f"{name}_b", f"{name}_scales", out, f"{name}_bias"]
        out_rotation = gemms["down"].problem.rotation if out_scales else 0
        tensors += ["down_rotation" if out_rotation else f"{name}_rotation", *a_scales, *out_scales]
        if isinstance(plan, PipelinedPlan):
            kernel, grid, _, arguments = pipelined_launch(problem, plan, out_rotation)
        else:
            plan = with_room_to_rotate(plan, problem.k) if out_rotation else plan
            mode = rows_mode(problem.activation_bits, bool(a_scales), problem.rotation) | {"out_rotation": out_rotation}
            launch = one_token_launch(problem, plan, mode) if problem.m == top_k else rows_launch(problem, plan, mode)
            kernel, grid, _, arguments = launch
        absent = {each: None for each in kernel.arg_names[len(tensors) :] if each in ("a_scales", "out_scales")}
        common = {"N": problem.n, "K": problem.k, "num_warps": plan.warps, "waves_per_eu": 2} | NO_AGPRS
        launches.append(Launch(kernel, grid, tuple(tensors), absent | common | arguments))
    if "down" in gemms:
        launches.append(sum_launch(gemms["down"].problem, top_k))
    return Schedule(tuple(launches), tuple(scratch))
