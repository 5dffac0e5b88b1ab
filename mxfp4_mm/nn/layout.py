"""Layout: how a checkpoint's codes or scales become the bytes that the kernels read, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxfp4_mm.formats.checkpoint import GROUP_BYTES, plain_codes, plain_scales
from mxfp4_mm.formats.layouts import (
    shuffle_codes,
    shuffle_scales,
    shuffled_codes_shape,
    shuffled_scales_shape,
    unshuffle_codes,
    unshuffle_scales,
)
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.runtime.schedule import ceil_div

SLABS = 8  # Shuffling takes up to three temporaries, so it is done in parts.


def interleave(halves: torch.Tensor) -> torch.Tensor:
    """[E, 2I, ...], from all of g and then all of u to a row of each in turn."""
    return halves.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


class Layout(NamedTuple):
    """For codes [N, K/2] or scales [N, K/32], or for a stack of them, [E, N, K/32, 16] or [E, N, K/32].

    A stack's N is a multiple of 32, so it shuffles as one matrix of E * N rows, with no padding between experts.
    """

    scales: bool
    halves: bool = False  # The rows are all of g and then all of u. To apply the gate in a tile, kernels pair them.

    def checked(self, name: str, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Any form of a checkpoint's tensor as uint8 of this shape, or an error that names it."""
        if self.scales:
            return plain_scales(name, tensor, (*shape[:-1], shape[-1] * GROUP_BYTES))
        flat = tuple(shape) if len(shape) == 2 else self.packed_shape(shape)
        codes = plain_codes(name, tensor, rank=len(flat))
        if codes.shape != flat:
            in_blocks = "" if len(shape) == 2 else f" or {list(shape)}"
            raise ValueError(f"{name} must have shape {list(flat)}{in_blocks}, got {list(tensor.shape)}")
        return codes if len(shape) == 2 else codes.unflatten(-1, shape[2:])

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if len(shape) == 2:
            n, width = shape
            return shuffled_scales_shape(n, GROUP_SIZE * width) if self.scales else shuffled_codes_shape(n, 2 * width)
        experts, n, groups = shape[:3]
        return experts, n, shuffled_scales_shape(n, GROUP_SIZE * groups)[1] if self.scales else groups * GROUP_BYTES

    def shuffle(self, part: torch.Tensor) -> torch.Tensor:
        """Some of the first dimension: a multiple of 256 rows or the last rows, or any number of experts."""
        shuffle = shuffle_scales if self.scales else shuffle_codes
        if part.ndim == 2:
            return shuffle(part)
        rows = (interleave(part) if self.halves else part).flatten(0, 1).flatten(1)
        return shuffle(rows)[: len(rows)].unflatten(0, part.shape[:2])

    def shuffle_into(self, packed: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        if packed.numel() and not packed.is_meta:
            unit = 256 if source.ndim == 2 else 1
            step = ceil_div(len(source), SLABS * unit) * unit
            for start in range(0, len(source), step):
                packed[start : start + step] = self.shuffle(source[start : start + step].to(packed.device))
        return packed

    def pack(self, source: torch.Tensor) -> torch.Tensor:
        return self.shuffle_into(source.new_empty(self.packed_shape(source.shape)), source)

    def unshuffle(self, packed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """The plain bytes, perhaps as a view."""
        rows, n = packed.flatten(0, -2), shape[0] if len(shape) == 2 else shape[0] * shape[1]
        result = unshuffle_scales(rows, n, GROUP_SIZE * shape[-1]) if self.scales else unshuffle_codes(rows, n)
        result = result.view(shape)
        return result.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if self.halves else result
