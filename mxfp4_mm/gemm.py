"""The path of every call: find the GPU, plan, allocate, launch."""

import functools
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


@functools.lru_cache(maxsize=4096)
def prepare_runner(facts: tuple[Any, ...], device: torch.device, plan: Plan | None, *variant: object) -> Runner:
    """Plan a problem. `variant` holds what else Triton compiles for: the driver and the tensors' alignment."""
    problem = Problem(*facts)
    m, n, k, dtype, (row_stride, column_stride), _ = problem
    check_reach("A", ((m - 1) * row_stride + (k - 1) * column_stride + 1) * dtype.itemsize)
    check_reach("the packed weight", (n + 15) // 16 * 8 * k)
    check_reach("the result", m * n * dtype.itemsize)
    work = (plan or choose_plan(device_arch(device), m, n, k)).prepare(problem)
    return Program(problem, work) if isinstance(work, Schedule) else work


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor,
    n: int,
    bias: torch.Tensor | None = None,
    plan: Plan | None = None,
) -> torch.Tensor:
    """quantize(a) @ B.T + bias, for arguments that the caller has validated.

    `a` is [M, K], bfloat16 or float16, with any strides. `b` and `scales` are the shuffled weights, contiguous and
    16-byte aligned, with N padded to 16 and to 256 rows. `bias` is [N], contiguous, of a's dtype.
    """
    m, k = a.shape
    device = a.device
    server = serving_driver(device)
    if not (m and n and k):
        zeros = a.new_zeros(m, n)
        return zeros if bias is None else zeros + bias
    facts = (m, n, k, a.dtype, a.stride(), bias is not None)
    bias_aligned = bias is None or bias.data_ptr() % 16 == 0
    run = prepare_runner(facts, device, plan, server, a.data_ptr() % 16 == 0, bias_aligned)
    if a.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device.
            return run(a, b, scales, bias)
    return run(a, b, scales, bias)
