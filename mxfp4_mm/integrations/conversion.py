"""convert: quantize a 16-bit model's layers in place."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from mxfp4_mm.integrations.layers import Layer, is_dense, is_experts, matrices, obstacle, quantized_layer
from mxfp4_mm.nn.activations import checked_bits
from mxfp4_mm.runtime.compat import has_forward_hooks

HEAD_NAMES = {"classifier", "head", "lm_head", "output"}
HEAD, ROUTER, FLOAT32 = "it is the output head", "it is a router", "it is kept in float32"


@dataclass(frozen=True)
class Conversion:
    """The names of the layers that were converted, and of those that were left, each with its reason."""

    converted: list[str]
    left: dict[str, str]

    def __str__(self) -> str:
        names = defaultdict(list)
        for name, reason in self.left.items():
            names[reason].append(name)
        lines = [f"Converted {len(self.converted)} layers to MXFP4 and left {len(self.left)}."]
        for reason, (first, *rest) in names.items():
            lines.append(f"  {first}{f' and {len(rest)} more' if rest else ''}: {reason}")
        return "\n".join(lines)


def convert(
    model: nn.Module, *, activation_bits: int, skip: str | Iterable[str] | None = None, progress: bool = True
) -> Conversion:
    """Replace a 16-bit model's linear layers and experts with MXFP4 ones, but for its output head and its routers.

    `skip` names more to leave, by any run of a name's parts, with wildcards: "down_proj", "layers.0", "layers.*.mlp".
    """
    activation_bits = checked_bits(activation_bits)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_dense(model) or is_experts(model) or isinstance(model, Layer):
        raise TypeError("model is a single layer, which cannot be replaced in place: use MXFP4Linear.from_linear")
    pretrained = is_pretrained(model)
    if pretrained:
        from mxfp4_mm.integrations.transformers import quantizer

        quantizer.check_convertible(model)
    chosen, left = choose(model, [skip] if isinstance(skip, str) else list(skip or ()))
    try:
        for names in tqdm(chosen, desc="Converting to MXFP4", unit="layer", disable=not progress):
            layer = quantized_layer(model.get_submodule(names[0]), activation_bits)
            for name in names:
                model.set_submodule(name, layer)
    finally:  # A model that ran out of memory half way still saves what it holds.
        if pretrained and any(isinstance(module, Layer) for module in model.modules()):
            quantizer.attach(model)
    return Conversion([name for names in chosen for name in names], left)


def is_pretrained(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def choose(model: nn.Module, skip: list[str]) -> tuple[list[list[str]], dict[str, str]]:
    """Every name of each layer to convert, and the reason for each that stays."""
    layers = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_dense(module) or is_experts(module) or isinstance(module, Layer) or is_router(model, name):
            layers[module].append(name)
    for pattern in skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names of layers, got {type(pattern).__name__}")
        if not any(matches(name, pattern) for names in layers.values() for name in names):
            raise ValueError(f"skip has {pattern!r}, which matches no linear layer or experts of the model")

    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    chosen, left = [], {}
    for module, names in layers.items():
        reasons = (reason_by_place(model, name, skip) for name in names)
        reason = next(filter(None, reasons), None) or reason_by_layer(module, owners)
        if reason:
            left.update(dict.fromkeys(names, reason))
        elif matrices(module)[0].is_meta:
            raise ValueError(f"{names[0]} has no weights to convert: it is offloaded, or on the meta device")
        else:
            chosen.append(names)
    if not chosen and FLOAT32 in left.values():
        raise TypeError("model is float32, and MXFP4 layers take 16-bit inputs: call model.to(torch.bfloat16) first")
    return chosen, left


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern.strip(' .').removesuffix('.weight')}.*")


def is_router(model: nn.Module, name: str) -> bool:
    """A matrix that is called a router, or is called a gate and stands beside experts."""
    parent, _, last = name.rpartition(".")
    if "router" not in name and not (last.endswith("gate") and hasattr(model.get_submodule(parent), "experts")):
        return False
    return any(weight.ndim == 2 for weight in model.get_submodule(name).parameters(recurse=False))


def is_head(model: Any, name: str) -> bool:
    if not is_pretrained(model):
        return name in HEAD_NAMES or name.endswith(".lm_head")
    beside_the_base = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
    return beside_the_base or model.get_submodule(name) is model.get_output_embeddings()


def reason_by_place(model: Any, name: str, skip: list[str]) -> str | None:
    if any(matches(name, pattern) for pattern in skip):
        return "it is named in skip"
    if is_head(model, name):
        return HEAD
    if is_router(model, name):
        return ROUTER
    parent = model.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer) or name.endswith(".dt_proj"):
        return f"{type(parent).__name__} reads its weight without calling it"
    if is_pretrained(model) and model.config.model_type == "gpt_oss" and is_dense(model.get_submodule(name)):
        return "gpt-oss's format holds only the experts in MXFP4"
    return None


def reason_by_layer(module: nn.Module, owners: Counter[int]) -> str | None:
    if isinstance(module, Layer):
        return "it is MXFP4 already"
    if reason := obstacle(module):
        return reason
    if any(owners[id(weight)] > 1 for weight in module.parameters(recurse=False)):
        return "it shares its weight with another layer"
    if has_forward_hooks(module):
        return "it has hooks, which its replacement would lose"
    dtype = matrices(module)[0].dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return FLOAT32 if dtype == torch.float32 else f"its weight is {dtype}"
    return None
