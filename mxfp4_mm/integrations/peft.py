"""What a model needs once PEFT has adapted it. The layers themselves are found as any others: see nn/stand_ins.py."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mxfp4_mm.nn.module import PackedModule
from mxfp4_mm.nn.stand_ins import STACKS, AdaptableStacks


def has_fused_experts(model: Any) -> bool:
    """PEFT lets `target_modules` name experts that once were linear layers. Transposed stacks never were."""
    return any(isinstance(layer, AdaptableStacks) and not layer.is_transposed for layer in model.modules())


def named_parameters(model: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """PEFT tries a regular expression on these names, so the experts' empty stand-ins follow the parameters.

    `parameters()`, offloaders and others that pass an argument get only what the model holds.
    """
    yield from type(model).named_parameters(model, *args, **kwargs)
    for prefix, layer in () if args or kwargs else model.named_modules():
        if isinstance(layer, AdaptableStacks):
            yield from ((f"{prefix}.{name}", getattr(layer, name)) for name in STACKS)


def state_dict(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """With adapters, each layer's copy of its codes and scales goes to the CPU before the next is made.

    PEFT saves and loads an adapter through the whole model's state dict, which would double the GPU's weights.
    """

    def to_cpu(layer: PackedModule, state: dict[str, torch.Tensor], prefix: str, _: Any) -> None:
        for key in (prefix + key for key in layer._keys):
            if key in state and not state[key].is_meta:  # A save may have renamed it.
                state[key] = state[key].cpu()

    with contextlib.ExitStack() as hooks:
        for layer in model.modules() if hasattr(model, "peft_config") else ():
            if isinstance(layer, PackedModule):
                hooks.enter_context(layer.register_state_dict_post_hook(to_cpu))
        return type(model).state_dict(model, *args, **kwargs)
