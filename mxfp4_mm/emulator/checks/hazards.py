"""Wait states that software must leave between instructions. The compiler cannot see into inline asm to add them.

1: from the FP4 convert, or another write to part of a register, to any vector use of that register;
   from a transcendental to another kind of vector instruction that reads it;
   from a vector result to a `v_readlane` or `v_readfirstlane` that reads it.
2: from a vector result to an MFMA, DPP or permlane swap that reads it;
   from a store of over 64 bits to a write of its data.
From an MFMA of p passes (4 for FP4 at 16x16): p + 4 to a use of its result, except as the next addend, and p - 1 to a
write of its addend. Float32 and 4x4 MFMAs, and overlapping addends, are the exceptions.
"""

from dataclasses import dataclass, field
from enum import Flag, auto

from ..assembly import Instruction
from ..errors import HazardError
from ..registers import V0, register_name


class Trait(Flag):
    NONE = 0
    PARTIAL = auto()  # Writes part of a register, which the bypass to the next instruction cannot merge.
    TRANSCENDENTAL = auto()
    SHUFFLE = auto()  # DPP and the permlane swaps.
    READ_LANE = auto()
    FLOAT32_MFMA = auto()


@dataclass
class Usage:
    """What the detectors know of an instruction."""

    instruction: Instruction
    unit: str = "salu"
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    traits: Trait = Trait.NONE
    wait_states: int = 1
    compares: bool = False
    branches: bool = False
    coherent: bool = False  # An access to global memory at the device's scope: an atomic, or one with sc1.
    wide_data: range = range(0)  # The data of a store of more than 64 bits, which is read after the store has issued.
    # For an MFMA: its C operand, the wait states for which it goes on reading C, its passes, and the wait states until
    # D is written.
    addend: range = range(0)
    addend_held: int = 0
    passes: int = 0
    latency: int = 0


def _before_addend(writer: Usage, reader: Usage) -> int:
    """Only a result that is the whole of the next addend is forwarded to it."""
    if writer.writes == list(reader.addend):
        return 2 if writer.passes == 2 else 0
    if Trait.FLOAT32_MFMA in writer.traits:
        return writer.passes if Trait.FLOAT32_MFMA in reader.traits else 0
    return writer.passes + 2


def _before_read(writer: Usage, reader: Usage, register: int) -> int:
    if writer.unit == "mfma":
        only_addend = register in reader.addend and reader.reads.count(register) == 1
        return _before_addend(writer, reader) if only_addend else writer.latency
    if reader.unit == "mfma" or Trait.SHUFFLE in reader.traits:
        return 2
    if reader.unit != "valu":
        return 0
    from_transcendental = Trait.TRANSCENDENTAL in writer.traits & ~reader.traits
    return int(Trait.PARTIAL in writer.traits or Trait.READ_LANE in reader.traits or from_transcendental)


@dataclass
class Hazards:
    """Follows one path through the code. Each table maps a register to an instruction and the clock just after it."""

    _clock: int = 0
    _written: dict[int, tuple[Usage, int]] = field(default_factory=dict)
    _held: dict[int, tuple[Usage, int]] = field(default_factory=dict)
    _stored: dict[int, tuple[Usage, int]] = field(default_factory=dict)

    def issue(self, usage: Usage) -> None:
        for register in usage.reads:
            if (last := self._written.get(register)) and self._clock - last[1] < max(last[0].latency, 2):
                self._require(_before_read(last[0], usage, register), last, register, "written", "read")
        if self._stored and usage.unit in ("valu", "mfma"):
            for register in usage.writes:
                if last := self._stored.pop(register, None):
                    self._require(2, last, register, "the data of a wide store", "overwritten")
        if usage.unit != "mfma":
            for register in usage.writes:
                if last := self._written.pop(register, None):
                    self._require(last[0].latency, last, register, "written", "overwritten")
                if last := self._held.pop(register, None):
                    self._require(last[0].addend_held, last, register, "read by an MFMA", "overwritten")
        self._clock += usage.wait_states
        if usage.wide_data:
            self._stored.update(dict.fromkeys(usage.wide_data, (usage, self._clock)))
        if usage.unit in ("valu", "mfma"):
            now = usage, self._clock
            self._written.update((register, now) for register in usage.writes if register >= V0)
            self._held.update(dict.fromkeys(usage.addend, now))

    def _require(self, needed: int, last: tuple[Usage, int], register: int, first: str, second: str) -> None:
        if (found := self._clock - last[1]) < needed:
            problem = (
                f"{register_name(register)} is {first}, then {second} after {found} wait states; it needs {needed}"
            )
            raise HazardError(problem, earlier=last[0].instruction)

    def copy(self) -> "Hazards":
        return Hazards(self._clock, dict(self._written), dict(self._held), dict(self._stored))
