"""Reading a quantization_config, starting from those that the real tools wrote."""

import json
from pathlib import Path

import pytest

from mxfp4_mm.integrations.schemes import read_scheme

CHECKPOINTS = Path(__file__).parent.parent / "data" / "checkpoints"
QUARK, TENSORS = "quark-w4a4", "compressed-tensors-w4a16"
QUERY, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.3.up_proj"
GROUP, GLOBAL = "config_groups.group_0", "global_quant_config"
FP4 = {"num_bits": 4, "type": "float", "group_size": 32, "dynamic": True}


def config_of(folder, edits=None):
    config = json.loads((CHECKPOINTS / folder / "config.json").read_text())["quantization_config"]
    for path, value in (edits or {}).items():
        *parents, key = path.split(".")
        place = config
        for parent in parents:
            place = place[parent]
        place[key] = value
    return config


@pytest.mark.parametrize(
    ("folder", "edits", "query", "expert"),
    [
        (QUARK, {}, 4, 4),
        ("quark-w4a8", {}, 8, 8),
        (QUARK, {f"{GLOBAL}.input_tensors": None}, 16, 16),
        (QUARK, {"exclude": ["*self_attn*", "lm_head"], "algo_config": [{"name": "awq"}]}, None, 4),
        (TENSORS, {}, 16, 16),
        (TENSORS, {f"{GROUP}.input_activations": FP4}, 4, 4),
        (TENSORS, {f"{GROUP}.input_activations": {"num_bits": 8, "type": "int"}}, 8, 8),
        (TENSORS, {f"{GROUP}.targets": ["re:.*experts.*"]}, None, 16),
        (TENSORS, {"ignore": ["lm_head", "re:.*experts"]}, 16, None),
        ("gpt-oss", {}, None, 16),
        ("gpt-oss", {"modules_to_not_convert": ["model.layers.0"]}, None, None),
    ],
)
def test_the_mode_of_each_layer(folder, edits, query, expert):
    config, names = config_of(folder, edits), (QUERY, EXPERT, "lm_head")
    assert [*map(read_scheme(config).activation_bits, names)] == [query, expert, None]
    assert [*map(read_scheme(config, 8).activation_bits, names)] == [query and 8, expert and 8, None]


def test_the_most_specific_entry_decides():
    quark, tensors = config_of(QUARK), config_of(TENSORS)
    quark["layer_quant_config"] = {"*self_attn*": quark[GLOBAL] | {"input_tensors": None}, QUERY: {}}
    names = (QUERY, "model.layers.0.self_attn.k_proj", EXPERT)
    assert [*map(read_scheme(quark).activation_bits, names)] == [None, 16, 4]
    groups = tensors["config_groups"]
    groups["pattern"] = groups["group_0"] | {"targets": ["re:.*self_attn"], "input_activations": FP4}
    groups["name"] = groups["group_0"] | {"targets": [QUERY], "input_activations": {"num_bits": 8}}
    assert [*map(read_scheme(tensors).activation_bits, names)] == [8, 4, 16]


@pytest.mark.parametrize(
    ("folder", "edits", "cause"),
    [
        ("torchao-w4a4", {}, "swizzled"),
        ("gpt-oss", {"quant_method": "awq"}, "quant_method is 'awq'"),
        ("gpt-oss", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (QUARK, {f"{GLOBAL}.weight.group_size": 16}, "NVFP4"),
        (QUARK, {f"{GLOBAL}.weight.dtype": "fp6_e2m3"}, "not MXFP4 but dtype=fp6_e2m3"),
        (QUARK, {"layer_quant_config": {"*attn*": {"weight": {"dtype": "fp8_e4m3"}}}}, r"'\*attn\*' are not MXFP4"),
        (QUARK, {"algo_config": [{"name": "rotation"}]}, "transform 'rotation'"),
        (QUARK, {"kv_cache_quant_config": {"*k_proj": {}}}, "KV cache"),
        (QUARK, {"export.weight_format": "fake_quantized"}, "not packed"),
        (QUARK, {GLOBAL: None}, "no MXFP4 layer"),
        (TENSORS, {f"{GROUP}.weights.group_size": 16}, "NVFP4"),
        (TENSORS, {f"{GROUP}.weights.type": "int"}, "not MXFP4 but num_bits=4, type=int"),
        (TENSORS, {f"{GROUP}.weights.actorder": "group"}, "another order"),
        (TENSORS, {f"{GROUP}.format": "dense"}, "not packed"),
        (TENSORS, {f"{GROUP}.output_activations": FP4}, "quantized outputs"),
        (TENSORS, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotations"),
        (TENSORS, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(folder, edits, cause):
    with pytest.raises(ValueError, match=cause):
        read_scheme(config_of(folder, edits), activation_bits=16)


@pytest.mark.parametrize(
    ("folder", "edits", "cause"),
    [
        (QUARK, {f"{GLOBAL}.input_tensors.scale_calculation_mode": "floor"}, "mode=floor"),
        (QUARK, {f"{GLOBAL}.input_tensors.dtype": "fp6_e3m2"}, "fp6_e3m2"),
        (TENSORS, {f"{GROUP}.input_activations": FP4 | {"type": "int"}}, "type=int"),
    ],
)
def test_activations_that_we_lack_need_an_override(folder, edits, cause):
    with pytest.raises(ValueError, match=f"{cause}.*activation_bits="):
        read_scheme(config_of(folder, edits))
    assert read_scheme(config_of(folder, edits), 16).activation_bits(QUERY) == 16


@pytest.mark.parametrize("bits", [0, 6, "16"])
def test_another_mode_is_an_error(bits):
    with pytest.raises((TypeError, ValueError), match=r"activation_bits must be .*4, 8 or 16"):
        read_scheme(config_of(QUARK), bits)
