"""The mma backend's plans compile for each NVIDIA GPU that takes them, fit it, and do not spill. No GPU is needed."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
from cases import A100
from triton import knobs
from triton.backends.compiler import GPUTarget

from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.nvidia.costs import clocks
from mxfp4_mm.backends.nvidia.plans import HEIGHTS, MMA_BACKEND, tiles_of
from mxfp4_mm.runtime.problem import Gpu, Problem

# With NVIDIA's published sizes, clocks and bandwidths.
GPUS = [
    A100,
    Gpu("sm86", 82, False, 99 * 1024, 6.7),  # RTX 3090
    Gpu("sm89", 128, False, 99 * 1024, 3.1),  # RTX 4090
    Gpu("sm100", 148, False, 227 * 1024, 26.5),  # B200
    Gpu("sm120", 170, False, 99 * 1024, 4.4),  # RTX 5090
]
ROUTES = {"dense": {}, "gate_up": {"experts": 32, "top_k": 4, "gate": (7.0, 1.702, 1.0)}, "down": {"experts": 32}}


MODES = [(dtype, route) for route in ROUTES for dtype in (torch.bfloat16, torch.float16)]
# Every split of K shares a variant, and A that is rounded first has 16 bits.
PLANS = [
    (gpu, replace(plan, fused=bits != 16), bits)
    for gpu in GPUS
    for height in HEIGHTS
    for plan in tiles_of(height, gpu.shared_bytes)
    for bits in ((4, 8, 16) if height <= 16 else (16,))
]


def variants():
    """Each plan of each GPU in one of the modes, which take turns, and with --slow in all."""
    for index, (gpu, plan, bits) in enumerate(PLANS):
        for place, (dtype, route) in enumerate(MODES):
            marks = [pytest.mark.slow] * (place != (index + index // len(MODES)) % len(MODES))
            yield pytest.param(
                gpu, plan, bits, dtype, route, id=f"{gpu.arch} {plan} {bits} {dtype} {route}", marks=marks
            )


@pytest.mark.parametrize(("gpu", "plan", "bits", "dtype", "route"), list(variants()))
def test_every_tile_compiles_fits_and_does_not_spill(compile_for, tmp_path, gpu, plan, bits, dtype, route):
    problem = Problem(400, 5760, 2880, gpu, dtype, has_bias=True, activation_bits=bits, **ROUTES[route])
    (compiled,) = compile_for(GPUTarget("cuda", int(gpu.arch[2:]), 32), plan, problem)
    assert "mma.sync" in compiled.asm["ptx"] and compiled.metadata.shared <= gpu.shared_bytes
    (tmp_path / "mma.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", "mma.cubin"], cwd=tmp_path, text=True)
    assert re.search(r"STACK:(\d+)", usage)[1] == "0"


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_the_launch_that_rounds_a_also_prefetches(compile_for, gpu):
    problem = Problem(17, 4096, 4096, gpu, activation_bits=8)
    rounding, *_ = compile_for(GPUTarget("cuda", int(gpu.arch[2:]), 32), MMA_BACKEND.choose(problem), problem)
    assert rounding.asm["ptx"].count("prefetch.global.L2") == 2


def test_each_gpu_gets_its_backend():
    owners = {arch: backend_for(arch).plans[0].kernel for arch in ("sm75", "sm80", "sm89", "sm121", "gfx942")}
    assert owners == {"sm75": "portable", "sm80": "mma", "sm89": "mma", "sm121": "mma", "gfx942": "portable"}


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4096, 4096), (28672, 4096), (7168, 18432)])
def test_few_rows_fill_the_gpu_and_a_row_more_never_costs_much_more(gpu, n, k):
    problems = [Problem(m, n, k, gpu, activation_bits=16) for m in range(1, 65)]
    plans = [MMA_BACKEND.choose(problem) for problem in problems]
    times = torch.tensor([clocks(plan, problem) for plan, problem in zip(plans, problems, strict=True)])
    assert (times[1:] / times[:-1]).max() < 2
    across, splits = plans[0].prepare(problems[0]).steps[0].grid
    assert across * splits >= min(gpu.processors / 2, n // 32)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_experts_never_take_torchs_matmul_and_share_one_sort(gpu):
    for tokens in (1, 2, 9, 100, 512, 8192):
        gate_up = Problem(4 * tokens, 5760, 2880, gpu, activation_bits=8, **ROUTES["gate_up"])
        plans = [MMA_BACKEND.choose(each) for each in (gate_up, gate_up._replace(n=2880, top_k=1, gate=None))]
        assert [(plan.kernel, plan.block_m, plan.split_k) for plan in plans] == 2 * [("mma", plans[0].block_m, 1)]
