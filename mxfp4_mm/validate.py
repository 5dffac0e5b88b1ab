"""Checks of a call's arguments. They read no tensor's values, and build a message only to raise it."""

from typing import Any

import torch

from mxfp4_mm.layouts import shuffled_codes_shape, shuffled_scales_shape

CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def check_dtype(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def check_tensor(
    name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], device: torch.device
) -> None:
    check_dtype(name, tensor, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the same device as the other tensors, {device}, but is on {tensor.device}")


def check_shuffled(
    names: tuple[str, str], codes: torch.Tensor, scales: torch.Tensor, n: int, k: int, device: torch.device
) -> None:
    """The kernels read shuffled weights in place, so a view that would need a copy on every call is refused."""
    check_tensor(names[0], codes, CODE_DTYPES, shuffled_codes_shape(n, k), device)
    check_tensor(names[1], scales, SCALE_DTYPES, shuffled_scales_shape(n, k), device)
    for name, tensor in ((names[0], codes), (names[1], scales)):
        if not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise ValueError(f"{name} must be contiguous and 16-byte aligned: copy it once, outside the call")


def check_task_input(data: Any) -> None:
    """The leaderboard's tuple. B gives the shape and is never read, so it may be on any device."""
    if not isinstance(data, tuple | list):
        raise TypeError(f"data must be the tuple (A, B, B_q, B_shuffle, B_scale_sh), got {type(data).__name__}")
    if len(data) != 5:
        raise ValueError(f"data must be a tuple of length 5, (A, B, B_q, B_shuffle, B_scale_sh), got {len(data)} items")
    a, b, b_q, b_shuffle, b_scale_sh = data
    check_dtype("A", a, (torch.bfloat16,))
    check_dtype("B", b, (torch.bfloat16,))
    if a.ndim != 2:
        raise ValueError(f"A must have 2 dimensions, [M, K], got shape {list(a.shape)}")
    if b.ndim != 2:
        raise ValueError(f"B must have 2 dimensions, [N, K], got shape {list(b.shape)}")
    n, k = b.shape
    if a.shape[1] != k:
        raise ValueError(f"A and B must have the same K, got shapes {list(a.shape)} and {list(b.shape)}")
    if n % 16 or k % 64:
        raise ValueError(f"N must be a multiple of 16 and K of 64, got B of shape [N, K] = [{n}, {k}]")
    device = a.device
    check_shuffled(("B_shuffle", "B_scale_sh"), b_shuffle, b_scale_sh, n, k, device)
    check_tensor("B_q", b_q, CODE_DTYPES, (n, k // 2), device)
