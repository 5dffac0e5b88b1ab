"""Reads what a launch needs out of a kernel that Triton compiled, and out of the arguments of a call."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import TensorWrapper

from .errors import UnsupportedError
from .launch import Argument, Kernel

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


@functools.lru_cache(maxsize=64)
def load_kernel(cache_key: str, name: str, waves_per_group: int, lds_bytes: int, code_object: bytes) -> Kernel:
    """Triton hands a driver only the code object. The text it was assembled from lies beside it in the cache."""
    path = get_cache_manager(cache_key).get_file(f"{name[:150]}.amdgcn")
    if path is None:
        raise UnsupportedError(f"Triton's cache has no assembly for {name}: is TRITON_STORE_BINARY_ONLY set?")
    return Kernel(name, Path(path).read_text(), waves_per_group, lds_bytes, _code_size(code_object))


def _code_size(elf: bytes) -> int:
    """The size of a code object's functions. The figure in the assembly only guesses at inline asm."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = struct.iter_unpack("<4xI16xQQ24x", elf[table : table + 64 * count])
    symbols = next(elf[start : start + size] for kind, start, size in sections if kind == 2)  # SHT_SYMTAB
    return sum(size for info, size in struct.iter_unpack("<4xB11xQ", symbols) if info & 15 == 2)  # STT_FUNC


def flatten(name: str, kind: Any, value: Any) -> Iterator[Argument]:
    """The kernel arguments that one Python argument of Triton type `kind` becomes."""
    if isinstance(kind, tuple):
        for index, (inner_kind, inner) in enumerate(zip(kind, value, strict=True)):
            yield from flatten(f"{name}[{index}]", inner_kind, inner)
    elif kind == "constexpr":
        return
    elif kind.startswith("*"):
        tensor = value.base if isinstance(value, TensorWrapper) else value
        if tensor is not None and not (isinstance(tensor, torch.Tensor) and tensor.is_cpu):
            raise ValueError(f"the emulator needs a CPU tensor for `{name}`, not {getattr(tensor, 'device', tensor)}")
        yield name, bytes(8) if tensor is None else tensor
    elif kind in _FLOATS:
        yield name, torch.tensor([value], dtype=_FLOATS[kind], device="cpu").view(torch.uint8).numpy().tobytes()
    elif kind[0] in "iu":
        size = max(int(kind[1:]) // 8, 1)
        yield name, (int(value) % 256**size).to_bytes(size, "little")
    else:
        raise UnsupportedError(f"argument `{name}` has type {kind}, which the emulator cannot pass")
