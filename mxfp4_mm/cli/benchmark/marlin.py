"""Marlin, the kernels that vLLM has for MXFP4 weights and 16-bit activations, called as vLLM 0.35 calls them."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import pad
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

from mxfp4_mm.runtime.schedule import ceil_div


def dense_layer(codes: torch.Tensor, scales: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """From plain weights. It takes bfloat16."""
    n, k = len(codes), 2 * codes.shape[1]
    layer: Any = torch.nn.Module()
    layer.params_dtype, layer.output_size_per_partition, layer.input_size_per_partition = torch.bfloat16, n, k
    layer.weight = torch.nn.Parameter(codes.clone(), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(scales.clone(), requires_grad=False)
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    workspace = marlin_utils.get_marlin_workspace(codes.device)
    return lambda x: marlin_utils_fp4.apply_fp4_marlin_linear(
        x, layer.weight, layer.weight_scale, None, workspace, n, k
    )


def padded_stack(projection: Any, n: int, k: int) -> list[torch.Tensor]:
    codes, scales, bias = projection
    more_rows, more_groups = n - codes.shape[1], k // 32 - scales.shape[2]
    return [
        pad(codes, (0, 16 * more_groups, 0, more_rows)),
        pad(scales, (0, more_groups, 0, more_rows)),
        pad(bias, (0, more_rows)),
    ]


def sum_slots(slots: torch.Tensor, out: torch.Tensor, *_: object) -> torch.Tensor:
    _custom_ops.moe_sum(slots, out)
    return out


class Experts:
    """With gpt-oss's gate. vLLM pads the hidden size to a multiple of 256, and the intermediate size to one of 128."""

    def __init__(self, projections: Sequence[Any]) -> None:
        gate_up, down = projections
        self.hidden = down.codes.shape[1]
        self.width, inner = ceil_div(self.hidden, 256) * 256, ceil_div(2 * down.codes.shape[2], 128) * 128
        stacks = padded_stack(gate_up, 2 * inner, self.width), padded_stack(down, self.width, inner)
        packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            SimpleNamespace(params_dtype=torch.bfloat16), *(stack[i] for i in range(3) for stack in stacks)
        )
        self.options = dict(zip(("w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"), packed, strict=True)) | {
            "quant_type_id": scalar_types.float4_e2m1f.id,
            "activation": MoEActivation.SWIGLUOAI,
            "moe_sum": sum_slots,
            "workspace": marlin_utils.get_marlin_workspace(down.codes.device),
        }

    def call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """The tokens are padded here, outside the time."""
        x = pad(x, (0, self.width - self.hidden))
        return lambda: fused_marlin_moe(x, topk_ids=ids, topk_weights=weights, **self.options)[:, : self.hidden]
