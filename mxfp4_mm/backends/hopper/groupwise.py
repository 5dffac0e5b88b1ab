"""The FP8 loop for any scales: it promotes after each group of 32, under that group's own factors."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.fragments import Decoder, decode_batch, multiply_batch, swizzled_row
from mxfp4_mm.backends.hopper.pipeline import Reader, advance_reader, await_full, release, sharers_barrier, stage_of_a
from mxfp4_mm.backends.hopper.promotion import own_factors
from mxfp4_mm.backends.hopper.ptx import fence_async_proxy, wgmma_await_all
from mxfp4_mm.backends.hopper.scales import in_valid_rows
from mxfp4_mm.backends.hopper.scheduler import Steps
from mxfp4_mm.backends.hopper.work import Place, Product, Work, scaled, whole_product
from mxfp4_mm.backends.nvidia.activations import group_factor
from mxfp4_mm.backends.nvidia.decode import LARGE_E5M2, SMALL_E5M2
from mxfp4_mm.backends.nvidia.ptx import (
    Sums,
    Words,
    as_bits,
    as_float,
    barrier_sync,
    from_quad,
    load_shared,
    store_words,
)

# Up to this scale byte, a group's sum times its scale cannot overflow.
GREATEST_SCALE = gl.constexpr(230)


@gluon.jit
def regroup(a: tl.tensor, place: Place, config: tl.constexpr) -> None:
    """Transposes a stage of A in place. A wgmma had one of four groups in each lane of a quad, and then has one group.

    Of each 128 bytes, a thread takes the even or the odd chunks of 16.
    """
    THREADS: tl.constexpr = 2 * config.block_n
    thread = 32 * (place.warp & 3 if config.interleave > 1 else place.warp) + place.lane
    for item in range(thread, 4 * config.block_m, THREADS):
        line = a + (item >> 4) * 1024 + (item & 7) * 128
        chunks = [line + ((item >> 3 & 1) + c ^ item & 7) * 16 for c in (0, 2, 4, 6)]
        words = [load_shared(chunk, 4) for chunk in chunks]
        for i in gl.static_range(4):
            store_words(chunks[i], [four[i] for four in words])
    fence_async_proxy()
    barrier_sync(sharers_barrier(place, config), THREADS)


@gluon.jit
def multiply_group(
    sums: Sums, decoder: Decoder, at: tl.tensor, a: tl.tensor, group: tl.tensor, config: tl.constexpr
) -> Sums:
    """The sums of one group of a regrouped stage, without the weights' scales."""
    row, own = decoder.lane >> 2, decoder.lane & 3
    moved = 256 * (group - own) + 16 * (swizzled_row(row, group) - swizzled_row(row, own)) + 4 * own
    words = [load_shared(decoder.codes + at + moved + 8 * config.stage_k * j, 1) for j in (0, 1)]
    fragments = decode_batch([(word, (SMALL_E5M2, LARGE_E5M2)) for word in words], decoder, config)
    return wgmma_await_all(multiply_batch(sums, fragments, a + 256 * (group & 4) + 32 * (group & 3), 0, 0, config))


@gluon.jit
def group_scales(decoder: Decoder, at: tl.tensor, group: tl.tensor) -> Words:
    """The bytes of this thread's two rows of the weights."""
    word = load_shared(decoder.scales + at + 64 * (group & 3), 1)[0] >> 4 * (group & 4)
    return word & 0xFF, word >> 8 & 0xFF


@gluon.jit
def add_group(
    totals: Sums, sums: Sums, scales: Words, a: tl.tensor, group: tl.tensor, lane: tl.tensor, config: tl.constexpr
) -> Sums:
    """All quads need the same factors. So each works out those of other rows, and they share them."""
    result: Sums = ()
    for i in gl.static_range(0, len(sums), 4):
        if i % 32 == 0:
            quad = gl.minimum(lane >> 2, (len(sums) - i) // 4 - 1)
            own = [group_factor(word, group, config.bits) for word in own_factors(a + 32 * quad, lane, i, config)]
        factors = [as_float(from_quad(as_bits(factor), i % 32 // 4)) for factor in own]
        for j in gl.static_range(4):
            result += (gl.fma(sums[i + j] * scales[j // 2], factors[j % 2], totals[i + j]),)
    return result


@gluon.jit
def multiply_groupwise(
    shared: tl.tensor,
    product: Product,
    reader: Reader,
    decoder: Decoder,
    steps: Steps,
    place: Place,
    work: Work,
    config: tl.constexpr,
) -> tuple[Product, Reader]:
    """Adds the rest of a tile's steps to its product."""
    totals, spoiled, sums = scaled(product), gl.to_tensor(False), (gl.to_tensor(0.0),) * (config.block_m // 2)
    for step in range(steps.first, steps.stop):
        await_full(shared, reader, config)
        at, a = reader.stage * config.smem.stage_bytes, stage_of_a(shared, reader.stage, step, work, config)
        regroup(a, place, config)
        for group in range(gl.minimum((work.k >> 5) - 8 * step, 8)):
            exponents = group_scales(decoder, at, group)
            spoiled |= in_valid_rows([byte > GREATEST_SCALE for byte in exponents], place, work)
            scales = [-as_float(gl.maximum(byte << 23, 1 << 22)) for byte in exponents]  # The decode negates.
            sums = multiply_group(sums, decoder, at, a, group, config)
            totals = add_group(totals, sums, scales, a, group, place.lane, config)
        if config.source == "resident" and not config.splits:  # The next tile needs A as it was.
            barrier_sync(sharers_barrier(place, config), 2 * config.block_n)
            regroup(a, place, config)
        fence_async_proxy()
        release(shared, reader.stage, config)
        reader = advance_reader(reader, config.interleave, config)
    return whole_product(totals, product.doubts, spoiled), reader
