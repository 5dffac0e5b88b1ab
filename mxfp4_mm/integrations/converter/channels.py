"""Finds the modules whose output channels can be scaled, if the weights that read them are scaled the other way.

llm-compressor's own lists go by names. They leave out routers, and suit a model that they do not know only by luck.
"""

import contextlib
import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

MOST_FACTOR = 64
Readers = dict[str, list[str]]  # of each module's output channels


@torch.no_grad()
def smoothable(model: Any, quantized: set[str], tokens: torch.Tensor, across_gates: bool) -> Readers:
    """Those that feed a quantized layer, and whose scaling is seen to leave the model's result as it is."""
    # A power of two changes no bit, but for float16's many subnormals. A large one shows a gate that clamps.
    exact = model.dtype != torch.float16
    factor = 1 / MOST_FACTOR if exact else 2
    kinds: dict[str, Readers] = defaultdict(dict)
    candidates = readers_of_norms(model, tokens) | (readers_across_gates(model) if across_gates and exact else {})
    for name, readers in candidates.items():
        if quantized.intersection(readers):
            kinds[re.sub(r"\d+", "", " ".join([name, *readers]))][name] = readers
    expected = model(tokens, use_cache=False).logits.float()
    tolerance = 0 if exact else 0.005 * expected.norm()
    found: Readers = {}
    for kind in kinds.values():
        scale(model, kind, factor)
        if (model(tokens, use_cache=False).logits - expected).norm() <= tolerance:
            found |= kind
        scale(model, kind, 1 / factor)
    return found


def readers_of_norms(model: Any, tokens: torch.Tensor) -> Readers:
    """The layers whose input is a view of a norm's output."""
    names = {module: name for name, module in model.named_modules()}
    outputs: dict[int, tuple[Any, torch.Tensor]] = {}  # The tensor is held, so that no other takes its address.
    readers: Readers = defaultdict(list)

    def record(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        weight: Any = module.weight
        if weight.ndim == 1 and isinstance(output, torch.Tensor):
            outputs[output.untyped_storage().data_ptr()] = module, output
        elif weight.ndim == 2 and inputs and isinstance(inputs[0], torch.Tensor):
            norm, _ = outputs.get(inputs[0].untyped_storage().data_ptr(), (None, None))
            if norm is not None and len(norm.weight) == weight.shape[1]:
                readers[names[norm]].append(names[module])

    with contextlib.ExitStack() as hooks:
        for module in names:
            if isinstance(getattr(module, "weight", None), torch.Tensor):
                hooks.enter_context(module.register_forward_hook(record))
        model(tokens, use_cache=False)
    return {norm: list(dict.fromkeys(found)) for norm, found in readers.items()}


def readers_across_gates(model: Any) -> Readers:
    """Most gates multiply up_proj's result by something else, channel by channel."""
    return {
        f"{name}.up_proj": [f"{name}.down_proj"]
        for name, module in model.named_modules()
        if all(isinstance(getattr(module, part, None), nn.Linear) for part in ("up_proj", "down_proj"))
        and module.up_proj.out_features == module.down_proj.in_features
    }


def scale(model: Any, readers: Readers, factor: float) -> None:
    """Moves a factor from about half of each module's channels into the weights that read them."""
    for name, layers in readers.items():
        module = model.get_submodule(name)
        channels = torch.rand(len(module.weight), generator=torch.Generator().manual_seed(0)) < 0.5
        for parameter in module.parameters(recurse=False):
            parameter[channels] /= factor
        for layer in layers:
            model.get_submodule(layer).weight[:, channels] *= factor
