"""The end of the mma.sync kernel. Sums pass through shared memory, where the warps' parts of K are added in order."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.experts import apply_gate
from mxfp4_mm.backends.nvidia.mma_multiply import SUM_SCALE
from mxfp4_mm.backends.nvidia.mma_tile import Tile, own_item, product_row
from mxfp4_mm.backends.nvidia.ptx import Sums, as_bits, as_float, instruction, load_shared, store_global, store_words
from mxfp4_mm.backends.nvidia.values import narrow_pair


@gluon.jit
def load_own_bias(bias: tl.tensor, tile: Tile, n: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr) -> Sums:
    """A thread stores one column of the result, which with a gate comes from two of the product."""
    column = tile.n0 + thread * PLAN.sources % PLAN.block_n
    values: Sums = ()
    for i in gl.static_range(PLAN.sources):
        if bias is None:
            values += (gl.to_tensor(0.0),)
        else:
            values += (gl.load(bias + (tile.expert * n + column + i), column < n, 0).to(gl.float32),)
    return values


@gluon.jit
def share_sums(shared: tl.tensor, sums: tl.tuple, thread: tl.tensor, PLAN: tl.constexpr) -> None:
    """As [part of K, row of A, column]. Rows are padded by four words, against bank conflicts."""
    r, q, part, across = thread >> 2 & 7, thread & 3, thread // 32 % PLAN.k_warps, thread // 32 // PLAN.k_warps
    own = shared + PLAN.sums_pitch * (PLAN.sums_rows * part + 2 * q) + 4 * (16 * PLAN.panels * across + r)
    for eight in gl.static_range(len(sums)):
        for panel in gl.static_range(PLAN.panels):
            for i in gl.static_range(4):
                place = own + PLAN.sums_pitch * (8 * eight + i % 2) + 4 * (16 * panel + 8 * (i // 2))
                store_words(place, (as_bits(sums[eight][panel][i]),))


@gluon.jit
def result_at(address: tl.tensor, bias: Sums, PLAN: tl.constexpr) -> tl.tensor:
    parts: tl.tuple = ()
    for part in gl.static_range(PLAN.k_warps):
        parts += (load_shared(address + PLAN.sums_pitch * PLAN.sums_rows * part, PLAN.sources),)
    totals: Sums = ()
    for i in gl.static_range(PLAN.sources):
        total = as_float(parts[0][i])
        for part in gl.static_range(1, PLAN.k_warps):
            total += as_float(parts[part][i])
        totals += (gl.fma(total, SUM_SCALE, bias[i]),)
    return totals[0] if PLAN.sources == 1 else apply_gate(totals[0], totals[1], PLAN.limit, PLAN.alpha, PLAN.offset)


@gluon.jit
def store_tile(
    out: tl.tensor,
    shared: tl.tensor,
    sums: tl.tuple,
    bias: Sums,
    tile: Tile,
    n: tl.tensor,
    thread: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """If K is split, `out` is the float32 partial sums [splits, M, N]."""
    WIDTH: tl.constexpr = PLAN.block_n // PLAN.sources
    width, first_row = n // PLAN.sources, gl.program_id(1) * tile.m
    for top in gl.static_range(0, PLAN.block_m, PLAN.sums_rows):
        instruction("bar.sync 0;")
        share_sums(shared, sums[top // 8 : (top + PLAN.sums_rows) // 8], thread, PLAN)
        instruction("bar.sync 0;")
        for first in gl.static_range(0, PLAN.sums_rows * WIDTH, PLAN.threads):
            row, column = own_item(thread, first, WIDTH)
            place = gl.where(row < PLAN.sums_rows, product_row(tile, top + row, PLAN), -1)
            value = result_at(shared + PLAN.sums_pitch * (row % PLAN.sums_rows) + 4 * PLAN.sources * column, bias, PLAN)
            column += tile.n0 // PLAN.sources
            pointer, inside = out + ((first_row + place) * width + column), (place >= 0) & (column < width)
            if out.dtype.element_ty == gl.float32:
                store_global(pointer, (as_bits(value),), inside, "b32")
            else:
                store_global(pointer, (narrow_pair(value, value, out.dtype.element_ty == gl.float16),), inside, "b16")
