"""Where each lane of a buffer, global or scratch instruction points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..addresses import Addresses
from ..checks.access_log import GlobalAccess, Kind
from ..errors import OutOfBoundsError, UnsupportedError
from ..memory import Located, Region, gather, scatter
from ..registers import LANE, Array, all_lanes
from ..waves import Waves
from .operation import Operation

# Triton gives every buffer this size and masks a lane with the offset 2^31. An offset far above that is a negative one.
_NO_LIMIT, _NEGATIVE = 2**31 - 2, 3 * 2**30
ZERO = np.zeros((1, 1, 1), np.int64)


@dataclass(frozen=True)
class Pointers:
    """The addresses `base + offsets` in global memory. Lanes outside `enabled` read zero and write nothing."""

    op: Operation
    waves: Waves
    base: Array
    offsets: Array
    enabled: Array | None
    size: int

    @cached_property
    def addresses(self) -> Array:
        return self.base + self.offsets

    @cached_property
    def compact(self) -> Addresses:
        return Addresses.of_memory(self.waves.executed - 1, self.base, self.offsets, self.enabled, self.size)

    def read(self) -> Array:
        if blank := self.waves.memory.zeros_between(self.compact.extremes(), self.size):
            self.log("read", [blank])
            return np.zeros((1, 1, self.offsets.shape[2], self.size), np.uint8)
        enabled = np.True_ if self.enabled is None else self.enabled
        addresses, enabled = np.broadcast_arrays(self.addresses, enabled)
        located = self.locate(addresses, None if self.enabled is None else enabled, "read")
        self.log("read", located.regions)
        if self.enabled is None:
            return located.read().reshape(*addresses.shape, self.size)
        data = np.zeros((*addresses.shape, self.size), np.uint8)
        data[enabled] = located.read()
        return data

    def write(self, data: Array) -> None:
        chosen = self.chosen()
        located = self.locate(self.spread(self.addresses), chosen, "write")
        located.write(self.spread(data)[chosen])
        self.waves.log.changes += located.count > 0
        self.log("write", located.regions, data)

    def locate(self, addresses: Array, chosen: Array | None, verb: str) -> Located:
        try:
            flat = addresses.ravel() if chosen is None else addresses[chosen]
            return self.waves.memory.locate(flat, self.size, verb, overhang=verb == "atomic" or self.op.opens_swap)
        except OutOfBoundsError as error:
            error.position = tuple(np.argwhere(np.ones_like(addresses) if chosen is None else chosen)[error.position])
            raise

    def log(self, kind: Kind, regions: list[Region], written: Array | None = None) -> None:
        """Tells the race detector and the scheduler of an access."""
        op, waves, ids = self.op, self.waves, self.waves.group_ids
        if kind == "read":
            waves.dataflow.load(op)
        else:
            waves.dataflow.store(ids, waves.waves, self.enabled)
        if kind == "read" or op.writes:
            waves.last_read = waves.log.tick(), op.instruction
            if op.coherent:
                waves.polled = [*waves.polled, self.addresses]
        if regions:
            access = GlobalAccess(
                instruction=op.instruction,
                kind=kind,
                coherent=op.coherent,
                time=waves.log.tick(),
                serial=waves.counters.issued + 1 if op.unit == "vmem" else 0,
                ids=ids,
                waves=waves.waves,
                regions=regions,
                addresses=self.compact,
                written=written,
            )
            waves.log.accesses.append(access)

    def chosen(self) -> Array:
        return np.broadcast_to(True if self.enabled is None else self.enabled, self.waves.shape)

    def spread(self, value: Array) -> Array:
        return np.broadcast_to(value, self.waves.shape + value.shape[3:])


class _ScratchPointers(Pointers):
    """Offsets into each lane's private memory, where spilled registers go."""

    def read(self) -> Array:
        return gather(self.waves.scratch.ravel(), self._flat(), self.size)

    def write(self, data: Array) -> None:
        chosen = self.chosen()
        self.waves.dataflow.store(self.waves.group_ids, self.waves.waves, self.enabled)
        scatter(self.waves.scratch.ravel(), self._flat()[chosen], self.spread(data)[chosen])

    def _flat(self) -> Array:
        waves, offsets = self.waves, np.where(self.chosen(), self.addresses, 0)
        if offsets.min() < 0 or offsets.max() + self.size > waves.scratch.shape[-1]:
            raise OutOfBoundsError(f"scratch access outside the {waves.scratch.shape[-1]} bytes that a lane has")
        per_group, per_wave, per_lane, _ = waves.scratch.strides
        return waves.groups[:, None, None] * per_group + waves.waves[:, None] * per_wave + LANE * per_lane + offsets


# Given the size of the access, pointers to each of its equal pieces. There is one piece unless a buffer ends inside it.
Addressing = Callable[[Waves, int], list[Pointers]]


def buffer(op: Operation, index: int, immediate: int) -> Addressing:
    """A raw buffer drops accesses past its stated size. That is no fault: it is how Triton masks lanes."""
    per_lane = op.source(index) if op.flag("offen") else None
    op.operand(index)
    descriptor, scalar_offset = op.words(index + 1), op.source(index + 2)

    def locate(waves: Waves, size: int) -> list[Pointers]:
        low, high, limit, flags = descriptor(waves)
        if (high >> 31 | flags >> 23 & 1).any():
            raise UnsupportedError("swizzled buffers are not modelled")
        base = ((high & 0xFFFF).astype(np.int64) << 32 | low) + scalar_offset(waves)
        offsets = all_lanes((per_lane(waves) if per_lane else np.zeros_like(LANE)) + immediate).astype(np.int64)
        if _NO_LIMIT <= limit.min() <= _NEGATIVE <= offsets.max():
            _refuse_negative(waves, base, offsets if waves.active is None else offsets * waves.active, size)

        def piece(start: int, length: int) -> Pointers:
            enabled = offsets <= limit.astype(np.int64) - (start + length)
            enabled = enabled if waves.active is None else enabled & waves.active
            return _traced(Pointers(op, waves, base + start, offsets, None if enabled.all() else enabled, length))

        if size > 4 and ((offsets < limit) & (offsets + size > limit)).any():
            return [piece(start, 4) for start in range(0, size, 4)]
        return [piece(0, size)]

    return locate


def _traced(pointers: Pointers) -> Pointers:
    pointers.waves.trace.addresses.append(pointers.compact)
    return pointers


def _refuse_negative(waves: Waves, base: Array, offsets: Array, size: int) -> None:
    if (offset := offsets.max()) >= _NEGATIVE:
        position = tuple(map(int, np.argwhere(offsets == offset)[0]))
        element = waves.memory.element(int(np.broadcast_to(base, waves.shape)[position] + offset - 2**32))
        error = OutOfBoundsError(
            f"{size}-byte buffer access at byte {offset - 2**32} of its base, which the hardware would drop: {element}"
        )
        error.position = position
        raise error


def global_(op: Operation, index: int, scalar_index: int, immediate: int) -> Addressing:
    base = op.source(scalar_index, "i64") if op.operand(scalar_index).registers else None
    per_lane = op.source(index, "u32" if base else "i64")

    def locate(waves: Waves, size: int) -> list[Pointers]:
        start = (base(waves) if base else ZERO) + immediate
        return [_traced(Pointers(op, waves, start, all_lanes(per_lane(waves)), waves.active, size))]

    return locate


def scratch(op: Operation, index: int, scalar_index: int, immediate: int) -> Addressing:
    terms = [op.source(each, "i32") for each in (index, scalar_index) if op.operand(each).registers]

    def locate(waves: Waves, size: int) -> list[Pointers]:
        offsets = sum((read(waves) for read in terms), ZERO)
        return [_ScratchPointers(op, waves, ZERO + immediate, offsets, waves.active, size)]

    return locate
