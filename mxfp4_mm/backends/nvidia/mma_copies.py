"""Fills a stage of the mma.sync kernel with cp.async, 16 bytes a thread: B's codes, B's scales, then A's rows.

The copies have no cache hint. With one, ptxas for sm90 and later can emit an instruction that faults.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.mma_tile import Tile, own_item, product_row
from mxfp4_mm.backends.nvidia.ptx import Words, copy_or_zero_async, instruction


class Sources(NamedTuple):
    codes: tl.tensor  # from the tile's first row of B on, as are the scales
    scales: tl.tensor
    columns: tl.tensor  # of the product from the tile's first on
    a: tl.tensor
    row_offsets: Words  # of the rows that this thread copies from, or -1
    k: tl.tensor
    end: tl.tensor  # of the block's part of K


@gluon.jit
def own_row_offsets(tile: Tile, row_stride: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr) -> Words:
    offsets: Words = ()
    for first in gl.static_range(0, PLAN.block_m * PLAN.block_k // 8, PLAN.threads):
        row = product_row(tile, own_item(thread, first, PLAN.block_k // 8)[0], PLAN)
        offsets += (gl.where(row < 0, -1, row // PLAN.top_k * row_stride),)
    return offsets


@gluon.jit
def copy_codes(to: tl.tensor, sources: Sources, k0: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr) -> None:
    """Panels of 16 rows keep their layout, but that odd groups swap their rows by fours, against bank conflicts."""
    for first in gl.static_range(0, PLAN.block_n * PLAN.block_k // 32, PLAN.threads):
        panel, chunk = own_item(thread, first, PLAN.block_k // 2)
        inside = (16 * panel < gl.minimum(sources.columns, PLAN.block_n)) & (chunk // 16 * 32 < sources.end - k0)
        source = sources.codes + (8 * (k0 + sources.k * panel) + 16 * chunk).to(gl.uint32)
        copy_or_zero_async(to + 16 * (thread ^ thread >> 2 & 4) + 16 * first, source, inside, False)


@gluon.jit
def copy_scales(to: tl.tensor, sources: Sources, k0: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr) -> None:
    """Whole blocks of 32 rows by 256 of K."""
    for first in gl.static_range(0, PLAN.block_n // 32 * PLAN.scales_k // 16, PLAN.threads):
        rows, chunk = own_item(thread, first, PLAN.scales_k // 16)
        inside = (32 * rows < gl.minimum(sources.columns, PLAN.block_n)) & (chunk // 16 * 256 < sources.end - k0)
        source = sources.scales + ((k0 & -256) + (sources.k + 255 & -256) * rows + 16 * chunk).to(gl.uint32)
        copy_or_zero_async(to + 16 * thread + 16 * first, source, inside, False)


@gluon.jit
def copy_rows(to: tl.tensor, sources: Sources, k0: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr) -> None:
    """Odd rows swap their chunks in pairs. Zeros follow the end of K. Spare rows are not written."""
    for index in gl.static_range(len(sources.row_offsets)):
        row, chunk = own_item(thread, index * PLAN.threads, PLAN.block_k // 8)
        offset = sources.row_offsets[index]
        place = to + 16 * (thread ^ row & 1) + 16 * PLAN.threads * index
        source = sources.a + (offset + (k0 + 8 * chunk)).to(gl.uint32)
        copy_or_zero_async(place, source, (offset >= 0) & (k0 < sources.end), 8 * chunk >= sources.end - k0)


@gluon.jit
def fill_stage(stage: tl.tensor, sources: Sources, k0: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr) -> None:
    """One group of copies, which is empty past the end."""
    copy_codes(stage, sources, k0, thread, PLAN)
    copy_scales(stage + PLAN.scales_start, sources, k0, thread, PLAN)
    copy_rows(stage + PLAN.rows_start, sources, k0, thread, PLAN)
    instruction("cp.async.commit_group;")
