"""float16's backward pass, with weights that float16 cannot hold."""

import pytest
import torch
from cases import random_matrix

import mxfp4_mm
from mxfp4_mm.nn import transposed
from mxfp4_mm.nn.layout import Layout

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
# Powers of two: of the weights' scales, and of the gradients that bring the results into float16's range.
RANGES = pytest.mark.parametrize(("scale", "size"), [(-28, 13), (-24, 10), (-23, 10), (13, -10), (14, -10), (22, -20)])


def weights(*shape, scale):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), generator=torch.Generator().manual_seed(0))
    return codes.byte(), torch.full((*shape[:-1], shape[-1] // 32), 127 + scale, dtype=torch.uint8)


def assert_close(found, expected):
    assert found.dtype == torch.float16 and (found.cpu() - expected).norm() < 2**-10 * expected.norm()


@RANGES
@pytest.mark.parametrize("slab_bytes", [transposed.SLAB_BYTES, 2**13])
def test_linear(device, scale, size, slab_bytes, monkeypatch):
    monkeypatch.setattr(transposed, "SLAB_BYTES", slab_bytes)
    codes, scales = weights(80, 64, scale=scale)
    x = torch.zeros(5, 64, dtype=torch.float16, device=device, requires_grad=True)
    grad = (random_matrix(5, 96, 1)[:, :80] * 2.0**size).half()
    mxfp4_mm.linear(x, mxfp4_mm.pack(codes, scales).to(device)).backward(grad.to(device))
    assert_close(x.grad, grad.double() @ mxfp4_mm.dequantize(codes, scales).double())


@RANGES
def test_one_expert_among_usual_ones(device, scale, size):
    codes, scales = weights(3, 32, 64, scale=-4)
    scales[1] = 127 + scale
    ids, grad = torch.tensor([[1], [0], [-1], [1], [2]]), random_matrix(5, 32, 1).float()
    grad = torch.where(ids == 1, grad * 2.0**size, grad).half()
    packed = Layout(scales=False).pack(codes.unflatten(-1, (-1, 16))), Layout(scales=True).pack(scales)
    found = transposed.Routes(ids.to(device), 3).times_stack(*(each.to(device) for each in (grad, *packed)))
    expected = (grad[:, None].double() @ mxfp4_mm.dequantize(codes, scales).double()[ids[:, 0]])[:, 0]
    for row in (0, 1, 3, 4):
        assert_close(found[row], expected[row])
    assert not found[2].any()


def test_usual_weights_and_groups_of_zeros_stay_in_float16(device):
    weight = random_matrix(40, 96, 0) / 50
    weight[3] = 0
    assert transposed.holds(torch.float16, mxfp4_mm.pack(*mxfp4_mm.quantize(weight)).to(device)._scales)
