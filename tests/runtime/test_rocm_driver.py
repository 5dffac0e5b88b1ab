"""Calls through Triton's real ROCm driver and C launcher, as on an MI355X, down to the HIP library."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch
from cases import GFX950_KINDS, SHAPES, assert_right, label, random_input, random_matrix
from triton.compiler import CompiledKernel

import reference
from mxfp4_mm.backends import backend_for
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES, TEST_SHAPES
from mxfp4_mm.runtime import compat
from mxfp4_mm.runtime.direct import DirectProgram
from mxfp4_mm.runtime.dispatch import Dispatcher
from mxfp4_mm.runtime.problem import Operands
from submission import custom_kernel


@pytest.fixture
def direct(hip):
    """The package's GEMM as it runs on a GPU."""
    return Dispatcher(backend_for, partial(DirectProgram, hip.raw_calls))


def held_input(hip, shape):
    data = random_input(shape, "cpu")
    hip.hold(*data)
    return data, Operands(data[0], *data[3:])


@pytest.mark.parametrize("shape", TEST_SHAPES | RANKED_SHAPES, ids=label)
def test_the_upload_passes_the_leaderboards_shapes(hip, shape):
    data = reference.generate_input(*shape, seed=(TEST_SHAPES | RANKED_SHAPES)[shape], device="cpu")
    hip.hold(*data)
    assert reference.check_implementation(data, custom_kernel(data))[0]
    assert hip.launches


@pytest.mark.parametrize("kind", GFX950_KINDS)
def test_direct_launches_are_right_and_free_their_scratch(hip, direct, kind):
    plan, (m, n, k) = GFX950_KINDS[kind]
    for rows in (m, m + 1):  # The second Program is the first, resized.
        data, operands = held_input(hip, (rows, n, k))
        assert_right(direct(operands, n, plan=plan), reference.ref_kernel(data))
    assert hip.launches and not hip.scratch


def test_a_direct_launch_takes_a_bias_and_leading_dimensions(hip, direct):
    data, operands = held_input(hip, (6, 48, 192))
    hip.hold(bias := random_matrix(1, 64, seed=3)[0, :48])
    output = direct(operands._replace(a=data[0].view(2, 3, 192), bias=bias), 48)
    assert output.shape == (2, 3, 48) and output.is_contiguous()
    torch.testing.assert_close(output.view(6, 48), reference.ref_kernel(data) + bias, atol=0.13, rtol=0.01)


def test_a_failed_launch_raises_and_frees_its_scratch(hip, direct):
    plan, shape = next(case for kind, case in GFX950_KINDS.items() if kind.endswith("split"))
    data = random_input(shape, "cpu")  # The device does not hold these.
    with pytest.raises(RuntimeError, match="HIP"):
        direct(Operands(data[0], *data[3:]), shape[1], plan=plan)
    assert isinstance(hip.errors.pop(), LookupError) and not hip.scratch


def test_a_thread_never_binds_a_kernel_that_another_is_still_loading(hip, direct):
    (one, first), (two, second) = (held_input(hip, (m, 48, 192)) for m in (1, 2))
    loading, loaded = threading.Event(), threading.Event()
    hip.before_load = lambda: (loading.set(), loaded.wait())
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(direct, first, 48)]
        try:
            assert loading.wait(120)
            calls.append(threads.submit(direct, second, 48))
            wait(calls[1:], timeout=0.5)  # Time to go wrong in. A sound call waits for the load.
        finally:
            loaded.set()
    assert len(hip.functions) == 1
    for call, data, operands in zip(calls, (one, two), (first, second), strict=True):
        assert_right(call.result(), reference.ref_kernel(data))
        assert_right(direct(operands, 48), reference.ref_kernel(data))


def test_a_triton_that_hides_a_kernels_handles_is_launched_the_public_way(hip, direct, monkeypatch):
    class Renamed:
        def __init__(self, compiled: CompiledKernel):
            self.hidden = compiled

        def __getitem__(self, grid):
            return self.hidden[grid]

    monkeypatch.setattr("mxfp4_mm.runtime.direct.raw_launcher", lambda compiled: compat.raw_launcher(Renamed(compiled)))
    compat.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="each launch takes more host time") as caught:
        for shape in SHAPES[:2]:
            data, operands = held_input(hip, shape)
            assert_right(direct(operands, shape[1]), reference.ref_kernel(data))
    assert len(caught) == 1
