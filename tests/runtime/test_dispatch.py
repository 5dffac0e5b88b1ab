"""The path of a call: a new M, plans that fail to compile, calls beyond 2 GiB, and first calls from several threads."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import triton
from cases import GFX950_KINDS, H100, MI355X, assert_right, random_input, random_matrix, run_plan
from float64 import Layer, assert_rows_close

import mxfp4_mm
import reference
import submission
from mxfp4_mm.backends import backend_for
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime import program
from mxfp4_mm.runtime.direct import DirectProgram
from mxfp4_mm.runtime.dispatch import Dispatcher
from mxfp4_mm.runtime.problem import Operands, Problem
from mxfp4_mm.runtime.program import Program


def test_a_new_m_is_right_with_the_kernels_that_are_loaded(hip, monkeypatch):
    direct = Dispatcher(backend_for, partial(DirectProgram, hip.raw_calls))
    data = a, _, _, b, scales = random_input((320, 48, 320), "cpu")
    hip.hold(*data)
    expected = reference.ref_kernel(data)
    assert_right(direct(Operands(a, b, scales), 48), expected)
    hip.before_load = lambda: pytest.fail("a kernel was loaded")
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **facts: pytest.fail(facts["repr"]))
    for m in (300, 305, 319):
        assert_right(direct(Operands(a[:m], b, scales), 48), expected[:m])


def test_plans_are_chosen_for_few_sizes_and_each_is_near():
    planned = {m: backend_for("sm90").planned_rows(Problem(m, 4096, 4096, H100)) for m in range(1, 8193)}
    assert len(set(planned.values())) < 200
    assert all(m <= rows <= max(m + 7, m * 33 / 32) and planned[rows] == rows for m, rows in planned.items())


def test_a_plan_pinned_for_an_odd_m_is_chosen_for_that_m_alone():
    plan = next(plan for plan, _ in GFX950_KINDS.values() if plan.kernel == "dot_scaled")
    backend = backend_for("gfx950")._replace(pins={(13, 64, 512): plan.entry()})
    assert [backend.choose(Problem(m, 64, 512, MI355X)) == plan for m in (12, 13, 14)] == [False, True, False]


@pytest.fixture
def break_gluon(monkeypatch, request):
    """Makes every Gluon kernel fail to compile, and gives the list of those that did."""
    failed, load = [], program.load_variant

    def load_or_fail(launch, *arguments):
        if launch.kernel.is_gluon():
            failed.append(launch.kernel)
            raise RuntimeError("PassManager::run failed")
        return load(launch, *arguments)

    monkeypatch.setattr(program, "load_variant", load_or_fail)
    gemm.forget()
    request.addfinalizer(gemm.forget)
    return failed


def test_a_dense_plan_that_fails_to_compile_gives_way_once(break_gluon):
    with emulate(), pytest.warns(UserWarning, match="failed to compile, so 'dot_scaled.*PassManager") as caught:
        for m in (5, 6, 9):
            data = random_input((m, 48, 192), "cpu")
            assert_right(run_plan(data[0], *data[3:], 48), reference.ref_kernel(data))
    assert len(caught) == len(break_gluon) == 1


def test_grouped_plans_that_fail_to_compile_give_way_too(break_gluon):
    layer = Layer(5, 288, 96, (1.5, 1.702, 1.0))
    call = random_matrix(130, 288, 0), torch.arange(390).view(130, 3) % 5, torch.full((130, 3), 0.3)
    with emulate(), pytest.warns(UserWarning, match="failed to compile, so 'portable"):
        output = gemm.experts(layer.operands(*call, "cpu"), layer.intermediate, layer.gate, 4)
    assert_rows_close(output, layer.expected(*call, 4), 0.015)


def test_a_plan_that_was_asked_for_does_not_give_way(break_gluon):
    plan, shape = next(case for case in GFX950_KINDS.values() if case[0].kernel == "shared_rows")
    a, _, _, b, scales = random_input(shape, "cpu")
    with emulate(), pytest.raises(RuntimeError, match="PassManager"):
        run_plan(a, b, scales, shape[1], plan=plan)


@pytest.fixture
def limit(monkeypatch, request):
    """A function that lowers the 2 GiB, so that small calls pass it."""
    gemm.forget()
    request.addfinalizer(gemm.forget)
    return lambda size: monkeypatch.setattr("mxfp4_mm.runtime.limits.MAX_BYTES", size)


@pytest.fixture
def spans(monkeypatch):
    """The bytes that each tensor of each Program's call spans."""
    sizes, call = [], Program.__call__

    def recorded(program, operands, out=None):
        result = call(program, operands, out)
        for tensor in (operands.a, result):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            sizes.append((last + 1) * tensor.itemsize)
        sizes.extend(torch.Size(shape).numel() * dtype.itemsize for _, shape, dtype in program.scratch)
        return result

    monkeypatch.setattr(Program, "__call__", recorded)
    return sizes


without_gpu = pytest.mark.parametrize("backend", ["cpu", "gfx950"], indirect=True)
LARGE_CALLS = {
    "result": ((37, 272, 64), lambda a: a),
    "a": ((37, 48, 192), lambda a: a),
    "span of a": ((5, 48, 192), lambda a: a[:, None].repeat(1, 64, 1)[:, -1]),
    "span of one row": ((1, 48, 192), lambda a: a.as_strided(a.shape, (2**40, 1))),
    "leading dimensions": ((36, 48, 192), lambda a: a.view(3, 12, 192)),
}


@without_gpu
@pytest.mark.parametrize("large", LARGE_CALLS)
def test_a_call_beyond_the_limit_runs_in_parts_within_it(backend, limit, spans, large):
    (m, n, k), view = LARGE_CALLS[large]
    data = random_input((m, n, k), "cpu")
    limit(9000)
    output = run_plan(a := view(data[0]), *data[3:], n)
    assert output.shape == (*a.shape[:-1], n) and output.is_contiguous()
    assert_right(output.view(m, n), reference.ref_kernel(data))
    assert max(spans) <= 9000


@without_gpu
@pytest.mark.parametrize("large", list(LARGE_CALLS)[:4])
def test_the_upload_keeps_to_the_limit_too(backend, monkeypatch, large):
    (m, n, k), view = LARGE_CALLS[large]
    data, run = random_input((m, n, k), "cpu"), submission.run_schedule

    def checked(schedule, problem, tensors):
        assert 2 * problem.m * max(n, problem.a_strides[0]) <= 9000
        return run(schedule, problem, tensors)

    monkeypatch.setattr(submission, "MAX_BYTES", 9000)
    monkeypatch.setattr(submission, "run_schedule", checked)
    assert_right(submission.custom_kernel((view(data[0]), *data[1:])), reference.ref_kernel(data))


def test_a_temporary_beyond_the_limit_splits_the_call_too(limit, spans):
    plan, (_, _, k) = next(case for kind, case in GFX950_KINDS.items() if "reduce" in kind)
    m, n = 120, 512
    schedule = plan.prepare(Problem(m, n, k, MI355X))
    largest = max(torch.Size(shape).numel() * dtype.itemsize for _, shape, dtype in schedule.scratch)
    assert largest > 2 * m * max(n, k)
    data = random_input((m, n, k), "cpu")
    limit(largest - 1)
    with emulate():
        output = run_plan(data[0], *data[3:], n, plan=plan)
    assert_right(output, reference.ref_kernel(data))
    assert max(spans) < largest


def test_the_limit_that_remains_is_named(limit):
    a, _, _, b, scales = random_input((8, 16, 512), "cpu")
    limit(4095)
    with pytest.raises(ValueError, match="the packed weight has 4096 bytes"):
        run_plan(a, b, scales, 16)
    limit(4096)
    with pytest.raises(ValueError, match="with N = 16 and K = 512, even 8 rows"):
        run_plan(a, b, scales, 16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "tokens"), [((8192, 151936, 4096), 1), ((9, 4096, 4096), 32768), ((65535, 64, 16384), 1)], ids=str
)
def test_ordinary_calls_beyond_2_gib(shape, tokens):
    m, n, k = shape
    torch.manual_seed(0)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(120, 123, (n, k // 32), dtype=torch.uint8, device="cuda")
    x = torch.empty(m, tokens, k, dtype=torch.bfloat16, device="cuda")[:, -1].normal_()
    output = mxfp4_mm.linear(x, mxfp4_mm.pack(codes, scales), activation_bits=4)
    weight = mxfp4_mm.dequantize(codes, scales).float()
    for rows, result in zip(x.split(1024), output.split(1024), strict=True):
        assert_right(result, (mxfp4_mm.dequantize(*mxfp4_mm.quantize(rows)).float() @ weight.T).bfloat16())


FIRST_CALLS = """
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import mxfp4_mm

x = torch.randn(4, 512, dtype=torch.bfloat16, device="cuda")
layers = [mxfp4_mm.pack(*mxfp4_mm.quantize(torch.randn(64 * i, 512).to(x))) for i in range(1, 13)]
together = threading.Barrier(4, timeout=100)

def run(m):
    return [(together.wait(), mxfp4_mm.linear(x[:m], layer, activation_bits=4))[1] for layer in layers]

with ThreadPoolExecutor(4) as threads:
    for m, outputs in enumerate(threads.map(run, range(1, 5)), start=1):
        for layer, output in zip(layers, outputs):
            assert torch.equal(output, mxfp4_mm.linear(x[:m], layer, activation_bits=4))
"""


@pytest.mark.gpu
def test_first_calls_from_several_threads_with_a_warm_disk_cache():
    for _ in range(4):  # The first process fills the cache.
        result = subprocess.run([sys.executable, "-c", FIRST_CALLS], cwd=Path(__file__).parents[2], capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
