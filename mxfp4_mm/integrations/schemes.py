"""Reads a `quantization_config`: which layers are MXFP4 and with what activations, or why we cannot run them."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.nn.activations import checked_bits

Config = Mapping[str, Any]

GPT_OSS, QUARK, COMPRESSED_TENSORS = "mxfp4", "quark", "compressed-tensors"
PACKED_FORMAT = "mxfp4-pack-quantized"
# Quark's algorithms that end up in the weights and leave nothing to do at run time.
FOLDED_ALGORITHMS = {"autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth"}
NVFP4 = "its weights are NVFP4, with an FP8 scale for every 16 elements, where MXFP4 has a power of two for every 32"
OVERRIDE = "; activation_bits=4, 8 or 16 runs its weights with our activations instead"


class Rule(NamedTuple):
    """The layer of this name, those that this pattern matches, or all for "Linear", take `bits`. None is not MXFP4."""

    target: str | re.Pattern[str]
    bits: int | None

    def matches(self, name: str) -> bool:
        return self.target in (name, "Linear") if isinstance(self.target, str) else bool(self.target.match(name))


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: tuple[Rule, ...]

    def activation_bits(self, name: str) -> int | None:
        """The mode of a linear layer, or None if it is not MXFP4.

        `name` is the checkpoint's: "model.layers.0.self_attn.q_proj", or "model.layers.0.mlp.experts.0.up_proj".
        """
        return next((rule.bits for rule in self.rules if rule.matches(name)), None)


def read_scheme(config: Config, activation_bits: int | None = None) -> Scheme:
    """The scheme of a `quantization_config`. `activation_bits` replaces the mode of every MXFP4 layer."""
    if activation_bits is not None:
        activation_bits = checked_bits(activation_bits)
    method = config.get("quant_method")
    if method == "torchao":
        raise refusal("torchao stores its scales swizzled for NVIDIA's tensor cores, and rounds activations otherwise")
    if "NVFP4" in str(config.get("quant_algo") or config.get("quantization", "")):
        raise refusal(NVFP4)
    readers = {GPT_OSS: gpt_oss_rules, QUARK: quark_rules, COMPRESSED_TENSORS: compressed_tensors_rules}
    if method not in readers:
        raise refusal(f"its quant_method is {method!r}, not {' or '.join(map(repr, readers))}")
    rules = tuple(readers[method](config, activation_bits))
    if not any(rule.bits for rule in rules):
        raise refusal("its quantization_config names no MXFP4 layer")
    return Scheme(method, rules)


def refusal(cause: str) -> ValueError:
    return ValueError(f"mxfp4_mm cannot run this checkpoint: {cause}")


def refuse_any(config: Config, **features: str) -> None:
    for key, feature in features.items():
        if config.get(key):
            raise refusal(f"it needs {feature} ({key} in its quantization_config)")


def gpt_oss_rules(config: Config, override: int | None) -> Iterator[Rule]:
    """Only experts are MXFP4. The format has no word for activations: `activation_bits` is our own key."""
    for pattern in config.get("modules_to_not_convert") or ():
        yield Rule(re.compile(rf"(.*\.)?{pattern}(\.|$)"), None)
    bits = override or checked_bits(config.get("activation_bits", 16))
    yield Rule(re.compile(r"(.*\.)?experts(\.|$)"), bits)


def quark_rules(config: Config, override: int | None) -> Iterator[Rule]:
    refuse_any(config, kv_cache_quant_config="a quantized KV cache", softmax_quant_spec="a quantized softmax")
    algorithms = config.get("algo_config") or []
    for algorithm in [algorithms] if isinstance(algorithms, Mapping) else algorithms:
        if algorithm.get("name") not in FOLDED_ALGORITHMS:
            raise refusal(f"it needs the transform {algorithm.get('name')!r} (algo_config in its quantization_config)")
    stored_as = (config.get("export") or {}).get("weight_format", "real_quantized")
    if stored_as != "real_quantized":
        raise refusal(f"its weights are not packed: weight_format is {stored_as!r}, not 'real_quantized'")

    def glob(pattern: str) -> str | re.Pattern[str]:
        if pattern.startswith("re:"):
            return re.compile(pattern.removeprefix("re:"))
        return re.compile(fnmatch.translate(pattern)) if set(pattern) & set("*?[") else pattern

    for pattern in config.get("exclude") or ():
        yield Rule(glob(pattern), None)
    by_name = sorted((config.get("layer_quant_config") or {}).items(), key=lambda item: glob(item[0]) != item[0])
    by_class = (config.get("layer_type_quant_config") or {}).items()
    for pattern, layer in (*by_name, *by_class, ("*", config.get("global_quant_config") or {})):
        yield Rule(glob(pattern), quark_bits(pattern, layer, override))


def quark_bits(pattern: str, layer: Config, override: int | None) -> int | None:
    refuse_any(layer, output_tensors="quantized outputs", bias="quantized biases")
    weight, inputs = layer.get("weight"), layer.get("input_tensors")
    if not weight and not inputs:
        return None

    def is_mxfp4(spec: Any) -> bool:
        wanted = {"dtype": "fp4", "group_size": GROUP_SIZE, "scale_format": "e8m0"}
        return isinstance(spec, Mapping) and wanted.items() <= spec.items() and spec.get("ch_axis", -1) in (-1, 1)

    def describe(spec: Any) -> str:
        if isinstance(spec, list):  # Quantized in stages.
            return ", then ".join(map(describe, spec))
        keys = ("dtype", "qscheme", "group_size", "ch_axis", "scale_format", "scale_calculation_mode", "is_dynamic")
        return ", ".join(f"{key}={spec.get(key)}" for key in keys) if spec else "not quantized"

    if not is_mxfp4(weight):
        first = weight[0] if isinstance(weight, list) else weight or {}
        if (first.get("dtype"), first.get("group_size")) == ("fp4", 16):
            raise refusal(NVFP4)
        raise refusal(f"the weights of {pattern!r} are not MXFP4 but {describe(weight)}")
    if override or not inputs:
        return override or 16
    if is_mxfp4(inputs) and inputs.get("is_dynamic") and inputs.get("scale_calculation_mode") in ("even", None):
        return 4
    if isinstance(inputs, Mapping) and inputs.get("dtype") in ("fp8_e4m3", "fp8_e5m2", "int8", "uint8"):
        return 8
    raise refusal(f"the activations of {pattern!r} are {describe(inputs)}{OVERRIDE}")


def compressed_tensors_rules(config: Config, override: int | None) -> Iterator[Rule]:
    refuse_any(config, transform_config="rotations or other transforms", kv_cache_scheme="a quantized KV cache")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise refusal("its weights are stored sparse (sparsity_config in its quantization_config)")
    refuse_any(config, moe_sparsity_config="pruned experts")

    def target(pattern: str) -> str | re.Pattern[str]:
        return re.compile(pattern.removeprefix("re:")) if pattern.startswith("re:") else pattern

    for pattern in config.get("ignore") or ():
        yield Rule(target(pattern), None)
    modes: dict[str, int] = {}
    for name, group in (config.get("config_groups") or {}).items():
        bits = compressed_tensors_bits(name, group, config.get("format"), override)
        modes |= dict.fromkeys(group["targets"], bits)
    # A layer's own name outranks a pattern, and a pattern outranks a class.
    for pattern in sorted(modes, key=lambda pattern: (pattern[:1].isupper(), pattern.startswith("re:"), pattern)):
        yield Rule(target(pattern), modes[pattern])


def compressed_tensors_bits(name: str, group: Config, stored_as: str | None, override: int | None) -> int:
    if not isinstance(group, Mapping):
        raise refusal(f"config group {name!r} is a preset's name, with no weights or format")
    refuse_any(group, output_activations="quantized outputs")
    weights, inputs = group.get("weights") or {}, group.get("input_activations")

    def is_fp4(spec: Config, group_size: int) -> bool:
        wanted = {"num_bits": 4, "type": "float", "group_size": group_size}
        return wanted.items() <= spec.items() and spec.get("symmetric", True)

    def describe(spec: Config) -> str:
        keys = ("num_bits", "type", "strategy", "group_size", "symmetric", "dynamic")
        return ", ".join(f"{key}={spec.get(key)}" for key in keys)

    if is_fp4(weights, 16):
        raise refusal(NVFP4)
    if not is_fp4(weights, GROUP_SIZE):
        raise refusal(f"the weights of config group {name!r} are not MXFP4 but {describe(weights)}")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise refusal("the columns of its weights are grouped in another order (actorder in its quantization_config)")
    stored_as = group.get("format") or stored_as
    if stored_as != PACKED_FORMAT:
        raise refusal(f"its weights are not packed as MXFP4: format is {stored_as!r}, not {PACKED_FORMAT!r}")
    if override or not inputs:
        return override or 16
    if is_fp4(inputs, GROUP_SIZE) and inputs.get("dynamic") is True:
        return 4
    if inputs.get("num_bits") in (8, 16):
        return inputs["num_bits"]
    raise refusal(f"the activations of config group {name!r} are {describe(inputs)}{OVERRIDE}")
