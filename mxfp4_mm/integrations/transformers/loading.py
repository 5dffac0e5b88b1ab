"""Checks a checkpoint's tensors against a model, gives the model our layers, and routes each tensor to its place."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key

from mxfp4_mm.integrations.layers import EXPERT_WEIGHTS, Layer, empty_layer, is_dense, is_experts, obstacle
from mxfp4_mm.integrations.schemes import NVFP4, Scheme, refusal
from mxfp4_mm.layer import MXFP4Experts

# Scales must be bytes: transformers would cast F8_E8M0 by value.
CODE_DTYPES, SCALE_DTYPES, FLOAT_DTYPES = ("U8", "I8"), ("U8",), ("BF16", "F16", "F32")
# Our activations are scaled as they come, so calibrated scales have no use.
UNUSED = r"(input_scale|input_global_scale|input_zero_point|weight_shape)$"
SYNONYMS = {"weight_packed": "weight", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# The tensors of one expert's projection, and the ending of the stack's key for each.
STACKED = {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}


class Stored(NamedTuple):
    """A tensor in a file. `renamed` is its key after the model's own renamings."""

    key: str
    renamed: str
    dtype: str
    shape: list[int]


class Wanted(NamedTuple):
    """A tensor that a layer needs: its name within the layer in a checkpoint, its shape, and its name for loading."""

    name: str
    shape: list[int]
    target: str


class RenameByTable(WeightRenaming):
    """A pattern cannot tell the experts that are MXFP4 from those that were left: both have a `weight`."""

    def __init__(self, table: dict[str, str]) -> None:
        super().__init__("^$", "^$")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.table[source_key], source_key) if source_key in self.table else (source_key, None)


class StackExperts(ConversionOps):
    """Joins the experts' tensors, and the gate's rows with the up projection's, into one tensor of MXFP4Experts."""

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> dict[str, torch.Tensor]:
        name, _, key = kwargs["full_layer_name"].rpartition(".")
        layer = kwargs["model"].get_submodule(name)
        parts = [torch.stack(input_dict.pop(source)) for source in source_patterns if source in input_dict]
        joined = torch.stack(parts, dim=2 if layer.gate.interleaved else 1)
        return {target_patterns[0]: joined.view(getattr(layer, key).shape)}


def stacking_converters() -> Iterator[WeightConverter]:
    for stack, parts in zip(EXPERT_WEIGHTS, (("gate_proj", "up_proj", "gate_up_proj"), ("down_proj",)), strict=True):
        for ending in STACKED.values():
            yield WeightConverter(
                [rf"\.{part}_{ending}_of_\d+$" for part in parts], f".{stack}_{ending}", [StackExperts()]
            )


def missing(keys: list[str]) -> ValueError:
    return refusal(f"it lacks {keys[0]}" + (f" and {len(keys) - 1} more tensors" if keys[1:] else ""))


def replace_layers(model: Any, scheme: Scheme, files: list[str], key_mapping: dict[str, str] | None) -> list[Any]:
    """Put an empty layer of ours wherever the files hold MXFP4. Returns converters, and last a renaming."""
    table = {}
    for name, tensors in tensors_by_layer(model, files, key_mapping).items():
        if all(tensor.dtype in FLOAT_DTYPES and "_scale" not in own for own, tensor in tensors.items()):
            continue
        module = model.get_submodule(name)
        if reason := obstacle(module):
            raise refusal(f"{name} is quantized, but {reason}")
        # A config names layers as the files do, or as the model does.
        places = {}
        for own, tensor in tensors.items():
            places[tensor.key.rpartition(".")[0]] = f"{name}.{own}".rpartition(".")[0]
        modes = {scheme.activation_bits(a) or scheme.activation_bits(b) for a, b in places.items()}
        if len(modes) > 1:
            raise refusal(f"its quantization_config treats the parts of {name} differently, and they run as one layer")
        if (bits := modes.pop()) is None:
            raise refusal(f"{name} is quantized in its files, but not in its quantization_config")
        layer = empty_layer(module, bits, model.config.dtype)
        table.update(routes(name, layer, tensors))
        model.set_submodule(name, layer)
    if not table:
        raise refusal(f"its files hold no MXFP4 tensors for the linear layers or experts of {type(model).__name__}")
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), UNUSED}
    return [*stacking_converters(), RenameByTable(table)]


def tensors_by_layer(model: Any, files: list[str], key_mapping: dict[str, str] | None) -> dict[str, dict[str, Stored]]:
    """From the files' headers, the tensors of each linear layer and stack of experts, by their names within it."""
    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    names = [name for name, module in model.named_modules() if is_dense(module) or is_experts(module)]
    layers = {name.removeprefix(f"{model.base_model_prefix}."): name for name in names} | {name: name for name in names}
    found: dict[str, dict[str, Stored]] = defaultdict(dict)
    for file in files:
        if not file.endswith(".safetensors"):
            raise refusal(f"{file} is not a safetensors file")
        with safe_open(file, framework="pt") as reader:
            for key in reader.keys():  # noqa: SIM118
                header = reader.get_slice(key)
                for renamed in (rename_source_key(key, renamings, [])[0], key):
                    parts = renamed.split(".")
                    depth = next((depth for depth in (1, 2, 3) if ".".join(parts[:-depth]) in layers), None)
                    if depth and not re.search(UNUSED, key):
                        own = ".".join(SYNONYMS.get(part, part) for part in parts[-depth:])
                        stored = Stored(key, renamed, header.get_dtype(), header.get_shape())
                        found[layers[".".join(parts[:-depth])]][own] = stored
                        break
    return found


def wanted_tensors(layer: Layer, given: dict[str, Stored]) -> Iterator[Wanted]:
    """Experts come as gpt-oss's stacks, or one by one, with the gate and the up projection together or apart."""
    shapes = {key: list(tensor.shape) for key, tensor in layer.state_dict().items()}
    if not isinstance(layer, MXFP4Experts) or not any(name[0].isdigit() for name in given):
        yield from (Wanted(key, shape, key) for key, shape in shapes.items())
        return
    apart = not any(".gate_up_proj." in name for name in given)
    for stack in EXPERT_WEIGHTS:
        parts = ("gate_proj", "up_proj") if apart and stack == "gate_up_proj" else (stack,)
        for name, ending in STACKED.items():
            if f"{stack}_{ending}" in shapes:
                experts, rows, *columns = shapes[f"{stack}_{ending}"]
                shape = [rows // len(parts), *([columns[0] * columns[1]] if ending == "blocks" else columns)]
                for part in parts:
                    yield from (Wanted(f"{i}.{part}.{name}", shape, f"{part}_{ending}_of_{i}") for i in range(experts))


def routes(name: str, layer: Layer, given: dict[str, Stored]) -> dict[str, str]:
    """The key under which each of a layer's tensors loads, if they are all there and right, with none left over."""
    wanted = {tensor.name: tensor for tensor in wanted_tensors(layer, given)}
    if absent := [f"{name}.{own}" for own in wanted if own not in given]:
        raise missing(absent)
    for own, (key, _, dtype, shape) in given.items():
        is_scale = own.endswith(("_scale", "_scales"))
        if own.endswith("weight_global_scale") or (is_scale and dtype == "F8_E4M3"):
            raise refusal(f"{NVFP4} ({key})")
        if own not in wanted:
            raise refusal(f"an MXFP4 layer has no use for {key}, and would give another result without it")
        dtypes = FLOAT_DTYPES if own.endswith("bias") else SCALE_DTYPES if is_scale else CODE_DTYPES
        if dtype not in dtypes:
            raise refusal(f"{key} is {dtype}, not {' or '.join(dtypes)}")
        if shape != wanted[own].shape:
            raise refusal(f"{key} has shape {shape}, where the model's config gives {wanted[own].shape}")
    return {given[own].renamed: f"{name}.{tensor.target}" for own, tensor in wanted.items()}
