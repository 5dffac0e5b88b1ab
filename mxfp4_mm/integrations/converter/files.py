"""The tensors of a safetensors file or of one that torch saved, each to be read when it is needed."""

import functools
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open

from mxfp4_mm.integrations.checkpoints.tensors import damaged, read_headers
from mxfp4_mm.integrations.converter.shards import DTYPES

SLAB = 2**22  # elements
ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that come before the data.


class Lazy(NamedTuple):
    """A tensor on the meta device, and a function that gives its values."""

    like: torch.Tensor
    read: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Lazy":
        return cls(tensor.to("meta"), lambda: tensor)


def slabs(tensor: Lazy) -> Iterator[torch.Tensor]:
    if tensor.like.numel() <= SLAB:
        yield tensor.read()
        return
    rows = max(SLAB // tensor.like[0].numel(), 1)
    for start in range(0, len(tensor.like), rows):
        yield tensor.read()[start : start + rows]


def read_safetensors(file: str) -> dict[str, Lazy]:
    tensors, stored, offset = {}, read_headers([file]), os.path.getsize(file)
    with safe_open(file, framework="numpy") as reader:
        keys = reader.offset_keys()
    for key in reversed(keys):  # The format leaves no gap between tensors, or after them.
        if stored[key].dtype not in DTYPES:
            raise quantized_already(key, stored[key].dtype, file)
        like = torch.empty(stored[key].shape, dtype=DTYPES[stored[key].dtype], device="meta")
        offset -= like.nbytes
        tensors[key] = Lazy(like, functools.partial(mapped, file, offset, like))
    return tensors


def read_pickle(file: str) -> dict[str, Lazy]:
    """torch's map would keep every page that has been read, so it only tells us where each tensor lies.

    A file from before torch 1.6, or one that was compressed, cannot be mapped, and is read whole.
    """
    try:
        start = first_storage(file)
        state: Any = torch.load(file, "cpu", weights_only=True, mmap=start is not None)
    except (pickle.UnpicklingError, zipfile.BadZipFile, struct.error, RuntimeError, EOFError, LookupError) as error:
        if "Unsupported global" in str(error):
            raise ValueError(f"{file} holds more than tensors, and loading it could run code") from None
        if "unable to mmap" in str(error):
            raise ValueError(f"torch cannot map {file}, which may be larger than memory ({error})") from None
        if "not in the zipfile format" in str(error) and is_bare_pickle(file):
            advice = "convert it with torch 2.14 or older"
            raise ValueError(f"{file} is in the format before torch 1.6, which this torch refuses: {advice}") from None
        raise damaged(file, type(error).__name__) from None
    if not isinstance(state, dict) or not all(isinstance(each, torch.Tensor) for each in state.values()):
        raise ValueError(f"{file} is not a state dict: it must map names to tensors")
    for key, tensor in state.items():
        if tensor.dtype not in DTYPES.values():
            raise quantized_already(key, tensor.dtype, file)
    if start is None:
        return {key: Lazy.of(tensor.detach()) for key, tensor in state.items()}
    storages = (tensor.untyped_storage() for tensor in state.values())
    base = min(storage.data_ptr() for storage in storages if storage.nbytes()) - start
    tensors = {}
    for key, tensor in state.items():
        layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        tensors[key] = Lazy(layout, functools.partial(mapped, file, tensor.data_ptr() - base, layout))
    return tensors


def is_bare_pickle(file: str) -> bool:
    with open(file, "rb") as start:
        return start.read(1) == pickle.PROTO


def first_storage(file: str) -> int | None:
    """Where the first tensor's bytes begin, in an archive that holds them as they are."""
    with open(file, "rb") as stream:
        if stream.read(2) != b"PK":
            return None
        entries = [each for each in zipfile.ZipFile(stream).infolist() if "/data/" in each.filename and each.file_size]
        if not entries or any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            return None
        stream.seek(min(entry.header_offset for entry in entries))
        return sum(ZIP_HEADER.unpack(stream.read(ZIP_HEADER.size))) + stream.tell()


def quantized_already(key: str, dtype: object, file: str) -> ValueError:
    return ValueError(f"{key} is {dtype} in {file}, so the model is quantized already")


def mapped(file: str, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Only the pages that are read take memory, until the tensor is freed. safetensors would map the whole file."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    values = torch.from_numpy(np.memmap(file, np.uint8, "c", offset, extent * like.itemsize)).view(like.dtype)
    return values.as_strided(like.shape, like.stride())
