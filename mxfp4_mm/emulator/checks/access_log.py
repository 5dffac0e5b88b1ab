"""What a launch did to global memory, and the waits, barriers and fences between, in the order of execution."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from ..addresses import Addresses
from ..assembly import Instruction
from ..memory import Region
from ..registers import Array

Kind = Literal["read", "write", "atomic"]
Marker = Literal["wait", "barrier", "write-back", "invalidate"]


@dataclass(frozen=True, eq=False)
class GlobalAccess:
    """One instruction's access. Its arrays broadcast to [workgroup, wave, lane]."""

    instruction: Instruction
    kind: Kind
    coherent: bool  # Its scope is the whole device, as that of atomics and accesses with sc1 is.
    time: int
    serial: int  # Its place among the wave's vector memory operations, which finish in order. 0 for a scalar load.
    ids: Array
    waves: Array
    regions: list[Region]
    addresses: Addresses
    written: Array | None

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.ids), len(self.waves), self.addresses.patterns.shape[2]

    @property
    def size(self) -> int:
        return self.addresses.size


class AccessLog:
    def __init__(self, waves_per_group: int):
        self.waves_per_group = waves_per_group
        self.accesses: list[GlobalAccess] = []
        self.changes = 0  # Stores, and atomics that left another value than they found.
        self._markers: dict[Marker, list[tuple[Array, Array, int, int]]] = defaultdict(list)
        self._time = 0

    def tick(self) -> int:
        self._time += 1
        return self._time

    def mark(self, marker: Marker, ids: Array, waves: Array, serial: int = 0) -> None:
        """`serial` is a write-back's own, or that of the last operation that a wait covers."""
        self._markers[marker].append((ids, waves, self.tick(), serial))

    def markers(self, marker: Marker) -> dict[tuple[int, int], list[tuple[int, int]]]:
        """For each workgroup and wave, the time and serial of every such marker."""
        found = defaultdict(list)
        for ids, waves, *stamp in self._markers[marker]:
            entry, numbers = (stamp[0], stamp[1]), waves.tolist()
            for group in ids.tolist():
                for wave in numbers:
                    found[group, wave].append(entry)
        return found
