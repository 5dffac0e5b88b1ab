"""Moves the FP8 tensor cores' sums, which keep about 14 bits, into float32 totals."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.work import Place
from mxfp4_mm.backends.nvidia.ptx import Sums, Words, as_float, load_shared, reduce_warp

ONE_BITS = gl.constexpr(0x3F800000)


@gluon.jit
def survey_factors(a: tl.tensor, place: Place, ROWS: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """The bits in which any factor of the stage of A at `a` differs from 1. Rows past the end hold anything."""
    differing = gl.to_tensor(0)
    for first in gl.static_range(0, ROWS, 32):
        word = load_shared(a - config.smem.factor_bytes + 4 * (first + place.lane), 1)[0]
        differing |= gl.where(first < place.rows - place.lane, word ^ ONE_BITS, 0)
    return reduce_warp(differing, "or.b32")


@gluon.jit
def own_factors(a: tl.tensor, lane: tl.tensor, SUM: tl.constexpr, config: tl.constexpr) -> Words:
    """The words of the two rows of A that this thread's four sums from SUM on belong to."""
    return load_shared(a - config.smem.factor_bytes + (lane & 3) * 8 + 8 * SUM, 2)


@gluon.jit
def promote(totals: Sums, sums: Sums, a: tl.tensor, survey: tl.tensor, lane: tl.tensor, config: tl.constexpr) -> Sums:
    """totals + sums x the factor of each row of A."""
    if config.bits == 4 and len(sums) > 32 and survey == 0:
        result = add_plain(totals, sums)
    else:
        result = add_scaled(totals, sums, a, lane, config)
    return result


@gluon.jit
def add_plain(totals: Sums, sums: Sums) -> Sums:
    result: Sums = ()
    for i in gl.static_range(len(sums)):
        result += (totals[i] + sums[i],)
    return result


@gluon.jit
def add_scaled(totals: Sums, sums: Sums, a: tl.tensor, lane: tl.tensor, config: tl.constexpr) -> Sums:
    result: Sums = ()
    for i in gl.static_range(0, len(sums), 4):
        words = own_factors(a, lane, i, config)
        for j in gl.static_range(4):
            result += (gl.fma(sums[i + j], as_float(words[j % 2]), totals[i + j]),)
    return result
