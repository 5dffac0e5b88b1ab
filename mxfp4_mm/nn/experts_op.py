"""The mixture of experts and its backward pass as torch operators, and the checks of their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.formats.validate import check_dtype, check_tensor
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, checked_bits, needs_operator
from mxfp4_mm.nn.experts_backward import gradients
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.layout import Layout
from mxfp4_mm.nn.quantize import FLOAT_DTYPES
from mxfp4_mm.nn.rotation import check_rotation_of, check_small
from mxfp4_mm.runtime.problem import ExpertOperands, GateConstants

MAX_EXPERTS, MAX_TOP_K = 1024, 16
GATE = 9  # Its place among the operator's arguments. The bits follow it, and then the rotations.


def sizes_of(up: Any, down: Any) -> tuple[int, int, int]:
    """E, H and I, from either stack of codes."""
    if up is None:
        return down.shape[0], down.shape[1], 2 * down.shape[2]
    return up.shape[0], 2 * up.shape[2], up.shape[1] // 2


def checked_operands(operands: ExpertOperands) -> ExpertOperands:
    """The operands made contiguous, for stacks that a layer has packed. Without gate_up, x is the gate's result."""
    x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias, up_rotation, down_rotation = operands
    experts, hidden, intermediate = sizes_of(up, down)
    check_dtype("x", x, ACTIVATION_DTYPES)
    shape, device = x.shape, x.device
    if up is None:
        check_tensor("the gate's result", x, ACTIVATION_DTYPES, (ids.numel(), intermediate), device)
        shape = ids.shape
    elif len(shape) != 2 or shape[1] != hidden:
        raise ValueError(f"x must be [tokens, {hidden}], got shape {list(shape)}")
    for stack in (up, up_scales, down, down_scales):
        if stack is not None and stack.device != device:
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
        check_tensor("gate_up_proj_bias", up_bias, (x.dtype,), (experts, 2 * intermediate), device)
        up_bias = up_bias.contiguous()
    if down_bias is not None:
        check_tensor("down_proj_bias", down_bias, (x.dtype,), (experts, hidden), device)
        down_bias = down_bias.contiguous()
    if up_rotation is not None:
        check_rotation_of("gate_up_proj_rotation", up_rotation, hidden, device)
    if down_rotation is not None:
        check_rotation_of("down_proj_rotation", down_rotation, intermediate, device)
    x, ids = x.contiguous(), ids.contiguous()
    return ExpertOperands(x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias, *operands[9:])


@torch.library.custom_op("mxfp4_mm::experts", mutates_args=())
def experts_op(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: torch.Tensor | None,
    up_scales: torch.Tensor | None,
    up_bias: torch.Tensor | None,
    down: torch.Tensor | None,
    down_scales: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    gate: Sequence[float] | None,
    activation_bits: int,
    up_rotation: torch.Tensor | None = None,
    down_rotation: torch.Tensor | None = None,
) -> torch.Tensor:
    """One stack, or both with SwiGLU's constants."""
    rotations = up_rotation, down_rotation
    operands = ExpertOperands(x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias, *rotations)
    operands, (_, _, inner), constants = checked_call(operands, gate)
    return gemm.experts(operands, inner, constants, checked_bits(activation_bits))


def checked_call(
    operands: ExpertOperands, gate: Sequence[float] | None
) -> tuple[ExpertOperands, tuple[int, int, int], GateConstants | None]:
    """A saved graph can pass an operator anything, so the stacks are checked too."""
    x, _, _, up, up_scales, _, down, down_scales, *_ = operands
    stacks = [stack for stack in (up, down) if stack is not None]
    if (len(stacks) != 1 if gate is None else up is None) or any(stack.ndim != 3 for stack in stacks):
        raise ValueError("up and down must have three dimensions. A gate needs up, and both stacks need a gate")
    e, h, i = sizes_of(up, down)
    if h % GROUP_SIZE or i % GROUP_SIZE or not (h and i and 1 <= e <= MAX_EXPERTS):
        raise ValueError(f"H and I must be multiples of 32 and E at most {MAX_EXPERTS}, got {h}, {i} and {e}")
    for name, codes, scales, n, k in (("up", up, up_scales, 2 * i, h), ("down", down, down_scales, h, i)):
        if codes is not None:
            check_stack(name, codes, (e, n, k // 2), x.device)
            check_stack(f"{name}_scales", scales, Layout(scales=True).packed_shape((e, n, k // GROUP_SIZE)), x.device)
    operands = checked_operands(operands)
    for name, codes, rotation in (("up", up, operands.gate_up_rotation), ("down", down, operands.down_rotation)):
        if codes is None and rotation is not None:
            raise ValueError(f"{name}_rotation needs {name}")
        check_small(f"{name}_rotation", rotation)
    return operands, (e, h, i), None if gate is None else (gate[0], gate[1], gate[2])


def check_stack(name: str, stack: Any, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor(name, stack, (torch.uint8,), shape, device)
    if not stack.is_contiguous() or stack.data_ptr() % 16:
        raise ValueError(f"{name} must be contiguous and 16-byte aligned")


def result_shape(operands: ExpertOperands, gate: Sequence[float] | None) -> tuple[int, int]:
    _, hidden, inner = sizes_of(operands.gate_up_b, operands.down_b)
    if operands.down_b is None:
        return operands.ids.numel(), 2 * inner if gate is None else inner
    return operands.ids.shape[0], hidden


@experts_op.register_fake
def _(*arguments: Any) -> torch.Tensor:
    return arguments[0].new_empty(result_shape(ExpertOperands(*arguments[:GATE]), arguments[GATE]))


@torch.library.custom_op("mxfp4_mm::experts_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def experts_backward_op(
    grad: torch.Tensor,
    tensors: Sequence[torch.Tensor | None],
    gate: Sequence[float] | None,
    activation_bits: int,
    wanted: Sequence[int],
) -> list[torch.Tensor]:
    """The gradients of some of `experts_op`'s tensors, by their places. It waits for the device once."""
    operands, sizes, constants = checked_call(ExpertOperands._make(tensors), gate)
    check_tensor("grad", grad, (operands.x.dtype,), result_shape(operands, gate), operands.x.device)
    given: dict[str, Any] = {ExpertOperands._fields[place]: tensors[place] for place in wanted}
    with torch.autocast(grad.device.type, enabled=False):
        found = gradients(grad.contiguous(), operands, sizes, constants, checked_bits(activation_bits), given)
    return [found[name].to(tensor.dtype) for name, tensor in given.items()]


@experts_backward_op.register_fake
def _(grad: torch.Tensor, tensors: Any, gate: Any, activation_bits: int, wanted: Sequence[int]) -> list[torch.Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in wanted]


def remember_call(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    *tensors, ctx.gate, ctx.bits, up_rotation, down_rotation = inputs
    ctx.save_for_backward(*tensors, up_rotation, down_rotation)


def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_tensors = *ctx.needs_input_grad[:GATE], *ctx.needs_input_grad[GATE + 2 :]
    wanted = [place for place, needed in enumerate(of_tensors) if needed]
    found = iter(experts_backward_op(grad, ctx.saved_tensors, ctx.gate, ctx.bits, wanted))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


experts_op.register_autograd(backward, setup_context=remember_call)


def run_experts(operands: ExpertOperands, intermediate: int, gate: GateConstants | None, bits: int) -> torch.Tensor:
    wants_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    if wants_grad or needs_operator(operands.x):
        return experts_op(*operands[:GATE], gate, bits, *operands[GATE:])
    return gemm.experts(operands, intermediate, gate, bits)


def first_half(operands: ExpertOperands) -> ExpertOperands:
    return ExpertOperands(*operands[:6], None, None, None, operands.gate_up_rotation)


def second_half(operands: ExpertOperands, gated: torch.Tensor) -> ExpertOperands:
    x, ids, weights, _, _, _, down, down_scales, down_bias, _, rotation = operands
    check_tensor("the gate's result", gated, FLOAT_DTYPES, (ids.numel(), 2 * down.shape[2]), x.device)
    gated = gated.to(x.dtype).contiguous()
    return ExpertOperands(gated, ids, weights, None, None, None, down, down_scales, down_bias, None, rotation)
