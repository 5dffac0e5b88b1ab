"""What the workgroups that run at one time, on the whole chip, do to global memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..addresses import LINE, OFF
from ..registers import Array
from . import passes
from .machine import CUS, XCDS
from .record import Kind, Path, Record

_NONE = np.zeros(0, int)


class Footprint(NamedTuple):
    multiplying_cus: float
    bytes_read: float  # Each line counted once.
    bytes_stored: float


def _rows(record: Record, groups: range) -> Iterator[tuple[Path, Array]]:
    """The paths that any of `groups` took, and where in each path's arrays they are."""
    for path in record.paths:
        among = (groups.start <= path.groups) & (path.groups < groups.stop)
        if len(rows := np.flatnonzero(among & ((path.groups - groups.start) % groups.step == 0))):
            yield path, rows


def _lines_read(path: Path, rows: Array) -> Iterator[Array]:
    """For each load, [workgroup, line], padded with OFF."""
    for each, lines in path.lines_loaded:
        own = lines[each.which[rows]]
        yield np.where(own == OFF, OFF, own + each.origins[rows, None] // LINE)


def footprint(record: Record, groups: range) -> Footprint:
    multiplying, read, stored = [_NONE], [_NONE], 0
    for path, rows in _rows(record, groups):
        multiplying += [path.groups[rows] % CUS] if path.multiplies else []
        read += map(passes.distinct, _lines_read(path, rows))
        for each in path.addresses:
            if not each.in_lds and path.code[each.position].kind is not Kind.LOAD:
                stored += int(passes.bytes_moved(each).sum(1)[each.which[rows]].sum())
    cus, lines = (len(passes.distinct(np.concatenate(each))) for each in (multiplying, read))
    return Footprint(cus, LINE * lines, stored)


def readers(record: Record, groups: range, xcd: int) -> dict[int, int]:
    """For each line that an XCD reads, how many of its workgroups do."""
    pairs = [_NONE]
    for path, rows in _rows(record, groups[xcd::XCDS]):
        numbers = path.groups[rows, None] - groups.start
        pairs += [(lines * len(groups) + numbers)[lines != OFF] for lines in _lines_read(path, rows)]
    lines, counts = np.unique(passes.distinct(np.concatenate(pairs)) // len(groups), return_counts=True)
    return dict(zip(lines.tolist(), counts.tolist(), strict=True))
