"""A checkpoint's quantization_config, asked by vLLM's names for the layers."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from mxfp4_mm.integrations.checkpoints import fp8, gpt_oss, read_scheme
from mxfp4_mm.integrations.checkpoints.scheme import EVERY_LAYER, FP8, Rule, Scheme, Storage

GPT_OSS_IN_VLLM, DEEPSEEK_V4_IN_VLLM = "gpt_oss_mxfp4", "deepseek_v4_fp8"
METHODS = {GPT_OSS_IN_VLLM: gpt_oss.FORMAT.method, DEEPSEEK_V4_IN_VLLM: fp8.FORMAT.method}  # vLLM renames these.
HEAD = "lm_head"
# Of the tensors that our layers do not use, those that vLLM's FP8 layers and its cache do.
CALIBRATED = "input_scale", "activation_scale", "q_scale", "k_scale", "v_scale"


def is_mixed(scheme: Scheme) -> bool:
    return scheme.has_cache_scales or any(isinstance(rule.storage, FP8) for rule in scheme.rules)


def renamed(config: Any, rename: Callable[[str], str], fields: tuple[str, ...], is_name: bool = False) -> Any:
    """A quantization_config in which these fields give layers by vLLM's names for them."""
    if isinstance(config, dict):
        return {
            rename(key) if is_name else key: renamed(value, rename, fields, key in fields)
            for key, value in config.items()
        }
    if isinstance(config, list):
        return [renamed(item, rename, fields, is_name) for item in config]
    return rename(config) if is_name and isinstance(config, str) else config


def mapped(mapper: Any, name: str) -> str:
    return mapper.apply_list([name])[0] if "." in name and not name.startswith("re:") else name


def unmapped(mapper: Any, name: str) -> list[str]:
    """The names that a mapper's prefixes and substrings turn into this one."""
    found = [dotted := f"{name}."]
    found += [
        old + dotted.removeprefix(new) for old, new in mapper.orig_to_new_prefix.items() if dotted.startswith(new)
    ]
    found += [each.replace(new, old, 1) for each in found for old, new in mapper.orig_to_new_substr.items() if new]
    return [each.removesuffix(".") for each in found if mapped(mapper, each) == dotted]


def covers(rule: Rule, names: Collection[str]) -> bool:
    return rule.target in names if isinstance(rule.target, str) else any(map(rule.target.match, names))


class Checkpoint:
    scheme: Scheme
    model: str  # a folder, or a name on the hub
    hf_config: Any = None

    def __init__(self, config: dict[str, Any]) -> None:
        method = config.get("quant_method", "")
        self.config = config | {"quant_method": METHODS.get(method, method)}
        self.mappers: list[Any] = []  # from the checkpoint's names to vLLM's: the model's, then its inner models'

    def read(self) -> None:
        """`--hf-overrides '{"activation_bits": 8}'` replaces the checkpoint's mode."""
        self.scheme = read_scheme(self.config, getattr(self.hf_config, "activation_bits", None), self.hf_config)

    def follow(self, mapper: Any) -> None:
        """The config's names become vLLM's. A pattern cannot, so it is tried on the names that `spellings` recovers."""
        self.config = renamed(self.config, functools.partial(mapped, mapper), self.scheme.format.layer_fields)
        self.mappers.append(mapper)
        self.read()

    def spellings(self, name: str) -> list[str]:
        """vLLM's name for a layer, and then what a checkpoint may call it."""
        return list(dict.fromkeys([name, *(each for mapper in self.mappers for each in unmapped(mapper, name))]))

    def aliases(self, stored_name: str) -> set[str]:
        """The same, from the name that a layer has in the files."""
        names = [mapped(mapper, f"{stored_name}.").removesuffix(".") for mapper in self.mappers]
        return {stored_name, *(each for name in names for each in self.spellings(name))}

    def rule(self, names: Collection[str]) -> Rule:
        """The first that covers any of a layer's names. Exclusions come first, and may use any of them."""
        return next((rule for rule in self.scheme.rules if covers(rule, names)), Rule("", None))

    def storage(self, name: str) -> Storage | None:
        return self.rule(self.spellings(name)).storage

    def head_storage(self, name: str, revision: str | None) -> Storage | None:
        """A rule for every linear layer does not say whether the head counts as one, so then the tensors decide."""
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        if getattr(self.hf_config, "tie_word_embeddings", False):
            return None
        names = self.spellings(name)
        target, storage = self.rule([*names, HEAD])  # Configs call it so even where the tensors have a prefix.
        if storage is None or target is not EVERY_LAYER:
            return storage
        keys = get_safetensors_params_metadata(self.model, revision=revision)
        return storage if any(f"{each}.{end}" in keys for each in names for end in self.scheme.format.scales) else None

    def tensor_renames(self) -> dict[re.Pattern[str], str]:
        """Our layers know the scales by one name, and so do vLLM's for Quark. Its FP8 layers keep their own."""
        format = self.scheme.format
        layers = r"\.experts\.\d+\.\w+" if format == fp8.FORMAT else ""
        scales = re.compile(rf"({layers})\.({'|'.join(map(re.escape, format.scales))})$")
        return {scales: r"\1.weight_scale", re.compile(r"(input|output)_quantizer\.(0\.)?scale$"): r"\1_scale"}

    def unused_tensors(self) -> list[str]:
        return [name for name in self.scheme.format.unused if not (is_mixed(self.scheme) and name in CALIBRATED)]
