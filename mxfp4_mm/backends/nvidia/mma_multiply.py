"""A warp's share of a stage of the mma.sync kernel: load, decode, multiply. The weights are the MMA's 16 rows.

A unit is 64 of K. Lane 4r + q has its elements from 16q on: of B's rows r and r + 8 in each panel of 16, and of A's
row r in each 8. Sums are kept as [8 rows of A][panel of B], four to an MMA.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.activations import bf16_part, round_half_group
from mxfp4_mm.backends.nvidia.ptx import Pairs, Words, in_any_lane, load_shared, load_shared_half, mma_bf16
from mxfp4_mm.backends.nvidia.values import BOTH_EXPONENTS, pair_fma, paired_as_spread, spread_nibbles, weight_scale

# The spread codes read as 2^-126 of their values, and B is held at 2^-5. Up to this scale, one bf16 makes that up.
RAISE, GREATEST_USUAL_SCALE, SUM_SCALE = gl.constexpr(121), gl.constexpr(133), gl.constexpr(32.0)


@gluon.jit
def load_exponents(scales: tl.tensor, group: tl.tensor, left: tl.tensor, PLAN: tl.constexpr) -> Words:
    """The scale bytes of this lane's rows of B, in their order. The padding, from `left` on, may be NaN."""
    scales += (group & -8) * 32 * (PLAN.block_k > 256) + (group & 3) * 64 + (group >> 1 & 2)
    exponents: Words = ()
    for rows in gl.static_range(PLAN.panels // 2):
        both = [gl.where(left > 0, load_shared_half(scales + PLAN.scales_k * rows + 32 * i), 0) for i in (0, 1)]
        exponents += both[0] & 255, both[1] & 255, both[0] >> 8, both[1] >> 8
    return exponents


@gluon.jit
def decode_word(word: tl.tensor, exponent: tl.tensor, ANY_SCALE: tl.constexpr) -> Pairs:
    if ANY_SCALE:
        raised = [pair_fma(pair, (127 + RAISE) * BOTH_EXPONENTS, 0) for pair in spread_nibbles(word)]
        pairs = [pair_fma(pair, weight_scale(exponent), 0) for pair in raised]
    else:
        pairs = [pair_fma(pair, (exponent + RAISE) * BOTH_EXPONENTS, 0) for pair in spread_nibbles(word)]
    return pairs


@gluon.jit
def load_eight(rows: tl.tensor, EIGHT: tl.constexpr, WORD: tl.constexpr, PLAN: tl.constexpr) -> Pairs:
    """The elements of A that meet one of this lane's two words of codes."""
    return load_shared((rows ^ 16 * WORD) + 16 * PLAN.block_k * EIGHT, 4)


@gluon.jit
def as_bf16_terms(pairs: Pairs, IS_HALF: tl.constexpr) -> list[Pairs]:
    """Weights can lie beyond float16's range, so a float16 is multiplied as the sum of two bf16."""
    terms = ([bf16_part(x, True) for x in pairs], [bf16_part(x, False) for x in pairs]) if IS_HALF else (pairs,)
    return [paired_as_spread(term) for term in terms]


@gluon.jit
def multiply_word(sums: tl.tuple, weights: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """Two MMAs for each panel and term, with 8 rows of A."""
    for term in gl.static_range(len(terms)):
        for i in gl.static_range(0, 4, 2):
            result: tl.tuple = ()
            for panel in gl.static_range(len(sums)):
                upper, lower = weights[2 * panel], weights[2 * panel + 1]
                fragment = upper[i], lower[i], upper[i + 1], lower[i + 1]
                result += (mma_bf16(sums[panel], fragment, terms[term][i : i + 2]),)
            sums = result
    return sums


@gluon.jit
def multiply_unit(
    sums: tl.tuple, codes: tl.tuple, exponents: Words, rows: tl.tensor, ANY_SCALE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    rounded: tl.tuple = ()
    for eight in gl.static_range(len(sums) if PLAN.bits != 16 else 0):
        pairs = load_eight(rows, eight, 0, PLAN) + load_eight(rows, eight, 1, PLAN)
        rounded += (paired_as_spread(round_half_group(pairs, PLAN.bits, PLAN.is_half)),)
    for word in gl.static_range(2):
        weights: tl.tuple = ()
        for row in gl.static_range(len(codes)):
            weights += (decode_word(codes[row][word], exponents[row], ANY_SCALE),)
        result: tl.tuple = ()
        for eight in gl.static_range(len(sums)):
            if PLAN.bits != 16:
                terms: tl.tuple = (rounded[eight][4 * word : 4 * word + 4],)
            else:
                terms = as_bf16_terms(load_eight(rows, eight, word, PLAN), PLAN.is_half)
            result += (multiply_word(sums[eight], weights, terms),)
        sums = result
    return sums


@gluon.jit
def multiply_stage(
    sums: tl.tuple,
    stage: tl.tensor,
    k0: tl.tensor,
    k: tl.tensor,
    short: tl.tensor,
    thread: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """Warps go along K first. Those of one column take the stage's units in turn. A `short` tile is half empty."""
    r, q, part, panel = thread >> 2 & 7, thread & 3, thread // 32 % PLAN.k_warps, thread // 32 // PLAN.k_warps
    panel *= PLAN.panels
    own_codes = 8 * PLAN.block_k * panel + 512 * part + 256 * (q >> 1) + 16 * (r ^ 2 * (q & 2)) + 8 * (q & 1)
    own_scales = PLAN.scales_start + PLAN.scales_k * (panel // 2) + 4 * r
    own_rows = PLAN.rows_start + 2 * PLAN.block_k * r + 128 * part + 16 * (2 * q ^ r & 1)
    for unit in range(0, PLAN.block_k // 64, PLAN.k_warps):
        group = k0 // 32 % 8 * (PLAN.block_k < 256) + 2 * (unit + part) + (q >> 1)
        exponents = load_exponents(stage + own_scales, group, k - k0 - 64 * (unit + part) - 16 * q, PLAN)
        codes: tl.tuple = ()
        largest = exponents[0]
        for row in gl.static_range(2 * PLAN.panels):
            codes += (load_shared(stage + own_codes + 512 * unit + 8 * PLAN.block_k * (row // 2) + 128 * (row % 2), 2),)
            largest = gl.maximum(largest, exponents[row])
        rows = stage + own_rows + 128 * unit
        if in_any_lane(largest > GREATEST_USUAL_SCALE):
            sums = multiply_unit(sums, codes, exponents, rows, True, PLAN)
        elif short is not None and short:
            sums = multiply_unit(sums[: len(sums) // 2], codes, exponents, rows, False, PLAN) + sums[len(sums) // 2 :]
        else:
            sums = multiply_unit(sums, codes, exponents, rows, False, PLAN)
    return sums
