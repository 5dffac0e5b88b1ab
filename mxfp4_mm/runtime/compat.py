"""Every private name of torch and Triton that the package uses. Most give way to a public route if missing."""

import functools
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from triton.runtime import driver


@functools.cache
def warn_once(name: str, public_route: str) -> None:
    warnings.warn(f"mxfp4-mm cannot find {name}, so {public_route}", stacklevel=2)


def private_name(name: str, public_route: str) -> Any:
    """The object with a dotted name, or None and a warning."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        warn_once(name, public_route)
        return None


def active_driver() -> Any:
    """Triton's driver if it has one. Reading driver.active would start a GPU's, or fail for want of a GPU."""
    try:
        return driver._active
    except AttributeError:
        warn_once("triton.runtime:driver._active", "calls on the CPU look for a GPU's driver too")
    try:
        return driver.active
    except RuntimeError:
        return None


@tl.core.builtin
def batched_mfma_scaled(
    a: tl.tensor,
    a_scales: tl.tensor,
    A_FORMAT: tl.constexpr,
    b: tl.tensor,
    b_scales: tl.tensor,
    acc: tl.tensor,
    _semantic: Any = None,
) -> tl.tensor:
    """gl.amd.cdna4.mfma_scaled with FP4 weights. In Triton 3.6 that refuses a leading dimension, which the op takes.

    Without these names the kernel fails to compile, and the call warns and takes the plain plan.
    """
    formats = pkgutil.resolve_name("triton._C.libtriton:ir.ScaleDotElemTypeTY")
    operands = a.handle, a_scales.handle, getattr(formats, A_FORMAT.value), b.handle, b_scales.handle, formats.E2M1
    return tl.tensor(_semantic.builder.create_dot_scaled(*operands, False, True, True, acc.handle), acc.type)


class RawCalls(NamedTuple):
    """What Inductor's code calls in place of torch.empty and torch.cuda.current_stream."""

    empty_strided: Callable[..., torch.Tensor]
    current_stream: Callable[[int], int]
    allocate: Callable[[int, int], int]
    free: Callable[[int], None]


@functools.cache
def raw_calls() -> RawCalls | None:
    names = (
        "_dynamo.guards._empty_strided_cuda",
        "_cuda_getCurrentRawStream",
        "_cuda_cudaCachingAllocator_raw_alloc",
        "_cuda_cudaCachingAllocator_raw_delete",
    )
    calls = []
    for name in names:
        calls.append(private_name(f"torch._C:{name}", "each call takes about twice the host time"))
        if calls[-1] is None:
            return None
    return RawCalls(*calls)


def raw_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`launch` and `handles` of a loaded kernel, for launch(*grid, stream, *handles, *arguments)."""
    try:
        run, function, metadata = compiled.run, compiled.function, (compiled.packed_metadata, None, None, None)
        on_cuda_3_6 = triton.__version__ == "3.6.0" and hasattr(run, "launch_pdl")
        if on_cuda_3_6 and not (run.global_scratch_size or run.profile_scratch_size):
            # In this release the wrapper adds a quarter to a launch, only to allocate scratch that we have none of.
            return run.launch, (function, run.launch_cooperative_grid, run.launch_pdl, None, None, *metadata)
        return run, (function, *metadata)
    except AttributeError:
        warn_once("the handles of a CompiledKernel", "each launch takes more host time")
        return lambda x, y, z, stream, *arguments: compiled[x, y, z](*arguments, stream=stream), ()


def recording_check(name: str) -> Callable[[], Any]:
    return private_name(name, "every call goes through torch's dispatcher, which costs host time") or (lambda: True)


# Whether a TorchDispatchMode, or torch.jit.trace, is recording calls.
in_dispatch_mode = recording_check("torch._C:_len_torch_dispatch_stack")
in_jit_trace = recording_check("torch._C:_get_tracing_state")


# torch has no public route to the rest, so these fail where a name is missing.
class WrapperParameter(torch.Tensor):
    """A base for tensors that have no memory of their own, and that a module takes for parameters."""

    _is_param = True  # What nn.Parameter marks a tensor subclass with.

    @classmethod
    def without_memory(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def writes_an_argument(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that torch.compile was given, or else this one."""
    return getattr(module, "_orig_mod", module)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
