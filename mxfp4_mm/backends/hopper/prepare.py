"""Lays A out as wgmma reads it: in a launch of its own, or in the shared memory of the block that multiplies it.

A warp takes PROMOTION_K elements of a row, and a thread 16 of them. With 4 and 8 bits they are rounded to FP8 under one
factor. The order within a group is the one in which the weights are decoded.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.hopper.config import CONSUMERS_BARRIER, COUNTERS_BYTES, PROMOTION_K
from mxfp4_mm.backends.hopper.ptx import (
    await_kernel_before,
    fence_async_proxy,
    let_next_kernel_start,
)
from mxfp4_mm.backends.hopper.rotation import load_matrix, rotate_span
from mxfp4_mm.backends.hopper.scheduler import block_steps
from mxfp4_mm.backends.hopper.work import Weights, Work, parts_of, source_row
from mxfp4_mm.backends.nvidia.activations import Source, load_pairs, round_to_fp8
from mxfp4_mm.backends.nvidia.ptx import (
    Pairs,
    Words,
    barrier_sync,
    divide,
    from_lane,
    from_lane_xor,
    keep_loads_above,
    prefetch_line,
    reserve_shared,
    special_register,
    store_words,
    warp_index,
)
from mxfp4_mm.backends.nvidia.values import paired_as_spread

QUANTIZE_WARPS = 16  # The GEMM may start only after every block has, so they are few.
# More than a rotation needs. An SM that is set up for little shared memory takes no block of the GEMM until it is idle.
QUANTIZE_SHARED_BYTES = gl.constexpr(20 * 1024)


class Prepared(NamedTuple):
    """What a lane stores."""

    chunks: tuple[Words, ...]  # of 16 bytes. Each has a word of every lane of a quad.
    factor: tl.tensor


class StageLayout(NamedTuple):
    """Of prepared A."""

    row_shift: tl.tensor  # A stage has 2^row_shift bytes of a row.
    factor_bytes: tl.tensor  # before its rows
    pitch: tl.tensor


@gluon.jit
def lane_start(lane: tl.tensor, stage_k: tl.tensor) -> tl.tensor:
    """Where a lane's 16 elements start. A quad has the same part of the runs that a quad of the GEMM decodes."""
    return 16 * gl.where(stage_k == 64, lane, (lane & -8) + (lane & 3) * 2 + (lane >> 2 & 1))


@gluon.jit
def transpose_in_quad(words: Words) -> Words:
    """Word j of lane q becomes word q of lane j."""
    for mask in gl.static_range(1, 3):
        upper = special_register("%laneid") & mask != 0
        other = [from_lane_xor(gl.where(upper, words[i], words[i + 1]), mask) for i in (0, 2)]
        words = (
            gl.where(upper, other[0], words[0]),
            gl.where(upper, other[1], words[2]),
            gl.where(upper, words[1], other[0]),
            gl.where(upper, words[3], other[1]),
        )
    return words


@gluon.jit
def prepare_pairs(pairs: Pairs, BITS: tl.constexpr, IS_HALF: tl.constexpr) -> Prepared:
    if BITS != 16:
        words, factor = round_to_fp8(pairs, BITS, IS_HALF)
        chunks: tl.tuple = (transpose_in_quad(words),)
    else:
        words, factor = pairs if IS_HALF else paired_as_spread(pairs), gl.to_tensor(0)
        chunks = [transpose_in_quad((words[c], words[c + 2], words[c + 4], words[c + 6])) for c in (0, 1)]
    return Prepared(chunks, factor)


@gluon.jit
def store_prepared(prepared: Prepared, first: tl.tensor, row: tl.tensor, start: tl.tensor, layout: StageLayout) -> None:
    """Write the elements from `start` on. The rows of stage 0 are at `first`, in global or in shared memory."""
    chunks, factor = prepared
    row_shift, factor_bytes, stage_pitch = layout
    byte = start * len(chunks)
    first += (byte >> row_shift) * stage_pitch
    byte -= byte >> row_shift << row_shift
    line = ((row & -8) << row_shift) + (byte & -128) * 8 + (row & 7) * 128
    for c in gl.static_range(len(chunks)):
        store_words(first + (line + (((byte >> 4) + c ^ row) & 7) * 16), chunks[c])
    if len(chunks) == 1 and byte == 0:
        store_words(first + (4 * row - factor_bytes), (factor,))


@gluon.jit
def prepare_resident(
    shared: tl.tensor, tile_row: tl.tensor, rows: tl.tensor, warp: tl.tensor, work: Work, config: tl.constexpr
) -> None:
    """The consumers fill the block's A. Each warp has the loads of several spans in flight.

    With 4 bits, the block's part of K may begin in the middle of a span.
    """
    WARPS: tl.constexpr = config.consumers // 32
    WIDTH: tl.constexpr = config.resident_steps * config.stage_k
    SPANS: tl.constexpr = (WIDTH + PROMOTION_K - 1) // PROMOTION_K
    AT_ONCE: tl.constexpr = min((config.block_m * SPANS + WARPS - 1) // WARPS, 4)
    barrier_sync(CONSUMERS_BARRIER, config.consumers)
    origin, lane = block_steps(work, config).first * config.stage_k, special_register("%laneid")
    before = origin & PROMOTION_K - 1 if config.bits == 4 and WIDTH % PROMOTION_K else 0
    end = gl.minimum(origin + WIDTH, work.k) if config.bits == 16 else work.k
    for first in range(warp, rows * SPANS, AT_ONCE * WARPS):
        loaded: tl.tuple = ()
        for i in gl.static_range(AT_ONCE):
            row, span = divide(first + i * WARPS, SPANS)
            a_row, start = source_row(work, tile_row, row, config), span * PROMOTION_K - before
            own = origin + start + lane_start(lane, config.stage_k)
            loaded += ((load_pairs(work.source, a_row, own, (a_row >= 0) & (own < end), 8), row, start + 16 * lane),)
        keep_loads_above()
        for i in gl.static_range(AT_ONCE):
            if first + i * WARPS < rows * SPANS:
                pairs, row, start = loaded[i]
                prepared = prepare_pairs(pairs, config.bits, config.is_half)
                if (start >= 0) & (start < WIDTH):
                    layout = StageLayout(config.smem.row_shift, config.smem.factor_bytes, config.smem.a_pitch)
                    store_prepared(prepared, shared + config.smem.a, row, start, layout)
    fence_async_proxy()
    barrier_sync(CONSUMERS_BARRIER, config.consumers)


@gluon.jit
def prefetch_weights(
    weights: Weights, line: tl.tensor, n: tl.tensor, k: tl.tensor, splits: tl.tensor, part: tl.tensor
) -> None:
    """One of the GEMM's first lines, into L2. 256 of K of 32 rows are 32 lines, and each part of K starts anew."""
    codes, scales = weights
    rest, split = divide(line >> 5, splits)
    step, rows = divide(rest, parts_of(n, 32))
    row, start = rows * 32 + (line & 16), split * part + step * 256 & -256
    inside = (row < n) & (start + (line & 15) * 16 < k)
    prefetch_line(codes + code_offset(row, start >> 1, k) + (line & 15) * 128, inside)
    prefetch_line(scales + scale_offset(row, start >> 5, k) + (line & 1) * 128, inside & (line & 30 == 0))


@gluon.jit
def sorted_places(pair_places: tl.tensor, row: tl.tensor, m: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Lane i gets the row's ith place among the experts' tiles, or -1."""
    await_kernel_before()
    lane = special_register("%laneid")
    return gl.load(pair_places + (row * top_k + lane), (row < m) & (lane < top_k), -1)


SIZES = ["m", "n", "k", "top_k", "block_m", "row_shift", "splits", "part", "row_stride", "column_stride"]


@gluon.jit(do_not_specialize=SIZES)
def hopper_quantize(
    a: tl.tensor,
    scratch: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    rotation: tl.tensor,
    pair_places: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    top_k: tl.tensor,
    block_m: tl.tensor,
    row_shift: tl.tensor,
    splits: tl.tensor,
    part: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BITS: tl.constexpr,
    FOLLOWS_SORT: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    """Writes every stage of A for every tile of rows, after any rotation of its blocks of ROTATION elements.

    For experts, a row goes to each of its `top_k` places. DRAM idles until the GEMM starts, so further blocks prefetch.
    """
    if not FOLLOWS_SORT:
        let_next_kernel_start()
    WARPS: tl.constexpr = gl.num_warps()
    IS_HALF: tl.constexpr = a.dtype.element_ty == gl.float16
    shared, lane = reserve_shared(QUANTIZE_SHARED_BYTES), special_register("%laneid")
    warp, spans = gl.program_id(0) * WARPS + warp_index(), parts_of(k, PROMOTION_K)
    first_spare = m * spans + WARPS - 1 & -WARPS
    if warp >= first_spare:
        prefetch_weights(Weights(b, scales), (warp - first_spare) * 32 + lane, n, k, splits, part)
    else:
        row, span = divide(warp, spans)
        stage_shift, factor_bytes = (row_shift - 1, 0) if BITS == 16 else (row_shift, 4 * block_m + 127 & -128)
        start = span * PROMOTION_K + lane_start(lane, 1 << stage_shift if BITS == 16 else 128)
        if ROTATION:
            matrix = load_matrix(rotation, 0, warp, ROTATION)
        if pair_places is not None and not FOLLOWS_SORT:
            places = sorted_places(pair_places, row, m, top_k)
        pairs = load_pairs(Source(a, row_stride, column_stride), row, start, (row < m) & (start < k), 8)
        if ROTATION:
            pairs = rotate_span(
                shared, pairs, start & PROMOTION_K - 1, rotation, matrix, warp & WARPS - 1, ROTATION, IS_HALF
            )
        prepared = prepare_pairs(pairs, BITS, IS_HALF)
        if FOLLOWS_SORT:
            places = sorted_places(pair_places, row, m, top_k)
        start = span * PROMOTION_K + 16 * lane
        steps, pitch = (k - 1 >> stage_shift) + 1, factor_bytes + (block_m << row_shift)
        for slot in range(1 if pair_places is None else top_k):
            place = gl.where(row < m, row, -1) if pair_places is None else from_lane(places, slot)
            if FOLLOWS_SORT:  # No sooner, as the GEMM takes the sort as done, and floods DRAM.
                let_next_kernel_start()
            if (place >= 0) & (start >> stage_shift < steps):
                tile, tile_row = divide(place, block_m)
                first = scratch + (COUNTERS_BYTES + tile * steps * pitch + factor_bytes)
                store_prepared(prepared, first, tile_row, start, StageLayout(row_shift, factor_bytes, pitch))
        if warp == 0:
            for i in gl.static_range(0, COUNTERS_BYTES, 512):
                store_words(scratch + (i + 16 * lane), (gl.to_tensor(0),) * 4)
