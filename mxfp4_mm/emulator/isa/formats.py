"""Conversions between register bits and the number formats that instructions compute in."""

import numpy as np
import torch

from ..registers import Array

DTYPES: dict[str, np.dtype] = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)
}


def _fp8_table(dtype: torch.dtype) -> Array:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()


FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
FP8 = _fp8_table(torch.float8_e4m3fn)
BF8 = _fp8_table(torch.float8_e5m2)
E8M0 = np.append(np.exp2(np.arange(255.0) - 127), np.nan)


def width(kind: str) -> int:
    return int(kind[-2:])


def from_bits(bits: Array, kind: str) -> Array:
    """Reads the low bits as `kind`. The 16-bit floats come back as float32."""
    if kind == "bf16":
        return (bits << 16).view(np.float32)
    value = bits.astype(DTYPES[f"u{width(kind)}"], copy=False).view(DTYPES[kind])
    return value.astype(np.float32) if kind == "f16" else value


def to_bits(value: Array, kind: str) -> Array:
    """Rounds to nearest even, or wraps, into `kind`. Bits come back as uint32, or as uint64 for a 64-bit kind."""
    if kind == "bf16":
        bits = to_bits(value, "f32")
        return np.where(np.isnan(value), bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    bits = value.astype(DTYPES[kind], copy=False).view(DTYPES[f"u{width(kind)}"])
    return bits.astype(np.uint32) if width(kind) == 16 else bits


def saturate(value: Array, kind: str) -> Array:
    """What `clamp` does: floats to [0, 1] with NaN as 0, and integers, computed wider, to their type's range."""
    if "f" in kind:
        return np.fmin(np.fmax(value, 0), 1)
    limits = np.iinfo(DTYPES[kind])
    return np.clip(value, limits.min, limits.max)


def high_half(bits: Array) -> Array:
    return bits >> 16


def field(bits: Array, offset: Array | int, size: Array | int, signed: bool = False) -> Array:
    """`size` bits from `offset` up, extended to the whole word."""
    one = bits.dtype.type(1)
    value = (bits >> offset) & ((one << size) - one)
    if signed:
        sign = (one << size) >> one
        return (value ^ sign) - sign
    return value
