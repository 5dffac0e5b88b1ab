"""The times that others measured on an MI355X, and the costs that the emulator recorded for the same kernels."""

import csv
import json
import lzma
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.emulator.assembly import Instruction
from mxfp4_mm.emulator.timing.caches import Step
from mxfp4_mm.emulator.timing.footprint import Footprint
from mxfp4_mm.emulator.timing.record import Code, Kind
from mxfp4_mm.emulator.timing.workload import Round, Wave

TIMES, COSTS = (Path(__file__).parent / name for name in ("times.csv", "costs.json.xz"))

Work = list[tuple[Round, int]]  # One launch on its busiest CU: each round, and how many times it runs.


class Time(NamedTuple):
    fitted: bool
    shape: tuple[int, ...]
    us: float
    mode: str
    language: str
    launches: list[int]  # Its kernels' places in the list of costs.


def load_times() -> list[Time]:
    with TIMES.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [
        Time(
            row["use"] == "fit",
            tuple(int(row[size]) for size in "mnk"),
            float(row["us"]),
            row["mode"],
            row["language"],
            [*map(int, row["costs"].split())],
        )
        for row in rows
    ]


@cache
def costs() -> list[Work]:
    return [*map(from_data, json.loads(lzma.decompress(COSTS.read_bytes())))]


def as_data(work: Work) -> dict[str, Any]:
    """Only what the model reads: no opcode, register or address. Each distinct step is listed once."""
    steps: dict[tuple[int, ...], int] = {}

    def number(step: Step) -> int:
        code = step.code
        return steps.setdefault(
            tuple(map(int, (code.kind, code.passes, code.vmcnt, code.lgkmcnt, *step[1:]))), len(steps)
        )

    rounds = [
        {
            "times": times,
            "chip": each.chip,
            "waves": [[wave.group, wave.simd, wave.turn, [*map(number, wave.steps)]] for wave in each.waves],
        }
        for each, times in work
    ]
    return {"steps": list(steps), "rounds": rounds}


def from_data(data: dict[str, Any]) -> Work:
    nothing, unknown = frozenset[Any](), Instruction("", 0)
    steps = [
        Step(Code(unknown, Kind(kind), passes, nothing, nothing, nothing, vmcnt, lgkmcnt), *costs)
        for kind, passes, vmcnt, lgkmcnt, *costs in data["steps"]
    ]
    work = []
    for each in data["rounds"]:
        waves = [Wave(group, simd, turn, [steps[i] for i in own]) for group, simd, turn, own in each["waves"]]
        work.append((Round(waves, Footprint(*each["chip"])), each["times"]))
    return work
