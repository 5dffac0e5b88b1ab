"""Time a submission, `linear` or layers of experts on the GPU, beside their peers and the read floor."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from typing import Any

import torch
from tqdm import tqdm

from mxfp4_mm.cli import options, timing
from mxfp4_mm.cli.activations import refuse_file
from mxfp4_mm.cli.benchmark import experts, host
from mxfp4_mm.cli.benchmark.contenders import DenseCase, loaded_entry
from mxfp4_mm.cli.benchmark.experts import ExpertsCase
from mxfp4_mm.cli.benchmark.race import COULD_NOT_RUN, Entrant, race
from mxfp4_mm.cli.benchmark.rehearsal import Job, Step, add_jobs, rehearse
from mxfp4_mm.cli.benchmark.report import EXPERTS, LINEAR, Row, all_rows, label_of, render, summarize
from mxfp4_mm.cli.entry import ENTRY_ERRORS, describe_error, plan_of
from mxfp4_mm.cli.machine import gpu_named, require_gpu, software_versions, use_backend
from mxfp4_mm.cli.tables import shape_label
from mxfp4_mm.leaderboard.configs import Shape
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Problem

DEVICE = "cuda"
EXPERTS_BITS = (16, 8)  # What the models with experts were made for.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_submission(parser)
    options.add_shapes(parser, "ranked", other_sets=("experts",))
    options.add_activation_bits(parser, default=None)
    options.add_backend(parser)
    options.add_repeats(parser, 50)
    add_jobs(parser)


@dataclass(frozen=True)
class Apply:
    """A `partial` that compares by value."""

    function: Callable[[Any], object]
    case: DenseCase | ExpertsCase

    def __call__(self) -> None:
        self.function(self.case)


@dataclass
class Agenda:
    """The cases that the command's arguments ask for."""

    args: argparse.Namespace
    arch: str

    def __post_init__(self) -> None:
        self.bits = self.args.activation_bits or 4
        self.sets = options.chosen_sets(self.args)
        self.file = self.args.file if self.sets and self.bits == 4 else None
        if not self.file:
            refuse_file(self.args.file)

    def case(self, shape: Shape) -> DenseCase:
        return DenseCase(shape, self.bits, self.arch, DEVICE, self.file)

    @cached_property
    def shapes(self) -> list[Shape]:
        """Those with one N and K follow each other, and so share a weight."""
        return sorted(options.chosen_shapes(self.args), key=lambda shape: (shape[1:], shape[0]))

    @cached_property
    def plans(self) -> dict[Shape, tuple[str, int]]:
        """Our plans, and how many launches they take. Other people's entries do not say."""
        entry, plans = self.file and loaded_entry(self.file), {}
        for shape in self.shapes:
            problem = Problem(*shape, gpu_named(self.arch), activation_bits=self.bits)
            with contextlib.suppress(Exception):  # It fails again in the race, which reports it.
                plan = gemm.backend_for(self.arch).choose(problem)
                if name := plan_of(entry, self.arch, shape) if entry else str(plan):
                    plans[shape] = name, len(plan.prepare(problem).steps)
        return plans

    @cached_property
    def host_shapes(self) -> dict[int, Shape]:
        """For each number of launches, the shape with the least work."""
        shapes = sorted(self.plans, key=math.prod, reverse=True)
        return dict(sorted({self.plans[shape][1]: shape for shape in shapes}.items()))

    @cached_property
    def layers(self) -> list[ExpertsCase]:
        widths = [self.args.activation_bits] if self.args.activation_bits else EXPERTS_BITS
        return [
            ExpertsCase(model, tokens, routing, bits, self.arch, DEVICE)
            for model in (experts.MODELS if "experts" in (self.args.sets or ()) else ())
            for bits in widths
            for routing in experts.ROUTINGS
            for tokens in experts.TOKEN_COUNTS
        ]

    def jobs(self) -> list[Job]:
        """The longest first. A stack of experts takes gigabytes, so each peer builds it in one process only."""
        layers = [case for case in self.layers if case.routing == "even"]
        stacks: dict[object, list[Step]] = {}
        for case in layers:
            for peer in case.peers:
                stacks.setdefault((case.model, case.activation_bits, peer), []).append(Entrant(case, peer))
        jobs: list[Job] = [[*steps, experts.forget_layer] for steps in stacks.values()]
        jobs += [[Entrant(dense, name) for name in dense.contenders] for dense in map(self.case, self.shapes)]
        jobs += [[Apply(ExpertsCase.compile_ours, case)] for case in layers]
        hosts = list(map(self.case, self.host_shapes.values()))
        jobs += [[Apply(host.compile_host_calls, case)] for case in hosts]
        return jobs + [[Apply(host.new_m_row, replace(case, file=None))] for case in hosts[:1]]


def logged(row: Row) -> Row:
    tqdm.write(f"{shape_label(label_of(row))}: {json.dumps(row['us'] | row['failures'])}", file=sys.stderr)
    return row


def time_dense(agenda: Agenda, faults: Mapping[Step, str]) -> Row:
    rows = {}
    for shape in tqdm(agenda.shapes, desc="bench", unit="shape", disable=None):
        times = race(agenda.case(shape), agenda.args.repeats, faults)
        plan, _ = agenda.plans.get(shape, (None, 0))
        rows[shape] = logged({"shape": list(shape), "plan": plan} | times)
    any_case = agenda.case((0, 0, 0))
    peers, subject = list(any_case.peers), any_case.subject
    sets = {name: summarize([rows[shape] for shape in shapes], peers, subject) for name, shapes in agenda.sets.items()}
    return {"subject": subject, "contenders": list(any_case.contenders), "peers": peers, "sets": sets}


def time_host(agenda: Agenda, faults: Mapping[Step, str]) -> Row:
    report: Row = {"host": [], "new_m": None}
    try:
        for launches, shape in agenda.host_shapes.items():
            if Apply(host.compile_host_calls, case := agenda.case(shape)) not in faults:
                report["host"].append(host.host_row(case, launches))
                report["new_m"] = report["new_m"] or host.new_m_row(case)
    except ENTRY_ERRORS as error:
        print(f"no host time for {shape_label(shape)}: {describe_error(error)}", file=sys.stderr)
    return report


def distinct(names: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in names for name in group))


def time_experts(agenda: Agenda, faults: Mapping[Step, str]) -> list[Row]:
    rows: dict[int, list[Row]] = {}
    for case in tqdm(agenda.layers, desc="experts", unit="layer", disable=None if agenda.layers else True):
        # Both routings run the same kernels, and one was rehearsed.
        rehearsed = {Entrant(case, name): Entrant(replace(case, routing="even"), name) for name in case.peers}
        known = {entrant: faults[twin] for entrant, twin in rehearsed.items() if twin in faults}
        row = {"model": case.model.name, "tokens": case.tokens, "routing": case.routing}
        rows.setdefault(case.activation_bits, []).append(logged(row | race(replace(case), agenda.args.repeats, known)))
    groups = []
    for bits, group in rows.items():
        cases = [case for case in agenda.layers if case.activation_bits == bits]
        peers, names = distinct(case.peers for case in cases), distinct(case.contenders for case in cases)
        groups.append({"activation_bits": bits, "contenders": names, "peers": peers} | summarize(group, peers, EXPERTS))
    return groups


def peer_versions() -> dict[str, str]:
    installed = {package.name for package in metadata.distributions()}
    names = "humming-kernels", "amd-aiter", "triton_kernels", "vllm"
    return {name: metadata.version(name) for name in names if name in installed}


def measure(args: argparse.Namespace) -> Row:
    options.chosen_shapes(args)  # Bad arguments are named even where there is no GPU.
    agenda = Agenda(args, require_gpu())
    if args.backend and agenda.file and agenda.arch == "gfx950":
        raise options.UsageError("on gfx950 a submission runs its own kernels, so --backend needs --activation-bits")
    use_backend(args.backend)
    faults = rehearse(agenda.jobs(), args.jobs, args.backend)
    return {
        "file": agenda.file and agenda.file.name,
        "device": torch.cuda.get_device_name(),
        "arch": agenda.arch,
        "backend": args.backend,
        "versions": software_versions() | peer_versions(),
        "repeats": args.repeats,
        "flush_bytes": timing.FLUSH_BYTES,
        "activation_bits": agenda.bits if agenda.sets else None,
        **time_dense(agenda, faults),
        **time_host(agenda, faults),
        "experts": time_experts(agenda, faults),
    }


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        report = measure(args)
    print(json.dumps(report, indent=1) if args.json else render(report))
    ours = (report["subject"], LINEAR, EXPERTS)
    reasons = [why for row in all_rows(report) for name, why in row["failures"].items() if name in ours]
    if reasons and all(why.startswith(COULD_NOT_RUN) for why in reasons):
        raise options.UsageError(reasons[0])
    return bool(reasons)
