"""The local data share of a batch of workgroups, and a log of the accesses since the last barrier."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from .assembly import Instruction
from .errors import OutOfBoundsError
from .memory import gather, scatter
from .registers import POISON, Array, once_if_alike, select


@dataclass(frozen=True, eq=False)
class Access:
    """One instruction's access. `offsets` is [workgroup, wave, lane], and -1 in a lane that is switched off."""

    instruction: Instruction
    groups: Array
    waves: Array
    offsets: Array
    size: int
    written: Array | None = None
    unwaited: tuple["Access", ...] = ()  # The same waves' loads into LDS that were still in flight.
    atomic: bool = False  # Then `written` is the operand.

    def part(self, axis: int, chosen: Array) -> "Access":
        return replace(
            self,
            groups=self.groups[chosen] if axis == 0 else self.groups,
            waves=self.waves[chosen] if axis == 1 else self.waves,
            offsets=select(self.offsets, axis, chosen),
            written=None if self.written is None else select(self.written, axis, chosen),
        )


class Lds:
    """Workgroups share the last row of `data` for as long as they write the same bytes to the same places."""

    def __init__(self, groups: int, size: int):
        self.size = size
        self.data = np.empty((groups + 1, size), np.uint8)
        self.data[-1] = POISON
        self.sharing = np.ones(groups, bool)
        self.groups = np.arange(groups)
        self.log: list[Access] = []

    def of_one(self, group: int) -> "Lds":
        """The same memory, with a log of its own for a workgroup that leaves its batch."""
        one = copy.copy(self)
        one.groups = np.array([group])
        one.log = [access.part(0, access.groups == group) for access in self.log if group in access.groups]
        return one

    def offsets(self, addresses: Array, active: Array | None, size: int) -> Array:
        """Checks the active lanes' addresses, and puts them in the form that an `Access` holds."""
        offsets = addresses.astype(np.int64)
        if active is not None:
            offsets = np.where(active, offsets, -1)
        if (last := offsets.max()) >= 0 and last + size > self.size:
            error = OutOfBoundsError(f"{size}-byte LDS access at byte {last}, but {self.size} bytes are allocated")
            error.position = tuple(np.argwhere(offsets == last)[0])
            raise error
        return once_if_alike(offsets)

    def read(self, access: Access) -> Array:
        self.log.append(access)
        if access.offsets.max() < 0:
            return np.full((1, 1, 1, access.size), POISON, np.uint8)
        return gather(self.data.ravel(), self.flat(access), access.size)

    def write(self, access: Access) -> None:
        assert access.written is not None
        self.log.append(access)
        data = once_if_alike(access.written)
        if len(data) == len(access.offsets) == 1 and self.sharing[access.groups].all():
            others = self.sharing.copy()
            others[access.groups] = False
            self.unshare(np.flatnonzero(others))
        else:
            self.unshare(access.groups)
        flat = self.flat(access)
        shape = np.broadcast_shapes(flat.shape, data.shape[:3])
        flat, data = np.broadcast_to(flat, shape), np.broadcast_to(data, (*shape, access.size))
        if access.offsets.min() < 0:
            active = np.broadcast_to(access.offsets >= 0, shape)
            flat, data = flat[active], data[active]
        scatter(self.data.ravel(), flat, data)

    def unshare(self, groups: Array) -> None:
        self.data[groups[self.sharing[groups]]] = self.data[-1]
        self.sharing[groups] = False

    def rows(self, groups: Array) -> Array:
        """Each workgroup's row of `data`, or the one row that they all share."""
        sharing, last = self.sharing[groups], len(self.sharing)
        return np.array([last]) if sharing.all() else np.where(sharing, last, groups)

    def flat(self, access: Access) -> Array:
        return self.rows(access.groups)[:, None, None] * self.size + np.maximum(access.offsets, 0)
