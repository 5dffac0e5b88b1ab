"""What the Gluon kernels for gfx950 share: operands in the lanes where the scaled MFMA wants them.

A lane holds one scale group of one row or column: 16 bytes of codes, and their scale. Tensors have a leading
dimension, `parts`, for the waves that split K: A is [parts, rows, k] and B is [parts, k, columns].
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset


def mfma_layout(size: int, parts: int, across: int, columns: int, bits: int) -> Any:
    """Waves as `parts` of K by `across` N. A word of B's scales spans 32 columns, so those stay in one wave."""
    tiles = 2 if size == 16 and columns >= 32 * across else 1
    shape = [size, size, (512 if bits == 16 else 2048) // size]
    return gl.amd.AMDMFMALayout(4, shape, True, [parts, 1, across], tiles_per_warp=[1, 1, tiles])


@gluon.constexpr_function
def scale_layout(codes: Any, operand: int) -> Any:
    """The layout [parts, rows or columns, groups] that puts each scale in the lane that has its codes."""
    side, k = (1, 2) if operand == 0 else (2, 1)
    registers, lanes, waves, shape = [
        [[basis[0], basis[side], basis[k] // 16] for basis in bases]
        for bases in (codes.reg_bases[4:], codes.lane_bases, codes.warp_bases, [codes.shape])
    ]
    return gl.DistributedLinearLayout(registers, lanes, waves, [], shape[0])


@gluon.constexpr_function
def quantizing_layout(waves: int, k: int, group_lanes: int, transposed: bool) -> Any:
    """For [rows, k] of A. Lanes run the way that A lies in memory, so that a wave reads whole cache lines."""
    width = 32 // group_lanes
    lanes = 4 if transposed else min(64, k // width)
    along = min(waves, k // width // lanes)
    order = [0, 1] if transposed else [1, 0]
    return gl.BlockedLayout([1, width], [64 // lanes, lanes], [waves // along, along], order)


@gluon.jit
def tile_indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def indices_of(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    LAYOUT: tl.constexpr = tile.type.layout
    return tile_indices(tile.shape[0], tile.shape[1], LAYOUT)


@gluon.jit
def axis_index(SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """0 to SIZE along one axis of a three-dimensional layout."""
    LOW: tl.constexpr = 1 if AXIS == 0 else 0
    HIGH: tl.constexpr = 1 if AXIS == 2 else 2
    return gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT))).expand_dims(LOW).expand_dims(HIGH)


@gluon.jit
def k_index(PARTS: tl.constexpr, SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return axis_index(PARTS, 0, LAYOUT) * SIZE + axis_index(SIZE, AXIS, LAYOUT)


@gluon.jit
def in_span(n: tl.tensor, span: tl.tuple) -> tl.tensor:
    """Which columns are the tile's own. The others are neither loaded nor stored."""
    return (n >= span[0]) & (n < span[1])


class Slice(NamedTuple):
    """Where the first slice along K of an operand's tile lies."""

    base: tl.tensor
    offsets: tl.tensor
    inside: tl.tensor
    k: tl.tensor  # of each element
    stride: tl.tensor  # what a step of 32 along K adds to the offsets


@gluon.jit
def load_slice(first: Slice, k0: tl.tensor, END: tl.constexpr, CACHE: tl.constexpr) -> tl.tensor:
    """The slice that starts at k0. It is zero from END on, which is K if a step can overhang that, and else 0."""
    inside = first.inside & (first.k < END - k0) if END else first.inside
    return gl.amd.cdna4.buffer_load(first.base, first.offsets + k0 // 32 * first.stride, inside, cache=CACHE)


@gluon.jit
def b_code_slice(b: tl.tensor, span: tl.tuple, K: tl.constexpr, SHAPE: tl.constexpr, MFMA: tl.constexpr) -> Slice:
    """B's codes [parts, bytes, columns]. The shuffle is the MFMA's lane order: a wave's load is 1 KB without a gap."""
    SIZE: tl.constexpr = b.dtype.element_ty.primitive_bitwidth // 8
    CODES: tl.constexpr = gl.DotOperandLayout(1, MFMA, 16 // SIZE)
    left, n, place = span[0] // 32 * 32, axis_index(SHAPE[2], 2, CODES), k_index(SHAPE[0], SHAPE[1] // SIZE, 1, CODES)
    group = place // (16 // SIZE)
    offsets = (code_offset(left, 0, K) + code_offset(n, 16 * group, K)) // SIZE + place % (16 // SIZE)
    return Slice(b, offsets, in_span(left + n, span), group * 32, 256 // SIZE)


@gluon.jit
def read_parts(lds: gl.shared_memory_descriptor, PARTS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[rows, k] in LDS as [parts, rows, k / parts]."""
    ROWS: tl.constexpr = lds.shape[0]
    SIZE: tl.constexpr = lds.shape[1] // PARTS
    whole = gl.zeros([PARTS, ROWS, SIZE], lds.dtype, LAYOUT).permute(1, 0, 2).reshape(ROWS, PARTS * SIZE)
    parts = lds.load(whole.type.layout).reshape(ROWS, PARTS, SIZE).permute(1, 0, 2)
    return gl.convert_layout(parts, LAYOUT, assert_trivial=True)
