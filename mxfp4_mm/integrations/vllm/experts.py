"""vLLM's routed experts on MXFP4Experts. vLLM shards and loads the weights, and sums the ranks."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints import gpt_oss
from mxfp4_mm.integrations.vllm.arrivals import BLANK, Arrivals
from mxfp4_mm.integrations.vllm.inventory import Inventory
from mxfp4_mm.integrations.vllm.lora import adapted_kernel, lora_obstacle, takes_adapters
from mxfp4_mm.integrations.vllm.parameters import alias_as_weight, bytes_only, unused_scale
from mxfp4_mm.integrations.vllm.rotations import Matrix, check_share
from mxfp4_mm.integrations.vllm.routing import has_plain_router, routed_call, routing_job
from mxfp4_mm.layer import MXFP4Experts, SwiGLU
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.layout import interleave
from mxfp4_mm.warming import Job, jobs_of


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
    return next((cause for cause, applies in causes.items() if applies), lora_obstacle(layer))


def local_ids_of(layer: Any) -> torch.Tensor | None:
    """An id of -1, for a token of padding, finds the -1 at the end."""
    return None if layer.expert_map is None else nn.functional.pad(layer.expert_map, (0, 1), value=-1)


class Mxfp4MmExpertsMethod(FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # By this, gpt-oss's loaders shard in whole groups.

    def __init__(self, inventory: Inventory, layer: Any, bits: int, rotations: tuple[Matrix, Matrix]) -> None:
        super().__init__(layer.moe_config)
        if cause := obstacle(layer):
            raise ValueError(f"mxfp4_mm cannot run {layer.layer_name}: {cause}")
        self.inventory, self.activation_bits, self.rotations = inventory, bits, rotations
        self.arrivals = Arrivals(inventory.is_dummy, inventory.preparation.start)
        self.experts: Any = None  # an MXFP4Experts that reads the memory of the layer's parameters
        self.local_ids: torch.Tensor | None = None
        self.moe_kernel = adapted_kernel(self) if takes_adapters() else None
        self.routes = has_plain_router(layer, rotations)
        inventory.layers["expert", bits] += 1

    @property
    def is_monolithic(self) -> bool:
        """Whether vLLM passes the router's logits, in place of ids and weights."""
        return self.routes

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
        load, inner = self.arrivals.watched(attributes["weight_loader"]), intermediate_size_per_partition
        check_share(f"the down projection of {layer.layer_name}", self.rotations[1], inner, self.moe.intermediate_size)
        load_bytes = bytes_only(load, layer.layer_name)
        self.keys: dict[str, str] = {}  # MXFP4Experts' names, by vLLM's

        def add(name: str, key: str, shape: tuple[int, ...], dtype: torch.dtype, loader: Any) -> None:
            parameter = nn.Parameter(torch.full((num_experts, *shape), BLANK, dtype=dtype), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": loader, "quant_method": "group", "fill_on_reload": True})
            layer.register_parameter(name, parameter)
            self.keys[name] = key
            # The last rank may hold nothing but padding, and only the first adds the down projection's bias.
            if self.moe.tp_rank * inner < self.moe.intermediate_size and not (name == "w2_bias" and self.moe.tp_rank):
                self.arrivals.tensors[name] = [(tensor, 1) for tensor in self.tensors_in(layer, name)]

        stacks = ("w13", "gate_up_proj", 2 * inner, hidden_size), ("w2", "down_proj", hidden_size, inner)
        for stack, key, n, k in stacks:
            add(f"{stack}_{self.inventory.codes_name}", f"{key}_blocks", (n, k // 2), torch.uint8, load_bytes)
            add(f"{stack}_weight_scale", f"{key}_scales", (n, k // GROUP_SIZE), torch.uint8, load_bytes)
            layer.register_parameter(f"{stack}_input_scale", unused_scale(self.moe.num_experts))
        for stack, key, n, _ in stacks if self.moe.has_bias else ():
            add(f"{stack}_bias", f"{key}_bias", (n,), params_dtype, load)
        # It sees the tokens of every data-parallel rank.
        self.inventory.preparation.add(self, layer, self.inventory.max_tokens * self.moe.dp_size)

    def kind(self, layer: Any) -> Hashable:
        tensors = [(tensor.shape, tensor.dtype, tensor.device) for tensor in map(layer.get_parameter, self.keys)]
        blocks = [rotation is not None and len(rotation) for rotation in self.rotations]
        routing = layer.top_k, self.routes, layer.global_num_experts, layer.expert_map is None
        return *tensors, *blocks, *routing, gate_of(self.moe), self.activation_bits, layer.params_dtype

    def job(self, layer: Any) -> Job:
        if self.routes:
            return routing_job(layer, self.packed(layer), local_ids_of(layer))
        return jobs_of(self.packed(layer), layer.top_k, layer.params_dtype)[0]

    def tensors_in(self, layer: Any, name: str) -> list[str]:
        """What a checkpoint calls each of a parameter's equal parts."""
        stack, ending = name.split("_", 1)
        prefix, count = layer.layer_name, len(getattr(layer, name))
        if self.inventory.format == gpt_oss.FORMAT:
            return [f"{prefix}.{self.keys[name]}"] * count
        local_ids = range(count) if layer.expert_map is None else layer.expert_map.tolist()
        experts = [expert for expert, local in enumerate(local_ids) if local >= 0]
        parts = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name] if stack == "w13" else [layer.ckpt_down_proj_name]
        if stack == "w13" and self.moe.activation.value == "swigluoai":  # Their rows alternate.
            parts = ["gate_up_proj"]
        return [f"{prefix}.{expert}.{part}.{ending}" for expert in experts for part in parts]

    def packed(self, layer: Any) -> MXFP4Experts:
        tensors = {name: getattr(layer, name).data for name in self.keys}
        gate: Any = gate_of(self.moe)
        if self.moe_kernel is not None:
            gate = self.moe_kernel.fused_experts.gate
        elif self.moe.has_bias and not gate.interleaved:  # Otherwise each call would interleave the bias.
            gate = dataclasses.replace(gate, interleaved=True)
            tensors |= {name: interleave(tensor) for name, tensor in tensors.items() if name.startswith("w13")}
        options: Any = {"gate": gate, "activation_bits": self.activation_bits, "rotation": self.rotations}
        return MXFP4Experts.from_packed(*tensors.values(), **options)

    def process_weights_after_loading(self, layer: Any) -> None:
        """After a reload, vLLM copies the new parameters into the first ones, which captured graphs go on reading."""
        self.arrivals.check(layer)
        self.inventory.close()
        packed = self.packed(layer)
        for name, key in self.keys.items():
            tensor = getattr(packed, key)
            if name.endswith("bias"):
                replace_parameter(layer, name, tensor.data)
                tensor.data = getattr(layer, name).data
            else:
                replace_parameter(layer, name, tensor.packed)
                tensor.packed = getattr(layer, name).data
        for stack in ("w13_", "w2_"):
            alias_as_weight(layer, stack, self.inventory.codes_name)
        if self.experts is None:
            self.experts, self.local_ids = packed, local_ids_of(layer)
        # vLLM keeps a model's buffers through a sleep.
        for name, buffer in (*self.experts.named_buffers(), ("local_ids", self.local_ids)):
            layer.register_buffer(name, buffer, persistent=False)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read it."""

    def run(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """vLLM's map gives -1 for another rank's expert."""
        return self.experts(x, topk_ids if self.local_ids is None else self.local_ids[topk_ids], topk_weights)

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared_experts: Any
    ) -> torch.Tensor:
        """vLLM runs the shared experts itself."""
        return self.run(x, topk_ids, topk_weights)

    def apply_monolithic(
        self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        is_padding = get_moe_padding_mask(len(x))
        return routed_call(gemm, self.experts, layer.top_k, x, router_logits, is_padding, self.local_ids)
