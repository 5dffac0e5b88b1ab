"""convert: quantize a 16-bit model's layers in place."""

import copy
import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from mxfp4_mm.integrations.layers import Layer, is_dense, is_experts, matrices, quantized_layer
from mxfp4_mm.integrations.selection import choose, is_pretrained
from mxfp4_mm.nn.activations import checked_bits
from mxfp4_mm.runtime.compat import uncompiled

Names = str | Iterable[str] | None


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
    model: nn.Module, *, activation_bits: int, skip: Names = None, include: Names = None, progress: bool = True
) -> Conversion:
    """Replace a 16-bit model's linear layers and experts with MXFP4 ones, but for its output head and its routers.

    `skip` names more to leave, by any run of a name's parts, with wildcards: "down_proj", "layers.0", "layers.*.mlp".
    Vision and audio towers, projectors and LoRA matrices are left unless `include` names them, in the same way.
    """
    activation_bits = checked_bits(activation_bits)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    model = uncompiled(model)
    if is_dense(model) or is_experts(model) or isinstance(model, Layer):
        raise TypeError("model is a single layer, which cannot be replaced in place: use MXFP4Linear.from_linear")
    if pretrained := [module for module in model.modules() if is_pretrained(type(module))]:
        from mxfp4_mm.integrations.transformers import quantizer

        for each in pretrained:
            quantizer.check_convertible(each)
    check_whole(model)
    chosen, left = choose(model, checked_names("skip", skip), checked_names("include", include))
    for name, *_ in chosen:
        if matrices(model.get_submodule(name))[0].is_meta:
            raise ValueError(f"{name} has no weights to convert: it is offloaded, or on the meta device")
    if chosen and pretrained:
        copy_configs(model, pretrained)
    try:
        for names in tqdm(chosen, desc="Converting to MXFP4", unit="layer", disable=not progress):
            replace(model, names, activation_bits)
    finally:  # A model that ran out of memory half way still saves what it holds.
        nested = {module for each in pretrained for module in each.modules() if module is not each}
        for each in pretrained:
            if chosen and each not in nested and any(isinstance(module, Layer) for module in each.modules()):
                quantizer.attach(each)
    return Conversion([name for names in chosen for name in names], left)


def checked_names(keyword: str, names: Names) -> list[str]:
    listed = [] if names is None else [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{keyword} must hold names of layers, got {type(name).__name__}")
    return listed


def check_whole(model: nn.Module) -> None:
    """A transformers model that holds this one would save its MXFP4 tensors as those of a 16-bit checkpoint.

    A module has no link to its parent, and a base model looks the same alone, so only the garbage collector can tell.
    """
    inside = set(model.modules())
    parents = {module for module in inside if list(module.children())}

    def holders() -> list[str]:
        objects = gc.get_objects()
        kinds = set(filter(is_pretrained, set(map(type, objects))))
        models = (each for each in objects if type(each) in kinds and hasattr(each, "config"))
        return [type(each).__name__ for each in models if each not in inside and parents.intersection(each.modules())]

    if holders():
        gc.collect()  # A parent that was dropped may still wait in a cycle.
        if names := holders():
            raise ValueError(
                f"model is a part of a transformers model ({', '.join(sorted(set(names)))}), which would then save a "
                "folder that loads wrongly: convert the whole model, and name the layers to leave in skip"
            )


def copy_configs(model: nn.Module, pretrained: list[Any]) -> None:
    """Other models may be built on the same config, and must not become MXFP4 with this one."""
    copies: dict[int, Any] = {}  # Modules that shared a config, or a part of one, still do.
    for each in pretrained:
        copy.deepcopy(each.config, copies)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if id(value) in copies:
                setattr(module, name, copies[id(value)])


def replace(model: nn.Module, names: list[str], activation_bits: int) -> None:
    old = model.get_submodule(names[0])
    layer = quantized_layer(old, activation_bits)
    if hook := getattr(old, "_hf_hook", None):  # It moves the input, in a model that is spread over devices.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    for name in names:
        model.set_submodule(name, layer)
