"""Gives a model on the meta device our layers, and the conversions that load a checkpoint into them."""

import logging
import re
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from mxfp4_mm.integrations.checkpoints.rotations import Rotations
from mxfp4_mm.integrations.checkpoints.scheme import FP8, MXFP4, Scheme, refusal
from mxfp4_mm.integrations.checkpoints.tensors import read_headers
from mxfp4_mm.integrations.layers import EXPERT_WEIGHTS, empty_layer, is_dense, is_experts, matrices, obstacle
from mxfp4_mm.integrations.transformers.matching import find_routes
from mxfp4_mm.integrations.transformers.places import Places
from mxfp4_mm.integrations.transformers.rotating import apply_rotations, find_rotations
from mxfp4_mm.integrations.transformers.routes import ConvertByTable, RenameByTable, Route, packed_keys
from mxfp4_mm.integrations.weight_reads import weights_read

UNUSED = "unused_by_mxfp4_mm"

logger = logging.getLogger("mxfp4_mm")


class Loading:
    """What is done to one model before and after transformers loads its tensors."""

    def __init__(self, model: Any, scheme: Scheme, files: list[str], key_mapping: dict[str, str] | None) -> None:
        self.model, self.dtype_plan = model, model._get_dtype_plan(model.config.dtype)
        self.places = Places(model, get_model_conversion_mapping(model, key_mapping))
        headers = read_headers(files)
        routes, unused = find_routes(self.places, scheme, headers)
        self.rotations = find_rotations(self.places, Rotations(scheme, files), headers, routes)
        is_packed = {route.place.target: stays_packed(model, route) for route in routes}
        packed = [route for route in routes if is_packed[route.place.target]]
        expanded = [route for route in routes if not is_packed[route.place.target]]
        if not packed:
            where = files[0] + (f" and {len(files) - 1} more files" if files[1:] else "")
            raise refusal(f"there are no MXFP4 tensors for the layers of {type(model).__name__} in {where}")

        self.originals = replace_layers(model, packed)
        self.expected = model.state_dict()
        self.renaming, self.converter = RenameByTable(), ConvertByTable({}, {})
        for route in packed:
            if not self.add_renaming(route):
                self.converter.add(self.keys(route), packed_keys(route.targets[0])[0], route.packed)
        for route in expanded:
            self.converter.add(self.keys(route), route.targets[0], route.expanded, self.dtype(route.targets[0]))
        self.renaming.table |= {self.places.renamed(key): UNUSED for key in unused}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), UNUSED}
        model.initialize_weights = self.initialize_weights
        if expanded:
            kinds = Counter(type(route.weights[0][1].storage).__name__ for route in expanded for _ in route.targets)
            counts = " and ".join(f"{count} {kind}" for kind, count in kinds.items())
            message = "mxfp4_mm expands %s weights, such as %s, to %s, and does not round their inputs"
            logger.warning(message, counts, expanded[0].targets[0], model.config.dtype)

    def keys(self, route: Route) -> list[str]:
        """As our tables see them, after the model's own renamings."""
        return [*map(self.places.renamed, route.keys())]

    def add_renaming(self, route: Route) -> bool:
        """Tensors that are only renamed can be offloaded to disk where they are, with no second copy."""
        (_, weight), keys = route.weights[0], packed_keys(route.targets[0])
        as_stored = all(
            (tensor.dtype, tensor.shape) == ("U8", list(self.expected[key].shape)) and not self.places.is_converted(key)
            for tensor, key in zip((weight.codes, weight.scales), keys, strict=True)
        )
        if as_stored := as_stored and route.place.converter is None:
            self.renaming.table |= zip(self.keys(route), keys, strict=True)
        return as_stored

    def dtype(self, key: str) -> torch.dtype:
        """A model may keep some parameters in float32."""
        if self.model.config.model_type == "deepseek_v4" and key.endswith("norm.weight"):
            return self.expected[key].dtype  # As stored. In float32, transformers 5.17 passes that dtype on and fails.
        kept = (dtype for pattern, dtype in self.dtype_plan.items() if re.search(pattern.replace("*", ".*"), key))
        return next(kept, self.expected[key].dtype)

    def initialize_weights(self) -> None:
        """A parent may reach for its child's 16-bit weight to initialize it, so it is shown the empty original."""
        layers = {name: self.model.get_submodule(name) for name in self.originals}
        for name, module in self.originals.items():
            for weight in module.parameters():
                weight._is_hf_initialized = True  # type: ignore[attr-defined]
            self.model.set_submodule(name, module)
        type(self.model).initialize_weights(self.model)
        for name, layer in layers.items():
            self.model.set_submodule(name, layer)

    def finish(self) -> None:
        """Under a quantizer, transformers 5.17 checks no shape, and casts no tensor that it renames."""
        model = self.model
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (expected := self.expected.get(key)) is None:
                continue
            if tensor.shape != expected.shape:
                raise wrong_shape(key, tensor.shape, expected.shape)
            if expected.is_floating_point() and tensor.dtype != self.dtype(key):
                tensor.data = tensor.data.to(self.dtype(key))
        apply_rotations(model, self.rotations)
        model._weight_conversions = [entry for entry in model._weight_conversions if entry is not self.renaming]
        del model.initialize_weights
        for module in model.modules():  # Given this mark, Mamba rounds otherwise, to avoid a weight that we expand.
            getattr(getattr(module, "config", None), "__dict__", {}).pop("_is_quantized", None)


def wrong_shape(key: str, shape: torch.Size, expected: torch.Size) -> ValueError:
    return refusal(f"{key} has shape {list(shape)}, where the model's config gives {list(expected)}")


def stays_packed(model: Any, route: Route) -> bool:
    """FP8 is expanded, and so is MXFP4 that no layer of ours can run, such as a router's. Experts are too large."""
    if isinstance(route.weights[0][1].storage, FP8):
        return False
    scales = route.join(lambda weight: torch.empty(weight.scales.shape, device="meta"))
    for target in route.targets:
        name = target.rpartition(".")[0]
        module = model.get_submodule(name)
        if not (is_dense(module) or is_experts(module)):
            return False
        reason = obstacle(module) or reader_of(model, target)
        if not reason and scales[target].shape[:-1] not in [rows.shape[:-1] for rows in matrices(module)]:
            reason = "its scales are for groups of outputs, not of inputs"
        if reason and is_experts(module):
            raise refusal(f"{name} is quantized, but {reason}")
        if reason:
            return False
    return True


def reader_of(model: nn.Module, key: str) -> str | None:
    parts = key.split(".")
    for depth in range(len(parts) - 1):
        above = model.get_submodule(".".join(parts[:depth]))
        if (reads := weights_read(above)) and reads.fullmatch(".".join(["self", *parts[depth:]])):
            return f"{type(above).__name__} reads its weight without calling it"
    return None


def replace_layers(model: Any, routes: list[Route]) -> dict[str, nn.Module]:
    """Put in an empty layer of ours for each target. Returns the modules that were there."""
    storages: dict[str, list[Any]] = defaultdict(list)
    for route in routes:
        for target in route.targets:
            storages[target.rpartition(".")[0]].append(route.weights[0][1].storage)
    originals = {name: model.get_submodule(name) for name in storages}
    for name, module in originals.items():
        storage: MXFP4 = storages[name][0]
        if storages[name] != [storage] * (len(EXPERT_WEIGHTS) if is_experts(module) else 1):
            raise refusal(f"the projections of {name} are not all MXFP4 in one mode, and they run as one layer")
        model.set_submodule(name, empty_layer(module, storage.activation_bits, model.config.dtype))
    return originals
