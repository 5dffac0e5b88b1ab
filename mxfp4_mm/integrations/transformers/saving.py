"""A model with our layers as a checkpoint: in gpt-oss's format if it is a gpt-oss, else in compressed-tensors'."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from mxfp4_mm.integrations.checkpoints import compressed_tensors, gpt_oss
from mxfp4_mm.integrations.checkpoints.rotations import digest
from mxfp4_mm.integrations.layers import EXPERT_WEIGHTS, Layer, is_experts, rotation_key, weight_keys
from mxfp4_mm.integrations.transformers.places import PROJECTIONS
from mxfp4_mm.layer import MXFP4Experts

CODES, SCALES = compressed_tensors.FORMAT.codes, compressed_tensors.FORMAT.scales[0]
PACKED_NAMES = {"weight": CODES, "weight_scale": SCALES, "blocks": CODES, "scales": SCALES}


def layers_of(model: nn.Module) -> dict[str, Layer]:
    return {name: layer for name, layer in model.named_modules(remove_duplicate=False) if isinstance(layer, Layer)}


def rotations_of(model: nn.Module) -> dict[str, tuple[torch.Tensor, list[str]]]:
    """Under the name of its group, each distinct matrix on the CPU, and the 16-bit weights whose inputs it rotates."""
    groups: dict[bytes, tuple[torch.Tensor, list[str]]] = {}
    for name, layer in layers_of(model).items():
        for key in weight_keys(layer):
            if (matrix := getattr(layer, rotation_key(key))) is not None:
                groups.setdefault(digest(matrix), (matrix.to("cpu", copy=True), []))[1].append(f"{name}.{key}")
    return {f"v{i or ''}": group for i, group in enumerate(groups.values())}


def is_gpt_oss(model: Any) -> bool:
    """Whether gpt-oss's format can hold the model: it has one mode, no rotation, and no MXFP4 outside the experts."""
    kinds = {(isinstance(layer, MXFP4Experts), layer.activation_bits) for layer in layers_of(model).values()}
    return model.config.model_type == "gpt_oss" and len(kinds) == 1 and kinds.pop()[0] and not rotations_of(model)


def conversions_of(model: Any) -> list[Any]:
    """What save_pretrained undoes: the conversions that loaded the model, or else those usual for its class."""
    used = getattr(model, "_weight_conversions", None)
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [entry for entry in usual if not isinstance(entry, PrefixChange)] if used is None else used


def renamings_in(conversions: list[Any]) -> list[Any]:
    return [entry for entry in conversions if isinstance(entry, WeightRenaming)]


def reversed_renamings(conversions: list[Any]) -> list[Any]:
    return [entry.reverse_transform() for entry in reversed(renamings_in(conversions))]


def stacked_from(usual: list[Any], key: str) -> list[str]:
    """The layers of each expert from which transformers makes this stack, if it does."""
    for entry in usual:
        stacks = isinstance(entry, WeightConverter) and isinstance(entry.operations[0], MergeModulelist)
        if stacks and entry.reverse_transform().rename_source_key(key)[1]:
            return [re.findall(r"\w+", source)[-2] for source in entry.source_patterns]
    return []


def projections(usual: list[Any], name: str) -> tuple[str, ...] | None:
    """What the model's own checkpoints call an expert's gate, up and down layers, if they hold experts one by one."""
    found = [layer for stack in EXPERT_WEIGHTS for layer in stacked_from(usual, f"{name}.{stack}")]
    return tuple(found) if len(found) == 3 else None


def stock_would_skip(usual: list[Any], name: str, module: Any) -> bool:
    """Whether transformers, through compressed-tensors, may find no place for these weights and leave them random."""
    if isinstance(module, MXFP4Experts):
        return projections(usual, name) is None or module.down_proj_bias is not None
    if is_experts(module):  # It takes all experts that are stored one by one for quantized, and Llama 4's for such.
        return bool(stacked_from(usual, f"{name}.down_proj")) or type(module).__name__ == "Llama4TextExperts"
    return getattr(module, "was_conv1d", False)


def expert_layers(usual: list[Any], name: str, key: str) -> tuple[str, ...]:
    """The layers of each expert that one of its stacks is saved as."""
    names = projections(usual, name) or PROJECTIONS[0]
    return names[:2] if key == EXPERT_WEIGHTS[0] else names[2:]


def stored_rotations(model: Any) -> dict[str, torch.Tensor]:
    """As llm-compressor saves them: each once, under the first layer that has it."""
    usual, tensors = get_model_conversion_mapping(model, add_legacy=False), {}
    for group, (matrix, weights) in rotations_of(model).items():
        name, _, key = weights[0].rpartition(".")
        layer = name if key == "weight" else f"{name}.0.{expert_layers(usual, name, key)[0]}"
        tensors[f"{layer}.{compressed_tensors.rotation_tensor(group)}"] = compressed_tensors.stored_rotation(matrix)[1]
    return tensors


def stored_config(model: Any, unloaded: Iterable[str] = ()) -> dict[str, Any]:
    """`unloaded` names the 16-bit layers that the files will hold beside the model's."""
    layers = layers_of(model)
    left_experts = [name for name, module in model.named_modules() if is_experts(module)]
    if is_gpt_oss(model):
        [bits] = {layer.activation_bits for layer in layers.values()}
        return gpt_oss.write_config(bits, left_experts)

    renamings = reversed_renamings(conversions_of(model))

    def targets(name: str) -> list[str]:
        """transformers matches the model's names, and vLLM those in the files."""
        names = sorted({name, rename_source_key(f"{name}.weight", renamings, [])[0].removesuffix(".weight")})
        stack = name in left_experts or isinstance(layers.get(name), MXFP4Experts)
        return [rf"re:{re.escape(name)}\." for name in names] if stack else names

    modes: dict[int, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        modes[layer.activation_bits] += targets(name)
    # Routers too: they are linear layers to other tools.
    left = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, Layer | nn.Embedding) and getattr(getattr(module, "weight", None), "ndim", 0) == 2
    ]
    ignore = [*(target for name in (*left, *left_experts) for target in targets(name)), *unloaded]
    usual = get_model_conversion_mapping(model, add_legacy=False)
    ours_only = any(stock_would_skip(usual, name, module) for name, module in model.named_modules())

    def rotated(weight: str) -> list[str]:
        name, _, key = weight.rpartition(".")
        ending = "" if key == "weight" else rf"\d+\.({'|'.join(expert_layers(usual, name, key))})$"
        return [target + ending for target in targets(name)]

    rotations, count = {}, sum(len(weight_keys(layer)) for layer in layers.values())
    for group, (matrix, weights) in rotations_of(model).items():
        lists = (["Linear"], ignore) if len(weights) == count else ([x for each in weights for x in rotated(each)], [])
        rotations[group] = compressed_tensors.write_rotation(matrix, *lists)
    return compressed_tensors.write_config(modes, ignore, ours_only, rotations)


def stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The state dict under the format's names. Each layer's copy leaves the GPU before the next is made."""
    usual = get_model_conversion_mapping(model, add_legacy=False)
    as_they_are = is_gpt_oss(model)
    ours: list[str] = []

    def rename(layer: Layer, state: dict[str, torch.Tensor], prefix: str, _: Any) -> None:
        own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        own = {key: tensor for key, tensor in own.items() if key not in map(rotation_key, weight_keys(layer))}
        names = isinstance(layer, MXFP4Experts) and projections(usual, prefix[:-1])
        for key, tensor in own.items() if as_they_are else packed_tensors(layer, own, names or PROJECTIONS[0]):
            if tensor.is_meta:
                raise ValueError(f"{prefix}{key} is offloaded: load the model without offloading to save it")
            state[prefix + key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            ours.append(prefix + key)

    with contextlib.ExitStack() as hooks:
        for layer in set(layers_of(model).values()):
            hooks.enter_context(layer.register_state_dict_post_hook(rename))
        state = model.state_dict()

    rotations = stored_rotations(model)
    model._weight_conversions = safe_conversions(model, [*ours, *rotations])
    return state | rotations


def safe_conversions(model: Any, keys: list[str]) -> list[Any]:
    """The conversions that can be undone beside these keys of ours. transformers reads unconverted tensors as well."""
    replaced = [f"{name}.{key}" for name, layer in layers_of(model).items() for key in weight_keys(layer)]

    def is_safe(entry: Any) -> bool:
        """One that joins or permutes 16-bit weights would garble codes, and one that joins several needs them all."""
        undo, needed = entry.reverse_transform(), replaced if len(entry.target_patterns) > 1 else []
        return isinstance(entry, WeightRenaming) or not any(undo.rename_source_key(key)[1] for key in (*keys, *needed))

    conversions = list(filter(is_safe, conversions_of(model)))
    undone, redone = reversed_renamings(conversions), renamings_in(get_model_conversion_mapping(model))

    def comes_back(key: str) -> bool:
        """A renaming that was written for `weight` may do otherwise with our names."""
        name, saved = key.removesuffix("_packed"), rename_source_key(key, undone, [])[0].removesuffix("_packed")
        return name in (saved, rename_source_key(saved, redone, [], model.base_model_prefix, {name: True})[0])

    return conversions if all(comes_back(key) for key in keys if key.endswith(CODES)) else []


def packed_tensors(
    layer: Layer, state: dict[str, torch.Tensor], names: tuple[str, ...], first: int = 0
) -> Iterator[tuple[str, torch.Tensor]]:
    """compressed-tensors knows linear layers only, so each expert, counted from `first`, is three of them."""
    for key, tensor in state.items():
        if not isinstance(layer, MXFP4Experts):
            yield PACKED_NAMES.get(key, key), tensor
            continue
        stack, _, ending = key.rpartition("_")
        tensor = tensor.flatten(2) if ending == "blocks" else tensor
        parts = {names[2]: tensor}
        if stack == "gate_up_proj":
            halves = (tensor[:, ::2], tensor[:, 1::2]) if layer.interleaved else tensor.chunk(2, dim=1)
            parts = dict(zip(names[:2], halves, strict=True))
        for projection, part in parts.items():
            for i, rows in enumerate(part, start=first):
                yield f"{i}.{projection}.{PACKED_NAMES.get(ending, ending)}", rows
