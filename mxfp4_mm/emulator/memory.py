"""Global memory: the tensors passed to a launch, and nothing else."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from .errors import OutOfBoundsError
from .registers import Array

# Each tensor is mapped in the middle of a window of its own, so that an overrun cannot land in a neighbour.
_WINDOW_BITS = 39


def _runs(buffer: Array, size: int) -> Array:
    """Every run of `size` bytes as one element, so that a lane's access is one copy however it is aligned."""
    return np.ndarray((max(buffer.size - size + 1, 0),), f"V{size}", buffer, strides=(1,))


def gather(buffer: Array, offsets: Array, size: int) -> Array:
    return _runs(buffer, size)[offsets.ravel()].view(np.uint8).reshape(*offsets.shape, size)


def scatter(buffer: Array, offsets: Array, data: Array) -> None:
    size = data.shape[-1]
    _runs(buffer, size)[offsets.ravel()] = np.ascontiguousarray(data).view(f"V{size}").ravel()


@dataclass(frozen=True)
class _Region:
    """A tensor's bytes. For each (stride, extent) in `gaps`, outermost first, only `extent` bytes a stride count."""

    name: str
    address: int
    buffer: Array
    gaps: list[tuple[int, int]]

    def outside(self, offsets: Array, size: int) -> Array:
        outside = (offsets < 0) | (offsets > self.buffer.size - size)
        for stride, extent in self.gaps:
            offsets = offsets % stride
            outside |= offsets > extent - size
        return outside


class GlobalMemory:
    def __init__(self) -> None:
        self._regions: list[_Region] = []

    def map(self, name: str, tensor: torch.Tensor) -> int:
        """Makes the tensor's elements, but not the gaps between them, accessible. Returns its device address."""
        item = extent = tensor.element_size()
        gaps: list[tuple[int, int]] = []
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride > 0:
                if stride * item > extent or (gaps and stride * item == extent):
                    gaps.insert(0, (stride * item, extent))
                elif gaps and stride * item % gaps[0][0]:
                    gaps.clear()  # Interleaved dimensions fill each other's gaps.
                extent += (size - 1) * stride * item
        span = ctypes.c_uint8 * (extent if tensor.numel() else 0)
        buffer = np.frombuffer(memoryview(span.from_address(tensor.data_ptr())), np.uint8)
        # Starting just under a multiple of 4 GiB exposes address arithmetic that drops a carry.
        address = ((2 * len(self._regions) + 3) << (_WINDOW_BITS - 1)) - 256 + tensor.data_ptr() % 256
        self._regions.append(_Region(name, address, buffer, gaps))
        return address

    def read(self, addresses: Array, size: int) -> Array:
        """The `size` bytes at each of a flat array of addresses."""
        data = np.empty((addresses.size, size), np.uint8)
        for buffer, chosen, offsets in self._resolve(addresses, size, "read"):
            data[chosen] = gather(buffer, offsets, size)
        return data

    def write(self, addresses: Array, data: Array) -> None:
        for buffer, chosen, offsets in self._resolve(addresses, data.shape[-1], "write"):
            scatter(buffer, offsets, data[chosen])

    def _resolve(self, addresses: Array, size: int, verb: str) -> Iterator[tuple[Array, Array | slice, Array]]:
        if not addresses.size:
            return
        windows = addresses >> _WINDOW_BITS
        single = windows.min() == windows.max()
        for window in windows[:1] if single else np.unique(windows):
            chosen = slice(None) if single else windows == window
            if not 1 <= window <= len(self._regions):
                address = int(addresses[chosen][0]) % 2**64
                raise OutOfBoundsError(f"{size}-byte {verb} at {address:#x}, which is in none of the tensors passed")
            region = self._regions[window - 1]
            offsets = addresses[chosen] - region.address
            if (outside := region.outside(offsets, size)).any():
                raise OutOfBoundsError(
                    f"{size}-byte {verb} at byte {offsets[outside][0]} of `{region.name}` is outside its elements, "
                    f"which span {region.buffer.size} bytes{' with gaps' if region.gaps else ''}"
                )
            yield region.buffer, chosen, offsets
