"""The faults that the emulator reports."""

from .assembly import Instruction


class EmulatorError(RuntimeError):
    """A kernel did something that is wrong on gfx950, or that the emulator does not model."""

    def __init__(self, problem: str, instruction: Instruction | None = None, earlier: Instruction | None = None):
        super().__init__(problem)
        self.instruction = instruction
        self.earlier = earlier

    def __str__(self) -> str:
        places = {"at": self.instruction, "after": self.earlier}
        return "\n".join([self.args[0], *(f"  {word} {place}" for word, place in places.items() if place)])


class UnsupportedError(EmulatorError):
    """An opcode, modifier or mode that is not modelled."""


class OutOfBoundsError(EmulatorError):
    """An access outside the tensors passed, the LDS allocated or a lane's scratch."""


class MissingWaitError(EmulatorError):
    """A load's destination used before the s_waitcnt that covers it."""


class LdsRaceError(EmulatorError):
    """Two waves touch the same LDS byte, one of them writing, with no barrier between."""


class HazardError(EmulatorError):
    """Too few wait states between two instructions that the hardware does not interlock."""
