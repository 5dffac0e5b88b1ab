"""Writes a tile whose sums are whole. They are transposed, so the rounded results pass through shared memory."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.geometry import RESULTS_PITCH, WARPGROUP_BARRIER
from mxfp4_mm.backends.hopper.ptx import (
    as_bits,
    as_float,
    barrier_sync,
    execute,
    from_lane_xor,
    load_shared,
    reduce_warp,
    store_global,
    store_transposed,
)
from mxfp4_mm.backends.hopper.results import (
    Place,
    gated,
    rows_to_redo,
    spoiled_rows,
    store_pairs,
    sums_again,
    warp_column,
)
from mxfp4_mm.backends.hopper.schedule import Work, result_row
from mxfp4_mm.backends.hopper.values import narrow_pair


@gluon.jit
def finish(sums: tl.tuple, scaling: tl.tuple, place: Place, TILE: tl.constexpr) -> tl.tuple:
    """From a thread's four sums of 8 rows, its two rows of each of its two columns, or of its one gated column."""
    factors, addends = scaling
    values = [gl.fma(sums[j], factors[j // 2], addends[j // 2]) for j in (0, 1, 2, 3)]
    if TILE.gate is None:
        words: tl.tuple = (
            narrow_pair(values[0], values[1], TILE.is_half),
            narrow_pair(values[2], values[3], TILE.is_half),
        )
    else:  # Lanes 4 apart have g and u. The first of them gates the near pair of columns, and the second the far one.
        far = place.lane & 4 != 0
        results: tl.tuple = ()
        for c in gl.static_range(2):
            other = as_float(from_lane_xor(as_bits(gl.where(far, values[c], values[2 + c])), 4))
            results += (gated(gl.where(far, other, values[c]), gl.where(far, values[2 + c], other), TILE.gate),)
        words = (narrow_pair(results[0], results[1], TILE.is_half),)
    return words


@gluon.jit
def gated_column(place: Place) -> tl.tensor:
    """Among its warpgroup's 32."""
    return (warp_column(place) >> 1) + (place.lane >> 3) + (place.lane & 4) * 2


@gluon.jit
def stage_results(staged: tl.tensor, words: tl.tuple, place: Place, TILE: tl.constexpr) -> None:
    if TILE.gate is None:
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
    out: tl.tensor,
    staged: tl.tensor,
    TOP: tl.constexpr,
    ROWS: tl.constexpr,
    work: Work,
    place: Place,
    TILE: tl.constexpr,
) -> None:
    """The staged rows, which start at row TOP of the tile, 16 bytes a thread."""
    LANES: tl.constexpr = 8 if TILE.gate is None else 4  # to a row
    row, piece = (place.warp & 3) * (32 // LANES) + (place.lane >> (3 if LANES == 8 else 2)), place.lane & LANES - 1
    ready: tl.tuple = ()
    for first in gl.static_range(0, ROWS, 128 // LANES):
        own = first + row if first + 128 // LANES <= ROWS else gl.minimum(first + row, ROWS - 1)
        to = gl.where(own == first + row, result_row(work, place.tile_row, TOP + own, TILE), -1)
        ready += ((to, load_shared(staged + own * RESULTS_PITCH + 16 * piece, 4)),)
    for i in gl.static_range(len(ready)):
        store_pairs(out, ready[i][0], place.n0 + piece * (64 // LANES), ready[i][1], work.n, TILE)


@gluon.jit
def store_again(
    out: tl.tensor, words: tl.tuple, top: tl.tensor, redo: tl.tensor, work: Work, place: Place, TILE: tl.constexpr
) -> None:
    """Straight from registers, the rows from `top` on that `redo` names."""
    if TILE.gate is None:
        column, n = place.n0 + warp_column(place) + (place.lane >> 2), work.n
    else:
        column, n = (place.n0 >> 1) + gated_column(place), work.n >> 1
    for c in gl.static_range(2):
        own = (place.lane & 3) * 2 + c
        row = result_row(work, place.tile_row, top + own, TILE)
        for j in gl.static_range(len(words)):
            wanted = (redo >> own & 1 != 0) & (column + 16 * j < n)
            store_global(out + (row * n + column + 16 * j), (words[j] >> 16 * c,), wanted, "b16")


@gluon.jit
def write_rows(
    staged: tl.tensor,
    sums: tl.tuple,
    scaling: tl.tuple,
    out: tl.tensor,
    TOP: tl.constexpr,
    work: Work,
    place: Place,
    TILE: tl.constexpr,
) -> None:
    words: tl.tuple = ()
    for i in gl.static_range(0, len(sums), 4):
        words += finish(sums[i : i + 4], scaling, place, TILE)
    stage_results(staged, words, place, TILE)
    barrier_sync(WARPGROUP_BARRIER + (place.warp >> 2), 128)
    store_results(out, staged, TOP, 2 * len(sums), work, place, TILE)
    barrier_sync(WARPGROUP_BARRIER + (place.warp >> 2), 128)


@gluon.jit
def write_tile(
    shared: tl.tensor,
    terms: tl.tuple,
    inputs: tl.tuple,
    out: tl.tensor,
    work: Work,
    place: Place,
    TILE: tl.constexpr,
) -> None:
    sums, factors, bias = terms
    addends = [addend.to(gl.float32) for addend in bias] if len(bias) else (0.0, 0.0)  # Adding 0 turns -0 into 0.
    spoiled = spoiled_rows(sums, work, place)
    staged = shared + TILE.staged + (place.warp >> 2) * (TILE.staged_rows * RESULTS_PITCH)
    for top in gl.static_range(0, TILE.block_m, TILE.staged_rows):
        if top == 0 or top < place.rows:
            write_rows(
                staged,
                sums[top // 2 : min(top + TILE.staged_rows, TILE.block_m) // 2],
                (factors, addends),
                out,
                top,
                work,
                place,
                TILE,
            )
    if reduce_warp(spoiled[0] | spoiled[1], "or.b32") != 0:
        # The warp writes its own columns again, now that the sums have freed their registers.
        for first in range(0, place.rows, 8):
            redo = rows_to_redo(spoiled, first, place)
            if redo != 0:
                again = finish(sums_again(inputs, first, work, place, TILE), ((1.0, 1.0), addends), place, TILE)
                store_again(out, again, first, redo, work, place, TILE)
