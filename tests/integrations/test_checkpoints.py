"""Reading a quantization_config, starting from those that the real tools wrote."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from scipy.linalg import hadamard

from mxfp4_mm.integrations.checkpoints import read_scheme
from mxfp4_mm.integrations.checkpoints.rotations import Rotations
from mxfp4_mm.integrations.checkpoints.scheme import FP8, MXFP4

CHECKPOINTS = Path(__file__).parent.parent / "data" / "checkpoints"
QUARK, TENSORS, AUTO_ROUND = "quark-w4a4", "compressed-tensors-w4a16", "auto-round-w4a4-moe"
QUERY, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.3.up_proj"
ROTATED, V = "compressed-tensors-hadamard32-w4a4", "transform_config.config_groups.v"
GROUP, GLOBAL = "config_groups.group_0", "global_quant_config"
FP4 = {"num_bits": 4, "type": "float", "group_size": 32, "dynamic": True}
QUARK_FP4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "is_dynamic": True}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 64]}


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
        (QUARK, {"exclude": "*_head", "algo_config": {"name": "rotation", "r1": True, "r2": True}}, 4, 4),
        (QUARK, {f"{GLOBAL}.weight": [QUARK_FP4], f"{GLOBAL}.input_tensors": [QUARK_FP4]}, 4, 4),
        ("quark-kv-fp8-w4a8", {}, 8, 8),
        ("quark-fp8-attention-moe", {}, None, 4),
        (AUTO_ROUND, {}, 16, 16),
        (AUTO_ROUND, {"act_bits": 16, "extra_config": {r".*\.experts\..*": {"act_bits": 8}}}, 16, 8),
        (AUTO_ROUND, {"block_name_to_quantize": "model.vision, model.layers.0.mlp", "extra_config": {}}, None, 16),
        (AUTO_ROUND, {"block_name_to_quantize": None, "extra_config": {QUERY: {"bits": 16}}}, None, 16),
        ("compressed-tensors-spinquant-w4a16", {"kv_cache_scheme": {"num_bits": 8}}, 16, 16),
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


@pytest.mark.parametrize(
    ("inner", "outer", "bits"),
    [
        ({}, {"expert_dtype": "fp4"}, 8),
        ({"store_dtype": "mxfp4"}, {}, 16),
        ({"routed_experts_quant_method": "mxfp4"}, {}, 16),
    ],
)
def test_an_fp8_checkpoint_whose_experts_are_marked_as_mxfp4(inner, outer, bits):
    scheme = read_scheme(BLOCK_FP8 | inner | {"ignored_layers": [QUERY]}, model_config=SimpleNamespace(**outer))
    names = EXPERT, QUERY, "model.layers.0.mlp.shared_experts.up_proj"
    assert [*map(scheme.storage, names)] == [MXFP4(bits), None, FP8(128, 64)]


@pytest.mark.parametrize(
    ("folder", "unrotated"), [(ROTATED, "lm_head"), ("quark-rotation-w4a4", QUERY[:-6] + "o_proj")]
)
def test_the_rotation_of_each_layer(folder, unrotated):
    rotations = Rotations(read_scheme(config_of(folder)), [str(CHECKPOINTS / folder / "model.safetensors")])
    matrix = rotations.common([[QUERY], ["model.layers.1.mlp.down_proj"]], 128)
    torch.testing.assert_close(matrix, torch.tensor(hadamard(32)) / 32**0.5)
    assert rotations.matrix([unrotated], 128) is None
    with pytest.raises(ValueError, match=f"{QUERY} and {unrotated} differently"):
        rotations.common([[QUERY], [unrotated]], 128)


def test_a_plain_fp8_checkpoint_is_refused():
    with pytest.raises(ValueError, match="FP8 with no MXFP4"):
        read_scheme(BLOCK_FP8, 16, SimpleNamespace(expert_dtype="fp8"))


def test_a_rule_for_either_name_of_a_layer_outranks_the_default():
    scheme = read_scheme(config_of("quark-fp8-attention-moe"))
    assert scheme.storage("layers.0.attn.wq", QUERY) == scheme.storage(QUERY, "layers.0.attn.wq") == FP8(rows=1)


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
        (QUARK, {f"{GLOBAL}.weight.dtype": "fp6_e2m3"}, "not MXFP4 or E4M3 but dtype=fp6_e2m3"),
        (QUARK, {"layer_quant_config": {"*attn*": {"weight": {"dtype": "fp8_e4m3"}}}}, r"'\*attn\*' are not MXFP4"),
        (QUARK, {f"{GLOBAL}.weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}, "no MXFP4 layer"),
        (QUARK, {f"{GLOBAL}.weight": [QUARK_FP4, {"dtype": "int4"}]}, "in stages"),
        (QUARK, {f"{GLOBAL}.output_tensors": QUARK_FP4}, "quantized outputs"),
        (QUARK, {"algo_config": [{"name": "svdquant"}]}, "transform 'svdquant'"),
        *((QUARK, {"algo_config": [{"name": "rotation", r: True}]}, r) for r in ("online_r1_rotation", "r3", "r4")),
        (AUTO_ROUND, {"data_type": "int"}, "data_type=int"),
        (AUTO_ROUND, {"data_type": "nv_fp", "group_size": 16}, "NVFP4"),
        (AUTO_ROUND, {"rotation_config": {"block_size": 32}}, "rotation at run time"),
        (QUARK, {"export.weight_format": "fake_quantized"}, "not packed"),
        (QUARK, {GLOBAL: None}, "no MXFP4 layer"),
        (TENSORS, {f"{GROUP}.weights.group_size": 16}, "NVFP4"),
        (TENSORS, {f"{GROUP}.weights.type": "int"}, "not MXFP4 or E4M3 but num_bits=4, type=int"),
        (TENSORS, {f"{GROUP}.weights.actorder": "group"}, "another order"),
        (TENSORS, {f"{GROUP}.format": "dense"}, "not packed"),
        (TENSORS, {f"{GROUP}.output_activations": FP4}, "quantized outputs"),
        (QUARK, {"algo_config": {"name": "rotation", "online_config": {"use_input_prescale": True}}}, "prescale"),
        *((ROTATED, {f"{V}.apply": [{"location": at}]}, f"at ..{at}") for at in ("output", "k_cache", "q_attn")),
        (ROTATED, {f"{V}.apply": [{"location": "input", "targets": ["Embedding"]}]}, "class Embedding"),
        (ROTATED, {f"{V}.type": "butterfly"}, "type 'butterfly'"),
        (ROTATED, {f"{V}.randomize": True}, "permutation"),
        (ROTATED, {f"{V}.requires_grad": True}, "requires_grad"),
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
        (AUTO_ROUND, {"act_data_type": "mx_fp_rceil"}, "mx_fp_rceil"),
    ],
)
def test_activations_that_we_lack_need_an_override(folder, edits, cause):
    with pytest.raises(ValueError, match=f"{cause}.*activation_bits="):
        read_scheme(config_of(folder, edits))
    assert read_scheme(config_of(folder, edits), 16).activation_bits(QUERY) == 16


@pytest.mark.parametrize(
    ("folder", "field", "value", "cause"),
    [
        (QUARK, "exclude", ["re:*lm_head"], r"exclude .* '\*lm_head', which is not a regular expression"),
        (QUARK, "exclude", [3], "exclude .* must list names"),
        (QUARK, "layer_quant_config", {"re:(": {}}, "layer_quant_config .* not a regular expression"),
        (QUARK, GLOBAL, "mxfp4", f"{GLOBAL} .* must be an object"),
        (TENSORS, "ignore", ["re:["], "ignore .* not a regular expression"),
        (TENSORS, f"{GROUP}.targets", ["re:*"], "targets .* not a regular expression"),
        (TENSORS, GROUP, {"weights": FP4}, r"config_groups\['group_0'\] .* has no targets"),
        (TENSORS, GROUP, ["Linear"], r"config_groups\['group_0'\] .* must be an object"),
        (ROTATED, f"{V}.head_dim", "32", "head_dim .* must be a positive integer"),
        (AUTO_ROUND, "extra_config", {"*attn": {}}, "extra_config .* not a regular expression"),
        ("gpt-oss", "modules_to_not_convert", ["*.router"], "modules_to_not_convert .* not a regular expression"),
        ("gpt-oss", "activation_bits", "8", "activation_bits .* must be 4, 8 or 16"),
    ],
)
def test_a_faulty_field_is_named(folder, field, value, cause):
    with pytest.raises(ValueError, match=cause):
        read_scheme(config_of(folder, {field: value}))


@pytest.mark.parametrize("bits", [0, 6, "16"])
def test_another_mode_is_an_error(bits):
    with pytest.raises((TypeError, ValueError), match=r"activation_bits must be .*4, 8 or 16"):
        read_scheme(config_of(QUARK), bits)
