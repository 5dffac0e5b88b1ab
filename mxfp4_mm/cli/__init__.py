"""The mxfp4-mm command. Results go to stdout, and progress and errors to stderr."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from mxfp4_mm.cli import bench, check, convert, inspect, tune
from mxfp4_mm.cli.entry import why_it_could_not_run
from mxfp4_mm.cli.options import UsageError

COMMANDS = {"check": check, "inspect": inspect, "bench": bench, "tune": tune, "convert": convert}


def main(argv: Sequence[str] | None = None) -> int:
    purpose = "Check, inspect, time and tune MXFP4 GEMM kernels, and convert models to MXFP4."
    parser = argparse.ArgumentParser(prog="mxfp4-mm", description=purpose)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    try:
        status = int(COMMANDS[args.command].run(args))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if reason := str(error) if isinstance(error, UsageError) else why_it_could_not_run(error):
            print(f"mxfp4-mm {args.command}: {reason}", file=sys.stderr)
        else:
            traceback.print_exc()  # A fault of ours. Left to Python it would exit with 1, "a result was wrong".
        _drop_unwritable_output()
        return 2


def _drop_unwritable_output() -> None:
    """Python flushes stdout as it exits. If that failed again, it would print a second error and exit with 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
