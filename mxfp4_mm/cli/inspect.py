"""Count what the gfx950 kernels of a submission or a layer of experts do on the emulator, and estimate their time."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm
from triton import knobs

from mxfp4_mm.cli import activations, inspect_experts, options
from mxfp4_mm.cli.entry import ENTRY_ERRORS, describe_error, input_for
from mxfp4_mm.cli.inspect_report import COSTS, COUNTS, label, render, render_comparison
from mxfp4_mm.cli.tables import shape_label
from mxfp4_mm.emulator import LaunchReport, emulate, estimate_call
from mxfp4_mm.emulator.timing.machine import ERROR
from mxfp4_mm.emulator.timing.report import costs_of
from mxfp4_mm.emulator.torch_kernels import TorchKernels
from mxfp4_mm.leaderboard.configs import Shape

FIELDS = ("name", *COUNTS, *COSTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_submission(parser)
    parser.add_argument("other", nargs="?", type=Path, help="a second such file, to set beside the first")
    options.add_shapes(parser, "ranked", other_sets=("experts",))
    options.add_activation_bits(parser, default=None)
    inspect_experts.add_arguments(parser)
    parser.add_argument("--lines", action="store_true", help="also print the costs of each source line")
    parser.add_argument("--asm", action="store_true", help="also print each kernel's assembly")


def _kernel(launch: LaunchReport, args: argparse.Namespace) -> dict[str, Any]:
    kernel = {field: getattr(launch, field) for field in FIELDS}
    if args.lines:
        costs = costs_of(launch)
        kernel["lines"] = [dataclasses.asdict(line) for line in costs.lines()]
        kernel["estimated_savings_us"] = costs.estimate.savings
        kernel["mfmas_behind_loads"] = min((wait.mfmas for wait in costs.loop_waits), default=None)
    return kernel | ({"asm": launch.asm} if args.asm else {})


def _inspect_call(call: Callable[[], object], what: str, where: str, args: argparse.Namespace) -> dict[str, Any]:
    """Every launch's counts under "kernels". At the top level: the multiplying one's, and the call's time."""
    try:
        with emulate() as launches, TorchKernels() as left_out:
            call()
    except ENTRY_ERRORS as error:
        raise options.UsageError(f"{what} failed on {where}: {describe_error(error)}") from error
    if not launches:
        raise options.UsageError(f"{what} launched no Triton kernel on {where}")
    main = max(launches, key=lambda launch: ("v_mfma" in launch.asm, launch.instructions))
    return {
        "launches": len(launches) + len(left_out.names),
        "torch_kernels": left_out.names,
        **{field: getattr(main, field) for field in FIELDS},
        "estimated_us": estimate_call(launches),
        "estimate_error": ERROR,
        "kernels": [_kernel(launch, args) for launch in launches],
    }


def inspect_shape(entry: ModuleType, shape: Shape, args: argparse.Namespace) -> dict[str, Any]:
    data = input_for(shape, "cpu")
    where = f"{shape_label(shape)}{f' in {entry.__file__}' if args.other else ''}"
    costs = _inspect_call(lambda: entry.custom_kernel(data), "custom_kernel", where, args)
    plan = activations.plan_of(entry, "gfx950", shape)
    return {"shape": list(shape), "activation_bits": args.activation_bits or 4, "plan": plan, **costs}


def _inspect_layer(case: inspect_experts.Case, args: argparse.Namespace) -> dict[str, Any]:
    description = case.description()
    return description | _inspect_call(case.call(), "MXFP4Experts", label(description), args)


@contextlib.contextmanager
def _own_imports(path: Path) -> Iterator[None]:
    """Forgets the modules that an entry found beside it, since the other entry may have its own of the same names."""
    search_path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        sys.path[:] = search_path
        for name in set(sys.modules) - known:
            beside = path.absolute().parent / name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file == beside.with_suffix(".py") or file.is_relative_to(beside):
                del sys.modules[name]


def _inspect_file(path: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    with _own_imports(path) if args.other else contextlib.nullcontext():
        entry = activations.load_entry(path, args.activation_bits or 4)
        shapes = tqdm(options.chosen_shapes(args), path.name, unit="shape", leave=False, disable=None)
        return [{"file": str(path), **inspect_shape(entry, shape, args)} for shape in shapes]


def run(args: argparse.Namespace) -> int:
    cases = inspect_experts.chosen_cases(args)
    if cases and (args.other or args.file != options.LEADERBOARD / "submission.py"):
        raise options.UsageError(f"{args.other or args.file} cannot be used: a custom_kernel has no experts")
    has_shapes = not cases or args.shape or set(args.sets or ()) - {"experts"}
    # An entry must meet the emulator already when it is imported.
    with emulate(as_cuda=True), contextlib.redirect_stdout(sys.stderr), knobs.compilation.scope():
        if args.lines:  # A cached kernel names the file that it was first compiled from, which may be another copy.
            knobs.compilation.always_compile = True
        first = _inspect_file(args.file, args) if has_shapes else []
        second = _inspect_file(args.other, args) if args.other else []
        layers = [_inspect_layer(case, args) for case in tqdm(cases, "experts", leave=False, disable=None)]
    if args.json:
        print(json.dumps(first + second + layers, indent=1))
    else:
        print(render_comparison(first, second) if second else render(first, layers))
    return 0
