"""What both of the wgmma kernel's epilogues do with sums: add the bias, gate, round and store."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.exact import exact_sums
from mxfp4_mm.backends.hopper.work import Place, Work, expert_weights, source_row, warp_column
from mxfp4_mm.backends.nvidia.ptx import Pairs, Words, as_bits, as_float, compute, store_global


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
def sums_again(top: tl.tensor, work: Work, place: Place, config: tl.constexpr) -> Words:
    """The warp's sums of 8 rows, by the route that takes any scale."""
    row = source_row(work, place.tile_row, top + (place.lane >> 2), config)
    n = place.n0 + warp_column(place) + (place.lane >> 2)
    return exact_sums(row, expert_weights(work, place.expert), n, place.lane, place.part, work, config)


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
