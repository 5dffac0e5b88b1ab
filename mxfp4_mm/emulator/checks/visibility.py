"""When one access to global memory is sure to come before another, by LLVM's memory model for gfx942 and gfx950.

The waves of a workgroup share an L1, so a barrier orders them. Any two workgroups may be on different XCDs, whose L2s
are not coherent. There the first access must have reached memory before its workgroup sent a signal that the second
received, and a load must not then find a stale line. A load with sc1 is taken never to, as that model says. On the
card it can hit L2, and is fresh only because a write-through store invalidates the other XCDs' copies.
"""

import functools
import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from .access_log import AccessLog, GlobalAccess

_TIME = itemgetter(0)


class Moment(NamedTuple):
    time: int
    group: int
    wave: int


class Event(NamedTuple):
    """One wave's part of an access."""

    access: GlobalAccess
    group: int
    wave: int

    @property
    def issued(self) -> Moment:
        return Moment(self.access.time, self.group, self.wave)


class Visibility:
    """`sources` gives, for each coherent read, the coherent writes whose values it got."""

    def __init__(self, log: AccessLog, sources: dict[Event, list[Event]]):
        self.waves = range(log.waves_per_group)
        self.sources = sources
        self._waits, self._barriers = log.markers("wait"), log.markers("barrier")
        self._write_backs, self._invalidations = log.markers("write-back"), log.markers("invalidate")
        self.received: dict[tuple[int, int], list[tuple[int, Event]]] = {}
        for read in sorted(sources, key=lambda each: each.access.time):
            if done := self.finished(read):
                self.received.setdefault((read.group, read.wave), []).append((done.time, read))
        self._past = functools.lru_cache(maxsize=4096)(lambda moment: _Past(self, moment))

    def last_barrier(self, group: int, time: int) -> int:
        barriers = self._barriers.get((group, 0), [])
        index = bisect_right(barriers, time, key=_TIME)
        return barriers[index - 1][0] if index else 0

    def precedes(self, first: Moment, second: Moment) -> bool:
        """Whether program order, barriers and signals lead from one moment to the other."""
        if first.group == second.group and self._precedes_in_group(first, second):
            return True
        if first.time > second.time or not self.received:
            return False
        # A wave learns of others only at a barrier or a signal, so the moments between share one past.
        signals = self.received.get(second[1:], [])
        index = bisect_right(signals, second.time, key=_TIME)
        learnt = max(self.last_barrier(second.group, second.time), signals[index - 1][0] if index else 0)
        return self._past(Moment(learnt, second.group, second.wave)).holds(first)

    def finished(self, event: Event) -> Moment | None:
        """The wait that covers an access."""
        return self._wait_for(event.access.serial, event.group, event.wave) if event.access.serial else event.issued

    def in_memory(self, event: Event) -> Iterator[Moment]:
        """Moments at which the access is over as far as every XCD is concerned."""
        if (event.access.coherent or event.access.kind == "read") and (done := self.finished(event)):
            yield done
        # A release covers all that its workgroup did before the last barrier, waited for or not.
        for wave in self.waves:
            for time, serial in self._write_backs.get((event.group, wave), []):
                if self._precedes_in_group(event.issued, Moment(time, event.group, wave)):
                    if done := self._wait_for(serial, event.group, wave):
                        yield done
                    break

    def why_unordered(self, first: Event, second: Event, observers: Iterable[Event] = ()) -> str | None:
        """None if `second` is sure to come after `first`. `observers` read `first`'s value, or a later one."""
        if first.group == second.group:
            return None if self.precedes(first.issued, second.issued) else "no barrier lies between the two"
        cached = second.access.kind == "read" and not second.access.coherent
        starts = list(self._acquires(second)) if cached else [second.issued]
        arrived = False
        for done in self._arrivals(first, observers):
            if any(self.precedes(done, start) for start in starts):
                return None
            arrived = arrived or (cached and self.precedes(done, second.issued))
        if arrived:
            return "the load may find a stale line: it has no sc1 (`.cv`), and follows no acquire"
        if not self.precedes(first.issued, second.issued):
            if any(self.precedes(Moment(1, first.group, wave), second.issued) for wave in self.waves):
                return "nothing orders the two: the first one's workgroup signals without waiting for it at a barrier"
            return "nothing orders the two"
        if first.access.kind == "write" and not first.access.coherent:
            return "the store may still be in its XCD's L2: it has no sc1 (`.wt`), and no release follows it"
        return "the first may still be in flight: no s_waitcnt vmcnt covers it before its workgroup signals"

    def _arrivals(self, event: Event, observers: Iterable[Event]) -> Iterator[Moment]:
        yield from self.in_memory(event)
        if event.access.coherent and event.access.kind != "read":
            yield from filter(None, map(self.finished, observers))

    def _acquires(self, load: Event) -> Iterator[Moment]:
        """Each wave's last invalidation of the caches that is sure to come before the load."""
        for wave in self.waves if load.access.serial else ():  # The scalar cache is not among them.
            until = load.access.time if wave == load.wave else self.last_barrier(load.group, load.access.time)
            invalidations = self._invalidations.get((load.group, wave), [])
            if index := bisect_right(invalidations, until, key=_TIME):
                yield Moment(invalidations[index - 1][0], load.group, wave)

    def _precedes_in_group(self, first: Moment, second: Moment) -> bool:
        return first.time <= (second.time if first.wave == second.wave else self.last_barrier(first.group, second.time))

    def _wait_for(self, serial: int, group: int, wave: int) -> Moment | None:
        waits = self._waits.get((group, wave), [])
        index = bisect_left(waits, serial, key=lambda wait: wait[1])
        return Moment(waits[index][0], group, wave) if index < len(waits) else None


class _Past:
    """All that precedes one moment, found by walking back in time, and only as far as has been asked."""

    def __init__(self, visibility: Visibility, moment: Moment):
        self._visibility = visibility
        self._latest: dict[tuple[int, int], int] = {}
        self._followed: set[Event] = set()
        self._ahead = [(-moment.time, moment.group, moment.wave)]

    def holds(self, moment: Moment) -> bool:
        while self._latest.get(moment[1:], 0) < moment.time:
            if not self._ahead or -self._ahead[0][0] < moment.time:
                return False
            time, group, wave = heapq.heappop(self._ahead)
            if (group, wave) not in self._latest:  # The latest moment of a wave comes up first.
                self._visit(-time, group, wave)
        return True

    def _visit(self, time: int, group: int, wave: int) -> None:
        visibility = self._visibility
        self._latest[group, wave] = time
        if barrier := visibility.last_barrier(group, time):
            for other in visibility.waves:
                heapq.heappush(self._ahead, (-barrier, group, other))
        reads = [read for done, read in visibility.received.get((group, wave), []) if done <= time]
        while reads:  # An atomic passes on what it read, whether or not its wave waited for that.
            for source in visibility.sources.get(reads.pop(), []):
                if source not in self._followed:
                    self._followed.add(source)
                    heapq.heappush(self._ahead, (-source.access.time, source.group, source.wave))
                    reads.append(source)
