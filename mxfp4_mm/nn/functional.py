"""What `linear` and MXFP4Linear share: check the input, then call the GEMM directly or as a torch operator."""

import math

import torch

from mxfp4_mm.formats.validate import check_dtype, check_tensor
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, autocast, autocast_dtype, needs_operator
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.op import linear_op
from mxfp4_mm.nn.rotation import check_rotation_of, rotate, runs_apart
from mxfp4_mm.runtime.problem import Operands


def shuffled_linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    n: int,
    k: int,
    bias: torch.Tensor | None,
    bits: int,
    rotation: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear`, for weights that `pack` has checked and shuffled."""
    if isinstance(x, torch.Tensor) and (dtype := autocast_dtype(x)) is not None:
        x, bias = autocast(x, dtype), None if bias is None else autocast(bias, dtype)
    check_dtype("x", x, ACTIVATION_DTYPES)
    shape, device = x.shape, x.device
    if not shape or shape[-1] != k:
        raise ValueError(f"the last dimension of x must be the weight's K, {k}, got shape {list(shape)}")
    if device != codes.device:
        raise ValueError(f"x and the weight must be on the same device, got {device} and {codes.device}")
    if bias is not None:
        check_tensor("bias", bias, (x.dtype,), (n,), device)
        bias = bias.contiguous()
    if rotation is not None:
        check_rotation_of("rotation", rotation, k, device)
        if runs_apart(rotation):
            x, rotation = rotate(x, rotation), None

    learns = (bias is not None and bias.requires_grad) or (rotation is not None and rotation.requires_grad)
    if not (((x.requires_grad or learns) and torch.is_grad_enabled()) or needs_operator(x)):
        return gemm(Operands(x if len(shape) == 2 else x.contiguous(), codes, scales, bias, rotation), n, bits)
    *leading, _ = shape
    return linear_op(x.reshape(math.prod(leading), k), codes, scales, n, bias, bits, rotation).view(*leading, n)
