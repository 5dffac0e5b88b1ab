"""How custom_kernel chooses a plan and launches it. The package's own dispatcher takes less host time."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from mxfp4_mm.backends.cpu.plans import TorchPlan
from mxfp4_mm.backends.gfx950.aiter import AiterPlan, aiter_gemm
from mxfp4_mm.backends.gfx950.dot_scaled import DotScaledPlan, gfx950_plain_plan
from mxfp4_mm.backends.gfx950.plans import leaderboard_heuristic
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan
from mxfp4_mm.backends.portable.plans import portable_heuristic
from mxfp4_mm.formats.validate import CODE_DTYPES, check_dtype, check_shuffled, check_tensor
from mxfp4_mm.leaderboard.configs import GFX950
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.device import describe_gpu
from mxfp4_mm.runtime.limits import check_weight_size, first_half, rows_fit, scratch_fits, view_fits
from mxfp4_mm.runtime.problem import Gpu, Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, Schedule

PLANS: dict[Any, Any] = {plan.kernel: plan for plan in (SharedRowsPlan, DotScaledPlan, AiterPlan)}
BROKEN: set[Plan] = set()  # Plans that failed to compile, which takes seconds to learn again.
LAUNCHING = threading.Lock()  # Triton marks a kernel as loaded before it is.


def check_task_input(data: Any) -> None:
    """The leaderboard's tuple. B gives the shape and is never read, so it may be on any device."""
    if not isinstance(data, tuple | list):
        raise TypeError(f"data must be the tuple (A, B, B_q, B_shuffle, B_scale_sh), got {type(data).__name__}")
    if len(data) != 5:
        raise ValueError(f"data must be a tuple of length 5, (A, B, B_q, B_shuffle, B_scale_sh), got {len(data)} items")
    a, b, b_q, b_shuffle, b_scale_sh = data
    for name, matrix in (("A", a), ("B", b)):
        check_dtype(name, matrix, (torch.bfloat16,))
        if matrix.ndim != 2:
            raise ValueError(f"{name} must have 2 dimensions, got shape {list(matrix.shape)}")
    n, k = b.shape
    if a.shape[1] != k:
        raise ValueError(f"A and B must have the same K, got shapes {list(a.shape)} and {list(b.shape)}")
    if n % 16 or k % 64:
        raise ValueError(f"N must be a multiple of 16 and K of 64, got B of shape [N, K] = [{n}, {k}]")
    check_shuffled(("B_shuffle", "B_scale_sh"), b_shuffle, b_scale_sh, n, k, a.device)
    check_tensor("B_q", b_q, CODE_DTYPES, (n, k // 2), a.device)


def gemm_for(device: torch.device) -> Callable[..., torch.Tensor]:
    return gemm_on(device, active_driver())


@functools.cache
def gemm_on(device: torch.device, active: Any) -> Callable[..., torch.Tensor]:
    """This file's GEMM on gfx950 and the CPU. Any other GPU is better served by the package, if it is installed."""
    gpu = describe_gpu(device, active)
    if gpu.arch == "gfx950" and device.type == "cuda":
        gpu = gpu._replace(has_aiter=aiter_gemm() is not None)
    if gpu.arch not in ("gfx950", "cpu"):
        try:
            return importlib.import_module("mxfp4_mm.handoff").shuffled_gemm
        except ImportError as error:
            advice = f"Install mxfp4-mm, which has tuned kernels for Hopper ({error})"
            message = f"this file has no tuned kernel for {gpu.arch}, so a portable one runs. {advice}"
            warnings.warn(message, stacklevel=2)
    return functools.partial(own_gemm, gpu)


def choose_plan(problem: Problem) -> Plan:
    if problem.gpu.arch != "gfx950":
        return TorchPlan() if problem.gpu.arch == "cpu" else portable_heuristic(problem)
    entry = dict(GFX950.get(problem.shape, {}))
    plan: Plan = PLANS[entry.pop("kernel")](**entry) if entry else leaderboard_heuristic(problem)
    return gfx950_plain_plan(problem) if plan in BROKEN else plan


@functools.lru_cache(maxsize=1024)
def planned(problem: Problem) -> tuple[Plan, Schedule]:
    check_weight_size(problem.n, problem.k)
    plan = choose_plan(problem)
    return plan, plan.prepare(problem)


def run_schedule(schedule: Schedule, problem: Problem, tensors: dict[str, Any]) -> torch.Tensor:
    a = tensors["a"]
    tensors["out"] = result = torch.empty(problem.m, problem.n, dtype=a.dtype, device=a.device)
    tensors |= {name: torch.empty(shape, dtype=dtype, device=a.device) for name, shape, dtype in schedule.scratch}
    with LAUNCHING, torch.cuda.device(a.get_device()):
        for step in schedule.steps:
            operands = [tensors[name] for name in step.tensors]
            if isinstance(step, Launch):
                step.kernel[step.grid](*operands, enable_fp_fusion=True, **step.arguments)
            elif (returned := step.function(*operands)) is not None:
                result = returned
    return result


def own_gemm(gpu: Gpu, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, n: int) -> torch.Tensor:
    m, k = a.shape
    if not (m and n and k):
        return a.new_zeros(m, n)
    strides = a.stride() if m > 1 else (k, a.stride(1))  # A lone row's stride may not fit in 32 bits.
    problem = Problem(m, n, k, gpu, strides=strides, aligned=a.data_ptr() % 16 == 0)
    plan, schedule = planned(problem)
    if not (rows_fit(problem) and scratch_fits(schedule)):
        return torch.cat([own_gemm(gpu, rows, b, scales, n) for rows in a.split(first_half(m, n, k))])
    if not view_fits(problem):
        return own_gemm(gpu, a.contiguous(), b, scales, n)
    tensors = {"a": a, "b": b.view(torch.uint8), "scales": scales.view(torch.uint8), "bias": None}
    try:
        return run_schedule(schedule, problem, tensors)
    except (OSError, torch.OutOfMemoryError):  # No other plan mends these.
        raise
    except Exception as error:
        if gpu.arch != "gfx950" or (plain := gfx950_plain_plan(problem)) == plan:
            raise
        result = run_schedule(plain.prepare(problem), problem, tensors)
        warnings.warn(f"the plan '{plan}' failed to compile, so '{plain}' runs: {error!r}", stacklevel=2)
        BROKEN.add(plan)
        planned.cache_clear()
        return result
