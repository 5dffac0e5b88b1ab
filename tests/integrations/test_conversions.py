"""Models whose checkpoints name, split or join their tensors otherwise than the model itself does."""

import re

import pytest
import torch
import transformers
from tiny_models import CHECKPOINTS, DECODER, EXPERTS, SIZES, TOKENS, edited, tiny
from transformers.core_model_loading import WeightRenaming

import mxfp4_mm

MOE = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}


def thinker():
    """Its MoE block initializes the experts' 16-bit weights."""
    text = MOE | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    audio = {"encoder_layers": 0, "d_model": 32, "output_dim": 64, "downsample_hidden_size": 8}
    config = transformers.Qwen3OmniMoeThinkerConfig(text_config=text, vision_config=vision, audio_config=audio)
    return transformers.Qwen3OmniMoeThinkerForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()


def laguna():
    """Its checkpoints keep the router's bias under `experts`."""
    return tiny("laguna", **MOE, shared_expert_intermediate_size=32)


def gemma4():
    """Its router has a float `scale` and `per_expert_scale`, its experts are stacked, and their gate is GELU."""
    sizes = {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "top_k_experts": 2, "enable_moe_block": True}
    return tiny("gemma4_text", **DECODER, num_experts=4, moe_intermediate_size=32, **sizes)


def nomic_bert():
    """One stored tensor is split into q, k and v."""
    return tiny("nomic_bert", transformers.AutoModel, **SIZES, intermediate_size=96)


def hrm_text():
    """One is split into four, by a pattern that ends in `weight`."""
    return tiny("hrm_text", **DECODER, H_cycles=1, L_cycles=1)


def falcon_mamba():
    """It computes otherwise once transformers has marked it as quantized."""
    return tiny("falcon_mamba", hidden_size=64, num_hidden_layers=1, vocab_size=256, initializer_range=0.5)


def mixtral():
    return tiny("mixtral")


@torch.no_grad()
def result(model):
    return model(TOKENS)[0]


@pytest.mark.parametrize(
    ("build", "skip"),
    [*((build, None) for build in (thinker, laguna, gemma4, nomic_bert, falcon_mamba)), (hrm_text, "k_proj")],
)
def test_we_read_our_own_save(build, skip, tmp_path):
    model = build()
    assert mxfp4_mm.convert(model, activation_bits=8, skip=skip, progress=False).converted
    model.save_pretrained(tmp_path)
    loaded, info = mxfp4_mm.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and torch.equal(result(loaded), result(model))


def test_a_renaming_that_does_not_come_back_is_left_out_of_a_save(tmp_path):
    model = mixtral()
    model._weight_conversions = [WeightRenaming(".attn.", ".self_attn.")]
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(result(mxfp4_mm.from_pretrained(tmp_path)), result(model))


@pytest.mark.parametrize(
    ("build", "stored"), [(nomic_bert, r"attn\.Wqkv"), (hrm_text, r"attn\.gqkv_proj"), (mixtral, r"experts\.0\.w3")]
)
def test_a_tool_that_quantizes_the_files_gives_the_converted_model(build, stored, tmp_path):
    def quantize(config, tensors):
        config["quantization_config"] = transformers.AutoConfig.from_pretrained(
            CHECKPOINTS / "quark-w4a4"
        ).quantization_config
        assert any(re.search(stored, key) for key in tensors)
        for key in [key for key in tensors if re.search(r"layers\.(?!.*gate\.)", key) and tensors[key].ndim == 2]:
            tensors[key], tensors[f"{key}_scale"] = mxfp4_mm.quantize(tensors[key])

    model = build()
    model.save_pretrained(tmp_path / "bfloat16")
    loaded = mxfp4_mm.from_pretrained(edited(tmp_path / "bfloat16", tmp_path / "quark", quantize))
    mxfp4_mm.convert(model, activation_bits=4, progress=False)
    assert torch.equal(result(loaded), result(model))
