"""vLLM's parallel linear layers on our kernels. vLLM shards and loads the checkpoint's bytes; then they are packed."""

import itertools
from collections.abc import Hashable
from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.vllm.arrivals import Arrivals
from mxfp4_mm.integrations.vllm.inventory import Inventory
from mxfp4_mm.integrations.vllm.parameters import alias_as_weight, bytes_only, unused_scale
from mxfp4_mm.integrations.vllm.rotations import Matrix, check_share
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.nn.functional import shuffled_linear
from mxfp4_mm.nn.rotation import times_blocks
from mxfp4_mm.warming import Job, jobs_of


@register_weight_loader_v2_supported_method
class Mxfp4MmLinearMethod(LinearMethodBase):
    def __init__(self, inventory: Inventory, name: str, parts: list[str], bits: int, rotation: Matrix) -> None:
        """`parts` are the checkpoint's layers, which vLLM fuses into this one."""
        self.inventory, self.name, self.activation_bits, self.rotation = inventory, name, bits, rotation
        self.parts, self.arrivals = parts, Arrivals(inventory.is_dummy, inventory.preparation.start)
        inventory.layers["linear", bits] += 1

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
        n, k = sum(output_partition_sizes), input_size_per_partition
        if k % GROUP_SIZE:
            raise ValueError(
                f"mxfp4_mm cannot run {self.name}: each rank gets {k} of its {input_size} inputs, which splits a group "
                "of 32 that share a scale. Use a smaller --tensor-parallel-size"
            )
        check_share(self.name, self.rotation, k, input_size)
        self.n, self.k, self.dtype, layer.input_size_per_partition = n, k, params_dtype, k
        loader = bytes_only(self.arrivals.watched(attributes["weight_loader"]), self.name)
        for name, width in ((self.inventory.codes_name, k // 2), ("weight_scale", k // GROUP_SIZE)):
            data = torch.zeros(n, width, dtype=torch.uint8)
            setattr(layer, name, ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=loader))
            set_weight_attrs(getattr(layer, name), {"fill_on_reload": True})
        layer.input_scale = unused_scale(1)
        layer.weight_loader = self.arrivals.watched(layer.weight_loader)  # The layer gives it to its bias.
        parts = self.parts if len(self.parts) == len(output_partition_sizes) else itertools.repeat(self.name)
        self.rows = list(zip(parts, output_partition_sizes, strict=False))
        self.inventory.preparation.add(self, layer, self.inventory.max_tokens)

    def sizes(self, layer: Any) -> tuple[int, int, bool, torch.device, torch.dtype]:
        """As MXFP4Linear takes them. Where ranks are summed, only the first adds the bias."""
        skips_bias = getattr(layer, "skip_bias_add", False) or (isinstance(layer, RowParallelLinear) and layer.tp_rank)
        return self.k, self.n, layer.bias is not None and not skips_bias, layer.weight_scale.device, self.dtype

    def kind(self, layer: Any) -> Hashable:
        return self.sizes(layer), self.activation_bits, self.rotation is not None and len(self.rotation)

    def job(self, layer: Any) -> Job:
        return jobs_of(MXFP4Linear(*self.sizes(layer), activation_bits=self.activation_bits, rotation=self.rotation))[0]

    def process_weights_after_loading(self, layer: Any) -> None:
        for key in (self.inventory.codes_name, "weight_scale", *(["bias"] if layer.bias is not None else [])):
            self.arrivals.tensors[key] = [(f"{part}.{key}", rows) for part, rows in self.rows]
        self.arrivals.check(layer)
        self.inventory.close()
        for name, shuffle in ((self.inventory.codes_name, shuffle_codes), ("weight_scale", shuffle_scales)):
            replace_parameter(layer, name, shuffle(getattr(layer, name).data))
        alias_as_weight(layer, "", self.inventory.codes_name)
        device, rotation = layer.weight.device, self.rotation
        if rotation is not None:
            rotation = self.inventory.rotations.on_device(rotation, device)
        layer.register_buffer("rotation", rotation, persistent=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        codes, scales = layer.weight.data, layer.weight_scale.data
        return shuffled_linear(x, codes, scales, self.n, self.k, bias, self.activation_bits, layer.rotation)


@register_weight_loader_v2_supported_method
class RotationFoldingMethod(UnquantizedLinearMethod):
    """A 16-bit layer takes its rotation into its weight, which some models read without calling the layer."""

    supports_pre_processed_weights = False

    def __init__(self, name: str, rotation: torch.Tensor) -> None:
        super().__init__()
        self.name, self.rotation = name, rotation

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data
        check_share(self.name, self.rotation, weight.shape[1], layer.input_size)
        weight.copy_(times_blocks(weight, self.rotation.to(weight.device).T))
        super().process_weights_after_loading(layer)
