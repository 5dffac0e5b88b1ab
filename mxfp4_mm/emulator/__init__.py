"""Runs Triton kernels compiled for AMD gfx950 on the CPU, one machine instruction at a time."""

from .driver import emulate
from .errors import (
    DeadlockError,
    EmulatorError,
    HazardError,
    LdsRaceError,
    MemoryRaceError,
    MissingWaitError,
    OutOfBoundsError,
    UnsupportedError,
)
from .timing.report import LaunchReport, estimate_call

__all__ = [
    "DeadlockError",
    "EmulatorError",
    "HazardError",
    "LaunchReport",
    "LdsRaceError",
    "MemoryRaceError",
    "MissingWaitError",
    "OutOfBoundsError",
    "UnsupportedError",
    "emulate",
    "estimate_call",
]
