"""A call as the wgmma kernel sees it, and the routing: which row of A and which weight a row of a tile stands for."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.nvidia.activations import Source
from mxfp4_mm.backends.nvidia.ptx import Sums, Words, divide, in_any_lane, reduce_warp


class Weights(NamedTuple):
    codes: tl.tensor
    scales: tl.tensor


class Work(NamedTuple):
    """What a routing or a scheduling has no use for is None."""

    source: Source
    weights: Weights  # one, or a stack
    bias: tl.tensor
    out: tl.tensor
    scratch: tl.tensor  # counters, prepared A, and stream-K's partial sums. For gathered A, it is A.
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    split_steps: tl.tensor  # stages in one block's part of K
    top_k: tl.tensor
    partials_start: tl.tensor
    experts: tl.tensor  # in the stack
    tile_experts: tl.tensor  # from the sort, as the next two are, or one token's ids
    tile_count: tl.tensor
    tile_rows: tl.tensor


class Place(NamedTuple):
    """A warpgroup's part of a tile, and this thread."""

    tile_row: tl.tensor
    rows: tl.tensor
    n0: tl.tensor
    expert: tl.tensor
    part: tl.tensor  # of K, among the warpgroups that have these columns
    warp: tl.tensor
    lane: tl.tensor


class Doubts(NamedTuple):
    """Whether a warp met weights out of its reach, so that `exact_sums` must replace its sums."""

    certain: tl.tensor
    possible: tl.tensor  # in the usual loop, which took the steps from `first` to `stop` under these bases
    bases: Words
    first: tl.tensor
    stop: tl.tensor


class Product(NamedTuple):
    """A thread's part of a tile."""

    sums: Sums
    factors: Words  # that its two rows of the weights are still to be multiplied by
    doubts: Doubts


@gluon.jit
def parts_of(size: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    return divide(size + PART - 1, PART)[0]


@gluon.jit
def warp_column(place: Place) -> tl.tensor:
    """Of its warpgroup's 64 columns, a warp has the sums of 8 from here, and of the 8 that lie 16 further on."""
    return (place.warp >> 1 & 1) * 32 + (place.warp & 1) * 8


@gluon.jit
def with_spoiled(doubts: Doubts, spoiled: tl.tensor) -> Doubts:
    """If any lane has `spoiled`, the doubts become certain."""
    certain, possible, bases, first, stop = doubts
    return Doubts(certain | in_any_lane(spoiled), possible, bases, first, stop)


@gluon.jit
def whole_product(sums: Sums, doubts: Doubts, spoiled: tl.tensor) -> Product:
    """Of sums that need no factors."""
    return Product(sums, (gl.to_tensor(1.0), gl.to_tensor(1.0)), with_spoiled(doubts, spoiled))


@gluon.jit
def scaled(product: Product) -> Sums:
    """The sums with their factors applied."""
    sums, factors, _ = product
    result: Sums = ()
    for i in gl.static_range(len(sums)):
        result += (sums[i] * factors[i // 2 % 2],)
    return result


@gluon.jit
def result_row(work: Work, tile_row: tl.tensor, row: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Where a row of a tile goes in the result, or -1."""
    place = tile_row * config.block_m + row
    if config.routing == "sorted":
        place = gl.load(work.tile_rows + place)
    elif config.routing == "ids":
        place = gl.where(row == 0, tile_row, -1)
    else:
        place = gl.where(place < work.m, place, -1)
    return place


@gluon.jit
def source_row(work: Work, tile_row: tl.tensor, row: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Which row of A a row of a tile reads, or -1."""
    pair = gl.where(row < config.block_m, result_row(work, tile_row, gl.minimum(row, config.block_m - 1), config), -1)
    return pair if config.routing == "dense" else gl.where(pair >= 0, divide(pair, work.top_k)[0], -1)


@gluon.jit
def rows_in_tile(work: Work, tile_row: tl.tensor, lane: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """A tile's valid rows come first."""
    if config.routing == "ids":
        rows = gl.to_tensor(1)
    elif config.routing == "dense":
        rows = gl.minimum(work.m - tile_row * config.block_m, config.block_m)
    else:
        rows = gl.to_tensor(0)
        for first in gl.static_range(0, config.block_m, 32):
            row = gl.minimum(first + lane, config.block_m - 1)
            rows = gl.where(result_row(work, tile_row, row, config) >= 0, row + 1, rows)
        rows = reduce_warp(rows, "max.s32")
    return rows


@gluon.jit
def expert_weights(work: Work, expert: tl.tensor) -> Weights:
    """A stack may span more than 2 GiB."""
    codes = work.weights.codes + expert.to(gl.int64) * code_offset(work.n + 15 & -16, 0, work.k)
    return Weights(codes, work.weights.scales + expert.to(gl.int64) * scale_offset(work.n + 31 & -32, 0, work.k))
