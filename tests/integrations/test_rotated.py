"""Checkpoints that rotate their layers' inputs at run time: loading, saving and dequantizing them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import CHECKPOINTS, edited, error, logits, tiny

import mxfp4_mm
from mxfp4_mm.integrations.layers import Layer

SYLVESTER, RANDOM = "compressed-tensors-hadamard32-w4a4", "compressed-tensors-random-hadamard32-w4a16"
QUARK = "quark-rotation-w4a4"
QUERY, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"
MATRIX, OWN = f"{QUERY}.v_input.weight", f"{QUERY}.input_rotation"


def distance(model, name):
    stored = load_file(CHECKPOINTS / "logits" / f"{name}.safetensors")
    expected = stored.get("independent_bfloat16_logits", stored["logits"])
    return error(model(stored["input_ids"].to(model.device)).logits.detach().float().cpu(), expected.float())


def orthogonal(size, seed=0):
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(seed)))[0]


def group(config):
    return config["quantization_config"]["transform_config"]["config_groups"]["v"]


def algorithm(config):
    return config["quantization_config"]["algo_config"][0]


@pytest.mark.parametrize("name", [SYLVESTER, RANDOM, QUARK])
def test_a_rotated_checkpoint_gives_its_stored_logits(name, backend):
    """Without its rotation, each is over 0.6 away. A GPU sums in another order, which moves 4-bit activations."""
    model, info = mxfp4_mm.from_pretrained(CHECKPOINTS / name, device_map=backend.device, output_loading_info=True)
    assert not any(info.values())
    assert distance(model, name) < (0.15 if backend.device == "cuda" and name != RANDOM else 0.01)


@pytest.mark.parametrize(("name", "kind"), [(SYLVESTER, "hadamard"), (RANDOM, "random-hadamard"), (QUARK, "hadamard")])
def test_it_saves_and_reloads_and_stock_transformers_raises(name, kind, tmp_path):
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name)
    model.save_pretrained(tmp_path)
    assert group(json.loads((tmp_path / "config.json").read_text()))["type"] == kind
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match=r"mxfp4_mm\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_rotated_checkpoint_can_be_offloaded(tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.layers"] = "disk"
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / RANDOM, device_map=places, offload_folder=tmp_path)
    assert distance(model, RANDOM) < 0.01
    with pytest.raises(ValueError, match="offloaded"):
        model.dequantize()


def inverted(config, tensors):
    group(config)["apply"][0]["inverse"], tensors[MATRIX] = True, tensors[MATRIX].T


def as_any_matrix(config, tensors):
    group(config)["type"], tensors[MATRIX] = "random-matrix", tensors[MATRIX] / 32**0.5


def as_wide_as_the_input(config, tensors):
    group(config).update(type="random-matrix", head_dim=None)
    tensors[MATRIX] = torch.block_diag(*[tensors[MATRIX] / 32**0.5] * 4)


def with_a_16_bit_layer(config, tensors):
    config["quantization_config"]["ignore"].append(QUERY)
    pair = tensors.pop(f"{QUERY}.weight_packed"), tensors.pop(f"{QUERY}.weight_scale")
    tensors[f"{QUERY}.weight"] = mxfp4_mm.dequantize(*pair).bfloat16()


def shared(config, tensors):
    tensors["shared_input_rotation_32"] = [tensors.pop(key) for key in list(tensors) if "input_rotation" in key][-1]


def learned(config, tensors):
    algorithm(config)["trainable"] = True
    tensors |= {key: signs.double() / 32**0.5 for key, signs in tensors.items() if "input_rotation" in key}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        *((RANDOM, edit) for edit in (inverted, as_any_matrix, as_wide_as_the_input, with_a_16_bit_layer)),
        *((QUARK, edit) for edit in (shared, learned)),
    ],
)
def test_each_way_to_store_the_same_rotation(name, edit, tmp_path):
    assert distance(mxfp4_mm.from_pretrained(edited(CHECKPOINTS / name, tmp_path / name, edit)), name) < 0.01


def twice(config, tensors):
    config["quantization_config"]["transform_config"]["config_groups"]["w"] = group(config)


def in_blocks_of_8(config, tensors):
    group(config)["head_dim"], tensors[MATRIX] = 8, tensors[MATRIX][:8, :8]


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        (RANDOM, lambda _, tensors: tensors.pop(MATRIX), r"lacks .*v_input\.weight"),
        (QUARK, lambda _, tensors: tensors.pop(OWN), f"lacks {OWN}"),
        (QUARK, lambda _, tensors: tensors[OWN].zero_(), "other values than 1 and -1"),
        (QUARK, lambda _, tensors: tensors.update({OWN: tensors[OWN][:16]}), "square"),
        (QUARK, lambda config, _: algorithm(config).update(rotation_size=64), "blocks of 64"),
        (QUARK, lambda config, _: algorithm(config).update(trainable=True), "finite floats"),
        (QUARK, lambda config, _: algorithm(config)["online_config"]["online_rotation_layers"].pop(0), f"has {OWN}"),
        (RANDOM, twice, "more than once"),
        (RANDOM, in_blocks_of_8, "n being 16"),
    ],
)
def test_a_rotation_that_cannot_be_applied_is_refused(name, edit, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        mxfp4_mm.from_pretrained(edited(CHECKPOINTS / name, tmp_path / name, edit))


def rotated(family, everywhere, **changes):
    """One rotation for all inputs, or else several, and none for some."""
    model = tiny(family, **changes)
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
    inputs = [(layer, key) for layer in layers for key in layer._rotations]
    for i, (layer, key) in enumerate(inputs):
        setattr(layer, key, orthogonal(32) if everywhere else [orthogonal(16), orthogonal(32, i), None][i % 3])
    return model


@pytest.mark.parametrize(
    ("family", "everywhere"), [("gpt2", False), ("gpt_oss", True), ("gpt_oss", False), ("mixtral", False)]
)
def test_any_rotations_come_back_from_a_save_and_dequantize(family, everywhere, tmp_path):
    model = rotated(family, everywhere)
    model.save_pretrained(tmp_path)
    loaded = mxfp4_mm.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    assert error(logits(loaded.dequantize()), logits(model)) < 0.015


def test_layers_share_a_large_rotation(tmp_path):
    model = tiny("llama", intermediate_size=192)
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    for block in model.model.layers:
        block.mlp.down_proj.rotation = orthogonal(192)
    model.save_pretrained(tmp_path)
    loaded = mxfp4_mm.from_pretrained(tmp_path)
    assert len({block.mlp.down_proj.rotation.data_ptr() for block in loaded.model.layers}) == 1
    assert torch.equal(logits(loaded), logits(model))


def test_experts_that_differ_and_routers_that_may_be_rotated_are_refused(tmp_path):
    rotated("qwen2_moe", everywhere=True, num_experts=4).save_pretrained(tmp_path / "saved")

    def one_expert(config, tensors):
        group(config)["apply"][0]["ignore"].append(f"{EXPERTS}.3.up_proj")

    def old_router(config, tensors):
        config["transformers_version"], group(config)["apply"][0]["ignore"] = "4.57.0", ["lm_head"]

    for edit, cause in ((one_expert, r"3\.up_proj differently"), (old_router, r"may rotate .*mlp\.gate")):
        with pytest.raises(ValueError, match=cause):
            mxfp4_mm.from_pretrained(edited(tmp_path / "saved", tmp_path / edit.__name__, edit))
