"""The route for scales that the decode or FP8 cannot reach: one warp, from global memory, in bf16 at any scale."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.hopper.activations import (
    INFINITE_BF16,
    amax_of,
    as_bf16_pair,
    e4m3_pair,
    load_pairs,
)
from mxfp4_mm.backends.hopper.ptx import (
    as_bits,
    as_float,
    compute,
    divide,
    load_global,
    mma_bf16,
    opaque,
    permute_bytes,
)
from mxfp4_mm.backends.hopper.schedule import Work, step_range
from mxfp4_mm.backends.hopper.values import (
    halves_on_grid,
    pair_of_scale,
    pair_product,
    paired_as_spread,
    scale_any_pairs,
    scale_exponent,
    spread_nibbles,
    weight_scale,
    widen_pair,
)


@gluon.jit
def half_of_e4m3(pair: tl.tensor, exponent: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "{.reg .b16 x; cvt.u16.u32 x, $1; cvt.rn.f16x2.e4m3x2 $0, x;}"
    low, high = widen_pair(compute(code, (e4m3_pair(pair, exponent, IS_HALF),)), True)
    return permute_bytes(as_bits(low * 0.5), as_bits(high * 0.5), 0x7632)


@gluon.jit
def bf16_part(pair: tl.tensor, REST: tl.constexpr) -> tl.tensor:
    """An fp16 is the sum of two bf16: its leading bits, and the rest."""
    low, high = widen_pair(pair, True)
    if REST:
        low, high = low - as_float(as_bits(low) & -0x10000), high - as_float(as_bits(high) & -0x10000)
    return permute_bytes(as_bits(low), as_bits(high), 0x7632)


@gluon.jit
def bf16_terms(pairs: tl.tuple, BITS: tl.constexpr, IS_HALF: tl.constexpr) -> tl.tuple:
    """A group of A as a sum of terms in bf16. Rounded values, which can reach 2^128, are halved."""
    if BITS != 16:
        narrow = [as_bf16_pair(pair, IS_HALF) for pair in pairs]
        amax = amax_of(narrow)
        exponent = scale_exponent(amax, BITS)
        if BITS == 4:
            halves = [halves_on_grid(pair, exponent) for pair in narrow]
        else:
            halves = [half_of_e4m3(pair, exponent, IS_HALF) for pair in pairs]
        scale = gl.where(amax >= INFINITE_BF16, 0x7FFF7FFF, pair_of_scale(exponent))
        terms: tl.tuple = ([pair_product(pair, scale) for pair in halves],)
    elif IS_HALF:
        terms = ([bf16_part(pair, False) for pair in pairs], [bf16_part(pair, True) for pair in pairs])
    else:
        terms = (pairs,)
    return [paired_as_spread(term) for term in terms]


@gluon.jit
def load_weight_group(weights: tl.tuple, n: tl.tensor, group: tl.tensor, inside: tl.tensor, k: tl.tensor) -> tl.tuple:
    b, scales = weights
    exponent = gl.load(scales + scale_offset(n, group, k), inside, 0).to(gl.int32)
    return load_global(b + code_offset(n, group * 16, k), inside, 4), weight_scale(exponent)


@gluon.jit
def exact_sums(
    source: tl.tuple,
    row: tl.tensor,
    weights: tl.tuple,
    n: tl.tensor,
    lane: tl.tensor,
    turn: tl.tensor,
    work: Work,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The part of K of the warpgroup with this `turn` for 8 rows of A and 16 of the weights, in wgmma's layout.

    A lane names a `row` of A, or -1, and the weights' rows n and n + 16. The lanes of a quad take a scale group each.
    """
    first, last = step_range(work, TILE)
    GROUPS: tl.constexpr = TILE.stage_k // 32
    first += turn
    stop = gl.minimum(last * GROUPS, work.k >> 5)
    sums = (gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0))
    for quad in range(0, (last - first + TILE.interleave - 1) // TILE.interleave * GROUPS, 4):
        step, within = divide(quad, GROUPS)
        group = (first + step * TILE.interleave) * GROUPS + within + (lane & 3)
        own = source
        if source[2] is not None:  # Or the stride's multiples keep registers throughout the kernel.
            own = source[0], source[1], opaque(source[2], quad + first)
        pairs = load_pairs(own, row, 32 * group, (row >= 0) & (group < stop), 16)
        upper, upper_scale = load_weight_group(weights, n, group, (n < work.n) & (group < stop), work.k)
        lower, lower_scale = load_weight_group(weights, n + 16, group, (n + 16 < work.n) & (group < stop), work.k)
        terms = bf16_terms(pairs, TILE.bits, TILE.is_half)
        for word in gl.static_range(4):
            x = [scale_any_pairs(pair, upper_scale) for pair in spread_nibbles(upper[word])]
            y = [scale_any_pairs(pair, lower_scale) for pair in spread_nibbles(lower[word])]
            for j in gl.static_range(0, 4, 2):
                for term in gl.static_range(len(terms)):
                    columns = terms[term][4 * word + j], terms[term][4 * word + j + 1]
                    sums = mma_bf16(sums, (x[j], y[j], x[j + 1], y[j + 1]), columns)
    return [value * (32.0 if TILE.bits == 16 else 64.0) for value in sums]
