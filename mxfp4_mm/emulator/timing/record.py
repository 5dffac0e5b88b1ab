"""A finished launch, as plain data: its code, and the paths that its waves took through it."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from ..addresses import Addresses
from ..assembly import Instruction
from ..checks.hazards import Trait
from ..registers import Array


class Kind(IntEnum):
    SCALAR = 0
    VECTOR = 1
    MATRIX = 2
    LDS = 3
    LOAD = 4
    STORE = 5
    ATOMIC = 6
    SCALAR_LOAD = 7
    WAIT = 8
    BARRIER = 9
    FENCE = 10


@dataclass(frozen=True, eq=False)
class Code:
    """What an instruction's cost depends on, apart from its addresses."""

    instruction: Instruction
    kind: Kind
    passes: int  # Its unit is busy for four cycles a pass.
    reads: frozenset[int]
    writes: frozenset[int]
    flags: frozenset[str]  # Of the cache policy.
    vmcnt: int
    lgkmcnt: int


def _kind(op: Any) -> Kind:
    if op.unit == "vmem":
        named = {"_load": Kind.LOAD, "_store": Kind.STORE, "_atomic": Kind.ATOMIC}
        return next((kind for word, kind in named.items() if word in op.opcode), Kind.FENCE)
    units = {"valu": Kind.VECTOR, "mfma": Kind.MATRIX, "lds": Kind.LDS, "smem": Kind.SCALAR_LOAD}
    return {"s_waitcnt": Kind.WAIT, "s_barrier": Kind.BARRIER}.get(op.opcode, units.get(op.unit, Kind.SCALAR))


def describe(op: Any) -> Code:
    kind, text = _kind(op), op.instruction.text
    if kind is Kind.MATRIX:
        passes = op.addend_held + 1 if op.addend_held else op.latency - 2
    else:
        passes = 2 if Trait.TRANSCENDENTAL in op.traits else op.wait_states
    counts = {name: int(count) for name, count in re.findall(r"(\w+cnt)\((\d+)\)", text)}
    if kind is Kind.WAIT and op.operands:
        bits = int(op.operands[0].constant)
        counts = {"vmcnt": bits & 15 | bits >> 10 & 48, "lgkmcnt": bits >> 8 & 15}
    flags = frozenset(text.split()) & {"sc0", "sc1", "nt"}
    registers = frozenset(op.reads), frozenset(op.writes)
    return Code(op.instruction, kind, passes, *registers, flags, counts.get("vmcnt", 63), counts.get("lgkmcnt", 15))


@dataclass(frozen=True, eq=False)
class Path:
    """The same `waves` of each of `groups` executed `code`. Workgroups are numbered as they are dispatched."""

    groups: Array
    waves: Array
    code: list[Code]
    traced: list[Addresses]
    splits: list[tuple[int, int, Array]]

    @cached_property
    def addresses(self) -> list[Addresses]:
        """Those traced before a split also hold the waves that went the other way, which are left out here."""
        members = [np.arange(len(self.groups)), np.arange(len(self.waves))]
        own: list[Addresses] = []
        end = len(self.traced)
        for start, axis, chosen in reversed(self.splits):
            own[:0] = [each.of(*members) for each in self.traced[start:end]]
            members[axis], end = np.flatnonzero(chosen)[members[axis]], start
        return [each.of(*members) for each in self.traced[:end]] + own

    @cached_property
    def lines_loaded(self) -> list[tuple[Addresses, Array]]:
        """For each load from global memory, the lines that each of its patterns touches."""
        loads = (each for each in self.addresses if not each.in_lds and self.code[each.position].kind is Kind.LOAD)
        return [(each, each.lines()) for each in loads]

    @cached_property
    def multiplies(self) -> bool:
        return any(code.kind is Kind.MATRIX for code in self.code)


@dataclass(frozen=True, eq=False)
class Record:
    workgroups: int
    waves_per_group: int
    vgprs: int
    lds_bytes: int
    paths: list[Path]
