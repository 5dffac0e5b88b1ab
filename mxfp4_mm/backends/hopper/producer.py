"""The warpgroup that fills the wgmma kernel's pipeline stages.

A stage of prepared A is contiguous, so one bulk copy moves it. The weights, and A as it lies, come in short runs that
may end with M, N or K, and go by cp.async. A tensor map would cost host time on every call. An mbarrier says that a
stage is full, and a hardware barrier that it is free again.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.claims import claim_tile, share_claim
from mxfp4_mm.backends.hopper.geometry import COUNTERS_BYTES, STAGE_BARRIER, mbarrier, next_stage
from mxfp4_mm.backends.hopper.ptx import (
    await_copies,
    await_kernel_before,
    barrier_sync,
    bulk_copy,
    copy_async,
    copy_or_zero_async,
    divide,
    from_lane,
    l2_policy,
    mbarrier_arrive_after_copies,
    mbarrier_expect,
    opaque,
    reduce_warp,
    special_register,
)
from mxfp4_mm.backends.hopper.schedule import (
    Work,
    count_tiles,
    expert_weights,
    locate_tile,
    own_share,
    parts_of,
    result_row,
    source_row,
    tile_and_steps,
    tile_range,
)
from mxfp4_mm.backends.hopper.stream_k import blocks_before, fetch_sums

SHORT_STREAM_KB = gl.constexpr(300_000)


@gluon.jit
def swizzled_row(row: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Where a row's codes lie among its panel's 16, so that a quad's groups are in different banks."""
    return row ^ ((group & 1) * 4 + (group & 2))


@gluon.jit
def copy_weights(
    shared: tl.tensor,
    stage: tl.tensor,
    weights: tl.tuple,
    place: tl.tuple,
    policy: tl.tensor,
    work: Work,
    TILE: tl.constexpr,
) -> None:
    """Each thread copies 16 bytes of every panel of 16 rows, and some of them 16 bytes of scales."""
    b, scales = weights
    n0, step = place
    PANEL: tl.constexpr = 8 * TILE.stage_k
    AT_ONCE: tl.constexpr = 2048 // PANEL
    thread, pitch = special_register("%tid.x") & 127, 8 * work.k
    if TILE.block_m * TILE.block_n > 160 * 128 and not TILE.gathers:  # No registers are left for keeping addresses.
        thread, pitch = opaque(thread, step), opaque(pitch, step)
    # ptxas miscompiles a hinted cp.async whose address has a uniform part. It cannot take this one apart.
    to = gl.maximum(shared + stage * TILE.stage_bytes + 16 * thread, thread)
    panel, byte = divide(16 * thread, PANEL)
    if not TILE.gathers:
        byte = swizzled_row(byte >> 4, byte >> 8) * 16
    row, byte = n0 + 16 * panel, step * PANEL + byte
    rows = gl.where(byte < pitch, work.n - row, 0)
    b += (row >> 4) * pitch + byte
    for i in gl.static_range(0, TILE.block_n // 16, AT_ONCE):
        copy_async(to + i * PANEL, b + i * pitch, 16 * i < rows, policy)
    row = n0 + (thread >> 4) * 32
    scales += (row >> 5) * (work.k + 255 & -256) + (step * TILE.stage_k & -256) + (thread & 15) * 16
    copy_async(to + TILE.scales, scales, (thread < TILE.block_n // 2) & (row < work.n), policy)


@gluon.jit
def copy_a(
    shared: tl.tensor, stage: tl.tensor, a_tiles: tl.tensor, index: tl.tensor, rows: tl.tensor, TILE: tl.constexpr
) -> None:
    """Every SM reads A. With a cache hint of evict_normal, those reads come at half the rate."""
    full, size = mbarrier(shared, stage, TILE), TILE.factor_bytes + rows * TILE.row_bytes
    source = a_tiles + (COUNTERS_BYTES + index * (TILE.factor_bytes + TILE.block_m * TILE.row_bytes))
    mbarrier_expect(full, size)
    bulk_copy(shared + stage * TILE.stage_bytes + TILE.a - TILE.factor_bytes, source, size, full)


@gluon.jit
def row_offsets(work: Work, tile_row: tl.tensor, pitch: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Where this thread's rows of A start, or a negative number. Eight threads share a row."""
    offsets: tl.tuple = ()
    for first in gl.static_range(0, TILE.block_m, 16):
        row = source_row(work, tile_row, first + (special_register("%tid.x") >> 3 & 15), TILE)
        offsets += (gl.where(row < 0, -1, row * pitch),)
    return offsets


@gluon.jit
def gather_rows(
    to: tl.tensor, a: tl.tensor, offsets: tl.tuple, k0: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> None:
    """A stage of 16-bit A, from its rows as they lie."""
    row, piece = special_register("%tid.x") >> 3 & 15, special_register("%tid.x") & 7
    line = gl.maximum(to + (row >> 3) * 8 * TILE.row_bytes + (row & 7) * 128 + ((piece ^ row) & 7) * 16, row)
    start = k0 + piece * 8
    for i in gl.static_range(len(offsets)):
        for j in gl.static_range(0, TILE.stage_k, 64):
            past = start + j >= k if TILE.ragged_k else False
            copy_or_zero_async(line + 16 * (i * TILE.row_bytes + j), a + start + offsets[i] + j, offsets[i] >= 0, past)


@gluon.jit
def look_up_tile(index: tl.tensor, work: Work, TILE: tl.constexpr) -> tl.tuple:
    """Where a tile lies and, for experts, in each lane the pair in one of each 8 of its rows."""
    tile_row, n0, expert = locate_tile(index, work, TILE)
    lane, pairs = special_register("%laneid"), gl.to_tensor(0)
    if work.tile_count is not None:  # Each lane loads the expert, as a move to a uniform register would wait for it.
        expert = gl.load(work.tile_experts + opaque(tile_row, lane))
        pairs = result_row(work, tile_row, gl.minimum(8 * lane, TILE.block_m - 8), TILE)
    return tile_row, n0, expert, pairs


@gluon.jit
def evicts_first(work: Work, tiles: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Weights that are read once should replace each other in L2, not lines that need writing back.

    That saves some microseconds once, but costs a few percent of the bandwidth. So long streams of experts do without.
    """
    if work.tile_count is None:
        first = work.m <= 2 * TILE.block_m
    else:
        gate_up_kb = tiles.to(gl.int64) * (work.k * TILE.block_n >> (10 if TILE.gate is None else 11))
        first = (gate_up_kb < SHORT_STREAM_KB) & (TILE.block_m <= 64)
    return first


@gluon.jit
def fill_stages(
    shared: tl.tensor,
    a: tl.tensor,
    tile: tl.tuple,
    steps: tl.tuple,
    position: tl.tuple,
    policy: tl.tensor,
    work: Work,
    warp: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The block's first `early` stages have their weights already."""
    weights, tile_row, n0, rows, offsets = tile
    first, stop, early = steps
    stage, filled = position
    for step in range(first, stop):
        if filled >= TILE.stages:
            barrier_sync(STAGE_BARRIER + stage, 2 * TILE.block_n + 128)
        if not TILE.gathers and not TILE.resident and warp & 3 == 3:
            copy_a(shared, stage, a, tile_row * parts_of(work.k, TILE.stage_k) + step, rows, TILE)
        if filled >= early:
            copy_weights(shared, stage, weights, (n0, step), policy, work, TILE)
        if TILE.gathers:
            gather_rows(shared + stage * TILE.stage_bytes + TILE.a, a, offsets, step * TILE.stage_k, work.k, TILE)
        if TILE.gathers or filled >= early:
            mbarrier_arrive_after_copies(mbarrier(shared, stage, TILE))
        stage = next_stage(stage, 0, 1, TILE)[0]
        filled += 1
    return stage, filled


@gluon.jit
def produce(
    shared: tl.tensor,
    source: tl.tuple,
    weights: tl.tuple,
    work: Work,
    warp: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The weights of the first stages are requested while the launch before still writes A."""
    a, row_stride = source
    COPIES: tl.constexpr = not TILE.gathers and not TILE.resident
    tiles = count_tiles(work, TILE)
    start, turns, clusters = tile_range(tiles, work, TILE)
    index, first, stop = tile_and_steps(start, tiles, work, TILE)
    policy = gl.where(evicts_first(work, tiles, TILE), l2_policy("evict_first"), l2_policy("evict_normal"))
    early, upcoming = gl.to_tensor(0), look_up_tile(index, work, TILE)
    if COPIES or (TILE.gathers and work.tile_count is not None):
        # An SM that is done with the experts' first GEMM keeps DRAM busy until the others are.
        SECOND: tl.constexpr = work.tile_count is not None and TILE.gate is None
        EARLY: tl.constexpr = TILE.stages if SECOND else min(max(512 // TILE.stage_k, TILE.interleave), TILE.stages)
        early = gl.where(start < turns, gl.minimum(EARLY, stop - first), 0)
        own = expert_weights(weights, upcoming[2], work)
        for i in range(early):
            copy_weights(shared, i, own, (upcoming[1], first + i), policy, work, TILE)
            if COPIES:
                mbarrier_arrive_after_copies(mbarrier(shared, i, TILE))
        await_kernel_before()
    stage, filled = gl.to_tensor(0), gl.to_tensor(0)
    turn, done = start, gl.to_tensor(0)
    while turn < turns:
        index, first, stop = tile_and_steps(turn, tiles, work, TILE)
        if work.tile_count is None:
            tile_row, n0, expert = locate_tile(index, work, TILE)
            rows = gl.minimum(work.m - tile_row * TILE.block_m + 7 & -8, TILE.block_m)
        else:  # A tile ahead, as a load waits behind all the copies. It leaves the lines in L1 for the consumers.
            tile_row, n0, expert, pairs = upcoming
            expert = from_lane(expert, 0)
            rows = gl.minimum(reduce_warp(gl.where(pairs >= 0, 8, 0), "add.s32"), TILE.block_m)
        offsets = row_offsets(work, tile_row, row_stride, TILE) if TILE.gathers else ()
        tile = expert_weights(weights, expert, work), tile_row, n0, rows, offsets
        if TILE.claims:
            # Tall tiles differ in height, so they claim late. Short ones need half a tile to hide the latency.
            LATE: tl.constexpr = TILE.block_m > 64
            if not LATE:
                claim = claim_tile(a)
            until = stop - 1 if LATE else stop >> 1
            stage, filled = fill_stages(
                shared, a, tile, (first, until, early), (stage, filled), policy, work, warp, TILE
            )
            if LATE:
                claim = claim_tile(a)
            first, turn = until, share_claim(shared, claim, done, TILE)
        turn += clusters
        if work.tile_count is not None:
            upcoming = look_up_tile(gl.minimum(tile_and_steps(turn, tiles, work, TILE)[0], tiles - 1), work, TILE)
        stage, filled = fill_stages(shared, a, tile, (first, stop, early), (stage, filled), policy, work, warp, TILE)
        done += 1
    if TILE.partial_bytes:
        others = blocks_before(own_share(tiles, work), work)
        stage, filled = fetch_sums(shared, (a, a + work.partials_start), (stage, filled), others, warp, TILE)
    if not TILE.splits:  # With K split, the consumers release only the stages that are filled again.
        for _ in range(TILE.stages):
            if stage < filled:
                barrier_sync(STAGE_BARRIER + stage, 2 * TILE.block_n + 128)
            stage = next_stage(stage, 0, 1, TILE)[0]
    await_copies()
