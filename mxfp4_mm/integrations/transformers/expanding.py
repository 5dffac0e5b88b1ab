"""`model.dequantize()`: puts 16-bit layers in the place of ours."""

import copy
from collections import defaultdict
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import nn
from transformers.pytorch_utils import Conv1D

from mxfp4_mm.integrations.layers import Layer, rotation_key, weight_keys, weight_rows
from mxfp4_mm.integrations.transformers.routes import packed_keys
from mxfp4_mm.integrations.transformers.saving import layers_of
from mxfp4_mm.layer import MXFP4Experts
from mxfp4_mm.nn.quantize import dequantize
from mxfp4_mm.nn.rotation import times_blocks


def expand_layers(model: Any) -> None:
    names: dict[Layer, list[str]] = defaultdict(list)
    for name, layer in layers_of(model).items():
        if any(weight.is_meta for weight in layer.parameters()):
            raise ValueError(f"{name} is offloaded: load the model without offloading to dequantize it")
        names[layer].append(name)
    with torch.device("meta"):  # Only the model's own class knows what its experts are.
        skeleton = type(model)(model.config) if any(isinstance(layer, MXFP4Experts) for layer in names) else None
    while names:  # Each layer is freed before the next is expanded.
        layer, places = names.popitem()
        module = empty_module(layer, skeleton, places[0])
        fill(module, layer)
        if hook := getattr(layer, "_hf_hook", None):
            add_hook_to_module(module, hook)
        for name in places:
            model.set_submodule(name, module.train(layer.training))


def empty_module(layer: Layer, skeleton: Any, name: str) -> nn.Module:
    if isinstance(layer, MXFP4Experts):
        module = skeleton.get_submodule(name.replace(".base_layer", ""))
        return copy.deepcopy(module, {id(config): config for config in [getattr(module, "config", None)]})
    with torch.device("meta"):
        if getattr(layer, "was_conv1d", False):
            return Conv1D(layer.out_features, layer.in_features)
        return nn.Linear(layer.in_features, layer.out_features, layer.bias is not None)


@torch.no_grad()
def fill(module: nn.Module, layer: Layer) -> None:
    """A rotation goes into the weight, as (x R) W' is x (W R')'."""
    state = {f".{key}": tensor for key, tensor in layer.state_dict().items()}
    device, dtype = next(layer.parameters()).device, layer._float_dtype()
    module.to(dtype).to_empty(device=device)
    for key, bias in module.named_parameters():
        if key.endswith("bias"):
            bias.copy_(state[f".{key}"])
    for key in weight_keys(layer):
        rotation, stacks = getattr(layer, rotation_key(key)), [state[each] for each in packed_keys(f".{key}")]
        parts = weight_rows(module, key), *stacks
        for rows, codes, scales in zip(*parts, strict=True) if isinstance(layer, MXFP4Experts) else [parts]:
            values = dequantize(codes, scales)
            rows.copy_(values if rotation is None else times_blocks(values, rotation.T))
