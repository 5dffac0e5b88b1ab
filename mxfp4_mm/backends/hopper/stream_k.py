"""Stream-K: blocks take equal shares of the last tiles' steps, so that no SM idles through a last wave.

A block goes through its share backwards. If that ends within a tile, it first leaves those partial sums in global
memory and raises its flag. The block that has the tile's end adds them, in a fixed order. It waits only for lower
blocks, which have started before it and wait for nothing first, so the blocks need not all run at once.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.geometry import CONSUMERS_BARRIER, STAGE_BARRIER, Tile, mbarrier, next_stage
from mxfp4_mm.backends.hopper.ptx import (
    as_bits,
    as_float,
    await_flag,
    barrier_arrive,
    barrier_sync,
    bulk_copy,
    divide,
    fence_async_proxy,
    load_shared,
    mbarrier_arrive,
    mbarrier_expect,
    mbarrier_wait,
    raise_flag,
    special_register,
    store_words,
)
from mxfp4_mm.backends.hopper.schedule import Share, Work
from mxfp4_mm.backends.hopper.values import narrow_pair, widen_pair


@gluon.constexpr_function
def chunks(tile: Tile) -> tuple[int, int]:
    """A thread's partial sums are this many vectors of 16 bytes, and this many of those come in one stage."""
    vectors = tile.partial_bytes.value // (16 * tile.consumers.value)
    stages = -(-vectors // (tile.stage_bytes.value // (16 * tile.consumers.value)))
    return vectors, -(-vectors // stages)


@gluon.jit
def scaled(sums: tl.tuple, factors: tl.tuple) -> tl.tuple:
    """Each block takes its own base out of a row of weights."""
    result: tl.tuple = ()
    for i in gl.static_range(len(sums)):
        result += (sums[i] * factors[i // 2 % 2],)
    return result


@gluon.jit
def leave_sums(partials: tl.tensor, sums: tl.tuple, thread: tl.tensor, TILE: tl.constexpr) -> None:
    """With 8-bit activations they are rounded to bf16, which is far finer than those."""
    words: tl.tuple = ()
    for i in gl.static_range(0, len(sums), 2):
        words += (
            (narrow_pair(sums[i], sums[i + 1], False),) if TILE.bits == 8 else [as_bits(x) for x in sums[i : i + 2]]
        )
    words += words[: len(words) % 4]
    partials += special_register("%ctaid.x") * TILE.partial_bytes + 16 * thread
    for i in gl.static_range(0, len(words), 4):
        store_words(partials + 4 * i * TILE.consumers, words[i : i + 4])
    barrier_arrive(CONSUMERS_BARRIER, TILE.consumers + 32)


@gluon.jit
def announce_sums(flags: tl.tensor, share: Share, work: Work, TILE: tl.constexpr) -> None:
    """A warp with no other work waits until the stores have landed."""
    if divide(share.end, work.split_steps)[1] != 0:
        barrier_sync(CONSUMERS_BARRIER, TILE.consumers + 32)
        raise_flag(flags + 4 * special_register("%ctaid.x"))


@gluon.jit
def blocks_before(share: Share, work: Work) -> tl.tensor:
    """How many leave sums for this block."""
    _, size, begin, end = share
    first = divide(begin, work.split_steps)[1]
    return gl.where(end >= begin - first + work.split_steps, divide(first + size - 1, size)[0], 0)


@gluon.jit
def fetch_sums(
    shared: tl.tensor, sources: tl.tuple, position: tl.tuple, others: tl.tensor, warp: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The producer sends them through the pipeline, after the last step. The lowest block's are ready first."""
    flags, partials = sources
    stage, filled = position
    CHUNK: tl.constexpr = 16 * TILE.consumers * chunks(TILE)[1]
    for block in range(special_register("%ctaid.x") - others, special_register("%ctaid.x")):
        if warp & 3 == 3:
            await_flag(flags + 4 * block)
        for start in range(0, TILE.partial_bytes, CHUNK):
            full, size = mbarrier(shared, stage, TILE), gl.minimum(TILE.partial_bytes - start, CHUNK)
            if filled >= TILE.stages:
                barrier_sync(STAGE_BARRIER + stage, TILE.consumers + 128)
            if warp & 3 == 3:
                mbarrier_expect(full, size)
                bulk_copy(
                    shared + stage * TILE.stage_bytes, partials + (block * TILE.partial_bytes + start), size, full
                )
            mbarrier_arrive(full)
            stage = next_stage(stage, 0, 1, TILE)[0]
            filled += 1
    return stage, filled


@gluon.jit
def add_sums(
    shared: tl.tensor, sums: tl.tuple, position: tl.tuple, others: tl.tensor, thread: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    VECTORS: tl.constexpr = chunks(TILE)[0]
    AT_ONCE: tl.constexpr = chunks(TILE)[1]
    stage, phase = position
    for _ in range(others):
        terms: tl.tuple = ()
        for first in gl.static_range(0, VECTORS, AT_ONCE):
            mbarrier_wait(mbarrier(shared, stage, TILE), phase)
            for i in gl.static_range(min(AT_ONCE, VECTORS - first)):
                words = load_shared(shared + stage * TILE.stage_bytes + 16 * (thread + i * TILE.consumers), 4)
                for j in gl.static_range(min((len(sums) - len(terms)) // (2 if TILE.bits == 8 else 1), 4)):
                    values = widen_pair(words[j], False) if TILE.bits == 8 else (as_float(words[j]),)
                    for c in gl.static_range(len(values)):
                        terms += (sums[len(terms)] + values[c],)
            fence_async_proxy()
            barrier_arrive(STAGE_BARRIER + stage, TILE.consumers + 128)
            stage, phase = next_stage(stage, phase, 1, TILE)
        sums = terms
    return sums
