"""Preparing weights: quantize and dequantize."""

import torch

from mxfp4_mm.formats.checkpoint import GROUP_BYTES, plain_pair
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE, from_mxfp4, to_mxfp4
from mxfp4_mm.formats.validate import check_dtype
from mxfp4_mm.nn.parameters import plain

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Rounding takes 16 bytes of temporaries an element, so it is done in slabs.
SLABS, LEAST_SLAB = 24, 2**14


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize floats [..., K] to MXFP4: uint8 codes [..., K/2] and uint8 scales [..., K/32]."""
    check_dtype("x", x, FLOAT_DTYPES)
    if x.ndim == 0 or x.shape[-1] % GROUP_SIZE:
        raise ValueError(f"the last dimension of x, K, must be a multiple of 32, got shape {list(x.shape)}")
    groups = x.detach().unflatten(-1, (x.shape[-1] // GROUP_SIZE, GROUP_SIZE))
    codes = x.new_empty(*groups.shape[:-1], GROUP_SIZE // 2, dtype=torch.uint8)
    scales = x.new_empty(*groups.shape[:-1], 1, dtype=torch.uint8)
    quantize_into(codes, scales, groups, max(x.numel() // SLABS, LEAST_SLAB))
    return codes.flatten(-2), scales.squeeze(-1)


def quantize_into(codes: torch.Tensor, scales: torch.Tensor, groups: torch.Tensor, slab: int) -> None:
    """At most `slab` elements at a time."""
    if groups.numel() <= slab or groups.is_meta:
        codes[...], scales[...] = to_mxfp4(groups)
        return
    rows = slab // groups[0].numel()
    for parts in zip(*(x.split(rows) if rows else x.unbind() for x in (codes, scales, groups)), strict=True):
        quantize_into(parts[0], parts[1], parts[2], slab)


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The float32 values [..., K] of codes [..., K/2] and scales [..., K/32]."""
    codes, scales = plain(codes), plain(scales)
    # Blocks, [..., K/32, 16], are also codes of K = 32 with one more dimension. Only the scales can tell which.
    shape: tuple[int, ...] = getattr(codes, "shape", ())
    in_blocks = len(shape) > 1 and shape[-1] == GROUP_BYTES and getattr(scales, "ndim", 0) != len(shape)
    return from_mxfp4(*plain_pair(codes, scales, rank=max(len(shape) - in_blocks, 1)))
