"""The instruction set: one table for each unit, from opcode to a function that builds the instruction's step.

Most opcodes are one `Elementwise` line, which also gives them their modifiers and the detectors. Its arguments are
NumPy arrays that broadcast to [workgroup, wave, lane], so a value that all workgroups share is computed once.
"""

from ..assembly import Instruction
from ..errors import UnsupportedError
from . import control, convert, hardware_registers, lanes, local_memory, matrix, packed, scalar, vector, vector_memory
from .operation import Builder, Operation, Step

__all__ = ["OPCODES", "Operation", "Step", "decode"]

_UNITS = control, convert, hardware_registers, lanes, local_memory, matrix, packed, scalar, vector, vector_memory
OPCODES: dict[str, Builder] = {opcode: builder for unit in _UNITS for opcode, builder in unit.OPCODES.items()}


def decode(instruction: Instruction, labels: dict[str, int]) -> tuple[Operation, Step]:
    op = Operation(instruction, labels)
    if op.opcode not in OPCODES:
        raise UnsupportedError(f"unknown opcode {op.opcode}")
    step = OPCODES[op.opcode](op)
    op.refuse_leftovers()
    return op, step
