"""mxfp4_mm.linear: its numbers on every backend, and how it lives with autograd, tracing, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from cases import assert_right, needs_jit_trace, random_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import mxfp4_mm
import reference

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
N, K = 37, 1440
launch_counts = pytest.mark.parametrize(("m", "k"), [(3, K), (12, K), (70, K), (70, 8192)])  # On Hopper: 1, 2, 2 and 3


def linear4(x, packed, bias=None, activation_bits=4):
    """The mode that reference.py computes."""
    return mxfp4_mm.linear(x, packed, bias, activation_bits=activation_bits)


def weights(n=N, k=K, device="cpu", dtype=torch.bfloat16):
    """A packed weight, a bias, and the function that they should compute."""
    codes, scales = reference.quantize(random_matrix(n, k, 1, device))
    bias = torch.linspace(-8, 8, n).to(device, dtype)

    def expected(x, bias=None):
        product = reference.dequantize(*reference.quantize(x.reshape(-1, k))) @ reference.dequantize(codes, scales).T
        return (product if bias is None else product + bias).to(x.dtype).view(*x.shape[:-1], n)

    return mxfp4_mm.pack(codes, scales), bias, expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(3, N, K), (70, 131, 96), (300, 1, 32)])
def test_any_n_and_k_with_a_bias(backend, dtype, m, n, k):
    packed, bias, expected = weights(n, k, backend.device, dtype)
    x = random_matrix(m, k, 0, backend.device, dtype)
    assert_right(linear4(x, packed, bias), expected(x, bias))


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("bits", "least", "most"), [(16, 0, 2**-8), (8, 0.01, 0.04), (4, 0.08, 0.15)])
def test_each_mode_reaches_the_kernels_by_every_route(device, dtype, bits, least, most):
    dense = torch.nn.Linear(K, N, dtype=dtype, device=device).requires_grad_(False)
    dense.weight.copy_(random_matrix(N, K, 1))
    plain, x = mxfp4_mm.quantize(dense.weight), random_matrix(9, K, 0, device, dtype)
    output = mxfp4_mm.linear(x, mxfp4_mm.pack(*plain), dense.bias, activation_bits=np.int64(bits))
    exact = x.double() @ mxfp4_mm.dequantize(*plain).double().T + dense.bias
    assert least < (output - exact).norm() / exact.norm() < most
    loaded = mxfp4_mm.MXFP4Linear(K, N, device=device, dtype=dtype, activation_bits=bits)
    changed = mxfp4_mm.MXFP4Linear.from_linear(dense, activation_bits=8 if bits == 4 else 4)
    changed.activation_bits = bits
    loaded.load_state_dict(changed.state_dict())
    from_linear = mxfp4_mm.MXFP4Linear.from_linear(dense, activation_bits=bits)
    for layer in (
        loaded,
        changed,
        from_linear,
        mxfp4_mm.MXFP4Linear.from_packed(*plain, dense.bias, activation_bits=bits),
    ):
        assert torch.equal(layer(x), output) and f"activation_bits={bits}" in repr(layer)
    assert torch.equal(loaded(x.requires_grad_()), output)  # Through the operator.


def test_a_forgotten_mode_gives_the_exact_product_of_the_stored_weights():
    dense, x = torch.nn.Linear(K, N, bias=False, dtype=torch.bfloat16), random_matrix(9, K, 0)
    plain, layer = mxfp4_mm.quantize(dense.weight), mxfp4_mm.MXFP4Linear
    exact = (x.double() @ mxfp4_mm.dequantize(*plain).double().T).bfloat16()
    loaded = layer(K, N, bias=False)
    loaded.load_state_dict(layer.from_packed(*plain, activation_bits=4).state_dict())
    assert torch.equal(mxfp4_mm.linear(x, mxfp4_mm.pack(*plain)), exact)
    assert all(torch.equal(each(x), exact) for each in (loaded, layer.from_linear(dense), layer.from_packed(*plain)))


@pytest.mark.parametrize("bits", [6, 32, 0, True, "16", 8.0, None, torch.bfloat16], ids=repr)
def test_any_other_mode_is_named(bits):
    layer = mxfp4_mm.MXFP4Linear
    for call in (
        lambda: mxfp4_mm.linear(random_matrix(3, 32, 0), weights(k=32)[0], activation_bits=bits),
        lambda: layer(32, 8, activation_bits=bits),
        lambda: layer.from_linear(torch.nn.Linear(32, 8), activation_bits=bits),
        lambda: layer.from_packed(*mxfp4_mm.quantize(torch.ones(8, 32)), activation_bits=bits),
        lambda: setattr(layer(32, 8), "activation_bits", bits),
    ):
        with pytest.raises((TypeError, ValueError), match=r"activation_bits must be .*4, 8 or 16, got"):
            call()


@devices
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_and_meta_tensors(device, compiled):
    packed, bias, _ = weights(device=device, dtype=torch.float32)
    x = random_matrix(3, K, 0, device, torch.float32)
    torch.compiler.reset()
    linear = torch.compile(linear4, fullgraph=True, backend="aot_eager") if compiled else linear4
    with torch.autocast(device, torch.float16):
        output = linear(x, packed, bias, activation_bits=16)
    assert output.dtype == torch.float16
    assert torch.equal(output, mxfp4_mm.linear(x.half(), packed, bias.half(), activation_bits=16))
    meta = linear(x.to("meta", torch.float16)[None], packed.to("meta"))
    assert (meta.device.type, meta.shape, meta.dtype) == ("meta", (1, 3, N), torch.float16)


def test_a_float32_llama_runs_under_autocast_after_the_swap():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
    llama, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=40, attention_bias=True, **sizes)), torch.arange(9)[None]
    with torch.no_grad(), torch.autocast("cpu"):
        before = llama(tokens).logits
        for name, dense in list(llama.model.named_modules()):
            if isinstance(dense, torch.nn.Linear):
                llama.model.set_submodule(name, mxfp4_mm.MXFP4Linear.from_linear(dense, activation_bits=16))
        after = llama(tokens).logits
    assert after.dtype == before.dtype and 0 < (after - before).norm() < 0.2 * before.norm()


def test_the_bias_may_be_a_view(backend):
    packed, bias, expected = weights(device=backend.device)
    x = random_matrix(3, K, 0, backend.device)
    for view in (bias.repeat_interleave(2)[::2], torch.cat([bias, bias])[N:]):
        assert_right(linear4(x, packed, view), expected(x, bias))


def test_the_ends_of_float16(backend):
    packed, bias, expected = weights(device=backend.device, dtype=torch.float16)
    x = random_matrix(3, K, 0, backend.device, torch.float16)
    x[0] *= 2.0**-20  # Subnormal.
    x[1, 0] = 65504  # Quantizes to 2^16, which float16 cannot hold.
    x[2, 0] = torch.inf
    output, wanted = linear4(x, packed, 0 * bias), expected(x)
    assert wanted[0].any() and torch.equal(output[0], wanted[0])
    assert_right(output, wanted)


@settings(max_examples=30)
@given(leading=st.lists(st.integers(0, 3), max_size=3), n=st.integers(0, 40), groups=st.integers(1, 9))
def test_any_leading_dimensions(leading, n, groups):
    packed, bias, expected = weights(n, 32 * groups)
    x = random_matrix(torch.Size(leading).numel(), 32 * groups, 0).view(*leading[::-1], 32 * groups)
    x = x.permute(*reversed(range(len(leading))), -1)
    assert_right(linear4(x, packed, bias), expected(x, bias))


def test_the_cpu_path_joins_its_slabs():
    packed, bias, expected = weights(150, 2**14)
    x = random_matrix(2, 2**14, 0)
    assert torch.equal(linear4(x, packed, bias), expected(x, bias))


def test_a_bad_argument_is_named():
    packed, bias, _ = weights()
    x = random_matrix(3, K, 0)
    for arguments, error, message in [
        ((x.float(), packed), TypeError, "x must have dtype torch.bfloat16 or torch.float16"),
        ((None, packed), TypeError, "x must be a torch.Tensor"),
        ((x[:, :32], packed), ValueError, "last dimension of x must be the weight's K, 1440"),
        ((x[0, 0], packed), ValueError, "last dimension of x"),
        ((x.to("meta"), packed), ValueError, "same device, got meta and cpu"),
        ((x, mxfp4_mm.quantize(x)), TypeError, "packed must be the result of mxfp4_mm.pack"),
        ((x, packed, bias.half()), TypeError, "bias must have dtype torch.bfloat16"),
        ((x, packed, bias[1:]), ValueError, r"bias must have shape \[37\]"),
        ((x, packed, bias.to("meta")), ValueError, "bias must be on the same device"),
    ]:
        with pytest.raises(error, match=message):
            linear4(*arguments)


def test_the_operator_checks_its_own_arguments():
    packed, x = weights()[0], random_matrix(3, K, 0)
    with pytest.raises(ValueError, match="codes must have shape"):
        torch.ops.mxfp4_mm.linear(x, packed._codes, packed._scales, N + 16, None, 4)


@devices
@pytest.mark.parametrize("has_bias", [False, True])
def test_opcheck(device, has_bias):
    packed, bias, _ = weights(device=device)
    arguments = (random_matrix(3, K, 0, device), packed._codes, packed._scales, N, bias if has_bias else None, 4)
    assert set(torch.library.opcheck(torch.ops.mxfp4_mm.linear.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", pytest.param("jit", marks=needs_jit_trace)])
def test_tracers_record_the_operator(tracer):
    packed, bias, expected = weights()
    trace = torch.jit.trace if tracer == "jit" else lambda call, x: make_fx(call)(x)
    traced = trace(lambda x: linear4(x, packed, bias), random_matrix(3, K, 0))
    x = random_matrix(3, K, 2)
    assert "mxfp4_mm.linear" in traced.code and torch.equal(traced(x), expected(x, bias))


@pytest.mark.parametrize(
    ("device", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_one_compiled_graph_serves_every_m(device, compiler):
    packed, bias, _ = weights(device=device)
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(lambda x: linear4(x, packed, bias), fullgraph=True, backend=counter)
    for m in (3, 4, 70):
        x = random_matrix(m, K, m, device)[None]
        torch._dynamo.mark_dynamic(x, 1)
        assert torch.equal(compiled(x), linear4(x, packed, bias))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_compiled_graph_replays_equal_eager_calls():
    layer = mxfp4_mm.MXFP4Linear.from_linear(torch.nn.Linear(K, N, dtype=torch.bfloat16, device="cuda"))
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for seed in range(5):
            x = random_matrix(3, K, seed, "cuda")
            assert torch.equal(compiled(x), layer(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@launch_counts
def test_graph_replays_equal_eager_calls(m, k):
    packed, bias, _ = weights(k=k, device="cuda")
    x = random_matrix(m, k, 0, "cuda")
    linear4(x, packed, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = linear4(x, packed, bias)
    for seed in (1, 2, 3):
        x.copy_(random_matrix(m, k, seed))
        graph.replay()
        assert torch.equal(output, linear4(x, packed, bias))


@pytest.mark.gpu
@launch_counts
def test_threads_on_their_own_streams_agree(m, k):
    packed, bias, expected = weights(k=k, device="cuda")
    inputs = [random_matrix(m, k, seed, "cuda") for seed in range(4)]
    torch.cuda.synchronize()
    together = Barrier(len(inputs))

    def work(source):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            together.wait(60)
            linear4(x, packed, bias)
            torch.cuda._sleep(10**8)  # A launch on any other stream would now overtake the copy.
            x.copy_(source)
            return torch.stack([linear4(x, packed, bias) for _ in range(50)]).cpu()

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, inputs))
    for x, outputs in zip(inputs, results, strict=True):
        alone = linear4(x, packed, bias)
        assert_right(alone, expected(x, bias))
        assert (outputs == alone.cpu()).all()
