"""Which tiles a block of the wgmma kernel takes: those of one weight, or of the experts that a call names."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.hopper.ptx import divide, reduce_warp, special_register

BAND = gl.constexpr(4)  # Tiles run down this many rows of tiles first, so that a wave's operands stay in L2.


class Work(NamedTuple):
    """No size is compiled in, so one variant serves every layer of a model."""

    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    split_steps: tl.tensor  # stages in one block's part of K
    top_k: tl.tensor
    partials_start: tl.tensor  # Under stream-K, the blocks' partial sums follow prepared A.
    experts: tl.tensor  # Only for one token, whose pairs are not sorted: each is a tile of one row.
    tile_experts: tl.tensor  # or that token's ids, or None for one weight
    tile_count: tl.tensor  # These two come from a sort.
    tile_rows: tl.tensor


class Share(NamedTuple):
    """Under stream-K, the steps of the last tiles are counted through, and each block has a range of them."""

    whole: tl.tensor  # tiles before those
    size: tl.tensor  # of a full range
    begin: tl.tensor
    end: tl.tensor


@gluon.jit
def parts_of(size: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    return divide(size + PART - 1, PART)[0]


@gluon.jit
def count_tiles(work: Work, TILE: tl.constexpr) -> tl.tensor:
    if work.tile_count is None:
        down = parts_of(work.m, TILE.block_m) if work.experts is None else work.m
    else:
        down = gl.load(work.tile_count)
    return down * parts_of(work.n, TILE.block_n)


@gluon.jit
def own_share(tiles: tl.tensor, work: Work) -> Share:
    """The last full wave is shared too. So with more tiles than blocks, at most two blocks share a tile."""
    blocks = special_register("%nctaid.x")
    whole = gl.maximum(divide(tiles, blocks)[0] - 1, 0) * blocks
    steps = (tiles - whole) * work.split_steps
    size = gl.maximum(divide(steps + blocks - 1, blocks)[0], 1)
    begin = gl.minimum(special_register("%ctaid.x") * size, steps)
    return Share(whole, size, begin, gl.minimum(begin + size, steps))


@gluon.jit
def tile_range(tiles: tl.tensor, work: Work, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This cluster's first turn, the end of its turns, and the number of clusters, which is their stride."""
    start, clusters = special_register("%ctaid.x") // TILE.split_k, special_register("%nctaid.x") // TILE.split_k
    if TILE.partial_bytes:
        whole, _, begin, end = own_share(tiles, work)
        touched = divide(end + work.split_steps - 1, work.split_steps)[0] - divide(begin, work.split_steps)[0]
        tiles = whole + touched * clusters
    return start, tiles, clusters


@gluon.jit
def tile_and_steps(
    turn: tl.tensor, tiles: tl.tensor, work: Work, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A turn is the tile of that index, but those after the whole tiles go backwards through the block's share."""
    index = turn
    first, stop = step_range(work, TILE)
    if TILE.partial_bytes:
        whole, _, begin, end = own_share(tiles, work)
        if turn >= whole:
            own = divide(end + stop - 1, stop)[0] - 1 - divide(turn - whole, special_register("%nctaid.x"))[0]
            index = gl.maximum(whole + own, 0)
            first, stop = gl.maximum(begin - own * stop, 0), gl.minimum(end - own * stop, stop)
    return index, first, stop


@gluon.jit
def locate_tile(index: tl.tensor, work: Work, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row of tiles, the first column and the expert."""
    across = parts_of(work.n, TILE.block_n)
    if work.tile_experts is None:
        row, column, expert = gl.to_tensor(0), index, gl.to_tensor(0)
        # Under stream-K, a block would read a column's weights twice in turn. This way, two blocks read them at once.
        if TILE.partial_bytes and (work.m <= 2 * TILE.block_m) & (across < special_register("%nctaid.x")):
            row, column = divide(index, across)
        elif work.m > TILE.block_m:
            band, place = divide(index, BAND * across)
            column, row = divide(place, gl.minimum(parts_of(work.m, TILE.block_m) - band * BAND, BAND))
            row += band * BAND
    else:
        row, column = divide(index, across)
        expert = gl.load(work.tile_experts + row)
        if work.experts is not None:  # An id that names no expert gets columns past the end, where nothing is read.
            known = (expert >= 0) & (expert < work.experts)
            column, expert = gl.where(known, column, across), gl.where(known, expert, 0).to(gl.int32)
    return row, column * TILE.block_n, expert


@gluon.jit
def step_range(work: Work, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This block's part of K, which may be empty."""
    if TILE.split_k > 1:
        first = special_register("%cluster_ctarank") * work.split_steps
        span = first, gl.minimum(first + work.split_steps, parts_of(work.k, TILE.stage_k))
    else:
        span = gl.to_tensor(0), work.split_steps
    return span


@gluon.jit
def result_row(work: Work, tile_row: tl.tensor, row: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Where a row of a tile goes in the result, or -1."""
    place = tile_row * TILE.block_m + row
    if work.tile_count is not None:
        place = gl.load(work.tile_rows + place)
    elif work.experts is not None:
        place = gl.where(row == 0, tile_row, -1)
    else:
        place = gl.where(place < work.m, place, -1)
    return place


@gluon.jit
def source_row(work: Work, tile_row: tl.tensor, row: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Which row of A a row of a tile reads, or -1."""
    pair = gl.where(row < TILE.block_m, result_row(work, tile_row, gl.minimum(row, TILE.block_m - 1), TILE), -1)
    return pair if work.tile_experts is None else gl.where(pair >= 0, divide(pair, work.top_k)[0], -1)


@gluon.jit
def rows_in_tile(work: Work, tile_row: tl.tensor, lane: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A tile's valid rows come first."""
    if work.experts is not None:
        rows = gl.to_tensor(1)
    elif work.tile_count is None:
        rows = gl.minimum(work.m - tile_row * TILE.block_m, TILE.block_m)
    else:
        rows = gl.to_tensor(0)
        for first in gl.static_range(0, TILE.block_m, 32):
            row = gl.minimum(first + lane, TILE.block_m - 1)
            rows = gl.where(result_row(work, tile_row, row, TILE) >= 0, row + 1, rows)
        rows = reduce_warp(rows, "max.s32")
    return rows


@gluon.jit
def expert_weights(weights: tl.tuple, expert: tl.tensor, work: Work) -> tuple[tl.tensor, tl.tensor]:
    """A stack may span more than 2 GiB."""
    b, scales = weights
    b += expert.to(gl.int64) * code_offset(work.n + 15 & -16, 0, work.k)
    return b, scales + expert.to(gl.int64) * scale_offset(work.n + 31 & -32, 0, work.k)
