"""A Program with the least host time, for `linear`. It names the CUDA stream, which the leaderboard's file may not."""

from functools import partial
from typing import Any

import torch

from mxfp4_mm.program import Program


class DirectProgram(Program):
    """Finds the stream and the addresses once a call, not once a launch. It skips Triton's profiling hooks."""

    def launcher(self, compiled: Any, grid: tuple[int, ...]) -> Any:
        run = partial(compiled.run, *grid)  # This loads the kernel, which stays loaded while `compiled` lives.
        return run, (compiled.function, compiled.packed_metadata, None, None, None), compiled

    def launch(self, tensors: list[Any]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        for (run, handles, _), pick, constants in self.bound:
            run(stream, *handles, *pick(addresses), *constants)
