"""A checkpoint's tensors: their headers, and the pairs of codes and scales that make its quantized weights."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from mxfp4_mm.formats.checkpoint import GROUP_BYTES
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE, from_mxfp4
from mxfp4_mm.integrations.checkpoints.scheme import FP8, MXFP4, NVFP4, Format, Storage, refusal

FLOATS, E8M0 = ("BF16", "F16", "F32", "F64"), ("U8", "F8_E8M0")
STACK_CODES, STACK_SCALES = "_blocks", "_scales"  # gpt-oss's names, and those in our own state dicts


class Stored(NamedTuple):
    key: str
    dtype: str
    shape: list[int]


def read_headers(files: Iterable[str]) -> dict[str, Stored]:
    headers = {}
    for file in files:
        if not file.endswith(".safetensors"):
            raise refusal(f"{file} is not a safetensors file")
        try:
            with safe_open(file, framework="numpy") as reader:  # For torch, a file must fit in memory.
                for key in reader.keys():  # noqa: SIM118
                    header = reader.get_slice(key)
                    headers[key] = Stored(key, header.get_dtype(), header.get_shape())
        except SafetensorError as error:
            raise damaged(file, str(error)) from None
    return headers


def damaged(file: str, cause: str) -> ValueError:
    with open(file, "rb") as start:
        if start.read(64).startswith(b"version https://git-lfs"):
            return refusal(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
    return refusal(f"{file}, of {os.path.getsize(file):,} bytes, is cut short or damaged ({cause})")


def missing(keys: list[str]) -> ValueError:
    return refusal(f"it lacks {keys[0]}" + (f" and {len(keys) - 1} more tensors" if keys[1:] else ""))


def tensor_names(name: str, format: Format) -> tuple[list[str], list[str]]:
    """The keys that the codes and the scales may have, of the weight that is called `name` in 16 bits."""
    layer, _, last = name.rpartition(".")
    if last != "weight":
        return [name + STACK_CODES], [name + STACK_SCALES]
    return [f"{layer}.{format.codes}", name], [f"{layer}.{ending}" for ending in format.scales]


def weight_name(key: str, format: Format) -> str | None:
    """The inverse: the 16-bit name of the weight that a tensor could be a part of."""
    for ending in (format.codes, "weight", *format.scales):
        if key.endswith(f".{ending}"):
            return key.removesuffix(ending) + "weight"
    return key.rpartition("_")[0] if key.endswith((STACK_CODES, STACK_SCALES)) else None


class Weight(NamedTuple):
    """One quantized matrix, or a stack of them. `name` is the key that it would have in 16 bits."""

    name: str
    codes: Stored
    scales: Stored
    storage: Storage

    @property
    def shape(self) -> list[int]:
        """[..., N, K]"""
        if isinstance(self.storage, FP8):
            return self.codes.shape
        return [*self.scales.shape[:-1], self.scales.shape[-1] * GROUP_SIZE]

    def check(self) -> None:
        """The codes and scales must be what the config says, and fit each other."""
        _, codes, scales, storage = self
        if isinstance(storage, MXFP4) and scales.dtype == "F8_E4M3":
            raise refusal(f"{NVFP4} ({scales.key})")
        kinds = (("U8", "I8"), E8M0) if isinstance(storage, MXFP4) else (("F8_E4M3",), (*FLOATS, *E8M0))
        for (key, dtype, _), dtypes in zip((codes, scales), kinds, strict=True):
            if dtype not in dtypes:
                kind = type(storage).__name__
                raise refusal(f"{key} is {dtype}, not {' or '.join(dtypes)}, though its config makes it {kind}")
        if len(codes.shape) < 2 or not self.scales_fit():
            raise refusal(f"{scales.key} has shape {scales.shape}, which does not fit {codes.key}, of {codes.shape}")

    def scales_fit(self) -> bool:
        codes, scales = self.codes.shape, self.scales.shape
        if isinstance(self.storage, MXFP4):
            return bool(scales) and codes in ([*scales[:-1], scales[-1] * GROUP_BYTES], [*scales, GROUP_BYTES])
        grid = [-(-size // block) for size, block in zip(codes[-2:], self.block, strict=True)]
        return [size for size in scales if size != 1] == [size for size in grid if size != 1]

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share an FP8 scale."""
        assert isinstance(self.storage, FP8)
        return self.storage.rows or self.codes.shape[-2], self.storage.columns or self.codes.shape[-1]

    def plain_codes(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return tensors[self.codes.key].view(torch.uint8).reshape(*self.scales.shape[:-1], -1)

    def plain_scales(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return tensors[self.scales.key].view(torch.uint8)

    def expanded(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The weight in float32."""
        if isinstance(self.storage, MXFP4):
            return from_mxfp4(self.plain_codes(tensors), self.plain_scales(tensors))
        values, scales = tensors[self.codes.key].to(torch.float32, copy=True), tensors[self.scales.key]
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        (n, k), (rows, columns) = values.shape, self.block
        by_row = scales.float().reshape(-(-n // rows), -1).repeat_interleave(rows, 0)[:n]
        return values.mul_(by_row.repeat_interleave(columns, 1)[:, :k])
