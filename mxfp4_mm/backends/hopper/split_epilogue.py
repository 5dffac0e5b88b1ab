"""Writes a tile whose K is split. Warpgroups and blocks read each other's sums, and add them in a fixed order."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import CONSUMERS_BARRIER, SUMS_MBARRIER, SUMS_PITCH
from mxfp4_mm.backends.hopper.exact import needs_exact
from mxfp4_mm.backends.hopper.pipeline import mbarrier
from mxfp4_mm.backends.hopper.ptx import cluster_sync, in_block, mbarrier_arrive, mbarrier_wait
from mxfp4_mm.backends.hopper.results import gated, store_pairs, sums_again
from mxfp4_mm.backends.hopper.work import Place, Product, Work, result_row, warp_column
from mxfp4_mm.backends.nvidia.ptx import (
    Pairs,
    Sums,
    Words,
    as_bits,
    as_float,
    barrier_sync,
    load_shared,
    load_words,
    special_register,
    store_words,
)
from mxfp4_mm.backends.nvidia.values import narrow_pair


@gluon.jit
def stage_sums(address: tl.tensor, sums: Sums) -> None:
    """This thread's four sums of 8 rows."""
    for j in gl.static_range(4):
        store_words(address + (j % 2 * SUMS_PITCH + j // 2 * 64), (as_bits(sums[j]),))


@gluon.jit
def add_parts(address: tl.tensor, bias: Words, config: tl.constexpr) -> Sums:
    """Four neighbours in a row of the result."""
    parts: tl.tuple = ()
    for rank in gl.static_range(config.split_k):
        for offset in gl.static_range(0, config.interleave * config.block_m * SUMS_PITCH, config.block_m * SUMS_PITCH):
            if config.split_k == 1:
                parts += (load_shared(address + offset, 4),)
            else:
                parts += (load_words(in_block(address, rank) + offset, 4, "shared::cluster"),)
    values: tl.tuple = ()
    for j in gl.static_range(4):
        value = as_float(parts[0][j])
        for part in gl.static_range(1, len(parts)):
            value += as_float(parts[part][j])
        values += (value + bias[j].to(gl.float32) if len(bias) else value,)
    return values


@gluon.jit
def store_totals(
    staged: tl.tensor, reader: tl.tensor, bias: Words, work: Work, place: Place, config: tl.constexpr
) -> None:
    """The warpgroups that have these columns take 8 rows each in turn."""
    PARTS: tl.constexpr = config.split_k * config.interleave
    STRIDE: tl.constexpr = 8 * PARTS
    AT_ONCE: tl.constexpr = min((config.block_m + STRIDE - 1) // STRIDE, max(8 // PARTS, 1))  # reads in flight
    row, column = (place.warp & 3) * 2 + (place.lane >> 4), (place.lane & 15) * 4
    for i in range(8 * reader, place.rows, STRIDE * AT_ONCE):
        ready: tl.tuple = ()
        for j in gl.static_range(0, STRIDE * AT_ONCE, STRIDE):
            own = gl.minimum(i + j, place.rows - 1 & -8) + row
            to = gl.where(i + j < place.rows, result_row(work, place.tile_row, own, config), -1)
            ready += ((to, add_parts(staged + own * SUMS_PITCH + column * 4, bias, config)),)
        for j in gl.static_range(AT_ONCE):
            to, x = ready[j]
            if config.gate is None:
                pairs: Pairs = narrow_pair(x[0], x[1], config.is_half), narrow_pair(x[2], x[3], config.is_half)
            else:
                pairs = (narrow_pair(gated(x[0], x[1], config), gated(x[2], x[3], config), config.is_half),)
            store_pairs(to, place.n0 + column, pairs, work, config)


@gluon.jit
def write_split_tile(
    shared: tl.tensor, product: Product, bias: Words, place: Place, work: Work, config: tl.constexpr
) -> None:
    sums, factors, doubts = product
    barrier_sync(CONSUMERS_BARRIER, config.consumers)  # The sums take the place of the pipeline's stages.
    staged = shared + (place.warp >> 2) * (config.block_m * SUMS_PITCH)
    own = staged + (place.lane & 3) * (2 * SUMS_PITCH) + (warp_column(place) + (place.lane >> 2)) * 4
    for row in gl.static_range(0, config.block_m, 8):
        four = [gl.fma(sums[row // 2 + j], factors[j // 2], 0.0) for j in (0, 1, 2, 3)]  # Adding 0 turns -0 into 0.
        stage_sums(own + row * SUMS_PITCH, four)
    if doubts.certain | doubts.possible:  # One jump passes all this. Each may miss the instruction cache.
        for first in range(0, gl.where(needs_exact(doubts, place, work, config), place.rows, 0), 8):
            stage_sums(own + first * SUMS_PITCH, sums_again(first, work, place, config))
    staged -= place.part * (config.block_m * SUMS_PITCH)
    if config.split_k > 1:
        cluster_sync()
        reader = special_register("%cluster_ctarank") + config.split_k * place.part
        store_totals(staged, reader, bias, work, place, config)
        cluster_sync()  # The others may still be reading this block's sums.
    else:  # With a named barrier, racecheck reports hazards here once a warpgroup has taken a slow loop.
        mbarrier_arrive(mbarrier(shared, SUMS_MBARRIER, config))
        mbarrier_wait(mbarrier(shared, SUMS_MBARRIER, config), gl.to_tensor(0))
        store_totals(staged, place.part, bias, work, place, config)
