"""`emulate()` as Triton's driver."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from mxfp4_mm.emulator import EmulatorError, emulate


@triton.jit
def affine(X, Bias, Y, n, stride, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(X + i.to(tl.int64) * stride, i < n) * factor
    if Bias is not None:
        y += tl.load(Bias + i, i < n)
    tl.store(Y + i, y, i < n)


def test_the_driver_is_put_back_even_after_an_error(monkeypatch):
    for previous in (None, object()):
        monkeypatch.setattr(driver, "_active", previous)
        with pytest.raises(KeyError), emulate():
            assert driver.active.get_current_target() == GPUTarget("hip", "gfx950", 64)
            assert driver.active.get_active_torch_device() == torch.device("cpu")
            assert driver.active.get_current_device() < 0
            raise KeyError
        assert driver._active is previous


def test_a_compiled_kernel_reports_to_the_block_that_launches_it():
    x, y = torch.arange(100.0), torch.empty(100)
    with emulate() as first:
        compiled = affine[(2,)](x, None, y, 100, 1, 2.0, 64)
    with emulate() as outer:
        with emulate() as inner:
            compiled[(2, 1, 1)](x, None, y, 100, 1, 3.0, 64)
        assert torch.equal(y, 3 * x)
        compiled[(1, 1, 1)](x, None, y, 50, 1, 4.0, 64)
    assert [[launch.workgroups for launch in block] for block in (first, inner, outer)] == [[2], [2], [1]]
    assert (first[0].name, first[0].waves, first[0].asm) == ("affine", 8, compiled.asm["amdgcn"])
    assert f"codeLenInByte = {first[0].code_bytes}\n" in first[0].asm
    with pytest.raises(EmulatorError, match="only be launched under"):
        compiled.run(2, 1, 1, 0, compiled.function, None, None, None, None, x, None, y, 100, 1, 3.0, 64)


def test_a_dead_kernel_leaves_no_module_for_another_driver_to_unload():
    x = torch.ones(64)
    with emulate():
        assert affine[(1,)](x, None, x, 64, 1, 2.0, 64).module is None


def test_launches_are_specialized_on_alignment():
    x, bias, y = torch.arange(1025.0), torch.ones(1024), torch.empty(1024)
    with emulate() as launches:
        for view in (x[:-1], x[1:]):
            affine[(1,)](view, bias, y, 1024, 1, 0.5, 1024)
            assert torch.equal(y, view / 2 + 1)
    assert launches[0].asm != launches[1].asm


def test_offsets_past_four_gibibytes():
    x = torch.empty(2**32 + 8, dtype=torch.uint8)[:: 2**32 + 1]  # Only two pages of it are ever touched.
    x[:], y = torch.tensor([5, 7]), torch.empty(2)
    with emulate():
        affine[(1,)](x, None, y, 2, x.stride(0), 1.0, 64)
    assert y.tolist() == [5, 7]


def test_only_a_tensors_bytes_matter():
    codes, y = torch.arange(64, dtype=torch.uint8), torch.empty(64)
    with emulate():
        compiled = affine[(1,)](codes, None, y, 64, 1, 1.0, 64)
        compiled[(1, 1, 1)](codes.view(torch.float4_e2m1fn_x2), None, y, 64, 1, 2.0, 64)
        assert torch.equal(y, codes * 2.0)
        affine[(1,)](triton.reinterpret(codes.view(torch.float8_e8m0fnu), tl.uint8), None, y, 64, 1, 3.0, 64)
        assert torch.equal(y, codes * 3.0)


@triton.jit
def coordinates(Out, pair, big, flag, half: tl.float16):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    index = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(Out + index, x + 10 * y + 100 * z + tl.load(pair[0]) * pair[1] + big + flag + half.to(tl.int64))


def test_a_three_dimensional_grid_and_every_kind_of_argument():
    out = torch.empty(9, 5, 4, dtype=torch.int64)
    with emulate():
        coordinates[(4, 5, 9)](out, (torch.tensor(1000), -3), 2**40, True, 2048.0)
    z, y, x = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert torch.equal(out, x + 10 * y + 100 * z - 3000 + 2**40 + 1 + 2048)


def test_an_empty_grid():
    with emulate() as launches:
        affine[(0,)](torch.empty(0), None, torch.empty(0), 0, 1, 1.0, 64)
    assert (launches[0].waves, launches[0].instructions) == (0, 0)


def test_autotuning_takes_the_first_configuration():
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 128)], key=[])(affine)
    x, y = torch.arange(100.0), torch.empty(100)
    with emulate() as launches:
        tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, None, y, 100, 1, 2.0)
    assert torch.equal(y, 2 * x)
    assert [launch.workgroups for launch in launches] == [4]


def test_refusals():
    x = torch.empty(64)
    with emulate():
        with pytest.raises(ValueError, match="CPU tensor for `Y`, not meta"):
            affine[(1,)](x, None, x.to("meta"), 64, 1, 1.0, 64)
        with pytest.raises(TypeError, match="takes 7 arguments"):
            affine[(1,)](x, None, x, 64, 1, 1.0, 64)[(1, 1, 1)](x, x, 64)
