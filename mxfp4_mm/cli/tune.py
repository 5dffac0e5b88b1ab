"""Race each shape's candidate plans on the GPU, and print the winners as entries to pin."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from mxfp4_mm.cli import options
from mxfp4_mm.cli.benchmark.dense import Inputs
from mxfp4_mm.cli.benchmark.race import COULD_NOT_RUN, reason_for
from mxfp4_mm.cli.benchmark.rehearsal import Step, add_jobs, rehearse
from mxfp4_mm.cli.entry import poisoned_allocations
from mxfp4_mm.cli.machine import describe_versions, gpu_named, require_gpu, software_versions, use_backend
from mxfp4_mm.cli.tables import shape_label
from mxfp4_mm.cli.timing import device_times
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands, Problem
from mxfp4_mm.runtime.schedule import Plan

DEVICE = "cuda"
FINALISTS = 6
HEAT_REPEATS = 7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shapes(parser, "ranked")
    options.add_activation_bits(parser)
    options.add_backend(parser)
    options.add_repeats(parser, 50)
    add_jobs(parser)


def candidate_plans(case: Inputs) -> list[Plan]:
    problem = Problem(*case.shape, gpu_named(case.arch), activation_bits=case.activation_bits)
    return gemm.backend_for(case.arch).contenders(problem)


@dataclass(frozen=True)
class Trial:
    case: Inputs
    plan: Plan

    def bound(self) -> partial[torch.Tensor]:
        a, b, _, codes, scales = self.case.data
        return partial(gemm, Operands(a, codes, scales), len(b), self.case.activation_bits, self.plan)

    def __call__(self) -> None:
        self.bound()()


def only_wants(reasons: Iterable[str]) -> bool:
    """Whether each plan was dropped for want of something, such as memory or a compiler, and so none was judged."""
    return all(reason.startswith(COULD_NOT_RUN) for reason in reasons)


def tune_shape(case: Inputs, repeats: int, faults: Mapping[Step, str]) -> dict[str, Any]:
    """The plans that pass, fastest first, and those dropped. A short heat picks the few that are timed in full."""
    shape, label, plans = case.shape, shape_label(case.shape), candidate_plans(case)
    calls, dropped = {}, {}
    for plan in plans:
        call = Trial(case, plan).bound()
        if not (reason := faults.get(Trial(case, plan))):
            try:
                with poisoned_allocations():
                    output = call()
                case.check_ours(output)
                calls[plan] = call
            except Exception as error:
                reason = reason_for(error)
        if reason:
            dropped[plan] = reason
    if calls or not only_wants(dropped.values()):
        for plan, reason in dropped.items():
            print(f"{label}: dropped {plan}: {reason}", file=sys.stderr)

    heat = device_times(calls, HEAT_REPEATS)
    ranking = sorted(heat, key=heat.__getitem__)
    final = device_times({plan: calls[plan] for plan in calls if plan in (*ranking[:FINALISTS], plans[0])}, repeats)
    times = heat | final
    ranking.sort(key=lambda plan: (plan not in final, times[plan]))
    for plan in ranking[: len(final)]:
        print(f"{label}: {times[plan]:8.2f} µs  {plan}{'  (current)' * (plan == plans[0])}", file=sys.stderr)
    return {
        "shape": list(shape),
        "current_us": round(final[plans[0]], 2) if plans[0] in final else None,
        "plans": [{"entry": plan.entry(), "us": round(times[plan], 2)} for plan in ranking],
        "dropped": [{"entry": plan.entry(), "reason": reason} for plan, reason in dropped.items()],
    }


def config_lines(row: dict[str, Any]) -> str:
    shape = tuple(row["shape"])
    if not row["plans"]:
        reasons = [plan["reason"] for plan in row["dropped"]]
        return f"    # {shape}: {reasons[0] if only_wants(reasons) else 'no plan passed'}"
    best = row["plans"][0]
    current = "fails" if row["current_us"] is None else f"takes {row['current_us']:.2f}"
    entry = repr(best["entry"]).replace("'", '"')
    return (
        f"    # {best['us']:.2f} µs, the best of {len(row['plans'])}; the current plan {current}\n    {shape}: {entry},"
    )


def run(args: argparse.Namespace) -> int:
    shapes, arch = options.chosen_shapes(args), require_gpu()
    use_backend(args.backend)
    bits = args.activation_bits
    cases = [Inputs(shape, bits, arch, DEVICE) for shape in shapes]
    with contextlib.redirect_stdout(sys.stderr):
        faults = rehearse(
            [[Trial(case, plan)] for case in cases for plan in candidate_plans(case)], args.jobs, args.backend
        )
        # Copies, so that a shape's tensors are freed after its turn.
        rows = [tune_shape(replace(case), args.repeats, faults) for case in cases]
    device, versions = torch.cuda.get_device_name(), software_versions()
    if args.json:
        report = {"device": device, "arch": arch, "backend": args.backend, "versions": versions}
        report |= {"activation_bits": bits, "shapes": rows}
        print(json.dumps(report, indent=1))
    else:
        owner = args.backend or arch
        table = "GFX950_GLUON in configs.py" if owner == "gfx950" else f"the pins in the plans.py of {owner}'s backend"
        purpose = f"For {table}" if bits == 4 else f"{bits}-bit activations: these cannot be pinned"
        print(f"# {purpose}. {device}; {describe_versions(versions)}.")
        print("\n".join(["{", *map(config_lines, rows), "}"]))
    reasons = [plan["reason"] for row in rows if not row["plans"] for plan in row["dropped"]]
    if reasons and only_wants(reasons):
        raise options.UsageError(reasons[0])
    return bool(reasons)
