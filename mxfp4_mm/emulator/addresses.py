"""The addresses of one executed instruction, in a form small enough to keep for a whole launch."""

from dataclasses import dataclass, replace

import numpy as np

from .registers import Array, once_if_alike

LINE = 128  # Bytes in a line of L1 or L2.
OFF = -(2**62)  # The offset of a lane that is switched off.

_ZERO = np.zeros(1, np.intp)


@dataclass(frozen=True, eq=False)
class Addresses:
    """Workgroup g points at `origins[g] + patterns[which[g]]`.

    Workgroups mostly differ only in their origin, so there are few patterns, each [wave, lane]. An axis along which
    nothing varies has length one. Origins are multiples of a line.
    """

    position: int  # Among the instructions that the path executed.
    in_lds: bool
    size: int
    origins: Array
    which: Array
    patterns: Array

    @classmethod
    def of_memory(cls, position: int, base: Array, offsets: Array, enabled: Array | None, size: int) -> "Addresses":
        """For the addresses `base + offsets`. Arrays broadcast to [workgroup, wave, lane]."""
        origins = (base[:, :1, :1] + offsets[:, :1, :1]) & -LINE
        offsets = offsets + once_if_alike(base - origins)
        offsets = offsets if enabled is None else np.where(enabled, offsets, OFF)
        return cls(position, False, size, origins.ravel(), *_distinct(offsets))

    @classmethod
    def of_lds(cls, position: int, offsets: Array, size: int) -> "Addresses":
        return cls(position, True, size, _ZERO, *_distinct(np.where(offsets < 0, OFF, offsets)))

    def of(self, groups: Array, waves: Array) -> "Addresses":
        """Those of the chosen workgroups and waves, with no axis left to broadcast."""
        origins, which = (each[groups % len(each)] for each in (self.origins, self.which))
        patterns = self.patterns[:, waves % self.patterns.shape[1]]
        return Addresses(self.position, self.in_lds, self.size, origins, which, patterns)

    def expanded(self) -> tuple[Array, Array]:
        """Every lane's address, and whether it is switched on."""
        offsets = self.patterns[self.which]
        return self.origins[:, None, None] + offsets, offsets != OFF

    def extremes(self) -> Array:
        """The lowest and the highest address of a lane that is switched on, or nothing if none is."""
        on = self.patterns != OFF
        lowest, highest = self.patterns.min((1, 2), where=on, initial=-OFF), self.patterns.max((1, 2))
        origins, which = np.broadcast_arrays(self.origins, self.which)
        ends = np.stack([origins + lowest[which], origins + highest[which]])[:, highest[which] != OFF]
        return np.array([ends.min(), ends.max()]) if ends.size else ends.ravel()

    def lines(self) -> Array:
        """[pattern, line]: the lines that a pattern touches, counted from its origin, each once and padded with OFF."""
        lines = np.sort(blocks(self.patterns, self.size, LINE).reshape(len(self.patterns), -1))
        lines[:, 1:][lines[:, 1:] == lines[:, :-1]] = OFF
        lines.sort()
        return lines[:, (lines != OFF).any(0)]

    def moved(self, distance: int) -> "Addresses":
        return replace(self, patterns=np.where(self.patterns == OFF, OFF, self.patterns + distance))


def blocks(offsets: Array, size: int, block: int) -> Array:
    """The aligned blocks that hold each lane's first byte and its last, along a new axis."""
    offsets = offsets[..., None]
    return np.where(offsets == OFF, OFF, (offsets + np.array([0, size - 1])) // block)


def _distinct(offsets: Array) -> tuple[Array, Array]:
    if len(offsets := once_if_alike(offsets)) == 1:
        return _ZERO, offsets
    numbers: dict[bytes, int] = {}
    which = np.array([numbers.setdefault(pattern.tobytes(), len(numbers)) for pattern in offsets])
    return which, offsets[np.unique(which, return_index=True)[1]]
