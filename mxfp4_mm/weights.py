"""PackedWeight, which pickles know by this module's name, and the functions that make one and multiply by it."""

from dataclasses import dataclass, replace

import torch

from mxfp4_mm.formats.checkpoint import plain_pair
from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.nn.activations import ACTIVATION_BITS, checked_bits
from mxfp4_mm.nn.functional import shuffled_linear
from mxfp4_mm.nn.parameters import plain


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PackedWeight:
    """A weight [N, K] in the kernels' layout, which may change between versions. Only `pack` makes one."""

    _codes: torch.Tensor
    _scales: torch.Tensor
    shape: tuple[int, int]

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """The same weight on another device."""
        return replace(self, _codes=self._codes.to(device=device), _scales=self._scales.to(device=device))

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, device='{self._codes.device}')"


def pack(codes: torch.Tensor, scales: torch.Tensor) -> PackedWeight:
    """Shuffle and pad codes [N, K/2] and scales [N, K/32] for `linear`. The result shares no memory with them."""
    codes, scales = plain_pair(plain(codes), plain(scales), rank=2)
    shape = (codes.shape[0], 2 * codes.shape[1])
    return PackedWeight(_codes=shuffle_codes(codes), _scales=shuffle_scales(scales), shape=shape)


def linear(
    x: torch.Tensor,
    packed: PackedWeight,
    bias: torch.Tensor | None = None,
    *,
    activation_bits: int = 16,
    rotation: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, with x left at 16 bits or rounded to 8 or 4: [..., K] to a new [..., N].

    With a `rotation` [n, n], each block of n inputs is first multiplied by it.
    """
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must be the result of mxfp4_mm.pack(codes, scales), got {type(packed).__name__}")
    if type(activation_bits) is not int or activation_bits not in ACTIVATION_BITS:
        activation_bits = checked_bits(activation_bits)
    n, k = packed.shape
    return shuffled_linear(x, packed._codes, packed._scales, n, k, bias, activation_bits, rotation)
