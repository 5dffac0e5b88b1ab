"""Which of a model's layers `convert` replaces, and why it leaves each of the others."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from mxfp4_mm.integrations.layers import Layer, is_dense, is_experts, obstacle
from mxfp4_mm.integrations.weight_reads import weights_read
from mxfp4_mm.runtime.compat import has_forward_hooks, uncompiled

HEAD, ROUTER, FLOAT32 = "it is the output head", "it is a router", "it is kept in float32"
TOWER = "it is in a vision or audio tower or a projector, and include does not name it"
LORA = "it is a LoRA matrix, and include does not name it"

HEAD_NAMES = {"classifier", "head", "lm_head", "output"}
TOWER_NAME = re.compile(r"(^|[._])(vision|visual|projector|connector|(image|audio)_(tower|encoder|embed))([._]|$)")
LORA_NAME = re.compile(r"(^|[._])lora[ab]?([._]|$)", re.IGNORECASE)


def is_pretrained(kind: type) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and issubclass(kind, modeling.PreTrainedModel)


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern.strip(' .').removesuffix('.weight')}.*") for pattern in patterns)


def choose(model: nn.Module, skip: list[str], include: list[str]) -> tuple[list[list[str]], dict[str, str]]:
    """Every name of each layer to convert, and the reason for each that stays. It changes nothing."""
    tree = Tree(model)
    for pattern in skip:
        if not any(matches(name, [pattern]) for name in tree.layers):
            raise ValueError(f"skip has {pattern!r}, which matches no linear layer or experts of the model")
    for pattern in include:
        if not any(matches(name, [pattern]) for name in tree.optional):
            raise ValueError(f"include has {pattern!r}, which matches no layer of a tower, a projector or LoRA")

    names_of = defaultdict(list)
    for name in tree.layers:
        names_of[tree.modules[name]].append(name)
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    chosen, left = [], {}
    for module, names in names_of.items():
        reasons = (tree.reason_by_place(name, skip, include) for name in names)
        if reason := next(filter(None, reasons), None) or reason_by_layer(module, owners):
            left.update(dict.fromkeys(names, reason))
        else:
            chosen.append(names)
    if not chosen and FLOAT32 in left.values():
        raise TypeError("model is float32, and MXFP4 layers take 16-bit inputs: call model.to(torch.bfloat16) first")
    return chosen, left


class Tree:
    """A model's layers by name, and what their places in it say of them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.layers = [
            name
            for name, module in self.modules.items()
            if is_dense(module) or is_experts(module) or isinstance(module, Layer) or self.is_router(name)
        ]
        self.reads = {module: weights_read(module) for module in model.modules()}
        towers = [name for name in self.layers if self.is_in_tower(name)]
        if all(self.is_head(name) for name in {*self.layers} - {*towers}):  # A tower that stands alone is the model.
            towers = []
        self.optional = dict.fromkeys(towers, TOWER) | dict.fromkeys(filter(LORA_NAME.search, self.layers), LORA)

    def ancestors(self, name: str) -> Iterator[tuple[Any, str]]:
        """Each module above this one, from the root down, with its own name for it. PEFT's wrappers add no part."""
        parts = name.split(".")
        for depth in range(len(parts)):
            yield self.modules[".".join(parts[:depth])], ".".join(parts[depth:]).removesuffix(".base_layer")

    def models_above(self, name: str) -> list[tuple[Any, str]]:
        return [(module, own) for module, own in self.ancestors(name) if is_pretrained(type(module))]

    def is_router(self, name: str) -> bool:
        """A matrix under a module that is called a router, or is called a gate and stands beside experts."""
        gates = (module for module, own in self.ancestors(name) if own.partition(".")[0].endswith("gate"))
        if "router" not in name and not any(hasattr(module, "experts") for module in gates):
            return False
        return any(weight.ndim == 2 for weight in self.modules[name].parameters(recurse=False))

    def is_head(self, name: str) -> bool:
        models, bare = self.models_above(name), name.removesuffix(".base_layer")
        if bare.rpartition(".")[2] == "lm_head" or not models:
            return bare in HEAD_NAMES or bare.endswith(".lm_head")
        if any(model.get_output_embeddings() is self.modules[bare] for model, _ in models):
            return True
        outermost, own = models[0]
        beside_base = outermost.base_model is not outermost and not own.startswith(f"{outermost.base_model_prefix}.")
        return beside_base and not TOWER_NAME.search(own)

    def is_in_tower(self, name: str) -> bool:
        """By its name, or because it lies outside the language model of a model that also sees or hears."""
        configs = {type(getattr(module, "config", None)) for module, _ in self.ancestors(name)}
        for model, _ in self.models_above(name):
            text = getattr(model.config, "text_config", None)
            multimodal = text is not None and re.search("vision|audio", " ".join(model.config.sub_configs))
            if multimodal and model.base_model is model and type(text) not in configs:
                return True
        return bool(TOWER_NAME.search(name))

    def reason_by_place(self, name: str, skip: list[str], include: list[str]) -> str | None:
        if matches(name, skip):
            return "it is named in skip"
        if self.is_head(name):
            return HEAD
        if self.is_router(name):
            return ROUTER
        module, parent = self.modules[name], self.modules[name.rpartition(".")[0]]
        if isinstance(module, Layer):
            return "it is MXFP4 already"
        if name in self.optional and not matches(name, include):
            return self.optional[name]
        if uncompiled(parent) is module:
            return "it is compiled by itself, and the compiled call would keep the old layer"
        if any(hasattr(above, "adapter_layer_names") and not is_lora(above) for above, _ in self.ancestors(name)):
            return "its adapter is not plain LoRA, and may compute with its weight"
        keys = [key for key, weight in module.named_parameters(recurse=False) if weight.ndim > 1]
        for above, own in self.ancestors(name):
            if (reads := self.reads[above]) and any(reads.fullmatch(f"self.{own}.{key}") for key in keys):
                return f"{type(above).__name__} reads its weight without calling it"
        if is_dense(module) and any(model.config.model_type == "gpt_oss" for model, _ in self.models_above(name)):
            return "gpt-oss's format holds only the experts in MXFP4"
        return None


def is_lora(adapter: Any) -> bool:
    """Whether one of PEFT's wrappers only adds to what its layer returns. DoRA, for one, takes the weight's norm."""
    kind = type(adapter)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and not adapter.lora_variant


def reason_by_layer(module: nn.Module, owners: Counter[int]) -> str | None:
    if reason := obstacle(module):
        return reason
    if any(owners[id(weight)] > 1 for weight in module.parameters(recurse=False)):
        return "it shares its weight with another layer"
    if has_forward_hooks(module) or ("forward" in vars(module) and not hasattr(module, "_hf_hook")):
        return "it has hooks, which its replacement would lose"
    if kinds := {type(weight) for weight in module.parameters()} - {nn.Parameter}:
        return f"its weight is a {kinds.pop().__name__}"
    if dtypes := {weight.dtype for weight in module.parameters()} - {torch.bfloat16, torch.float16}:
        return FLOAT32 if torch.float32 in dtypes else f"its weight is {dtypes.pop()}"
    return None
