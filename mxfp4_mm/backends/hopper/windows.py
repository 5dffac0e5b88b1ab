"""The fp16 loop for weights that lie further apart than fp16 reaches.

It multiplies a stage once for each window of 29 powers of two that has any, from the top down, with the others as
zeros. Between windows, the sums are rescaled in place, as tall tiles have no registers for totals.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.fragments import (
    Codes,
    decode_batch,
    load_codes,
    make_decoder,
    multiply_batch,
    stage_scales,
)
from mxfp4_mm.backends.hopper.pipeline import (
    Reader,
    advance_reader,
    await_full,
    in_any_of_warpgroup,
    release,
    stage_of_a,
)
from mxfp4_mm.backends.hopper.ptx import wgmma_await, wgmma_await_all
from mxfp4_mm.backends.hopper.scales import in_valid_rows
from mxfp4_mm.backends.hopper.scheduler import Steps
from mxfp4_mm.backends.hopper.work import Doubts, Place, Product, Work, scaled, with_spoiled
from mxfp4_mm.backends.nvidia.decode import row_factor
from mxfp4_mm.backends.nvidia.ptx import Sums, Words, as_float, from_lane_xor
from mxfp4_mm.backends.nvidia.values import GREATEST_SHIFT, LEAST_SHIFT

# Up to this base, sums that underflow on their way back to it would in float32 too. Its weights reach 2^15.
GREATEST_BASE = gl.constexpr(127)


class Window(NamedTuple):
    """For each of a thread's two rows of the weights."""

    bases: Words
    ceilings: Words  # Scale bytes from here up have been multiplied.


@gluon.jit
def within_window(
    loaded: Codes, scales: Words, FIRST: tl.constexpr, window: Window, left: Words, config: tl.constexpr
) -> tuple[Codes, Words]:
    """Gives the groups outside it an entry of zeros. `left` is the largest scale byte below it that has any weight."""
    kept: Codes = ()
    for i in gl.static_range(0, len(loaded), 2):
        word = scales[(FIRST + i // 2) % 4 if config.source == "gathered" else 0] >> (FIRST + i // 2) // 4 * 16
        larger: Words = ()
        for j in gl.static_range(2):
            words, entry = loaded[i + j]
            byte, codes = word >> 8 * j & 0xFF, words[0]
            below = byte < window.bases[j] + LEAST_SHIFT
            if len(words) > 1:
                codes |= words[1] | words[2] | words[3]
            larger += (gl.maximum(left[j], gl.where(below & (codes & 0x77777777 != 0), byte, -1)),)
            kept += ((words, [gl.where(below | (byte >= window.ceilings[j]), 0, half) for half in entry]),)
        left = larger
    return kept, left


@gluon.jit
def next_base(base: tl.tensor, left: tl.tensor) -> tl.tensor:
    for mask in gl.static_range(1, 3):
        left = gl.maximum(left, from_lane_xor(left, mask))
    return gl.where(left < 0, base, gl.maximum(left - GREATEST_SHIFT, -LEAST_SHIFT))


@gluon.jit
def any_infinite(sums: Sums, place: Place, work: Work) -> tl.tensor:
    """Among the sums that belong to the result."""
    found: Words = (gl.to_tensor(False),) * 2
    for i in gl.static_range(0, len(sums), 4):
        for c in gl.static_range(2):
            inside = 2 * i + c < place.rows - 2 * (place.lane & 3)
            found = [found[j] | inside & (gl.abs(sums[i + 2 * j + c]) == float("inf")) for j in (0, 1)]
    return in_valid_rows(found, place, work)


@gluon.jit
def multiply_in_windows(
    shared: tl.tensor, doubts: Doubts, reader: Reader, steps: Steps, place: Place, work: Work, config: tl.constexpr
) -> tuple[Product, Reader]:
    """All of a tile's steps, under the bases in `doubts`. Sums that overflow are left to `exact_sums`."""
    LOADED: tl.constexpr = 1 if config.source == "gathered" else min(config.stage_k // 32, 4)
    top = Window(doubts.bases, (gl.to_tensor(256),) * 2)
    sums, step, window = (gl.to_tensor(0.0),) * (config.block_m // 2), steps.first, top
    while step < steps.stop:
        await_full(shared, reader, config)
        at, a = reader.stage * config.smem.stage_bytes, stage_of_a(shared, reader.stage, step, work, config)
        scales = stage_scales(make_decoder(shared, top.bases, place, config), at, work.k, step, config)
        decoder, left = make_decoder(shared, window.bases, place, config), (gl.to_tensor(-1),) * 2
        for first in gl.static_range(0, config.stage_k // 32, LOADED):
            loaded = load_codes(decoder, at, scales, first, LOADED, config)
            loaded, left = within_window(loaded, scales, first, window, left, config)
            for i in gl.static_range(LOADED):
                sums = multiply_batch(
                    sums, decode_batch(loaded[2 * i : 2 * i + 2], decoder, config), a, 1, first + i, config
                )
                wgmma_await(0)
        sums = wgmma_await_all(sums)
        more = in_any_of_warpgroup(in_valid_rows([byte >= 0 for byte in left], place, work), place)
        bases = [gl.where(more, next_base(window.bases[j], left[j]), top.bases[j]) for j in (0, 1)]
        sums = scaled(Product(sums, [as_float(window.bases[j] - bases[j] + 127 << 23) for j in (0, 1)], doubts))
        window = Window(bases, [gl.where(more, base + LEAST_SHIFT, 256) for base in window.bases])
        if ~more:
            release(shared, reader.stage, config)
            step, reader = step + 1, advance_reader(reader, config.interleave, config)
    spoiled = any_infinite(sums, place, work) | in_valid_rows([base > GREATEST_BASE for base in top.bases], place, work)
    return Product(sums, [row_factor(base, config.decode) for base in top.bases], with_spoiled(doubts, spoiled)), reader
