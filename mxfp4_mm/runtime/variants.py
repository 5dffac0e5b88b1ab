"""Compiles and loads the variant of a kernel that a launch needs, with no tensor at hand."""

import ast
import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import JITFunction

from mxfp4_mm.runtime.schedule import Launch

# What Triton compiles for, of a tensor: the fields of a TypedPointer. None stands for no tensor.
TensorType = tuple[torch.dtype, bool] | tuple[torch.dtype, bool, bool] | None

# Triton marks a kernel as loaded before it is, so a second thread could take a null handle from it.
LOADING = threading.Lock()


@dataclass
class TypedPointer:
    """What Triton asks of a tensor in order to compile."""

    dtype: torch.dtype
    aligned: bool  # to 16 bytes
    over_2_gib: bool = False  # If not, AMD's compiler takes every offset to fit a buffer instruction's 32 bits.

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return 2**31 if self.over_2_gib else 0


def keyed(kernel: Any, callers: tuple[Any, ...] = ()) -> Any:
    """Hashes a kernel's helpers first. In Triton 3.6 its key in the disk cache depends on which of them were."""
    if kernel.hash is None and kernel not in callers:
        for node in ast.walk(kernel.parse()):
            if isinstance(node, ast.Name) and isinstance(helper := kernel.__globals__.get(node.id), JITFunction):
                keyed(helper, (*callers, kernel))
        hash(kernel)
    return kernel


def compile_variant(kernel: Any, types: tuple[TensorType, ...], arguments: Mapping[str, Any]) -> Any:
    pointers = [kind and TypedPointer(*kind) for kind in types]
    # Fused multiply-adds stop being the default after Triton 3.9.
    return keyed(kernel).run(*pointers, grid=(1,), warmup=True, enable_fp_fusion=True, **arguments)


class Variant(NamedTuple):
    """A loaded kernel, and the launch that it was compiled for."""

    handle: Any
    arguments: dict[str, Any]
    values: list[Any]  # of the parameters that follow the tensors
    free: list[tuple[int, str]]  # the unspecialized 32-bit integers among those, by place and name

    def values_for(self, arguments: dict[str, Any]) -> list[Any] | None:
        """What to pass after the tensors, or None if these arguments need another variant."""
        values, others = self.values.copy(), arguments.copy()
        for place, name in self.free:
            values[place], others[name] = arguments[name], 0
            if abs(values[place]) >= 2**31:
                return None
        return values if others == self.arguments else None


@functools.lru_cache(maxsize=4096, typed=True)  # To Triton, 7 and 7.0 differ.
def cached_variant(
    kernel: Any,
    types: tuple[TensorType, ...],
    free: tuple[str, ...],
    wrap: Callable[[Any], Any],
    target: object,
    /,
    **arguments: Any,
) -> Variant:
    """Triton's own lookup of a variant costs more than a launch. `target` tells devices and drivers apart."""
    compiled = compile_variant(kernel, types, arguments)
    with LOADING:
        compiled[1, 1, 1]
    names = kernel.arg_names[len(types) :]
    values = [arguments[name] for name in names]
    return Variant(wrap(compiled), arguments, values, [(names.index(name), name) for name in free])


def free_arguments(launch: Launch) -> dict[str, int]:
    """Zeros for the integers that its variant does not depend on."""
    arguments = launch.arguments
    return {
        name: 0
        for name in launch.kernel.do_not_specialize
        if type(arguments.get(name)) is int and abs(arguments[name]) < 2**31
    }


def load_variant(
    launch: Launch, types: Mapping[str, TensorType], wrap: Callable[[Any], Any], target: object
) -> Variant:
    """The variant for a launch. Its handle is wrap(Triton's CompiledKernel)."""
    kernel, _, tensors, arguments = launch
    free, kinds = free_arguments(launch), tuple(map(types.__getitem__, tensors))
    return cached_variant(keyed(kernel), kinds, tuple(free), wrap, target, **(arguments | free))
