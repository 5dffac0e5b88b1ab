"""Rotated inputs, against float64."""

import copy
import io
from functools import partial

import pytest
import torch
from cases import orthogonal, random_matrix
from float64 import assert_rounded_from, assert_rows_close, operand, rotated, rounded
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, MXFP4Linear, SwiGLU
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.rotation import rotate

on_each_device = pytest.mark.parametrize(
    "backend", ["cpu", "gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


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

    def reference(x, ids, weights):
        first, second = rotation if isinstance(rotation, tuple) else (rotation, rotation)
        both = torch.einsum("th,tknh->tkn", operand(x, first, bits), up[ids])
        gated = swiglu(both if isinstance(gate, SwiGLU) else both.bfloat16()).bfloat16()
        results = torch.einsum("tki,tkhi->tkh", operand(gated, second, bits), down[ids])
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


@pytest.mark.parametrize("gate", [None, SwiGLU(), swiglu], ids=["linear", "SwiGLU", "any gate"])
def test_a_layer_gives_its_rotations_gradients(gate):
    x, routes = random_matrix(6, 96, 0), (torch.tensor([[0, 3], [2, -1], [1, 1]] * 2), torch.rand(6, 2) + 0.5)
    if gate is None:
        weight = mxfp4_mm.quantize(random_matrix(96, 96, 1))
        layer = MXFP4Linear.from_packed(*weight, rotation=orthogonal(32))
        rotations = (layer.rotation.requires_grad_(),)
        output, expected = layer(x), rotated(x, *rotations) @ mxfp4_mm.dequantize(*weight).double().T
    else:
        rotations = orthogonal(32).requires_grad_(), orthogonal(16).requires_grad_()
        layer, reference = experts_and_reference(gate, rotations, 16, "cpu")
        lent = dict(zip(("gate_up_proj_rotation", "down_proj_rotation"), rotations, strict=True))
        output, expected = torch.func.functional_call(layer, lent, (x, *routes)), reference(x, *routes)
    grad = random_matrix(6, 96, 2)
    found = torch.autograd.grad(output, rotations, grad)
    for one, other in zip(found, torch.autograd.grad(expected, rotations, grad.double()), strict=True):
        assert (one - other).norm() < 0.02 * other.norm()


def test_a_large_rotation_takes_a_launch_of_its_own():
    stack = mxfp4_mm.quantize(random_matrix(512, 256, 1)[None] / 8)
    weight, x = [each[0, :256] for each in stack], random_matrix(3, 256, 0)
    large = torch.block_diag(*[orthogonal(32)] * 8)
    routes, down = (torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, 1)), [each[None] for each in weight]
    for make, inputs in (
        (partial(MXFP4Linear.from_packed, *weight), (x,)),
        (partial(MXFP4Experts.from_packed, *stack, *down), (x, *routes)),
    ):
        outputs = [make(activation_bits=4, rotation=rotation)(*inputs) for rotation in (large, orthogonal(32))]
        assert torch.equal(*outputs)


def test_any_form_of_a_rotation_gives_the_same():
    packed, x = mxfp4_mm.pack(*mxfp4_mm.quantize(random_matrix(48, 128, 1))), random_matrix(3, 128, 0)
    rotation = orthogonal(32).bfloat16().float()
    unaligned = torch.cat([rotation[0, :1], rotation.flatten()])[1:].view(32, 32)
    with emulate():
        expected = mxfp4_mm.linear(x, packed, rotation=rotation)
        for form in (rotation.bfloat16(), rotation.double(), rotation.T.contiguous().T, unaligned):
            assert torch.equal(mxfp4_mm.linear(x, packed, rotation=form), expected)


def test_the_operators_check_their_rotations():
    packed, x = mxfp4_mm.pack(*mxfp4_mm.quantize(random_matrix(48, 256, 1))), random_matrix(3, 256, 0)
    arguments = x.requires_grad_(), packed._codes, packed._scales, 48, None, 4
    checks = torch.library.opcheck(torch.ops.mxfp4_mm.linear.default, (*arguments, orthogonal(32).requires_grad_()))
    assert set(checks.values()) == {"SUCCESS"}
    for size, message in ((256, "at most 128"), (24, r"must be \[n, n\]")):
        with pytest.raises(ValueError, match=message):
            torch.ops.mxfp4_mm.linear(*arguments, torch.eye(size))


def test_rotated_layers_compile_whole():
    linear = MXFP4Linear.from_linear(dense_layer(), rotation=orthogonal(32))
    experts, _ = experts_and_reference(SwiGLU(), orthogonal(32), 4, "cpu")
    routes = torch.tensor([[0, 3], [2, -1], [1, 1]]), torch.ones(3, 2)
    for layer, inputs in ((linear, (random_matrix(3, 128, 0),)), (experts, (random_matrix(3, 96, 0), *routes))):
        counter = CompileCounterWithBackend("aot_eager")
        assert torch.equal(torch.compile(layer, backend=counter, fullgraph=True)(*inputs), layer(*inputs))
        assert counter.graphs[0].code.count("torch.ops.") == 1
