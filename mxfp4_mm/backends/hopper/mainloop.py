"""The wgmma kernel's loop over K. The weights are the MMA's rows, decoded in registers, so a tile may be 8 rows of A.

Read it from the end: a tile is spans, a span is stages, and a stage is batches of load, decode and multiply.
Sum 4i + 2j + c of lane 4r + q belongs to the warp's weight row r + 16j, and to row 8i + 2q + c of A.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import PROMOTION_K, Constexprs
from mxfp4_mm.backends.hopper.exact import first_row_is_nan
from mxfp4_mm.backends.hopper.fragments import (
    Codes,
    Decoder,
    decode_batch,
    load_codes,
    make_decoder,
    multiply_batch,
    stage_scales,
)
from mxfp4_mm.backends.hopper.groupwise import multiply_groupwise
from mxfp4_mm.backends.hopper.pipeline import Reader, advance_reader, await_full, release, stage_of_a
from mxfp4_mm.backends.hopper.promotion import promote, survey_factors
from mxfp4_mm.backends.hopper.ptx import fence_async_proxy, wgmma_await, wgmma_await_all
from mxfp4_mm.backends.hopper.scales import scan_scales
from mxfp4_mm.backends.hopper.scheduler import Steps, part_steps
from mxfp4_mm.backends.hopper.windows import multiply_in_windows
from mxfp4_mm.backends.hopper.work import Doubts, Place, Product, Work
from mxfp4_mm.backends.nvidia.activations import WIDE
from mxfp4_mm.backends.nvidia.decode import row_factor
from mxfp4_mm.backends.nvidia.ptx import Sums, Words


class Cursor(NamedTuple):
    """Where a consumer is in K. A warp issues in order, so it loads each batch before it multiplies the one before."""

    reader: Reader
    stage: tl.tensor  # of `loaded`
    scales: Words  # of that stage
    loaded: Codes


@gluon.constexpr_function
def pending_batches(rows: int, config: Constexprs) -> int:
    """That may still run during a decode, in the loop for `rows` of a tile. ptxas never frees their registers."""
    return 1 if rows == config.block_m or config.is_small else 0


@gluon.constexpr_function
def batch_groups(rows: int, config: Constexprs) -> int:
    """The groups of 32 of K that are decoded and multiplied together."""
    if not pending_batches(rows, config):
        return min(config.stage_k.value // 32, 2 if config.bits == 16 or rows > 128 else 4)
    return 2 if config.stage_k == 256 and rows <= 64 else 1


@gluon.constexpr_function
def fewer_rows(rows: int, config: Constexprs) -> int:
    """The next shorter loop's, or 0. With few rows, wgmma's time adds to the decode's, so the steps are small."""
    step = 8 if config.is_small and config.block_m <= 32 else 16 if config.is_small or rows <= 32 else 32
    return (rows - 1) // step * step


@gluon.jit
def await_next_stage(shared: tl.tensor, reader: Reader, steps: Steps, config: tl.constexpr) -> tuple[Reader, tl.tensor]:
    """The reader for the next step, and the stage to load from. The last step loads from its own again, in vain."""
    following = advance_reader(reader, config.interleave, config)
    more = steps.first + 1 < steps.stop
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
    held: tl.tensor,
    decoder: Decoder,
    steps: Steps,
    k: tl.tensor,
    config: tl.constexpr,
) -> tuple[Sums, Cursor]:
    """Load, decode and multiply the first of `steps`, whose A is at `a`. Without `keep`, the sums start from zero.

    `held` is the stage that wgmmas may still be reading, or -1.
    """
    GROUPS: tl.constexpr = config.stage_k // 32
    BATCH: tl.constexpr = batch_groups(2 * len(sums), config)
    PENDING: tl.constexpr = pending_batches(2 * len(sums), config)
    LOADED: tl.constexpr = len(cursor.loaded) // 2
    reader, stage, scales, loaded = cursor
    at = stage * config.smem.stage_bytes
    for group in gl.static_range(0, GROUPS, BATCH):
        if group == (BATCH if config.bits != 16 else PENDING * BATCH):
            release(shared, held, config)
        # ptxas serializes the wgmmas if a branch, as this wait is, cuts off fewer batches than run at once.
        if group == max(GROUPS - (PENDING + 1) * BATCH, 0):
            reader, ahead = await_next_stage(shared, reader, steps, config)
        if group + BATCH == GROUPS:
            stage, at = ahead, ahead * config.smem.stage_bytes
            scales = stage_scales(decoder, at, k, steps.first + 1, config)
        fragments = decode_batch(loaded[group % LOADED * 2 : (group % LOADED + BATCH) * 2], decoder, config)
        if (group + BATCH) % LOADED == 0:
            loaded = load_codes(decoder, at, scales, (group + BATCH) % GROUPS, LOADED, config)
        sums = multiply_batch(sums, fragments, a, keep, group, config)
        wgmma_await(PENDING)  # The registers of the fragments before are free again.
    return sums, Cursor(reader, stage, scales, loaded)


@gluon.jit
def open_cursor(
    reader: Reader, decoder: Decoder, steps: Steps, k: tl.tensor, ROWS: tl.constexpr, config: tl.constexpr
) -> Cursor:
    """Loads the first batch of a full stage."""
    at = reader.stage * config.smem.stage_bytes
    scales = stage_scales(decoder, at, k, steps.first, config)
    BATCH: tl.constexpr = batch_groups(ROWS, config)
    LOADED: tl.constexpr = BATCH if config.source == "gathered" else min(config.stage_k // 32, 4)
    return Cursor(reader, reader.stage, scales, load_codes(decoder, at, scales, 0, LOADED, config))


@gluon.jit
def multiply_span(
    shared: tl.tensor,
    sums: Sums,
    cursor: Cursor,
    held: tl.tensor,
    decoder: Decoder,
    steps: Steps,
    end: tl.tensor,
    work: Work,
    config: tl.constexpr,
) -> tuple[Sums, Cursor, tl.tensor]:
    """Starts the sums of the steps before `end` anew. The last wgmmas are still running, and their stage is held."""
    gl.assume(end > steps.first)
    for step in range(steps.first, end):
        stage = cursor.reader.stage
        a, rest = stage_of_a(shared, stage, step, work, config), Steps(step, steps.stop)
        sums, cursor = multiply_stage(shared, sums, step - steps.first, a, cursor, held, decoder, rest, work.k, config)
        held = stage
    return sums, cursor, held


@gluon.jit
def multiply_rows(
    shared: tl.tensor,
    reader: Reader,
    decoder: Decoder,
    steps: Steps,
    place: Place,
    work: Work,
    ROWS: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Sums, Reader, tl.tensor]:
    """The sums of a tile's first ROWS rows, and the step from which the groupwise loop must go on."""
    step, stop = steps
    cursor = open_cursor(reader, decoder, steps, work.k, ROWS, config)
    sums = (gl.to_tensor(0.0),) * (ROWS // 2)
    totals, held = sums, gl.to_tensor(-1)
    if config.bits == 16:
        sums, cursor, held = multiply_span(shared, sums, cursor, held, decoder, steps, stop, work, config)
        totals = wgmma_await_all(sums)
    else:
        survey = survey_factors(stage_of_a(shared, cursor.stage, step, work, config), place, ROWS, config)
        while (step < stop) & (survey & WIDE == 0):
            end = gl.minimum((step | PROMOTION_K // config.stage_k - 1) + 1, stop)  # 4 bits may begin within a span.
            rest = Steps(step, stop)
            sums, cursor, held = multiply_span(shared, sums, cursor, held, decoder, rest, end, work, config)
            ahead = stage_of_a(shared, cursor.stage, gl.minimum(end, stop - 1), work, config)
            upcoming = survey_factors(ahead, place, ROWS, config)
            sums, a = wgmma_await_all(sums), stage_of_a(shared, held, end - 1, work, config)
            totals = promote(totals, sums, a, survey, place.lane, config)
            step, survey = end, upcoming
        # The loads of the factors must have ended before a bulk copy replaces them. Within the loop they have, since a
        # stage is released after the next wgmma, which overwrites the sums that they were multiplied with.
        if config.source == "prepared":
            fence_async_proxy()
    release(shared, held, config)
    return totals + (gl.to_tensor(0.0),) * ((config.block_m - ROWS) // 2), cursor.reader, step


@gluon.jit
def multiply_valid_rows(
    shared: tl.tensor,
    reader: Reader,
    decoder: Decoder,
    steps: Steps,
    place: Place,
    work: Work,
    ROWS: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Sums, Reader, tl.tensor]:
    """An expert's last tile is part empty. wgmma's size is compiled in, so there is a loop for each of several."""
    FEWER: tl.constexpr = fewer_rows(ROWS, config)
    if config.routing == "sorted" and FEWER > 0 and not config.splits and place.rows <= FEWER:
        result = multiply_valid_rows(shared, reader, decoder, steps, place, work, FEWER, config)
    else:
        result = multiply_rows(shared, reader, decoder, steps, place, work, ROWS, config)
    return result


@gluon.jit
def multiply_steps(
    shared: tl.tensor,
    reader: Reader,
    bases: Words,
    faint: tl.tensor,
    steps: Steps,
    place: Place,
    work: Work,
    config: tl.constexpr,
) -> tuple[Product, Reader, tl.tensor]:
    """The usual loop, over at least one step, or up to the first wide span of A."""
    gl.assume(steps.stop > steps.first)
    decoder = make_decoder(shared, bases, place, config)
    await_full(shared, reader, config)
    sums, reader, step = multiply_valid_rows(shared, reader, decoder, steps, place, work, config.block_m, config)
    stop = steps.stop if config.bits == 16 else step
    doubts = Doubts(gl.to_tensor(False), faint | first_row_is_nan(sums, place, work), bases, steps.first, stop)
    return Product(sums, [row_factor(base, config.decode) for base in bases], doubts), reader, step


@gluon.jit
def multiply_tile(
    shared: tl.tensor, reader: Reader, steps: Steps, place: Place, work: Work, config: tl.constexpr
) -> tuple[Product, Reader]:
    """Scan the scales, run the usual loop as far as it can go, and leave any rest to a loop that takes any scale."""
    if config.interleave > 1:
        reader = Reader(place.part, reader.phase)
    step, stop = part_steps(steps, place.part, config)
    if not config.splits:
        gl.assume(stop > step)
    bases, faint, reader = scan_scales(shared, reader, steps, place, work, config)
    doubts = Doubts(gl.to_tensor(False), gl.to_tensor(False), bases, step, step)
    product = Product((gl.to_tensor(0.0),) * (config.block_m // 2), (gl.to_tensor(1.0),) * 2, doubts)
    if (step < stop) & (config.decode.to == "bf16" or ~faint):
        product, reader, step = multiply_steps(shared, reader, bases, faint, Steps(step, stop), place, work, config)
    if config.bits != 16 and step < stop:
        decoder = make_decoder(shared, bases, place, config)
        product, reader = multiply_groupwise(shared, product, reader, decoder, Steps(step, stop), place, work, config)
    if config.decode.to == "f16" and (step < stop) & faint:
        product, reader = multiply_in_windows(shared, doubts, reader, Steps(step, stop), place, work, config)
    return product, reader
