"""What both of the wgmma kernel's epilogues do with sums: find those that must be computed again, round and store."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.exact import exact_sums
from mxfp4_mm.backends.hopper.work import Place, Work, expert_weights, source_row
from mxfp4_mm.backends.nvidia.ptx import (
    Pairs,
    Sums,
    Words,
    as_bits,
    as_float,
    compute,
    in_any_lane,
    reduce_warp,
    store_global,
)


@gluon.jit
def warp_column(place: Place) -> tl.tensor:
    """Of its warpgroup's 64 columns, a warp has the sums of 8 from here, and of the 8 that lie 16 further on."""
    return (place.warp >> 1 & 1) * 32 + (place.warp & 1) * 8


@gluon.jit
def load_bias(place: Place, work: Work, config: tl.constexpr) -> Words:
    """The bias of the columns that this thread will finish. It is not widened yet, which would wait for the loads."""
    addends: Words = ()
    if work.bias is not None:
        column = place.n0 + ((place.lane & 15) * 4 if config.splits else warp_column(place) + (place.lane >> 2))
        for j in gl.static_range(4 if config.splits else 2):
            at = gl.minimum(column + (j if config.splits else 16 * j), work.n - 1)
            addends += (gl.load(work.bias + (place.expert * work.n + at)),)
    return addends


@gluon.jit
def spoiled_rows(sums: Sums, work: Work, place: Place) -> Words:
    """Bit i of each: this thread has a NaN in its even, or odd, row of the ith 8. Past the end, NaN is no fault."""
    mixed = sums[:4]
    for i in gl.static_range(4, len(sums), 8):  # One instruction looks at two sums. A false alarm costs little.
        mixed = [gl.fma(sums[i + j], sums[min(i + j + 4, len(sums) - 1)], mixed[j]) for j in (0, 1, 2, 3)]
    total = mixed[0] + mixed[1] + (mixed[2] + mixed[3])
    even, odd = gl.to_tensor(0), gl.to_tensor(0)
    if in_any_lane(total != total):
        code: tl.constexpr = "{.reg .pred p; setp.nan.f32 p, $2, $2; @p or.b32 $0, $0, $3;}"
        rows, columns = place.rows - (place.lane & 3) * 2, work.n - place.n0 - warp_column(place) - (place.lane >> 2)
        masks: Words = ()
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
def rows_to_redo(spoiled: Words, top: tl.tensor, place: Place) -> tl.tensor:
    """Bit r says that the warp has a NaN in row top + r. The others keep their sums, so a NaN changes no other row."""
    own = (spoiled[0] >> (top >> 3) & 1) + 2 * (spoiled[1] >> (top >> 3) & 1)
    return reduce_warp(own << (place.lane & 3) * 2, "or.b32")


@gluon.jit
def sums_again(top: tl.tensor, work: Work, place: Place, config: tl.constexpr) -> Words:
    """The warp's sums of 8 rows, by the route that takes any scale."""
    row = source_row(work, place.tile_row, top + (place.lane >> 2), config)
    n = place.n0 + warp_column(place) + (place.lane >> 2)
    return exact_sums(row, expert_weights(work, place.expert), n, place.lane, place.turn, work, config)


@gluon.jit
def approximate(OPERATION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise(OPERATION + ".approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def gated(g: tl.tensor, u: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`apply_gate`, less the rescaling for subnormals that Triton puts around an exponential and a division."""
    LIMIT: tl.constexpr = config.gate[0]
    ALPHA: tl.constexpr = config.gate[1]
    OFFSET: tl.constexpr = config.gate[2]
    if float("inf") != LIMIT:
        g = gl.minimum(g, LIMIT, tl.PropagateNan.ALL)
        u = as_float(compute("min.NaN.xorsign.abs.f32 $0, $1, $2;", (as_bits(u), as_bits(gl.to_tensor(LIMIT)))))
    return (u + OFFSET) * g * approximate("rcp", 1 + approximate("ex2", -1.4426950408889634 * ALPHA * g))


@gluon.jit
def store_pairs(row: tl.tensor, column: tl.tensor, pairs: Pairs, work: Work, config: tl.constexpr) -> None:
    """Neighbours in a row of the result, or in none if `row` is negative. A gate halves `column`."""
    n = work.n
    if config.gate is not None:
        column, n = column >> 1, n >> 1
    out = work.out + (row * n + column)
    RUN: tl.constexpr = min(config.store_width, 2 * len(pairs))
    KIND: tl.constexpr = "v4.b32" if RUN == 8 else "v2.b32" if RUN == 4 else "b32"
    for i in gl.static_range(0, 2 * len(pairs), RUN):
        if RUN == 1:
            store_global(out + i, (pairs[i // 2] >> i % 2 * 16,), (row >= 0) & (column + i < n), "b16")
        else:
            store_global(out + i, pairs[i // 2 : (i + RUN) // 2], (row >= 0) & (column + i < n), KIND)
