"""Times the wgmma kernel's plans over M, N and K, for `fit`. Writes CSV."""

import csv
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, fields
from functools import partial

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import mxfp4_mm
from mxfp4_mm.backends.hopper.plans import fitting_plans
from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan
from mxfp4_mm.cli.timing import device_times
from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.nn.compilers import compiler_for
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Gpu, Operands, Problem
from mxfp4_mm.runtime.schedule import Launch
from mxfp4_mm.runtime.variants import compile_variant

H100, REPEATS = Gpu("sm90", 132), 5
# None is a weight of the benchmark's sets. A plan that keeps A resident is compiled for each K, so two serve it.
WEIGHTS = ((2560, 4096), (12288, 4096), (6144, 2048), (5120, 9216), (24576, 2048))
RESIDENT_K = {4: (4096,), 8: (2048,), 16: (2048, 4096)}
Trial = tuple[HopperWgmmaPlan, int]  # with its M


def row_counts(plan: HopperWgmmaPlan, resident: bool) -> tuple[int, ...]:
    rows = plan.block_m
    if resident:
        return rows // 8, rows
    return (rows, 3 * rows) if plan.splits or rows < 96 else (rows, 3 * rows - 8, 14 * rows)


def trials(problem: Problem) -> Iterator[Trial]:
    """Of the taller tiles, every other height."""
    bits = problem.activation_bits
    for plan in fitting_plans(problem):
        resident = plan.source(bits) == "resident"
        if (plan.block_m < 80 or plan.block_m % 16 == 0) and (not resident or problem.k in RESIDENT_K[bits]):
            yield from ((plan, m) for m in row_counts(plan, resident))


def compile_plan(plan: HopperWgmmaPlan, problem: Problem) -> None:
    driver.set_active(compiler_for(GPUTarget("cuda", 90, 32)))
    types = {"a": (torch.bfloat16, True), "out": (torch.bfloat16, True), "bias": None}
    for step in plan.prepare(problem).steps:
        assert isinstance(step, Launch)
        compile_variant(
            step.kernel, tuple(types.get(name, (torch.uint8, True)) for name in step.tensors), step.arguments
        )


def time_trials(problem: Problem) -> dict[Trial, float]:
    _, n, k = problem.shape
    codes, scales = mxfp4_mm.quantize(torch.randn(n, k, device="cuda") / 50)
    weights, a = (shuffle_codes(codes), shuffle_scales(scales)), torch.randn(4096, k, device="cuda").bfloat16()
    calls = {
        (plan, m): partial(gemm, Operands(a[:m], *weights), n, problem.activation_bits, plan)
        for plan, m in trials(problem)
    }
    return device_times(calls, REPEATS)


def main() -> None:
    problems = [Problem(1, n, k, H100, activation_bits=bits) for bits in RESIDENT_K for n, k in WEIGHTS]
    variants = {
        (plan, each.activation_bits, plan.source(each.activation_bits) == "resident" and each.k): (plan, each)
        for each in problems
        for plan, _ in trials(each)
    }
    with ProcessPoolExecutor() as pool:
        list(pool.map(compile_plan, *zip(*variants.values(), strict=True)))
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["bits", "m", "n", "k", *(field.name for field in fields(HopperWgmmaPlan)), "us"])
    for problem in problems:
        for (plan, m), us in time_trials(problem).items():
            options = map(int, asdict(plan).values())
            table.writerow([problem.activation_bits, m, problem.n, problem.k, *options, f"{us:.2f}"])


if __name__ == "__main__":
    main()
