"""Compare a submission's results with the reference: on the GPU, on the gfx950 emulator or on the CPU."""

import argparse
import contextlib
import json
import sys
from types import ModuleType
from typing import Any

import torch
from tqdm import tqdm

from mxfp4_mm.cli import options
from mxfp4_mm.cli.entry import (
    ENTRY_ERRORS,
    cloned,
    describe_error,
    input_for,
    load_entry,
    plan_of,
    poisoned_allocations,
)
from mxfp4_mm.cli.machine import describe_versions, require_gpu, software_versions
from mxfp4_mm.cli.tables import failure_list, markdown_table, shape_label
from mxfp4_mm.emulator import emulate
from mxfp4_mm.leaderboard.configs import Shape
from mxfp4_mm.leaderboard.reference import compare, ref_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_submission(parser)
    options.add_shapes(parser, "tests", "ranked")
    targets = "gfx950 is the emulator, and cpu the plain torch path (default: gpu if there is one, else gfx950)"
    parser.add_argument("--target", choices=("gpu", "gfx950", "cpu"), help=targets)


def check_shape(entry: ModuleType, target: str, arch: str, shape: Shape) -> dict[str, Any]:
    data = input_for(shape, "cuda" if target == "gpu" else "cpu")
    expected = ref_kernel(data)
    row: dict[str, Any] = {"shape": list(shape), "kernel": None, "max_error": None}
    try:
        row["kernel"] = plan_of(entry, arch, shape)
        with poisoned_allocations(), contextlib.ExitStack() as stack:
            launches = stack.enter_context(emulate()) if target == "gfx950" else []
            output = entry.custom_kernel(cloned(data))
        row["kernel"] = row["kernel"] or " + ".join(launch.name for launch in launches) or None
        row["passed"], row["message"] = compare(output, expected)
        if isinstance(output, torch.Tensor) and output.shape == expected.shape and output.numel():
            error = (output.to(expected.device, torch.float32) - expected.float()).abs().max()
            row["max_error"] = error.item() if error.isfinite() else None
        if row["passed"] and target == "gfx950" and expected.numel() and not launches:
            row["passed"], row["message"] = False, "no Triton kernel was launched, so nothing ran on the emulator"
    except ENTRY_ERRORS as error:
        row["passed"], row["message"] = False, describe_error(error)
    return row


def render(report: dict[str, Any]) -> str:
    rows = report["shapes"]
    cells = [
        [
            shape_label(row["shape"]),
            row["kernel"],
            None if row["max_error"] is None else f"{row['max_error']:.3g}",
            "pass" if row["passed"] else "FAIL",
        ]
        for row in rows
    ]
    parts = [
        f"`{report['file']}` on {report['ran_on']}; {describe_versions(report['versions'])}.",
        markdown_table(["M,N,K", "kernel", "largest error", "verdict"], cells, text_columns=2),
        failure_list((row["shape"], row["message"]) for row in rows if not row["passed"]),
        f"{sum(row['passed'] for row in rows)} of {len(rows)} shapes pass.",
    ]
    return "\n\n".join(filter(None, parts))


def run(args: argparse.Namespace) -> int:
    target = args.target or ("gpu" if torch.cuda.is_available() else "gfx950")
    arch = require_gpu() if target == "gpu" else target
    if target == "gpu":
        ran_on = f"{torch.cuda.get_device_name()} ({arch})"
    else:
        ran_on = "the gfx950 emulator (MI355X machine code, run on the CPU)" if target == "gfx950" else "the CPU"
    with contextlib.redirect_stdout(sys.stderr):
        entry = load_entry(args.file)
        shapes = tqdm(options.chosen_shapes(args, allow_empty=True), "check", unit="shape", leave=False, disable=None)
        rows = [check_shape(entry, target, arch, shape) for shape in shapes]
    passed = all(row["passed"] for row in rows)
    report = {"file": args.file.name, "target": target, "ran_on": ran_on, "versions": software_versions()}
    report |= {"passed": passed, "shapes": rows}
    print(json.dumps(report, indent=1) if args.json else render(report))
    return not passed
