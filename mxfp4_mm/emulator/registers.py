"""Register numbers, and the shape of a register's value.

A value is a uint32 array that broadcasts to [workgroup, wave, lane]. An axis along which it does not vary stays of
length one, so most address arithmetic is done once for all workgroups. Values are replaced, never changed in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LANES = 64
LANE = np.arange(LANES, dtype=np.uint32).reshape(1, 1, LANES)

VCC, M0, EXEC, SCC, V0, A0, REGISTERS = 106, 124, 126, 253, 256, 512, 768
NAMED = {"vcc_lo": VCC, "vcc_hi": VCC + 1, "m0": M0, "exec_lo": EXEC, "exec_hi": EXEC + 1, "scc": SCC}

POISON = 0xFF  # All ones is NaN as float32, float16, bfloat16, FP8 and E8M0.


def register_name(register: int) -> str:
    if register >= V0:
        return f"a{register - A0}" if register >= A0 else f"v{register - V0}"
    return {number: name for name, number in NAMED.items()}.get(register, f"s{register}")


def uniform(value: int) -> Array:
    return np.full((1, 1, 1), value & 0xFFFFFFFF, np.uint32)


def all_lanes(value: Array) -> Array:
    return value if value.shape[2] == LANES else np.broadcast_to(value, (*value.shape[:2], LANES))


def once_if_alike(value: Array) -> Array:
    """A value that is the same in every workgroup, as one workgroup's. What is computed from it is then done once."""
    alike = len(value) > 1 and (value[-1] == value[0]).all() and (value == value[0]).all()
    return value[:1].copy() if alike else value


def select(value: Array, axis: int, chosen: Array) -> Array:
    """The part of a value that belongs to the chosen workgroups (axis 0) or waves (axis 1)."""
    return value if value.shape[axis] == 1 else value.compress(chosen, axis)


def to_bytes(words: Sequence[Array]) -> Array:
    """Consecutive registers as [workgroup, wave, lane, byte]."""
    return np.stack(np.broadcast_arrays(*words), axis=-1).view(np.uint8)


def to_words(data: Array) -> list[Array]:
    """The inverse of `to_bytes`."""
    words = once_if_alike(np.ascontiguousarray(data).view(np.uint32))
    return list(np.ascontiguousarray(words.transpose(3, 0, 1, 2)))


def unpack_mask(low: Array, high: Array) -> Array:
    return np.unpackbits(to_bytes([low, high])[:, :, 0], axis=-1, bitorder="little").view(np.bool_)


def pack_mask(mask: Array) -> list[Array]:
    return to_words(np.packbits(all_lanes(mask), axis=-1, bitorder="little")[:, :, None])
