"""Finds the base of each row of a tile's weights, from its scales.

A block of scales covers 256 of K. Each word of it has two scales of each of a thread's two rows.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import SCAN_UNIT
from mxfp4_mm.backends.hopper.fragments import own_scales
from mxfp4_mm.backends.hopper.pipeline import (
    Reader,
    Writer,
    advance_reader,
    advance_writer,
    await_free,
    in_any_of_warpgroup,
    mbarrier,
    release,
    sharers_barrier,
)
from mxfp4_mm.backends.hopper.ptx import mbarrier_arrive, mbarrier_arrive_after_copies, mbarrier_wait
from mxfp4_mm.backends.hopper.scheduler import Steps, part_length, part_steps
from mxfp4_mm.backends.hopper.work import Place, Work, parts_of, warp_column
from mxfp4_mm.backends.nvidia.decode import reach, row_base
from mxfp4_mm.backends.nvidia.ptx import (
    Words,
    compute,
    copy_or_zero_async,
    divide,
    from_lane,
    from_lane_xor,
    in_any_lane,
    in_any_thread,
    load_shared,
    opaque,
    permute_bytes,
    special_register,
)


@gluon.jit
def scale_blocks(steps: Steps, config: tl.constexpr) -> Steps:
    """The range of blocks that some steps touch."""
    first = steps.first * config.stage_k >> 8
    return Steps(first, gl.where(steps.stop > steps.first, steps.stop * config.stage_k + 255 >> 8, first))


@gluon.jit
def stages_of_scales(steps: Steps, config: tl.constexpr) -> tl.tensor:
    """That each part of a tile's steps gets. Steps shorter than a block may begin within one."""
    most = part_length(steps, config) * config.stage_k + (256 - config.stage_k)
    return parts_of(most, config.smem.scale_blocks * 256)


@gluon.jit
def send_scales(
    shared: tl.tensor, writer: Writer, scales: tl.tensor, n0: tl.tensor, steps: Steps, work: Work, config: tl.constexpr
) -> Writer:
    """For the producer. Loads by the consumers would wait behind all its copies, which costs a microsecond a tile.

    A stage has its blocks last first, as only the last can have padding, and then zeros up to a whole SCAN_UNIT.
    """
    for index in range(stages_of_scales(steps, config) * config.interleave):
        thread = opaque(special_register("%tid.x") & 127, writer.filled)  # No registers are left for addresses.
        chunk, part = divide(index, config.interleave)
        first, stop = scale_blocks(part_steps(steps, part, config), config)
        first += chunk * config.smem.scale_blocks
        await_free(shared, writer, config)
        i, count = thread >> 5, gl.minimum(stop - first, config.smem.scale_blocks)
        while i & -SCAN_UNIT < count:
            block = first + gl.maximum(count - 1 - i, 0)
            to = shared + writer.stage * config.smem.stage_bytes + i * (8 * config.block_n) + 16 * (thread & 31)
            for top in gl.static_range(0, config.block_n, 64):
                row = n0 + top + (thread & 16) * 2
                source = scales + ((row >> 5) * (work.k + 255 & -256) + 256 * block + 16 * (thread & 15))
                copy_or_zero_async(to + 8 * top, source, row < work.n, i >= count)
            i = opaque(i, i) + 4  # Unrolled, it would take longer to fetch than to run.
        mbarrier_arrive_after_copies(mbarrier(shared, writer.stage, config))
        if config.source == "prepared" and thread == 0:  # in place of the bulk copy
            mbarrier_arrive(mbarrier(shared, writer.stage, config))
        writer = advance_writer(writer, config)
    return writer


@gluon.jit
def larger_halves(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return compute("max.u16x2 $0, $1, $2;", (x, y))


@gluon.jit
def fold_word(largest: Words, word: tl.tensor) -> Words:
    """The high bytes of each row's `largest` keep its largest bytes so far."""
    return larger_halves(largest[0], word << 8), larger_halves(largest[1], word)


@gluon.jit
def largest_of_quad(largest: Words) -> Words:
    both = larger_halves(permute_bytes(largest[0], largest[1], 0x5511), permute_bytes(largest[0], largest[1], 0x7733))
    for mask in gl.static_range(1, 3):
        both = larger_halves(both, from_lane_xor(both, mask))
    return both & 0xFF, both >> 16 & 0xFF


@gluon.jit
def valid_bytes(block: tl.tensor, lane: tl.tensor, k: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """A mask for this lane's word. The padding past the end of K may hold anything."""
    left = k - 32 * (lane & 3) - 256 * block
    return gl.where(left > 128, -1, gl.where(left > 0, 0xFFFF, 0)) if config.ragged_k else gl.to_tensor(-1)


@gluon.jit
def in_valid_rows(conditions: Words, place: Place, work: Work) -> tl.tensor:
    """Whether a condition holds for one of this thread's two rows of the weights, and that row exists."""
    left = work.n - place.n0 - warp_column(place) - (place.lane >> 2)
    return conditions[0] & (left > 0) | conditions[1] & (left > 16)


@gluon.jit
def scan_scales(
    shared: tl.tensor, reader: Reader, steps: Steps, place: Place, work: Work, config: tl.constexpr
) -> tuple[Words, tl.tensor, Reader]:
    """Takes what `send_scales` sent. Gives the bases, and whether the tile has faint weights, below their reach.

    That leaves out scale byte 0, which is what groups of zeros get, and may miss a byte 1 beside it. In bf16, where
    weights are seldom faint, the answer is the warp's own and quicker: it may be yes in vain, but misses nothing.
    """
    own, stages = part_steps(steps, place.part, config), stages_of_scales(steps, config)
    first, stop = scale_blocks(own, config)
    words = shared + own_scales(place, config) + 64 * (place.lane & 3)
    high, low, tiny = (gl.to_tensor(0),) * 2, (gl.to_tensor(0),) * 2, gl.to_tensor(0)
    for chunk in range(stages):
        mbarrier_wait(mbarrier(shared, reader.stage, config), reader.phase)
        # Triton 3.6 never updates a variable that a loop carries only for the bounds of an inner loop.
        block = first + chunk * config.smem.scale_blocks
        count = gl.minimum(stop - block, config.smem.scale_blocks)
        at = words + reader.stage * config.smem.stage_bytes
        valid = valid_bytes(block + count - 1, place.lane, work.k, config)
        for start in range(0, count, SCAN_UNIT):
            for i in gl.static_range(SCAN_UNIT):
                word = load_shared(at + (start + i) * (8 * config.block_n), 1)[0] & valid
                if start + i < count:
                    tiny |= ~(word | word << 1) & valid  # The top bit of each byte that is below 64.
                valid = gl.to_tensor(-1)
                high, low = fold_word(high, word), fold_word(low, 0x01010100 - word)  # Each byte from 256.
        high = from_lane(high[0], place.lane), high[1]  # The loads must have ended before the release.
        release(shared, reader.stage, config)
        reader = advance_reader(reader, config.interleave, config)
    bases = [row_base(byte, config.decode) for byte in largest_of_quad(high)]
    if config.decode.to == "bf16":
        floor = gl.where(tiny & -0x7F7F7F80 == 0, 64, 0)
        faint = in_any_lane(in_valid_rows([floor < reach(base, config.decode)[0] for base in bases], place, work))
    else:
        least = [256 - byte for byte in largest_of_quad(low)]
        below = in_valid_rows([least[j] < reach(bases[j], config.decode)[0] for j in (0, 1)], place, work)
        if config.bits == 16:
            faint = in_any_of_warpgroup(below, place)
        else:  # The groupwise loop reorders A, so the warps that share stages must all take it.
            faint = in_any_thread(below, sharers_barrier(place, config), 2 * config.block_n)
    return bases, faint, reader
