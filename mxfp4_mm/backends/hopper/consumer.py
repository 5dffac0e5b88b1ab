"""The wgmma kernel's loop over K. The weights are the MMA's rows, decoded in registers, so a tile may be 8 rows of A.

Sum 4i + 2j + c of lane 4r + q belongs to the warp's weight row r + 16j, and to row 8i + 2q + c of A.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.decode import decode_constants, row_bases, row_factor, row_table
from mxfp4_mm.backends.hopper.fragments import decode_batch, load_codes, load_scales, own_weights, stage_scales
from mxfp4_mm.backends.hopper.geometry import STAGE_BARRIER, Tile, mbarrier, next_stage
from mxfp4_mm.backends.hopper.promotion import no_totals, promote
from mxfp4_mm.backends.hopper.ptx import (
    barrier_arrive,
    fence_async_proxy,
    mbarrier_wait,
    wgmma,
    wgmma_await,
    wgmma_await_all,
    wgmma_commit,
    wgmma_fence,
)
from mxfp4_mm.backends.hopper.schedule import Work

WIDEST_MMA = gl.constexpr(192)  # ptxas holds one instruction to the registers that a thread is launched with.


@gluon.constexpr_function
def batching(rows: int, tile: Tile) -> tuple[int, int]:
    """The groups that are decoded and multiplied together, and the batches that may still run during a decode.

    ptxas reserves the registers of those throughout the kernel, so only the loop for a full tile has any.
    """
    groups = tile.stage_k.value // 32
    if rows < tile.block_m.value:
        return min(groups, 2 if tile.bits.value == 16 or rows > 128 else 4), 0
    return 2 if groups == 8 and rows <= 64 else 1, 1


@gluon.jit
def multiply_batch(
    sums: tl.tuple, fragments: tl.tuple, a: tl.tensor, keep: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A wgmma takes 32 bytes of each row of A. Its descriptor counts in units of 16."""
    FIRST: tl.constexpr = GROUP * TILE.row_bytes // TILE.stage_k
    HALF: tl.constexpr = TILE.block_m // 16 * 4
    fragments = wgmma_fence(fragments)
    for i in gl.static_range(FIRST, FIRST + len(fragments) // 4):
        descriptor = ((a & 0x3FFFF) >> 4) + (i // 4 * 64 + i % 4 * 2)
        four, kept = fragments[4 * (i - FIRST) : 4 * (i - FIRST) + 4], keep if i == 0 else 1
        if len(sums) > HALF and TILE.block_m > WIDEST_MMA:
            upper = wgmma(sums[:HALF], four, descriptor, kept, TILE)
            sums = upper + wgmma(sums[HALF:], four, descriptor + HALF * TILE.row_bytes // 8, kept, TILE)
        else:
            sums = wgmma(sums, four, descriptor, kept, TILE)
    wgmma_commit()
    return sums


@gluon.jit
def await_stage(shared: tl.tensor, stage: tl.tensor, phase: tl.tensor, TILE: tl.constexpr) -> None:
    mbarrier_wait(mbarrier(shared, stage, TILE), phase)
    if TILE.gathers:
        fence_async_proxy()


@gluon.jit
def release(stage: tl.tensor, step: tl.tensor, stop: tl.tensor, TILE: tl.constexpr) -> None:
    """Hand the stage of `step` back to the producer. Where K is split, the producer stops after its last copy."""
    awaited = stage >= 0
    if TILE.splits:
        awaited &= step + TILE.stages < stop
    barrier_arrive(gl.where(awaited, STAGE_BARRIER + stage, -1), 2 * TILE.block_n + 128)


@gluon.jit
def multiply_rows(
    shared: tl.tensor,
    position: tl.tuple,
    work: Work,
    steps: tl.tuple,
    warp: tl.tensor,
    lane: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile's sums, the factors of this thread's two rows of weights, and the position in the pipeline after it.

    A warp issues in order, so each batch is loaded from shared memory before the one before it is multiplied.
    """
    stage, phase = position
    origin, stop = steps
    first = origin
    if TILE.interleave > 1:
        stage, warp = warp >> 2, warp & 3
        first += stage
    GROUPS: tl.constexpr = TILE.stage_k // 32
    BATCH: tl.constexpr = batching(ROWS, TILE)[0]
    PENDING: tl.constexpr = batching(ROWS, TILE)[1]
    LOAD: tl.constexpr = BATCH if TILE.gathers else min(GROUPS, 4)  # groups at once
    codes, scales = own_weights(shared, warp, lane, TILE)
    constants = decode_constants(shared, lane, TILE)

    if not TILE.splits or first < stop:
        await_stage(shared, stage, phase, TILE)
    at = stage * TILE.stage_bytes
    scale_words = (load_scales(scales + at, lane & 3, work.k, first * TILE.stage_k & -256, 0, 256, TILE),)
    bases = row_bases(scale_words[0], TILE)
    tables = [row_table(shared, base, TILE) for base in bases]
    filler = bases[0] - 1 | bases[1] - 1 << 8
    if TILE.ragged_k or TILE.stage_k < 256 or TILE.gathers:
        scale_words = stage_scales(scales + at, lane, work.k, first, filler, TILE)
    loaded = load_codes(codes + at, scale_words, tables, 0, LOAD, TILE)

    sums, totals = (gl.to_tensor(0.0),) * (ROWS // 2), no_totals(ROWS, TILE)
    # The steps from one promotion to the next.
    RUN: tl.constexpr = TILE.interleave if TILE.interleave > 1 or not TILE.span else TILE.span // TILE.stage_k
    if not TILE.splits:
        gl.assume(stop > first)
    # A share of stream-K may begin within a span.
    lowest, limit = first & -RUN if TILE.partial_bytes else first, stop if TILE.span else gl.minimum(stop, first + 1)
    for run in range(lowest, limit, RUN):
        start = gl.maximum(run, first) if TILE.partial_bytes else run
        end = gl.minimum(run + RUN, stop) if TILE.span else stop
        previous, released, a = gl.to_tensor(-1), start, shared
        gl.assume(end > start)
        for step in range(start, end, TILE.interleave):
            a, present = shared + TILE.a + (step - origin if TILE.resident else stage) * TILE.a_pitch, stage
            for group in gl.static_range(0, GROUPS, BATCH):
                if group == PENDING * BATCH:
                    release(previous, released, stop, TILE)
                # ptxas serializes the wgmmas if a branch, as this wait is, cuts off fewer batches than run at once.
                if group == max(GROUPS - (PENDING + 1) * BATCH, 0):
                    following = next_stage(stage, phase, TILE.interleave, TILE)
                    more = step + TILE.interleave < stop  # The last step loads from its own stage again, in vain.
                    ahead = gl.where(more, following[0], stage)
                    await_stage(shared, ahead, gl.where(more, following[1], phase), TILE)
                    stage, phase = following
                if group + BATCH == GROUPS:
                    at = ahead * TILE.stage_bytes
                    scale_words = stage_scales(scales + at, lane, work.k, step + TILE.interleave, filler, TILE)
                fragments = decode_batch(loaded[group % LOAD * 2 : (group % LOAD + BATCH) * 2], constants, TILE)
                if (group + BATCH) % LOAD == 0:
                    loaded = load_codes(codes + at, scale_words, tables, (group + BATCH) % GROUPS, LOAD, TILE)
                sums = multiply_batch(sums, fragments, a, step - start, group, TILE)
                wgmma_await(PENDING)  # The registers of the fragments before are free again.
            previous, released = present, step
        if TILE.span:
            totals, sums = promote(totals, sums, a - TILE.factor_bytes, lane, TILE)
        else:
            sums = wgmma_await_all(sums)
        release(previous, released, stop, TILE)
    if TILE.span and len(totals) == len(sums):
        sums = totals
    spare = (gl.to_tensor(0.0),) * ((TILE.block_m - ROWS) // 2)
    return sums + spare, [row_factor(base, TILE) for base in bases], (stage, phase)


@gluon.jit
def multiply_tile(
    shared: tl.tensor, position: tl.tuple, work: Work, place: tl.tuple, ROWS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """An expert's last tile is part empty. wgmma's size is compiled in, so there is a loop for each of several."""
    rows, steps, warp, lane = place
    FEWER: tl.constexpr = (ROWS - 1) // 32 * 32 if ROWS > 32 else 16
    if work.tile_count is not None and ROWS > 16 and not TILE.splits and rows <= FEWER:
        result = multiply_tile(shared, position, work, place, FEWER, TILE)
    else:
        result = multiply_rows(shared, position, work, steps, warp, lane, ROWS, TILE)
    return result
