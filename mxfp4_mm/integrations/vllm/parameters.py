"""The parameters that vLLM loads into. They keep their names and addresses once packed, which lets it reload them."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from vllm.model_executor.utils import move_parameter

from mxfp4_mm.integrations.checkpoints.scheme import refusal


def bytes_only(load: Any, layer_name: str) -> Callable[..., Any]:
    """A layer's loader, which would cast other tensors to bytes or fail on their shape.

    The result is a method of the layer too. From any other callable, vLLM's record for reloading would keep it alive.
    """
    function = load.__func__

    @functools.wraps(function)
    def checked(layer: Any, param: nn.Parameter, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if loaded_weight.dtype.itemsize != 1:
            raise refusal(f"its quantization_config makes {layer_name} MXFP4, but it holds {loaded_weight.dtype} there")
        return function(layer, param, loaded_weight.view(torch.uint8), *args, **kwargs)

    return MethodType(checked, load.__self__)


def unused_scale(count: int) -> nn.Parameter:
    """A checkpoint may have a static scale for the activations, which must load somewhere. Ours are dynamic."""
    parameter: Any = nn.Parameter(torch.ones(count, dtype=torch.float32), requires_grad=False)
    parameter.weight_loader = lambda *args, **kwargs: True
    parameter.weight_loader_numel = 0  # A reload does not wait for it.
    return parameter


def alias_as_weight(layer: Any, stack: str, codes_name: str) -> None:
    """vLLM finds a layer's device and sizes under this name."""
    move_parameter(layer, f"{stack}{codes_name}", f"{stack}weight")
