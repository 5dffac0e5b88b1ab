"""The wgmma kernel's loop over K. The weights are the MMA's rows, decoded in registers, so a tile may be 8 rows of A.

Sum 4i + 2j + c of lane 4r + q belongs to the warp's weight row r + 16j, and to row 8i + 2q + c of A.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.fragments import (
    Codes,
    Decoder,
    decode_batch,
    load_codes,
    load_scales,
    own_weights,
    row_bases,
    stage_scales,
)
from mxfp4_mm.backends.hopper.pipeline import Reader, advance_reader, await_full, release
from mxfp4_mm.backends.hopper.promotion import no_totals, promote
from mxfp4_mm.backends.hopper.ptx import wgmma, wgmma_await, wgmma_await_all, wgmma_commit, wgmma_fence
from mxfp4_mm.backends.hopper.scheduler import Steps
from mxfp4_mm.backends.hopper.work import Place, Product, Work
from mxfp4_mm.backends.nvidia.decode import decode_constants, row_factor, row_table
from mxfp4_mm.backends.nvidia.ptx import Sums, Words

WIDEST_MMA = gl.constexpr(192)  # ptxas holds one instruction to the registers that a thread is launched with.


class Cursor(NamedTuple):
    """Where a consumer is in K. A warp issues in order, so it loads each batch before it multiplies the one before."""

    reader: Reader
    at: tl.tensor  # the byte at which the stage of `loaded` starts
    scales: Words  # of that stage
    loaded: Codes


class Held(NamedTuple):
    """A stage that wgmmas may still be reading, or -1, and its step."""

    stage: tl.tensor
    step: tl.tensor


@gluon.constexpr_function
def batch_groups(rows: int, block_m: int, stage_k: int, bits: int) -> int:
    """The groups of 32 of K that are decoded and multiplied together, in the loop for `rows` of a tile."""
    if rows < block_m:
        return min(stage_k // 32, 2 if bits == 16 or rows > 128 else 4)
    return 2 if stage_k == 256 and rows <= 64 else 1


@gluon.jit
def multiply_batch(
    sums: Sums, fragments: Words, a: tl.tensor, keep: tl.tensor, GROUP: tl.constexpr, config: tl.constexpr
) -> Sums:
    """A wgmma takes 32 bytes of each row of A. Its descriptor counts in units of 16."""
    FIRST: tl.constexpr = GROUP * config.smem.row_bytes // config.stage_k
    HALF: tl.constexpr = config.block_m // 16 * 4
    fragments = wgmma_fence(fragments)
    for i in gl.static_range(FIRST, FIRST + len(fragments) // 4):
        descriptor = ((a & 0x3FFFF) >> 4) + (i // 4 * 64 + i % 4 * 2)
        four, kept = fragments[4 * (i - FIRST) : 4 * (i - FIRST) + 4], keep if i == 0 else 1
        if len(sums) > HALF and config.block_m > WIDEST_MMA:
            upper = wgmma(sums[:HALF], four, descriptor, kept, config)
            sums = upper + wgmma(sums[HALF:], four, descriptor + HALF * config.smem.row_bytes // 8, kept, config)
        else:
            sums = wgmma(sums, four, descriptor, kept, config)
    wgmma_commit()
    return sums


@gluon.jit
def await_next_stage(shared: tl.tensor, reader: Reader, steps: Steps, config: tl.constexpr) -> tuple[Reader, tl.tensor]:
    """The reader for the next step, and the stage to load from. The last step loads from its own again, in vain."""
    following = advance_reader(reader, config.interleave, config)
    more = steps.first + config.interleave < steps.stop
    stage = gl.where(more, following.stage, reader.stage)
    await_full(shared, Reader(stage, gl.where(more, following.phase, reader.phase)), config)
    return following, stage


@gluon.jit
def multiply_stage(
    shared: tl.tensor,
    sums: Sums,
    keep: tl.tensor,
    a: tl.tensor,
    cursor: Cursor,
    held: Held,
    decoder: Decoder,
    steps: Steps,
    k: tl.tensor,
    config: tl.constexpr,
) -> tuple[Sums, Cursor]:
    """Load, decode and multiply the first of `steps`, whose A is at `a`. Without `keep`, the sums start from zero."""
    GROUPS: tl.constexpr = config.stage_k // 32
    BATCH: tl.constexpr = batch_groups(2 * len(sums), config.block_m, config.stage_k, config.bits)
    # Batches that may still run during a decode. ptxas never frees their registers, so only a full tile has any.
    PENDING: tl.constexpr = 1 if 2 * len(sums) == config.block_m else 0
    LOADED: tl.constexpr = len(cursor.loaded) // 2
    reader, at, scales, loaded = cursor
    for group in gl.static_range(0, GROUPS, BATCH):
        if group == PENDING * BATCH:
            release(held.stage, held.step, steps.stop, config)
        # ptxas serializes the wgmmas if a branch, as this wait is, cuts off fewer batches than run at once.
        if group == max(GROUPS - (PENDING + 1) * BATCH, 0):
            reader, ahead = await_next_stage(shared, reader, steps, config)
        if group + BATCH == GROUPS:
            at = ahead * config.smem.stage_bytes
            scales = stage_scales(decoder, at, k, steps.first + config.interleave, config)
        fragments = decode_batch(loaded[group % LOADED * 2 : (group % LOADED + BATCH) * 2], decoder, config)
        if (group + BATCH) % LOADED == 0:
            loaded = load_codes(decoder, at, scales, (group + BATCH) % GROUPS, LOADED, config)
        sums = multiply_batch(sums, fragments, a, keep, group, config)
        wgmma_await(PENDING)  # The registers of the fragments before are free again.
    return sums, Cursor(reader, at, scales, loaded)


@gluon.jit
def open_tile(
    shared: tl.tensor,
    reader: Reader,
    steps: Steps,
    warp: tl.tensor,
    lane: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Decoder, Cursor, Words]:
    """Waits for the first stage, takes the rows' bases from it, and loads the first batch."""
    codes, row_scales = own_weights(shared, warp, lane, config)
    constants = decode_constants(shared + config.smem.table, lane)
    if not config.splits or steps.first < steps.stop:
        await_full(shared, reader, config)
    at = reader.stage * config.smem.stage_bytes
    scales = (load_scales(row_scales + at, lane & 3, k, steps.first * config.stage_k & -256, 0, 256, config),)
    bases = row_bases(scales[0], config)
    tables = [row_table(shared + config.smem.table, base, config.decode) for base in bases]
    decoder = Decoder(codes, row_scales, tables, bases[0] - 1 | bases[1] - 1 << 8, constants, lane)
    if config.ragged_k or config.stage_k < 256 or config.source == "gathered":
        scales = stage_scales(decoder, at, k, steps.first, config)
    BATCH: tl.constexpr = batch_groups(ROWS, config.block_m, config.stage_k, config.bits)
    loaded = load_codes(
        decoder, at, scales, 0, BATCH if config.source == "gathered" else min(config.stage_k // 32, 4), config
    )
    return decoder, Cursor(reader, at, scales, loaded), bases


@gluon.jit
def multiply_rows(
    shared: tl.tensor,
    reader: Reader,
    steps: Steps,
    warp: tl.tensor,
    lane: tl.tensor,
    work: Work,
    ROWS: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Product, Reader]:
    """The product of a tile's first ROWS rows, a span of K at a time."""
    first, stop = steps
    if config.interleave > 1:
        reader, warp = Reader(warp >> 2, reader.phase), warp & 3
        first += reader.stage
    decoder, cursor, bases = open_tile(shared, reader, Steps(first, stop), warp, lane, work.k, ROWS, config)
    sums, totals = (gl.to_tensor(0.0),) * (ROWS // 2), no_totals(ROWS, config)
    # The steps from one promotion to the next.
    RUN: tl.constexpr = config.interleave if config.interleave > 1 or not config.span else config.span // config.stage_k
    STREAM_K: tl.constexpr = config.scheduling == "stream_k"  # Its shares may begin within a span.
    if not config.splits:
        gl.assume(stop > first)
    for run in range(first & -RUN if STREAM_K else first, stop if config.span else gl.minimum(stop, first + 1), RUN):
        start = gl.maximum(run, first) if STREAM_K else run
        end = gl.minimum(run + RUN, stop) if config.span else stop
        held, a = Held(gl.to_tensor(-1), start), shared
        gl.assume(end > start)
        for step in range(start, end, config.interleave):
            stage = cursor.reader.stage
            a = (
                shared
                + config.smem.a
                + (step - steps.first if config.source == "resident" else stage) * config.smem.a_pitch
            )
            sums, cursor = multiply_stage(
                shared, sums, step - start, a, cursor, held, decoder, Steps(step, stop), work.k, config
            )
            held = Held(stage, step)
        if config.span:
            totals, sums = promote(totals, sums, a - config.smem.factor_bytes, lane, config)
        else:
            sums = wgmma_await_all(sums)
        release(held.stage, held.step, stop, config)
    if config.span and len(totals) == len(sums):
        sums = totals
    spare = (gl.to_tensor(0.0),) * ((config.block_m - ROWS) // 2)
    return Product(sums + spare, [row_factor(base, config.decode) for base in bases]), cursor.reader


@gluon.jit
def multiply_tile(
    shared: tl.tensor, reader: Reader, steps: Steps, place: Place, work: Work, ROWS: tl.constexpr, config: tl.constexpr
) -> tuple[Product, Reader]:
    """An expert's last tile is part empty. wgmma's size is compiled in, so there is a loop for each of several."""
    FEWER: tl.constexpr = (ROWS - 1) // 32 * 32 if ROWS > 32 else 16
    if config.routing == "sorted" and ROWS > 16 and not config.splits and place.rows <= FEWER:
        result = multiply_tile(shared, reader, steps, place, work, FEWER, config)
    else:
        result = multiply_rows(shared, reader, steps, place.warp, place.lane, work, ROWS, config)
    return result
