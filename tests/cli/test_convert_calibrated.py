"""mxfp4-mm convert --calibration, through the real llm-compressor. .ci/convert installs it and runs these."""

import json

import pytest
import torch
import transformers
from integrations.tiny_models import DECODER, byte_tokenizer, edited, tiny, varied_lines
from safetensors.torch import load_file

import mxfp4_mm
from mxfp4_mm.cli import main
from mxfp4_mm.integrations.converter.channels import smoothable
from mxfp4_mm.integrations.layers import Layer

pytestmark = pytest.mark.filterwarnings("ignore")
BLOCK = "model.layers.0"
MORE_FAMILIES = {"gemma2": DECODER, "llama4_text": DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 96}}


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in varied_lines()))
    return path


def with_outliers(model):
    """As trained models have them. A random one has nothing for calibration to find."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight[::16] += 8
    return model


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "bits"),
    [("llama", 4), ("gpt2", 16), ("mixtral", 8), ("qwen2_moe", 4), ("gpt_oss", 16), ("gemma2", 16), ("llama4_text", 4)],
)
def test_calibration_beats_rounding(family, bits, text, tmp_path, capsys):
    pytest.importorskip("mxfp4_mm.integrations.converter.calibration")
    source = save(with_outliers(tiny(family, **MORE_FAMILIES.get(family, {}))), tmp_path / "16-bit")
    source = edited(source, tmp_path / "source", lambda _, tensors: tensors.update({"mtp.bias": torch.ones(2)}))
    capsys.readouterr()  # llm-compressor logs as it is imported.
    arguments = ["convert", str(source), "--activation-bits", str(bits), "--json"]
    assert main([*arguments, str(tmp_path / "ours"), "--calibration", str(text)]) == 0
    report = json.loads(capsys.readouterr().out)
    original, rounded, calibrated = (each["kl_divergence"] for each in report["quality"].values())
    assert original == 0 < calibrated < 0.4 * rounded

    assert main([*arguments, str(tmp_path / "plain")]) == 0
    ours, plain = (load_file(tmp_path / name / "model.safetensors").keys() for name in ("ours", "plain"))
    assert plain <= ours and len(ours - plain) == (family != "gpt_oss")
    layers = [each for each in mxfp4_mm.from_pretrained(tmp_path / "ours").modules() if isinstance(each, Layer)]
    assert len(layers) == len(report["converted"]) and {layer.activation_bits for layer in layers} == {bits}
    if family != "gpt_oss":
        with pytest.raises(ValueError, match=r"mxfp4_mm\.from_pretrained"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")


def test_skipped_layers_and_float16_and_the_printed_table(text, tmp_path, capsys):
    pytest.importorskip("mxfp4_mm.integrations.converter.calibration")
    source = save(with_outliers(tiny("qwen2_moe")).half(), tmp_path / "source")
    options = "--calibration", str(text), "--skip", "q_proj", "--skip", "layers.0.mlp.experts"
    assert main(["convert", str(source), str(tmp_path / "ours"), *options]) == 0
    rows = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [name.strip() for name, _ in rows] == ["Rounded to nearest", "Calibrated"]
    assert float(rows[1][1]) < 0.7 * float(rows[0][1])


def test_a_result_that_is_worse_than_rounding_is_not_written(text, tmp_path, capsys, monkeypatch):
    calibration = pytest.importorskip("mxfp4_mm.integrations.converter.calibration")
    rotation = calibration.rotation
    monkeypatch.setattr(calibration, "rotation", lambda layers: rotation(layers[:1]))  # The folder will say all.
    source = save(with_outliers(tiny("llama")), tmp_path / "source")
    assert main(["convert", str(source), str(tmp_path / "ours"), "--calibration", str(text)]) == 2
    assert "nothing was written" in capsys.readouterr().err and not (tmp_path / "ours").exists()


def test_a_folder_without_a_tokenizer_is_refused(text, tmp_path, capsys):
    pytest.importorskip("mxfp4_mm.integrations.converter.calibration")
    tiny("gpt2").save_pretrained(tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "ours"), "--calibration", str(text)]) == 2
    assert "has no tokenizer" in capsys.readouterr().err


def test_a_model_that_predicts_no_next_token_is_refused(text, tmp_path, capsys):
    source = save(tiny("llama", auto=transformers.AutoModel), tmp_path / "source")
    assert main(["convert", str(source), str(tmp_path / "ours"), "--calibration", str(text)]) == 2
    assert "needs a causal language model" in capsys.readouterr().err and not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("family", "norms"),
    [
        ("llama", {"input_layernorm": 3, "post_attention_layernorm": 2, "mlp.up_proj": 1}),
        ("mixtral", {"input_layernorm": 3}),  # Its experts are still a stack, which would be left unscaled.
        ("gemma2", {"mlp.up_proj": 1}),  # Its norms add one to their weights, unless llm-compressor has replaced them.
    ],
)
def test_only_channels_whose_scaling_changes_nothing_are_smoothed(family, norms):
    model = with_outliers(tiny(family, **MORE_FAMILIES.get(family, {})))
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    layers = {name for name, _ in model.named_modules() if name.endswith(("_proj", ".gate"))}
    found = smoothable(model, layers, torch.arange(16)[None], across_gates=True)
    assert {name.removeprefix(f"{BLOCK}."): len(each) for name, each in found.items() if BLOCK in name} == norms
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_gate_that_clamps_is_not_smoothed_across_though_the_sample_stays_below_its_limit():
    model = tiny("llama")
    for block in model.model.layers:
        block.mlp.up_proj.register_forward_hook(lambda layer, inputs, up: up.clamp(-7, 7))
    assert not smoothable(model, {f"{BLOCK}.mlp.down_proj"}, torch.arange(16)[None], across_gates=True)
