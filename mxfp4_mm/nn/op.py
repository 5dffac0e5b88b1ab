"""The GEMM as a torch operator, for torch.compile, torch.export and autograd."""

from typing import Any

import torch

from mxfp4_mm.formats.validate import check_dtype, check_shuffled, check_tensor
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, checked_bits
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.rotation import check_rotation_of, check_small, rotate_op, rotation_gradient
from mxfp4_mm.nn.transposed import times_weight
from mxfp4_mm.runtime.problem import Operands


@torch.library.custom_op("mxfp4_mm::linear", mutates_args=())
def linear_op(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    n: int,
    bias: torch.Tensor | None,
    bits: int,
    rotation: torch.Tensor | None = None,
) -> torch.Tensor:
    """x [M, K] times shuffled weights. A saved graph can pass it anything, so it checks its arguments itself."""
    check_dtype("x", x, ACTIVATION_DTYPES)
    if x.ndim != 2 or x.shape[1] % 32:
        raise ValueError(f"x must be [M, K] with K a multiple of 32, got shape {list(x.shape)}")
    check_shuffled(("codes", "scales"), codes, scales, n, x.shape[1], x.device)
    if bias is not None:
        check_tensor("bias", bias, (x.dtype,), (n,), x.device)
        bias = bias.contiguous()
    if rotation is not None:
        check_rotation_of("rotation", rotation, x.shape[1], x.device)
        check_small("rotation", rotation)
    return gemm(Operands(x, codes, scales, bias, rotation), n, checked_bits(bits))


@linear_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, n: int, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], n)


@torch.library.custom_op("mxfp4_mm::linear_backward", mutates_args=())
def linear_backward_op(grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The gradient of x. As an operator, it keeps a compiler from saving the dequantized weights of every layer."""
    check_dtype("grad", grad, ACTIVATION_DTYPES)
    check_shuffled(("codes", "scales"), codes, scales, grad.shape[-1], 2 * codes.shape[-1], grad.device)
    with torch.autocast(grad.device.type, enabled=False):
        return times_weight(grad, codes, scales)


@linear_backward_op.register_fake
def _(grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return grad.new_empty(grad.shape[0], 2 * codes.shape[1])


def remember_weights(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, codes, scales, *_, rotation = inputs
    ctx.save_for_backward(codes, scales, rotation, x if rotation is not None and rotation.requires_grad else None)


def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The rounding of x passes its gradient straight through."""
    (codes, scales, rotation, x), (for_x, _, _, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = grad_rotation = None
    if for_x or x is not None:
        grad_x = linear_backward_op(grad, codes, scales)
        grad_rotation = None if x is None else rotation_gradient(x, grad_x, rotation)
        grad_x = None if not for_x else grad_x if rotation is None else rotate_op(grad_x, rotation.T)
    found = grad_x, None, None, None, grad.sum(0) if for_bias else None, None, grad_rotation
    return found[: len(ctx.needs_input_grad)]  # torch leaves out a last argument that has its default.


linear_op.register_autograd(backward, setup_context=remember_weights)
