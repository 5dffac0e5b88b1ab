"""Convert a 16-bit transformers model to an MXFP4 checkpoint."""

import argparse
import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mxfp4_mm.cli.options import UsageError, add_activation_bits
from mxfp4_mm.cli.tables import markdown_table

if TYPE_CHECKING:
    from mxfp4_mm.integrations.converter.job import Report

LABELS = {"original": "Original", "rounded": "Rounded to nearest", "calibrated": "Calibrated"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model's name on the hub, or its folder")
    parser.add_argument("destination", metavar="DST", type=Path, help="the folder to make")
    add_activation_bits(parser, default=16)
    calibration = "varied text to calibrate on: plain, or JSON Lines with text or messages (default: round to nearest)"
    parser.add_argument("--calibration", type=Path, metavar="FILE", help=calibration)
    for option, purpose in (("--skip", "layers to leave"), ("--include", "towers or projectors to convert")):
        parser.add_argument(option, action="append", default=[], metavar="NAME", help=f"{purpose}; may be repeated")


def run(args: argparse.Namespace) -> int:
    try:
        from mxfp4_mm.integrations.converter.job import convert_checkpoint
    except ModuleNotFoundError as error:
        raise UsageError(f"it needs transformers: pip install 'mxfp4-mm[transformers]' ({error})") from error
    try:
        with unwinding_when_stopped(), contextlib.redirect_stdout(sys.stderr):  # llm-compressor logs there.
            options = args.activation_bits, args.skip, args.include, args.calibration
            report = convert_checkpoint(args.source, args.destination, *options)
    except ValueError as error:
        raise UsageError(" ".join(str(error).split())) from error
    print(as_json(report) if args.json else as_markdown(report, args))
    return 0


@contextlib.contextmanager
def unwinding_when_stopped() -> Iterator[None]:
    """By default these signals end Python at once, which would leave the unfinished folder. nohup's choice stays."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]

    def stop(number: int, _: object) -> None:
        for each in numbers:  # A second signal would cut the removal short.
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def as_json(report: "Report") -> str:
    quality = {name: each._asdict() for name, each in report.quality.items()}
    return json.dumps({**vars(report.layers), "bytes": report.nbytes, "quality": quality}, indent=2)


def as_markdown(report: "Report", args: argparse.Namespace) -> str:
    size = f"{report.nbytes / 1e6:,.1f} MB of tensors, for {args.activation_bits}-bit activations"
    paragraphs = [str(report.layers), f"Wrote {args.destination}: {size}."]
    if report.quality:
        rows = [(LABELS[name], f"{kl:.3f}", f"{perplexity:.2f}") for name, (kl, perplexity) in report.quality.items()]
        paragraphs += [
            f"Calibrated on {report.calibration_tokens:,} tokens, and measured on {report.held_tokens:,} others:",
            markdown_table(("Weights", "KL divergence", "Perplexity"), rows),
        ]
    return "\n\n".join(paragraphs)
