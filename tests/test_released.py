"""What released versions stored. data/released has a folder for each."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, MXFP4Linear, SwiGLU

FIRST, SECOND = (Path(__file__).parent / "data" / "released" / commit for commit in ("db9d37b", "b06eb38"))
routes = pytest.mark.parametrize("route", ["state dict", "pickle", "pickle with safe classes"])


def opened(route, file, empty):
    """The released module, once it is known to hold the released state dict."""
    state = load_file(file.with_name("state.safetensors"))
    if route == "state dict":
        (model := empty).load_state_dict(state)
    else:
        with torch.serialization.safe_globals([type(empty), MXFP4Linear, MXFP4Experts, SwiGLU, set]):
            model = torch.load(file, weights_only=route != "pickle")
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert repr(model) == repr(empty)
    return model


@routes
def test_the_first_release_opens_whole(backend, route):
    empty = nn.Sequential(MXFP4Linear(160, 96, activation_bits=4), MXFP4Linear(96, 50, bias=False, activation_bits=4))
    model, call = opened(route, FIRST / "model.pt", empty), load_file(FIRST / "call.safetensors")
    assert torch.equal(model.to(backend.device)(call["x"].to(backend.device)).cpu(), call["y"])


@routes
def test_the_second_releases_layers_open_whole(route):
    empty = {
        "linear16": MXFP4Linear(96, 50),
        "linear4": MXFP4Linear(96, 32, bias=False, activation_bits=4),
        "halves8": MXFP4Experts(3, 96, 64, activation_bits=8),
        "gpt_oss16": MXFP4Experts(3, 96, 64, bias=True, gate=SwiGLU.gpt_oss(), activation_bits=16),
    }
    model, call = opened(route, SECOND / "layers.pt", nn.ModuleDict(empty)), load_file(SECOND / "call.safetensors")
    for name, layer in model.items():
        routing = () if isinstance(layer, MXFP4Linear) else (call["topk_ids"], call["topk_weights"])
        assert torch.equal(layer(call["x"], *routing), call[name])


@pytest.mark.parametrize(("name", "modes"), [("qwen3-moe", {8, 16}), ("gpt-oss", {8})])
@torch.no_grad()
def test_the_second_releases_folders_open_in_their_modes(name, modes):
    model, call = mxfp4_mm.from_pretrained(SECOND / name), load_file(SECOND / "call.safetensors")
    assert {
        layer.activation_bits for layer in model.modules() if isinstance(layer, MXFP4Linear | MXFP4Experts)
    } == modes
    # torch's own layers round as the CPU's kernels do. Another mode would be several times as far off.
    assert (model(call["input_ids"]).logits - call[name]).norm() <= 0.002 * call[name].norm()


def test_a_packed_weight_keeps_its_name_in_pickles():
    assert b"mxfp4_mm.weights" in pickle.dumps(mxfp4_mm.PackedWeight)
