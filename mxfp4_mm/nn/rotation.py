"""The rotation of a layer's input: its checks, its torch operator, and the matching change of the weights."""

import math
from typing import Any, TypeGuard

import torch

from mxfp4_mm.backends.common.rotate import rotate_schedule
from mxfp4_mm.formats.validate import check_dtype
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, needs_operator
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.dispatch import Dispatcher, Runner
from mxfp4_mm.runtime.limits import MAX_BYTES

ROTATION_DTYPES = (torch.float32, *ACTIVATION_DTYPES, torch.float64)
SMALL_SIZES, LARGEST_SIZE = (16, 32, 64, 128), 16384


def check_rotation(name: str, rotation: torch.Tensor, k: int) -> None:
    """For an input of k columns. It reads no values."""
    check_dtype(name, rotation, ROTATION_DTYPES)
    size = len(rotation) if rotation.ndim else 0
    if rotation.shape != (size, size) or not (size in SMALL_SIZES or SMALL_SIZES[-1] < size <= LARGEST_SIZE):
        sizes = f"16, 32, 64, or from 128 to {LARGEST_SIZE}"
        raise ValueError(f"{name} must be [n, n], with n being {sizes}, got shape {list(rotation.shape)}")
    if k % size:
        raise ValueError(f"{name} is {size} x {size}, which does not divide the input's {k} columns into blocks")


def own_rotation(name: str, rotation: torch.Tensor, k: int, device: torch.device) -> torch.Tensor:
    """The float32 copy that a layer on this device keeps. One on the meta device leaves it where it is."""
    check_rotation(name, rotation, k)
    device = rotation.device if device.type == "meta" or rotation.is_meta else device
    copy = rotation.detach().to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    if not (copy.is_meta or copy.isfinite().all()):
        raise ValueError(f"{name} holds a NaN or an Inf")
    return copy


def times_blocks(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Each block of a row times the matrix, in float32."""
    return (rows.float().unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def rotated_weight(weight: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """The float32 weight [..., K] that gives the same product with an input that is rotated."""
    if weight.is_meta:
        return weight
    inverse, singular = torch.linalg.inv_ex(rotation.double())
    if singular or inverse.norm() * rotation.norm() > 1e4 * len(rotation):
        raise ValueError("rotation is singular or nearly so, and no weights can undo it")
    with torch.autocast(weight.device.type, enabled=False):
        return times_blocks(weight.detach(), inverse.T.float())


def rotation_runner(
    dispatcher: Dispatcher,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    size: int,
    device: torch.device,
    aligned: tuple[bool, bool] = (True, True),
) -> Runner:
    count = math.prod(shape)
    types = ("x", (dtype, aligned[0], 2 * count > MAX_BYTES)), ("rotation", (torch.float32, aligned[1]))
    return dispatcher.pass_runner(rotate_schedule, (count // size, size), types, shape, dtype, device, active_driver())


def run_rotation(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    x, rotation = x.contiguous(), rotation.float().contiguous()
    aligned = x.data_ptr() % 16 == 0, rotation.data_ptr() % 16 == 0
    return rotation_runner(gemm, x.shape, x.dtype, len(rotation), x.device, aligned)((x, rotation))


def check_rotation_of(name: str, rotation: torch.Tensor, k: int, device: torch.device) -> None:
    """For a call whose x is on this device."""
    check_rotation(name, rotation, k)
    if rotation.device != device:
        raise ValueError(f"{name} must be on the same device as x, {device}, but is on {rotation.device}")


def check_operands(x: torch.Tensor, rotation: torch.Tensor) -> None:
    check_dtype("x", x, ACTIVATION_DTYPES)
    check_rotation_of("rotation", rotation, x.shape[-1], x.device)


def runs_apart(rotation: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    """Whether it is too large for the GEMMs' own launches, and so goes through `rotate`."""
    return rotation is not None and rotation.shape[0] > SMALL_SIZES[-1]


def check_small(name: str, rotation: torch.Tensor | None) -> None:
    if runs_apart(rotation):
        raise ValueError(f"this operator's {name} is at most 128 x 128, got shape {list(rotation.shape)}")


def rotation_gradient(x: torch.Tensor, grad: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """`grad` is that of the rotated x."""
    blocks = -1, len(rotation)
    return (x.reshape(blocks).float().T @ grad.reshape(blocks).float()).to(rotation.dtype)


@torch.library.custom_op("mxfp4_mm::rotate", mutates_args=())
def rotate_op(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """A saved graph can pass it anything, so it checks its arguments itself."""
    check_operands(x, rotation)
    return run_rotation(x, rotation)


@rotate_op.register_fake
def _(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


def remember_operands(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    x, rotation = inputs
    ctx.save_for_backward(x if rotation.requires_grad else None, rotation)


def rotate_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    (x, rotation), (for_x, for_rotation) = ctx.saved_tensors, ctx.needs_input_grad
    return rotate_op(grad, rotation.T) if for_x else None, rotation_gradient(
        x, grad, rotation
    ) if for_rotation else None


rotate_op.register_autograd(rotate_backward, setup_context=remember_operands)


def rotate(x: torch.Tensor, rotation: torch.Tensor | None) -> torch.Tensor:
    """Each block of n columns times `rotation` [n, n], as in float32, and cast back to x's dtype."""
    if rotation is None:
        return x
    check_operands(x, rotation)
    wants_grad = (x.requires_grad or rotation.requires_grad) and torch.is_grad_enabled()
    return rotate_op(x, rotation) if wants_grad or needs_operator(x) else run_rotation(x, rotation)
