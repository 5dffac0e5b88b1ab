"""The work of one CU: its waves' instructions, each with what its addresses ask of LDS, L1 and memory."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .caches import Caches, Step
from .footprint import Footprint, footprint, readers
from .machine import CUS, SIMDS, XCDS, resident_groups
from .record import Kind, Path, Record

_UNTRACED_LDS_PASSES = 2  # Of a permute, which uses the LDS's crossbar and not its banks.
_ALIKE = 1.25  # Rounds whose footprints are within this factor may be played once, at their mean.


@dataclass(frozen=True)
class Wave:
    group: int
    simd: int
    turn: int  # How many workgroups its XCD starts in this round before its own.
    steps: list[Step]


@dataclass(frozen=True)
class Round:
    """Workgroups that share the CU, and what the rest of the chip does meanwhile."""

    waves: list[Wave]
    chip: Footprint

    @cached_property
    def traffic(self) -> tuple[int, int]:
        """The bytes that go from L2 to the CU's L1, and those that go the other way."""
        moving = [step for wave in self.waves for step in wave.steps if step.traffic]
        loaded = sum(step.traffic for step in moving if step.code.kind is Kind.LOAD)
        return loaded, sum(step.traffic for step in moving) - loaded


def rounds(record: Record, cu: int) -> list[tuple[Round, int]]:
    """The CU takes its workgroups as many at a time as fit. One round stands for all that are like it, so many times.

    Rounds are alike if the CU's workgroups are as long and the chip is about as busy. A last round that few CUs take
    part in has more of the bandwidth, and so has one in which many workgroups read the same bytes.
    """
    lengths = np.zeros(record.workgroups, int)
    for path in record.paths:
        lengths[path.groups] += len(path.code)
    step = CUS * resident_groups(record.waves_per_group, record.vgprs, record.lds_bytes)
    alike: dict[tuple[int, ...], list[tuple[range, Footprint]]] = {}
    for first in range(0, record.workgroups - cu, step):
        running = range(first, min(first + step, record.workgroups))
        chip = footprint(record, running)
        busy = (round(math.log(1 + each, _ALIKE)) for each in chip)
        alike.setdefault((*busy, *sorted(lengths[running[cu::CUS]])), []).append((running, chip))
    return [
        (_round(record, cu, each[0][0], Footprint(*np.mean([chip for _, chip in each], 0).tolist())), len(each))
        for each in alike.values()
    ]


def _round(record: Record, cu: int, running: range, chip: Footprint) -> Round:
    waves, accesses = [], []
    for slot, group in enumerate(running[cu::CUS]):
        for path in record.paths:
            for row in np.flatnonzero(path.groups == group).tolist():
                plain = _plain_steps(path)
                for column, wave in enumerate(path.waves.tolist()):
                    waves.append(Wave(group, (slot + wave) % SIMDS, (group - running.start) // XCDS, list(plain)))
                    accesses += [(each, waves[-1].steps, row, column) for each in path.addresses]
    # The caches see the accesses as if the waves ran in lock step.
    caches = Caches(readers(record, running, cu % XCDS))
    for each, steps, row, column in sorted(accesses, key=lambda access: access[0].position):
        steps[each.position] = caches.access(steps[each.position], each, row, column)
    return Round(waves, chip)


def _plain_steps(path: Path) -> list[Step]:
    traced = {each.position for each in path.addresses}
    steps, seen = [], set()
    for position, code in enumerate(path.code):
        if code.kind is Kind.VECTOR:
            before = path.code[position - 1]
            steps.append(Step(code, before.kind is Kind.VECTOR and not before.writes.isdisjoint(code.reads)))
        elif code.kind is Kind.SCALAR_LOAD:
            steps.append(Step(code, sharers=int(code not in seen)))  # In a loop, only the first is taken to miss.
            seen.add(code)
        elif code.kind is Kind.LDS and position not in traced:
            steps.append(Step(code, accesses=_UNTRACED_LDS_PASSES))
        else:
            steps.append(Step(code))
    return steps
