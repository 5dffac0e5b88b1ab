"""mxfp4_mm.from_pretrained, on what the real tools exported."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import CHECKPOINTS, TOKENS, edited, error, logits, tiny, twin
from transformers.modeling_utils import get_total_byte_count

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, MXFP4Linear

QUARK, MOE, TENSORS, GPT_OSS = "quark-w4a4", "quark-w4a4-moe", "compressed-tensors-w4a16", "gpt-oss"
MIXED, CACHE, FOLDED = "quark-fp8-attention-moe", "quark-kv-fp8-w4a8", "compressed-tensors-spinquant-w4a16"
QUERY = "model.layers.0.self_attn.q_proj"
UP, EXPERTS = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.experts"


def layers(model):
    return [layer for layer in model.modules() if isinstance(layer, MXFP4Linear | MXFP4Experts)]


@pytest.mark.parametrize(
    ("name", "override", "bits", "count"),
    [
        (QUARK, None, 4, 14),
        (QUARK, 16, 16, 14),
        ("quark-w4a8", None, 8, 14),
        (MOE, None, 4, 5),
        (MOE, 16, 16, 5),
        (TENSORS, None, 16, 14),
        (GPT_OSS, None, 16, 2),
        (MIXED, None, 4, 1),
        (CACHE, None, 8, 14),
        (FOLDED, None, 16, 14),
        ("auto-round-w4a4-moe", None, 16, 11),
        ("auto-round-w4a4-moe", 4, 4, 11),
    ],
)
def test_a_checkpoint_gives_the_logits_of_its_dequantized_twin(name, override, bits, count, tmp_path):
    model, info = mxfp4_mm.from_pretrained(CHECKPOINTS / name, activation_bits=override, output_loading_info=True)
    assert not any(info.values())
    assert [layer.activation_bits for layer in layers(model)] == [bits] * count
    assert error(logits(model), logits(twin(CHECKPOINTS / name, tmp_path / "twin", bits))) < 0.01
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(("name", "distance"), [(MIXED, 0.16), (CACHE, 0.04), (FOLDED, 0.01)])
def test_a_checkpoint_is_as_near_its_tools_logits_as_unrounded_fp8_inputs_and_caches_allow(name, distance):
    expected = load_file(CHECKPOINTS / "logits" / f"{name}.safetensors")
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name)
    assert error(model(expected["input_ids"]).logits.detach().float(), expected["logits"].float()) < distance


def test_gpt_oss_on_every_backend(backend, tmp_path):
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / GPT_OSS, device_map=backend.device)
    assert error(logits(model), logits(twin(CHECKPOINTS / GPT_OSS, tmp_path / "twin", 16))) < 0.02


@pytest.mark.parametrize("name", [TENSORS, GPT_OSS])
def test_transformers_reserves_the_size_of_the_tensors_in_the_file(name):
    model, stored = mxfp4_mm.from_pretrained(CHECKPOINTS / name), load_file(CHECKPOINTS / name / "model.safetensors")
    reserved = get_total_byte_count(model, dict.fromkeys(model.state_dict(), "cuda"), model.hf_quantizer)
    assert reserved == {"cuda": sum(tensor.nbytes for tensor in stored.values())}


def test_the_twins_would_show_wrong_experts(tmp_path):
    for name in (GPT_OSS, MOE):
        model = mxfp4_mm.from_pretrained(CHECKPOINTS / name, activation_bits=16)
        experts = model.get_submodule(EXPERTS)
        experts.down_proj_blocks = experts.state_dict()["down_proj_blocks"].roll(1, 0)
        assert error(logits(model), logits(twin(CHECKPOINTS / name, tmp_path / name, 16))) > 0.04


def test_keywords_reach_transformers():
    model = mxfp4_mm.from_pretrained(
        str(CHECKPOINTS), subfolder=MOE, dtype=torch.float16, attn_implementation="eager", use_cache=False
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert {weight.dtype for weight in model.parameters()} == {torch.float16, torch.uint8}
    assert logits(model).isfinite().all()
    assert model.config.to_dict()["quantization_config"]["quant_method"] == "quark"


@pytest.mark.parametrize(("stored", "dtype"), [(None, "bfloat16"), ("float32", "bfloat16"), ("float16", "float16")])
def test_the_dtype_is_16_bits_whatever_the_config_says(stored, dtype, tmp_path):
    folder = edited(CHECKPOINTS / QUARK, tmp_path / QUARK, lambda config, _: config.update(dtype=stored))
    assert mxfp4_mm.from_pretrained(folder).dtype == getattr(torch, dtype)


@pytest.mark.parametrize("name", [TENSORS, MOE, MIXED])
def test_layers_can_be_offloaded(name, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.layers"] = "disk"
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name, device_map=places, offload_folder=tmp_path)
    assert torch.equal(logits(model), logits(mxfp4_mm.from_pretrained(CHECKPOINTS / name)))
    with pytest.raises(ValueError, match="offloaded"):
        model.save_pretrained(tmp_path / "saved")


def one_by_one(config, tensors):
    """gpt-oss as Quark exports it: a linear layer with interleaved rows for each expert."""
    config["quantization_config"] = transformers.AutoConfig.from_pretrained(CHECKPOINTS / MOE).quantization_config
    config["quantization_config"]["exclude"] = ["*self_attn*", "*router*", "lm_head"]
    for key in [key for key in tensors if ".experts." in key]:
        stack, projection, ending = key.replace("proj_", "proj.").rsplit(".", 2)
        name = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}[ending]
        for i, rows in enumerate(tensors.pop(key)):
            tensors[f"{stack}.{i}.{projection}.{name}"] = (rows.flatten(1) if ending == "blocks" else rows).clone()


def signed_codes(config, tensors):
    for key, value in tensors.items():
        if value.dtype == torch.uint8 and "scale" not in key:
            tensors[key] = value.view(torch.int8)


def e8m0_scales(config, tensors):
    for key, value in tensors.items():
        if value.dtype == torch.uint8 and "scale" in key:
            tensors[key] = value.view(torch.float8_e8m0fnu)


def spelled(quantizer):
    def edit(config, tensors):
        for key in list(tensors):
            tensors[re.sub(r"(weight|input|output)_scale$", rf"\1_{quantizer}.scale", key)] = tensors.pop(key)

    return edit


def cache_scales(config, tensors):
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    tensors |= {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_scale")}


def no_prefix(config, tensors):
    for key in list(tensors):
        tensors[key.removeprefix("model.")] = tensors.pop(key)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        (GPT_OSS, one_by_one),
        *((name, edit) for name in (MOE, GPT_OSS) for edit in (signed_codes, e8m0_scales, no_prefix)),
        (CACHE, spelled("quantizer")),
        (MIXED, spelled("quantizer.0")),
        (TENSORS, cache_scales),
    ],
)
def test_other_forms_of_the_same_tensors(name, edit, tmp_path):
    folder = edited(CHECKPOINTS / name, tmp_path / name, edit)
    model, info = mxfp4_mm.from_pretrained(folder, activation_bits=16, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(model), logits(mxfp4_mm.from_pretrained(CHECKPOINTS / name, activation_bits=16)))


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        (QUARK, f"{UP}.weight_scale", None, "lacks {key}"),
        (QUARK, f"{UP}.weight", None, "lacks {key}"),
        (QUARK, "model.norm.weight", None, "lacks {key}"),
        (MOE, f"{EXPERTS}.2.up_proj.weight", None, "lacks {key}"),
        (GPT_OSS, f"{EXPERTS}.down_proj_bias", None, "lacks {key}"),
        (TENSORS, f"{UP}.weight_scale", lambda old: old.T, r"{key} has shape \[2, 128\], .* not fit"),
        (MOE, f"{EXPERTS}.1.down_proj.weight", lambda old: old[:32], r"not fit {key}, of \[32, 48\]"),
        (GPT_OSS, "model.norm.weight", lambda old: old[:1], r"{key} has shape \[1\]"),
        (QUARK, f"{UP}.weight_scale", lambda old: old.float(), "{key} is F32"),
        (MIXED, f"{QUERY}.weight_scale", None, "lacks {key}"),
        (MIXED, f"{QUERY}.weight_scale", lambda old: old[:1], r"{key} has shape \[1\], which does not fit"),
        (MIXED, f"{QUERY}.weight", lambda old: old.view(torch.int8), "{key} is I8, not F8_E4M3"),
        (QUARK, f"{UP}.bias", lambda _: torch.ones(128), "no use for {key}"),
        (GPT_OSS, "model.layers.0.self_attn.sinks", lambda old: old.to(torch.int8), "{key} is I8, where the model"),
        (QUARK, f"{UP}.weight_scale", lambda old: old.view(torch.float8_e4m3fn), "NVFP4"),
        (TENSORS, f"{UP}.weight_global_scale", lambda _: torch.ones(1), "NVFP4"),
        (QUARK, f"{UP}.input_rotation", lambda _: torch.eye(32), "no use for {key}"),
        (MOE, f"{EXPERTS}.4.up_proj.weight", lambda _: torch.zeros(96, 32, dtype=torch.uint8), "lacks {key}_scale"),
        (QUARK, "lm_head.weight_scale", lambda _: torch.ones(256, 2), "lm_head is quantized in its files, but not"),
    ],
)
def test_a_faulty_tensor_is_named(name, key, change, cause, tmp_path):
    def edit(_, tensors):
        old = tensors.pop(key, None)
        if change:
            tensors[key] = change(old)

    with pytest.raises(ValueError, match=cause.format(key=key)):
        mxfp4_mm.from_pretrained(edited(CHECKPOINTS / name, tmp_path / name, edit))


def drop(prefix):
    return lambda _, tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def unquantize(*names):
    def edit(_, tensors):
        for name in names:
            pair = tensors[f"{name}.weight"], tensors.pop(f"{name}.weight_scale")
            tensors[f"{name}.weight"] = mxfp4_mm.dequantize(*pair).bfloat16()

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (drop(f"{EXPERTS}.1."), f"lacks {EXPERTS}.1."),
        (drop(f"{EXPERTS}.3.up_proj"), f"lacks {EXPERTS}.3.up_proj.weight"),
        (drop(f"{EXPERTS}.3."), rf"would give {EXPERTS}.down_proj the shape \[3, 64, 96\], .* \[4, 64, 96\]"),
        (unquantize(f"{EXPERTS}.2.up_proj"), f"{EXPERTS}.2.up_proj.weight is not quantized"),
        (unquantize(*(f"{EXPERTS}.{i}.down_proj" for i in range(4))), f"projections of {EXPERTS} are not all MXFP4"),
    ],
)
def test_experts_must_be_whole_and_alike(edit, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        mxfp4_mm.from_pretrained(edited(CHECKPOINTS / MOE, tmp_path / MOE, edit))


@pytest.mark.parametrize("keywords", [{}, {"ignore_mismatched_sizes": True}])
def test_a_weight_of_another_shape_is_never_left_random(keywords):
    with pytest.raises(ValueError, match=r"has shape \[256, 64\], where the model's config gives \[300, 64\]"):
        mxfp4_mm.from_pretrained(CHECKPOINTS / MOE, vocab_size=300, **keywords)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model-00001-of-*", lambda data: data[:-1], "is cut short"),
        ("model-00002-of-*", lambda data: b"", "is cut short"),
        ("model-00001-of-*", lambda data: POINTER, "is a Git LFS pointer"),
        ("*.index.json", lambda data: POINTER, "is a Git LFS pointer"),
        ("*.index.json", lambda data: data[:99], "is damaged"),
    ],
)
def test_a_damaged_file_is_named(name, damage, cause, tmp_path):
    mxfp4_mm.from_pretrained(CHECKPOINTS / TENSORS).save_pretrained(tmp_path, max_shard_size="50KB")
    [file] = tmp_path.glob(name)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{file.name}.* {cause}"):
        mxfp4_mm.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", [TENSORS, GPT_OSS, MIXED])
def test_num_parameters_counts_weights(name, tmp_path):
    model, stock = mxfp4_mm.from_pretrained(CHECKPOINTS / name), twin(CHECKPOINTS / name, tmp_path / "twin", 16)
    assert model.num_parameters() == stock.num_parameters()
    assert model.model.num_parameters(exclude_embeddings=True) == stock.model.num_parameters(exclude_embeddings=True)


@pytest.mark.parametrize(
    ("name", "keywords", "cause"),
    [
        ("torchao-w4a4", {}, "swizzled"),
        (QUARK, {"activation_bits": 6}, "activation_bits must be"),
        (QUARK, {"dtype": torch.float32}, "pass dtype=torch.bfloat16"),
        (QUARK, {"tp_plan": "auto"}, "tp_plan cannot shard"),
        (QUARK, {"quantization_config": {}}, "comes from the checkpoint"),
    ],
)
def test_refusals(name, keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mxfp4_mm.from_pretrained(CHECKPOINTS / name, **keywords)


def test_layers_that_were_replaced_by_hand_need_their_mode(tmp_path):
    model = tiny("llama")
    model.set_submodule(UP, MXFP4Linear.from_linear(model.get_submodule(UP), activation_bits=8))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{UP}.weight_scale, .* pass activation_bits"):
        mxfp4_mm.from_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path, activation_bits=8)), logits(model))


def test_experts_with_another_gate(tmp_path):
    folder = edited(CHECKPOINTS / MOE, tmp_path / "gelu", lambda config, _: config.update(hidden_act="gelu"))
    x = 8 * torch.randn(1, 9, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    models = [mxfp4_mm.from_pretrained(each, activation_bits=16) for each in (folder, CHECKPOINTS / MOE)]
    gelu, silu, stock = (
        each.model.layers[0].mlp(x).detach() for each in (*models, twin(folder, tmp_path / "twin", 16))
    )
    assert error(gelu, stock) < 0.01 < error(silu, stock)


def test_an_adapter_in_the_checkpoints_folder_is_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / MOE, activation_bits=16)
    model.save_pretrained(tmp_path)
    before = logits(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)  # Only the adapter, which must not displace the weights.
    assert error(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model)) < 0.01 < error(before, logits(model))


def test_a_16_bit_checkpoint_is_sent_to_convert(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mxfp4_mm\.convert"):
        mxfp4_mm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        pytest.param(TENSORS, "inductor", marks=pytest.mark.slow),
        (GPT_OSS, "aot_eager"),
        pytest.param(GPT_OSS, "inductor", marks=pytest.mark.slow),
        pytest.param(GPT_OSS, "graphs", marks=pytest.mark.gpu),
    ],
)
def test_generate_compiled_with_a_static_cache(name, compiler):
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name, device_map="cuda" if compiler == "graphs" else "cpu")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = TOKENS[:1].to(model.device)
    expected = model.generate(prompt, **options)
    if compiler != "graphs":  # On a GPU, generate compiles by itself.
        model.forward = torch.compile(model.forward, backend=compiler, fullgraph=True)
    result = model.generate(prompt, cache_implementation="static", **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert error(torch.cat(result.logits), torch.cat(expected.logits)) < 0.02
