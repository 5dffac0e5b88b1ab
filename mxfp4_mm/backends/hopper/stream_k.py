"""Stream-K: blocks take equal shares of the last tiles' steps, so that no SM idles through a last wave.

A block goes through its share backwards. If that ends within a tile, it first leaves those partial sums in global
memory and raises its flag. The block that has the tile's end adds them, in a fixed order. It waits only for lower
blocks, which have started before it and wait for nothing first, so the blocks need not all run at once.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import CONSUMERS_BARRIER
from mxfp4_mm.backends.hopper.exact import needs_exact
from mxfp4_mm.backends.hopper.pipeline import (
    Reader,
    Writer,
    advance_reader,
    advance_writer,
    await_free,
    await_full,
    mbarrier,
    release,
)
from mxfp4_mm.backends.hopper.ptx import (
    await_flag,
    bulk_copy,
    fence_async_proxy,
    mbarrier_arrive,
    mbarrier_expect,
    raise_flag,
)
from mxfp4_mm.backends.hopper.scheduler import Share
from mxfp4_mm.backends.hopper.work import Place, Product, Work, scaled, whole_product
from mxfp4_mm.backends.nvidia.ptx import (
    Sums,
    Words,
    as_bits,
    as_float,
    barrier_arrive,
    barrier_sync,
    divide,
    load_shared,
    special_register,
    store_words,
)

SPOILED = gl.constexpr(-1)  # in place of a thread's first partial sum: a NaN that no arithmetic gives


@gluon.constexpr_function
def vectors_a_stage(vectors: int, most: int) -> int:
    """Of a thread's partial sums, in vectors of 16 bytes. They come in as few stages as hold them, and evenly."""
    stages = -(-vectors // most)
    return -(-vectors // stages)


@gluon.jit
def leave_partials(product: Product, place: Place, work: Work, config: tl.constexpr) -> None:
    """Each block takes its own base out of a row of weights, so it applies that first."""
    words: Words = [as_bits(value) for value in scaled(product)]
    words = (gl.where(needs_exact(product.doubts, place, work, config), SPOILED, words[0]),) + words[1:]  # noqa: RUF005
    partials = work.scratch + work.partials_start
    partials += special_register("%ctaid.x") * config.partial_bytes + 16 * (32 * place.warp + place.lane)
    for i in gl.static_range(0, len(words), 4):
        store_words(partials + 4 * i * config.consumers, words[i : i + 4])
    barrier_arrive(CONSUMERS_BARRIER, config.consumers + 32)


@gluon.jit
def announce_partials(share: Share, work: Work, config: tl.constexpr) -> None:
    """A warp with no other work waits until the stores have landed."""
    if divide(share.end, work.split_steps)[1] != 0:
        barrier_sync(CONSUMERS_BARRIER, config.consumers + 32)
        raise_flag(work.scratch + 4 * special_register("%ctaid.x"))


@gluon.jit
def blocks_before(share: Share, work: Work) -> tl.tensor:
    """How many leave sums for this block."""
    _, size, begin, end = share
    first = divide(begin, work.split_steps)[1]
    return gl.where(end >= begin - first + work.split_steps, divide(first + size - 1, size)[0], 0)


@gluon.jit
def fetch_partials(
    shared: tl.tensor, writer: Writer, share: Share, warp: tl.tensor, work: Work, config: tl.constexpr
) -> None:
    """The producer sends them through the pipeline, after the last step. The lowest block's are ready first."""
    others, partials = blocks_before(share, work), work.scratch + work.partials_start
    VECTOR: tl.constexpr = 16 * config.consumers
    CHUNK: tl.constexpr = VECTOR * vectors_a_stage(config.partial_bytes // VECTOR, config.smem.stage_bytes // VECTOR)
    for block in range(special_register("%ctaid.x") - others, special_register("%ctaid.x")):
        if warp & 3 == 3:
            await_flag(work.scratch + 4 * block)
        for start in range(0, config.partial_bytes, CHUNK):
            full, size = mbarrier(shared, writer.stage, config), gl.minimum(config.partial_bytes - start, CHUNK)
            await_free(shared, writer, config)
            if warp & 3 == 3:
                mbarrier_expect(full, size)
                to = shared + writer.stage * config.smem.stage_bytes
                bulk_copy(to, partials + (block * config.partial_bytes + start), size, full)
            mbarrier_arrive(full)
            writer = advance_writer(writer, config)


@gluon.jit
def add_partials(
    shared: tl.tensor, product: Product, reader: Reader, share: Share, place: Place, work: Work, config: tl.constexpr
) -> Product:
    VECTOR: tl.constexpr = 16 * config.consumers
    VECTORS: tl.constexpr = config.partial_bytes // VECTOR
    AT_ONCE: tl.constexpr = vectors_a_stage(VECTORS, config.smem.stage_bytes // VECTOR)
    others, sums, thread = blocks_before(share, work), scaled(product), 32 * place.warp + place.lane
    spoiled = gl.to_tensor(False)
    for _ in range(others):
        terms: Sums = ()
        for first in gl.static_range(0, VECTORS, AT_ONCE):
            await_full(shared, reader, config)
            for i in gl.static_range(min(AT_ONCE, VECTORS - first)):
                words = load_shared(shared + reader.stage * config.smem.stage_bytes + 16 * thread + i * VECTOR, 4)
                if first + i == 0:
                    spoiled |= words[0] == SPOILED
                for j in gl.static_range(4):
                    terms += (sums[len(terms)] + as_float(words[j]),)
            fence_async_proxy()
            release(shared, reader.stage, config)
            reader = advance_reader(reader, 1, config)
        sums = terms
    return whole_product(sums, product.doubts, spoiled)
