"""The mixture of experts as a torch operator, and the checks of its arguments."""

from typing import Any

import torch

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.formats.validate import check_dtype, check_tensor
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, checked_bits
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.layout import Layout
from mxfp4_mm.nn.op import backward, remember_shapes
from mxfp4_mm.nn.quantize import FLOAT_DTYPES
from mxfp4_mm.runtime.problem import ExpertOperands

MAX_EXPERTS, MAX_TOP_K = 1024, 16


def checked_operands(operands: ExpertOperands) -> ExpertOperands:
    """The operands made contiguous, for stacks that a layer has packed."""
    x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias = operands
    experts, n, width = up.shape
    check_dtype("x", x, ACTIVATION_DTYPES)
    shape, device = x.shape, x.device
    if len(shape) != 2 or shape[1] != 2 * width:
        raise ValueError(f"x must be [tokens, {2 * width}], got shape {list(shape)}")
    for stack in (up, up_scales, down, down_scales):
        if stack.device != device:
            raise ValueError(f"x and the weights must be on the same device, got {device} and {stack.device}")
    check_dtype("topk_ids", ids, (torch.int32, torch.int64))
    routes = ids.shape
    if len(routes) != 2 or routes[0] != shape[0] or not 1 <= routes[1] <= MAX_TOP_K:
        raise ValueError(f"topk_ids must be [{shape[0]}, k], with k from 1 to {MAX_TOP_K}, got shape {list(routes)}")
    if ids.device != device:
        raise ValueError(f"topk_ids must be on the same device as x, {device}, but is on {ids.device}")
    check_tensor("topk_weights", weights, (*FLOAT_DTYPES, torch.float64), routes, device)
    weights = (weights.float() if weights.dtype == torch.float64 else weights).contiguous()
    if up_bias is not None:
        check_tensor("gate_up_proj_bias", up_bias, (x.dtype,), (experts, n), device)
        up_bias = up_bias.contiguous()
    if down_bias is not None:
        check_tensor("down_proj_bias", down_bias, (x.dtype,), (experts, 2 * width), device)
        down_bias = down_bias.contiguous()
    x, ids = x.contiguous(), ids.contiguous()
    return ExpertOperands(x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias)


@torch.library.custom_op("mxfp4_mm::experts", mutates_args=())
def experts_op(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: torch.Tensor,
    up_scales: torch.Tensor,
    up_bias: torch.Tensor | None,
    down: torch.Tensor,
    down_scales: torch.Tensor,
    down_bias: torch.Tensor | None,
    limit: float,
    alpha: float,
    offset: float,
    activation_bits: int,
) -> torch.Tensor:
    """A saved graph can pass it anything, so it checks the stacks too."""
    if up.ndim != 3 or up.shape[1] % 64 or up.shape[2] % 16 or not up.numel() or len(up) > MAX_EXPERTS:
        raise ValueError(f"up must be [E, 2I, H/2], with H and I multiples of 32, got shape {list(up.shape)}")
    e, h, i = len(up), 2 * up.shape[2], up.shape[1] // 2
    for name, stack, shape in (
        ("up", up, (e, 2 * i, h // 2)),
        ("up_scales", up_scales, Layout(scales=True).packed_shape((e, 2 * i, h // GROUP_SIZE))),
        ("down", down, (e, h, i // 2)),
        ("down_scales", down_scales, Layout(scales=True).packed_shape((e, h, i // GROUP_SIZE))),
    ):
        check_tensor(name, stack, (torch.uint8,), shape, x.device)
        if not stack.is_contiguous() or stack.data_ptr() % 16:
            raise ValueError(f"{name} must be contiguous and 16-byte aligned")
    operands = checked_operands(ExpertOperands(x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias))
    return gemm.experts(operands, i, (limit, alpha, offset), checked_bits(activation_bits))


@experts_op.register_fake
def _(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


experts_op.register_autograd(backward, setup_context=remember_shapes)
