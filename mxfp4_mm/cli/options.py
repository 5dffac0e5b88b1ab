"""The arguments that the commands share."""

import argparse
import re
from pathlib import Path

from mxfp4_mm import leaderboard
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES, TEST_SHAPES, Shape

LEADERBOARD = Path(leaderboard.__file__).parent
SWEEP_ROWS = (1, 9, 17, 33, 65, 129, 192, 257, 384, 640, 1024, 2049, 4096)
SHAPE_SETS: dict[str, list[Shape]] = {
    "tests": list(TEST_SHAPES),
    "ranked": list(RANKED_SHAPES),
    "models": [
        (m, n, k) for n, k in ((8192, 8192), (7168, 18432), (5120, 2880), (28672, 4096)) for m in (1, 8, 32, 128)
    ],
    "sweep": [(m, n, k) for n, k in ((4096, 4096), (4608, 7168), (14336, 4096), (8192, 2048)) for m in SWEEP_ROWS],
    "large": [(1024, 8192, 8192), (4096, 8192, 8192)],
}


class UsageError(Exception):
    """The command cannot do what was asked. Shown without a traceback."""


def parse_shape(text: str) -> Shape:
    try:
        m, n, k = map(int, re.split(r"[,xX\u00d7]", text.strip("()[] ")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected three integers, M,N,K or MxNxK, got '{text}'") from None
    if min(m, n, k) < 0 or not n or not k or n % 16 or k % 64:
        raise argparse.ArgumentTypeError(f"need M >= 0, N a positive multiple of 16 and K of 64, got '{text}'")
    if max(m, n, k) >= 2**31:
        raise argparse.ArgumentTypeError(f"M, N and K must each be below 2^31, got '{text}'")
    return m, n, k


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got '{text}'")
    return int(text)


def add_submission(parser: argparse.ArgumentParser) -> None:
    default = LEADERBOARD / "submission.py"
    parser.add_argument("file", nargs="?", type=Path, default=default, help="a file with custom_kernel (default: ours)")


def add_shapes(parser: argparse.ArgumentParser, *default_sets: str, other_sets: tuple[str, ...] = ()) -> None:
    parser.add_argument("--shape", action="append", type=parse_shape, metavar="M,N,K", help="a shape; may be repeated")
    sets = f"a named set of shapes; may be repeated (default: {' and '.join(default_sets)})"
    parser.add_argument("--set", action="append", choices=[*SHAPE_SETS, *other_sets], dest="sets", help=sets)
    parser.set_defaults(default_sets=default_sets)


def add_activation_bits(parser: argparse.ArgumentParser, default: int | None = 4) -> None:
    purpose = f"what A is rounded to (default: {default or '4, and for experts both 16 and 8'})"
    parser.add_argument("--activation-bits", type=int, choices=(4, 8, 16), default=default, help=purpose)


def add_backend(parser: argparse.ArgumentParser) -> None:
    purpose = "run the kernels of other GPUs on this one: mma is for Ampere, Ada and Blackwell (default: its own)"
    parser.add_argument("--backend", choices=("mma", "portable"), help=purpose)


def add_repeats(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--repeats", type=parse_count, default=default, help=f"timed calls of each (default: {default})"
    )


def chosen_sets(args: argparse.Namespace) -> dict[str, list[Shape]]:
    names = args.sets or (() if args.shape else args.default_sets)
    sets = {name: SHAPE_SETS[name] for name in names if name in SHAPE_SETS}
    return sets | ({"given": list(dict.fromkeys(args.shape))} if args.shape else {})


def chosen_shapes(args: argparse.Namespace, allow_empty: bool = False) -> list[Shape]:
    shapes = list(dict.fromkeys(shape for shapes in chosen_sets(args).values() for shape in shapes))
    if not allow_empty and any(m == 0 for m, _, _ in shapes):
        raise UsageError("M must be at least 1: an empty product launches nothing")
    return shapes
