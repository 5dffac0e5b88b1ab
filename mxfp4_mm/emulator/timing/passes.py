"""What one instruction's addresses cost in L1 and in LDS. Results are [pattern, wave].

The banks and phases of LDS reads were measured in G, and the rule for L1 was derived for CDNA3 in T2 (see machine.py).
Writes are taken to use 32 banks, in phases of 128 bytes. Composable Kernel's manual says so for `ds_write_b128`; for
narrower writes and 96-bit reads it is an assumption.
"""

import functools

import numpy as np

from ..addresses import LINE, OFF, Addresses, blocks
from ..registers import LANES, Array
from .record import Code

BYTES_PER_ACCESS = 64  # The most that one L1 access moves: four lanes of 16 bytes.

_HALF = [[*range(4), *range(12, 16), *range(20, 28)], [*range(4, 12), *range(16, 20), *range(28, 32)]]
_B128_PHASES = np.concatenate([_HALF, np.add(_HALF, 32)])


def _first_of_each(values: Array) -> tuple[Array, Array]:
    """Sorts along the last axis, and marks one of each value. Lanes that are off have none."""
    values = np.sort(values, axis=-1)
    return values, (np.diff(values, axis=-1, prepend=OFF) != 0) & (values != OFF)


def distinct(values: Array) -> Array:
    """`np.unique` less the lanes that are off. Sorting is several times quicker than its hashing."""
    values = np.sort(values, axis=None)
    first = values != OFF
    first[1:] &= values[1:] != values[:-1]
    return values[first]


def bytes_moved(addresses: Addresses) -> Array:
    return (addresses.patterns != OFF).sum(-1) * addresses.size


def l1_accesses(addresses: Addresses) -> Array:
    """Lanes go in fours, and a four costs one access for each line that it touches."""
    lines = blocks(addresses.patterns, addresses.size, LINE)
    return _first_of_each(lines.reshape(*lines.shape[:2], LANES // 4, -1))[1].sum((-2, -1))


def lds_passes(addresses: Addresses, code: Code) -> tuple[Array, Array]:
    """The passes through the banks, and how many of them are due to conflicts."""
    patterns = addresses.patterns
    return _lds_passes(patterns.tobytes(), patterns.shape, addresses.size, "_read" not in code.instruction.text)


@functools.lru_cache(maxsize=4096)
def _lds_passes(data: bytes, shape: tuple[int, ...], size: int, writes: bool) -> tuple[Array, Array]:
    """Lanes are served in phases. A phase takes as many passes as its fullest bank has different words."""
    words_per_lane, banks = -(-size // 4), 32 if writes or size == 12 else 64
    lanes = banks // (4 if size == 12 else words_per_lane)
    phases = _B128_PHASES if size == 16 and not writes else np.arange(LANES).reshape(-1, lanes)
    offsets = np.frombuffer(data, np.int64).reshape(shape)[:, :, phases, None]
    words = np.where(offsets == OFF, OFF, offsets // 4 + np.arange(words_per_lane))
    words, first = _first_of_each(words.reshape(-1, lanes * words_per_lane))
    slots = np.arange(len(words))[:, None] * banks + words % banks
    depth = np.bincount(slots[first], minlength=len(words) * banks).reshape(*shape[:2], -1, banks).max(-1)
    conflicts = np.maximum(depth - 1, 0).sum(-1)
    return len(phases) + conflicts, conflicts
