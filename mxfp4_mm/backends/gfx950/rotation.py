"""Rotates a tile of A on the bfloat16 MFMA, where it is about to be rounded.

A row of the MFMA is a block of inputs. Two lanes hold a group, 16 neighbours each, both before and after. So up to a
size of 32, a tile that is loaded in the MFMA's order goes on to the convert without passing through LDS.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.groups import bfloat16_parts
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.lanes import tile_indices

LARGEST_IN_GEMM = 32  # A larger rotation would not fit in a GEMM's registers.


@gluon.constexpr_function
def rotating_mfma(size: int, waves: int) -> Any:
    """A wave takes 32 columns of the rotation, as more would not fit in its registers."""
    across = max(1, size // 32)
    return gl.amd.AMDMFMALayout(4, [32, 32, 16], True, [waves // across, across])


@gluon.constexpr_function
def rotating_layout(waves: int, rows: int, k: int, size: int, otherwise: Any) -> Any:
    """In which to load [rows, k] of A: the MFMA's order, unless there is no rotation or waves share their blocks."""
    if not 0 < size <= 32:
        return otherwise
    steps = [1 << bit for bit in range((rows * k).bit_length() - 1)]  # through the tile, row by row
    warp_bits = waves.bit_length() - 1
    registers, lanes, warps = (
        [list(divmod(step % (rows * k), k)) for step in bases]
        for bases in (
            steps[:4] + steps[10 + warp_bits :],
            [*steps[5:10], 16],
            [1024 << bit for bit in range(warp_bits)],
        )
    )
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, k])


@gluon.jit
def load_rotation(rotation: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """With its columns in the order that leaves a lane's sums side by side. A size of 16 goes twice on a diagonal."""
    loaded: tl.tuple = ()
    if SIZE:
        WIDTH: tl.constexpr = max(32, SIZE)
        k, j = tile_indices(WIDTH, WIDTH, gl.DotOperandLayout(1, rotating_mfma(SIZE, gl.num_warps()), 16))
        column = (j & ~28) + (j & 24) // 2 + (j & 4) * 4
        inside = k // 16 == column // 16 if SIZE == 16 else None
        loaded = (gl.amd.cdna4.buffer_load(rotation, k % SIZE * SIZE + column % SIZE, inside),)
    return loaded


@gluon.jit
def rotation_terms(loaded: tl.tuple) -> tl.tuple:
    """The three bfloat16 that sum to each float32, or nothing. This waits for the load, so issue the others first."""
    if len(loaded):
        matrix = asm_fence(loaded[0])
        high = matrix.to(gl.bfloat16)
        loaded = (high,) + bfloat16_parts(matrix - high.to(gl.float32))  # noqa: RUF005
    return loaded


@gluon.jit
def rotate_tile(tile: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """A tile of whole blocks, rotated and cast back to its dtype. With no terms, it is the tile itself."""
    if len(terms):
        high, middle, low = terms
        WIDTH: tl.constexpr = high.shape[0]
        BLOCKS: tl.constexpr = tile.numel // WIDTH
        MFMA: tl.constexpr = rotating_mfma(WIDTH, gl.num_warps())
        x = gl.convert_layout(tile.reshape(BLOCKS, WIDTH), gl.DotOperandLayout(0, MFMA, 16))
        acc = gl.zeros([BLOCKS, WIDTH], gl.float32, MFMA)
        if x.dtype == gl.float16:
            x, rest = bfloat16_parts(x)
            acc = gl.amd.cdna4.mfma(rest, high, gl.amd.cdna4.mfma(rest, middle, acc))
        acc = gl.amd.cdna4.mfma(x, high, gl.amd.cdna4.mfma(x, middle, gl.amd.cdna4.mfma(x, low, acc)))
        tile = acc.to(tile.dtype).reshape(tile.numel // 32, 4, 2, 4).permute(0, 2, 1, 3).reshape(tile.shape)
    return tile
