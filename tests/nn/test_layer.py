"""MXFP4Linear as a module: construction, state_dict, moves and copies."""

import copy
import pickle

import pytest
import torch
from cases import random_matrix
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Linear

N, K = 37, 96
X = random_matrix(3, K, 0)


@pytest.fixture
def dense():
    torch.manual_seed(0)
    return nn.Linear(K, N, dtype=torch.bfloat16)


@pytest.fixture
def layer(dense):
    return MXFP4Linear.from_linear(dense)


def test_from_linear_approximates_the_layer_and_shares_nothing_with_it(dense, layer):
    output = layer(X)
    assert torch.equal(output, mxfp4_mm.linear(X, mxfp4_mm.pack(*mxfp4_mm.quantize(dense.weight)), dense.bias))
    assert (output - dense(X)).norm() < 0.2 * dense(X).norm()
    nn.init.zeros_(dense.bias)
    assert torch.equal(layer(X), output) and not output.requires_grad
    assert repr(layer) == "MXFP4Linear(in_features=96, out_features=37, bias=True, activation_bits=16)"


def test_tools_take_it_for_a_linear_layer(layer):
    import peft

    assert isinstance(layer, nn.Linear)
    wanted, config = layer(X), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    adapted = peft.inject_adapter_in_model(config, nn.Sequential(layer))
    update = adapted[0].lora_B.default(adapted[0].lora_A.default(X))
    assert update.any() and torch.equal(adapted(X), wanted + update)
    layer.reset_parameters()
    assert not layer(X).any()


def test_it_holds_one_copy_of_the_weights():
    layer = MXFP4Linear.from_linear(nn.Linear(512, 256, bias=False))
    layer(random_matrix(1, 512, 0)), layer.state_dict()
    assert sum(tensor.nbytes for tensor in layer.parameters()) == 256 * (512 // 2 + 512 // 32)
    assert len(pickle.dumps(layer)) < 1.05 * 256 * (512 // 2 + 512 // 32)


def test_the_state_dict_holds_the_shared_layout(dense, layer):
    state = nn.Sequential(layer).state_dict()
    assert list(state) == ["0.weight", "0.weight_scale", "0.bias"]
    assert all(map(torch.equal, state.values(), (*mxfp4_mm.quantize(dense.weight), dense.bias)))
    assert state["0.weight"].dtype == state["0.weight_scale"].dtype == torch.uint8


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_round_trip_through_safetensors(layer, tmp_path, device):
    save_file(nn.Sequential(layer).state_dict(), tmp_path / "model.safetensors")
    model = nn.Sequential(MXFP4Linear(K, N, device=device))
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=device == "meta")
    assert torch.equal(model(X), layer(X))


@pytest.mark.parametrize(("n", "k"), [(N, K), (16, 32), (48, 256)])
def test_the_saved_weights_are_copies_without_padding(tmp_path, n, k):
    layer, x = MXFP4Linear.from_linear(nn.Linear(k, n, bias=False)), random_matrix(3, k, 0)
    output = layer(x)
    save_model(layer, tmp_path / "model.safetensors")  # It refuses a tensor that is part of a larger one.
    for tensor in layer.state_dict().values():
        tensor.zero_()
    fresh = MXFP4Linear(k, n, bias=False)
    load_model(fresh, tmp_path / "model.safetensors")
    assert torch.equal(layer(x), output) and torch.equal(fresh(x), output)


def test_a_checkpoint_loads_in_place_one_shard_at_a_time(layer):
    fresh = MXFP4Linear(K, N)
    addresses = [tensor.data_ptr() for tensor in fresh.parameters()]
    assert not fresh(X).any()
    state = layer.state_dict()
    state["weight"] = state["weight"].view(N, K // 32, 16)
    for key, tensor in state.items():
        result = fresh.load_state_dict({key: tensor}, strict=False)
        assert {*result.missing_keys, key} == set(state) and not result.unexpected_keys
    assert torch.equal(fresh(X), layer(X)) and [tensor.data_ptr() for tensor in fresh.parameters()] == addresses


def test_a_bad_checkpoint_is_named(dense, layer):
    state = layer.state_dict()
    for bad, message in [
        (dense.state_dict(), "weight must have dtype torch.uint8"),
        (state | {"weight": state["weight"][1:]}, r"weight must have shape \[37, 48\]"),
        (state | {"weight_scale": state["weight_scale"].T}, "weight_scale must have shape .* transposed"),
        (state | {"weight_scale": state["weight_scale"].view(torch.float8_e4m3fn)}, "NVFP4"),
        (state | {"weight_scale_2": torch.ones(1)}, 'Unexpected key.*"weight_scale_2"'),
        ({"weight": state["weight"]}, 'Missing key.*"weight_scale"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)


def test_it_survives_copies_and_casts(layer):
    output, codes = layer(X), layer.state_dict()["weight"]
    twin = copy.deepcopy(layer)
    layer.load_state_dict(MXFP4Linear(K, N).state_dict())
    assert torch.equal(twin(X), output)
    twin.to(torch.float16)
    torch.testing.assert_close(twin(X.half()), output.half(), rtol=1e-2, atol=1e-2)
    assert torch.equal(twin.state_dict()["weight"], codes)
    assert torch.equal(twin.type(torch.bfloat16).state_dict()["weight"], codes)  # It casts integer tensors too.


@pytest.mark.gpu
def test_it_survives_moves(dense, layer):
    output = layer(X)
    on_gpu = layer.cuda()(X.cuda())
    torch.testing.assert_close(on_gpu.cpu(), output, rtol=1e-2, atol=1e-2)
    assert torch.equal(MXFP4Linear.from_linear(dense.cuda())(X.cuda()), on_gpu)
    assert torch.equal(layer.cpu()(X), output)


def test_it_compiles_and_exports_with_a_dynamic_m(layer):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(layer, (X,), dynamic_shapes=({0: torch.export.Dim("m")},)).module()
    for x in (X, random_matrix(9, K, 1)):
        assert torch.equal(compiled(x), layer(x)) and torch.equal(exported(x), layer(x))


def test_a_bad_argument_is_named(layer):
    with pytest.raises(TypeError, match=r"linear must be a torch\.nn\.Linear with float weights, got MXFP4Linear"):
        MXFP4Linear.from_linear(layer)
    with pytest.raises(ValueError, match="in_features must be a multiple of 32, got 48"):
        MXFP4Linear.from_linear(nn.Linear(48, 8))
    with pytest.raises(ValueError, match="in_features must be a multiple of 32, got 48"):
        MXFP4Linear(48, 8)
    with pytest.raises(ValueError, match="out_features must not be negative, got -8"):
        MXFP4Linear(32, -8)
    with pytest.raises(TypeError, match="in_features must be an integer, got float"):
        MXFP4Linear(64 / 2, 8)
    with pytest.raises(TypeError, match=r"dtype, which is the bias's, must be .* got torch\.uint8"):
        MXFP4Linear(32, 8, dtype=torch.uint8)
    with pytest.raises(TypeError, match=r"linear\.weight must have dtype"):
        MXFP4Linear.from_linear(nn.Linear(32, 8, dtype=torch.float64))
    with pytest.raises(TypeError, match=r"bias is float32.*\.to\(torch\.bfloat16\)"):
        MXFP4Linear.from_linear(nn.Linear(K, N))(X)
    with pytest.raises(ValueError, match=r"bias must have shape \[3\]"):
        MXFP4Linear.from_packed(*mxfp4_mm.quantize(X), torch.ones(4))
