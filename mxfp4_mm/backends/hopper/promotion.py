"""Moves the FP8 tensor cores' sums, which keep about 14 bits, into running totals."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.ptx import fence_async_proxy, wgmma_await_all
from mxfp4_mm.backends.nvidia.ptx import Sums, as_float, in_any_lane, load_shared
from mxfp4_mm.backends.nvidia.values import narrow_pair, widen_pair

ONE_BITS = gl.constexpr(0x3F800000)


@gluon.jit
def no_totals(ROWS: tl.constexpr, config: tl.constexpr) -> Sums:
    return (gl.to_tensor(0),) * (ROWS // 4) if config.packs and ROWS > 96 else (gl.to_tensor(0.0),) * (ROWS // 2)


@gluon.jit
def all_ones(factors: tl.tensor, lane: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    differing = gl.to_tensor(0)
    for first in gl.static_range(0, ROWS, 64):
        pair = load_shared(factors + 4 * gl.minimum(first + 2 * lane, ROWS - 2), 2)
        differing |= pair[0] ^ ONE_BITS | pair[1] ^ ONE_BITS
    return not in_any_lane(differing != 0)


@gluon.jit
def add_plain(totals: Sums, sums: Sums) -> Sums:
    result: Sums = ()
    for i in gl.static_range(len(sums)):
        result += (totals[i] + sums[i],)
    return result


@gluon.jit
def add_scaled(totals: Sums, sums: Sums, factors: tl.tensor, lane: tl.tensor, config: tl.constexpr) -> Sums:
    """totals + sums x the factor of each row of A. Half as many totals as sums are pairs of bf16."""
    result: Sums = ()
    for i in gl.static_range(0, len(sums), 2):
        if i % 4 == 0:
            pair = load_shared(factors + (lane & 3) * 8 + 8 * i, 2)
        before = totals[i : i + 2] if len(totals) == len(sums) else widen_pair(totals[i // 2], False)
        result += (gl.fma(sums[i], as_float(pair[0]), before[0]), gl.fma(sums[i + 1], as_float(pair[1]), before[1]))
    if (
        config.source != "resident"
    ):  # A load can queue behind other warps' wgmmas until the next bulk copy has overtaken it.
        fence_async_proxy()
    return result


@gluon.jit
def promote(totals: Sums, sums: Sums, factors: tl.tensor, lane: tl.tensor, config: tl.constexpr) -> Sums:
    """Waits for the sums. Gives the new totals, and what is left in the sums' registers: the totals, if those pack."""
    SHORTCUT: tl.constexpr = config.bits == 4 and len(sums) > 32
    plain = all_ones(factors, lane, 2 * len(sums)) if SHORTCUT else False
    sums = wgmma_await_all(sums)
    if len(totals) < len(sums):
        sums, totals = add_scaled(totals, sums, factors, lane, config), ()
        for i in gl.static_range(0, len(sums), 2):
            totals += (narrow_pair(sums[i], sums[i + 1], False),)
    elif SHORTCUT and plain:
        totals = add_plain(totals, sums)
    else:
        totals = add_scaled(totals, sums, factors, lane, config)
    return totals, sums
