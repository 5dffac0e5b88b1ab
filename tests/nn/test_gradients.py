"""The backward pass of `linear` and the experts, against float64 autograd on the dequantized weights."""

import functools

import pytest
import torch
from cases import random_matrix
from float64 import rounded
from test_memory import Allocations
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, MXFP4Linear, SwiGLU, dequantize, quantize
from mxfp4_mm.nn import transposed
from mxfp4_mm.nn.experts_backward import through_gate
from mxfp4_mm.nn.low_rank import LowRank

E, H, INNER, TOP_K, EMPTY = 5, 96, 160, 3, 2
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class LearnedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.linspace(0.2, 0.8, INNER))

    def forward(self, both):
        g, u = both.chunk(2, dim=-1)
        return torch.tanh(self.slope * g) * u


GATES = {
    "gpt-oss": SwiGLU.gpt_oss,
    "plain": SwiGLU,
    "halves with a limit": functools.partial(SwiGLU, limit=1.5),
    "learned": LearnedGate,
}


def rotation(size=32):
    """Not symmetric, nor orthogonal."""
    return torch.randn(size, size, generator=torch.Generator().manual_seed(7)) / size**0.5


def linear_layer(n=70, k=96, bits=16, dtype=torch.bfloat16, **options):
    codes, scales = quantize(random_matrix(n, k, 1) / 8)
    bias = random_matrix(n, 32, 2, dtype=dtype)[:, 0]
    layer = MXFP4Linear.from_packed(codes, scales, bias, activation_bits=bits, **options)
    layer.bias.requires_grad_()
    return layer


def experts_layer(gate="gpt-oss", bits=16, dtype=torch.bfloat16, **options):
    """Products reach 10 or so, so a gate's limit matters."""
    gate_up = random_matrix(E * 2 * INNER, H, 1).view(E, -1, H) / 3
    down = random_matrix(E * H, INNER, 2).view(E, H, -1) / 32
    biases = random_matrix(E, 2 * INNER, 3, dtype=dtype), random_matrix(E, H, 4, dtype=dtype)
    stacks = *quantize(gate_up), *quantize(down)
    layer = MXFP4Experts.from_packed(*stacks, *biases, gate=GATES[gate](), activation_bits=bits, **options)
    layer.gate_up_proj_bias.requires_grad_(), layer.down_proj_bias.requires_grad_()
    return layer


def call(layer, tokens=9, dtype=torch.bfloat16):
    """One expert has no token, one token has no expert, one has one fewer, and one has the same expert twice."""
    device, generator = next(layer.parameters()).device, torch.Generator().manual_seed(0)
    if isinstance(layer, MXFP4Linear):
        return (random_matrix(2 * tokens, layer.in_features, 0, device, dtype).unflatten(0, (2, -1)).requires_grad_(),)
    logits = torch.randn(tokens, E, generator=generator).index_fill(1, torch.tensor(EMPTY), -torch.inf)
    weights, ids = logits.softmax(-1).topk(TOP_K)
    ids[:1], ids[1:2, 1], ids[2:3, 0] = -1, -1, ids[2:3, 1]
    return (
        random_matrix(tokens, H, 0, device, dtype).requires_grad_(),
        ids.to(device),
        weights.to(device).requires_grad_(),
    )


def gradients(function, layer, arguments):
    """Of the arguments, and of the layer's parameters that want one."""
    leaves = [tensor for tensor in (*arguments, *layer.parameters()) if tensor.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    output = function(*arguments)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output))
    return [leaf.grad for leaf in leaves]


def as_input(x, dtype, rotation, bits):
    """Rotated and rounded as a product's input is, with the gradient passing straight through each rounding."""
    if rotation is not None:
        x = x + (x.to(dtype) - x).detach()
        x = (x.unflatten(-1, (-1, len(rotation))) @ rotation.to(x)).flatten(-2)
    return x + (rounded(x.detach().to(dtype), bits) - x).detach()


def swiglu(gate, both, dtype):
    g, u = (both[0::2], both[1::2]) if gate.interleaved else both.chunk(2)
    if gate.limit:  # As in a 16-bit model, the rounded product says what is past the limit.
        past = [(part.to(dtype) > gate.limit) for part in (g, u.abs())]
        g, u = (
            g.clamp(max=gate.limit).detach().where(past[0], g),
            u.clamp(-gate.limit, gate.limit).detach().where(past[1], u),
        )
    return (u + gate.offset) * g * torch.sigmoid(gate.alpha * g)


def in_float64(layer, x, ids=None, weights=None):
    state, bits, dtype, x = layer.state_dict(), layer.activation_bits, x.dtype, x.cpu().double()
    if ids is None:
        weight = dequantize(state["weight"], state["weight_scale"]).to(x)
        return as_input(x, dtype, layer.rotation, bits) @ weight.T + layer.bias.to(x)
    up, down = (
        dequantize(state[f"{name}_proj_blocks"], state[f"{name}_proj_scales"]).to(x) for name in ("gate_up", "down")
    )
    x, rows = as_input(x, dtype, layer.gate_up_proj_rotation, bits), []
    for token, row in enumerate(ids.tolist()):
        rows.append(torch.zeros(H, dtype=x.dtype))
        for expert, weight in zip(row, weights[token].to(x), strict=True):
            if expert == -1:
                continue
            both = up[expert] @ x[token] + layer.gate_up_proj_bias[expert].to(x)
            if isinstance(layer.gate, SwiGLU):
                gated = swiglu(layer.gate, both, dtype)
            else:  # Its values are those of 16-bit arithmetic.
                gated = layer.gate(both.to(ids.device))
                gated = (gated + (layer.gate(both.to(ids.device, dtype)) - gated).detach()).cpu()
            gated = as_input(gated, dtype, layer.down_proj_rotation, bits)
            rows[-1] = rows[-1] + weight * (down[expert] @ gated + layer.down_proj_bias[expert].to(x))
    return torch.stack(rows)


def assert_matches_float64(layer, dtype=torch.bfloat16, tolerance=0.01, function=None):
    arguments = call(layer, dtype=dtype)
    found = gradients(function or layer, layer, arguments)
    for ours, expected in zip(found, gradients(functools.partial(in_float64, layer), layer, arguments), strict=True):
        assert (ours.double() - expected.double()).norm() < tolerance * expected.double().norm()
    return found


def assert_same(found, expected):
    assert found and all(torch.equal(ours, theirs) for ours, theirs in zip(found, expected, strict=True))


@pytest.fixture(params=["linear", "gpt-oss", "learned"])
def layer(request):
    return linear_layer() if request.param == "linear" else experts_layer(request.param)


@dtypes
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("rotated", [False, True])
def test_linear_in_each_mode(dtype, bits, rotated):
    assert_matches_float64(linear_layer(bits=bits, dtype=dtype, rotation=rotation() if rotated else None), dtype)


@dtypes
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("rotated", [False, True])
def test_experts_in_each_mode_and_with_each_gate(dtype, bits, gate, rotated):
    layer = experts_layer(gate, bits, dtype, rotation=(rotation(), rotation(16)) if rotated else None)
    x, weights, up_bias, down_bias, *_ = assert_matches_float64(layer, dtype)
    assert not any(each.any() for each in (x[0], weights[0], weights[1, 1], up_bias[EMPTY], down_bias[EMPTY]))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(linear_layer, id="linear"),
        pytest.param(experts_layer, id="experts"),
        pytest.param(lambda: experts_layer("learned"), id="learned", marks=pytest.mark.slow),
        pytest.param(lambda: experts_layer("plain", 4, rotation=rotation()), id="4 bits", marks=pytest.mark.slow),
        pytest.param(lambda: experts_layer("plain", 8, torch.float16), id="8 bits", marks=pytest.mark.slow),
    ],
)
def test_every_backend(backend, make):
    layer = make().to(backend.device)
    # A GPU's sums differ in their last bit, which can move a rounding of the second product's input.
    found = assert_matches_float64(layer, layer._float_dtype(), 0.02 if layer.activation_bits == 16 else 0.04)
    if backend.device == "cuda":
        assert_same(gradients(layer, layer, call(layer, dtype=layer._float_dtype())), found)


@pytest.mark.parametrize("backend", ["gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_gates_kernel_on_a_row_of_several_blocks(backend):
    both, grad = random_matrix(2, 2 * 2880, 0) * 4, random_matrix(2, 2880, 1)
    factors, exact = torch.tensor([0.3, -2], requires_grad=True), both.double().requires_grad_()
    gated = torch.stack([swiglu(SwiGLU.gpt_oss(), row, both.dtype) for row in exact])
    (gated * factors[:, None]).backward(grad.double())
    found = through_gate(*(each.detach().to(backend.device) for each in (both, grad, factors)), (7.0, 1.702, 1.0))
    torch.testing.assert_close(found[0].cpu().double(), exact.grad, rtol=2**-7, atol=1e-5)
    torch.testing.assert_close(found[1].cpu(), factors.grad, rtol=1e-4, atol=0)


@pytest.mark.parametrize("learner", range(4), ids=["x", "weights", "gate_up_bias", "down_bias"])
@pytest.mark.parametrize("gate", ["plain", "learned"])
def test_each_gradient_of_the_experts_alone(learner, gate):
    layer = experts_layer(gate)
    x, ids, weights = call(layer)
    together = gradients(layer, layer, (x, ids, weights))
    layer.requires_grad_(False)
    for place, leaf in enumerate((x, weights, layer.gate_up_proj_bias, layer.down_proj_bias)):
        leaf.requires_grad_(place == learner)
    assert_same(gradients(layer, layer, (x, ids, weights)), [together[learner]])


def test_the_function_has_the_layers_gradients():
    layer = linear_layer()
    packed = mxfp4_mm.pack(layer.state_dict()["weight"], layer.weight_scale)
    assert_matches_float64(layer, function=lambda x: mxfp4_mm.linear(x, packed, layer.bias))


def test_no_tokens_and_no_experts_give_zeros(layer):
    calls = [call(layer, 0), *([call(layer, 1)] if isinstance(layer, MXFP4Experts) else [])]
    assert not any(gradient.any() for arguments in calls for gradient in gradients(layer, layer, arguments))


def test_the_gradient_of_a_sum_has_no_strides(layer):
    arguments = call(layer)
    output = layer(*arguments)
    expected = torch.autograd.grad(output, arguments[0], torch.ones_like(output), retain_graph=True)
    assert_same(torch.autograd.grad(output.sum(), arguments[0]), expected)


@devices
@pytest.mark.parametrize("slab", [1, 2**16, 2**17], ids=["rows", "an expert", "two experts"])
def test_in_slabs(layer, device, slab, monkeypatch):
    monkeypatch.setattr(transposed, "SLAB_BYTES", slab)
    assert_matches_float64(layer.to(device), tolerance=0.02)


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_one_slab_is_alive_at_a_time_and_none_outlives_the_call(kind, monkeypatch):
    monkeypatch.setattr(transposed, "SLAB_BYTES", slab := 2**21)
    monkeypatch.setattr("mxfp4_mm.backends.common.expand.CPU_SLAB", 2**13)
    x = random_matrix(2, 256, 0).requires_grad_()
    if kind == "linear":
        grad, operands = x.new_ones(2, 2**14), MXFP4Linear(256, 2**14)
        product = functools.partial(transposed.times_weight, grad, *map(operands._packed, operands._keys))
    else:
        layer, routes = (
            MXFP4Experts(32, 256, 256, activation_bits=16),
            transposed.Routes(torch.arange(32).view(2, 16), 32),
        )
        product = functools.partial(routes.times_stack, x.new_ones(32, 512), *map(layer._packed, layer._keys[:2]))
    with Allocations() as allocations:
        product()
    assert slab < allocations.peak < 1.5 * slab and not allocations.alive


def test_only_inputs_are_kept_and_nothing_under_no_grad(layer):
    arguments, kept = call(layer), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        with torch.no_grad():
            inferred = layer(*arguments)
        assert not kept
        assert torch.equal(layer(*arguments), inferred)
    if not isinstance(getattr(layer, "gate", None), nn.Module):
        own = [getattr(tensor, "packed", tensor) for tensor in (*arguments, *layer.parameters())]
        assert kept and {tensor.data_ptr() for tensor in kept} <= {tensor.data_ptr() for tensor in own}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(layer, reentrant):
    arguments = call(layer)
    checkpointed = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    assert_same(gradients(checkpointed, layer, arguments), gradients(layer, layer, arguments))


@devices
@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
def test_autocast_gives_float32_leaves_the_same_gradients(layer, device, inside):
    arguments = call(layer.to(device))
    expected = gradients(layer, layer, arguments)
    arguments = arguments[0].detach().float().requires_grad_(), *arguments[1:]
    with torch.autocast(device, torch.bfloat16, enabled=inside):
        found = gradients(torch.autocast(device, torch.bfloat16)(layer.float()), layer, arguments)
    assert all(each.dtype == torch.float32 for each in found)
    assert_same(found, [each.float() for each in expected])


@pytest.mark.parametrize(
    ("device", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_one_compiled_graph_trains_on_every_number_of_tokens(layer, device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(layer.to(device), fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in ((9, "default"), (14, "fail_on_recompile")):
        arguments = call(layer, tokens)
        with torch.compiler.set_stance(stance):
            found = gradients(
                compiled, layer, [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arguments]
            )
        for ours, eager in zip(found, gradients(layer, layer, arguments), strict=True):
            assert (ours - eager).norm() <= (0 if compiler == "aot_eager" else 0.02) * eager.norm()


@pytest.mark.gpu
def test_many_tokens_give_the_same_bits_each_time():
    layer = experts_layer().cuda()
    arguments = call(layer, 5000)
    assert_same(gradients(layer, layer, arguments), gradients(layer, layer, arguments))


@devices
@pytest.mark.parametrize("ids", [[3] * 200, [0, 4] * 65, [4, 1, 1], [], [*range(E)] * 64 + [0]], ids=len)
def test_a_low_rank_update_is_that_of_each_rows_expert(device, ids):
    ids, generator = torch.tensor(ids, dtype=torch.int64, device=device), torch.Generator().manual_seed(0)
    shapes = (len(ids), 8), (E, 3, 8), (E, 6, 3)
    rows, a, b = leaves = [
        torch.randn(shape, generator=generator).double().to(device).requires_grad_() for shape in shapes
    ]
    found, expected = LowRank(a, b)(rows, ids), torch.einsum("pnr,prk,pk->pn", b[ids], a[ids], rows)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (found, expected)))
