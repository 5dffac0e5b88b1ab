"""Fills Triton's disk cache from other processes. Threads would not do, as Triton's front end is Python.

The processes use no GPU. They only help: whatever they have not compiled, the caller compiles when it loads it.
"""

import contextlib
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from triton import JITFunction
from triton.runtime import driver

from mxfp4_mm.backends import backend_for
from mxfp4_mm.runtime.variants import TensorType, compile_variant

MOST_PROCESSES = 15  # Each imports torch.


class Request(NamedTuple):
    """A variant of a kernel."""

    arch: str
    target: Any  # Triton's name for the same
    kernel: Any
    types: tuple[TensorType, ...]
    arguments: dict[str, Any]


class KernelsByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__name__}",)
        return NotImplemented


@contextlib.contextmanager
def compiling(requests: Sequence[Request]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """While the caller works through the requests from the first on, other processes do so from the last."""
    count = min(len(os.sched_getaffinity(0)) - 1, MOST_PROCESSES, len(requests) - 1)
    # multiprocessing would run the user's main module again.
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            with tempfile.TemporaryFile() as file:
                KernelsByName(file).dump(requests[:0:-1][index::count])
                file.seek(0)
                process = subprocess.Popen(command, stdin=file, stderr=subprocess.DEVNULL, env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def serve() -> None:
    for arch, target, *variant in pickle.load(sys.stdin.buffer):
        backend_for(arch)  # It fixes the order in which its kernels are hashed.
        driver.set_active(compiler_for(target))
        compile_variant(*variant)


def compiler_for(target: Any) -> SimpleNamespace:
    """All that Triton asks of a driver in order to compile."""
    return SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda device: 0
    )
