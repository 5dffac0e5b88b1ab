"""Arithmetic that more than one unit has, on arrays that are already of the instruction's type."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..registers import Array
from .formats import field

Function = Callable[..., Any]

COMPARISONS: dict[str, Function] = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}

_REVERSED_BYTE = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def wide(x: Array) -> Array:
    """Room for a carry or a product."""
    return x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)


def identity(x: Array) -> Array:
    return x


def _amount(x: Array, count: Array) -> Array:
    return (count & (8 * x.itemsize - 1)).astype(x.dtype)


def shift_left(x: Array, count: Array) -> Array:
    return x << _amount(x, count)


def shift_right(x: Array, count: Array) -> Array:
    return x >> _amount(x, count)


def multiply_high(x: Array, y: Array) -> Array:
    return wide(x) * wide(y) >> 32


def add_with_carry(x: Array, y: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    total = wide(x) + y + carry
    return total, total >> 32 != 0


def subtract_with_borrow(x: Array, y: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    total = wide(x) - y - borrow
    return total, total >> 32 != 0


def bit_field(x: Array, offset: Array, size: Array) -> Array:
    """Extends the sign if `x` is signed."""
    return field(x, _amount(x, offset), size.astype(x.dtype), signed=x.dtype.kind == "i")


def bit_mask(size: Array, offset: Array) -> Array:
    return shift_left(shift_left(np.ones_like(size), size) - 1, offset)


def reverse_bits(x: Array) -> Array:
    return _REVERSED_BYTE[np.ascontiguousarray(x).byteswap().view(np.uint8)].view(x.dtype)


def leading_zeros(x: Array) -> Array:
    """-1 for zero, as is `trailing_zeros`."""
    return trailing_zeros(reverse_bits(x))


def leading_sign_bits(x: Array) -> Array:
    return leading_zeros(np.where(x < 0, ~x, x).view(f"u{x.itemsize}"))


def trailing_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, np.bitwise_count(~x & (x - 1)).astype(np.int32))


def fma(x: Array, y: Array, z: Array) -> Array:
    """The product of two float32 is exact in float64."""
    return x.astype(np.float64) * y + z
