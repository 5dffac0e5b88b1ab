"""A leaderboard entry: loading its file, and running it against the reference."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from mxfp4_mm.cli.machine import gpu_named
from mxfp4_mm.cli.options import LEADERBOARD, UsageError
from mxfp4_mm.cli.tables import shape_label
from mxfp4_mm.emulator import UnsupportedError
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES, TEST_SHAPES, Shape
from mxfp4_mm.leaderboard.reference import generate_input
from mxfp4_mm.leaderboard.task import input_t
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Problem

# What an entry's code can raise. Its sys.exit(0) must not become the command's verdict.
ENTRY_ERRORS = (Exception, SystemExit)

_WANTS = (ImportError, OSError, MemoryError, torch.OutOfMemoryError, UnsupportedError)
# For these, torch and Triton raise no class of their own.
_WANT = re.compile(
    "can't allocate memory|out of memory|Failed to find C compiler|Ninja is required|(sh|bash): .*not found"
    "|not compiled with CUDA|Found no NVIDIA driver|No (CUDA|HIP) GPUs|0 active drivers"
)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()


def why_it_could_not_run(error: BaseException | None) -> str | None:
    """One line, if the error says nothing of the code's results: something that it needs is missing or used up."""
    while error:
        if isinstance(error, _WANTS) or _WANT.search(str(error)):
            return one_line(error)
        error = error.__cause__
    return None


def one_line(error: BaseException) -> str:
    return " ".join(describe_error(error).split())


class FromSource(machinery.SourceFileLoader):
    """Python would trust its bytecode after an edit that keeps the file's size and second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def load_entry(path: Path) -> ModuleType:
    """Import a submission file. It can import the files beside it, and failing those our task and reference."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    spec = importlib.util.spec_from_file_location("mxfp4_mm_entry", path)
    if spec is None or not path.is_file():
        raise UsageError(f"{path} is not a Python file")
    beside = str(path.absolute().parent)
    sys.path.extend(folder for folder in (beside, str(LEADERBOARD)) if folder not in sys.path)
    sys.path_importer_cache[beside] = machinery.FileFinder(
        beside,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (FromSource, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        FromSource(spec.name, str(path.absolute())).exec_module(module)
    except ENTRY_ERRORS as error:
        raise UsageError(f"cannot import {path}: {one_line(error)}") from error
    if not callable(getattr(module, "custom_kernel", None)):
        raise UsageError(f"{path} defines no custom_kernel")
    return module


def plan_of(entry: ModuleType, arch: str, shape: Shape) -> str | None:
    """The plan that an entry built from this project chooses. Other entries do not say."""
    if not (hasattr(entry, "own_gemm") and all(shape)):
        return None
    choose = entry.choose_plan if arch in ("gfx950", "cpu") else gemm.backend_for(arch).choose
    return str(choose(Problem(*shape, gpu_named(arch))))


def input_for(shape: Shape, device: str, draw: int = 0) -> input_t:
    """Inputs drawn with the leaderboard's seed, if the shape has one. Each later `draw` has other values."""
    try:
        return generate_input(*shape, seed=(TEST_SHAPES | RANKED_SHAPES).get(shape, 0) + draw, device=device)
    except RuntimeError as error:  # Out of memory.
        raise UsageError(f"cannot make the inputs for {shape_label(shape)}: {one_line(error)}") from error


def cloned(data: input_t) -> Any:
    return tuple(tensor.view(torch.uint8).clone().view(tensor.dtype) for tensor in data)


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Makes torch.empty fill with NaN. Otherwise a kernel that writes nothing can pass on an earlier call's result."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
