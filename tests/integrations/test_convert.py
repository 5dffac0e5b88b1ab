"""mxfp4_mm.convert, and saving what it gives."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import CHECKPOINTS, FAMILIES, TOKENS, error, logits, rounded, tiny
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Linear, SwiGLU
from mxfp4_mm.integrations.layers import gate_of


def convert(model, activation_bits=16, **keywords):
    return mxfp4_mm.convert(model, activation_bits=activation_bits, progress=False, **keywords)


@pytest.mark.parametrize(
    ("family", "count", "left"),
    [
        ("llama", 14, {"lm_head"}),
        ("gpt2", 8, {"lm_head"}),
        ("mixtral", 10, {"lm_head", "gate"}),
        ("qwen2_moe", 16, {"lm_head", "gate", "shared_expert_gate"}),
        ("gpt_oss", 2, {"lm_head", "router", "q_proj", "k_proj", "v_proj", "o_proj"}),
    ],
)
def test_a_converted_model_gives_the_logits_of_its_rounded_weights(family, count, left):
    model, twin = tiny(family), tiny(family)
    report = convert(model)
    assert (len(report.converted), {name.split(".")[-1] for name in report.left}) == (count, left)
    assert "lm_head: it is the output head" in str(report)
    assert error(logits(model), logits(twin)) > 0.02
    for name in report.converted:
        for key, weight in twin.get_submodule(name).named_parameters():
            if not key.endswith("bias"):
                rows = weight.mT if family in ("gpt2", "gpt_oss") else weight
                rows.copy_(rounded(rows, 4))
    assert error(logits(model), logits(twin)) < 0.01


@pytest.mark.parametrize(
    ("family", "bits"), [*((family, 16) for family in FAMILIES), ("llama", 4), ("mixtral", 8), ("gpt_oss", 8)]
)
def test_what_is_saved_loads_the_same_and_saves_the_same(family, bits, tmp_path):
    model = tiny(family)
    convert(model, bits)
    model.save_pretrained(tmp_path / "first")
    loaded = mxfp4_mm.from_pretrained(tmp_path / "first")
    assert torch.equal(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "second")
    first, second = (load_file(tmp_path / folder / "model.safetensors") for folder in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_skipped_experts_and_mixed_modes_survive_shards_and_a_cast(family, tmp_path):
    model = tiny(family, num_hidden_layers=3)
    convert(model, 4, skip=["layers.0", "layers.1"])
    report = convert(model, 16, skip="layers.0.mlp")
    assert report.left["model.layers.2.mlp.experts"] == "it is MXFP4 already"
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))
    half = mxfp4_mm.from_pretrained(tmp_path, dtype=torch.float16)
    assert torch.bfloat16 not in {weight.dtype for weight in half.parameters()}


@pytest.mark.parametrize("name", ["quark-w4a8", "quark-w4a4-moe", "compressed-tensors-w4a16", "gpt-oss"])
def test_a_loaded_checkpoint_saves(name, tmp_path):
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))
    if not name.startswith("quark"):
        saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path, CHECKPOINTS / name))
        torch.testing.assert_close(saved, original, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "bits"), [("gpt_oss", 16), ("llama", 16), ("llama", 8), ("llama", 4), ("qwen2_moe", 16), ("mixtral", 16)]
)
def test_the_owner_of_the_format_loads_what_we_save(family, bits, tmp_path):
    model = tiny(family)
    convert(model, bits)
    model.save_pretrained(tmp_path)
    method = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
    assert method == ("mxfp4" if family == "gpt_oss" else "compressed-tensors")
    if method == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    # Left to itself, transformers may fetch a kernel from the hub.
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert not any(info.values())
    assert error(logits(theirs), logits(model)) < (0.03 if bits == 8 else 0.01)  # Its 8-bit scales can saturate.


@torch.no_grad()
def test_an_encoder_decoder_and_a_classifier_come_back_as_they_were(tmp_path):
    t5 = tiny("t5", transformers.AutoModelForSeq2SeqLM, d_model=64, d_ff=96, d_kv=16, num_layers=1, vocab_size=256)
    classifier = tiny("llama", transformers.AutoModelForSequenceClassification, pad_token_id=0)
    for model, head, inputs in ((t5, "lm_head", {"decoder_input_ids": TOKENS}), (classifier, "score", {})):
        assert list(convert(model).left) == [head]
        model.save_pretrained(tmp_path / head)
        loaded = mxfp4_mm.from_pretrained(tmp_path / head)
        assert torch.equal(loaded(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits)


def test_a_model_with_converters_of_its_own_for_stacked_experts(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = FAMILIES["qwen2_moe"] | {"num_hidden_layers": 1, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    model = tiny("qwen3_vl_moe", transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision)
    convert(model, skip="visual")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))


def test_mamba_keeps_the_layer_whose_weight_it_reads():
    model = tiny("mamba", hidden_size=64, time_step_rank=32, num_hidden_layers=1, vocab_size=256)
    expected = logits(model)
    assert list(convert(model).left) == ["backbone.layers.0.mixer.dt_proj", "lm_head"]
    assert 0 < error(logits(model), expected) < 0.3


@pytest.mark.parametrize(
    ("skip", "count"),
    [("down_proj", 2), (["model.layers.1"], 7), (("layers.*.mlp", "0.self_attn.q_proj.weight"), 7), ("*_proj", 14)],
)
def test_skip(skip, count):
    report = convert(tiny("llama"), skip=skip)
    assert (list(report.left.values()).count("it is named in skip"), len(report.converted)) == (count, 14 - count)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class StackedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 32, 32))


def test_a_plain_module_and_the_reasons_for_what_stays(capsys):
    layers = {name: nn.Linear(32, 32) for name in ("first", "tied", "hooked", "wide", "gate", "head")}
    layers |= {"again": layers["first"], "odd": nn.Linear(48, 32), "own": Doubled(32, 32), "experts": StackedExperts()}
    model = nn.ModuleDict(layers | {"table": nn.Embedding(32, 32), "attention": nn.MultiheadAttention(32, 2)})
    model.bfloat16().wide.float()
    model.tied.weight = model.table.weight
    model.hooked.register_forward_hook(lambda *_: None)
    report = mxfp4_mm.convert(model, activation_bits=8)
    assert "Converting to MXFP4" in capsys.readouterr().err
    assert report.converted == ["first", "again"]
    assert isinstance(model.first, MXFP4Linear) and model.again is model.first and model.first.activation_bits == 8
    causes = {"tied": "shares", "hooked": "hooks", "wide": "float32", "gate": "router", "head": "head", "odd": "48"}
    causes |= {"own": "forward", "experts": "interface", "attention.out_proj": "reads its weight"}
    assert report.left.keys() == causes.keys()
    assert [name for name, cause in causes.items() if cause not in report.left[name]] == []


@pytest.mark.parametrize(
    ("prepare", "keywords", "cause"),
    [
        (None, {"activation_bits": None}, "activation_bits must be"),
        (None, {"skip": ["down_proj", "dwon_proj"]}, "'dwon_proj', which matches no"),
        (lambda model: model.float(), {}, "model.to"),
        (lambda model: model.model.layers[1].to("meta"), {}, "layers.1.* meta"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(prepare, keywords, cause):
    model = tiny("llama")
    if prepare:
        prepare(model)
    with pytest.raises((TypeError, ValueError), match=cause):
        convert(model, **keywords)
    assert not any(isinstance(layer, MXFP4Linear) for layer in model.modules())


def test_a_single_layer_is_sent_to_from_linear():
    with pytest.raises(TypeError, match="from_linear"):
        convert(nn.Linear(32, 32))


def test_a_converted_model_can_be_copied():
    model = tiny("mixtral")
    convert(model)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


@pytest.mark.parametrize(
    ("family", "name", "gate"),
    [
        ("deepseek_v4", "DeepseekV4Experts", SwiGLU(limit=10.0)),
        ("gpt_oss", "GptOssExperts", SwiGLU.gpt_oss()),
        ("deepseek_v3", "DeepseekV3Experts", SwiGLU()),
    ],
)
def test_the_gate_is_read_from_the_model(family, name, gate):
    modeling = getattr(getattr(transformers.models, family), f"modeling_{family}")
    with torch.device("meta"):
        assert gate_of(getattr(modeling, name)(transformers.AutoConfig.for_model(family))) == gate


def test_experts_with_another_gate_convert_compile_pickle_and_save(tmp_path):
    model, twin = (tiny("mixtral", hidden_act="gelu", initializer_range=0.1) for _ in range(2))
    assert len(convert(model).converted) == 10
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, twin))
    for weight in theirs.parameters():
        weight.copy_(rounded(weight, 4))
    call = torch.randn(12, 64).bfloat16(), TOKENS.T % 4, torch.rand(12, 2)
    assert error(ours(*call), theirs(*call)) < 0.01
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(*call), ours(*call))
    pickled = pickle.dumps(ours)
    assert torch.equal(pickle.loads(pickled)(*call), ours(*call)) and len(pickled) < theirs.gate_up_proj.nbytes
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))


def run(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_plain_modules_need_no_transformers():
    code = """import sys, torch, mxfp4_mm
model = torch.nn.Sequential(torch.nn.Linear(32, 32)).half()
print(mxfp4_mm.convert(model, activation_bits=4).converted, "transformers" in sys.modules)"""
    assert run(code) == "['0'] False\n"


@pytest.mark.slow
def test_a_real_model_answers_in_a_new_process(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    convert(model)
    model.save_pretrained(tmp_path)
    code = """import sys, transformers, mxfp4_mm
chat = transformers.pipeline("text-generation", mxfp4_mm.from_pretrained(sys.argv[1]), tokenizer=sys.argv[2])
print(chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=10, do_sample=False))"""
    assert "Paris" in run(code, tmp_path, name)
