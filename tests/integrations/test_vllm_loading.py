"""Checkpoints and reloads that leave tensors out, and reloads under LoRA's wrappers."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)

import vllm_models  # isort: skip  # It sets vLLM's environment.

import torch
import transformers
from safetensors.torch import load_file
from test_vllm_engine import generated
from tiny_models import CHECKPOINTS, edited, error, retrained, tiny
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm_models import feed_forward, loaded, logits, methods, reload

import mxfp4_mm

LAYER = "model.layers.1"


@pytest.fixture(autouse=True)
def _new_rotary_embeddings():
    """vLLM shares them among a process's models, and a refused reload leaves them on the meta device."""
    yield
    rotary_embedding._ROPE_DICT.clear()


def as_quark_exports_gpt_oss(config, tensors):
    """vLLM's loader for these writes past the layer's own."""
    quark = transformers.AutoConfig.from_pretrained(CHECKPOINTS / "quark-w4a4").quantization_config
    config["quantization_config"] = quark | {"exclude": ["lm_head", "*self_attn.*_proj", "*router"]}
    for key in list(tensors):
        if found := re.fullmatch(r"(.*experts)\.(\w+)_(blocks|scales|bias)", key):
            ending = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}[found[3]]
            for index, tensor in enumerate(tensors.pop(key)):
                tensors[f"{found[1]}.{index}.{found[2]}.{ending}"] = tensor.flatten(min(1, tensor.ndim - 1)).clone()


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for name, width in (("moe", 96), ("narrow", 32)):
        model = tiny("qwen2_moe", moe_intermediate_size=width)
        mxfp4_mm.convert(model, activation_bits=16, skip="shared_expert_gate", progress=False)
        model.save_pretrained(folder / name)
    edited(CHECKPOINTS / "gpt-oss", folder / "quark", as_quark_exports_gpt_oss)
    return {path.name: path for path in folder.iterdir()} | {"gpt-oss": CHECKPOINTS / "gpt-oss"}


def without(checkpoint, folder, key):
    return edited(checkpoint, folder, lambda _, tensors: tensors.pop(key))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("moe", "self_attn.k_proj.weight_packed"),
        ("moe", "self_attn.v_proj.weight_scale"),
        ("moe", "self_attn.q_proj.bias"),
        ("moe", "self_attn.o_proj.weight_packed"),
        ("moe", "mlp.shared_expert.up_proj.weight_scale"),
        ("moe", "mlp.experts.2.up_proj.weight_packed"),
        ("moe", "mlp.experts.0.gate_proj.weight_scale"),
        ("moe", "mlp.experts.3.down_proj.weight_scale"),
        ("gpt-oss", "mlp.experts.down_proj_scales"),
        ("gpt-oss", "mlp.experts.gate_up_proj_bias"),
        ("quark", "mlp.experts.1.gate_up_proj.weight"),
        ("quark", "mlp.experts.2.down_proj.bias"),
    ],
)
def test_a_missing_tensor_is_named(checkpoints, name, key, tmp_path):
    folder = without(checkpoints[name], tmp_path / "short", f"{LAYER}.{key}")
    with pytest.raises(ValueError, match=rf"it lacks {LAYER}\.{key}$"), loaded(folder):
        pass


@pytest.mark.parametrize(("name", "ending"), [("moe", ""), ("gpt-oss", ""), ("quark", "bias")])
def test_tensors_of_zeros_are_not_missing(checkpoints, name, ending, tmp_path):
    def edit(_, tensors):
        for key, tensor in tensors.items():
            if key.startswith("model.layers.0") and key.endswith(ending):
                tensor.zero_()

    with loaded(folder := edited(checkpoints[name], tmp_path / "zeros", edit)) as model:
        if not ending:
            reload(model, folder)
        assert bool(feed_forward(model).any()) == bool(ending)


@pytest.mark.parametrize("name", ["moe", "gpt-oss"])
def test_dummy_weights_load_and_take_real_ones_later(checkpoints, name):
    with loaded(checkpoints[name]) as model:
        expected = logits(model)
    with loaded(checkpoints[name], load_format="dummy") as model:
        send(model, load_file(checkpoints[name] / "model.safetensors"))
        assert methods(model) and torch.equal(logits(model), expected)


def send(model, tensors):
    reload_weights(get_current_vllm_config(), model, tensors.items(), None, is_checkpoint_format=True)


def test_a_reload_may_send_only_some_layers(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    later = load_file(retrained(checkpoints["moe"], tmp_path / "later") / "model.safetensors")
    sent = {key: tensor for key, tensor in later.items() if re.search(r"0\.mlp\.experts|1\.self_attn\.[qkv]", key)}
    with loaded(edited(checkpoints["moe"], tmp_path / "both", lambda _, tensors: tensors.update(sent))) as model:
        expected = logits(model)
    with loaded(checkpoints["moe"]) as model:
        assert not torch.equal(logits(model), expected)
        send(model, sent)
        assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("key", ["self_attn.k_proj.weight_packed", "mlp.experts.2.down_proj.weight_scale"])
def test_a_reload_of_a_part_of_a_layer_is_refused(checkpoints, key, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    with loaded(checkpoints["moe"]) as model, pytest.raises(ValueError, match=f"{LAYER}.{key} was not sent"):
        reload(model, without(checkpoints["moe"], tmp_path / "short", f"{LAYER}.{key}"))


def test_the_first_direct_reload_after_dummy_weights_cannot_leave_a_layer_out(checkpoints, monkeypatch):
    """vLLM checks only the later ones."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    tensors = load_file(checkpoints["moe"] / "model.safetensors")
    with loaded(checkpoints["moe"], load_format="dummy") as model, pytest.raises(ValueError, match=r"o_proj.*not sent"):
        send(model, {key: tensor for key, tensor in tensors.items() if "o_proj" not in key})


def test_quarks_gpt_oss_reloads_directly_or_is_refused(checkpoints, tmp_path, monkeypatch):
    with loaded(later := retrained(checkpoints["quark"], tmp_path / "later")) as model:
        expected = logits(model)
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    with loaded(checkpoints["quark"]) as model:
        reload(model, later)
        assert torch.equal(logits(model), expected)
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    with loaded(later) as model, pytest.raises(ValueError, match="start it with VLLM_RELOAD_MODE=direct"):
        reload(model, later)


def test_each_rank_misses_its_own_experts_and_no_padding(checkpoints, tmp_path):
    """Of the narrow model's experts, the second rank holds nothing but padding."""
    tensors = load_file(checkpoints["moe"] / "model.safetensors")
    keys = sorted(key for key in tensors if re.fullmatch(rf"{LAYER}\.mlp\.experts\.\d\.up_proj\.weight_scale", key))
    short = edited(checkpoints["moe"], tmp_path / "short", lambda _, held: (held.pop(keys[0]), held.pop(keys[-1])))
    cases = (short, {"enable_expert_parallel": True}), (short, {}), (checkpoints["narrow"], {})
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))
    ranks = [subprocess.Popen([sys.executable, vllm_models.__file__, tmp_path, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    with loaded(checkpoints["narrow"]) as model:
        for rank in range(2):
            by_expert, by_rows, narrow = torch.load(tmp_path / f"{rank}.pt")
            assert by_expert["error"].endswith(f"it lacks {keys[-rank]}")
            assert by_rows["error"].endswith(f"it lacks {keys[0]} and 1 more tensors")
            assert error(narrow["feed_forward"], feed_forward(model)) < 0.006


@pytest.mark.parametrize("targets", [None, ["v_proj"], ["experts", "o_proj"]], ids=str)
def test_gpt_oss_reloads_every_tensor_under_loras_wrappers(targets, tmp_path):
    def edit(_, tensors):
        tensors.update({key: tensor.flip(0) for key, tensor in tensors.items()})

    later = edited(CHECKPOINTS / "gpt-oss", tmp_path / "later", edit)
    arguments = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": targets, "dtype": "float16"}
    engines = (CHECKPOINTS / "gpt-oss", arguments, [{}, {"reload": later}]), (later, arguments, [{}])
    (before, after), [expected] = generated(tmp_path, *engines)
    assert before != after == expected
