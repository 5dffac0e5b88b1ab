"""Takes a checkpoint's quantized weights to their parameters, within transformers' own loading."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming

from mxfp4_mm.integrations.checkpoints.tensors import STACK_CODES, STACK_SCALES, Weight
from mxfp4_mm.integrations.transformers.places import Place, Places

Tensors = dict[str, torch.Tensor]
NO_KEY = "^$"


def packed_keys(target: str) -> tuple[str, str]:
    """Our layer's keys for the codes and scales of the 16-bit parameter that it replaces."""
    return (target, f"{target}_scale") if target.endswith(".weight") else (target + STACK_CODES, target + STACK_SCALES)


@dataclass
class Route:
    """The weights that one conversion takes together. Codes and scales each go through it as 16-bit rows would."""

    places: Places
    place: Place
    weights: list[tuple[str, Weight]] = field(default_factory=list)  # each with its pattern
    biases: dict[str, str] = field(default_factory=dict)  # The keys of single experts' biases, by their weights' names.
    targets: list[str] = field(default_factory=list)
    transposed: bool = False  # The parameter is [..., K, N], and the conversion gives [..., N, K].

    def join(self, part: Callable[[Weight], torch.Tensor]) -> Tensors:
        return self.places.convert(self.place, [(pattern, part(weight)) for pattern, weight in self.weights])

    def keys(self) -> list[str]:
        pairs = [tensor.key for _, weight in self.weights for tensor in (weight.codes, weight.scales)]
        return [*pairs, *self.biases.values()]

    def packed(self, tensors: Tensors) -> Tensors:
        loaded = self.joined_biases(tensors)
        codes = self.join(lambda weight: weight.plain_codes(tensors))
        for target, scales in self.join(lambda weight: weight.plain_scales(tensors)).items():
            codes_key, scales_key = packed_keys(target)
            loaded[codes_key] = codes[target] if codes_key == target else codes[target].reshape(*scales.shape, -1)
            loaded[scales_key] = scales
        return loaded

    def expanded(self, dtype: torch.dtype, tensors: Tensors) -> Tensors:
        joined = self.join(lambda weight: weight.expanded(tensors).to(dtype))
        weights = {target: (rows.mT if self.transposed else rows).contiguous() for target, rows in joined.items()}
        return weights | self.joined_biases(tensors)

    def joined_biases(self, tensors: Tensors) -> Tensors:
        joined = self.join(lambda weight: tensors[self.biases[weight.name]]) if self.biases else {}
        return {f"{target}_bias": bias for target, bias in joined.items()}


class RenameByTable(WeightRenaming):
    """A pattern cannot tell the layers that are MXFP4 from those that were left: both have a `weight`."""

    def __init__(self) -> None:
        super().__init__(NO_KEY, NO_KEY)
        self.table: dict[str, str] = {}

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.table[source_key], source_key) if source_key in self.table else (source_key, None)


class ConvertByTable(WeightConverter):
    """Collects the tensors of each target by their keys in the files, and hands them to that target's function."""

    def __init__(self, table: dict[str, str], loaders: dict[str, Callable[[Tensors], Tensors]]) -> None:
        WeightRenaming.__init__(self, NO_KEY, NO_KEY)
        self.operations, self.force_cpu = (), False
        self.table, self.loaders = table, loaders

    def __deepcopy__(self, memo: Any) -> "ConvertByTable":
        """transformers copies a converter for every tensor."""
        return ConvertByTable(self.table, self.loaders)

    def add(self, keys: list[str], target: str, load: Callable[..., Tensors], *arguments: Any) -> None:
        self.table |= dict.fromkeys(keys, target)
        self.loaders[target] = functools.partial(load, *arguments)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.table[source_key], self.source_patterns[0]) if source_key in self.table else (source_key, None)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        super().add_tensor(target_key, source_key, source_key, future)

    def convert(self, layer_name: str, **_: Any) -> Tensors:
        return self.loaders[layer_name]({key: tensor for key, [tensor] in self.materialize_tensors().items()})
