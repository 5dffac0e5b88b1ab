"""The one path of a call: describe it, choose a backend's plan, compile it, run it."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.runtime import driver

from mxfp4_mm.backends.common.backend import Backend, planned_rows
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.problem import Gpu, Operands, Problem
from mxfp4_mm.runtime.program import Program
from mxfp4_mm.runtime.schedule import Plan, Schedule, TorchCall, ceil_div
from mxfp4_mm.runtime.variants import TensorType

# Kernels address a tensor with signed 32-bit byte offsets. A call that needs more is split by rows.
MAX_BYTES = 2**31 - 1

# Takes the operands and, optionally, the tensor to write, and returns the result.
Runner = Callable[..., torch.Tensor]


class Site(NamedTuple):
    """Where calls on one device run."""

    device: torch.device
    gpu: Gpu
    backend: Backend
    driver: Any
    guarded: bool  # Triton compiles for the current device and launches on it, which may be another.


@dataclass
class Family:
    """Calls that differ only in an M for which one plan is chosen: that plan, and the Program of the latest call."""

    plan: Plan | None = None
    program: Program | None = None


class TooLarge(Exception):
    """A tensor of a Schedule lies beyond a 32-bit offset."""


def sum_of_nothing(bias: torch.Tensor | None, out: torch.Tensor) -> None:
    out.zero_() if bias is None else out.copy_(bias.detach())


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def guarded(*arguments: Any) -> Any:
        if device.index == torch.cuda.current_device():
            return function(*arguments)
        with torch.cuda.device(device):
            return function(*arguments)

    return guarded


class Dispatcher:
    """Runs calls on the backends that `backend_for` gives by a GPU's name. It remembers plans, and no tensor."""

    def __init__(self, backend_for: Callable[[str], Backend], program: Callable[..., Program] = Program) -> None:
        self.backend_for, self.program = backend_for, program
        self.site = functools.cache(self.describe_site)
        self.runner = functools.lru_cache(maxsize=8192)(self.prepare_runner)
        self.family = functools.lru_cache(maxsize=8192)(lambda *key: Family())
        self.broken: set[object] = set()  # Plans that failed to compile, which takes seconds to learn again.

    def forget(self) -> None:
        """Choose every plan anew."""
        self.runner.cache_clear()
        self.family.cache_clear()
        self.broken.clear()

    def __call__(
        self,
        operands: Operands,
        n: int,
        activation_bits: int = 4,
        plan: Plan | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """quantize(a) @ B.T + bias, for operands that the caller has validated."""
        a, _, _, bias = operands
        aligned = a.data_ptr() % 16 == 0, None if bias is None else bias.data_ptr() % 16 == 0
        run = self.runner(a.shape, a.stride(), a.dtype, a.device, aligned, n, activation_bits, plan, active_driver())
        return run(operands, out)

    def describe_site(self, device: torch.device, active: Any) -> Site:
        """A CPU's calls go to Triton only if its active driver serves CPU tensors, as the emulator's does."""
        on_gpu = device.type == "cuda"
        if not on_gpu and device.type != "cpu":
            raise ValueError(f"the tensors must be on a CUDA or ROCm GPU or on the CPU, not on '{device}'")
        if not on_gpu and (active is None or active.get_active_torch_device().type != "cpu"):
            return Site(device, Gpu("cpu", 1), self.backend_for("cpu"), None, False)
        with torch.cuda.device(device if on_gpu else -1):
            active = driver.active
            target = active.get_current_target()
            processors = active.utils.get_device_properties(active.get_current_device())["multiprocessor_count"]
        arch = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
        backend = self.backend_for(arch)
        gpu = Gpu(arch, processors, bool(on_gpu and backend.finds_aiter and backend.finds_aiter()))
        return Site(device, gpu, backend, active, on_gpu and torch.cuda.device_count() > 1)

    def prepare_runner(
        self,
        a_shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        aligned: tuple[bool, bool | None],
        n: int,
        activation_bits: int,
        plan: Plan | None,
        active: Any,
    ) -> Runner:
        site, (*leading, k) = self.site(device, active), a_shape
        m, shape, has_bias = math.prod(leading), (*leading, n), aligned[1] is not None
        # Torch leaves any stride on a lone row, and it may not fit in 32 bits.
        layout = None if len(leading) != 1 else (k, strides[1]) if m == 1 and strides[0] > MAX_BYTES // 2 else strides
        problem = Problem(m, n, k, site.gpu, dtype, layout, has_bias, activation_bits, aligned=aligned[0])
        packed = torch.uint8, True
        types = {"a": (dtype, aligned[0]), "b": packed, "scales": packed, "bias": None}
        if has_bias:
            types["bias"] = dtype, bool(aligned[1])
        if not (m and n and k):
            return self.compile(site, Schedule((TorchCall(sum_of_nothing, ("bias", "out")),)), types, shape, dtype)
        if (size := ceil_div(n, 16) * 8 * k) > MAX_BYTES:
            raise ValueError(f"the packed weight has {size} bytes, and the limit is 2^31 - 1: split it along N")
        row_stride, column_stride = problem.a_strides
        try:
            if m * max(n, k) * dtype.itemsize > MAX_BYTES:
                raise TooLarge
            if ((m - 1) * row_stride + (k - 1) * column_stride + 1) * dtype.itemsize > MAX_BYTES:
                return lambda operands, out: self(
                    operands._replace(a=operands.a.contiguous()), n, activation_bits, plan, out
                )
            return self.compile_plan(site, problem, plan, types, shape)
        except TooLarge:
            if m <= 8:
                raise ValueError(f"with N = {n} and K = {k}, even 8 rows need a tensor of over 2 GiB") from None
            return functools.partial(self.in_halves, problem, plan, shape)

    def in_halves(
        self, problem: Problem, plan: Plan | None, shape: tuple[int, ...], operands: Operands, out: torch.Tensor | None
    ) -> torch.Tensor:
        m, n, k = problem.shape
        unit = 256 if m > 512 else 8  # Whole tiles, or at least an aligned result.
        half = ceil_div(m, 2 * unit) * unit
        out = operands.a.new_empty(shape) if out is None else out
        for a, part in zip(operands.a.view(m, k).split(half), out.view(m, n).split(half), strict=True):
            self(operands._replace(a=a), n, problem.activation_bits, plan, part)
        return out

    def compile_plan(
        self, site: Site, problem: Problem, plan: Plan | None, types: Mapping[str, TensorType], shape: tuple[int, ...]
    ) -> Runner:
        """The given plan, or else the backend's choice, which gives way to its fallback if it fails to compile."""
        all_but_m = problem[1:], types["a"], types["bias"], site.device, site.driver
        family = self.family(planned_rows(problem), plan, all_but_m)
        chosen = family.plan or plan or site.backend.choose(problem)
        fallback = None if plan else site.backend.fallback
        if fallback and self.broken and (chosen, all_but_m) in self.broken:
            chosen = fallback(problem)
        if family.plan is None:  # Another M may have loaded this plan's kernels.
            family.program = self.family(chosen, all_but_m).program
        schedule = chosen.prepare(problem)
        try:
            run = self.compile(site, schedule, types, shape, problem.dtype, family)
        except (TooLarge, OSError):  # No other plan mends a cache that cannot be written.
            raise
        except Exception as error:
            if not fallback or (plain := fallback(problem)) == chosen:
                raise
            run = self.compile(site, plain.prepare(problem), types, shape, problem.dtype, family)
            warnings.warn(f"the plan '{chosen}' failed to compile, so '{plain}' runs: {error!r}", stacklevel=2)
            self.broken.add((chosen, all_but_m))
            chosen = plain
        if family.plan is None:
            self.family(chosen, all_but_m).program = family.program
        family.plan = chosen
        return run

    def compile(
        self,
        site: Site,
        schedule: Schedule,
        types: Mapping[str, TensorType],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        family: Family | None = None,
    ) -> Runner:
        """The calls of a family must agree in their site, `types` and dtype."""
        for _, size, kind in schedule.scratch:
            if math.prod(size) * kind.itemsize > MAX_BYTES:
                raise TooLarge
        program = family.program.resized(schedule, shape) if family and family.program else None
        if program is None:
            build = on_device(self.program, site.device) if site.guarded else self.program
            program = build(schedule, types, shape, dtype, site.device, (site.driver, site.device.index))
        if family:
            family.program = program
        return on_device(program, site.device) if site.guarded else program
