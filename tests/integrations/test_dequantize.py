"""model.dequantize(), which gives back a 16-bit model."""

import pytest
import torch
import transformers
from tiny_models import CHECKPOINTS, FAMILIES, logits, rounded, tiny

import mxfp4_mm
from mxfp4_mm.integrations.layers import matrices


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_stock_model_with_rounded_weights(family, tmp_path):
    model, expected = tiny(family), tiny(family)
    for name in mxfp4_mm.convert(model, activation_bits=4, progress=False).converted:
        for weight in matrices(expected.get_submodule(name)):
            weight.copy_(rounded(weight, 4))
    assert model.dequantize() is model
    assert torch.equal(logits(model), logits(expected)) and model.num_parameters() == expected.num_parameters()
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(expected))


@pytest.mark.parametrize("name", ["gpt-oss", "quark-fp8-attention-moe"])
def test_a_loaded_checkpoint_dequantizes_and_converts_again(name):
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name, activation_bits=16)
    expected = logits(model)
    assert {weight.dtype for weight in model.dequantize().parameters()} == {torch.bfloat16}
    mxfp4_mm.convert(model, activation_bits=16, skip="self_attn", progress=False)
    assert torch.equal(logits(model), expected)
    assert {weight.dtype for weight in model.dequantize(torch.float32).parameters()} == {torch.float32}
