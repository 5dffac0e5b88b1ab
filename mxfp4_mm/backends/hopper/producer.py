"""The warpgroup that fills the wgmma kernel's pipeline stages.

A stage of prepared A is contiguous, so one bulk copy moves it. The weights and gathered A come in short runs that may
end with M, N or K, and go by cp.async. A tensor map would cost host time on every call.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import COUNTERS_BYTES
from mxfp4_mm.backends.hopper.fragments import swizzled_row
from mxfp4_mm.backends.hopper.pipeline import Writer, advance_writer, await_free, mbarrier
from mxfp4_mm.backends.hopper.ptx import await_kernel_before, bulk_copy, mbarrier_arrive_after_copies, mbarrier_expect
from mxfp4_mm.backends.hopper.scales import send_scales
from mxfp4_mm.backends.hopper.scheduler import (
    Steps,
    Tile,
    advance,
    claim_tile,
    current_tile,
    has_tile,
    index_and_steps,
    last_position,
    locate_tile,
    next_turn,
    ordered_step,
    own_share,
    publish_claim,
    start_scheduler,
)
from mxfp4_mm.backends.hopper.stream_k import fetch_partials
from mxfp4_mm.backends.hopper.work import Weights, Work, expert_weights, parts_of, result_row, source_row
from mxfp4_mm.backends.nvidia.ptx import (
    Words,
    await_copies,
    copy_async,
    copy_or_zero_async,
    divide,
    from_lane,
    l2_policy,
    opaque,
    reduce_warp,
    special_register,
)

SHORT_STREAM_KB = gl.constexpr(300_000)


class Copies(NamedTuple):
    """What the stages of one tile are filled from."""

    tile: Tile
    weights: Weights  # the expert's
    policy: tl.tensor  # for those, in L2
    rows: tl.tensor  # of prepared A, in whole eights
    row_offsets: Words  # of gathered A


@gluon.jit
def copy_weights(
    shared: tl.tensor,
    stage: tl.tensor,
    weights: Weights,
    n0: tl.tensor,
    step: tl.tensor,
    policy: tl.tensor,
    work: Work,
    config: tl.constexpr,
) -> None:
    """Each thread copies 16 bytes of every panel of 16 rows, and some of them 16 bytes of scales."""
    codes, scales = weights
    PANEL: tl.constexpr = 8 * config.stage_k
    AT_ONCE: tl.constexpr = 2048 // PANEL
    thread, pitch = special_register("%tid.x") & 127, 8 * work.k
    if (config.block_m > 160 or config.block_n > 128) and config.source != "gathered":
        thread, pitch = opaque(thread, step), opaque(pitch, step)  # No registers are left for keeping addresses.
    # ptxas miscompiles a hinted cp.async whose address has a uniform part. It cannot take this one apart.
    to = gl.maximum(shared + stage * config.smem.stage_bytes + 16 * thread, thread)
    panel, byte = divide(16 * thread, PANEL)
    if config.source != "gathered":
        byte = swizzled_row(byte >> 4, byte >> 8) * 16
    row, byte = n0 + 16 * panel, step * PANEL + byte
    rows = gl.where(byte < pitch, work.n - row, 0)
    codes += (row >> 4) * pitch + byte
    for i in gl.static_range(0, config.block_n // 16, AT_ONCE):
        copy_async(to + i * PANEL, codes + i * pitch, 16 * i < rows, policy)
    row = n0 + (thread >> 4) * 32
    scales += (row >> 5) * (work.k + 255 & -256) + (step * config.stage_k & -256) + (thread & 15) * 16
    copy_async(to + config.smem.scales, scales, (thread < config.block_n // 2) & (row < work.n), policy)


@gluon.jit
def copy_prepared(
    shared: tl.tensor, stage: tl.tensor, index: tl.tensor, rows: tl.tensor, work: Work, config: tl.constexpr
) -> None:
    """Every SM reads A. With a cache hint of evict_normal, those reads come at half the rate."""
    FACTORS: tl.constexpr = config.smem.factor_bytes
    full, size = mbarrier(shared, stage, config), FACTORS + rows * config.smem.row_bytes
    source = work.scratch + (COUNTERS_BYTES + index * (FACTORS + config.block_m * config.smem.row_bytes))
    mbarrier_expect(full, size)
    bulk_copy(shared + stage * config.smem.stage_bytes + config.smem.a - FACTORS, source, size, full)


@gluon.jit
def row_offsets(work: Work, tile_row: tl.tensor, config: tl.constexpr) -> Words:
    """Where this thread's rows of A start, or a negative number. Eight threads share a row."""
    offsets: Words = ()
    for first in gl.static_range(0, config.block_m, 16):
        row = source_row(work, tile_row, first + (special_register("%tid.x") >> 3 & 15), config)
        offsets += (gl.where(row < 0, -1, row * work.source.row_stride),)
    return offsets


@gluon.jit
def gather_rows(to: tl.tensor, offsets: Words, k0: tl.tensor, work: Work, config: tl.constexpr) -> None:
    ROW: tl.constexpr = config.smem.row_bytes
    row, piece = special_register("%tid.x") >> 3 & 15, special_register("%tid.x") & 7
    line = gl.maximum(to + (row >> 3) * 8 * ROW + (row & 7) * 128 + ((piece ^ row) & 7) * 16, row)
    start = k0 + piece * 8
    for i in gl.static_range(len(offsets)):
        for j in gl.static_range(0, config.stage_k, 64):
            past = start + j >= work.k if config.ragged_k else False
            copy_or_zero_async(line + 16 * (i * ROW + j), work.scratch + start + offsets[i] + j, offsets[i] >= 0, past)


@gluon.jit
def look_ahead(index: tl.tensor, work: Work, config: tl.constexpr) -> tuple[Tile, tl.tensor]:
    """Starts the loads that say where a sorted tile lies. Each lane also gets the pair in one of each 8 rows."""
    row, n0, expert = locate_tile(index, work, config)
    lane, pairs = special_register("%laneid"), gl.to_tensor(0)
    if config.routing == "sorted":  # Each lane loads the expert, as a move to a uniform register would wait for it.
        expert = gl.load(work.tile_experts + opaque(row, lane))
        pairs = result_row(work, row, gl.minimum(8 * lane, config.block_m - 8), config)
    return Tile(row, n0, expert), pairs


@gluon.jit
def evicts_first(work: Work, tiles: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Weights that are read once should replace each other in L2, not lines that need writing back.

    That saves some microseconds once, but costs a few percent of the bandwidth. So long streams of experts do without.
    """
    if config.routing == "sorted":
        gate_up_kb = tiles.to(gl.int64) * (work.k * config.block_n >> (10 if config.follows_gemm else 11))
        first = (gate_up_kb < SHORT_STREAM_KB) & (config.block_m <= 64)
    else:
        first = work.m <= 2 * config.block_m
    return first


@gluon.jit
def request_early(
    shared: tl.tensor, writer: Writer, copies: Copies, steps: Steps, work: Work, config: tl.constexpr
) -> tl.tensor:
    """Requests the first weights while the launch before still writes A. Gives the writer's count after them."""
    # An SM that is done with the experts' first GEMM keeps DRAM busy until the others are.
    USUAL: tl.constexpr = min(max(512 // config.stage_k, config.interleave), config.smem.stages)
    MOST: tl.constexpr = config.smem.stages if config.follows_gemm else USUAL
    for position in range(steps.first, gl.minimum(steps.first + MOST, last_position(steps, config))):
        step = ordered_step(steps, position, config)
        if config.interleave == 1 or step < steps.stop:
            await_free(shared, writer, config)
            copy_weights(shared, writer.stage, copies.weights, copies.tile.n0, step, copies.policy, work, config)
            if config.source == "prepared":
                mbarrier_arrive_after_copies(mbarrier(shared, writer.stage, config))
        writer = advance_writer(writer, config)
    return writer.filled


@gluon.jit
def fill_stage(
    shared: tl.tensor,
    writer: Writer,
    copies: Copies,
    step: tl.tensor,
    early: tl.tensor,
    warp: tl.tensor,
    work: Work,
    config: tl.constexpr,
) -> None:
    """The block's first `early` stages have their weights already."""
    if writer.filled >= early:
        await_free(shared, writer, config)
    if config.source == "prepared" and warp & 3 == 3:
        index = copies.tile.row * parts_of(work.k, config.stage_k) + step
        copy_prepared(shared, writer.stage, index, copies.rows, work, config)
    if writer.filled >= early:
        copy_weights(shared, writer.stage, copies.weights, copies.tile.n0, step, copies.policy, work, config)
    if config.source == "gathered":
        to = shared + writer.stage * config.smem.stage_bytes + config.smem.a
        gather_rows(to, copies.row_offsets, step * config.stage_k, work, config)
    if config.source == "gathered" or writer.filled >= early:
        mbarrier_arrive_after_copies(mbarrier(shared, writer.stage, config))


@gluon.jit
def fill_stages(
    shared: tl.tensor,
    writer: Writer,
    copies: Copies,
    steps: Steps,
    early: tl.tensor,
    warp: tl.tensor,
    work: Work,
    config: tl.constexpr,
) -> Writer:
    for position in range(steps.first, last_position(steps, config)):
        step = ordered_step(steps, position, config)
        if config.interleave == 1 or step < steps.stop:
            fill_stage(shared, writer, copies, step, early, warp, work, config)
        writer = advance_writer(writer, config)
    return writer


@gluon.jit
def produce(shared: tl.tensor, warp: tl.tensor, work: Work, config: tl.constexpr) -> None:
    scheduler = start_scheduler(work, config)
    index, steps = index_and_steps(scheduler.turn, scheduler.tiles, work, config)
    policy = gl.where(evicts_first(work, scheduler.tiles, config), l2_policy("evict_first"), l2_policy("evict_normal"))
    writer, early = Writer(gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)), gl.to_tensor(0)
    upcoming, pairs = look_ahead(index, work, config)
    WAITS: tl.constexpr = config.source == "prepared" or (config.source == "gathered" and config.routing == "sorted")
    while has_tile(scheduler):
        if config.routing == "sorted":
            steps = index_and_steps(scheduler.turn, scheduler.tiles, work, config)[1]
            tile = Tile(upcoming.row, upcoming.n0, from_lane(upcoming.expert, 0))
            rows = gl.minimum(reduce_warp(gl.where(pairs >= 0, 8, 0), "add.s32"), config.block_m)
        else:
            tile, steps = current_tile(scheduler, work, config)
            rows = gl.minimum(work.m - tile.row * config.block_m + 7 & -8, config.block_m)
        offsets = row_offsets(work, tile.row, config) if config.source == "gathered" else ()
        copies = Copies(tile, expert_weights(work, tile.expert), policy, rows, offsets)
        writer = send_scales(shared, writer, copies.weights.scales, tile.n0, steps, work, config)
        if WAITS and early == 0:
            early = request_early(shared, writer, copies, steps, work, config)
            await_kernel_before()
        if config.scheduling == "dynamic":
            # Tall tiles differ in height, so they claim late. Short ones need half a tile to hide the latency.
            LATE: tl.constexpr = config.block_m > 64
            if not LATE:
                claim = claim_tile(work)
            until = steps.stop - 1 if LATE else steps.stop >> 1
            writer = fill_stages(shared, writer, copies, Steps(steps.first, until), early, warp, work, config)
            if LATE:
                claim = claim_tile(work)
            publish_claim(scheduler, claim, shared, config)
            steps = Steps(until, steps.stop)
        turn = next_turn(scheduler, shared, False, config)
        if config.routing == "sorted":
            # A tile ahead, as a load waits behind all the copies. It leaves the lines in L1 for the consumers.
            index = gl.minimum(index_and_steps(turn, scheduler.tiles, work, config)[0], scheduler.tiles - 1)
            upcoming, pairs = look_ahead(index, work, config)
        writer = fill_stages(shared, writer, copies, steps, early, warp, work, config)
        scheduler = advance(scheduler, turn)
    if WAITS:  # Also with no tile, since the launch after this one waits only for this one.
        await_kernel_before()
    if config.scheduling == "stream_k":
        fetch_partials(shared, writer, own_share(scheduler.tiles, work, config), warp, work, config)
    await_copies()  # They must not outlive their thread.
