"""What both of the wgmma kernel's epilogues do with sums: find those that must be computed again, round and store."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.exact import exact_sums
from mxfp4_mm.backends.hopper.ptx import as_bits, as_float, compute, in_any_lane, reduce_warp, store_global
from mxfp4_mm.backends.hopper.schedule import Work, expert_weights, source_row


class Place(NamedTuple):
    """A warpgroup's part of a tile, and this thread."""

    tile_row: tl.tensor
    rows: tl.tensor
    n0: tl.tensor
    expert: tl.tensor
    turn: tl.tensor  # among the warpgroups that have these columns
    warp: tl.tensor
    lane: tl.tensor


@gluon.jit
def warp_column(place: Place) -> tl.tensor:
    """Of its warpgroup's 64 columns, a warp has the sums of 8 from here, and of the 8 that lie 16 further on."""
    return (place.warp >> 1 & 1) * 32 + (place.warp & 1) * 8


@gluon.jit
def load_addends(bias: tl.tensor, work: Work, place: Place, TILE: tl.constexpr) -> tl.tuple:
    """The bias of the columns that this thread will finish. It is not widened yet, which would wait for the loads."""
    addends: tl.tuple = ()
    if bias is not None:
        column = place.n0 + ((place.lane & 15) * 4 if TILE.splits else warp_column(place) + (place.lane >> 2))
        for j in gl.static_range(4 if TILE.splits else 2):
            at = gl.minimum(column + (j if TILE.splits else 16 * j), work.n - 1)
            addends += (gl.load(bias + (place.expert * work.n + at)),)
    return addends


@gluon.jit
def spoiled_rows(sums: tl.tuple, work: Work, place: Place) -> tl.tuple:
    """Bit i of each: this thread has a NaN in its even, or odd, row of the ith 8. Past the end, NaN is no fault."""
    mixed = sums[:4]
    for i in gl.static_range(4, len(sums), 8):  # One instruction looks at two sums. A false alarm costs little.
        mixed = [gl.fma(sums[i + j], sums[min(i + j + 4, len(sums) - 1)], mixed[j]) for j in (0, 1, 2, 3)]
    total = mixed[0] + mixed[1] + (mixed[2] + mixed[3])
    even, odd = gl.to_tensor(0), gl.to_tensor(0)
    if in_any_lane(total != total):
        code: tl.constexpr = "{.reg .pred p; setp.nan.f32 p, $2, $2; @p or.b32 $0, $0, $3;}"
        rows, columns = place.rows - (place.lane & 3) * 2, work.n - place.n0 - warp_column(place) - (place.lane >> 2)
        masks: tl.tuple = ()
        for j in gl.static_range(4):
            found = gl.to_tensor(0)
            for i in gl.static_range(len(sums) // 4):
                operands = [found, sums[4 * i + j], 1 << i if i < 31 else -(2**31)]
                found = gl.inline_asm_elementwise(code, "=r,0,f,r", operands, gl.int32, True, 1)
            inside = (gl.to_tensor(1).to(gl.int64) << (rows - j % 2 + 7 >> 3)) - 1
            masks += (gl.where(j // 2 * 16 < columns, found & inside.to(gl.int32), 0),)
        even, odd = masks[0] | masks[2], masks[1] | masks[3]
    return even, odd


@gluon.jit
def rows_to_redo(spoiled: tl.tuple, top: tl.tensor, place: Place) -> tl.tensor:
    """Bit r says that the warp has a NaN in row top + r. The others keep their sums, so a NaN changes no other row."""
    own = (spoiled[0] >> (top >> 3) & 1) + 2 * (spoiled[1] >> (top >> 3) & 1)
    return reduce_warp(own << (place.lane & 3) * 2, "or.b32")


@gluon.jit
def sums_again(inputs: tl.tuple, top: tl.tensor, work: Work, place: Place, TILE: tl.constexpr) -> tl.tuple:
    """The warp's sums of 8 rows, by the route that takes any scale."""
    source, weights = inputs
    row = source_row(work, place.tile_row, top + (place.lane >> 2), TILE)
    n = place.n0 + warp_column(place) + (place.lane >> 2)
    return exact_sums(source, row, expert_weights(weights, place.expert, work), n, place.lane, place.turn, work, TILE)


@gluon.jit
def approximate(OPERATION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise(OPERATION + ".approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def gated(g: tl.tensor, u: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """`apply_gate`, less the rescaling for subnormals that Triton puts around an exponential and a division."""
    if float("inf") != GATE[0]:
        g = gl.minimum(g, GATE[0], tl.PropagateNan.ALL)
        u = as_float(compute("min.NaN.xorsign.abs.f32 $0, $1, $2;", (as_bits(u), as_bits(gl.to_tensor(GATE[0])))))
    return (u + GATE[2]) * g * approximate("rcp", 1 + approximate("ex2", -1.4426950408889634 * GATE[1] * g))


@gluon.jit
def store_pairs(
    out: tl.tensor, row: tl.tensor, column: tl.tensor, pairs: tl.tuple, n: tl.tensor, TILE: tl.constexpr
) -> None:
    """Neighbours in a row of the result, or in none if `row` is negative. A gate halves `column` and `n`."""
    if TILE.gate is not None:
        column, n = column >> 1, n >> 1
    out += row * n + column
    RUN: tl.constexpr = min(TILE.run, 2 * len(pairs))
    KIND: tl.constexpr = "v4.b32" if RUN == 8 else "v2.b32" if RUN == 4 else "b32"
    for i in gl.static_range(0, 2 * len(pairs), RUN):
        if RUN == 1:
            store_global(out + i, (pairs[i // 2] >> i % 2 * 16,), (row >= 0) & (column + i < n), "b16")
        else:
            store_global(out + i, pairs[i // 2 : (i + RUN) // 2], (row >= 0) & (column + i < n), KIND)
