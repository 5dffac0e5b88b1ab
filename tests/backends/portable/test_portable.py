"""The portable kernel compiles for GPUs with no FP4 hardware, and fits their shared memory."""

from types import SimpleNamespace

import pytest
import torch
from cases import A100
from triton.backends.compiler import GPUTarget

from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.common.experts_sort import sort_schedule
from mxfp4_mm.backends.common.experts_sum import sum_launch
from mxfp4_mm.backends.portable.plans import portable_heuristic
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, Scratch

# Each with the least shared memory that a workgroup has on any GPU of its family.
TARGETS = [
    (GPUTarget("cuda", 80, 32), 99 * 1024),
    (GPUTarget("cuda", 90, 32), 227 * 1024),
    (GPUTarget("hip", "gfx942", 64), 64 * 1024),
]


@pytest.mark.parametrize(("target", "shared_bytes"), TARGETS, ids=lambda value: str(getattr(value, "arch", "")))
@pytest.mark.parametrize("m", [5, 300])
def test_the_portable_kernel_compiles(compile_for, target, shared_bytes, m):
    problem = Problem(m, 100, 1440, A100, has_bias=True)
    for compiled in compile_for(target, portable_heuristic(problem), problem):
        assert compiled.kernel and compiled.metadata.shared <= shared_bytes


@pytest.mark.parametrize(("target", "shared_bytes"), TARGETS, ids=lambda value: str(getattr(value, "arch", "")))
@pytest.mark.parametrize(
    ("tokens", "bits", "dtype"),
    [
        (1, 8, torch.bfloat16),
        pytest.param(12, 4, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(200, 16, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(2000, 16, torch.float16, marks=pytest.mark.slow),
    ],
)
def test_a_mixture_of_experts_compiles(compile_for, target, shared_bytes, tokens, bits, dtype):
    gpu = A100._replace(arch=f"sm{target.arch}" if target.backend == "cuda" else target.arch)
    problem = Problem(tokens * 4, 1440, 1440, gpu, dtype, None, True, bits, experts=8, top_k=4, gate=(7, 1.7, 1))
    routing = Scratch("ids", (), torch.int64), Scratch("weights", (), torch.float32), Scratch("results", (), dtype)
    plan = backend_for("portable").choose(problem)
    schedule = sort_schedule(problem, {plan.block_m: ""}).then(plan.prepare(problem))
    schedule = schedule.then(Schedule((sum_launch(problem, 4),), routing))
    for compiled in compile_for(target, SimpleNamespace(prepare=lambda _: schedule), problem):
        assert compiled.kernel and compiled.metadata.shared <= shared_bytes
