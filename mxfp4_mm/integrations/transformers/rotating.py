"""Gives a loaded model the rotations that its checkpoint applies at run time."""

import functools
from collections import Counter, defaultdict
from typing import Any

import torch

from mxfp4_mm.integrations.checkpoints.rotations import Rotations
from mxfp4_mm.integrations.checkpoints.scheme import refusal
from mxfp4_mm.integrations.checkpoints.tensors import Stored, weight_name
from mxfp4_mm.integrations.layers import Layer, is_dense, is_experts, rotation_key, weight_rows
from mxfp4_mm.integrations.transformers.places import Places
from mxfp4_mm.integrations.transformers.routes import Route
from mxfp4_mm.nn.rotation import SMALL_SIZES, times_blocks


def find_rotations(
    places: Places, rotations: Rotations, headers: dict[str, Stored], routes: list[Route]
) -> dict[str, torch.Tensor]:
    """The matrix for each rotated parameter of the 16-bit model."""
    scheme, model = rotations.scheme, places.model
    if not scheme.rotations:
        return {}
    split = {route.place.target: route.targets for route in routes}
    names = (weight_name(key, scheme.format) or key for key in headers if key not in rotations.matrices)
    layers = defaultdict(list)
    for name in dict.fromkeys(names):
        if (place := places.find(name)) and places.state[place.target].ndim > 1 and not name.endswith("bias"):
            for target in split.get(place.target, [place.target]):
                layers[target].append(places.layer_names(name, place))
    found = {}
    for target, parts in layers.items():
        owner, _, key = target.rpartition(".")
        module = model.get_submodule(owner)
        if is_dense(module) or (is_experts(module) and hasattr(module, "is_transposed")):
            if (matrix := rotations.common(parts, weight_rows(module, key).shape[-1])) is not None:
                found[target] = matrix
        elif may_be_linear_to_the_tool(model, module, key) and any(scheme.rotation(*names) for names in parts):
            raise refusal(f"it may rotate the input of {owner}, and that is a {type(module).__name__}")
    return found


def may_be_linear_to_the_tool(model: Any, module: Any, key: str) -> bool:
    """Tools make linear layers of experts, and before transformers 5 most routers were linear layers."""
    is_matrix = getattr(module, key).ndim == 2 and not isinstance(module, torch.nn.Embedding)
    return is_experts(module) or (is_matrix and str(model.config.transformers_version).startswith("4."))


@torch.no_grad()
def apply_rotations(model: Any, found: dict[str, torch.Tensor]) -> None:
    """A layer in 16 bits takes its rotation into its weight."""
    on_device = functools.cache(torch.Tensor.to)
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for target, matrix in found.items():
        owner, _, key = target.rpartition(".")
        module = model.get_submodule(owner)
        device = next(module.parameters()).device
        if isinstance(module, Layer):
            if device.type == "meta":  # Offloaded: accelerate keeps a layer's buffers where it runs.
                device = getattr(getattr(module, "_hf_hook", None), "execution_device", "cpu")
            setattr(module, rotation_key(key), on_device(matrix, device))
            if len(matrix) > max(SMALL_SIZES):  # A copy in every layer could outweigh the model.
                getattr(module, rotation_key(key)).data = on_device(matrix, device)
        elif device.type == "meta" or owners[id(getattr(module, key))] > 1:
            raise refusal(f"it rotates the input of {owner}, which is in 16 bits, and is offloaded or tied")
        else:
            rows = weight_rows(module, key)
            rows.copy_(times_blocks(rows, on_device(matrix, device).T))
