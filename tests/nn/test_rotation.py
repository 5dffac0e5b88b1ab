"""Rotated inputs, against float64."""

import copy
import io

import pytest
import torch
from cases import random_matrix
from float64 import assert_rounded_from, assert_rows_close, rounded
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, MXFP4Linear, SwiGLU
from mxfp4_mm.nn.rotation import rotate

on_each_device = pytest.mark.parametrize(
    "backend", ["cpu", "gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def orthogonal(n, seed=0):
    """It is not symmetric, and takes all of float32's bits."""
    return torch.linalg.qr(torch.randn(n, n, generator=torch.Generator().manual_seed(seed)))[0].contiguous()


def rotated(x, rotation):
    return (x.cpu().double().unflatten(-1, (-1, len(rotation))) @ rotation.double()).flatten(-2)


def dense_layer(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(128, 48, dtype=torch.bfloat16)


@on_each_device
@pytest.mark.parametrize(
    ("n", "dtype"),
    [(16, torch.float16), (32, torch.bfloat16), (64, torch.bfloat16), (128, torch.float16), (288, torch.bfloat16)],
    ids=str,
)
def test_each_block_is_rounded_once(backend, n, dtype):
    x, rotation = random_matrix(70, 1152, 0, backend.device, dtype), orthogonal(n)
    output = rotate(x, rotation.to(backend.device))
    assert_rounded_from(output, rotated(x, rotation))
    assert (output.cpu() != rotated(x, rotation).to(dtype)).float().mean() < 0.005


@on_each_device
def test_a_nan_stays_in_its_row_and_views_are_read_right(backend):
    x, rotation = random_matrix(5, 192, 0, backend.device), orthogonal(32)
    clean = rotate(x[:, :96].contiguous(), rotation.to(backend.device))
    x[3, 40] = torch.nan
    output = rotate(x[:, :96], rotation.double().T.contiguous().T.to(backend.device))
    assert output[3, 32:64].isnan().all() and torch.equal(output[[0, 1, 2, 4]], clean[[0, 1, 2, 4]])


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_linear_rotates_and_casts_before_it_rounds(bits):
    x, weight, rotation = random_matrix(6, 128, 0), mxfp4_mm.quantize(random_matrix(48, 128, 1)), orthogonal(64)
    expected = rounded(rotated(x, rotation).bfloat16(), bits) @ mxfp4_mm.dequantize(*weight).double().T
    output = mxfp4_mm.linear(x.view(2, 3, 128), mxfp4_mm.pack(*weight), activation_bits=bits, rotation=rotation)
    assert_rounded_from(output.view(6, 48), expected)
    assert torch.equal(MXFP4Linear.from_packed(*weight, activation_bits=bits, rotation=rotation)(x), output.view(6, 48))


def test_from_linear_undoes_a_rotation_that_is_not_orthogonal():
    dense, x = dense_layer(), random_matrix(64, 128, 0)
    layer = MXFP4Linear.from_linear(dense, rotation=orthogonal(32) * torch.linspace(0.8, 1.6, 32)[:, None])
    assert (layer(x) - dense(x)).norm() < 0.15 * dense(x).norm()


def experts_and_reference(gate, rotation, bits, device):
    stacks = [mxfp4_mm.quantize(random_matrix(4 * n, k, k).view(4, n, k) / 4) for n, k in ((128, 96), (96, 64))]
    layer = MXFP4Experts.from_packed(*stacks[0], *stacks[1], gate=gate, activation_bits=bits, rotation=rotation)
    up, down = (mxfp4_mm.dequantize(*stack).double() for stack in stacks)

    def operand(x, rotation):
        return rounded(x if rotation is None else rotated(x, rotation).bfloat16(), bits)

    def reference(x, ids, weights):
        first, second = rotation if isinstance(rotation, tuple) else (rotation, rotation)
        both = torch.einsum("th,tknh->tkn", operand(x, first), up[ids])
        gated = swiglu(both if isinstance(gate, SwiGLU) else both.bfloat16()).bfloat16()
        results = torch.einsum("tki,tkhi->tkh", operand(gated, second), down[ids])
        return (results * (weights * (ids >= 0))[..., None]).sum(1)

    return layer.to(device), reference


def swiglu(both):
    g, u = both.double().chunk(2, -1)
    return (u * nn.functional.silu(g)).to(both.dtype)


@on_each_device
@pytest.mark.parametrize(
    ("gate", "rotation", "bits", "tokens"),
    [
        (SwiGLU(), orthogonal(32), 4, 5),
        (SwiGLU(), (None, orthogonal(64)), 8, 150),
        (SwiGLU(), (orthogonal(16), None), 16, 1),
        (swiglu, (orthogonal(32), orthogonal(32, 1)), 16, 5),
    ],
    ids=["both", "down", "gate_up", "any gate"],
)
def test_experts_rotate_both_inputs(backend, gate, rotation, bits, tokens):
    layer, reference = experts_and_reference(gate, rotation, bits, backend.device)
    generator = torch.Generator().manual_seed(0)
    ids, weights = torch.randint(4, (tokens, 2), generator=generator), torch.rand(tokens, 2, generator=generator) + 0.5
    ids[0, 1] = -1
    x = random_matrix(tokens, 96, 0)
    output = layer(*(each.to(backend.device) for each in (x, ids, weights)))
    assert_rows_close(output, reference(x, ids, weights), 0.1 if bits == 8 and backend.name == "gpu" else 0.02)


def test_the_rotation_travels_with_the_weights():
    layer, x = MXFP4Linear.from_linear(dense_layer(), rotation=orthogonal(32)), random_matrix(3, 128, 0)
    empty, meta = MXFP4Linear(128, 48), MXFP4Linear(128, 48, device="meta", rotation=torch.eye(64))
    assert empty.load_state_dict(layer.state_dict(), strict=False) == ([], [])
    meta.load_state_dict(layer.state_dict(), assign=True)
    torch.save(layer, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (empty, meta, unpickled, copy.deepcopy(layer).float().bfloat16()):
        assert torch.equal(other.rotation, orthogonal(32)) and torch.equal(other(x), layer(x))
    with pytest.raises(RuntimeError, match=r'Missing key.*"rotation"'):
        layer.load_state_dict(MXFP4Linear(128, 48).state_dict())


def test_a_rotation_loads_in_place_and_is_a_copy():
    rotation = orthogonal(32)
    layer = MXFP4Linear(128, 48, rotation=rotation)
    address = layer.rotation.data_ptr()
    layer.load_state_dict(MXFP4Linear(128, 48, rotation=orthogonal(32, 1)).state_dict())
    assert layer.rotation.data_ptr() == address and torch.equal(layer.rotation, orthogonal(32, 1))
    assert torch.equal(rotation, orthogonal(32))


@pytest.mark.parametrize(
    ("rotation", "error", "message"),
    [
        (torch.eye(32).int(), TypeError, "rotation must have dtype"),
        (torch.eye(32).tolist(), TypeError, "rotation must be a torch.Tensor"),
        (torch.eye(24), ValueError, r"rotation must be \[n, n\]"),
        (torch.ones(32, 64), ValueError, r"got shape \[32, 64\]"),
        (torch.tensor(1.0), ValueError, r"got shape \[\]"),
        (torch.eye(256), ValueError, "does not divide the input's 128"),
    ],
)
def test_a_bad_rotation_is_named(rotation, error, message):
    layer, packed = MXFP4Linear(128, 48), mxfp4_mm.pack(*mxfp4_mm.quantize(torch.ones(48, 128)))
    with pytest.raises(error, match=message):
        mxfp4_mm.linear(random_matrix(3, 128, 0), packed, rotation=rotation)
    with pytest.raises(error, match=message):
        layer.rotation = rotation
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(layer.state_dict() | {"rotation": rotation}, strict=False)
    assert layer.rotation is None


@pytest.mark.parametrize(("rotation", "message"), [(torch.ones(32, 32), "singular"), (torch.eye(32) / 0, "NaN")])
def test_from_linear_refuses_what_it_cannot_undo(rotation, message):
    with pytest.raises(ValueError, match=message):
        MXFP4Linear.from_linear(dense_layer(), rotation=rotation)


def test_gradients_pass_through():
    x, rotation = random_matrix(6, 128, 0).requires_grad_(), orthogonal(32).requires_grad_()
    grad = random_matrix(6, 128, 1)
    found = torch.autograd.grad(rotate(x, rotation), (x, rotation), grad)
    for one, other in zip(found, torch.autograd.grad(rotated(x, rotation), (x, rotation), grad.double()), strict=True):
        torch.testing.assert_close(one, other)


def test_rotated_layers_compile_whole():
    linear = MXFP4Linear.from_linear(dense_layer(), rotation=orthogonal(32))
    experts, _ = experts_and_reference(SwiGLU(), orthogonal(32), 4, "cpu")
    routes = torch.tensor([[0, 3], [2, -1], [1, 1]]), torch.ones(3, 2)
    for layer, inputs in ((linear, (random_matrix(3, 128, 0),)), (experts, (random_matrix(3, 96, 0), *routes))):
        assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs), layer(*inputs))
