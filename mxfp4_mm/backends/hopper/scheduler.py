"""Which tiles a block of the wgmma kernel takes. The producer and each consumer step through them alike:

scheduler = start_scheduler(...)
while has_tile(scheduler):
    tile, steps = current_tile(scheduler, ...)
    scheduler = advance(scheduler, next_turn(scheduler, ...))
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import CLAIM_SLOTS, PRODUCER_BARRIER
from mxfp4_mm.backends.hopper.work import Work, parts_of
from mxfp4_mm.backends.nvidia.ptx import (
    barrier_sync,
    count_up,
    divide,
    from_lane,
    load_acquire,
    load_shared,
    special_register,
    store_words,
)

BAND = gl.constexpr(4)  # Tiles run down this many rows of tiles first, so that a wave's operands stay in L2.


class Scheduler(NamedTuple):
    """A turn is the tile of that index, but stream-K's last turns go backwards through the block's Share."""

    tiles: tl.tensor
    turn: tl.tensor
    turns: tl.tensor  # where they end
    stride: tl.tensor  # the number of clusters
    done: tl.tensor  # by this block


class Tile(NamedTuple):
    row: tl.tensor  # among the rows of tiles
    n0: tl.tensor
    expert: tl.tensor


class Steps(NamedTuple):
    """A range of K, in stages. It may be empty."""

    first: tl.tensor
    stop: tl.tensor


class Share(NamedTuple):
    """Under stream-K, the steps of the last tiles are counted through, and each block has a range of them."""

    whole: tl.tensor  # tiles before those
    size: tl.tensor  # of a full range
    begin: tl.tensor
    end: tl.tensor


@gluon.jit
def count_tiles(work: Work, config: tl.constexpr) -> tl.tensor:
    if config.routing == "sorted":
        # This may come before the GEMM's own griddepcontrol.wait. But the launch after the sort lets no other start
        # until its own wait has seen the sort end, and after an acquire no load can meet a line that L1 held before.
        down = load_acquire(work.tile_count)
    else:
        down = parts_of(work.m, config.block_m) if config.routing == "dense" else work.m
    return down * parts_of(work.n, config.block_n)


@gluon.jit
def own_share(tiles: tl.tensor, work: Work, config: tl.constexpr) -> Share:
    """The last full wave is shared too. So with more tiles than blocks, at most two blocks share a tile."""
    blocks = special_register("%nctaid.x")
    whole = gl.maximum(divide(tiles, blocks)[0] - 1, 0) * blocks
    steps = (tiles - whole) * work.split_steps
    size = gl.maximum(divide(steps + blocks - 1, blocks)[0], 1) + config.step_unit - 1 & -config.step_unit
    begin = gl.minimum(special_register("%ctaid.x") * size, steps)
    return Share(whole, size, begin, gl.minimum(begin + size, steps))


@gluon.jit
def start_scheduler(work: Work, config: tl.constexpr) -> Scheduler:
    tiles = count_tiles(work, config)
    turn, clusters = special_register("%ctaid.x") // config.split_k, special_register("%nctaid.x") // config.split_k
    turns = tiles
    if config.scheduling == "stream_k":
        whole, _, begin, end = own_share(tiles, work, config)
        touched = divide(end + work.split_steps - 1, work.split_steps)[0] - divide(begin, work.split_steps)[0]
        turns = whole + touched * clusters
    return Scheduler(tiles, turn, turns, clusters, gl.to_tensor(0))


@gluon.jit
def has_tile(scheduler: Scheduler) -> tl.tensor:
    return scheduler.turn < scheduler.turns


@gluon.jit
def block_steps(work: Work, config: tl.constexpr) -> Steps:
    """This block's part of K."""
    if config.split_k > 1:
        first = special_register("%cluster_ctarank") * work.split_steps
        steps = Steps(first, gl.minimum(first + work.split_steps, parts_of(work.k, config.stage_k)))
    else:
        steps = Steps(gl.to_tensor(0), work.split_steps)
    return steps


@gluon.jit
def part_length(steps: Steps, config: tl.constexpr) -> tl.tensor:
    """The most of a tile's steps that one of its interleaved warpgroups takes."""
    length = gl.maximum(steps.stop - steps.first, 0)
    return (
        length if config.interleave == 1 else parts_of(length, config.interleave * config.step_unit) * config.step_unit
    )


@gluon.jit
def part_steps(steps: Steps, part: tl.tensor, config: tl.constexpr) -> Steps:
    first, stop = steps
    if config.interleave > 1:
        first += part * part_length(steps, config)
        stop = gl.maximum(gl.minimum(first + part_length(steps, config), stop), first)
    return Steps(first, stop)


@gluon.jit
def ordered_step(steps: Steps, position: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The step that is sent at a position from `steps.first` on: one of each part in turn. It may lie past the end."""
    if config.interleave > 1:
        within, part = divide(position - steps.first, config.interleave)
        position = steps.first + part * part_length(steps, config) + within
    return position


@gluon.jit
def last_position(steps: Steps, config: tl.constexpr) -> tl.tensor:
    """One past it."""
    return steps.stop if config.interleave == 1 else steps.first + config.interleave * part_length(steps, config)


@gluon.jit
def index_and_steps(turn: tl.tensor, tiles: tl.tensor, work: Work, config: tl.constexpr) -> tuple[tl.tensor, Steps]:
    index = turn
    first, stop = block_steps(work, config)
    if config.scheduling == "stream_k":
        whole, _, begin, end = own_share(tiles, work, config)
        if index >= whole:
            own = divide(end + stop - 1, stop)[0] - 1 - divide(index - whole, special_register("%nctaid.x"))[0]
            index = gl.maximum(whole + own, 0)
            first, stop = gl.maximum(begin - own * stop, 0), gl.minimum(end - own * stop, stop)
        if config.step_unit > 1:  # A tile's steps were rounded up.
            stop = gl.minimum(stop, parts_of(work.k, config.stage_k))
    return index, Steps(first, stop)


@gluon.jit
def locate_tile(index: tl.tensor, work: Work, config: tl.constexpr) -> Tile:
    across = parts_of(work.n, config.block_n)
    if config.routing == "dense":
        row, column, expert = gl.to_tensor(0), index, gl.to_tensor(0)
        # Under stream-K, a block would read a column's weights twice in turn. This way, two blocks read them at once.
        if config.scheduling == "stream_k" and (work.m <= 2 * config.block_m) & (
            across < special_register("%nctaid.x")
        ):
            row, column = divide(index, across)
        elif work.m > config.block_m:
            band, place = divide(index, BAND * across)
            column, row = divide(place, gl.minimum(parts_of(work.m, config.block_m) - band * BAND, BAND))
            row += band * BAND
    else:
        row, column = divide(index, across)
        expert = gl.load(work.tile_experts + row)
        if config.routing == "ids":  # An id that names no expert gets columns past the end, where nothing is read.
            known = (expert >= 0) & (expert < work.experts)
            column, expert = gl.where(known, column, across), gl.where(known, expert, 0).to(gl.int32)
    return Tile(row, column * config.block_n, expert)


@gluon.jit
def current_tile(scheduler: Scheduler, work: Work, config: tl.constexpr) -> tuple[Tile, Steps]:
    index, steps = index_and_steps(scheduler.turn, scheduler.tiles, work, config)
    return locate_tile(index, work, config), steps


@gluon.jit
def claim_slot(scheduler: Scheduler, shared: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return shared + config.smem.claims + 4 * (scheduler.done & CLAIM_SLOTS - 1)


@gluon.jit
def claim_tile(work: Work) -> tl.tensor:
    """For the producer under dynamic scheduling: a turn, less the stride. Only its first thread gets that."""
    return count_up(work.scratch, special_register("%tid.x") & 127)


@gluon.jit
def publish_claim(scheduler: Scheduler, claim: tl.tensor, shared: tl.tensor, config: tl.constexpr) -> None:
    """Before the present tile's last stage is filled, so that a consumer that has seen that stage sees the claim."""
    if special_register("%tid.x") & 127 == 0:
        store_words(claim_slot(scheduler, shared, config), (claim,))
    barrier_sync(PRODUCER_BARRIER, 128)


@gluon.jit
def next_turn(scheduler: Scheduler, shared: tl.tensor, UNIFORM: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """With UNIFORM, a shuffle tells ptxas that all lanes agree."""
    turn = scheduler.turn
    if config.scheduling == "dynamic":
        turn = load_shared(claim_slot(scheduler, shared, config), 1)[0]
        if UNIFORM:
            turn = from_lane(turn, 0)
    return scheduler.stride + turn


@gluon.jit
def advance(scheduler: Scheduler, turn: tl.tensor) -> Scheduler:
    return Scheduler(scheduler.tiles, turn, scheduler.turns, scheduler.stride, scheduler.done + 1)
