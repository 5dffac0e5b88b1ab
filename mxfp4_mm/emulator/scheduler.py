"""Runs workgroups from barrier to barrier, and stops them where they can meet others."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from .assembly import Assembly
from .checks.lds_races import check_lds_races
from .checks.signals import Signals
from .errors import EmulatorError
from .isa import Operation, Step, decode
from .waves import State, Waves

MAX_INSTRUCTIONS_PER_WAVE = 5_000_000
_ASSERTION_PRINTERS = "__ockl_fprintf_stderr_begin", "__triton_assert_fail"  # Of Triton 3.6 and 3.8.


class Program:
    """A kernel's instructions, each decoded when a wave first reaches it."""

    def __init__(self, assembly: Assembly):
        self.assembly = assembly
        self.signals = Signals(assembly)
        self._decoded: dict[int, tuple[Operation, Step]] = {}

    def advance(self, waves: Waves, stops: set[int]) -> list[Waves]:
        """Runs up to a barrier, the end, a split, a loop's next turn or one of `stops`."""
        try:
            while waves.state is State.RUNNING:
                pc = waves.pc
                if pc in stops and waves.stopped_at != waves.executed:
                    waves.state, waves.stopped_at = State.STOPPED, waves.executed
                    break
                op, step = self._decoded.get(pc) or self._decode(pc)
                if op.condition and (taken := op.condition(waves)).any() and not taken.all():
                    return waves.split(taken)
                waves.counters.check(op.unit, op.reads, op.writes)
                waves.hazards.issue(op)
                waves.dataflow.issue(op)
                waves.trace.issue(op)
                waves.pc += 1
                waves.executed += 1
                step(waves)
                if waves.pc <= pc:
                    if waves.executed > MAX_INSTRUCTIONS_PER_WAVE:
                        raise EmulatorError(f"a wave is still looping after {MAX_INSTRUCTIONS_PER_WAVE} instructions")
                    if _went_round_in_vain(waves, pc):
                        waves.state = State.SPINNING
                    break
        except EmulatorError as error:
            error.instruction = error.instruction or self.assembly.instructions[pc]
            error.thread = error.thread or waves.thread(error.position)
            raise
        return [waves]

    def _decode(self, pc: int) -> tuple[Operation, Step]:
        code = self.assembly.instructions
        if any(printer in code[pc].text for printer in _ASSERTION_PRINTERS):
            # A failed assertion prints, then traps. Only the trap has the assertion's source line.
            trap = next((each for each in code[pc:] if each.text.startswith("s_trap")), None)
            raise EmulatorError("a tl.device_assert failed", trap)
        op, _ = self._decoded[pc] = decode(code[pc], self.assembly.labels)
        op.opens_swap = pc in self.signals.before_swap
        return self._decoded[pc]


def _went_round_in_vain(waves: Waves, branch: int) -> bool:
    """Whether memory is as it was one turn of the loop ago, and so are the addresses polled or else all registers."""
    now, waves.polled = waves.polled or list(waves.registers), []
    changes, before = waves.last_turns.get(branch, (None, []))
    waves.last_turns = waves.last_turns | {branch: (waves.log.changes, now)}
    if changes != waves.log.changes or len(before) != len(now):
        return False
    return all(old is new or np.array_equal(old, new) for old, new in zip(before, now, strict=True))


@dataclass(eq=False)
class Cohort:
    """Workgroups that pass their barriers together: a whole batch, or one workgroup of it. `ended` is the batch's."""

    program: Program
    paths: list[Waves]
    ended: list[Waves]

    def resumable(self) -> list[Waves]:
        return [waves for waves in self.paths if waves.state is not State.AT_BARRIER]

    def run(self, resumed: list[Waves], stops: set[int]) -> None:
        """Runs until every path has ended or waits at a barrier for one that has stopped."""
        lds, ids, ready = self.paths[0].lds, self.paths[0].ids, deque(resumed)
        self.paths = [waves for waves in self.paths if waves not in resumed]
        while True:
            for waves in ready:
                waves.state = State.RUNNING
            while ready:
                waves = ready.popleft()
                if waves.state is State.RUNNING:
                    ready.extend(self.program.advance(waves, stops))
                else:
                    (self.ended if waves.state is State.ENDED else self.paths).append(waves)
            if self.resumable():
                return
            check_lds_races(lds, ids)
            if not self.paths:
                return
            _release_barrier(self.paths)
            ready, self.paths = deque(self.paths), []

    def separate(self, by_wave: bool) -> list["Cohort"]:
        """One cohort for each workgroup that is still running, and if asked, one path for each of its waves."""
        check_lds_races(self.paths[0].lds, self.paths[0].ids)
        cohorts = []
        for group in np.unique(np.concatenate([waves.groups for waves in self.paths])):
            paths = [waves.part(0, waves.groups == group) for waves in self.paths if group in waves.groups]
            if by_wave:
                paths = [waves.part(1, waves.waves == wave) for waves in paths for wave in waves.waves]
            lds = paths[0].lds.of_one(group)
            for waves in paths:
                waves.lds = lds
            cohorts.append(Cohort(self.program, paths, self.ended))
        return cohorts

    def is_spinning(self) -> bool:
        return any(waves.state is State.SPINNING for waves in self.paths)


def _release_barrier(waiting: list[Waves]) -> None:
    """A barrier waits for waves, not for their memory operations: those still in flight can race with what follows."""
    lds, log, ids = waiting[0].lds, waiting[0].log, waiting[0].ids
    lds.log = []
    round_trips = np.zeros(len(ids), int)
    for waves in waiting:
        np.maximum.at(round_trips, waves.groups, waves.counters.round_trips)
    for waves in waiting:
        lds.log += waves.counters.lds_accesses("vmem") + waves.counters.lds_accesses("lds")
        waves.counters.round_trips = int(round_trips[waves.groups].max())
    log.mark("barrier", ids[np.unique(np.concatenate([waves.groups for waves in waiting]))], np.zeros(1, int))
