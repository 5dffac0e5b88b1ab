"""Converts, runs, saves and reloads every family of transformers that can be built small."""

import copy

import huggingface_hub
import pytest
import torch
from small_families import FAMILIES, result_of, working_model
from tiny_models import error, rounded

import mxfp4_mm
from mxfp4_mm.cli import main
from mxfp4_mm.integrations.layers import is_experts, matrices, top_k_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
# These must build, so that a change in transformers cannot turn the whole sweep into skips.
REQUIRED = {
    "llama",
    "gpt_oss",
    "deepseek_v4",
    "qwen3_moe",
    "phimoe",
    "minimax_m3_vl",
    "falcon_mamba",
    "rwkv",
    "t5",
    "vit",
}

# transformers gives some tensors of these another dtype when it loads them than when it builds them.
RECAST = {"codegen", "gptj", "deepseek_v4"}


@pytest.fixture
def stock(family, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # Some configs fetch their backbone's.
    try:
        return working_model(family)
    except LookupError as causes:
        if family in REQUIRED:
            raise
        pytest.skip(f"it cannot be built small and run: {causes}")


def check_against(ours, name):
    """A hook for the twin's layer: ours must agree with it on the same input, and the twin goes on with our result.

    Two whole random models drift apart wherever a rounding changes a choice among near ties, as of a router.
    """

    def hook(theirs, arguments, expected):
        if is_experts(theirs):
            assert top_k_of(theirs) == arguments[1].shape[1], name
        result = ours(*arguments)
        assert (result - expected).float().norm() <= 0.01 * expected.float().norm(), name
        return result.to(expected.dtype)

    return hook


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_dequantized_twin_and_comes_back_from_a_save(family, stock, tmp_path):
    model, inputs = stock
    twin, report = copy.deepcopy(model), mxfp4_mm.convert(model, activation_bits=16, progress=False)
    result = result_of(model, inputs)
    for theirs, name in {twin.get_submodule(name): name for name in report.converted}.items():
        for weight in matrices(theirs):
            weight.copy_(rounded(weight, 4))
        theirs.register_forward_hook(check_against(model.get_submodule(name), name))
    assert torch.equal(result, result_of(twin, inputs))
    if not report.converted:
        pytest.skip(f"every layer is left: {sorted(set(report.left.values()))}")

    model.save_pretrained(tmp_path)
    loaded = mxfp4_mm.from_pretrained(tmp_path)
    assert error(result_of(loaded, inputs).float(), result.float()) <= (0.01 if family in RECAST else 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_command_and_dequantize_agree_with_convert(family, stock, tmp_path):
    model, inputs = stock
    model.save_pretrained(tmp_path / "source")
    model, info = type(model).from_pretrained(tmp_path / "source", dtype=torch.bfloat16, output_loading_info=True)
    if info["missing_keys"]:
        pytest.skip("transformers cannot load its own save")
    model.requires_grad_(False)
    expected = {key: weight.clone() for key, weight in model.named_parameters()}
    for name in mxfp4_mm.convert(copy.deepcopy(model), activation_bits=16, progress=False).converted:
        for weight in matrices(model.get_submodule(name)):
            weight.copy_(rounded(weight, 4))
    if all(weight.equal(expected[key]) for key, weight in model.named_parameters()):
        pytest.skip("every layer is left")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "converted")]) == 0
    loaded = mxfp4_mm.from_pretrained(tmp_path / "converted").dequantize()
    assert error(result_of(loaded, inputs).float(), result_of(model, inputs).float()) <= (
        0.01 if family in RECAST else 0
    )
