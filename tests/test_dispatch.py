"""The path of a call: what a new M costs, calls beyond 2 GiB, and first calls from several threads."""

import cProfile
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from cases import A100, GFX950_KINDS, H100, MI355X, assert_right, random_input, run_plan

import mxfp4_mm
import reference
from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.common.backend import planned_rows
from mxfp4_mm.dispatch import Dispatcher, Site
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.direct import DirectProgram
from mxfp4_mm.runtime.problem import Operands, Problem
from mxfp4_mm.runtime.program import Program


def calls_made(function):
    """How often each function, in Python or C, is called."""
    with cProfile.Profile() as profile:
        function()
    counts = Counter()
    for entry in profile.getstats():
        counts[getattr(entry.code, "co_qualname", entry.code)] += entry.callcount
    return counts


def test_a_new_m_chooses_once_a_step_and_never_asks_triton_for_its_kernel(hip):
    hip.executes = False
    direct = Dispatcher(backend_for, partial(DirectProgram, hip.raw_calls))
    a, _, _, b, scales = random_input((320, 48, 320), "cpu")
    first = calls_made(lambda: direct(Operands(a, b, scales), 48))
    later = calls_made(lambda: [direct(Operands(a[:m], b, scales), 48) for m in range(300, 320)])
    assert later["Backend.choose"] == 2  # for 304 and 312
    for name in ("JITFunction.run", "CompiledKernel._init_handles"):
        assert first[name] and not later[name], name
    assert later["StandInHip.launch"] == 20 * first["StandInHip.launch"] > 0


@pytest.mark.parametrize("gpu", [MI355X, A100, H100], ids=lambda gpu: gpu.arch)
def test_a_new_m_takes_few_calls(monkeypatch, gpu):
    """A call takes about 0.3 µs. This holds the plans' `prepare` to the budget too."""
    monkeypatch.setattr("mxfp4_mm.runtime.variants.compile_variant", lambda *arguments: MagicMock())
    direct = Dispatcher(backend_for, partial(DirectProgram, None))
    site = Site(torch.device("cpu"), gpu, backend_for(gpu.arch), object(), False)
    direct.site = lambda device, active: site
    for n, k in ((4096, 4096), (2112, 7168)):
        prepare = partial(direct.prepare_runner, strides=(k, 1), dtype=torch.bfloat16, device=site.device, n=n)
        prepare = partial(prepare, aligned=(True, None), activation_bits=4, plan=None, active=None)
        for m in (8, 16, 64, 256, 1024, 4096):
            prepare((m - 2, k))
            assert calls_made(partial(prepare, (m - 1, k))).total() <= 130, (m, n, k)


def test_plans_are_chosen_for_few_sizes_and_each_is_near():
    planned = {m: planned_rows(Problem(m, 4096, 4096, H100)) for m in range(1, 8193)}
    assert len(set(planned.values())) < 200
    assert all(m <= rows <= max(m + 7, m * 33 / 32) and planned[rows] == rows for m, rows in planned.items())


def test_a_plan_pinned_for_an_odd_m_is_chosen_for_that_m_alone(monkeypatch):
    plan = next(plan for plan, _ in GFX950_KINDS.values() if plan.kernel == "dot_scaled")
    monkeypatch.setattr("mxfp4_mm.backends.common.backend.PINNED", {"gfx950": {(13, 64, 512): plan.entry()}})
    chosen = [backend_for("gfx950").choose(Problem(m, 64, 512, MI355X)) for m in (12, 13, 14)]
    assert [each == plan for each in chosen] == [False, True, False]


@pytest.fixture
def limit(monkeypatch, request):
    """A function that lowers the 2 GiB, so that small calls pass it."""
    gemm.forget()
    request.addfinalizer(gemm.forget)
    return lambda size: monkeypatch.setattr("mxfp4_mm.dispatch.MAX_BYTES", size)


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
        result = subprocess.run([sys.executable, "-c", FIRST_CALLS], cwd=Path(__file__).parents[1], capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
