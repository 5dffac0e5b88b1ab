"""The mixture of experts, on every backend, against float64."""

import functools
import math

import pytest
import torch
from cases import GPU_BACKENDS, on_gpu, random_matrix
from float64 import Layer, assert_rows_close

from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime import limits
from mxfp4_mm.runtime.problem import ExpertOperands

E, H, INTERMEDIATE, TOP_K = 5, 288, 96, 3
with_kernels = pytest.mark.parametrize(
    "backend", ["gfx950", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS)], indirect=True
)
all_bits = pytest.mark.parametrize("bits", [4, 8, 16])


@functools.cache
def usual_layer():
    """With a limit that many values reach."""
    return Layer(E, H, INTERMEDIATE, (1.5, 1.702, 1.0))


def random_call(tokens, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(tokens)
    ids = torch.randint(E, (tokens, TOP_K), generator=generator)
    return random_matrix(tokens, H, 0, dtype=dtype), ids, torch.rand(tokens, TOP_K, generator=generator)


def run(backend, layer, call, bits):
    return gemm.experts(layer.operands(*call, backend.device), layer.intermediate, layer.gate, bits).cpu()


def assert_right(backend, layer, call, bits):
    output = run(backend, layer, call, bits)
    assert output.dtype == call[0].dtype
    if bits == 8 and backend.name == "gpu":  # Hopper's scales cover a row.
        assert_rows_close(output, layer.expected(*call, 16), 0.1)
    else:  # A last bit of the gate's result can change a code.
        assert_rows_close(output, layer.expected(*call, bits), 0.004 if bits == 16 else 0.015)
    return output


@all_bits
@pytest.mark.parametrize("tokens", [1, 5, 130])
def test_the_result_is_float64s(backend, bits, tokens):
    assert_right(backend, usual_layer(), random_call(tokens), bits)


@pytest.mark.parametrize("bits", [pytest.param(4, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow), 16])
def test_float16_with_no_bias_no_limit_and_narrow_routing(backend, bits):
    layer = Layer(E, H, INTERMEDIATE, (math.inf, 1.0, 0.0), torch.float16, biases=False)
    x, ids, weights = random_call(5, torch.float16)
    assert_right(backend, layer, (x, ids.int(), weights.half()), bits)


@pytest.mark.parametrize("tokens", [5, 130])
def test_every_pair_on_one_expert(backend, tokens):
    x, ids, weights = random_call(tokens)
    assert_right(backend, usual_layer(), (x, ids.fill_(E - 1), weights), 16)


def test_an_id_of_minus_one_adds_nothing_whatever_its_weight(backend):
    x, ids, weights = random_call(5)
    ids[0], ids[2, 1] = -1, -1
    output = assert_right(backend, usual_layer(), (x, ids, weights.masked_fill(ids < 0, torch.nan)), 16)
    assert not output[0].any()
    assert not run(backend, usual_layer(), (x, ids.fill_(-1), weights), 16).any()


@pytest.mark.parametrize("bad", [E, -2, 2**32])
def test_an_id_of_no_expert_makes_its_row_nan(backend, bad):
    x, ids, weights = random_call(5)
    clean = run(backend, usual_layer(), (x, ids, weights), 16)
    ids[4, 1] = bad
    output = run(backend, usual_layer(), (x, ids, weights), 16)
    assert output[4].isnan().all() and torch.equal(output[:4], clean[:4])


@all_bits
def test_a_nan_passes_the_limit_and_touches_no_other_token(backend, bits):
    x, ids, weights = random_call(5)
    clean = run(backend, usual_layer(), (x, ids, weights), bits)
    x[0, 7] = torch.nan
    output = run(backend, usual_layer(), (x, ids, weights), bits)
    assert output[0].isnan().all() and torch.equal(output[1:], clean[1:])


def run_in_halves(backend, layer, call, bits):
    """With the gate in torch, between the two GEMMs."""
    operands, (limit, alpha, offset) = layer.operands(*call, backend.device), layer.gate
    first = operands._replace(down_b=None, down_scales=None, down_bias=None)
    both = gemm.experts(first, layer.intermediate, None, bits).float()
    g, u = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
    gated = ((u + offset) * g * torch.sigmoid(alpha * g)).to(call[0].dtype)
    second = operands._replace(x=gated, gate_up_b=None, gate_up_scales=None, gate_up_bias=None)
    return gemm.experts(second, layer.intermediate, None, bits).cpu()


@pytest.mark.parametrize(("tokens", "bits"), [(1, 16), (5, 16), (130, 16), (130, 8)])
def test_each_gemm_runs_alone(backend, tokens, bits):
    x, ids, weights = random_call(tokens)
    ids[0, 1] = -1
    output = run_in_halves(backend, usual_layer(), (x, ids, weights), bits)
    assert_rows_close(output, usual_layer().expected(x, ids, weights, 16), 0.01 if bits == 16 else 0.1)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_each_gemm_alone_splits_its_tokens_past_the_limit(backend, monkeypatch, request):
    whole = run_in_halves(backend, usual_layer(), random_call(5), 16)
    gemm.forget()
    request.addfinalizer(gemm.forget)
    monkeypatch.setattr(limits, "MAX_BYTES", H * INTERMEDIATE)
    many = [torch.cat(8 * [each]) for each in random_call(5)]
    assert torch.equal(run_in_halves(backend, usual_layer(), many, 16), whole.repeat(8, 1))
    assert gemm.experts_runner.cache_info().currsize > 2


def test_no_tokens(backend):
    x, ids, weights = (each[:0] for each in random_call(1))
    assert run(backend, usual_layer(), (x, ids, weights), 16).shape == (0, H)


@with_kernels
def test_temporaries_past_the_limit_split_the_tokens(backend, monkeypatch, request):
    tokens, fitting = 100, 40
    call = random_call(tokens)
    whole = run(backend, usual_layer(), call, 16)
    gemm.forget()
    request.addfinalizer(gemm.forget)
    monkeypatch.setattr(limits, "MAX_BYTES", fitting * TOP_K * H * 2)
    assert_rows_close(run(backend, usual_layer(), call, 16), whole.double(), 0.004)
    assert gemm.experts_runner.cache_info().currsize >= 3  # One for the call, and one for each size of a part.


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, 2 * ["one_token_gemm"]),
        (5, 2 * ["grouped_rows_gemm"]),
        (130, ["sort_and_quantize", *2 * ["grouped_rows_gemm"]]),
    ],
)
def test_a_dry_run_launches_nothing_and_only_many_tokens_are_sorted(tokens, kernels):
    layer = usual_layer()
    arguments = layer.operands(*random_call(tokens), "cpu"), layer.intermediate, layer.gate, 16
    with emulate() as launches:
        gemm.experts(*arguments, dry_run=True)
        assert not launches
        gemm.experts(*arguments)
    assert [launch.name for launch in launches] == [*kernels, "weighted_sum"]
    before, _, after = launches[-1].asm.partition("vmcnt")  # The sum has every row in flight before it waits for one.
    assert before.count("buffer_load") == TOP_K and "buffer_load" not in after


@pytest.mark.parametrize("backend", ["portable on gfx950"], indirect=True)
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.slow), pytest.param(16, marks=pytest.mark.slow)])
def test_the_portable_kernel_on_the_emulator(backend, bits):
    assert_right(backend, usual_layer(), random_call(5), bits)


@pytest.mark.parametrize("backend", ["portable on gfx950"], indirect=True)
def test_gemms_whose_tiles_differ_each_get_a_sort(backend, force_plan):
    def choose(backend, problem):
        return backend.heuristic(problem if problem.gate else problem._replace(m=130 * TOP_K))

    force_plan(choose)
    with emulate() as launches:
        assert_right(backend, usual_layer(), random_call(5), 16)
    assert [launch.name for launch in launches].count("sort_few_pairs") == 2


@with_kernels
def test_the_last_expert_of_stacks_over_2_gib(backend):
    """Only that expert's memory is ever touched."""
    experts, hidden, intermediate = 1024, 2176, 2048
    layer, x = Layer(1, hidden, intermediate, (math.inf, 1.0, 0.0)), random_matrix(1, hidden, 0)
    call = x, torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    operands = layer.operands(*call, backend.device)
    stacks = [each.new_empty(experts, *each.shape[1:]) for each in operands[3:9]]
    for stack, last in zip(stacks, operands[3:9], strict=True):
        stack[-1:] = last
    assert stacks[0].numel() > 2**32 and stacks[3].numel() > 2**31
    operands = ExpertOperands(operands.x, operands.ids + experts - 1, operands.weights, *stacks)
    assert_rows_close(gemm.experts(operands, intermediate, layer.gate, 16), layer.expected(*call, 16), 0.004)


@on_gpu
@all_bits
@pytest.mark.parametrize("tokens", [5, 130])
def test_one_graph_is_right_for_any_routing(backend, bits, tokens):
    layer, (x, ids, weights) = usual_layer(), random_call(tokens)
    operands = layer.operands(x, ids, weights, "cuda")
    gemm.experts(operands, layer.intermediate, layer.gate, bits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = gemm.experts(operands, layer.intermediate, layer.gate, bits)
    for routing in (ids.flip(0), torch.zeros_like(ids), ids - 1):
        operands.ids.copy_(routing)
        graph.replay()
        assert torch.equal(output.cpu(), run(backend, layer, (x, routing, weights), bits))
