import contextlib
import importlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from cases import GPU_BACKENDS
from hypothesis import settings
from stand_in_hip import build_library, stand_in_hip
from triton.runtime import driver

from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.common.experts_sort import TILE_TENSORS
from mxfp4_mm.emulator import emulate
from mxfp4_mm.handoff import shuffled_gemm
from mxfp4_mm.nn.compilers import compiler_for
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.backend import Backend as PackageBackend
from mxfp4_mm.runtime.schedule import Plan
from mxfp4_mm.runtime.variants import compile_variant

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Importing these hides the GPU from every other test, so they run only when named, as .ci/vllm does.
collect_ignore = [path for path in Path(__file__).parent.glob("integrations/test_vllm*.py") if "gpu" not in path.name]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: pass --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def golden():
    """data/aiter.npz as CPU tensors. An array named x_bf16_bits is the bfloat16 tensor x."""
    with np.load(Path(__file__).parent / "data" / "aiter.npz") as arrays:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {
        name.removesuffix("_bf16_bits"): tensor.view(torch.bfloat16) if name.endswith("_bf16_bits") else tensor
        for name, tensor in tensors.items()
    }


@pytest.fixture
def compile_for(monkeypatch):
    """A function that compiles a plan's launches for a target that need not be present."""

    def compile_launches(target, plan, problem):
        monkeypatch.setattr(driver, "_active", compiler_for(target))
        schedule = plan.prepare(problem)
        dtypes = {"a": problem.dtype, "out": problem.dtype, "b": torch.uint8, "scales": torch.uint8}
        dtypes |= dict.fromkeys(TILE_TENSORS, torch.int32) | {name: dtype for name, _, dtype in schedule.scratch}
        dtypes["rotation"] = torch.float32
        types = {name: (dtype, True) for name, dtype in dtypes.items()}
        types["bias"] = types["a"] if problem.has_bias else None
        return [
            compile_variant(launch.kernel, tuple(map(types.get, launch.tensors)), launch.arguments)
            for launch in schedule.steps
        ]

    return compile_launches


class Backend(NamedTuple):
    name: str
    device: str


@pytest.fixture
def force_plan(monkeypatch, request):
    """A function that makes the package and submission.py take choose(problem) on every GPU and shape."""
    submission = importlib.import_module("submission")

    def forget():
        gemm.forget()
        submission.planned.cache_clear()

    def force(choose):
        def bundled_plan(problem):  # The upload has its own copy of each class.
            plan = choose(backend_for(problem.gpu.arch), problem)
            return getattr(submission, type(plan).__name__)(**vars(plan))

        monkeypatch.setattr(PackageBackend, "choose", choose)
        monkeypatch.setattr(submission, "choose_plan", bundled_plan)
        forget()
        request.addfinalizer(forget)

    return force


@pytest.fixture(params=["cpu", "gfx950", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS)])
def backend(request, force_plan, monkeypatch):
    """Each way that a call can run: torch, the emulator, the GPU's own kernels, and other GPUs' kernels on it."""
    name = request.param
    if isinstance(name, Plan):  # On the emulator.
        force_plan(lambda backend, problem: request.param)
        submission = importlib.import_module("submission")
        if name.kernel not in submission.PLANS:  # Only the package has it.
            monkeypatch.setattr(submission, "gemm_for", lambda device: shuffled_gemm)
        name = "gfx950"
    if name == "mma" and not torch.version.cuda:
        pytest.skip("needs an NVIDIA GPU")
    if name.startswith(("mma", "portable")):
        site, forced = gemm.site, backend_for(name.split()[0])
        monkeypatch.setattr(gemm, "site", lambda *where: site(*where)._replace(backend=forced))
        gemm.forget()
        request.addfinalizer(gemm.forget)
        name = name.split()[-1]
    with emulate() if name == "gfx950" else contextlib.nullcontext():
        yield Backend(name, "cpu" if name in ("cpu", "gfx950") else "cuda")


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    if torch.version.hip:
        pytest.skip("Triton's ROCm driver is bound to the real library")
    return build_library(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def hip(hip_library):
    """Makes Triton's ROCm driver the active one, on a new stand-in device."""
    with stand_in_hip(hip_library) as device:
        yield device
