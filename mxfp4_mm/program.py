"""Runs a Schedule: allocates its tensors and launches its kernels."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from mxfp4_mm.schedule import Launch, Schedule, check_reach

# A compiled kernel with its grid, what picks its tensors from the call's, and its other arguments.
BoundLaunch = tuple[Any, Callable[[list[Any]], Any], list[Any]]


class Program:
    """A Runner for one problem, device and alignment. It keeps compiled kernels, and no tensor."""

    def __init__(self, schedule: Schedule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        for name, (scratch_shape, scratch_dtype) in schedule.scratch.items():
            check_reach(f"the temporary '{name}'", math.prod(scratch_shape) * scratch_dtype.itemsize)
        self.launches, self.device = schedule.launches, device
        self.names = ("a", "b", "scales", "bias", "out", *schedule.scratch)
        self.buffers = ((shape, dtype), *schedule.scratch.values())
        self.bound: list[BoundLaunch] = []

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        tensors = self.allocate(a, b, scales, bias)
        if not self.bound:
            self.compile(tensors)
        for run, pick, constants in self.bound:
            run(*pick(tensors), *constants)
        out: torch.Tensor = tensors[4]
        return out

    def allocate(self, *inputs: torch.Tensor | None) -> list[Any]:
        """The call's tensors, in the order of `names`."""
        return [*inputs, *[torch.empty(*shape, dtype=dtype, device=self.device) for shape, dtype in self.buffers]]

    def compile(self, tensors: list[Any]) -> None:
        # Triton takes neither the FP4 nor the E8M0 dtype. Once compiled, it asks only for addresses.
        a, b, scales, *others = tensors
        typed = [a, b.view(torch.uint8), scales.view(torch.uint8), *others]
        self.bound = [self.bind(launch, typed) for launch in self.launches]

    def launcher(self, compiled: Any, grid: tuple[int, ...]) -> Any:
        return compiled[grid]

    def bind(self, launch: Launch, tensors: list[Any]) -> BoundLaunch:
        """Compile a launch and fix its arguments: Triton's lookup of a variant costs more than the launch itself."""
        pick = itemgetter(*map(self.names.index, launch.tensors))
        grid = (*launch.grid, 1, 1)[:3]
        compiled = launch.kernel.run(*pick(tensors), grid=grid, warmup=True, **launch.arguments)
        constants = [launch.arguments[name] for name in launch.kernel.arg_names[len(launch.tensors) :]]
        return self.launcher(compiled, grid), pick, constants
