"""A Program with the least host time, for `linear`. It names the CUDA stream, which the leaderboard's file may not."""

import math
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import triton
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from mxfp4_mm.program import Program
from mxfp4_mm.schedule import Schedule


class DirectProgram(Program):
    """Allocates as Inductor's code does, with no tensor for a temporary, and skips Triton's profiling hooks."""

    def __init__(self, schedule: Schedule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(schedule, shape, dtype, device)
        self.result = shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype
        sizes = (-(-math.prod(shape) * dtype.itemsize // 512) * 512 for shape, dtype in self.buffers[1:])
        *self.offsets, self.scratch_bytes = accumulate(sizes, initial=0)
        self.index = device.index

    def launcher(self, compiled: Any, grid: tuple[int, ...]) -> Any:
        run = compiled.run  # This loads the kernel, which stays loaded while `compiled` lives.
        handles: tuple[Any, ...] = (compiled.packed_metadata, None, None, None)
        if (
            triton.__version__ == "3.6.0"
            and torch.version.cuda
            and not (run.global_scratch_size or run.profile_scratch_size)
        ):
            # In this release the wrapper adds a quarter to a launch, only to allocate scratch that we have none of.
            run, handles = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None, *handles)
        return partial(run, *grid), (compiled.function, *handles), compiled

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if not self.bound:
            self.compile(self.allocate(a, b, scales, bias))
        out: torch.Tensor = _empty_strided_cuda(*self.result)
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        addresses = [
            a.data_ptr(),
            b.data_ptr(),
            scales.data_ptr(),
            bias if bias is None else bias.data_ptr(),
            out.data_ptr(),
        ]
        scratch = self.scratch_bytes and torch._C._cuda_cudaCachingAllocator_raw_alloc(self.scratch_bytes, stream)
        try:
            for offset in self.offsets:
                addresses.append(scratch + offset)
            for (run, handles, _), pick, constants in self.bound:
                run(stream, *handles, *pick(addresses), *constants)
        finally:
            if scratch:  # The allocator lends it again only to later work on this stream.
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        return out
