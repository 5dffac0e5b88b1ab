"""Follows loaded values through registers and LDS, to tell a load of data from a load of a flag.

Machine code does not: a relaxed atomic load and a `.cv` load of partial sums are one instruction. A set of loads is an
integer with two bits for each. The value bit goes wherever the value does and stops at a comparison. The opinion bit
passes comparisons and stops at LDS, where waves come to share one answer.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ..assembly import Instruction
from ..lds import Access
from ..registers import REGISTERS, SCC, Array
from .hazards import Usage


class Uses:
    """What became of each load of a launch."""

    def __init__(self, groups: int, waves_per_group: int):
        self.value_bits = self.coherent_value_bits = 0
        self.stored = np.zeros((groups, waves_per_group), object)
        self.steering = 0
        self._bits: dict[Instruction, int] = {}

    def label(self, load: Instruction, coherent: bool) -> int:
        bit = self._bits.setdefault(load, 1 << 2 * len(self._bits))
        self.value_bits |= bit
        self.coherent_value_bits |= bit * coherent
        return 3 * bit if coherent else bit

    def is_stored(self, load: Instruction, group: int, wave: int | None = None) -> bool:
        """Whether a store's data or address was computed from the load, in that wave or else in any."""
        return any(loads & self._bits[load] for loads in self.stored[group, slice(None) if wave is None else [wave]])

    def steers_one_wave(self, load: Instruction) -> bool:
        """Whether a wave branches or masks a store on what it loaded itself."""
        return bool(self.steering & self._bits.get(load, 0) << 1)


@dataclass
class Dataflow:
    """The loads behind each register, on one path through the code."""

    uses: Uses
    _in_lds: dict[int, Array] = field(default_factory=dict)  # By workgroup and word; shared by a batch's paths.
    _registers: list[int] = field(default_factory=lambda: [0] * REGISTERS)
    _operands: int = 0

    def issue(self, usage: Usage) -> None:
        loads = 0
        for register in usage.reads:
            loads |= self._registers[register]
        self._operands = loads
        opinions = loads & ~self.uses.value_bits
        for register in usage.writes:
            self._registers[register] = opinions if usage.compares or register == SCC else loads
        if usage.branches:
            self.uses.steering |= opinions

    def load(self, usage: Usage) -> None:
        label = self.uses.label(usage.instruction, usage.coherent)
        self._operands |= label  # For a load straight into LDS.
        self._add(usage, label)

    def store(self, ids: Array, waves: Array, enabled: Array | None) -> None:
        self.uses.steering |= self._operands & ~self.uses.value_bits
        self._use(self._operands & self.uses.value_bits, ids, waves, enabled)

    def write_lds(self, access: Access, ids: Array, lds_bytes: int) -> None:
        """Only what a coherent load read can be a flag. Anything else is taken to be on its way to a store."""
        followed = self._operands & self.uses.coherent_value_bits
        self._use(self._operands & self.uses.value_bits & ~followed, ids, access.waves, access.offsets >= 0)
        if followed or self._in_lds:
            for group, words in _words(access):
                if followed and group not in self._in_lds:
                    self._in_lds[group] = np.zeros(lds_bytes // 4 + 1, object)
                if group in self._in_lds:
                    self._in_lds[group][words] = followed

    def read_lds(self, usage: Usage, access: Access) -> None:
        if self._in_lds:
            for group, words in _words(access):
                if group in self._in_lds:
                    self._add(usage, np.bitwise_or.reduce(self._in_lds[group][words], initial=0))

    def copy(self) -> "Dataflow":
        return replace(self, _registers=list(self._registers))

    def _add(self, usage: Usage, loads: int) -> None:
        for register in usage.writes:
            self._registers[register] |= loads

    def _use(self, loads: int, ids: Array, waves: Array, enabled: Array | None) -> None:
        if loads:
            storing = np.broadcast_to(True if enabled is None else enabled.any(2), (len(ids), len(waves)))
            rows, columns = storing.nonzero()
            self.uses.stored[ids[rows], waves[columns]] |= np.array(loads, object)


def _words(access: Access) -> list[tuple[int, Array]]:
    rows = [(row[row >= 0][:, None] + np.arange(0, access.size, 4)).ravel() // 4 for row in access.offsets]
    return [(group, rows[index % len(rows)]) for index, group in enumerate(access.groups.tolist())]
