"""Multimodal, mixed and rotated checkpoints, in vLLM's own models."""

import importlib.util
import pickle
import re
import sys
from unittest import mock

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)

import vllm_models  # isort: skip  # It sets vLLM's environment.

import torch
import transformers
import vllm
from safetensors.torch import load_file
from tiny_models import CHECKPOINTS, DECODER, EXPERTS, edited, error, from_fp8, tiny, twin
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_models import HIDDEN, TOKENS, TOLERANCE, engine_config, feed_forward, loaded, logits, methods, reload, rotated

import mxfp4_mm

QUANTIZATION = "vllm.model_executor.layers.quantization"
TENSORS, QUERY = CHECKPOINTS / "compressed-tensors-w4a16", "model.layers.0.self_attn.q_proj"


def stored_logits(name):
    stored = load_file(CHECKPOINTS / "logits" / f"{name}.safetensors")
    return stored.pop("input_ids")[0], {key: value[0].float() for key, value in stored.items()}


def logits_of(folder):
    with loaded(folder) as model:
        return logits(model)


def built(config, tensors):
    """Loaded, and not yet prepared for kernels. vLLM's wheel has none for FP8 blocks on the CPU."""
    no_kernel = mock.patch(f"{QUANTIZATION}.fp8.init_fp8_linear_kernel")
    with set_default_torch_dtype(torch.bfloat16), no_kernel:
        model = initialize_model(config)
    filled, optional = model.load_weights(tensors.items()), r"(input|\.[qkv]|prob)_scale$"
    assert not {name for name, _ in model.named_parameters() if not re.search(optional, name)} - filled
    return model


def check_same_experts(layer, experts, x):
    layer.quant_method.process_weights_after_loading(layer)
    ids, weights = torch.randint(4, (len(x), 2)), torch.rand(len(x), 2)
    assert torch.equal(layer.quant_method.apply(layer, x, weights, ids), experts(x, ids, weights))


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """With a vision tower that is left in 16 bits. vLLM renames all three of the tower, the decoder and the head."""
    with pytest.MonkeyPatch.context() as patch:  # vLLM imports the preprocessing of images, which needs torchvision.
        for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
            patch.setitem(sys.modules, f"transformers.models.{name}", mock.Mock())
        from vllm.models.qwen3_5 import Qwen3_5ForConditionalGeneration as Model
    vllm.ModelRegistry.register_model(Model.__name__, Model)  # Otherwise another process would import it.
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5, "mrope_interleaved": True}
    text = DECODER | {"layer_types": ["full_attention"] * 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    model = tiny("qwen3_5", transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision)
    mxfp4_mm.convert(model, activation_bits=16, skip="*visual*", progress=False)
    model.save_pretrained(folder := tmp_path_factory.mktemp("multimodal") / "qwen3_5")
    return folder, model(TOKENS[None]).logits[0].float()


@pytest.mark.parametrize("ignore", [None, ["lm_head", r"re:model\.visual.*"], ["re:.*visual.*"]])
def test_a_multimodal_checkpoint_keeps_its_head_and_its_tower(qwen3_5, ignore, tmp_path):
    def edit(config, _):
        config["quantization_config"]["ignore"] = ignore or config["quantization_config"]["ignore"]

    with loaded(edited(qwen3_5[0], tmp_path / "edited", edit), mm_encoder_attn_backend="TORCH_SDPA") as model:
        assert len(methods(model)) == 8 and all(name.startswith("language_model.model.") for name in methods(model))
        assert error(logits(model), qwen3_5[1]) < TOLERANCE[16]


def test_kimi_k25_is_built_and_every_tensor_reaches_its_layer(tmp_path):
    """Its config says `lm_head`, and its tensors `language_model.lm_head`. Its attention has no kernel here."""
    text = EXPERTS | {"model_type": "deepseek_v3", "moe_intermediate_size": 32, "first_k_dense_replace": 1}
    text |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 32}
    text |= {"head_dim": 64, "topk_method": "noaux_tc"}
    vision = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes = {"text_config": text, "vision_config": vision, "projection_hidden_size": 64, "tie_word_embeddings": False}
    stock = tiny("kimi_k25", transformers.AutoModelForImageTextToText, **sizes)
    mxfp4_mm.convert(stock, activation_bits=4, skip=["*vision*", "*projector*", "*self_attn*"], progress=False)
    stock.save_pretrained(tmp_path / "saved")
    ignore = ["lm_head", "re:.*self_attn.*", "re:vision_tower.*", "re:mm_projector.*", "re:.*gate$"]

    def edit(config, tensors):
        for key in list(tensors):  # transformers does not give all of them their published names back.
            published = key.replace("model.blocks.", "model.layers.").replace("encoder.patch_embed", "patch_embed")
            tensors[published.removeprefix("model.")] = tensors.pop(key)
        config["quantization_config"]["ignore"] = ignore
        config["architectures"] = ["KimiK25ForConditionalGeneration"]

    folder = edited(tmp_path / "saved", tmp_path / "kimi", edit)
    tensors = load_file(folder / "model.safetensors")
    with vllm_models.worker(folder) as config:
        model = built(config, tensors)
        assert torch.equal(model.language_model.lm_head.weight, tensors["language_model.lm_head.weight"])
        assert len(methods(model)) == 5 and all(".mlp." in name for name in methods(model))
        layer, theirs = (
            model.language_model.model.layers[1].mlp.experts,
            stock.model.language_model.layers[1].mlp.experts,
        )
        check_same_experts(layer.routed_experts, theirs, HIDDEN)


@pytest.mark.parametrize(
    ("changes", "is_ours"),
    [
        ({"exclude": ["lm_head"]}, False),  # as Kimi-K2.5's, whose tensors have the prefix already
        ({"exclude": ["language_model.lm_head"]}, False),
        ({"exclude": []}, False),
        ({"exclude": [], "layer_quant_config": "*lm_head"}, True),
    ],
)
def test_a_head_under_a_prefix_is_ours_only_where_a_rule_names_it(changes, is_ours, tmp_path):
    def edit(config, _):
        section = config["quantization_config"]
        section["exclude"] = changes["exclude"]
        if pattern := changes.get("layer_quant_config"):
            section["layer_quant_config"] = {pattern: section["global_quant_config"]}

    config = engine_config(edited(CHECKPOINTS / "quark-w4a4", tmp_path / "edited", edit)).quant_config
    config.apply_vllm_mapper(
        WeightsMapper(orig_to_new_prefix={"language_model.layers.": "language_model.model.layers."})
    )
    assert bool(config.checkpoint.head_storage("language_model.lm_head", None)) == is_ours


def test_fp8_attention_runs_on_vllms_method_and_gives_quarks_logits():
    name, attention = "quark-fp8-attention-moe", "model.layers.0.self_attn"
    (tokens, expected), tensors = stored_logits(name), load_file(CHECKPOINTS / name / "model.safetensors")
    weight = from_fp8(tensors[f"{attention}.o_proj.weight"], tensors[f"{attention}.o_proj.weight_scale"])
    x = HIDDEN.repeat(1, 2)
    scales = x.float().abs().amax(1, keepdim=True) / 448
    with loaded(CHECKPOINTS / name) as model:
        assert list(methods(model)) == ["model.layers.0.mlp.experts.routed_experts"]
        result = model.get_submodule(attention).o_proj(x)[0]
        assert error(result, (x / scales).to(torch.float8_e4m3fn).float() * scales @ weight.T) < 0.005
        # Quark's are in float32. In bfloat16, stock transformers is 0.13 from them, and 0.8 without the experts.
        assert error(first := logits(model, tokens), expected["logits"]) < 0.17
        reload(model, CHECKPOINTS / name)
        assert torch.equal(logits(model, tokens), first)


@pytest.mark.parametrize("spelling", ["_scale", "_quantizer.scale"])
def test_kv_scales_reach_vllms_cache(spelling, tmp_path):
    name = "quark-kv-fp8-w4a8"
    (tokens, expected), stored = stored_logits(name), load_file(CHECKPOINTS / name / "model.safetensors")

    def edit(_, tensors):
        for key in list(tensors):
            tensors[key.replace("_scale", spelling)] = tensors.pop(key)

    with loaded(edited(CHECKPOINTS / name, tmp_path / name, edit), kv_cache_dtype="fp8") as model:
        held = [layer for layer in model.modules() if isinstance(layer, vllm_models.Attention)]
        for index, layer in enumerate(held):
            scales = [float(stored[f"model.layers.{index}.self_attn.{part}_proj.output_scale"]) for part in "kv"]
            assert [layer._k_scale_float, layer._v_scale_float] == scales
        assert len(held) == 2 and len(methods(model)) == 8
    with loaded(CHECKPOINTS / name) as model:
        assert error(logits(model, tokens), expected["logits"]) < 0.04


def test_compressed_tensors_with_static_fp8_layers_and_kv_scales(tmp_path):
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    weights = fp8 | {"strategy": "channel"}
    dense = twin(TENSORS, tmp_path / "twin", 16).state_dict()

    def edit(config, tensors):
        group = {"targets": ["re:.*o_proj"], "weights": weights, "input_activations": fp8, "format": "float-quantized"}
        config["quantization_config"]["config_groups"]["fp8"] = group
        config["quantization_config"]["kv_cache_scheme"] = fp8
        for attention in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
            del tensors[f"{attention}.o_proj.weight_packed"]
            tensors[f"{attention}.o_proj.weight"] = (dense[f"{attention}.o_proj.weight"] * 256).to(torch.float8_e4m3fn)
            tensors[f"{attention}.o_proj.weight_scale"] = torch.full((64, 1), 1 / 256)
            scales = {"o_proj.input_scale": 1 / 64, "k_scale": 0.25, "v_scale": 0.5}
            tensors |= {f"{attention}.{key}": torch.tensor([scale]) for key, scale in scales.items()}

    with loaded(edited(TENSORS, tmp_path / "mixed", edit)) as model:
        held = [layer for layer in model.modules() if isinstance(layer, vllm_models.Attention)]
        assert {(each.kv_cache_dtype, each._k_scale_float, each._v_scale_float) for each in held} == {
            ("fp8", 0.25, 0.5)
        }
        layer, key = model.model.layers[0].self_attn.o_proj, "model.layers.0.self_attn.o_proj.weight"
        assert len(methods(model)) == 6 and layer.input_scale == 1 / 64
        assert torch.equal(layer.weight.T.float() * layer.weight_scale, dense[key].float())


def test_gpt_oss_as_amd_exports_it_with_input_and_kv_scales(tmp_path):
    def edit(config, tensors):
        quark = transformers.AutoConfig.from_pretrained(CHECKPOINTS / "quark-kv-fp8-w4a8").quantization_config
        config["quantization_config"] = quark | {"exclude": ["lm_head", "*self_attn.*_proj", "*router"]}
        for key in list(tensors):
            if found := re.fullmatch(r"(.*experts)\.(\w+)_(blocks|scales|bias)", key):
                ending = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}[found[3]]
                for index, tensor in enumerate(tensors.pop(key)):
                    tensors[f"{found[1]}.{index}.{found[2]}.{ending}"] = tensor.flatten(min(1, tensor.ndim - 1)).clone()
                    tensors[f"{found[1]}.{index}.{found[2]}.input_scale"] = torch.tensor(0.1)
            elif key.endswith(("k_proj.weight", "v_proj.weight")):
                tensors[key.replace("weight", "output_scale")] = torch.tensor(0.25)

    folder = edited(CHECKPOINTS / "gpt-oss", tmp_path / "quark", edit)
    with loaded(CHECKPOINTS / "gpt-oss", hf_overrides={"activation_bits": 8}) as model:
        expected = feed_forward(model)
    with loaded(folder, kv_cache_dtype="fp8") as model:
        assert torch.equal(feed_forward(model), expected) and model.model.layers[0].attn.attn._k_scale_float == 0.25


def test_an_fp8_checkpoint_whose_experts_scales_have_fp8s_name(tmp_path):
    source, key = CHECKPOINTS / "quark-fp8-attention-moe", "model.layers.0.self_attn.o_proj.weight_scale_inv"

    def edit(config, tensors):
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic", "store_dtype": "mxfp4"}
        config["quantization_config"] |= {"weight_block_size": [64, 128], "ignored_layers": ["model.layers.0.mlp.gate"]}
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            scales = tensors.pop(name)
            tensors[f"{name}_inv"] = scales if "experts" in name else scales[::64, None].float()

    tensors = load_file((folder := edited(source, tmp_path / "fp8", edit)) / "model.safetensors")
    with vllm_models.worker(folder) as config:
        block = built(config, tensors).model.layers[0]
        assert torch.equal(block.self_attn.o_proj.weight_scale_inv, tensors[key])
        experts = mxfp4_mm.from_pretrained(source, activation_bits=16).model.layers[0].mlp.experts
        check_same_experts(block.mlp.experts.routed_experts, experts, HIDDEN.repeat(1, 2))


def test_auto_round_with_an_mxfp8_layer(tmp_path):
    source, name = CHECKPOINTS / "auto-round-w4a4-moe", "model.layers.1.self_attn.o_proj"
    weight = twin(source, tmp_path / "twin", 4).get_submodule(name).weight.detach()

    def edit(config, tensors):
        config["quantization_config"]["extra_config"][name] = {"bits": 8, "act_bits": 8}
        tensors.pop(f"{name}.weight_packed", None)
        tensors[f"{name}.weight"] = (256 * weight).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale"] = torch.full((len(weight), weight.shape[1] // 32), 127 - 8, dtype=torch.uint8)

    tensors = load_file((folder := edited(source, tmp_path / "mixed", edit)) / "model.safetensors")
    no_kernel = mock.patch(f"{QUANTIZATION}.inc.schemes.inc_mxfp8_linear.init_mxfp8_linear_kernel")
    with vllm_models.worker(folder) as config, no_kernel:
        model = built(config, tensors)
        assert methods(model) and name not in methods(model)
        assert torch.equal(model.get_submodule(name).weight.float(), tensors[f"{name}.weight"].float())


def as_deepseek_publishes(config, tensors):
    """Routed experts in MXFP4, and attention and the shared expert in FP8 blocks. The bytes are random."""
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config |= {"expert_dtype": "fp4", "quantization_config": fp8, "topk_method": "noaux_tc", "compress_ratios": [0]}
    for saved in list(tensors):
        key = saved.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
        key = key.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
        tensors[key] = weight = tensors.pop(saved)
        if ".experts." in key:
            codes, scales = mxfp4_mm.quantize(weight)
            tensors[key] = codes.view(torch.int8)
        elif re.search(r"(attn\.(wq_.|wkv|wo_.)|shared_experts\.w.)\.weight", key):
            scales = torch.randint(110, 120, [size // 128 for size in weight.shape], dtype=torch.uint8)
            tensors[key] = (100 * weight).to(torch.float8_e4m3fn)
        else:
            continue
        tensors[key.removesuffix("weight") + "scale"] = scales.view(torch.float8_e8m0fnu)


def test_deepseek_v4_is_built_and_every_tensor_reaches_its_layer(tmp_path):
    """vLLM's wheel has no kernel for its attention or its FP8 blocks on the CPU, so only its experts run."""
    sizes = dict.fromkeys(("hidden_size", "head_dim", "q_lora_rank", "o_lora_rank", "moe_intermediate_size"), 128)
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_hash_layers": 0, "vocab_size": 256, "o_groups": 2}
    attention = {"num_attention_heads": 4, "qk_rope_head_dim": 64, "compress_ratios": [0], "num_hidden_layers": 1}
    tiny("deepseek_v4", initializer_range=0.5, **sizes, **experts, **attention).save_pretrained(tmp_path / "bfloat16")
    folder = edited(tmp_path / "bfloat16", tmp_path / "published", as_deepseek_publishes)
    tensors = load_file(folder / "model.safetensors")
    with vllm_models.worker(folder) as config:
        assert isinstance(pickle.loads(pickle.dumps(config.quant_config)), Fp8Config)
        block = built(config, tensors).model.layers[0]
        for key, layer in (
            ("attn.wq_b", block.attn.wq_b),
            ("ffn.shared_experts.w2", block.ffn.shared_experts.down_proj),
        ):
            assert isinstance(layer.quant_method, Fp8LinearMethod)
            assert torch.equal(layer.weight.float(), tensors[f"layers.0.{key}.weight"].float())
            assert torch.equal(layer.weight_scale_inv.float(), tensors[f"layers.0.{key}.scale"].float())
        experts = mxfp4_mm.from_pretrained(folder).model.layers[0].mlp.experts
        check_same_experts(block.ffn.experts.routed_experts, experts, HIDDEN.repeat(1, 2))


@pytest.mark.parametrize(
    ("name", "key", "bits"),
    [
        ("compressed-tensors-hadamard32-w4a4", "logits", 4),
        ("compressed-tensors-random-hadamard32-w4a16", "logits", 16),
        ("quark-rotation-w4a4", "independent_bfloat16_logits", 4),
    ],
)
def test_a_rotated_checkpoint_gives_its_tools_logits(name, key, bits):
    tokens, expected = stored_logits(name)  # Left unrotated, each is over 0.6 from these.
    with loaded(CHECKPOINTS / name) as model:
        assert error(first := logits(model, tokens), expected[key]) < TOLERANCE[bits]
        reload(model, CHECKPOINTS / name)
        assert torch.equal(logits(model, tokens), first)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its attention, router and head are in 16 bits."""
    model = tiny("qwen2_moe", initializer_range=0.1)
    mxfp4_mm.convert(model, activation_bits=16, skip=["shared_expert_gate", "*self_attn*"], progress=False)
    model.save_pretrained(folder := tmp_path_factory.mktemp("moe") / "moe")
    return folder


@pytest.mark.parametrize("target", [r"re:.*\.experts.*down_proj", r"re:.*\.experts.*(gate|up)_proj", "re:.*self_attn"])
def test_experts_and_16_bit_layers_are_rotated_as_from_pretrained_rotates_them(moe, target, tmp_path):
    folder = rotated(moe, tmp_path / "rotated", target, "model.layers.0.self_attn.o_proj")
    expected, unrotated = (mxfp4_mm.from_pretrained(each) for each in (folder, moe))
    with loaded(folder) as model:
        reload(model, folder)  # A 16-bit weight takes its rotation once.
        assert error(logits(model), expected(TOKENS[None]).logits[0]) < 2 * TOLERANCE[16]
        assert error(logits(model), unrotated(TOKENS[None]).logits[0]) > 0.1
        assert error(feed_forward(model), expected.model.layers[0].mlp(HIDDEN[None])[0]) < TOLERANCE[16]


@pytest.mark.parametrize(
    ("ignore", "cause"),
    [
        (["lm_head"], r"model.layers.0.mlp.gate\b"),
        (["re:.*gate$"], "lm_head, and vLLM gives us no such layer"),
        (["lm_head", "re:.*gate$", "re:.*k_proj"], "k_proj differently, and they run as one layer"),
        (["lm_head", "re:.*gate$", r"re:.*experts\.3\.down_proj"], r"3.down_proj differently"),
    ],
)
def test_a_rotation_that_vllm_cannot_apply_is_refused(moe, ignore, cause, tmp_path):
    folder = rotated(moe, tmp_path / "rotated", "Linear", ignore=ignore)
    with pytest.raises(ValueError, match=f"cannot run this checkpoint.*{cause}"), loaded(folder):
        pass


def test_a_rotation_of_a_layer_whose_name_cannot_be_traced_is_refused(moe, tmp_path):
    with pytest.raises(ValueError, match="w2, and its files have no layer"):
        logits_of(rotated(moe, tmp_path / "unknown", "re:.*o_proj", "re:.*w2"))

    def edit(_, tensors):  # vLLM takes both halves as one tensor too, and we ask for each by its own name.
        for key in [key for key in tensors if re.search(r"experts\.\d+\.gate_proj", key)]:
            halves = tensors.pop(key), tensors.pop(key.replace("gate_proj", "up_proj"))
            tensors[key.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)

    fused = edited(moe, tmp_path / "fused", edit)
    assert torch.equal(logits_of(fused), logits_of(moe))
    with pytest.raises(ValueError, match="gate_up_proj, and vLLM gives us no such layer"):
        logits_of(rotated(fused, tmp_path / "rotated", "re:.*o_proj", "re:.*gate_up_proj"))


def test_a_rotated_folder_that_we_save_is_served(moe, tmp_path):
    folder = rotated(moe, tmp_path / "rotated", "re:.*_proj$")
    mxfp4_mm.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert error(logits_of(tmp_path / "saved"), logits_of(folder)) < TOLERANCE[16]


def test_a_reload_cannot_change_a_rotation(tmp_path):
    def edit(_, tensors):
        tensors[f"{QUERY}.v_input.weight"] *= -1

    folder = CHECKPOINTS / "compressed-tensors-hadamard32-w4a4"
    with loaded(folder) as model, pytest.raises(ValueError, match="differs from the rotation in use"):
        reload(model, edited(folder, tmp_path / "other", edit))
