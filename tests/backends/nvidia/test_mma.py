"""Every tile of the mma.sync kernel, on any NVIDIA GPU from sm80 on, against float64."""

from dataclasses import replace

import pytest
import torch
from cases import random_matrix
from float64 import Layer, assert_rounded_from, assert_rows_close, random_weight, rounded

import mxfp4_mm
from mxfp4_mm.backends.nvidia.plans import HEIGHTS, tiles_of
from mxfp4_mm.cli.entry import poisoned_allocations
from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["mma"], indirect=True)]
TILES = [plan for height in HEIGHTS for plan in tiles_of(height, 99 * 1024)]
FUSED = replace(TILES[0], fused=True)


def product(backend, plan, a, b, scales, n, bits, bias=None):
    operands = Operands(*(None if each is None else each.to(backend.device) for each in (a, b, scales, bias)))
    with poisoned_allocations():
        return gemm(operands, n, bits, plan).cpu()


@pytest.mark.parametrize("plan", TILES, ids=str)
def test_ragged_shapes(backend, plan):
    """K goes round the stages, and ends within a unit."""
    m, n, k = plan.block_m + 3, plan.block_n + 21, (plan.stages + 1) * plan.block_k + 96
    a, (b, scales, values) = random_matrix(m, k, 0), random_weight(n, k, 1)
    bias = random_matrix(1, 288, 2)[0, :n]
    assert_rounded_from(product(backend, plan, a, b, scales, n, 16, bias), a.double() @ values.T + bias)


@pytest.mark.parametrize("plan", [FUSED, replace(TILES[-1], split_k=4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_ragged_shapes_in_each_mode(backend, plan, bits, dtype):
    a, (b, scales, values) = random_matrix(11, 1120, 0, dtype=dtype), random_weight(70, 1120, 1)
    assert_rounded_from(product(backend, plan, a, b, scales, 70, bits), rounded(a, bits) @ values.T)


@pytest.mark.parametrize("plan", TILES[::3], ids=str)
@pytest.mark.parametrize("tokens", [1, 50])
def test_ragged_experts(backend, force_plan, plan, tokens):
    force_plan(lambda backend, problem: plan)
    layer, generator = Layer(3, 288, 160, (1.5, 1.702, 1.0)), torch.Generator().manual_seed(0)
    ids = torch.randint(3, (tokens, 4), generator=generator)
    ids[0, 1] = -1
    call = random_matrix(tokens, 288, 0), ids, torch.rand(tokens, 4, generator=generator)
    output = gemm.experts(layer.operands(*call, backend.device), layer.intermediate, layer.gate, 16)
    assert_rows_close(output, layer.expected(*call, 16), 0.004)


@pytest.mark.parametrize("a_exponent", [-100, 0, 100])
def test_every_code_under_every_scale_is_exact(backend, a_exponent):
    codes = torch.randint(256, (256, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    scales = torch.arange(256).byte()[:, None].repeat(1, 2)
    a = (torch.eye(64) * 2.0**a_exponent).bfloat16()
    values = mxfp4_mm.dequantize(codes, scales.clamp(max=127)).double() * 2.0 ** (scales[:, :1].double() - 127).relu()
    values[255] = torch.nan
    output = product(backend, FUSED, a, shuffle_codes(codes), shuffle_scales(scales), 256, 16)
    torch.testing.assert_close(output, (values.T * 2.0**a_exponent).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_warp_rounds_every_mantissa_as_the_format_does(backend, bits, dtype):
    """Groups of values from 2^-19 to 2, under largest ones on either side of the scale's threshold."""
    generator = torch.Generator().manual_seed(0)
    sizes = 2.0 ** -torch.randint(20 if bits == 8 else 6, (128, 64), generator=generator)
    a = ((1 + torch.rand(128, 64, generator=generator)) * sizes * (-1) ** torch.arange(64)).to(dtype)
    a[:, 5] = 3.5 + torch.finfo(dtype).eps * 2 * (torch.arange(128) % 3 - 1)
    codes, scales = mxfp4_mm.quantize(torch.eye(64))
    output = product(backend, FUSED, a, shuffle_codes(codes), shuffle_scales(scales), 64, bits)
    assert torch.equal(output, rounded(a, bits).to(dtype))
