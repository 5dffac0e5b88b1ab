"""Plays one round of a CU's work against the clock. Waves take turns, the earliest first, at the units they share."""

import heapq
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from .caches import Step
from .machine import CUS, SIMDS, Machine
from .record import Code, Kind
from .workload import Round

_QUEUED_REQUESTS = 8  # A wave stalls at a load or store while so many of the CU's are waiting for L1.
_FEWEST_ACCESSES = 16  # L1 takes four lanes a cycle, whether or not they are switched on.


class _Memory:
    """A CU's path to global memory. It takes requests in order, and answers loads in order."""

    def __init__(self, work: Round, machine: Machine):
        self.machine = machine
        loaded, stored = work.traffic
        # All CUs move their bytes at once, so this one's come no faster than the same share of everyone's.
        reading = work.chip.bytes_read / machine.memory_rate
        self.per_byte_read = max(1 / machine.l1_fill_rate, reading / max(loaded, 1))
        writing = work.chip.bytes_stored / machine.memory_rate
        self.per_byte_written = max(1 / machine.l1_fill_rate, writing / max(stored, 1))
        self.started = deque([0.0] * _QUEUED_REQUESTS)
        self.in_flight: deque[tuple[float, int]] = deque()
        self.bytes_in_flight = 0
        self.l1_free = self.filled = self.answered = self.drained = 0.0

    def request(self, now: float, step: Step) -> tuple[float, float]:
        """When the wave can go on, and when the request is complete."""
        machine, loads = self.machine, step.code.kind is Kind.LOAD
        now = max(now, self.started.popleft())
        start = max(now, self.l1_free)
        if loads:
            self.bytes_in_flight += step.traffic
            while self.in_flight and self.bytes_in_flight > machine.bytes_in_flight:
                arrival, size = self.in_flight.popleft()
                start, self.bytes_in_flight = max(start, arrival), self.bytes_in_flight - size
        self.started.append(start)
        in_l1 = max(step.accesses, _FEWEST_ACCESSES) * machine.l1_access
        self.l1_free, latency = start + in_l1, machine.l2_latency
        if step.sharers:  # One of them is first, and the others find the line on its way.
            latency = machine.shared_latency + (machine.memory_latency - machine.shared_latency) / step.sharers
        if not loads:
            per_byte = max(self.per_byte_written, (step.code.kind is Kind.ATOMIC) / machine.atomic_rate)
            self.drained = max(self.l1_free, max(self.drained, start) + step.traffic * per_byte)
            return now, self.drained + latency
        if step.traffic:
            self.filled = max(self.filled, start + latency) + step.traffic * self.per_byte_read
            self.in_flight.append((self.filled, step.traffic))
        self.answered = max(self.answered + in_l1, self.l1_free + machine.l1_latency, self.filled)
        return now, self.answered


@dataclass(slots=True)
class _Wave:
    group: int
    simd: int
    steps: list[Step]
    position: int = 0
    vmem: deque[tuple[float, Code]] = field(default_factory=deque)
    lgkm: deque[tuple[float, Code]] = field(default_factory=deque)
    spent: dict[Code, float] = field(default_factory=lambda: defaultdict(float))


def simulate(work: Round, machine: Machine) -> tuple[float, dict[Code, float]]:
    """The cycles that the round takes, and where its last wave spent them. A wait is charged to what it waited for."""
    memory = _Memory(work, machine)
    waves = [_Wave(wave.group, wave.simd, wave.steps) for wave in work.waves]
    running = Counter(wave.group for wave in waves)
    at_barrier: dict[int, list[tuple[float, int]]] = {group: [] for group in running}
    ready = sorted((wave.turn * machine.dispatch, index) for index, wave in enumerate(work.waves))
    # With every CU multiplying, the chip cannot hold its peak rate.
    matrix_pass = max(machine.matrix_pass, machine.loaded_matrix_pass * work.chip.multiplying_cus / CUS)
    vector_free, matrix_free, lds_free, end, last = [0.0] * SIMDS, [0.0] * SIMDS, 0.0, 0.0, waves[0]
    # Looking up a member of an enum takes as long as the rest of a step.
    vector, scalar, matrix, lds, wait, barrier = (
        Kind.VECTOR,
        Kind.SCALAR,
        Kind.MATRIX,
        Kind.LDS,
        Kind.WAIT,
        Kind.BARRIER,
    )
    going_on: tuple[float, int] | None = None
    while ready or going_on:
        began, index = heapq.heappushpop(ready, going_on) if going_on else heapq.heappop(ready)
        wave, now, going_on = waves[index], began, None
        simd = wave.simd
        step = wave.steps[wave.position]
        wave.position += 1
        code = charged = step.code
        kind, issue = code.kind, machine.issue
        if kind is vector:
            if step.dependent:
                now += machine.dependent_issue
            if now < vector_free[simd]:
                now = vector_free[simd]
            issue *= code.passes
            vector_free[simd] = now + issue
        elif kind is scalar:
            issue *= code.passes
        elif kind is matrix:
            now = max(now, matrix_free[simd])
            matrix_free[simd] = now + code.passes * matrix_pass
        elif kind is lds:
            lds_free = max(now, lds_free) + step.accesses * machine.lds_pass
            wave.lgkm.append((lds_free + machine.lds_latency, code))
        elif kind is Kind.SCALAR_LOAD:
            wave.lgkm.append((now + (machine.scalar_latency if step.sharers else machine.l2_latency), code))
        elif kind is Kind.FENCE:
            now = max(now, memory.drained) + machine.memory_latency
        elif kind is wait:
            for queue, allowed in ((wave.vmem, code.vmcnt), (wave.lgkm, code.lgkmcnt)):
                while len(queue) > allowed:
                    done, awaited = queue.popleft()
                    if done > now:
                        now, charged = done, awaited
        elif kind is not barrier:
            now, done = memory.request(now, step)
            wave.vmem.append((done, code))
        now += issue
        wave.spent[charged] += now - began
        ended = wave.position == len(wave.steps)
        if not ended and kind is not barrier:
            going_on = now, index
            continue
        waiting = at_barrier[wave.group]
        if ended:
            running[wave.group] -= 1
            if now > end:
                end, last = now, wave
        else:
            waiting.append((now, index))
        if waiting and len(waiting) == running[wave.group]:
            for arrived, index in waiting:
                wave = waves[index]
                wave.spent[wave.steps[wave.position - 1].code] += now - arrived
                heapq.heappush(ready, (now, index))
            waiting.clear()
    return max(end, memory.drained), last.spent
