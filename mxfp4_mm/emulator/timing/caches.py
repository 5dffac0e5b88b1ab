"""How far each access of a CU has to go: to L1, to its XCD's L2, or past that."""

from collections import OrderedDict
from typing import NamedTuple

from ..addresses import LINE, Addresses, blocks
from ..registers import Array
from . import passes
from .machine import L1_BYTES
from .record import Code, Kind

WRITE = 64  # Bytes in a write to L2.


class Step(NamedTuple):
    """One instruction of one wave."""

    code: Code
    dependent: bool = False  # Reads the result of the vector instruction just before.
    accesses: int = 0  # To L1, or passes through LDS.
    traffic: int = 0  # Bytes between L1 and L2.
    sharers: int = 0  # If it goes past L2: how many of the XCD's workgroups want its least wanted line.


def _touched(offsets: Array, size: int, block: int) -> Array:
    return passes.distinct(blocks(offsets, size, block))


class Caches:
    """L1 drops the line that was used longest ago. L2 is taken to keep whatever this CU has read."""

    def __init__(self, readers: dict[int, int]) -> None:
        self.readers = readers
        self.l1: OrderedDict[int, None] = OrderedDict()
        self.l2: set[int] = set()
        self.accesses: dict[Addresses, Array] = {}

    def access(self, step: Step, addresses: Addresses, row: int, column: int) -> Step:
        """Adds to a step the cost of the addresses in one row (workgroup) and column (wave)."""
        code, pattern = step.code, (addresses.which[row], column)
        if code.kind is Kind.LDS:
            return step._replace(accesses=step.accesses + int(passes.lds_passes(addresses, code)[0][pattern]))
        if addresses.in_lds or code.kind is Kind.SCALAR_LOAD:
            return step
        if addresses not in self.accesses:
            self.accesses[addresses] = passes.l1_accesses(addresses)
        offsets = addresses.patterns[pattern]
        if code.kind is Kind.LOAD:
            lines = _touched(offsets, addresses.size, LINE) + addresses.origins[row] // LINE
            traffic, sharers = self._load(lines.tolist(), code.flags)
        else:
            traffic = WRITE * len(_touched(offsets, addresses.size, WRITE))
            sharers = int(traffic > 0 and (code.kind is Kind.ATOMIC or "sc1" in code.flags))
        accesses = step.accesses + int(self.accesses[addresses][pattern])
        return Step(code, False, accesses, step.traffic + traffic, step.sharers or sharers)

    def _load(self, lines: list[int], flags: frozenset[str]) -> tuple[int, int]:
        if "sc1" in flags:  # Priced as a miss, as it is after another XCD's write. Otherwise it can hit L2.
            return LINE * len(lines), int(bool(lines))
        sharers = min((self.readers[line] for line in lines if line not in self.l2), default=0)
        self.l2.update(lines)
        if "nt" in flags:
            return LINE * len(lines), sharers
        misses = sum(line not in self.l1 for line in lines)
        for line in lines:
            self.l1[line] = None
            self.l1.move_to_end(line)
        while len(self.l1) > L1_BYTES // LINE:
            self.l1.popitem(last=False)
        return LINE * misses, sharers
