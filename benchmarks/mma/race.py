"""Races the mma and portable backends, with the plans that they choose, on the GPU at hand. Writes JSON.

Their peers are Marlin and bf16 cuBLAS, and on the ranked shapes the GPU's own backend.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.mma.time_plans import TOLERANCES, Dense, weight
from mxfp4_mm.backends import backend_for
from mxfp4_mm.cli.benchmark.experts import MODELS, ROUTINGS, TOKEN_COUNTS, ExpertsCase, Layer
from mxfp4_mm.cli.benchmark.race import Call, captured, check_norm
from mxfp4_mm.cli.benchmark.rehearsal import add_jobs, rehearse
from mxfp4_mm.cli.machine import software_versions
from mxfp4_mm.cli.options import SHAPE_SETS
from mxfp4_mm.cli.timing import device_times
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.dispatch import Dispatcher
from mxfp4_mm.runtime.problem import Operands

REPEATS = 11
OURS = [(backend, bits) for backend in ("mma", "portable") for bits in (16, 8, 4)]
Row = dict[str, Any]


@functools.cache
def dispatcher(backend: str) -> Dispatcher:
    return Dispatcher(lambda arch: backend_for(arch if backend == "own" else backend), gemm.program)


@dataclass(frozen=True)
class DenseRace:
    kind: str
    dense: Dense

    def ours(self) -> dict[tuple[str, int], Call]:
        packed = weight(self.dense.n, self.dense.k)[1]
        operands = Operands(self.dense.a, packed._codes, packed._scales)
        names = [("mma", 4), ("own", 4)] if self.kind == "ranked" else OURS
        return {(backend, bits): partial(dispatcher(backend), operands, self.dense.n, bits) for backend, bits in names}

    def row(self) -> Row:
        peers = {} if self.kind == "ranked" else {(name, 16): call for (_, name), call in self.dense.peers().items()}
        calls: dict[tuple[str, int], Any] = self.ours() | peers
        for (_, bits), call in calls.items():
            check_norm(call(), self.dense.answer(), TOLERANCES[bits])
        return {"kind": self.kind, "m": self.dense.m, "n": self.dense.n, "k": self.dense.k, "us": timed(calls)}


@dataclass(frozen=True)
class ExpertsRace:
    case: ExpertsCase

    def ours(self) -> dict[tuple[str, int], Call]:
        case, layer = self.case, self.case.layer.once(Layer.ours, 16)
        call = layer._operands(case.x, *case.routes[1:]), case.model.intermediate, layer._kernel_gate()
        return {(backend, bits): partial(dispatcher(backend).experts, *call, bits) for backend, bits in OURS}

    def row(self) -> Row:
        case, calls = self.case, self.ours() | {("Marlin", 16): self.case.marlin()[0]}
        for (_, bits), call in calls.items():
            answer = case.layer.once(Layer.answer, case.routing, bits == 4)[: case.tokens]
            check_norm(call(), answer, TOLERANCES[16 if bits == 16 else 8])
        us = timed({name: captured(call) for name, call in calls.items()})
        return {"kind": "experts", "m": case.tokens, "model": case.model.name, "routing": case.routing, "us": us}


def timed(calls: dict[tuple[str, int], Call]) -> dict[str, float]:
    return {f"{name} {bits}": round(time, 2) for (name, bits), time in device_times(calls, REPEATS).items()}


def compile_ours(race: DenseRace | ExpertsRace) -> None:
    for call in race.ours().values():
        call()


def summarize(rows: list[Row]) -> Row:
    def ratios(kinds: tuple[str, ...], counts: range, slower: str, faster: str) -> Row:
        found = [row["us"][slower] / row["us"][faster] for row in rows if row["kind"] in kinds and row["m"] in counts]
        figures = {"geometric_mean": statistics.geometric_mean(found), "lowest": min(found), "highest": max(found)}
        return {"count": len(found)} | {name: round(value, 3) for name, value in figures.items()}

    both, any_rows, many = ("dense", "experts"), range(2**31), range(33, 2**31)
    return {
        "mma over Marlin, up to 64 rows or tokens": ratios(both, range(65), "Marlin 16", "mma 16"),
        "mma over Marlin, experts above that": ratios(("experts",), range(65, 2**31), "Marlin 16", "mma 16"),
        "portable over cuBLAS, up to 32 rows": ratios(("dense",), range(33), "bf16 cuBLAS 16", "portable 16"),
        "mma over cuBLAS, above that": ratios(("dense",), many, "bf16 cuBLAS 16", "mma 16"),
        "portable over cuBLAS, above that": ratios(("dense",), many, "bf16 cuBLAS 16", "portable 16"),
        "mma over the GPU's own backend, ranked": ratios(("ranked",), any_rows, "own 4", "mma 4"),
    } | {
        f"time of {backend} with {bits} bits, over 16": ratios(both, any_rows, f"{backend} {bits}", f"{backend} 16")
        for backend, bits in OURS
        if bits != 16
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_jobs(parser)
    jobs, sets = parser.parse_args().jobs, {"ranked": "ranked", "models": "dense", "sweep": "dense"}
    races: list[DenseRace | ExpertsRace] = [
        DenseRace(kind, Dense(*shape)) for name, kind in sets.items() for shape in SHAPE_SETS[name]
    ]
    for model, routing, tokens in itertools.product(MODELS[:2], ROUTINGS, TOKEN_COUNTS):  # Marlin has gpt-oss's gate.
        races.append(ExpertsRace(ExpertsCase(model, tokens, routing, 16, "sm", "cuda")))
    rehearse([[partial(compile_ours, race)] for race in races], jobs)
    rows = []
    for race in races:
        rows.append(race.row())
        print(json.dumps(rows[-1]), file=sys.stderr)
    report = {"device": torch.cuda.get_device_name(), "versions": software_versions(), "repeats": REPEATS}
    print(json.dumps(report | {"summary": summarize(rows), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
