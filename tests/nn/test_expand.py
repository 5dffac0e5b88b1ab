"""The kernel that dequantizes packed weights."""

import pytest
import torch

import mxfp4_mm
from mxfp4_mm.nn.expand import expand
from mxfp4_mm.nn.layout import Layout

pytestmark = pytest.mark.parametrize(
    "backend", ["cpu", "gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def random_bytes(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_code_under_every_scale(backend, dtype):
    codes, scales = random_bytes(70, 176), (torch.arange(70 * 11) % 256).byte().view(70, 11)
    packed = mxfp4_mm.pack(codes, scales).to(backend.device)
    expected = mxfp4_mm.dequantize(codes, scales).to(dtype)
    for first, end in ((0, 70), (32, 51)):
        dense = expand(packed._codes[first:], packed._scales[first:], end - first, 352, dtype)
        torch.testing.assert_close(dense.cpu(), expected[first:end], rtol=0, atol=0, equal_nan=True)


def test_a_run_of_experts(backend):
    codes, scales = random_bytes(4, 96, 11, 16), random_bytes(4, 96, 11) // 4 + 100
    packed = Layout(scales=False).pack(codes), Layout(scales=True).pack(scales)
    dense = expand(*(each.to(backend.device)[1:3] for each in packed), 2 * 96, 352, torch.bfloat16)
    assert torch.equal(dense.cpu().float().view(2, 96, 352), mxfp4_mm.dequantize(codes, scales)[1:3])
