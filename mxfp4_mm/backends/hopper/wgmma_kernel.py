"""Hopper's GEMM for all but the smallest calls: one warpgroup produces, and others decode weights and run wgmma.

Blocks are persistent, unless they split every tile's K: among their warpgroups, or among the blocks of a cluster.
config.py names the modes.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import BLOCK_BARRIER, PRODUCER_BARRIER, as_constexprs
from mxfp4_mm.backends.hopper.consumer import consume
from mxfp4_mm.backends.hopper.pipeline import set_up_mbarriers
from mxfp4_mm.backends.hopper.producer import produce
from mxfp4_mm.backends.hopper.ptx import await_kernel_before, let_next_kernel_start, set_registers_code
from mxfp4_mm.backends.hopper.scheduler import count_tiles, own_share
from mxfp4_mm.backends.hopper.stream_k import announce_partials
from mxfp4_mm.backends.hopper.work import Weights, Work
from mxfp4_mm.backends.nvidia.activations import Source
from mxfp4_mm.backends.nvidia.decode import TABLE_ENTRIES, make_table_entry
from mxfp4_mm.backends.nvidia.ptx import (
    barrier_arrive,
    barrier_sync,
    divide,
    instruction,
    prefetch_line,
    reserve_shared,
    special_register,
    store_words,
    warp_index,
)


@gluon.jit
def await_sort(tokens: tl.tensor, size: tl.tensor, thread: tl.tensor) -> None:
    """The launch after the sort lets no other start before that has ended, so later ones read its tiles at once."""
    element = (special_register("%ctaid.x") * 32 + thread) * 64
    prefetch_line(tokens + element, (thread < 32) & (element < size))  # Later, they would queue behind the weights.
    await_kernel_before()


@gluon.jit
def write_table(shared: tl.tensor, thread: tl.tensor, config: tl.constexpr) -> None:
    for first in gl.static_range(0, TABLE_ENTRIES, config.consumers):
        if first + config.consumers <= TABLE_ENTRIES or first + thread < TABLE_ENTRIES:
            entry = make_table_entry(first + thread, config.decode)
            store_words(shared + config.smem.table + 4 * len(entry) * (first + thread), entry)


SIZES = ["m", "n", "k", "split_steps", "top_k", "partials_start", "experts", "row_stride", "column_stride"]


@gluon.jit(do_not_specialize=SIZES)
def hopper_wgmma_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    tile_experts: tl.tensor,
    tile_count: tl.tensor,
    tile_rows: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    split_steps: tl.tensor,
    top_k: tl.tensor,
    partials_start: tl.tensor,
    experts: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    config: tl.constexpr = as_constexprs(CONFIG)
    shared, thread, warp = reserve_shared(config.smem.size), special_register("%tid.x"), warp_index()
    if config.routing != "dense":
        if not config.follows_gemm and config.source != "prepared":
            await_sort(a, divide(m, top_k)[0] * k, thread)
        let_next_kernel_start()
    work = Work(
        source=Source(a, row_stride, column_stride),
        weights=Weights(b, scales),
        bias=bias,
        out=out,
        scratch=scratch,
        m=m,
        n=n,
        k=k,
        split_steps=split_steps,
        top_k=top_k,
        partials_start=partials_start,
        experts=experts,
        tile_experts=tile_experts,
        tile_count=tile_count,
        tile_rows=tile_rows,
    )
    if warp >= 4 * config.warpgroups:
        if warp < 4 * config.warpgroups + 4:
            set_up_mbarriers(shared, thread & 127, config)
            barrier_sync(PRODUCER_BARRIER, 128)
            barrier_arrive(BLOCK_BARRIER, config.consumers + 128)
            if config.warpgroups > 1:
                instruction(set_registers_code("dec", config.registers.producer))
            produce(shared, warp, work, config)
        elif config.warpgroups == 2:
            instruction(set_registers_code("dec", 24))
            if config.scheduling == "stream_k" and warp == 12:
                announce_partials(own_share(count_tiles(work, config), work, config), work, config)
    else:
        write_table(shared, thread, config)
        barrier_sync(BLOCK_BARRIER, config.consumers + 128)
        if config.warpgroups > 1:
            instruction(set_registers_code("inc", config.registers.consumer))
        if config.routing != "dense" and config.source == "resident":
            await_kernel_before()
        consume(shared, warp, work, config)
