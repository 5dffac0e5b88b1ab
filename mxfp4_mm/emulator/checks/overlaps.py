"""Finds the places in global memory that several waves touched, one of them writing."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import MemoryRaceError, Thread
from ..memory import GlobalMemory, Region
from ..registers import LANES, Array
from .access_log import GlobalAccess
from .visibility import Event

_VERBS = {"read": "read", "write": "written", "atomic": "updated atomically"}


class Touch(NamedTuple):
    access: GlobalAccess
    thread: Thread
    element: str


def race(first: Touch, second: Touch, reason: str) -> MemoryRaceError:
    verbs = _VERBS[first.access.kind], _VERBS[second.access.kind]
    alias = "" if first.element == second.element else f" as {second.element}"
    problem = f"{first.element} is {verbs[0]} by one thread and {verbs[1]}{alias} by another; {reason}"
    return race_between(first, second, problem)


def race_between(first: Touch, second: Touch, problem: str) -> MemoryRaceError:
    error = MemoryRaceError(problem, second.access.instruction, first.access.instruction)
    error.thread, error.earlier_thread = second.thread, first.thread
    return error


class Touches:
    """Every lane's touch of tensors that share memory, in cells as large as the accesses' sizes and alignment allow.

    Once sorted, the touches of a cell lie together, in the order of execution.
    """

    def __init__(self, accesses: list[GlobalAccess], regions: list[Region], memory: GlobalMemory):
        self.accesses, self._memory = accesses, memory
        self._lanes, hosts = zip(*(_host_addresses(access, regions, memory) for access in accesses), strict=True)
        bits = int(np.bitwise_or.reduce([np.bitwise_or.reduce(each) for each in hosts] + [a.size for a in accesses]))
        self.cell_bytes = bits & -bits
        spans = [np.arange(0, access.size, self.cell_bytes) for access in accesses]
        self.cells = np.concatenate([(host[:, None] + span).ravel() for host, span in zip(hosts, spans, strict=True)])
        self._counts = [len(host) * len(span) for host, span in zip(hosts, spans, strict=True)]
        self._first_events = np.cumsum([0] + [len(access.ids) * len(access.waves) for access in accesses])
        self.event = functools.cache(self._event)

    def any_repeated(self) -> bool:
        return not np.diff(np.sort(self.cells)).all()

    def sort(self) -> None:
        order = np.argsort(self.cells, kind="stable")
        columns = zip(*map(self._columns, range(len(self.accesses))), strict=True)
        self.threads, self.values = (np.concatenate(column) for column in columns)
        self.sources = np.repeat(np.arange(len(self.accesses), dtype=np.int32), self._counts)
        self._keep(order)

    def clash_within_a_wave(self) -> tuple[int, int] | None:
        """Two lanes of one store that write different values to a cell. If none do, one touch stands for its wave's."""
        repeats = (np.diff(self.cells) == 0) & (np.diff(self.threads // LANES) == 0)
        if (clashes := np.flatnonzero(repeats & (self.values[1:] != self.values[:-1]))).size:
            return int(clashes[0]), int(clashes[0]) + 1
        self._keep(np.append(True, ~repeats))
        return None

    def histories(self, polled: list[bool]) -> Iterator["History"]:
        """One for each set of cells that the same waves touched with the same instructions, if those may conflict."""
        starts = np.flatnonzero(np.append(True, np.diff(self.cells) != 0))
        lengths, events = np.diff(starts, append=len(self.cells)), self.threads // LANES
        kinds = [access.kind for access in self.accesses]

        def some(of_access: list[bool]) -> Array:
            return np.logical_or.reduceat(np.array(of_access)[self.sources], starts)

        def varies(column: Array) -> Array:
            return np.logical_or.reduceat(column != np.repeat(column[starts], lengths), starts)

        reads, writes, atomics = (some([each == kind for each in kinds]) for kind in ("read", "write", "atomic"))
        waves = np.concatenate([(access.ids[:, None] * LANES + access.waves).ravel() for access in self.accesses])
        conflict = (reads | some(polled)) & (writes | atomics) | writes & (atomics | varies(self.values))
        chosen = np.flatnonzero(conflict & varies(waves[events]))
        # A sum of random words tells one set of events from another.
        words = np.random.default_rng(0).integers(2**64, size=self._first_events[-1], dtype=np.uint64)
        signatures = np.add.reduceat(words[events], starts)[chosen]
        by_signature = np.argsort(signatures, kind="stable")
        alike = np.split(chosen[by_signature], np.flatnonzero(np.diff(signatures[by_signature])) + 1)
        for cells in sorted(filter(len, alike), key=lambda each: each[0]):
            numbers = events[starts[cells[0]] :][: lengths[cells[0]]].tolist()
            yield History(self, starts[cells], list(map(self.event, numbers)))

    def describe(self, touch: int) -> Touch:
        number, lane = divmod(int(self.threads[touch]), LANES)
        access = self.accesses[self.sources[touch]]
        addresses = np.broadcast_to(access.addresses.expanded()[0], access.shape).reshape(-1, access.shape[2])
        address = addresses[number - self._first_events[self.sources[touch]], lane : lane + 1]
        ((region, _),) = self._memory.regions_of(address)
        assert region
        event, element = self.event(number), region.element(int(self.cells[touch]) - region.host)
        return Touch(access, Thread(event.group, event.wave, lane), element)

    def _columns(self, index: int) -> tuple[Array, Array]:
        """Each touch's thread, as event * 64 + lane, and the value that it stored."""
        access, lanes = self.accesses[index], self._lanes[index]
        wave, lane = np.divmod(lanes, access.shape[2])
        threads = np.repeat((self._first_events[index] + wave) * LANES + lane, access.size // self.cell_bytes)
        dtype = np.dtype(f"u{self.cell_bytes}" if self.cell_bytes <= 8 else f"V{self.cell_bytes}")
        if access.written is None:
            return threads, np.zeros(len(threads), dtype)
        data = np.broadcast_to(access.written, (*access.shape, access.size)).reshape(-1, access.size)[lanes]
        return threads, data.view(dtype).ravel()

    def _keep(self, chosen: Array) -> None:
        self.cells, self.threads = self.cells[chosen], self.threads[chosen]
        self.values, self.sources = self.values[chosen], self.sources[chosen]

    def _event(self, number: int) -> Event:
        index = int(np.searchsorted(self._first_events, number, "right")) - 1
        access = self.accesses[index]
        row, column = divmod(number - int(self._first_events[index]), len(access.waves))
        return Event(access, int(access.ids[row]), int(access.waves[column]))


@dataclass(frozen=True, eq=False)
class History:
    """Cells that `events` touched, in that order. Event i's touch of each is at `starts + i`."""

    touches: Touches
    starts: Array
    events: list[Event]

    def touch(self, i: int, start: int | None = None) -> Touch:
        return self.touches.describe((self.starts[0] if start is None else start) + i)

    def differing(self, i: int, j: int) -> int | None:
        """The start of a cell to which two stores wrote different values."""
        differs = self.touches.values[self.starts + i] != self.touches.values[self.starts + j]
        return int(self.starts[differs][0]) if differs.any() else None


def _host_addresses(access: GlobalAccess, regions: list[Region], memory: GlobalMemory) -> tuple[Array, Array]:
    """The lanes that touch `regions`, as flat indices, and where. One tensor passed twice has two device addresses."""
    addresses, enabled = (np.broadcast_to(each, access.shape) for each in access.addresses.expanded())
    lanes, addresses = np.flatnonzero(enabled), addresses[enabled]
    hosts = np.zeros(len(lanes), np.int64)
    for region, chosen in memory.regions_of(addresses):
        if region and region in regions:
            hosts[chosen] = addresses[chosen] + (region.host - region.address)
    return lanes[hosts != 0].astype(np.int32), hosts[hosts != 0]


def written_memory(accesses: list[GlobalAccess], memory: GlobalMemory) -> Iterator[Touches]:
    """The touches of each tensor that was written, together with those of the tensors that overlap it."""
    written = {region for access in accesses if access.kind != "read" for region in access.regions}
    overlapping: list[list[Region]] = []
    for region in sorted({region for access in accesses for region in access.regions}, key=lambda each: each.host):
        if not overlapping or region.host >= max(each.host + each.buffer.size for each in overlapping[-1]):
            overlapping.append([])
        overlapping[-1].append(region)
    for regions in overlapping:
        if written.intersection(regions):
            yield Touches([each for each in accesses if set(each.regions).intersection(regions)], regions, memory)
