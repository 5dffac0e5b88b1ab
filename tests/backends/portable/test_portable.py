"""The portable backend compiles for GPUs with no FP4 unit, fits their shared memory, and does not spill on AMD's."""

import re
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from mxfp4_mm.backends.common.experts_sort import sort_schedule
from mxfp4_mm.backends.common.experts_sum import sum_launch
from mxfp4_mm.backends.common.rounding import rounding_schedule
from mxfp4_mm.backends.portable.plans import PORTABLE_BACKEND
from mxfp4_mm.runtime.problem import Gpu, Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch

# Each with the least shared memory that a workgroup has on any GPU of its family.
TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 * 1024),
}
# With 4 and 8 bits, the GEMM is bfloat16's.
MODES = [(4, torch.bfloat16), (16, torch.float16), pytest.param(8, torch.float16, marks=pytest.mark.slow)]
pytestmark = [pytest.mark.parametrize("arch", TARGETS), pytest.mark.parametrize(("bits", "dtype"), MODES, ids=str)]


def check_launches(compile_for, problem, schedule):
    target, shared_bytes = TARGETS[problem.gpu.arch]
    launches = schedule._replace(steps=[step for step in schedule.steps if isinstance(step, Launch)])
    for compiled in compile_for(target, SimpleNamespace(prepare=lambda _: launches), problem):
        assert compiled.kernel and compiled.metadata.shared <= shared_bytes
        if target.backend == "hip":
            assert re.findall(r"\.vgpr_spill_count:\s+(\d+)", compiled.asm["amdgcn"]) == ["0"], compiled.name


@pytest.mark.parametrize("m", [5, 30, 60, 120, 300])
def test_a_dense_call_compiles(compile_for, arch, bits, dtype, m):
    problem = Problem(m, 100, 1440, Gpu(arch, 100), dtype, None, True, bits)
    check_launches(compile_for, problem, PORTABLE_BACKEND.choose(problem).prepare(problem))


@pytest.mark.parametrize("size", [32, *(pytest.param(size, marks=pytest.mark.slow) for size in (16, 64, 128))])
def test_the_launch_that_rotates_compiles(compile_for, arch, bits, dtype, size):
    problem = Problem(5, 100, 1408, Gpu(arch, 100), dtype, None, True, bits, rotation=size)
    check_launches(compile_for, problem, rounding_schedule(problem))


@pytest.mark.parametrize("tokens", [1, 40, 80, 2000])
def test_a_mixture_of_experts_compiles(compile_for, arch, bits, dtype, tokens):
    problem = Problem(tokens * 4, 1440, 1440, Gpu(arch, 100), dtype, None, True, bits, 8, 4, gate=(7, 1.7, 1))
    routing = Scratch("ids", (), torch.int64), Scratch("weights", (), torch.float32), Scratch("results", (), dtype)
    plan = PORTABLE_BACKEND.choose(problem)
    schedule = sort_schedule(problem, {plan.block_m: ""}).then(plan.prepare(problem))
    check_launches(compile_for, problem, schedule.then(Schedule((sum_launch(problem, 4),), routing)))
