"""AMD Quark's exports."""

import fnmatch
import re
from collections.abc import Iterator

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints import fields
from mxfp4_mm.integrations.checkpoints.scheme import (
    EVERY_LAYER,
    FP8,
    MXFP4,
    NVFP4,
    OVERRIDE,
    Config,
    Format,
    Layers,
    Rotation,
    Rule,
    Storage,
    refusal,
)

# The algorithms that end up in the weights, and leave nothing to do at run time but to rotate some inputs.
ALGORITHMS = ("autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth", "rotation")
SPEC_FIELDS = "dtype", "qscheme", "group_size", "ch_axis", "scale_format", "scale_calculation_mode", "is_dynamic"
CACHE, ROTATED = "kv_cache_quant_config", "online_rotation_layers"
SHARED_ROTATION = re.compile(r"(^|\.)shared_input_rotation_\d+$")


def read_rules(config: Config, override: int | None) -> Iterator[Rule]:
    stored_as = fields.section(config, "export").get("weight_format", "real_quantized")
    if stored_as != "real_quantized":
        raise refusal(f"its weights are not packed: weight_format is {stored_as!r}, not 'real_quantized'")

    def rule(target: str | re.Pattern[str], name: str, layer: Config) -> Rule:
        fields.refuse_any(layer, bias="quantized biases")
        if name not in fields.section(config, CACHE) and not re.search("[qkv]_proj", name):  # Else it is the cache's.
            fields.refuse_any(layer, output_tensors="quantized outputs")
        return Rule(target, storage_of(name, layer, override))

    for name in fields.names(config, "exclude"):
        yield Rule(glob("exclude", name), None)
    by_name = fields.sections(config, "layer_quant_config")
    rules = [rule(glob("layer_quant_config", name), name, layer) for name, layer in by_name.items()]
    yield from sorted(rules, key=lambda rule: not isinstance(rule.target, str))  # A name outranks a pattern.
    for name, layer in fields.sections(config, "layer_type_quant_config").items():
        yield rule(EVERY_LAYER if name == "Linear" else name, name, layer)
    yield rule(EVERY_LAYER, "*", fields.section(config, "global_quant_config"))


def read_rotations(config: Config) -> Iterator[Rotation]:
    for entry in fields.as_list(config.get("algo_config")):
        algorithm = fields.as_section("algo_config", entry)
        if algorithm.get("name") not in ALGORITHMS:
            raise refusal(f"it needs the transform {algorithm.get('name')!r} (algo_config in its quantization_config)")
        online = fields.section(algorithm, "online_config")
        fields.refuse_any(algorithm, r3="a rotation of queries and keys at run time")
        fields.refuse_any(online, use_input_prescale="its inputs scaled before they are rotated")
        if layers := fields.names(online, ROTATED):
            size, is_hadamard = fields.size(algorithm, "rotation_size"), not algorithm.get("trainable")
            yield Rotation(Layers.of(layers), Layers(), size, "input_rotation", SHARED_ROTATION, is_hadamard)
        else:
            unlisted = f"a rotation at run time, and has no {ROTATED} to say where"
            fields.refuse_any(algorithm, online_r1_rotation=unlisted, r4=unlisted)


def glob(field: str, pattern: str) -> str | re.Pattern[str]:
    if pattern.startswith("re:"):
        return fields.regex(field, pattern.removeprefix("re:"))
    return re.compile(fnmatch.translate(pattern)) if set(pattern) & set("*?[") else pattern


def spec_of(name: str, layer: Config, field: str) -> Config:
    """A list of specs quantizes in stages, each on the result of the last or on its scales."""
    first, *rest = [fields.as_section(field, stage) for stage in fields.as_list(layer.get(field))] or [{}]
    if field == "weight" and (first.get("dtype"), first.get("group_size")) == ("fp4", 16):
        raise refusal(NVFP4)
    if rest:
        stages = ", then ".join(fields.describe(stage, *SPEC_FIELDS) for stage in (first, *rest))
        raise refusal(f"{field} of {name!r} is quantized in stages: {stages}{OVERRIDE if field != 'weight' else ''}")
    return first


def is_mxfp4(spec: Config) -> bool:
    wanted = {"dtype": "fp4", "group_size": GROUP_SIZE, "scale_format": "e8m0"}
    return wanted.items() <= spec.items() and spec.get("ch_axis", -1) in (-1, 1)


def storage_of(name: str, layer: Config, override: int | None) -> Storage | None:
    weight = spec_of(name, layer, "weight")
    if is_mxfp4(weight):
        return MXFP4(override or activation_bits(name, spec_of(name, layer, "input_tensors")))
    match weight.get("dtype"), weight.get("qscheme"), weight.get("ch_axis"):
        case None, _, _ if not layer.get("input_tensors"):
            return None
        case "fp8_e4m3", "per_tensor", _:
            return FP8()
        case "fp8_e4m3", "per_channel", 0:
            return FP8(rows=1)
        case "fp8_e4m3", "per_group", -1 | 1:
            return FP8(1, weight.get("group_size"))
        case "fp8_e4m3", "per_block", _:
            return fields.fp8_blocks(weight, "block_size")
    raise refusal(f"the weights of {name!r} are not MXFP4 or E4M3 but {fields.describe(weight, *SPEC_FIELDS)}")


def activation_bits(name: str, inputs: Config) -> int:
    if not inputs:
        return 16
    if is_mxfp4(inputs) and inputs.get("is_dynamic") and inputs.get("scale_calculation_mode") in ("even", None):
        return 4
    if inputs.get("dtype") in ("fp8_e4m3", "fp8_e5m2", "int8", "uint8"):
        return 8
    raise refusal(f"the activations of {name!r} are {fields.describe(inputs, *SPEC_FIELDS)}{OVERRIDE}")


def spellings(owner: str, part: str) -> tuple[str, ...]:
    """As Quark exports a quantizer's tensor, as it holds it, and as it holds it for a list of one spec."""
    return f"{owner}_{part}", f"{owner}_quantizer.{part}", f"{owner}_quantizer.0.{part}"


FORMAT = Format(
    "quark",
    read_rules,
    read_rotations,
    scales=spellings("weight", "scale"),
    unused=tuple(
        name
        for owner in ("input", "output", "prob_output")
        for part in ("scale", "zero_point")
        for name in spellings(owner, part)
    ),
    layer_fields=("exclude", "layer_quant_config", ROTATED),
    cache_fields=(CACHE, "softmax_quant_spec"),
)
