"""A call that routes its own tokens, in each variant of its first launch."""

import pytest
import torch
from cases import H100, random_matrix
from float64 import Layer

from mxfp4_mm.backends.common.experts_route import Routing
from mxfp4_mm.backends.common.experts_schedule import experts_schedule
from mxfp4_mm.backends.hopper.plans import HOPPER_BACKEND
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime import limits
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.dispatch import Router
from mxfp4_mm.runtime.problem import Problem

EXPERTS, HIDDEN = 12, 64


def routed(logits, top_k, device, is_padding=None, local_ids=None):
    """The ids and weights that the call wrote. Its result must be that of a call that is given them."""
    layer, shape = Layer(EXPERTS, HIDDEN, 32, (7.0, 1.702, 1.0)), (len(logits), top_k)
    unwritten = torch.full(shape, 99, dtype=torch.int32), torch.full(shape, torch.nan)
    operands = layer.operands(random_matrix(len(logits), HIDDEN, 0), *unwritten, device)
    tensors = {"logits": logits, "is_padding": is_padding, "local_ids": local_ids}
    router = Router(Routing(logits.shape[1]), {name: t if t is None else t.to(device) for name, t in tensors.items()})
    output = gemm.experts(operands, layer.intermediate, layer.gate, 16, router=router)
    expected = gemm.experts(operands, layer.intermediate, layer.gate, 16)
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
    return operands.ids.cpu(), operands.weights.cpu()


def assert_top_k(logits, weights, chosen):
    top = logits.double().topk(chosen.shape[1]).values
    assert torch.equal(logits.double().gather(1, chosen.long()), top)
    torch.testing.assert_close(weights.double(), top.softmax(1), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 4), (3, 4), (21, 3), (32, 4), (45, 3), (130, 8)])
def test_the_top_logits_get_their_softmax(backend, tokens, top_k):
    logits = 10 * random_matrix(tokens, 32, 1)[:, :EXPERTS] - 20
    ids, weights = routed(logits, top_k, backend.device)
    assert_top_k(logits, weights, ids)


@pytest.mark.parametrize("tokens", [13, 45])
def test_padding_and_other_ranks_experts_get_minus_one(backend, tokens):
    logits, is_padding = (
        random_matrix(tokens, 320, 1, dtype=torch.float32)[:, :300].contiguous(),
        torch.arange(tokens) % 4 == 1,
    )
    local_ids = (torch.arange(300, dtype=torch.int32) % 25).where(torch.arange(300) % 25 < EXPERTS, -1)
    logits[is_padding] = torch.nan
    ids, weights = routed(logits, 3, backend.device, is_padding, local_ids)
    top, chosen = logits[~is_padding].topk(3)
    assert (ids[is_padding] == -1).all() and torch.equal(ids[~is_padding], local_ids[chosen])
    torch.testing.assert_close(weights[~is_padding], top.softmax(1))


def test_a_call_that_runs_in_parts_is_routed_whole(backend, monkeypatch, request):
    monkeypatch.setattr(
        limits, "scratch_fits", lambda layer: ("results", (135, HIDDEN), torch.bfloat16) not in layer.scratch
    )
    gemm.forget()
    request.addfinalizer(gemm.forget)
    logits = random_matrix(45, 32, 1)[:, :EXPERTS].contiguous()
    ids, weights = routed(logits, 3, backend.device)
    assert_top_k(logits, weights, ids)


def test_equal_logits_go_to_the_first_and_a_nan_spoils_only_its_token(backend):
    logits = torch.zeros(3, EXPERTS, dtype=torch.bfloat16)
    logits[0, 7], logits[1, :10], logits[2, 5] = 1, -torch.inf, torch.nan
    ids, weights = routed(logits, 4, backend.device)
    assert ids[:2].tolist() == [[7, 0, 1, 2], [10, 11, 0, 1]] and weights[2].isnan().all()
    assert_top_k(logits[:2], weights[:2], ids[:2])


@pytest.mark.parametrize(("tokens", "more"), [(1, 1), (2, 0), (16, 0), (32, 0), (33, 1), (512, 1)])
def test_on_hopper_a_sort_of_one_block_routes_too_and_every_launch_overlaps(tokens, more):
    gate_up = Problem(4 * tokens, 5760, 2880, H100, activation_bits=16, experts=32, top_k=4, gate=(7.0, 1.7, 1.0))
    problems = {"gate_up": gate_up, "down": gate_up._replace(n=2880, top_k=1, gate=None, follows_gemm=True)}
    layer = experts_schedule({name: Gemm(each, HOPPER_BACKEND.choose(each)) for name, each in problems.items()}, 4)
    steps = Routing(32)(layer, gate_up).steps
    assert [step.arguments["launch_pdl"] for step in steps] == [True] * (len(layer.steps) + more)
