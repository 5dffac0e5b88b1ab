"""A Program with the least host time. It names the CUDA stream, which the leaderboard's file may not."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from mxfp4_mm.runtime.compat import RawCalls, raw_calls, raw_launcher
from mxfp4_mm.runtime.program import Program
from mxfp4_mm.runtime.schedule import Launch, Schedule
from mxfp4_mm.runtime.variants import TensorType

SCRATCH_ALIGNMENT = 512


class DirectProgram(Program):
    """Allocates as Inductor's code does, with no tensor for a temporary, and skips Triton's profiling hooks."""

    def __init__(
        self,
        raw: RawCalls,
        schedule: Schedule,
        operands: Mapping[str, TensorType],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        target: object,
    ) -> None:
        super().__init__(schedule, operands, shape, dtype, device, target)
        self.raw, self.index = raw, device.index

    def bind(self, schedule: Schedule, shape: tuple[int, ...]) -> bool:
        strides = [1]
        for extent in shape[:0:-1]:
            strides.insert(0, extent * strides[0])
        self.result = tuple(shape), tuple(strides), self.dtype
        self.offsets: list[int] = []
        self.scratch_bytes = 0
        for _, size, kind in schedule.scratch:
            self.offsets.append(self.scratch_bytes)
            self.scratch_bytes += -(-math.prod(size) * kind.itemsize // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return super().bind(schedule, shape)

    @staticmethod
    def handle(compiled: Any) -> Any:
        return *raw_launcher(compiled), compiled  # The kernel stays loaded while `compiled` lives.

    def launcher(self, handle: Any, grid: tuple[int, ...]) -> Any:
        return partial(handle[0], *grid), handle[1]

    def __call__(self, operands: Sequence[Any], out: torch.Tensor | None = None) -> torch.Tensor:
        empty_strided, current_stream, allocate, free = self.raw
        if out is None:
            out = empty_strided(*self.result)
        stream = current_stream(self.index)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in operands]
        addresses.append(out.data_ptr())
        scratch = self.scratch_bytes and allocate(self.scratch_bytes, stream)
        try:
            for offset in self.offsets:
                addresses.append(scratch + offset)
            for (run, handles), pick, constants in self.steps:
                run(stream, *handles, *pick(addresses), *constants)
        finally:
            if scratch:  # The allocator lends it again only to later work on this stream.
                free(scratch)
        return out


def fastest_program(
    schedule: Schedule,
    operands: Mapping[str, TensorType],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    target: object,
) -> Program:
    """A DirectProgram for Triton launches on a GPU, and a plain one otherwise."""
    if device.type == "cuda" and all([type(step) is Launch for step in schedule.steps]) and (raw := raw_calls()):
        return DirectProgram(raw, schedule, operands, shape, dtype, device, target)
    return Program(schedule, operands, shape, dtype, device, target)
