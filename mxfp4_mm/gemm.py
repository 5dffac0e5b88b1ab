"""The path of every call: find the GPU, plan, allocate, launch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from triton.runtime import driver

from mxfp4_mm.plan import choose_plan
from mxfp4_mm.program import Program
from mxfp4_mm.schedule import Plan, Problem, Runner, Schedule, check_reach


def serving_driver(device: torch.device) -> Any:
    """The Triton driver that serves a device, or None for a CPU that has none."""
    if device.type == "cuda":
        return driver.active
    if device.type != "cpu":
        raise ValueError(f"the tensors must be on a CUDA or ROCm GPU or on the CPU, not on '{device}'")
    active: Any = driver._active  # Reading driver.active would start a GPU's driver, or fail for want of one.
    return active if active is not None and active.get_active_torch_device().type == "cpu" else None


def device_arch(device: torch.device) -> str:
    """The name that plans are chosen by: "cpu", or a GPU's, such as "gfx950" or "sm90"."""
    server = serving_driver(device)
    if server is None:
        return "cpu"
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = server.get_current_target()
    return f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)


def sum_of_nothing(shape: tuple[int, ...]) -> Runner:
    return lambda a, b, scales, bias: a.new_zeros(shape) if bias is None else a.new_zeros(shape) + bias


def with_leading_dimensions(run: Runner, shape: tuple[int, ...]) -> Runner:
    return lambda a, b, scales, bias: run(a.view(-1, a.shape[-1]), b, scales, bias).view(shape)


def on_device(run: Runner, device: torch.device) -> Runner:
    """Triton launches on the current device."""

    def guarded(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if device.index == torch.cuda.current_device():
            return run(a, b, scales, bias)
        with torch.cuda.device(device):
            return run(a, b, scales, bias)

    return guarded


@functools.lru_cache(maxsize=4096)
def prepare_runner(
    a_shape: tuple[int, ...],
    a_strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    n: int,
    has_bias: bool,
    plan: Plan | None,
    gpu_program: Callable[..., Program],
    *variant: object,
) -> Runner:
    """Plan a call. `variant` holds what else Triton compiles for: the driver and the tensors' alignment."""
    arch, shape = device_arch(device), (*a_shape[:-1], n)
    m, k = math.prod(a_shape[:-1]), a_shape[-1]
    if not (m and n and k):
        return sum_of_nothing(shape)
    row_stride, column_stride = a_strides if len(a_shape) == 2 else (k, 1)
    check_reach("A", ((m - 1) * row_stride + (k - 1) * column_stride + 1) * dtype.itemsize)
    check_reach("the packed weight", (n + 15) // 16 * 8 * k)
    check_reach("the result", m * n * dtype.itemsize)
    problem = Problem(m, n, k, dtype, (row_stride, column_stride), has_bias)
    work = (plan or choose_plan(arch, m, n, k)).prepare(problem)
    if isinstance(work, Schedule):
        run: Runner = (gpu_program if device.type == "cuda" else Program)(work, shape, dtype, device)
    else:
        run = work if len(shape) == 2 else with_leading_dimensions(work, shape)
    return on_device(run, device) if device.type == "cuda" and torch.cuda.device_count() > 1 else run


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor,
    n: int,
    bias: torch.Tensor | None = None,
    plan: Plan | None = None,
    gpu_program: Callable[..., Program] = Program,
) -> torch.Tensor:
    """quantize(a) @ B.T + bias, for arguments that the caller has validated.

    `a` is bfloat16 or float16: [M, K] with any strides, or [..., K] and contiguous. `b` and `scales` are the shuffled
    weights, contiguous and 16-byte aligned, with N padded to 16 and to 256 rows. `bias` is [N], contiguous, of
    a's dtype.
    """
    aligned = a.data_ptr() % 16 == 0, bias is None or bias.data_ptr() % 16 == 0
    run = prepare_runner(
        a.shape, a.stride(), a.dtype, a.device, n, bias is not None, plan, gpu_program, driver._active, aligned
    )
    return run(a, b, scales, bias)
