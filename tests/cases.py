"""Inputs for the tests that run on every backend. They share a few shapes, as each one costs a compile."""

import pytest
import torch

import reference
from mxfp4_mm.backends import backend_for
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.problem import Gpu, Operands, Problem

MI355X, H100 = Gpu("gfx950", 256), Gpu("sm90", 132)
A100 = Gpu("sm80", 108, shared_bytes=163 * 1024, bytes_a_clock=10.2)
GPU_BACKENDS = ("gpu", "mma", "portable")  # The GPU's own, and two that are forced on it.

# Each has a tail in N and in K, and scales whose padded stride is not K/32. The second is deep enough for split-K.
SHAPES = [(5, 48, 192), (16, 48, 4160), (70, 48, 320), (300, 48, 320)]


def label(shape):
    return "x".join(map(str, shape))


shapes = pytest.mark.parametrize("shape", SHAPES, ids=label)


def kind_of(plan, problem):
    """Plans of one kind launch the same kernels, and all or none of them split K."""
    kernels = [step.kernel.__name__ for step in plan.prepare(problem).steps]
    return "+".join([plan.kernel, *kernels, *["split"] * (getattr(plan, "split_k", 1) > 1)])


def gfx950_kinds():
    """Of each kind of plan that gfx950 chooses or tunes for 4-bit calls, the first met, and a small shape for it."""
    kinds = {}
    for shape in [*RANKED_SHAPES, (1, 8192, 8192), (128, 8192, 8192), (1024, 8192, 8192), (4096, 8192, 8192)]:
        for plan in backend_for("gfx950").contenders(problem := Problem(*shape, MI355X)):
            # Two rows of tiles, and three steps along K. The last of each is ragged, and so is N.
            kinds.setdefault(kind_of(plan, problem), (plan, (plan.block_m + 5, 48, 2 * plan.block_k + 64)))
    return kinds


GFX950_KINDS = gfx950_kinds()
CPU_CASES = [pytest.param("cpu", SHAPES[0], id="cpu")]
GFX950_CASES = [pytest.param(*case, id=f"gfx950-{kind}") for kind, case in GFX950_KINDS.items()]
GPU_CASES = [
    pytest.param(name, shape, id=f"{name}-{label(shape)}", marks=pytest.mark.gpu)
    for name in GPU_BACKENDS
    for shape in SHAPES
]

# Gives a test `backend` and `shape`: torch, each kind of gfx950 plan on the emulator, and the GPU's kernels.
every_kernel = pytest.mark.parametrize(("backend", "shape"), CPU_CASES + GFX950_CASES + GPU_CASES, indirect=["backend"])
# For tests that cost a compile each, and to which splitting K makes no difference.
every_unsplit_kernel = pytest.mark.parametrize(
    ("backend", "shape"),
    CPU_CASES + [case for case in GFX950_CASES if not case.id.endswith("+split")] + GPU_CASES,
    indirect=["backend"],
)
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
on_gpu = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS], indirect=True
)


def random_matrix(rows, k, seed, device="cpu", dtype=torch.bfloat16):
    """Normal values whose size changes from group to group, so that a scale read from the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** -torch.randint(3, (rows, k // 32, 1), generator=generator)
    return (torch.randn(rows, k // 32, 32, generator=generator) * sizes).flatten(1).to(device, dtype)


def orthogonal(n, seed=0):
    """It is not symmetric, and takes all of float32's bits."""
    return torch.linalg.qr(torch.randn(n, n, generator=torch.Generator().manual_seed(seed)))[0].contiguous()


def random_input(shape, device, seed=0):
    m, n, k = shape
    return reference.make_input(random_matrix(m, k, 2 * seed, device), random_matrix(n, k, 2 * seed + 1, device))


def run_plan(a, b, scales, n, bias=None, plan=None):
    return gemm(Operands(a, b, scales, bias), n, plan=plan)


def kernel_for(shape, device):
    site = gemm.site(torch.device(device), active_driver())
    return site.backend.choose(Problem(*shape, site.gpu)).kernel


def assert_right(output, expected):
    good, message = reference.compare(output, expected)
    assert good, message
