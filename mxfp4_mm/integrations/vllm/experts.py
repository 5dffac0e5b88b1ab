"""vLLM's routed experts on MXFP4Experts. vLLM routes the tokens, shards and loads the weights, and sums the ranks."""

from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.vllm.inventory import Inventory
from mxfp4_mm.integrations.vllm.linear import bytes_only
from mxfp4_mm.layer import MXFP4Experts, SwiGLU
from mxfp4_mm.warming import warm_up


def gate_of(moe: Any) -> SwiGLU | None:
    limit, alpha, offset = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    match moe.activation.value:
        case "silu":
            return SwiGLU(limit=limit)
        case "swigluoai":
            return SwiGLU.gpt_oss()
        case "swigluoai_uninterleave":
            return SwiGLU(limit=limit, alpha=1.0 if alpha is None else alpha, offset=offset or 0.0)
    return None


def obstacle(layer: Any) -> str | None:
    """Why we cannot run these experts, if so."""
    moe = layer.moe_config
    parallel, activation = moe.moe_parallel_config, moe.activation.value
    splits_groups = moe.intermediate_size_per_partition % GROUP_SIZE
    causes = {
        f"its activation is {activation}, and ours is SwiGLU": gate_of(moe) is None,
        "it weights each expert's input, and we weight the output": layer.apply_router_weight_on_input,
        "we apply no LoRA to experts. Drop --enable-lora": moe.is_lora_enabled,
        "packed experts cannot move between ranks. Drop --enable-eplb": parallel.enable_eplb,
        f"--moe-backend asks for {moe.moe_backend}'s kernels. Drop it": moe.moe_backend != "auto",
        "its shared experts are fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        f"of the all-to-all backends we take only allgather_reducescatter, not {parallel.all2all_backend}": (
            parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
        ),
        "vLLM cannot shard its biases in whole groups of 32. Use --enable-expert-parallel": (
            splits_groups and moe.has_bias and activation != "swigluoai"  # gpt-oss has a loader that can.
        ),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


class Mxfp4MmExpertsMethod(FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # By this, gpt-oss's loaders shard in whole groups.

    def __init__(self, inventory: Inventory, codes_name: str, layer: Any, activation_bits: int) -> None:
        super().__init__(layer.moe_config)
        if cause := obstacle(layer):
            raise ValueError(f"mxfp4_mm cannot run {layer.layer_name}: {cause}")
        self.inventory, self.codes_name, self.activation_bits = inventory, codes_name, activation_bits
        # A rank's experts see the tokens of every data-parallel rank.
        self.max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens * self.moe.dp_size

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *args: Any) -> tuple[int, int]:
        """Each rank takes whole groups, and the last ones are filled up with zeros."""
        padding = -intermediate_size % GROUP_SIZE
        self.moe.tp_shard_with_padding = padding > 0
        return hidden_size, intermediate_size + padding

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        load, inner = attributes["weight_loader"], intermediate_size_per_partition
        load_bytes = bytes_only(load, layer.layer_name)
        self.loaded_names: list[str] = []

        def add(name: str, shape: tuple[int, ...], dtype: torch.dtype, loader: Any) -> None:
            parameter = nn.Parameter(torch.zeros(num_experts, *shape, dtype=dtype), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": loader, "quant_method": "group"})
            layer.register_parameter(name, parameter)
            self.loaded_names.append(name)

        for stack, n, k in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            add(f"{stack}_{self.codes_name}", (n, k // 2), torch.uint8, load_bytes)
            add(f"{stack}_weight_scale", (n, k // GROUP_SIZE), torch.uint8, load_bytes)
            add(f"{stack}_input_scale", (), torch.float32, load)  # Unused, as in a linear layer.
            if self.moe.has_bias:
                add(f"{stack}_bias", (n,), params_dtype, load)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "mxfp4"):
            raise ValueError(f"mxfp4_mm cannot reload {layer.layer_name}: its weights are packed. Restart the engine")
        self.inventory.announce()
        codes = self.codes_name
        names = f"w13_{codes}", "w13_weight_scale", f"w2_{codes}", "w2_weight_scale", "w13_bias", "w2_bias"
        tensors = [getattr(layer, name).data for name in names if name in self.loaded_names]
        gate: Any = gate_of(self.moe)
        layer.mxfp4 = MXFP4Experts.from_packed(*tensors, gate=gate, activation_bits=self.activation_bits)
        for name in self.loaded_names:
            delattr(layer, name)
        # vLLM's map gives -1 for another rank's expert. An id of -1, for a token of padding, finds the one at the end.
        local_ids = None if layer.expert_map is None else nn.functional.pad(layer.expert_map, (0, 1), value=-1)
        layer.register_buffer("local_ids", local_ids, persistent=False)
        if self.inventory.is_new(repr(layer.mxfp4), layer.top_k, layer.params_dtype):
            warm_up(layer.mxfp4, self.max_tokens, top_k=layer.top_k, dtype=layer.params_dtype, progress=False)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read it."""

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared_experts: Any
    ) -> torch.Tensor:
        """vLLM runs the shared experts itself."""
        return layer.mxfp4(x, topk_ids if layer.local_ids is None else layer.local_ids[topk_ids], topk_weights)
