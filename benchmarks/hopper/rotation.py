"""Times 4-bit `linear` with a rotation, over its time without one, on the models and sweep shapes. Writes JSON."""

import argparse
import json
import statistics
from functools import partial
from typing import Any

import torch

import mxfp4_mm
from mxfp4_mm.cli.benchmark.dense import PEER_TOLERANCE, Inputs
from mxfp4_mm.cli.benchmark.race import check_norm
from mxfp4_mm.cli.benchmark.rehearsal import add_jobs, rehearse
from mxfp4_mm.cli.machine import software_versions
from mxfp4_mm.cli.options import SHAPE_SETS
from mxfp4_mm.cli.timing import Call, device_times
from mxfp4_mm.leaderboard import reference
from mxfp4_mm.leaderboard.configs import Shape
from mxfp4_mm.nn.rotation import SMALL_SIZES

SETS = ("models", "sweep")


def orthogonal(size: int, device: str) -> torch.Tensor:
    """It is not symmetric, and takes all of float32's bits."""
    normal = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    rotation: torch.Tensor = torch.linalg.qr(normal)[0].contiguous().to(device)
    return rotation


def both_calls(x: torch.Tensor, packed: mxfp4_mm.PackedWeight, rotation: torch.Tensor) -> dict[str, Call]:
    call = partial(mxfp4_mm.linear, x, packed, activation_bits=4)
    return {"plain": call, "rotated": partial(call, rotation=rotation)}


def compile_calls(shape: Shape, size: int, device: str) -> None:
    """On zeros, which need no quantizing."""
    (m, n, k), zeros = shape, partial(torch.zeros, dtype=torch.uint8, device=device)
    x, packed = zeros(m, k, dtype=torch.bfloat16), mxfp4_mm.pack(zeros(n, k // 2), zeros(n, k // 32))
    for call in both_calls(x, packed, orthogonal(size, device)).values():
        call()


def checked_calls(shape: Shape, size: int, device: str) -> dict[str, Call]:
    """The rotated result gets a bound on its whole error, as a sum in float32 can tip the rounding of an input."""
    inputs, rotation = Inputs(shape, 4, "sm90", device), orthogonal(size, device)
    calls: dict[str, Any] = both_calls(inputs.a, inputs.weight.packed, rotation)
    inputs.check_ours(calls["plain"]())
    rotated = (inputs.a.double().view(-1, size) @ rotation.double()).view_as(inputs.a).bfloat16()
    expected = reference.dequantize(*reference.quantize(rotated)) @ inputs.weight.exact.T
    check_norm(calls["rotated"](), expected, PEER_TOLERANCE)
    return calls


def measure(shape: Shape, size: int, repeats: int) -> dict[str, Any]:
    times = device_times(checked_calls(shape, size, "cuda"), repeats)
    rounded = {name: round(time, 2) for name, time in times.items()}
    return {"shape": shape, "us": rounded, "ratio": round(times["rotated"] / times["plain"], 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, choices=SMALL_SIZES, default=32, help="of the rotation's blocks")
    parser.add_argument("--repeats", type=int, default=20)
    add_jobs(parser)
    options = parser.parse_args()
    every = {shape for name in SETS for shape in SHAPE_SETS[name]}
    shapes = sorted((shape for shape in every if shape[2] % options.size == 0), key=lambda shape: shape[::-1])
    if faults := rehearse([[partial(compile_calls, shape, options.size, "cuda")] for shape in shapes], options.jobs):
        parser.exit(1, "".join(f"{step}: {reason}\n" for step, reason in faults.items()))
    rows = [measure(shape, options.size, options.repeats) for shape in shapes]
    groups = {"all": every} | {name: set(SHAPE_SETS[name]) for name in SETS}
    means = {
        name: round(statistics.geometric_mean(row["ratio"] for row in rows if row["shape"] in group), 4)
        for name, group in groups.items()
    }
    report = {"device": torch.cuda.get_device_name(), "versions": software_versions(), "size": options.size}
    print(
        json.dumps(report | {"rows": rows, "left_out": sorted(every - set(shapes)), "geometric_mean": means}, indent=1)
    )


if __name__ == "__main__":
    main()
