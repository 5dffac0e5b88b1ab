"""Which part of the product a block of the mma.sync kernel has, and how its threads divide a stage's copies."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.ptx import divide


class Tile(NamedTuple):
    row: tl.tensor  # among the tiles
    n0: tl.tensor
    expert: tl.tensor  # -1 if the block has nothing to do
    m: tl.tensor
    tile_rows: tl.tensor  # from the sort


@gluon.jit
def locate_tile(tile_experts: tl.tensor, tile_rows: tl.tensor, m: tl.tensor, n: tl.tensor, PLAN: tl.constexpr) -> Tile:
    """Dense tiles go down first, so that blocks that run together share their weights. Experts' tiles go across."""
    if PLAN.routing == "dense":
        column, row = divide(gl.program_id(0), (m + PLAN.block_m - 1) // PLAN.block_m)
        expert = gl.to_tensor(0)
    else:
        row, column = divide(gl.program_id(0), (n + PLAN.block_n - 1) // PLAN.block_n)
        named = gl.load(tile_experts + row)
        expert = gl.where((named >= 0) & (named < PLAN.experts), named, -1).to(gl.int32)
    return Tile(row, column * PLAN.block_n, expert, m, tile_rows)


@gluon.jit
def product_row(tile: Tile, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The row of the product that a row of the tile is, or -1. For experts that is a pair of a token and a slot."""
    place = tile.row * PLAN.block_m + row
    if PLAN.routing == "dense":
        result = gl.where((row < PLAN.block_m) & (place < tile.m), place, -1)
    elif PLAN.routing == "sorted":
        result = gl.load(tile.tile_rows + place, row < PLAN.block_m, -1)
    else:
        result = gl.where(row == 0, tile.row, -1)
    return result


@gluon.jit
def own_item(thread: tl.tensor, FIRST: tl.constexpr, ACROSS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of item FIRST + thread, in rows of a power of two."""
    return thread // ACROSS + FIRST // ACROSS, thread % ACROSS + FIRST % ACROSS
