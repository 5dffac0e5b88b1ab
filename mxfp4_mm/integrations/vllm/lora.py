"""Experts under --enable-lora. vLLM wraps only a modular kernel, and its own kernels multiply by the adapters."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.vllm.checkpoint import GPT_OSS_IN_VLLM


def takes_adapters() -> bool:
    lora = get_current_vllm_config().lora_config
    return lora is not None and any("experts" in name for name in lora.target_modules or ["experts"])


def lora_obstacle(layer: Any) -> str | None:
    moe, advice = layer.moe_config, "list only linear layers in --lora-target-modules"
    if not takes_adapters():
        return None
    if moe.dp_size > 1 or moe.is_sequence_parallel or moe.pcp_size > 1:
        return f"its adapters work with tensor and expert parallelism alone. Use those, or {advice}"
    if moe.intermediate_size_per_partition % GROUP_SIZE and layer.quant_config.get_name() != GPT_OSS_IN_VLLM:
        return f"vLLM cannot shard its adapters in whole groups of 32. Use --enable-expert-parallel, or {advice}"
    return None


def adapted_kernel(method: Any) -> Any:
    return modular_kernel.FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), AdaptedExperts(method))


class Gate:
    """vLLM's kernel for the activation. It runs between our two products, where the adapters need their turn."""

    def __init__(self, owner: "AdaptedExperts") -> None:
        self.owner = owner

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        gated = rows.new_empty(len(rows), rows.shape[1] // 2)
        self.owner.activation(self.owner.moe_config.activation, gated, rows)
        return gated

    def __repr__(self) -> str:
        return self.owner.moe_config.activation.value


class AdaptedExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    def __init__(self, method: Any) -> None:
        super().__init__(method.moe, FUSED_MOE_UNQUANTIZED_CONFIG)  # So vLLM passes the input as it is.
        self.method, self.gate = method, Gate(self)

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def supported(*_: Any) -> bool:
        """vLLM asks only when it chooses among its own kernels. Our method has checked the layer by then."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = supported
    _supports_activation = _supports_parallel_config = supported

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, n: int, hidden: int, top_k: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """The second holds what the down projection's adapters add for each of a token's experts."""
        return (0,), (tokens, top_k, hidden), (tokens, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        workspace2: torch.Tensor,
        **_: Any,
    ) -> None:
        adapters, added, (tokens, top_k) = self._lora_context, workspace2.zero_(), topk_ids.shape
        call = {"topk_weights": topk_weights, "w1": w1, "w2": w2, "num_tokens": tokens, "top_k_num": top_k}

        def adapted_gate(rows: torch.Tensor) -> torch.Tensor:
            order, ids, count, slots = self.apply_w13_lora(
                adapters, y=rows, x=hidden_states, topk_ids=topk_ids, expert_map=expert_map, **call
            )
            gated = self.gate(rows)
            routing = {"sorted_token_ids_lora": order, "expert_ids_lora": ids, "num_tokens_post_padded_lora": count}
            self.apply_w2_lora(adapters, y=added, x=gated, token_lora_mapping=slots, **routing, **call)
            return gated

        self.method.experts.gate = adapted_gate
        try:
            result = self.method.run(hidden_states, topk_ids, topk_weights)
        finally:
            self.method.experts.gate = self.gate
        torch.add(result, added.sum(1), out=output)
