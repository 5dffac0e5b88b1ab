"""Count what a submission's gfx950 kernels do, by running them on the emulator."""

import argparse
import contextlib
import json
import sys
from types import ModuleType
from typing import Any

from tqdm import tqdm

from mxfp4_mm.cli import options
from mxfp4_mm.cli.entry import ENTRY_ERRORS, describe_error, input_for, load_entry, plan_of
from mxfp4_mm.cli.tables import markdown_table, shape_label
from mxfp4_mm.emulator import emulate
from mxfp4_mm.leaderboard.configs import Shape

# A LaunchReport's field: its heading.
COUNTS = {
    "workgroups": "workgroups",
    "waves": "waves",
    "vgprs": "VGPRs",
    "lds_bytes": "LDS bytes",
    "spills": "spills",
    "code_bytes": "code bytes",
    "instructions": "instructions",
    "instructions_per_wave": "a wave",
    "barriers_per_wave": "barriers",
    "round_trips": "round trips",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_submission(parser)
    options.add_shapes(parser, "ranked")
    parser.add_argument("--asm", action="store_true", help="also print each kernel's assembly")


def inspect_shape(entry: ModuleType, shape: Shape, asm: bool) -> dict[str, Any]:
    """Every launch's counts under "kernels", and at the top level those of the one that multiplies."""
    data = input_for(shape, "cpu")
    try:
        with emulate() as launches:
            entry.custom_kernel(data)
    except ENTRY_ERRORS as error:
        raise options.UsageError(f"custom_kernel failed on {shape_label(shape)}: {describe_error(error)}") from error
    if not launches:
        raise options.UsageError(f"custom_kernel launched no Triton kernel on {shape_label(shape)}")
    main = max(launches, key=lambda launch: ("v_mfma" in launch.asm, launch.instructions))
    fields = ("name", *COUNTS, "asm") if asm else ("name", *COUNTS)
    return {
        "shape": list(shape),
        "plan": plan_of(entry, "gfx950", shape),
        "launches": len(launches),
        **{field: getattr(main, field) for field in ("name", *COUNTS)},
        "kernels": [{field: getattr(launch, field) for field in fields} for launch in launches],
    }


def render(rows: list[dict[str, Any]]) -> str:
    kernels = [(shape_label(row["shape"]), kernel) for row in rows for kernel in row["kernels"]]
    plans = [[shape_label(row["shape"]), row["plan"], row["launches"]] for row in rows]
    counts = [[label, kernel["name"], *(kernel[field] for field in COUNTS)] for label, kernel in kernels]
    parts = [
        markdown_table(["M,N,K", "plan", "launches"], plans, text_columns=2),
        markdown_table(["M,N,K", "kernel", *COUNTS.values()], counts, text_columns=2),
        "Counts from the gfx950 emulator. Instructions are those executed: by all waves, then by one. Barriers and "
        "dependent round trips to global memory are a wave's too.",
        *(f"; {label}: {kernel['name']}\n{kernel['asm']}" for label, kernel in kernels if "asm" in kernel),
    ]
    return "\n\n".join(parts)


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        entry = load_entry(args.file)
        shapes = tqdm(options.chosen_shapes(args), "inspect", unit="shape", leave=False, disable=None)
        rows = [inspect_shape(entry, shape, args.asm) for shape in shapes]
    print(json.dumps(rows, indent=1) if args.json else render(rows))
    return 0
