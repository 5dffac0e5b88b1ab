"""The rotation inside each backend's own launches."""

import itertools
import re

import pytest
import torch
from cases import A100, GPU_BACKENDS, H100, MI355X, orthogonal, random_matrix
from float64 import Layer, assert_rows_close, operand

import mxfp4_mm
from mxfp4_mm.backends import backend_for
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.problem import Gpu, Problem
from mxfp4_mm.runtime.schedule import Launch

K = 384  # It leaves a tail in every kernel.
GATE = 7, 1.702, 1
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS]
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "unaligned": lambda x: torch.cat([x[:, :3], x], 1)[:, 3:],
}


def cases():
    """Without --slow, each size, mode, dtype, view and number of rows is met once or twice."""
    quick = {
        (32, 4, torch.bfloat16): (5, "contiguous"),
        (16, 8, torch.float16): (5, "unaligned"),
        (64, 16, torch.float16): (70, "contiguous"),
        (128, 4, torch.bfloat16): (300, "transposed"),
    }
    kinds = [(n, bits, dtype) for n in (16, 32, 64, 128) for bits in (4, 8, 16) for dtype in ACTIVATION_DTYPES]
    for index, kind in enumerate(kinds):
        for place, m in enumerate((5, 70, 300)):
            is_quick = quick.get(kind, (0,))[0] == m
            view = quick[kind][1] if is_quick else list(VIEWS)[(index + index // 6 + place) % 3]
            yield pytest.param(*kind, m, view, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize("backend", ["cpu", "gfx950", "portable gfx950", *GPUS], indirect=True)
@pytest.mark.parametrize(("n", "bits", "dtype", "m", "view"), list(cases()), ids=str)
def test_a_is_rotated_then_cast_then_rounded(backend, n, bits, dtype, m, view):
    """The weight is the identity, so the result is A as the GEMM took it."""
    x, rotation = random_matrix(m, K, 0, dtype=dtype), orthogonal(n)
    x[1, 40] = torch.nan
    identity = mxfp4_mm.pack(*mxfp4_mm.quantize(torch.eye(K))).to(backend.device)
    a = VIEWS[view](x.to(backend.device))
    output = mxfp4_mm.linear(a, identity, activation_bits=bits, rotation=rotation.to(backend.device)).cpu()
    clean = torch.arange(m) != 1
    expected = operand(x[clean], rotation, bits)
    assert not output[1].isfinite().any()
    assert_rows_close(output[clean], expected, 0.05)
    # Sums in float32 can tip a rounding. A rotation with fewer bits would tip many times as many.
    assert (output[clean] != expected).float().mean() < {4: 0.0002, 8: 0.002, 16: 0.005}[bits]


def experts_cases():
    """For one token, few pairs, sorted pairs, and tall tiles."""
    quick = [(140, 4, (32, 16))]
    pairs = (32, 32), (32, 16), (128, 0), (0, 64)
    for index, case in enumerate(itertools.product((1, 5, 140, 400), (4, 8, 16), pairs)):
        dtype = ACTIVATION_DTYPES[(index + index // 4) % 2]
        yield pytest.param(*case, dtype, marks=[pytest.mark.slow] * (case not in quick))


@pytest.mark.parametrize("backend", ["gfx950", *GPUS], indirect=True)
@pytest.mark.parametrize(("tokens", "bits", "sizes", "dtype"), list(experts_cases()), ids=str)
def test_one_call_rotates_both_inputs_of_the_experts(backend, tokens, bits, sizes, dtype):
    rotations = [orthogonal(n, seed) if n else None for seed, n in enumerate(sizes)]
    layer = Layer(3, K, 1088 if tokens == 400 else 192, GATE, dtype, rotations=rotations)
    generator = torch.Generator().manual_seed(0)
    ids, weights = torch.randint(3, (tokens, 2), generator=generator), torch.rand(tokens, 2, generator=generator) + 0.5
    ids[1::3, 1] = -1
    call = random_matrix(tokens, K, 0, dtype=dtype), ids, weights
    output, expected = (
        gemm.experts(layer.operands(*call, backend.device), layer.intermediate, GATE, bits),
        layer.expected(*call, bits),
    )
    # A tipped rounding moves its own row by several percent, and leaves the others.
    errors = (output.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.008 if bits == 16 else 0.15) and errors.median() < 0.03, errors


def kernels_of(schedule):
    return [step.kernel.__name__ for step in schedule.steps if isinstance(step, Launch)]


every_gpu = pytest.mark.parametrize("gpu", [MI355X, H100, A100, Gpu("gfx942", 304)], ids=lambda gpu: gpu.arch)


@every_gpu
def test_at_most_one_launch_prepares_a_rotated_a(gpu):
    backend = backend_for(gpu.arch)
    shapes = [(m, n, k) for m in (1, 16, 64, 256, 4096) for n, k in ((2880, 512), (4096, 4096), (2112, 7168))]
    for shape, bits, size, strides in itertools.product(shapes, (4, 8, 16), (16, 32, 64, 128), (None, (1, 4096))):
        problem = Problem(*shape, gpu, strides=strides, activation_bits=bits, rotation=size)
        schedule = backend.choose(problem).prepare(problem)
        preparing = [name for name in kernels_of(schedule) if not re.search("gemm|reduce|expand|slab", name)]
        assert len(preparing) <= 1 and {"a", "rotation"} <= set(schedule.steps[0].tensors), problem


@every_gpu
def test_at_most_one_launch_prepares_each_rotated_input_of_the_experts(gpu):
    backend = backend_for(gpu.arch)
    for tokens, bits, size in itertools.product((1, 4, 64, 512, 8192), (4, 8, 16), (16, 32, 64, 128)):
        down = Problem(4 * tokens, 2048, 1024, gpu, activation_bits=bits, experts=32, follows_gemm=True, rotation=size)
        problems = {"gate_up": down._replace(n=2048, k=2048, top_k=4, gate=GATE, follows_gemm=False), "down": down}
        schedule = backend.experts({name: Gemm(each, backend.choose(each)) for name, each in problems.items()}, 4)
        letters = "".join(
            "G" if "gemm" in name else "-" for name in kernels_of(schedule) if not re.search("sort|count", name)
        )
        assert re.fullmatch("-?G-?G-", letters), (down, kernels_of(schedule))


@pytest.mark.parametrize(
    ("m", "size", "names"), [(5, 32, ["rotated_rows_gemm"]), (5, 128, ["rotate_and_quantize", "rotated_rows_gemm"])]
)
def test_a_layer_launches_no_more_than_that(m, size, names):
    layer = mxfp4_mm.MXFP4Linear(K, K, bias=False, activation_bits=4, rotation=orthogonal(size))
    with emulate() as launches:
        layer(random_matrix(m, K, 0))
    assert [launch.name for launch in launches] == names
