"""MXFP4Experts: its numbers against a float64 reference and transformers' own experts, its routing and its checks."""

import pytest
import torch
from cases import random_matrix
from torch._dynamo.testing import CompileCounterWithBackend

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, SwiGLU, dequantize, quantize
from mxfp4_mm.formats.mxfp8 import from_mxfp8, to_mxfp8
from mxfp4_mm.nn.experts_op import first_half, second_half

E, H, INNER, TOP_K = 5, 96, 160, 2


def geglu(both):
    g, u = both.chunk(2, dim=-1)
    return torch.nn.functional.gelu(g.float()) * u


GATES = {"gpt-oss": SwiGLU.gpt_oss(), "plain": SwiGLU(), "halves with a limit": SwiGLU(limit=1.5)}
GATES |= {"function": geglu, "module": torch.nn.GLU()}
ROUNDED = {4: lambda x: dequantize(*quantize(x)), 8: lambda x: from_mxfp8(*to_mxfp8(x)), 16: lambda x: x}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def checkpoint(dtype=torch.bfloat16):
    """The arguments of from_packed. Products reach 10 or so, so a gate's limit matters."""
    gate_up, down = random_matrix(E * 2 * INNER, H, 1).view(E, -1, H), random_matrix(E * H, INNER, 2).view(E, H, -1) / 8
    biases = random_matrix(E, 2 * INNER, 3, dtype=dtype), random_matrix(E, H, 4, dtype=dtype)
    return *quantize(gate_up), *quantize(down), *biases


def call(tokens=7, device="cpu", dtype=torch.bfloat16, seed=0):
    logits = torch.randn(tokens, E, generator=torch.Generator().manual_seed(seed))
    weights, ids = logits.softmax(-1).topk(TOP_K)
    return random_matrix(tokens, H, seed, device, dtype), ids.to(device), weights.to(device)


def swiglu(gate, both):
    g, u = (both[0::2], both[1::2]) if gate.interleaved else both.chunk(2)
    if gate.limit:
        g, u = g.clamp(max=gate.limit), u.clamp(-gate.limit, gate.limit)
    return (u + gate.offset) * g * torch.sigmoid(gate.alpha * g)


def expected(tensors, gate, bits, x, ids, weights):
    """One token and one expert at a time, in float64."""
    gate_up, down = dequantize(*tensors[:2]).double(), dequantize(*tensors[2:4]).double()
    x, result = x.cpu(), torch.zeros(x.shape, dtype=torch.float64)
    for token, row in enumerate(ids.tolist()):
        for expert, weight in zip(row, weights[token].tolist(), strict=True):
            if expert == -1:
                continue
            both = gate_up[expert] @ ROUNDED[bits](x[token]).double() + tensors[4][expert]
            gated = (gate(both.to(x.dtype)) if callable(gate) else swiglu(gate, both)).to(x.dtype)
            result[token] += weight * (down[expert] @ ROUNDED[bits](gated).double() + tensors[5][expert])
    return result


def assert_near(output, wanted, tolerance=0.01):
    assert output.shape == wanted.shape
    assert (output.cpu().double() - wanted).norm() <= tolerance * wanted.norm()


@pytest.fixture(params=["gpt-oss", "function"])
def layer(request):
    return MXFP4Experts.from_packed(*checkpoint(), gate=GATES[request.param], activation_bits=16)


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_each_mode_and_gate_matches_float64(device, dtype, gate, bits):
    tensors, arguments = checkpoint(dtype), call(device=device, dtype=dtype)
    layer = MXFP4Experts.from_packed(*tensors, gate=GATES[gate], activation_bits=bits).to(device)
    output = layer(*arguments)
    assert output.dtype == dtype and torch.equal(layer(*arguments), output)
    # A GPU's sums differ in their last bit, which can move a rounding of the second product's input.
    tolerance = 0.01 if bits == 16 or device == "cpu" else 0.04
    assert_near(output, expected(tensors, GATES[gate], bits, *arguments), tolerance)


@pytest.mark.parametrize("gate", ["halves with a limit", "function"])
def test_every_backend_reads_the_layers_stacks(backend, gate):
    tensors, gate, arguments = checkpoint(), GATES[gate], call(device=backend.device)
    arguments[1][2, 0] = -1
    layer = MXFP4Experts.from_packed(*tensors, gate=gate, activation_bits=16).to(backend.device)
    assert_near(layer(*arguments), expected(tensors, gate, 16, *arguments))


@devices
@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0.01), (8, 0.06), (4, 0.3)])
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-moe"])
@torch.no_grad()
def test_it_stands_in_for_the_experts_of_transformers(device, bits, tolerance, family):
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    tensors, (x, ids, weights) = checkpoint(), call(33)
    state = {"gate_up_proj": dequantize(*tensors[:2]), "down_proj": dequantize(*tensors[2:4])}
    if family == "gpt-oss":
        theirs = gpt_oss.GptOssExperts(
            gpt_oss.GptOssConfig(num_local_experts=E, hidden_size=H, intermediate_size=INNER)
        )
        state = {key: stack.mT for key, stack in state.items()}
        state |= {"gate_up_proj_bias": tensors[4], "down_proj_bias": tensors[5]}
        ours = MXFP4Experts.from_packed(*tensors, gate=SwiGLU.gpt_oss(), activation_bits=bits)
    else:
        theirs = qwen.Qwen3MoeExperts(qwen.Qwen3MoeConfig(num_experts=E, hidden_size=H, moe_intermediate_size=INNER))
        ours = MXFP4Experts.from_packed(*tensors[:4], activation_bits=bits)
    theirs.load_state_dict(state)
    output = ours.to(device)(x.to(device), ids.to(device), weights.to(device))
    assert_near(output, theirs(x.float(), ids, weights), tolerance)


@devices
@pytest.mark.parametrize("row", [[-1, 3], [-1, -1], [4, 4], [0, 1]], ids=str)
def test_every_token_on_the_same_route(layer, device, row):
    x, ids, weights = call(device=device)
    ids[:] = torch.tensor(row)
    assert_near(layer.to(device)(x, ids, weights), expected(checkpoint(), layer.gate, 16, x, ids, weights))


@devices
def test_a_bad_id_or_a_nan_spoils_only_its_own_token(layer, device):
    x, ids, weights = call(device=device)
    clean = layer.to(device)(x, ids, weights)
    ids[0, 1], ids[1, 0], ids[2, 0], x[3, 40] = E, -2, 2**32, torch.nan
    output = layer(x, ids, weights)
    assert output[:4].isnan().all() and torch.equal(output[4:], clean[4:])


@devices
def test_no_tokens(layer, device):
    assert layer.to(device)(*call(0, device)).shape == (0, H)


@devices
def test_views_and_other_dtypes_mean_the_same(layer, device):
    x, ids, weights = call(device=device)
    weights = weights.bfloat16()
    output = layer.to(device)(x, ids, weights)
    assert torch.equal(layer(*(tensor.T.contiguous().T for tensor in (x, ids.int(), weights.double()))), output)
    shifted = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t) for t in (x, ids.int(), weights.float())]
    assert torch.equal(layer(*shifted), output)


@pytest.mark.parametrize("gate", GATES)
def test_the_state_dict_holds_the_checkpoint_under_gpt_oss_names(gate):
    tensors = checkpoint()
    layer = MXFP4Experts.from_packed(*tensors, gate=GATES[gate], activation_bits=8)
    state, originals = layer.state_dict(), checkpoint()
    for tensor in tensors:
        tensor.zero_()
    parts = [f"{name}_proj_{part}" for name in ("gate_up", "down") for part in ("blocks", "scales")]
    assert list(state) == [*parts, "gate_up_proj_bias", "down_proj_bias"]
    assert state["down_proj_blocks"].shape == (E, H, INNER // 32, 16)
    assert all(torch.equal(ours.view_as(given), given) for ours, given in zip(state.values(), originals, strict=True))
    twin = MXFP4Experts.from_packed(*state.values(), gate=GATES[gate], activation_bits=8)
    assert torch.equal(twin(*call()), layer(*call()))
    assert "num_experts=5, hidden_size=96, intermediate_size=160" in repr(layer) and "activation_bits=8" in repr(layer)


def test_gpt_oss_is_padded_by_under_one_percent():
    layer = MXFP4Experts(32, 2880, 2880, device="meta", gate=SwiGLU.gpt_oss(), activation_bits=16)
    assert sum(tensor.packed.nbytes for tensor in layer.parameters()) < 1.01 * 32 * 3 * 2880**2 * (1 / 2 + 1 / 32)


@pytest.mark.parametrize(
    ("device", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_it_is_one_graph_for_every_number_of_tokens(layer, device, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(layer.to(device), fullgraph=True, backend=counter)
    for tokens in (3, 7, 40):
        arguments = call(tokens, device)
        for tensor in arguments:
            torch._dynamo.mark_dynamic(tensor, 0)
        exact = compiler == "aot_eager" or not callable(layer.gate)  # Inductor rounds a gate in its own way.
        assert_near(compiled(*arguments), layer(*arguments).cpu().double(), 0 if exact else 0.01)
    [graph] = counter.graphs
    assert graph.code.count("torch.ops.") == graph.code.count("torch.ops.mxfp4_mm.experts") == 1 + callable(layer.gate)


@devices
def test_the_operator_passes_opcheck_and_checks_its_own_arguments(layer, device):
    operands = layer.to(device)._operands(*call(device=device))
    operands = operands._replace(gate_up_bias=operands.gate_up_bias.detach(), down_bias=None)
    operator = torch.ops.mxfp4_mm.experts.default  # It is called as released graphs do, without the rotations.
    assert set(torch.library.opcheck(operator, (*operands[:9], [7.0, 1.702, 1.0], 16)).values()) == {"SUCCESS"}
    for half in (first_half(operands), second_half(operands, random_matrix(7 * TOP_K, INNER, 0, device))):
        assert set(torch.library.opcheck(operator, (*half[:9], None, 16)).values()) == {"SUCCESS"}
    gated = *first_half(operands)[:9], [7.0, 1.702, 1.0], 16
    assert set(torch.library.opcheck(operator, gated).values()) == {"SUCCESS"}
    with pytest.raises(ValueError, match="both stacks need a gate"):
        operator(*operands[:9], None, 16)
    with pytest.raises(ValueError, match="the gate's result must have shape"):
        operator(*half._replace(x=half.x[1:])[:9], None, 16)
    with pytest.raises(ValueError, match="down_scales must have shape"):
        operator(*operands._replace(down_scales=operands.down_scales[1:])[:9], [7.0, 1.702, 1.0], 16)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_one_captured_graph_serves_every_routing(layer, tokens):
    arguments = call(tokens, "cuda")
    mxfp4_mm.warm_up(layer.cuda(), tokens, top_k=TOP_K, progress=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*arguments)
    for seed in (1, 2, 3):
        for tensor, fresh in zip(arguments, call(tokens, seed=seed), strict=True):
            tensor.copy_(fresh)
        if seed == 3:
            arguments[1].fill_(2)
        graph.replay()
        assert torch.equal(output, layer(*arguments))


def test_a_bad_call_is_named(layer):
    x, ids, weights = call()
    for arguments, error, message in [
        ((x.float(), ids, weights), TypeError, "x must have dtype"),
        ((x.half(), ids, weights), TypeError, "gate_up_proj_bias must have dtype torch.float16"),
        ((x[None], ids, weights), ValueError, r"x must be \[tokens, 96\]"),
        ((x.to("meta"), ids, weights), ValueError, "x and the weights must be on the same device"),
        ((x, weights, ids), TypeError, "topk_ids must have dtype torch.int32 or torch.int64"),
        ((x, ids.tolist(), weights), TypeError, "topk_ids must be a torch.Tensor"),
        ((x, ids[1:], weights[1:]), ValueError, r"topk_ids must be \[7, k\]"),
        ((x, ids.repeat(1, 9), weights.repeat(1, 9)), ValueError, "k from 1 to 16"),
        ((x, ids.to("meta"), weights), ValueError, "topk_ids must be on the same device"),
        ((x, ids, torch.ones(7, E)), ValueError, r"topk_weights must have shape \[7, 2\]"),
    ]:
        with pytest.raises(error, match=message):
            layer(*arguments)


@pytest.mark.parametrize(("gate", "message"), [(torch.relu, r"shape \[14, 160\], got \[14, 320\]"), (len, "Tensor")])
def test_a_gate_with_a_bad_result_is_named(gate, message):
    with pytest.raises((TypeError, ValueError), match=f"the gate's result must .*{message}"):
        MXFP4Experts.from_packed(*checkpoint(), gate=gate, activation_bits=16)(*call())


def test_a_gate_can_be_changed_for_one_that_reads_the_same_rows(layer):
    for name in ("module", "function", "gpt-oss"):
        layer.gate = GATES[name]
        assert_near(layer(*call()), expected(checkpoint(), GATES[name], 16, *call()))


def test_a_bad_layer_is_named(layer):
    tensors = checkpoint()
    for place, bad, error, message in [
        (0, tensors[0][0], ValueError, "gate_up_codes must have 3 dimensions"),
        (0, tensors[0][:, :32], ValueError, "with I a multiple of 32, got 32"),
        (1, tensors[1].view(torch.float8_e4m3fn), TypeError, "gate_up_scales has dtype .* NVFP4"),
        (2, tensors[2][1:], ValueError, r"down_codes must have shape \[5, 96, 80\]"),
        (3, tensors[3].to("meta"), ValueError, "down_scales must be on the same device"),
        (3, None, TypeError, "down_scales must be a torch.Tensor"),
        (4, tensors[5], ValueError, r"gate_up_bias must have shape \[5, 320\]"),
    ]:
        with pytest.raises(error, match=message):
            MXFP4Experts.from_packed(*tensors[:place], bad, *tensors[place + 1 :], activation_bits=4)
    for make, error, message in [
        (lambda: MXFP4Experts.from_packed(*tensors), TypeError, "activation_bits"),
        (lambda: MXFP4Experts(E, H, H, activation_bits=6), ValueError, "activation_bits must be 4, 8 or 16, got 6"),
        (lambda: MXFP4Experts(1025, H, H, activation_bits=4), ValueError, "num_experts must be from 1 to 1024"),
        (lambda: MXFP4Experts(E, H, 48, activation_bits=4), ValueError, "intermediate_size must be a multiple of 32"),
        (lambda: MXFP4Experts(E, H, H, gate=SwiGLU, activation_bits=4), TypeError, "gate must be an mxfp4_mm.SwiGLU"),
        (lambda: setattr(layer, "gate", SwiGLU()), ValueError, "gate.interleaved cannot change"),
        (lambda: SwiGLU(limit=0), ValueError, "limit must be positive"),
        (lambda: SwiGLU(alpha="1.702"), TypeError, "alpha must be a number"),
        (lambda: SwiGLU(offset=torch.nan), ValueError, "offset must be finite"),
        (lambda: SwiGLU(7.0), TypeError, "interleaved must be True or False"),
    ]:
        with pytest.raises(error, match=message):
            make()
