"""Rounds a checkpoint's tensors to MXFP4 one at a time, under the names that `save_pretrained` would give them."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, dot_natural_key, rename_source_key

from mxfp4_mm.formats.checkpoint import GROUP_BYTES
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints.tensors import STACK_CODES, STACK_SCALES
from mxfp4_mm.integrations.converter.files import Lazy, slabs
from mxfp4_mm.integrations.converter.shards import Job, Pieces
from mxfp4_mm.integrations.layers import EXPERT_BIASES, empty_layer, is_conv1d, is_experts, rotation_key, weight_keys
from mxfp4_mm.integrations.transformers import saving
from mxfp4_mm.integrations.transformers.places import PROJECTIONS, Place, Places
from mxfp4_mm.nn.quantize import FLOAT_DTYPES, quantize


class Rounding:
    """The config and the jobs that write a checkpoint. It puts empty layers of ours into the model on the meta device.

    With a `rotation`, the chosen layers' weights must be rotated already.
    """

    def __init__(
        self, model: Any, chosen: list[str], bits: int, tensors: dict[str, Lazy], rotation: torch.Tensor | None = None
    ) -> None:
        self.model, self.dtype, self.tensors = model, model.config.dtype, tensors
        # A copy, as some conversions look at the 16-bit parameter that they make.
        self.places = Places(copy.deepcopy(model), get_model_conversion_mapping(model))
        self.usual = get_model_conversion_mapping(model, add_legacy=False)
        self.undo = saving.reversed_renamings(saving.conversions_of(model))
        self.originals = {name: model.get_submodule(name) for name in chosen}
        self.weights = {f"{name}.{key}" for name, module in self.originals.items() for key in weight_keys(module)}
        self.converted = functools.lru_cache(maxsize=1)(self.convert)
        self.groups: dict[str, list[tuple[str, Place]]] = defaultdict(list)
        self.strays = []  # The model has no place for these, such as layers that only speculative decoding runs.
        for key in sorted(tensors, key=dot_natural_key):
            if place := self.places.find(key):
                self.groups[place.target].append((key, place))
            else:
                self.strays.append(key)
        self.results = {target: self.convert(target, on_meta=True) for target in self.groups}
        self.check_complete()
        stored = (tensors[key].like for target in self.weights & {*self.groups} for key, _ in self.groups[target])
        self.is_float32 = any(like.dtype == torch.float32 for like in stored)

        for name, module in self.originals.items():
            model.set_submodule(name, layer := empty_layer(module, bits, self.dtype))
            for key in weight_keys(module) if rotation is not None else ():
                setattr(layer, rotation_key(key), rotation)
        self.is_gpt_oss = saving.is_gpt_oss(model)
        unloaded = [key for key in self.strays if key.endswith(".weight") and tensors[key].like.ndim == 2]
        self.jobs = [job for target in self.groups for job in self.jobs_of(target)]
        self.jobs += [self.copy(key, tensors[key], self.dtype) for key in self.strays]
        self.jobs += [self.copy(key, Lazy.of(each), each.dtype) for key, each in saving.stored_rotations(model).items()]
        self.config = saving.stored_config(model, [key.removesuffix(".weight") for key in unloaded])

    def convert(self, target: str, on_meta: bool = False) -> dict[str, torch.Tensor]:
        """The parameters that the model makes of one group of tensors."""
        group = self.groups[target]
        parts = [(place.pattern, self.tensors[key]) for key, place in group]
        try:
            return self.places.convert(group[0][1], [(at, x.like if on_meta else x.read()) for at, x in parts])
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{group[0][0]} and {len(group) - 1} more cannot make up {target}: {error}") from error

    def check_complete(self) -> None:
        given = {key: like for results in self.results.values() for key, like in results.items()}
        for key, like in given.items():
            if (wanted := self.places.state.get(key, like).shape) != like.shape:
                raise ValueError(f"the checkpoint gives {key} the shape {[*like.shape]}, and its config {[*wanted]}")
            if key in self.weights and like.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{key} is {like.dtype} in the checkpoint, not a 16-bit or 32-bit float")
        names = defaultdict(list)  # Of tied parameters, one is stored.
        for key, weight in self.model.named_parameters(remove_duplicate=False):
            names[id(weight)].append(key)
        optional = self.model._keys_to_ignore_on_load_missing or ()
        for keys in names.values():
            if not any(key in given or any(re.search(pattern, key) for pattern in optional) for key in keys):
                raise ValueError(f"the checkpoint lacks {keys[0]}, which {type(self.model).__name__} needs")

    def jobs_of(self, target: str) -> Iterator[Job]:
        group, results = self.groups[target], self.results[target]
        (first, place), owner = group[0], target.rpartition(".")[0]
        if not any(key.rpartition(".")[0] in self.originals for key in results):
            dtype = self.places.state[target].dtype
            yield from (self.copy(key, self.tensors[key], dtype) for key, _ in group)
        elif place.converter is None:
            yield self.job_of(target, self.tensors[first], first)
        elif target in self.weights and self.is_one_by_one(owner, place):
            yield from (self.linear(key.removesuffix(".weight"), self.tensors[key]) for key, _ in group)
        else:
            for key, like in results.items():
                read = functools.partial(lambda key: self.converted(target)[key], key)
                yield self.job_of(key, Lazy(like, read), key, stored_as=first if len(results) == 1 else None)

    def is_one_by_one(self, name: str, place: Place) -> bool:
        """Whether the files hold these experts as linear layers, which are only stacked."""
        module, operations = self.originals[name], place.converter.operations
        stacks = isinstance(operations[0], MergeModulelist) and all(isinstance(x, Concatenate) for x in operations[1:])
        return is_experts(module) and stacks and not module.is_transposed and not self.is_gpt_oss

    def job_of(self, target: str, tensor: Lazy, key: str, stored_as: str | None = None) -> Job:
        """For one parameter of the model, which is kept under `key` if it stays as it is."""
        name, _, own = target.rpartition(".")
        module = self.originals.get(name)
        if target not in self.weights and (own not in EXPERT_BIASES or self.is_gpt_oss):
            return self.copy(key, tensor, self.places.state[target].dtype)
        prefix = self.name_in_files(name, (stored_as or key).rpartition(".")[0])
        if own == "weight":
            rows = Lazy(tensor.like.T, lambda: tensor.read().T) if is_conv1d(self.originals[name]) else tensor
            return self.linear(prefix, rows)
        return self.stack(name, prefix, own, tensor, getattr(module, "is_transposed", False))

    def expert_names(self, name: str) -> tuple[str, ...]:
        return saving.projections(self.usual, name) or PROJECTIONS[0]

    def name_in_files(self, name: str, stored: str) -> str:
        """vLLM knows a layer by its name in the 16-bit files. It keeps that name if our tensors come back from it."""
        module = self.originals[name]
        ending = f"0.{self.expert_names(name)[2]}.weight" if is_experts(module) else "weight"
        for each in (stored, rename_source_key(f"{name}.weight", self.undo, [])[0].removesuffix(".weight")):
            place, renamed = self.places.find(key := f"{each}.{ending}"), self.places.renamed(key)
            lands = place and place.target == f"{name}.{weight_keys(module)[-1]}"
            as_it_is = place and (is_experts(module) or place.converter is None)
            if lands and as_it_is and self.places.renamed(f"{key}_packed") == f"{renamed}_packed":
                return each
        return name

    def copy(self, key: str, tensor: Lazy, dtype: torch.dtype) -> Job:
        """A 16-bit checkpoint may keep some tensors in float32 on purpose, so only a float32 one is cast."""
        dtype = dtype if self.is_float32 and tensor.like.dtype == torch.float32 else tensor.like.dtype
        return Job({key: tensor.like.to(dtype)}, lambda: ((key, rows.to(dtype)) for rows in slabs(tensor)))

    def linear(self, name: str, tensor: Lazy) -> Job:
        keys = f"{name}.{saving.CODES}", f"{name}.{saving.SCALES}"

        def run() -> Pieces:
            for rows in slabs(tensor):
                yield from zip(keys, quantize(rows.to(self.dtype)), strict=True)

        return Job(dict(zip(keys, quantized_like(tensor.like), strict=True)), run)

    def stack(self, name: str, prefix: str, key: str, tensor: Lazy, is_transposed: bool) -> Job:
        """The weights or the biases of a stack of experts."""
        layer, names = self.model.get_submodule(name), self.expert_names(name)

        def pieces(stack: torch.Tensor, first: int = 0) -> Pieces:
            state = {key: stack.to(self.dtype)}
            if key not in EXPERT_BIASES:
                rows = state[key].mT if is_transposed else state[key]
                codes, scales = quantized_like(rows) if rows.is_meta else quantize(rows.contiguous())
                state = {key + STACK_CODES: codes.unflatten(-1, (-1, GROUP_BYTES)), key + STACK_SCALES: scales}
            for own, piece in state.items() if self.is_gpt_oss else saving.packed_tensors(layer, state, names, first):
                yield f"{prefix}.{own}", piece

        def run() -> Pieces:
            for i in range(len(tensor.like)):
                yield from pieces(tensor.read()[i : i + 1], i)

        return Job(dict(pieces(tensor.like)), run)


def quantized_like(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    *outer, k = rows.shape
    return tuple(torch.empty(*outer, k // count, dtype=torch.uint8, device="meta") for count in (2, GROUP_SIZE))
