"""Hopper's plans and their code, with no GPU."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import H100
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from mxfp4_mm.backends.common.experts_schedule import experts_schedule
from mxfp4_mm.backends.common.experts_sort import most_tiles
from mxfp4_mm.backends.hopper.costs import estimate
from mxfp4_mm.backends.hopper.lanes import HopperLanesPlan
from mxfp4_mm.backends.hopper.plans import HOPPER_BACKEND
from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.problem import Problem

TYPES = {4: "e5m2.e5m2", 8: "e5m2.e4m3", 16: "bf16.bf16"}
HOPPER = GPUTarget("cuda", 90, 32)
WEIGHTS = [(8192, 8192), (7168, 18432), (5120, 2880), (28672, 4096), (2112, 7168), (2880, 512), (512, 4096), (17, 32)]


def experts_gemm(tokens, bits, first):
    """One of the two of gpt-oss-20b's layer."""
    down = Problem(4 * tokens, 2880, 2880, H100, has_bias=True, activation_bits=bits, experts=32, follows_gemm=True)
    return down._replace(n=5760, top_k=4, gate=(7.0, 1.702, 1.0), follows_gemm=False) if first else down


QUICK_PROBLEMS = [
    Problem(4, 2880, 512, H100),
    Problem(16, 2112, 7168, H100),
    Problem(4096, 8192, 8192, H100),
    Problem(1024, 4096, 4096, H100, strides=(1, 1024)),
    Problem(640, 4608, 7168, H100),
    Problem(1, 5120, 2880, H100, activation_bits=8),
    Problem(300, 5124, 2880, H100, activation_bits=8),
    Problem(4096, 4096, 4096, H100, activation_bits=16),
    Problem(4096, 4096, 4096, H100, torch.float16, activation_bits=16),
    experts_gemm(8, 16, first=False),
    experts_gemm(512, 8, first=True),
]
EXPERTS_PROBLEMS = [
    pytest.param(experts_gemm(tokens, bits, first), marks=pytest.mark.slow)
    for tokens in (2, 8, 12, 32, 128, 512, 1024, 8192)
    for bits in (4, 8, 16)
    for first in (True, False)
]


def name_of(problem):
    return "-".join(map(str, (*problem.shape, problem.activation_bits, problem.dtype)))


@pytest.mark.parametrize("problem", QUICK_PROBLEMS + EXPERTS_PROBLEMS, ids=name_of)
def test_plans_compile_to_pipelined_mmas_without_spills(compile_for, tmp_path, problem):
    """The very tallest tiles keep a few values in local memory, but not in the loop over a stage."""
    plan = HOPPER_BACKEND.choose(problem)
    main = compile_for(HOPPER, plan, problem)[-1]
    types = "bf16.bf16" if plan.kernel == "hopper_lanes" else TYPES[problem.activation_bits]
    types = "f16.f16" if problem.dtype == torch.float16 else types
    assert re.search(rf"(mma\.sync|wgmma\.mma_async).*\.{types}", main.asm["ptx"])
    assert main.metadata.shared <= 227 * 1024
    (tmp_path / "main.ptx").write_text(main.asm["ptx"])
    command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "main.ptx", "-o", "main.cubin"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    tallest = not problem.experts and plan.block_m > (192 if problem.activation_bits == 16 else 176)
    assert (tallest or " 0 bytes spill stores" in log) and "Performance Loss" not in log
    command = [knobs.nvidia.cuobjdump.path, "-sass", "main.cubin"]
    sass = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "MMA" in sass and not re.search(r"LDGSTS.*desc\[UR1\]", sass), "ptxas has lost a cp.async's cache policy"
    assert not re.search("LDL|STL|R2UR", "".join(sass.split("GMMA")[1:8]))


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(("n", "k"), WEIGHTS)
def test_any_m_needs_at_most_16_variants(bits, n, k):
    variants = set()
    for m in range(1, 8193):
        problem = Problem(m, n, k, H100, activation_bits=bits)
        for kernel, grid, _, arguments in HOPPER_BACKEND.choose(problem).prepare(problem).steps:
            assert min(grid) >= 1
            compiled = [item for item in arguments.items() if item[0] not in kernel.do_not_specialize]
            variants.add((kernel.__name__, *compiled))
    assert 2 <= len(variants) <= 16


@pytest.mark.parametrize(("n", "k"), WEIGHTS[:5])
def test_by_the_estimate_a_row_more_never_costs_much_more(n, k):
    problems = [Problem(m, n, k, H100, activation_bits=8) for m in range(8, 8193, 8)]
    times = np.array([estimate(HOPPER_BACKEND.choose(each), each, np.array([each.m]))[0] for each in problems])
    assert (times[1:] / times[:-1]).max() < 1.4


def test_layers_of_any_size_share_their_kernels():
    plan = HopperWgmmaPlan(block_m=128)
    first, second = (plan.prepare(Problem(300, n, k, H100)).steps[1] for n, k in WEIGHTS[:2])
    differing = {name for name in first.arguments if first.arguments[name] != second.arguments[name]}
    assert set() < differing <= set(first.kernel.do_not_specialize)


@pytest.mark.parametrize("shape", [*RANKED_SHAPES, (1, 16, 64), (4096, 8192, 8192)], ids=str)
def test_the_tuner_has_candidates_that_fit_a_grid(shape):
    problem = Problem(*shape, H100)
    plans = HOPPER_BACKEND.contenders(problem)
    assert 3 <= len(plans) <= 40
    assert all(min(launch.grid) >= 1 for plan in plans for launch in plan.prepare(problem).steps)


def test_tiles_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="'interleave' of the hopper_wgmma kernel"):
        HopperWgmmaPlan(block_m=16, interleave=2)
    with pytest.raises(ValueError, match="'stream_k' of the hopper_wgmma kernel"):
        HopperWgmmaPlan(block_m=16, fused=True, stream_k=True)
    with pytest.raises(ValueError, match="'share' of the hopper_lanes kernel"):
        HopperLanesPlan(block_m=16, block_n=16, warps=8, share=2)
    with pytest.raises(ValueError, match="does not fit in an SM with K = 65536"):
        HopperWgmmaPlan(block_m=16, fused=True).prepare(Problem(16, 128, 65536, H100))
    with pytest.raises(ValueError, match="does not fit in an SM with K = 4096 and 8-bit"):
        HopperWgmmaPlan(block_m=256).prepare(Problem(256, 128, 4096, H100, activation_bits=8))
    with pytest.raises(ValueError, match="takes one weight and 4-bit activations"):
        HopperLanesPlan(block_m=8, block_n=16).prepare(Problem(1, 128, 128, H100, activation_bits=16))


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(("experts", "n", "k"), [(32, 5760, 2880), (1024, 64, 32), (8, 4096, 14336), (1, 512, 65536)])
def test_experts_have_a_plan_whose_padding_grows_with_the_pairs(bits, experts, n, k):
    for m in (1, 2, 5, 16, 100, 513, 4000, 40000, 300000):
        problem = Problem(m, n, k, H100, activation_bits=bits, experts=experts)
        plan = HOPPER_BACKEND.choose(problem)
        assert min(plan.prepare(problem).steps[-1].grid) >= 1
        assert most_tiles(m, experts, plan.block_m) * plan.block_m <= 33 * m + 128


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (2, 4)])
def test_one_token_needs_no_sort(tokens, launches):
    gate_up = Problem(4 * tokens, 5760, 2880, H100, activation_bits=16, experts=32, top_k=4, gate=(7.0, 1.7, 1.0))
    down = gate_up._replace(n=2880, top_k=1, gate=None, follows_gemm=True)
    gemms = {name: Gemm(each, HOPPER_BACKEND.choose(each)) for name, each in (("gate_up", gate_up), ("down", down))}
    steps = experts_schedule(gemms, 4).steps
    assert [step.arguments["launch_pdl"] for step in steps] == [False] + [True] * (launches - 1)


def test_a_kernels_key_in_tritons_cache_is_the_same_whichever_runs_first():
    code = (
        "import mxfp4_mm.backends.hopper.plans; from mxfp4_mm.backends.hopper import lanes, wgmma;"
        "kernels = [lanes.hopper_lanes_gemm, wgmma.hopper_wgmma_gemm, wgmma.hopper_quantize];"
        "print(sorted(kernel.cache_key for kernel in kernels[::{}]))"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code.format(order)]) for order in (1, -1)]
    assert runs[0] == runs[1]
