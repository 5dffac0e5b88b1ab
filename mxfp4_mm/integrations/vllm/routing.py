"""Routes tokens in our own launches, where a model's router only takes the softmax of its top k logits."""

import itertools
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType

from mxfp4_mm.backends.common.experts_route import Routing, torch_route
from mxfp4_mm.layer import MXFP4Experts
from mxfp4_mm.nn.activations import needs_operator
from mxfp4_mm.nn.rotation import runs_apart
from mxfp4_mm.runtime.dispatch import Dispatcher, Router
from mxfp4_mm.warming import Job


def has_plain_router(layer: Any, rotations: tuple[torch.Tensor | None, ...]) -> bool:
    """And nothing else in the engine needs its choices, and the experts are one call."""
    engine, moe = get_current_vllm_config(), layer.moe_config
    return moe.routing_method == RoutingMethodType.RenormalizeNaive and not (
        moe.require_decomposed_backend
        or moe.has_hash_routing
        or layer.use_grouped_topk
        or layer.custom_routing_function
        or layer.routed_scaling_factor != 1
        or engine.lora_config
        or engine.aux_output_config.enable_return_routed_experts
        or any(map(runs_apart, rotations))
    )


def routed_call(
    dispatcher: Dispatcher,
    experts: MXFP4Experts,
    top_k: int,
    x: torch.Tensor,
    logits: torch.Tensor,
    is_padding: torch.Tensor | None,
    local_ids: torch.Tensor | None,
    tokens_to_compile_for: int = 0,
) -> torch.Tensor:
    ids, weights = (x.new_empty(len(x), top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    if needs_operator(x):
        torch_route(logits, is_padding, local_ids, weights, ids)
        return experts(x, ids, weights)
    operands = experts._operands(x, ids, weights)
    if tokens_to_compile_for:
        operands = operands._replace(ids=ids.expand(tokens_to_compile_for, top_k))
    tensors = {"logits": logits.contiguous(), "is_padding": is_padding, "local_ids": local_ids}
    mode = experts.intermediate_size, experts._kernel_gate(), experts.activation_bits
    return dispatcher.experts(operands, *mode, bool(tokens_to_compile_for), Router(Routing(logits.shape[1]), tensors))


def routing_job(layer: Any, experts: MXFP4Experts, local_ids: torch.Tensor | None) -> Job:
    """For either dtype of the logits, with and without a mask."""
    empty = partial(torch.empty, 1, device=experts.down_proj_blocks.device)
    x = empty(experts.hidden_size, dtype=layer.params_dtype)
    logits = [empty(layer.global_num_experts, dtype=dtype) for dtype in (x.dtype, torch.float32)]
    routers = list(itertools.product(logits, (None, empty(dtype=torch.bool))))

    def prepare(dispatcher: Dispatcher, m: int) -> None:
        for router in routers:
            routed_call(dispatcher, experts, layer.top_k, x, *router, local_ids, m)

    return prepare
