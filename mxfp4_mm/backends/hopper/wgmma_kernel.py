"""Hopper's GEMM for all but the smallest calls: one warpgroup produces, and others decode weights and run wgmma.

Blocks are persistent, unless they split every tile's K: among their warpgroups, or among the blocks of a cluster.
With few rows a block quantizes its own A while its first weights arrive. With many, 16-bit A may be read as it lies.
Otherwise a launch before prepares A once.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.activations import lane_start, load_pairs, prepare_pairs, store_prepared
from mxfp4_mm.backends.hopper.claims import read_claim
from mxfp4_mm.backends.hopper.consumer import multiply_tile
from mxfp4_mm.backends.hopper.decode import write_table_entry
from mxfp4_mm.backends.hopper.epilogue import write_tile
from mxfp4_mm.backends.hopper.geometry import (
    PRODUCER_BARRIER,
    PROMOTION_K,
    QUANTIZED,
    TABLE_ENTRIES,
    Tile,
    mbarrier,
    tile_geometry,
)
from mxfp4_mm.backends.hopper.producer import produce
from mxfp4_mm.backends.hopper.ptx import (
    await_kernel_before,
    barrier_arrive,
    barrier_sync,
    divide,
    fence_async_proxy,
    instruction,
    keep_loads_above,
    let_next_kernel_start,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    opaque,
    prefetch_line,
    reserve_shared,
    set_registers_code,
    special_register,
    warp_index,
)
from mxfp4_mm.backends.hopper.results import Place, load_addends
from mxfp4_mm.backends.hopper.schedule import (
    Work,
    count_tiles,
    locate_tile,
    own_share,
    rows_in_tile,
    source_row,
    step_range,
    tile_and_steps,
    tile_range,
)
from mxfp4_mm.backends.hopper.split_epilogue import write_split_tile
from mxfp4_mm.backends.hopper.stream_k import add_sums, announce_sums, blocks_before, leave_sums, scaled


@gluon.jit
def set_up_mbarriers(shared: tl.tensor, thread: tl.tensor, TILE: tl.constexpr) -> None:
    """A stage is full once each of the producer's threads has arrived, and the bulk copy if there is one."""
    if thread == 0:
        for stage in gl.static_range(TILE.stages):
            mbarrier_init(mbarrier(shared, stage, TILE), 128 if TILE.gathers or TILE.resident else 128 + 1)
        if TILE.resident:
            mbarrier_init(mbarrier(shared, QUANTIZED, TILE), TILE.consumers)
    fence_async_proxy()


@gluon.jit
def sync_consumers(shared: tl.tensor, phase: tl.tensor, TILE: tl.constexpr) -> None:
    """racecheck loses the producer's wait at a hardware barrier if another one completes meanwhile."""
    mbarrier_arrive(mbarrier(shared, QUANTIZED, TILE))
    mbarrier_wait(mbarrier(shared, QUANTIZED, TILE), phase)


@gluon.jit
def quantize_own_rows(
    shared: tl.tensor,
    source: tl.tuple,
    work: Work,
    tile_row: tl.tensor,
    rows: tl.tensor,
    warp: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The consumers fill the block's A. Each warp has the loads of several spans in flight."""
    WARPS: tl.constexpr = TILE.consumers // 32
    WIDTH: tl.constexpr = TILE.resident * TILE.stage_k
    SPANS: tl.constexpr = (WIDTH + PROMOTION_K - 1) // PROMOTION_K
    AT_ONCE: tl.constexpr = min((TILE.block_m * SPANS + WARPS - 1) // WARPS, 4)
    sync_consumers(shared, 0, TILE)
    origin, lane = step_range(work, TILE)[0] * TILE.stage_k, special_register("%laneid")
    for first in range(warp, rows * SPANS, AT_ONCE * WARPS):
        loaded: tl.tuple = ()
        for i in gl.static_range(AT_ONCE):
            row, span = divide(first + i * WARPS, SPANS)
            a_row, start = source_row(work, tile_row, row, TILE), span * PROMOTION_K + lane_start(lane, TILE.stage_k)
            inside = (a_row >= 0) & (start < WIDTH) & (origin + start < work.k)
            loaded += ((load_pairs(source, a_row, origin + start, inside, 8), row, span * PROMOTION_K + 16 * lane),)
        keep_loads_above()
        for i in gl.static_range(AT_ONCE):
            if first + i * WARPS < rows * SPANS:
                pairs, row, start = loaded[i]
                prepared = prepare_pairs(pairs, None, TILE.bits, TILE.is_half)
                if start < WIDTH:
                    stages = TILE.row_shift, TILE.factor_bytes, TILE.a_pitch
                    store_prepared(prepared, shared + TILE.a, row, start, stages, True)
    fence_async_proxy()
    sync_consumers(shared, 1, TILE)


@gluon.jit
def consume(
    shared: tl.tensor,
    source: tl.tuple,
    weights: tl.tuple,
    bias: tl.tensor,
    outputs: tl.tuple,
    work: Work,
    warp: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    lane = special_register("%laneid")
    position, quantized = (gl.to_tensor(0), gl.to_tensor(0)), gl.to_tensor(-1)
    out, a_tiles = outputs
    tiles = count_tiles(work, TILE)
    turn, turns, clusters = tile_range(tiles, work, TILE)
    done = gl.to_tensor(0)
    while turn < turns:
        index, first, stop = tile_and_steps(turn, tiles, work, TILE)
        tile_row, n0, expert = locate_tile(index, work, TILE)
        rows = rows_in_tile(work, tile_row, lane, TILE)
        if TILE.resident and tile_row != quantized:
            quantize_own_rows(shared, source, work, tile_row, rows, warp, TILE)
            quantized = tile_row
        if TILE.interleave > 1:
            place = Place(tile_row, rows, n0, expert, warp >> 2, warp, lane)
        else:
            place = Place(tile_row, rows, n0 + (warp >> 2) * 64, expert, gl.to_tensor(0), warp, lane)
        addends = load_addends(bias, work, place, TILE)
        part = rows, (first, stop), warp, lane
        sums, factors, position = multiply_tile(shared, position, work, part, TILE.block_m, TILE)
        if TILE.splits:
            write_split_tile(shared, (sums, factors, addends), (source, weights), out, work, place, TILE)
        else:
            # The compilers would work out every address ahead of the loop over tiles, and then spill them.
            place = Place(tile_row, rows, place.n0, expert, place.turn, warp, opaque(lane, turn))
            if TILE.partial_bytes and stop < work.split_steps:
                leave_sums(a_tiles + work.partials_start, scaled(sums, factors), 32 * warp + place.lane, TILE)
            else:
                if TILE.partial_bytes and first > 0:
                    others = blocks_before(own_share(tiles, work), work)
                    sums = add_sums(shared, scaled(sums, factors), position, others, 32 * warp + place.lane, TILE)
                    factors = gl.to_tensor(1.0), gl.to_tensor(1.0)
                write_tile(shared, (sums, factors, addends), (source, weights), out, work, place, TILE)
        turn = clusters + (read_claim(shared, done, TILE) if TILE.claims else turn)
        done += 1


@gluon.jit
def await_sort(tokens: tl.tensor, size: tl.tensor, thread: tl.tensor) -> None:
    """The launch after the sort lets no other start before that has ended, so later ones read its tiles at once."""
    element = (special_register("%ctaid.x") * 32 + thread) * 64
    if (thread < 32) & (element < size):  # Later, the first tokens would queue behind the weights.
        prefetch_line(tokens + element)
    await_kernel_before()


@gluon.constexpr_function
def producer_registers(tile: Tile) -> int:
    """It keeps an address for each 16 rows that it gathers. The tallest tiles leave it the fewest allowed."""
    if tile.gathers.value:
        return 40 if tile.block_m.value <= 64 else 56 if tile.consumers.value == 384 else 72
    return 32 if tile.consumers.value == 384 else 24 if tile.span.value and tile.block_m.value > 160 else 40


@gluon.constexpr_function
def consumer_registers(at_launch: int, producer: int, warpgroups: int) -> int:
    """Of four warpgroups, one produces, and one that has no work keeps the fewest registers allowed."""
    return (4 * at_launch - producer - 24 * (3 - warpgroups)) // warpgroups // 8 * 8


@gluon.jit(
    do_not_specialize=[
        "m",
        "n",
        "k",
        "split_steps",
        "top_k",
        "partials_start",
        "experts",
        "row_stride",
        "column_stride",
    ]
)
def hopper_wgmma_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    a_tiles: tl.tensor,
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
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    PACKS: tl.constexpr,
    GATHERS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    STREAM_K: tl.constexpr,
    CLAIMS: tl.constexpr,
    RESIDENT: tl.constexpr,
    STAGE_K: tl.constexpr,
    STAGES: tl.constexpr,
    REGISTERS: tl.constexpr,
) -> None:
    IS_HALF: tl.constexpr = a.dtype.element_ty == gl.float16
    TILE: tl.constexpr = tile_geometry(
        IS_HALF,
        LIMIT,
        ALPHA,
        OFFSET,
        RUN,
        RAGGED_K,
        BITS,
        SPAN,
        PACKS,
        GATHERS,
        BLOCK_M,
        BLOCK_N,
        INTERLEAVE,
        SPLIT_K,
        STREAM_K,
        CLAIMS,
        RESIDENT,
        STAGE_K,
        STAGES,
    )
    WARPGROUPS: tl.constexpr = TILE.consumers // 128
    PRODUCER_REGISTERS: tl.constexpr = producer_registers(TILE)
    shared, thread, warp = reserve_shared(TILE.size), special_register("%tid.x"), warp_index()
    if tile_experts is not None:
        if TILE.gate is not None and (GATHERS or RESIDENT):
            await_sort(a, divide(m, top_k)[0] * k, thread)
        let_next_kernel_start()
    work = Work(m, n, k, split_steps, top_k, partials_start, experts, tile_experts, tile_count, tile_rows)
    if warp >= 4 * WARPGROUPS:
        if warp < 4 * WARPGROUPS + 4:
            set_up_mbarriers(shared, thread & 127, TILE)
            barrier_sync(PRODUCER_BARRIER, 128)
            barrier_arrive(0, TILE.consumers + 128)
            if WARPGROUPS > 1:
                instruction(set_registers_code("dec", PRODUCER_REGISTERS))
            produce(shared, (a_tiles, row_stride), (b, scales), work, warp, TILE)
        elif WARPGROUPS == 2:
            instruction(set_registers_code("dec", 24))
            if STREAM_K and warp == 12:
                announce_sums(a_tiles, own_share(count_tiles(work, TILE), work), work, TILE)
    else:
        for first in gl.static_range(0, TABLE_ENTRIES, 128 * WARPGROUPS):
            if first + 128 * WARPGROUPS <= TABLE_ENTRIES or first + thread < TABLE_ENTRIES:
                write_table_entry(shared, first + thread, TILE)
        barrier_sync(0, TILE.consumers + 128)
        if WARPGROUPS > 1:
            instruction(set_registers_code("inc", consumer_registers(REGISTERS, PRODUCER_REGISTERS, WARPGROUPS)))
        if tile_experts is not None and RESIDENT:
            await_kernel_before()
        consume(shared, (a, row_stride, column_stride), (b, scales), bias, (out, a_tiles), work, warp, TILE)
