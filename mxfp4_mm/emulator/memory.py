"""Global memory: the tensors passed to a launch, and those that it finds pointers to."""

import ctypes
import functools
import gc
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


@dataclass(frozen=True, eq=False)
class Region:
    """A tensor's bytes. For each (stride, extent) in `gaps`, outermost first, only `extent` bytes a stride count."""

    name: str
    tensor: torch.Tensor
    address: int
    buffer: Array
    gaps: list[tuple[int, int]]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, address: int) -> "Region":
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
        return cls(
            name, tensor, address, np.frombuffer(memoryview(span.from_address(tensor.data_ptr())), np.uint8), gaps
        )

    @property
    def host(self) -> int:
        return self.tensor.data_ptr()

    def overlaps(self, other: "Region") -> bool:
        return self.host < other.host + other.buffer.size and other.host < self.host + self.buffer.size

    def outside(self, offsets: Array, size: int) -> Array:
        outside = (offsets < 0) | (offsets > self.buffer.size - size)
        for stride, extent in self.gaps:
            offsets = offsets % stride
            outside |= offsets > extent - size
        return outside

    def element(self, offset: int) -> str:
        """The element at a byte offset, like `X[3, 17]`. Past the tensor's bounds, so is the index."""
        rest, index = offset // self.tensor.element_size(), [0] * max(self.tensor.dim(), 1)
        strides = self.tensor.stride() or (1,)
        axes = [axis for axis, size in enumerate(self.tensor.shape) if size > 1 and strides[axis]] or [-1]
        for axis in sorted(axes, key=lambda each: -strides[each]):
            index[axis], rest = divmod(rest, strides[axis] or 1)
        return f"`{self.name}{index}`" + (f" + {rest}" if rest else "")


@dataclass(frozen=True)
class Located:
    """Where `count` accesses of `size` bytes fall: in each part a tensor, which accesses, and their offsets."""

    count: int
    size: int
    parts: list[tuple[Region, Array | slice, Array]]

    @property
    def regions(self) -> list[Region]:
        return [region for region, _, _ in self.parts]

    def read(self) -> Array:
        data = np.empty((self.count, self.size), np.uint8)
        for region, chosen, offsets in self.parts:
            data[chosen] = gather(region.buffer, offsets, self.size)
        return data

    def write(self, data: Array) -> None:
        for region, chosen, offsets in self.parts:
            scatter(region.buffer, offsets, data[chosen])


@dataclass(frozen=True)
class _Overhanging(Located):
    """Words of which only some bytes are a tensor's. The rest read as zero, and must be written as zero."""

    def read(self) -> Array:
        data = np.zeros((self.count, self.size), np.uint8)
        for region, chosen, offsets, inside in self._bytes():
            data[chosen] = np.where(inside, region.buffer[offsets * inside], 0)
        return data

    def write(self, data: Array) -> None:
        for region, chosen, offsets, inside in self._bytes():
            if (changed := ~inside & (data[chosen] != 0)).any():
                raise _out_of_bounds(region, int(offsets[changed.any(1)][0, 0]), self.size, "atomic")
            region.buffer[offsets[inside]] = data[chosen][inside]

    def _bytes(self) -> Iterator[tuple[Region, Array | slice, Array, Array]]:
        for region, chosen, starts in self.parts:
            offsets = starts[:, None] + np.arange(self.size)
            yield region, chosen, offsets, ~region.outside(offsets, 1)


class GlobalMemory:
    def __init__(self) -> None:
        self._regions: list[Region] = []
        self._pointees: dict[int, Region] = {}
        self._is_zero: dict[Region, bool] = {}
        self._written: set[Region] = set()

    def map(self, name: str, tensor: torch.Tensor) -> int:
        """Makes the tensor's elements, but not the gaps between them, accessible. Returns its device address."""
        # Starting just under a multiple of 4 GiB exposes address arithmetic that drops a carry.
        address = ((2 * len(self._regions) + 3) << (_WINDOW_BITS - 1)) - 256 + tensor.data_ptr() % 256
        self._regions.append(Region.of(name, tensor, address))
        return address

    def locate(self, addresses: Array, size: int, verb: str, overhang: bool = False) -> Located:
        """Checks a flat array of addresses. An error's `position` is the index of the first that is out of bounds.

        An atomic on 16 bits is done on the word around them, which with `overhang` may reach out of the tensor.
        """
        parts, kind = [], Located
        for region, chosen in self.regions_of(addresses):
            offsets = addresses[chosen] - (region.address if region else 0)
            outside = region.outside(offsets, size) if region else np.ones(1, bool)
            if overhang and region and region.tensor.element_size() < size == 4 and outside.any():
                outside, kind = np.all(region.outside(offsets[:, None] + np.arange(size), 1), axis=1), _Overhanging
            if not region or outside.any():
                error = _out_of_bounds(region, int(offsets[outside.argmax()]), size, verb)
                error.position = (int(np.arange(addresses.size)[chosen][outside.argmax()]),)
                raise error
            parts.append((region, chosen, offsets))
            if verb != "read" and region not in self._written:
                self._written.add(region)
                self._is_zero |= {each: False for each in self._regions if each.overlaps(region)}
        return kind(addresses.size, size, parts)

    def zeros_between(self, extremes: Array, size: int) -> Region | None:
        """An argument that holds only zeros, if accesses from the first address to the last are all within it.

        Their loads then need no gathering, which is what makes a whole layer of zeros quick to run.
        """
        window = int(extremes[0]) >> _WINDOW_BITS if len(extremes) else 0
        if not 1 <= window <= len(self._regions):
            return None
        region = self._regions[window - 1]
        if region not in self._is_zero:
            self._is_zero[region] = not (region.gaps or region.buffer[:64].any() or region.buffer.max(initial=0))
        return region if self._is_zero[region] and not region.outside(extremes - region.address, size).any() else None

    @property
    def mostly_zeros(self) -> bool:
        """Whether nine tenths of the bytes of the arguments read so far are in those that hold only zeros."""
        sizes = [(region.buffer.size, zero) for region, zero in self._is_zero.items() if region not in self._written]
        return sum(size for size, zero in sizes if zero) > 0.9 * sum(size for size, _ in sizes)

    def element(self, address: int) -> str:
        ((region, _),) = self.regions_of(np.array([address]))
        return region.element(address - region.address) if region else f"{address % 2**64:#x}"

    def regions_of(self, addresses: Array) -> Iterator[tuple[Region | None, Array | slice]]:
        """Sorts addresses by the tensor that they are in or near: an argument, or else one that a pointer leads to."""
        for window, chosen in _classes(addresses >> _WINDOW_BITS):
            if 1 <= window <= len(self._regions):
                yield self._regions[window - 1], chosen
                continue
            starts, tensors = self._live
            indices = np.arange(addresses.size)[chosen]
            for index, among in _classes(np.searchsorted(starts, addresses[indices], "right") - 1):
                near = index >= 0 and addresses[indices[among]].min() - starts[index] < tensors[index].nbytes + 2**20
                yield self._pointee(index) if near else None, indices[among]

    @functools.cached_property
    def _live(self) -> tuple[Array, list[torch.Tensor]]:
        """Every CPU storage of the process, by address. A `data_ptr()` in a table tells no more than that."""
        found: dict[int, torch.Tensor] = {}
        for each in gc.get_objects():
            if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu and each.layout == torch.strided:
                storage = each.untyped_storage()
                if each.is_contiguous() and each.nbytes == storage.nbytes():
                    found[storage.data_ptr()] = each
                elif storage.data_ptr() not in found:
                    found[storage.data_ptr()] = each.as_strided((storage.nbytes() // each.element_size(),), (1,), 0)
        starts = sorted(start for start in found if start)
        return np.array(starts, np.int64), [found[start] for start in starts]

    def _pointee(self, index: int) -> Region:
        if index not in self._pointees:
            tensor = self._live[1][index]
            self._pointees[index] = Region.of(f"*{tensor.data_ptr():#x}", tensor, tensor.data_ptr())
        return self._pointees[index]


def _classes(keys: Array) -> Iterator[tuple[int, Array | slice]]:
    if keys.size and keys.min() == keys.max():
        yield int(keys[0]), slice(None)
    else:
        yield from ((key, keys == key) for key in np.unique(keys).tolist())


def _out_of_bounds(region: Region | None, offset: int, size: int, verb: str) -> OutOfBoundsError:
    if not region:
        return OutOfBoundsError(f"{size}-byte {verb} at {offset % 2**64:#x}, which is in no tensor")
    first = offset + int(region.outside(offset + np.arange(size), 1).argmax())
    return OutOfBoundsError(
        f"{size}-byte {verb} at byte {offset} of `{region.name}` is outside its elements, which span "
        f"{region.buffer.size} bytes{' with gaps' if region.gaps else ''}: it reaches {region.element(first)}, and the "
        f"shape is {list(region.tensor.shape)}"
    )
