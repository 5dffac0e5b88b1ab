"""What a model needs once PEFT has adapted it. The layers themselves are found as any others: see nn/stand_ins.py."""

import contextlib
from typing import Any

import torch

from mxfp4_mm.nn.module import PackedModule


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
