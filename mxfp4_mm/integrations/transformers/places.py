"""Where a 16-bit model puts a checkpoint's tensor, by transformers' own conversions of names and shapes."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from mxfp4_mm.integrations.layers import EXPERT_WEIGHTS, is_experts

PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Place(NamedTuple):
    """The parameter that a tensor goes to, or the first of several, and the converter that it goes through."""

    target: str
    converter: Any = None
    pattern: str = ""  # Which of the converter's sources the tensor is.


class Places:
    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self.model, self.state = model, model.state_dict()
        self.renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self.converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        experts = [(name, module) for name, module in model.named_modules() if is_experts(module)]
        kinds = {(name.rpartition(".")[2], getattr(module, "is_concatenated", True)) for name, module in experts}
        self.stackers = [converter for kind in sorted(kinds) for converter in stackers(*kind)]

    def renamed(self, key: str) -> str:
        return rename_source_key(key, self.renamings, [])[0]

    def find(self, key: str) -> Place | None:
        """As transformers does, it tries a key as it stands if the conversions lead nowhere."""
        renamed = self.renamed(key)
        as_transformers: list[tuple[str, list[Any]]] = [(renamed, self.converters), (key, []), (renamed, [])]
        for name, converters in (*as_transformers, (renamed, self.stackers), (key, self.stackers)):
            target, pattern = rename_source_key(name, [], converters, self.model.base_model_prefix, self.state)
            if target in self.state and pattern is None:
                return Place(target)
            if target in self.state:
                return Place(target, next(each for each in converters if each.rename_source_key(name)[1]), pattern)
        return None

    def layer_names(self, name: str, place: Place) -> list[str]:
        """A config names the layer of a weight as the files do, or as the model does."""
        spellings = name, self.renamed(name), *(() if place.converter else (place.target,))
        return [spelling.removesuffix(".weight") for spelling in spellings]

    def is_converted(self, key: str) -> bool:
        return rename_source_key(key, [], self.converters)[1] is not None

    def convert(self, place: Place, tensors: list[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """What the tensors of one place become. Each comes with its pattern, and in the order of their keys."""
        if place.converter is None:
            [(_, tensor)] = tensors
            return {place.target: tensor}
        converter = copy.deepcopy(place.converter)
        for pattern, tensor in tensors:
            converter.add_tensor(place.target, pattern, pattern, tensor)
        results = converter.convert(place.target, model=self.model, config=self.model.config)
        return {target: result[0] if isinstance(result, list) else result for target, result in results.items()}


def stackers(experts: str, is_concatenated: bool) -> Iterator[WeightConverter]:
    """Quantizing tools store experts one by one, even those of a model whose own checkpoints stack them."""

    def stacker(stack: str, *parts: str) -> WeightConverter:
        join = [Concatenate(dim=1)] if is_concatenated else [Concatenate(dim=1), Interleave(dim=1, inverse=True)]
        sources = [rf"\.{experts}\.\d+\.{part}\.weight" for part in parts]
        return WeightConverter(sources, f".{experts}.{stack}", [MergeModulelist(dim=0), *(join if parts[1:] else ())])

    gate_up, down = EXPERT_WEIGHTS
    yield stacker(gate_up, gate_up)
    for gate_part, up_part, down_part in PROJECTIONS:
        yield stacker(gate_up, gate_part, up_part)
        yield stacker(down, down_part)
