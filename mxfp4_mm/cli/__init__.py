"""The mxfp4-mm command. Results go to stdout, and progress and errors to stderr."""

import argparse
import sys
from collections.abc import Sequence

from mxfp4_mm.cli import bench, check, inspect, tune
from mxfp4_mm.cli.options import UsageError

COMMANDS = {"check": check, "inspect": inspect, "bench": bench, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mxfp4-mm", description="Check, inspect, time and tune MXFP4 GEMM kernels.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    try:
        return int(COMMANDS[args.command].run(args))
    except UsageError as error:
        print(f"mxfp4-mm {args.command}: {error}", file=sys.stderr)
        return 2
