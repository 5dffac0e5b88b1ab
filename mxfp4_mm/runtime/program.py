"""Runs a Schedule: allocates its tensors and launches its kernels."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, Self

import torch

from mxfp4_mm.runtime.limits import MAX_BYTES
from mxfp4_mm.runtime.schedule import Launch, Schedule
from mxfp4_mm.runtime.variants import TensorType, load_variant


def tensor_types(
    schedule: Schedule, operands: Mapping[str, TensorType], shape: tuple[int, ...], dtype: torch.dtype
) -> dict[str, TensorType]:
    out: TensorType = (dtype, True, True) if math.prod(shape) * dtype.itemsize > MAX_BYTES else (dtype, True)
    return {**operands, "out": out, **{name: (kind, True) for name, _, kind in schedule.scratch}}


class Program:
    """A Schedule compiled for one device and one kind of operands. It keeps no tensor, and threads may share it."""

    def __init__(
        self,
        schedule: Schedule,
        operands: Mapping[str, TensorType],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        target: object,
    ) -> None:
        self.dtype, self.device = dtype, device
        self.scratch_types = [(name, kind) for name, _, kind in schedule.scratch]
        types = tensor_types(schedule, operands, shape, dtype)
        place = list(types).index
        self.loaded: list[tuple[Any, ...]] = []
        for step in schedule.steps:
            first, *others = map(place, step.tensors)
            pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
            variant = load_variant(step, types, self.handle, target) if isinstance(step, Launch) else None
            self.loaded.append((step[0], step.tensors, pick, variant))
        served = self.bind(schedule, shape)
        assert served, "the kernels were loaded for this schedule"

    def resized(self, schedule: Schedule, shape: tuple[int, ...]) -> Self | None:
        """A Program for other sizes, at a fraction of a new one's cost. None if they need other kernels."""
        scratch_types = [(name, kind) for name, _, kind in schedule.scratch]
        if len(schedule.steps) != len(self.loaded) or scratch_types != self.scratch_types:
            return None
        program = object.__new__(type(self))  # copy.copy takes as long as the rest.
        program.__dict__ = self.__dict__.copy()
        return program if program.bind(schedule, shape) else None

    def bind(self, schedule: Schedule, shape: tuple[int, ...]) -> bool:
        """Take the grids and sizes of a schedule, and say whether the loaded kernels serve it."""
        self.scratch, self.shape = schedule.scratch, shape
        self.steps: list[tuple[Any, Any, Sequence[Any]]] = []
        for step, (kernel, tensors, pick, variant) in zip(schedule.steps, self.loaded, strict=True):
            if step.tensors != tensors:
                return False
            if not isinstance(step, Launch):
                self.steps.append((step.function, pick, ()))
            elif step.kernel is kernel and (values := variant.values_for(step.arguments)) is not None:
                self.steps.append((self.launcher(variant.handle, (*step.grid, 1, 1)[:3]), pick, values))
            else:
                return False
        return True

    @staticmethod
    def handle(compiled: Any) -> Any:
        """What launches need of a loaded kernel, worked out once for all of them."""
        return compiled

    def launcher(self, handle: Any, grid: tuple[int, ...]) -> Any:
        return handle[grid]

    def __call__(self, operands: Sequence[Any], out: torch.Tensor | None = None) -> torch.Tensor:
        """The result: in `out`, which is contiguous and 16-byte aligned, or else in a new tensor."""
        result = torch.empty(*self.shape, dtype=self.dtype, device=self.device) if out is None else out
        tensors = [*operands, result]
        for _, shape, dtype in self.scratch:
            tensors.append(torch.empty(*shape, dtype=dtype, device=self.device))
        for run, pick, constants in self.steps:
            if (returned := run(*pick(tensors), *constants)) is not None:
                result = returned.view(self.shape) if out is None else out.copy_(returned)
        return result
