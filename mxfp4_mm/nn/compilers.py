"""Fills Triton's disk cache from other processes. Threads would not do, as Triton's front end is Python.

The processes use no GPU. They only help: whatever they have not compiled, the caller compiles when it loads it.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from triton import JITFunction
from triton.runtime import driver

from mxfp4_mm.runtime.variants import TensorType, compile_variant, keyed

MOST_PROCESSES = 15  # Each takes some hundreds of MB.


class Request(NamedTuple):
    """A variant of a kernel."""

    target: Any  # Triton's name for the GPU
    kernel: Any
    types: tuple[TensorType, ...]
    arguments: dict[str, Any]
    launcher: Any = None  # The class that the driver launches with. In Triton 3.6 it runs a C compiler.


class KernelsByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__name__}",)
        return NotImplemented


def pickled(request: Request) -> bytes:
    KernelsByName(file := io.BytesIO()).dump(request)
    return file.getvalue()


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[Sequence[Request]], subprocess.Popen[bytes]]]:
    """Gives a function to call once with the requests, which are taken in order. Until then, the helper imports."""
    # multiprocessing would run the user's main module again.
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        tempfile.TemporaryFile() as file,  # A pipe would fill, and hold the caller up.
        subprocess.Popen(
            [*command, str(file.fileno())],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            pass_fds=[file.fileno()],
            start_new_session=True,
        ) as process,
    ):

        def start(requests: Sequence[Request]) -> subprocess.Popen[bytes]:
            pickle.dump([*map(pickled, requests)], file)
            file.seek(0)
            assert process.stdin
            process.stdin.close()
            return process

        try:
            yield start
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def serve() -> None:
    sys.stdin.read()
    with open(int(sys.argv[1]), "rb") as file:
        requests = pickle.load(file)
    for request in map(pickle.loads, requests):
        keyed(request.kernel)  # Once, for all of the processes.
    count = min(len(os.sched_getaffinity(0)) - 1, MOST_PROCESSES, len(requests))
    with multiprocessing.get_context("fork").Pool(max(count, 1)) as pool:
        pool.map(compile_request, requests, chunksize=1)


def compile_request(data: bytes) -> None:
    target, *variant, launcher = pickle.loads(data)
    driver.set_active(compiler_for(target))
    compiled = compile_variant(*variant)
    with contextlib.suppress(Exception):  # Later releases need a GPU for it, and no compiler.
        launcher(compiled.src, compiled.metadata)


def compiler_for(target: Any) -> SimpleNamespace:
    """All that Triton asks of a driver in order to compile."""
    return SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda device: 0
    )
