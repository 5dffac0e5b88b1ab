"""Which code serves custom_kernel on which GPU, and what happens when a kernel fails to compile."""

import sys
import warnings
from collections import defaultdict

import pytest
import torch
import triton
from cases import H100, SHAPES, assert_right, random_input

import reference
import submission
from mxfp4_mm import handoff
from mxfp4_mm.emulator import emulate
from mxfp4_mm.runtime.problem import Problem


@pytest.fixture(autouse=True)
def fresh(request):
    for forget in (submission.gemm_on.cache_clear, submission.planned.cache_clear, submission.BROKEN.clear):
        forget()
        request.addfinalizer(forget)


@pytest.fixture
def without_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "mxfp4_mm.handoff", None)


@pytest.fixture
def as_another_gpu(monkeypatch):
    """The upload takes the emulator for an H100, for which it has no tuned kernel."""
    monkeypatch.setattr(submission, "describe_gpu", lambda device, active: H100)
    with emulate() as launches:
        yield launches


def check_two_shapes():
    for m in (5, 40):
        data = random_input((m, *SHAPES[0][1:]), "cpu")
        assert_right(submission.custom_kernel(data), reference.ref_kernel(data))


@pytest.mark.filterwarnings("error")
def test_another_gpu_is_handed_to_the_package(as_another_gpu, monkeypatch):
    monkeypatch.setattr(submission, "run_schedule", lambda *args: pytest.fail("a bundled kernel ran"))
    check_two_shapes()
    assert as_another_gpu and submission.gemm_for(torch.device("cpu")) is handoff.shuffled_gemm


def test_without_the_package_another_gpu_runs_the_portable_kernel_and_warns_once(as_another_gpu, without_package):
    with pytest.warns(UserWarning, match="no tuned kernel for sm90.*Install mxfp4-mm") as caught:
        check_two_shapes()
    assert len(caught) == 1
    assert {launch.name for launch in as_another_gpu} == {"round_rows", "plain_gemm"}


def test_a_ranked_shape_gets_the_portable_plan_on_another_gpu():
    assert {submission.choose_plan(Problem(*shape, H100)).kernel for shape in submission.GFX950} == {"portable"}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [SHAPES[1], *submission.GFX950], ids=str)
def test_a_real_gpu_is_served_with_and_without_the_package(monkeypatch, shape):
    data = random_input(shape, "cuda")
    assert_right(submission.custom_kernel(data), reference.ref_kernel(data))
    monkeypatch.setitem(sys.modules, "mxfp4_mm.handoff", None)
    submission.gemm_on.cache_clear()
    with warnings.catch_warnings(action="ignore"):
        assert_right(submission.custom_kernel(data), reference.ref_kernel(data))


@pytest.mark.filterwarnings("error")
def test_gfx950_never_imports_the_package(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "mxfp4_mm"]:
        monkeypatch.delitem(sys.modules, name)
    with emulate() as launches:
        check_two_shapes()
    assert launches and "mxfp4_mm" not in sys.modules


def break_compiler(monkeypatch, error, breaks):
    """Makes kernels for which `breaks` holds fail to compile. Returns the list of those that did."""
    failed = []

    def hook(fn, **facts):
        if breaks(fn.jit_function):
            failed.append(fn.name)
            raise error

    for kernel in (submission.shared_rows_gemm, submission.plain_gemm):
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    return failed


def test_a_gluon_plan_that_fails_to_compile_gives_way_to_the_plain_one(monkeypatch):
    failed = break_compiler(monkeypatch, RuntimeError("PassManager::run failed"), lambda kernel: kernel.is_gluon())
    with (
        emulate() as launches,
        pytest.warns(UserWarning, match="failed to compile, so 'dot_scaled.*PassManager") as caught,
    ):
        for m in (2, 5, 6):
            data = random_input((m, 48, 192), "cpu")
            assert_right(submission.custom_kernel(data), reference.ref_kernel(data))
    assert len(caught) == len(failed) == 1
    assert {launch.name for launch in launches} == {"plain_gemm"}


@pytest.mark.parametrize(("error", "tries"), [(RuntimeError("no compiler"), 2), (PermissionError("the cache"), 1)])
def test_what_no_plan_mends_is_raised(monkeypatch, error, tries):
    failed = break_compiler(monkeypatch, error, lambda kernel: True)
    with emulate(), pytest.raises(type(error), match=str(error)):
        submission.custom_kernel(random_input(SHAPES[0], "cpu"))
    assert len(failed) == tries
