"""Writes a tile whose sums are whole. They are transposed, so the rounded results pass through shared memory."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import RESULTS_PITCH, WARPGROUP_BARRIER
from mxfp4_mm.backends.hopper.exact import needs_exact
from mxfp4_mm.backends.hopper.ptx import store_transposed
from mxfp4_mm.backends.hopper.results import gated, store_pairs, sums_again
from mxfp4_mm.backends.hopper.work import Place, Product, Work, result_row, warp_column
from mxfp4_mm.backends.nvidia.ptx import (
    Sums,
    Words,
    as_bits,
    as_float,
    barrier_sync,
    execute,
    from_lane_xor,
    load_shared,
    store_global,
)
from mxfp4_mm.backends.nvidia.values import narrow_pair


@gluon.jit
def finish(sums: Sums, factors: Words, addends: Words, place: Place, config: tl.constexpr) -> Words:
    """From a thread's four sums of 8 rows, its two rows of each of its two columns, or of its one gated column."""
    values = [gl.fma(sums[j], factors[j // 2], addends[j // 2]) for j in (0, 1, 2, 3)]
    if config.gate is None:
        words: Words = (
            narrow_pair(values[0], values[1], config.is_half),
            narrow_pair(values[2], values[3], config.is_half),
        )
    else:  # Lanes 4 apart have g and u. The first of them gates the near pair of columns, and the second the far one.
        far = place.lane & 4 != 0
        results: tl.tuple = ()
        for c in gl.static_range(2):
            other = as_float(from_lane_xor(as_bits(gl.where(far, values[c], values[2 + c])), 4))
            results += (gated(gl.where(far, other, values[c]), gl.where(far, values[2 + c], other), config),)
        words = (narrow_pair(results[0], results[1], config.is_half),)
    return words


@gluon.jit
def gated_column(place: Place) -> tl.tensor:
    """Among its warpgroup's 32."""
    return (warp_column(place) >> 1) + (place.lane >> 3) + (place.lane & 4) * 2


@gluon.jit
def stage_results(staged: tl.tensor, words: Words, place: Place, config: tl.constexpr) -> None:
    if config.gate is None:
        row, far = (place.lane & 7) + (place.lane >> 4) * 8, place.lane >> 3 & 1
        staged += row * RESULTS_PITCH + 2 * (warp_column(place) + 16 * far)
        for i in gl.static_range(0, len(words), 4):
            store_transposed(staged + 4 * i * RESULTS_PITCH, words[i : min(i + 4, len(words))])
    else:
        staged += (place.lane & 3) * (2 * RESULTS_PITCH) + 2 * gated_column(place)
        for i in gl.static_range(2 * len(words)):
            at = staged + (i // 2 * 8 + i % 2) * RESULTS_PITCH
            execute("st.shared.b16 [$1], $2;", ",r,r", (at, words[i // 2] >> i % 2 * 16))


@gluon.jit
def store_results(
    staged: tl.tensor, TOP: tl.constexpr, ROWS: tl.constexpr, work: Work, place: Place, config: tl.constexpr
) -> None:
    """The staged rows, which start at row TOP of the tile, 16 bytes a thread."""
    LANES: tl.constexpr = 8 if config.gate is None else 4  # to a row
    row, piece = (place.warp & 3) * (32 // LANES) + (place.lane >> (3 if LANES == 8 else 2)), place.lane & LANES - 1
    ready: tl.tuple = ()
    for first in gl.static_range(0, ROWS, 128 // LANES):
        own = first + row if first + 128 // LANES <= ROWS else gl.minimum(first + row, ROWS - 1)
        to = gl.where(own == first + row, result_row(work, place.tile_row, TOP + own, config), -1)
        ready += ((to, load_shared(staged + own * RESULTS_PITCH + 16 * piece, 4)),)
    for i in gl.static_range(len(ready)):
        store_pairs(ready[i][0], place.n0 + piece * (64 // LANES), ready[i][1], work, config)


@gluon.jit
def store_again(words: Words, top: tl.tensor, work: Work, place: Place, config: tl.constexpr) -> None:
    """Straight from registers, 8 rows from `top` on."""
    if config.gate is None:
        column, n = place.n0 + warp_column(place) + (place.lane >> 2), work.n
    else:
        column, n = (place.n0 >> 1) + gated_column(place), work.n >> 1
    for c in gl.static_range(2):
        row = result_row(work, place.tile_row, top + (place.lane & 3) * 2 + c, config)
        for j in gl.static_range(len(words)):
            wanted = (row >= 0) & (column + 16 * j < n)
            store_global(work.out + (row * n + column + 16 * j), (words[j] >> 16 * c,), wanted, "b16")


@gluon.jit
def write_rows(
    staged: tl.tensor,
    sums: Sums,
    factors: Words,
    addends: Words,
    TOP: tl.constexpr,
    work: Work,
    place: Place,
    config: tl.constexpr,
) -> None:
    words: Words = ()
    for i in gl.static_range(0, len(sums), 4):
        words += finish(sums[i : i + 4], factors, addends, place, config)
    stage_results(staged, words, place, config)
    barrier_sync(WARPGROUP_BARRIER + (place.warp >> 2), 128)
    store_results(staged, TOP, 2 * len(sums), work, place, config)
    barrier_sync(WARPGROUP_BARRIER + (place.warp >> 2), 128)


@gluon.jit
def write_tile(
    shared: tl.tensor, product: Product, bias: Words, place: Place, work: Work, config: tl.constexpr
) -> None:
    sums, factors, doubts = product
    addends = [addend.to(gl.float32) for addend in bias] if len(bias) else (0.0, 0.0)  # Adding 0 turns -0 into 0.
    staged = shared + config.smem.staged + (place.warp >> 2) * (config.smem.staged_rows * RESULTS_PITCH)
    for top in gl.static_range(0, config.block_m, config.smem.staged_rows):
        if top == 0 or top < place.rows:
            write_rows(
                staged,
                sums[top // 2 : min(top + config.smem.staged_rows, config.block_m) // 2],
                factors,
                addends,
                top,
                work,
                place,
                config,
            )
    if doubts.certain | doubts.possible:
        # The warp writes its own columns again, now that the sums have freed their registers.
        for first in range(0, gl.where(needs_exact(doubts, place, work, config), place.rows, 0), 8):
            again = finish(sums_again(first, work, place, config), (1.0, 1.0), addends, place, config)
            store_again(again, first, work, place, config)
