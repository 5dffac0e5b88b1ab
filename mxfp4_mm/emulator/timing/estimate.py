"""An estimate of the time that the leaderboard's harness would report, from a simulation of the busiest CU."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..assembly import Instruction
from .counts import Counts
from .machine import CUS, CYCLES_PER_US, MI355X, Machine
from .record import Record
from .simulate import simulate
from .workload import Round, rounds

# What can bound a kernel: the figures of `Machine` that halve when it is twice as good, and those that double.
RESOURCES = {
    "issue": (("issue", "dependent_issue"), ()),
    "MFMA": (("matrix_pass", "loaded_matrix_pass"), ()),
    "LDS": (("lds_pass", "lds_latency"), ()),
    "L1": (("l1_access",), ("l1_fill_rate",)),
    "bytes in flight": ((), ("bytes_in_flight",)),
    "latency": (("l1_latency", "l2_latency", "shared_latency", "memory_latency", "scalar_latency"), ()),
    "bandwidth": ((), ("memory_rate",)),
    "dispatch": (("dispatch",), ()),
}


def call_us(kernel_us: Iterable[float], machine: Machine = MI355X) -> float:
    """The harness's time for kernels launched one after another."""
    first, *rest = kernel_us
    return max(machine.empty_call_us, machine.call_us + first + sum(machine.next_launch_us + each for each in rest))


def play(work: list[tuple[Round, int]], machine: Machine) -> tuple[float, dict[Instruction, float]]:
    """The microseconds that rounds take, each so many times, and the instructions that they went to."""
    total, spent = 0.0, defaultdict[Instruction, float](float)
    for each, times in work:
        cycles, by_code = simulate(each, machine)
        total += cycles * times / CYCLES_PER_US
        for code, part in by_code.items():
            spent[code.instruction] += part * times / CYCLES_PER_US
    return total, spent


class Estimate:
    """`kernel_us` is a launch's time without the harness's share, and `us_by_instruction` is where it went."""

    def __init__(self, record: Record, counts: Counts):
        # The CU with the most bytes and the one with the most instructions. Of equals, the last to be dispatched to.
        loads = counts.bytes_by_cu, counts.instructions_by_cu
        order = np.arange(CUS)
        busiest = {int(np.lexsort((order, second, first))[-1]) for first, second in (loads, loads[::-1])}
        candidates = [rounds(record, cu) for cu in sorted(busiest)] if record.workgroups else [[]]
        played = [(play(work, MI355X), work) for work in candidates]
        (self.kernel_us, self.us_by_instruction), self.work = max(played, key=lambda each: each[0][0])

    @cached_property
    def savings(self) -> dict[str, float]:
        """The microseconds saved if one resource were twice as good, the largest first."""
        savings = {}
        for resource, (halved, doubled) in RESOURCES.items():
            better = {name: getattr(MI355X, name) * (2 if name in doubled else 0.5) for name in (*halved, *doubled)}
            savings[resource] = self.kernel_us - play(self.work, replace(MI355X, **better))[0]
        return dict(sorted(savings.items(), key=lambda item: -item[1]))

    @property
    def bound(self) -> str:
        return "launch" if call_us([self.kernel_us]) == call_us([0]) else next(iter(self.savings))
