"""The GEMM as a torch operator, for torch.compile, torch.export and autograd."""

from typing import Any

import torch

from mxfp4_mm.formats.validate import check_dtype, check_shuffled, check_tensor
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, checked_bits
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands


@torch.library.custom_op("mxfp4_mm::linear", mutates_args=())
def linear_op(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, n: int, bias: torch.Tensor | None, bits: int
) -> torch.Tensor:
    """x [M, K] times shuffled weights. A saved graph can pass it anything, so it checks its arguments itself."""
    check_dtype("x", x, ACTIVATION_DTYPES)
    if x.ndim != 2 or x.shape[1] % 32:
        raise ValueError(f"x must be [M, K] with K a multiple of 32, got shape {list(x.shape)}")
    check_shuffled(("codes", "scales"), codes, scales, n, x.shape[1], x.device)
    if bias is not None:
        check_tensor("bias", bias, (x.dtype,), (n,), x.device)
        bias = bias.contiguous()
    return gemm(Operands(x, codes, scales, bias), n, checked_bits(bits))


@linear_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, n: int, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], n)


# torch.compile traces the backward pass along with the forward one. As an operator, the refusal waits until it is run.
@torch.library.custom_op("mxfp4_mm::refuse_backward", mutates_args=())
def refuse_backward(grad: torch.Tensor, shape: list[int]) -> torch.Tensor:
    raise RuntimeError("mxfp4_mm is for inference and has no backward pass: detach its input or its output")


@refuse_backward.register_fake
def _(grad: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return grad.new_empty(shape)


def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shapes = [getattr(argument, "shape", None) for argument in inputs]


def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = zip(ctx.needs_input_grad, ctx.shapes, strict=True)
    return tuple(refuse_backward(grad, shape) if needed else None for needed, shape in wanted)


linear_op.register_autograd(backward, setup_context=remember_shapes)
