"""The aiter fallback, against a mock that has aiter's interface at f3be04a12. Our quantizer runs on the emulator."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from cases import MI355X, assert_right, random_input, run_plan
from triton.runtime import driver

import reference
from mxfp4_mm.backends.gfx950 import aiter as fallback
from mxfp4_mm.backends.gfx950.plans import GFX950_BACKEND
from mxfp4_mm.emulator import emulate
from mxfp4_mm.formats.layouts import unshuffle_codes
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Problem

LARGE = (300, 512, 512)


def found_gpu():
    return MI355X._replace(has_aiter=GFX950_BACKEND.finds_aiter())


def candidate_plans(*shape):
    return GFX950_BACKEND.contenders(Problem(*shape, found_gpu()))


def forget():
    fallback.aiter_gemm.cache_clear()
    gemm.forget()


@pytest.fixture
def install(monkeypatch):
    """Makes `import aiter` give a module with the given attributes, on what passes for a GPU."""
    forget()
    site = gemm.site
    monkeypatch.setattr(gemm, "site", lambda *where: site(*where)._replace(gpu=found_gpu()))
    yield lambda **names: monkeypatch.setitem(
        sys.modules, "aiter", SimpleNamespace(__spec__=ModuleSpec("aiter", None), **names)
    )
    forget()


@pytest.fixture
def calls(install):
    shapes = []

    def gemm_a4w4(A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, alpha=1.0, beta=0.0, bpreshuffle=True):
        (m, half), n = A.shape, len(B)
        assert A.dtype == B.dtype == torch.float4_e2m1fn_x2 and A.stride() == B.stride() == (half, 1)
        assert (bias, dtype, alpha, beta, bpreshuffle) == (None, torch.bfloat16, 1.0, 0.0, True)
        operands = []
        for codes, scales in ((A.view(torch.uint8), A_scale), (unshuffle_codes(B.view(torch.uint8), n), B_scale)):
            assert scales.dtype == torch.float8_e8m0fnu and scales.shape == (-(-len(codes) // 256) * 256, half // 16)
            places = reference.scale_offsets(len(codes), 2 * half, A.device)
            operands.append(reference.dequantize(codes, scales.view(torch.uint8).view(-1)[places]))
        shapes.append((m, n, 2 * half))
        padded = torch.empty(-(-m // 32) * 32, n, dtype=dtype)
        padded[:m] = operands[0] @ operands[1].T
        padded[1:, : -n % 512] = 0  # Its widest tile is stored whole, over the start of the next row.
        return padded[:m]

    install(gemm_a4w4=gemm_a4w4)
    return shapes


def run(data, bias=None, plan=None):
    with emulate():
        return run_plan(data[0], data[3], data[4], len(data[1]), bias, plan)


def test_a_large_shape_goes_to_aiter_with_any_view_of_a_and_keeps_its_nan(calls):
    a, b, b_q, codes, scales = random_input(LARGE, "cpu")
    a[7, 100] = torch.nan
    data = (a.T.contiguous().T, b, b_q, codes.view(torch.uint8), scales.view(torch.uint8))
    assert_right(run(data), reference.ref_kernel(data))
    assert calls == [LARGE]


@pytest.mark.parametrize(("dtype", "has_bias"), [(torch.float16, False), (torch.bfloat16, True)])
def test_what_aiter_cannot_do_runs_in_triton(calls, dtype, has_bias):
    a, *weights = random_input(LARGE, "cpu")
    data, bias = (a.to(dtype), *weights), torch.full((LARGE[1],), 0.5, dtype=dtype)
    assert_right(run(data, bias if has_bias else None), reference.ref_kernel(data) + bias * has_bias)
    assert not calls


@pytest.mark.parametrize("shape", [(300, 512, 320), (288, 272, 512), (300, 2880, 512), (16, 128, 512)], ids=str)
def test_aiter_is_kept_from_the_shapes_that_it_gets_wrong(calls, shape):
    assert fallback.AiterPlan() not in candidate_plans(*shape)
    with pytest.raises(ValueError, match="aiter's GEMM is not safe"):
        fallback.AiterPlan().prepare(Problem(*shape, MI355X))


def test_a_ragged_n_is_right_with_aiter_installed(calls):
    data = random_input((288, 272, 512), "cpu")
    assert_right(run(data), reference.ref_kernel(data))


def test_a_small_shape_meets_aiter_only_in_the_tuner(calls):
    first, *others = candidate_plans(256, 3072, 1536)
    assert first.kernel != "aiter" and fallback.AiterPlan() in others


def test_pypis_aiter_is_not_taken_for_amds(install):
    install()
    assert candidate_plans(*LARGE)[0].kernel != "aiter"
    with pytest.raises(RuntimeError, match="needs AMD's aiter"):
        run(random_input(LARGE, "cpu"), plan=fallback.AiterPlan())


def test_a_broken_aiter_is_reported_and_passed_over(install, monkeypatch, tmp_path):
    (tmp_path / "aiter.py").write_text("raise RuntimeError('no hipcc')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    with pytest.warns(UserWarning, match="aiter failed to import.*no hipcc"):
        assert not found_gpu().has_aiter


def test_the_emulator_never_gets_aiter(monkeypatch):
    monkeypatch.setattr("mxfp4_mm.backends.gfx950.plans.aiter_gemm", lambda: pytest.fail("imported aiter"))
    with emulate():
        assert gemm.describe_site(torch.device("cpu"), driver.active).gpu == MI355X
