"""Checkpoints with weights that are expanded to 16 bits: FP8 ones, and MXFP4 ones that no layer of ours can run."""

import re

import pytest
import torch
from tiny_models import CHECKPOINTS, edited, error, logits, tiny, twin

import mxfp4_mm

MOE, TENSORS = CHECKPOINTS / "quark-w4a4-moe", CHECKPOINTS / "compressed-tensors-w4a16"
QUERY, ROUTER = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.gate"


def log_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "mxfp4_mm"]


def test_one_log_line_says_what_was_expanded(caplog):
    mxfp4_mm.from_pretrained(MOE)
    assert log_lines(caplog) == []
    mxfp4_mm.from_pretrained(CHECKPOINTS / "quark-fp8-attention-moe", dtype=torch.float16)
    [line] = log_lines(caplog)
    assert re.search(r"expands 4 FP8 weights, such as .*self_attn.*, to torch\.float16", line)


def in_quark(**spec):
    return MOE, lambda config: config["layer_quant_config"].update({QUERY: {"weight": {"dtype": "fp8_e4m3", **spec}}})


def in_compressed_tensors(**spec):
    group = {"targets": [QUERY], "weights": {"num_bits": 8, "type": "float", **spec}}
    return TENSORS, lambda config: config["config_groups"].update(fp8=group)


@pytest.mark.parametrize(
    ("source", "shape", "block"),
    [
        (in_quark(qscheme="per_tensor"), (), (64, 64)),
        (in_quark(qscheme="per_channel", ch_axis=0), (64,), (1, 64)),
        (in_quark(qscheme="per_block", block_size=[48, 24]), (2, 3), (48, 24)),
        (in_compressed_tensors(strategy="tensor"), (1,), (64, 64)),
        (in_compressed_tensors(strategy="channel"), (64, 1), (1, 64)),
        (in_compressed_tensors(strategy="block", block_structure=[128, 48]), (1, 2), (128, 48)),
        (in_compressed_tensors(strategy="group", group_size=32), (64, 2), (1, 32)),
    ],
)
def test_every_fp8_weight_takes_its_own_scale(source, shape, block, tmp_path):
    (folder, configure), generator = source, torch.Generator().manual_seed(0)
    codes = (100 * torch.randn(64, 64, generator=generator)).to(torch.float8_e4m3fn)
    stored = scales = torch.rand(shape, generator=generator) / 1000
    if block == (1, 32):  # MXFP8
        stored = torch.randint(110, 120, shape, generator=generator, dtype=torch.uint8)
        scales = (stored.float() - 127).exp2()

    def edit(config, tensors):
        configure(config["quantization_config"])
        tensors.pop(f"{QUERY}.weight_packed", None)
        tensors |= {f"{QUERY}.weight": codes, f"{QUERY}.weight_scale": stored}

    model = mxfp4_mm.from_pretrained(edited(folder, tmp_path / "mixed", edit))
    rows, columns = (torch.arange(64) // size for size in block)
    expected = codes.float() * scales.view(rows.max() + 1, -1)[rows][:, columns]
    assert torch.equal(model.get_submodule(QUERY).weight, expected.bfloat16())


def test_a_quantized_router_is_expanded(tmp_path, caplog):
    def edit(config, tensors):
        config["quantization_config"]["exclude"] = ["lm_head"]
        tensors[f"{ROUTER}.weight"], tensors[f"{ROUTER}.weight_scale"] = mxfp4_mm.quantize(tensors[f"{ROUTER}.weight"])

    folder = edited(MOE, tmp_path / "router", edit)
    model, stock = mxfp4_mm.from_pretrained(folder, activation_bits=16), twin(folder, tmp_path / "twin", 16)
    assert torch.equal(model.get_submodule(ROUTER).weight, stock.get_submodule(ROUTER).weight)
    assert error(logits(model), logits(stock)) < 0.01
    assert f"1 MXFP4 weights, such as {ROUTER}.weight" in log_lines(caplog)[0]


def test_a_weight_that_its_parent_computes_with_is_expanded(tmp_path, caplog):
    model, name = (
        tiny("mamba", hidden_size=64, time_step_rank=32, num_hidden_layers=1, vocab_size=256),
        "backbone.layers.0.mixer.dt_proj",
    )
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    model.save_pretrained(tmp_path / "saved")
    codes, scales = mxfp4_mm.quantize(model.get_submodule(name).weight)
    model.get_submodule(name).weight.copy_(mxfp4_mm.dequantize(codes, scales))

    def edit(config, tensors):
        config["quantization_config"]["ignore"].remove(name)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.weight_packed": codes, f"{name}.weight_scale": scales}

    loaded = mxfp4_mm.from_pretrained(edited(tmp_path / "saved", tmp_path / "edited", edit))
    assert torch.equal(logits(loaded), logits(model)) and name in log_lines(caplog)[0]


def as_deepseek_publishes(config, tensors):
    """Routed experts in MXFP4, and attention and the shared expert in FP8 blocks, all with E8M0 scales."""
    config |= {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    for saved in list(tensors):
        key = saved.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
        tensors[key] = weight = tensors.pop(saved)
        if ".experts." in key:
            codes, scales = mxfp4_mm.quantize(weight)
            tensors[key] = codes.view(torch.int8)
        elif re.search(r"(attn\.(wq_.|wkv|wo_.)|shared_experts\.w.)\.weight", key):
            amax = weight.float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32)).abs().amax((1, 3))
            scales = (amax / 448).log2().ceil().add(127).to(torch.uint8)
            tensors[key] = (weight / torch.kron((scales - 127.0).exp2(), torch.ones(32, 32))).to(torch.float8_e4m3fn)
        else:
            continue
        tensors[key.removesuffix("weight") + "scale"] = scales.view(torch.float8_e8m0fnu)


@pytest.mark.parametrize(("override", "bits"), [(None, 8), (16, 16)])
def test_deepseek_v4(override, bits, tmp_path, caplog):
    sizes = {"hidden_size": 64, "head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "vocab_size": 256}
    experts = {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "num_hash_layers": 0}
    attention = {"num_attention_heads": 4, "qk_rope_head_dim": 16, "compress_ratios": [0], "num_hidden_layers": 1}
    tiny("deepseek_v4", initializer_range=0.1, **sizes, **experts, **attention).save_pretrained(tmp_path / "bfloat16")
    folder = edited(tmp_path / "bfloat16", tmp_path / "published", as_deepseek_publishes)
    model, info = mxfp4_mm.from_pretrained(folder, activation_bits=override, output_loading_info=True)
    assert not any(info.values()) and "expands 8 FP8 weights" in log_lines(caplog)[0]
    assert model.model.layers[0].mlp.experts.activation_bits == bits
    assert error(logits(model), logits(twin(folder, tmp_path / "twin", bits))) < 0.01
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path / "saved")), logits(model))
