"""Runs a Schedule: allocates its tensors and launches its kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch

from mxfp4_mm.schedule import Launch, Problem, Schedule, check_reach


class Program:
    """A Runner for one problem, device and alignment. It keeps compiled kernels, and no tensor."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.launches = schedule.launches
        self.buffers = {"out": ((problem.m, problem.n), problem.dtype), **schedule.scratch}
        for name, (shape, dtype) in schedule.scratch.items():
            check_reach(f"the temporary '{name}'", math.prod(shape) * dtype.itemsize)
        self.names = ("a", "b", "scales", "bias", *self.buffers)
        self.steps: list[tuple[Callable[..., None], list[int], list[Any]]] = []

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        device = a.device
        buffers = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.buffers.values()]
        if not self.steps:
            # Triton takes neither the FP4 nor the E8M0 dtype. Once compiled, it asks only for addresses.
            typed = [a, b.view(torch.uint8), scales.view(torch.uint8), bias, *buffers]
            self.steps = [self.bind(launch, typed) for launch in self.launches]
        tensors = [a, b, scales, bias, *buffers]
        for run, places, constants in self.steps:
            run(*[tensors[place] for place in places], *constants)
        return buffers[0]

    def bind(self, launch: Launch, tensors: list[Any]) -> tuple[Callable[..., None], list[int], list[Any]]:
        """Compile a launch and fix its arguments: Triton's lookup of a variant costs more than the launch itself."""
        places = [self.names.index(name) for name in launch.tensors]
        grid = (*launch.grid, 1, 1)[:3]
        compiled = launch.kernel.run(*[tensors[place] for place in places], grid=grid, warmup=True, **launch.arguments)
        return compiled[grid], places, [launch.arguments[name] for name in launch.kernel.arg_names[len(places) :]]
