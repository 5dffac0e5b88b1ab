"""vLLM's parallel linear layers on our kernels. vLLM shards and loads the checkpoint's bytes; then they are packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints.scheme import refusal
from mxfp4_mm.integrations.vllm.inventory import Inventory
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.warming import warm_up
from mxfp4_mm.weights import linear, pack


def bytes_only(load: Callable[..., Any], layer_name: str) -> Callable[..., Any]:
    """vLLM's loader, which would cast other tensors to bytes or fail on their shape."""

    def checked(param: nn.Parameter, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if loaded_weight.dtype.itemsize != 1:
            raise refusal(f"its quantization_config makes {layer_name} MXFP4, but it holds {loaded_weight.dtype} there")
        return load(param, loaded_weight.view(torch.uint8), *args, **kwargs)

    return checked


@register_weight_loader_v2_supported_method
class Mxfp4MmLinearMethod(LinearMethodBase):
    def __init__(self, inventory: Inventory, codes_name: str, name: str, activation_bits: int) -> None:
        self.inventory, self.codes_name, self.name, self.activation_bits = inventory, codes_name, name, activation_bits
        self.max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        n, k, load = sum(output_partition_sizes), input_size_per_partition, attributes["weight_loader"]
        if k % GROUP_SIZE:
            raise ValueError(
                f"mxfp4_mm cannot run {self.name}: each rank gets {k} of its {input_size} inputs, which splits a group "
                "of 32 that share a scale. Use a smaller --tensor-parallel-size"
            )
        self.dtype, layer.input_size_per_partition = params_dtype, k
        for name, width in ((self.codes_name, k // 2), ("weight_scale", k // GROUP_SIZE)):
            data, loader = torch.zeros(n, width, dtype=torch.uint8), bytes_only(load, self.name)
            setattr(layer, name, ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=loader))
        # A checkpoint may have a static scale for the activations, which must load somewhere. Ours are dynamic.
        layer.input_scale = PerTensorScaleParameter(data=torch.ones(1), weight_loader=lambda *args, **kwargs: None)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "mxfp4"):
            raise ValueError(f"mxfp4_mm cannot reload {self.name}: its weights are packed. Restart the engine")
        self.inventory.announce()
        codes = getattr(layer, self.codes_name).data
        layer.mxfp4 = pack(codes, layer.weight_scale.data)  # Plain tensors, which vLLM's compiler expects.
        for name in (self.codes_name, "weight_scale", "input_scale"):
            delattr(layer, name)
        layer.weight = nn.Parameter(codes.new_empty(0), requires_grad=False)  # vLLM reads its device and dtype.
        # Where ranks are summed, only the first adds the bias.
        skips_bias = getattr(layer, "skip_bias_add", False) or (isinstance(layer, RowParallelLinear) and layer.tp_rank)
        (n, k), has_bias = layer.mxfp4.shape, layer.bias is not None and not skips_bias
        if self.inventory.is_new(kind := (k, n, has_bias, codes.device, self.dtype), self.activation_bits):
            alike = MXFP4Linear(*kind, activation_bits=self.activation_bits)
            warm_up(alike, self.max_tokens, progress=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return linear(x, layer.mxfp4, bias, activation_bits=self.activation_bits)
