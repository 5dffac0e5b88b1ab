"""The last resort, for weights whose scales the loops cannot reach.

A warp that met one computes its sums again, from global memory, in bf16 at any scale. That is slow with many rows.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset, scale_word
from mxfp4_mm.backends.hopper.scales import (
    fold_word,
    in_valid_rows,
    largest_of_quad,
    scale_blocks,
    valid_bytes,
)
from mxfp4_mm.backends.hopper.scheduler import Steps, block_steps, part_steps
from mxfp4_mm.backends.hopper.work import Doubts, Place, Weights, Work, expert_weights, warp_column
from mxfp4_mm.backends.nvidia.activations import Source, load_pairs, round_to_bf16
from mxfp4_mm.backends.nvidia.decode import reach
from mxfp4_mm.backends.nvidia.ptx import Sums, Words, in_any_lane, keep_loads_above, load_global, mma_bf16, opaque
from mxfp4_mm.backends.nvidia.values import scale_any_pairs, spread_nibbles, weight_scale

WORDS_AT_ONCE = gl.constexpr(8)  # loads in flight


@gluon.jit
def any_scale_beyond(bases: Words, steps: Steps, place: Place, work: Work, config: tl.constexpr) -> tl.tensor:
    """A quick test, which also counts groups of zeros."""
    n = place.n0 + warp_column(place) + (place.lane >> 2)
    words = expert_weights(work, place.expert).scales.to(gl.pointer_type(gl.int32))
    words += scale_word(n, place.lane & 3, work.k)
    first, stop = scale_blocks(steps, config)
    high, low = (gl.to_tensor(0),) * 2, (gl.to_tensor(0),) * 2
    for start in range(first, stop, WORDS_AT_ONCE):
        loaded: Words = ()
        for i in gl.static_range(WORDS_AT_ONCE):
            loaded += (gl.load(words + 64 * gl.minimum(start + i, stop - 1), n < work.n, 0),)
        keep_loads_above()
        for i in gl.static_range(WORDS_AT_ONCE):
            valid = valid_bytes(gl.minimum(start + i, stop - 1), place.lane, work.k, config)
            high, low = fold_word(high, loaded[i] & valid), fold_word(low, ~loaded[i] & valid)
    largest, least = largest_of_quad(high), [255 - byte for byte in largest_of_quad(low)]
    ends = [reach(base, config.decode) for base in bases]
    beyond = [(least[j] < ends[j][0]) | (largest[j] > ends[j][1]) for j in (0, 1)]
    return in_any_lane(in_valid_rows(beyond, place, work))


@gluon.jit
def any_group_beyond(bases: Words, steps: Steps, place: Place, work: Work, config: tl.constexpr) -> tl.tensor:
    """A group of zeros may have any small scale."""
    codes, scales = expert_weights(work, place.expert)
    found, stop = gl.to_tensor(0), gl.minimum(steps.stop * config.stage_k, work.k) >> 5
    for quad in range(steps.first * config.stage_k >> 5, stop, 4):
        for j in gl.static_range(2):
            n, group = place.n0 + warp_column(place) + (place.lane >> 2) + 16 * j, quad + (place.lane & 3)
            inside = (n < work.n) & (group < stop)
            scale = gl.load(scales + scale_offset(n, group, work.k), inside, 0).to(gl.int32)
            least, greatest = reach(bases[j], config.decode)
            found |= (scale > greatest).to(gl.int32)
            words = load_global(codes + code_offset(n, 16 * group, work.k), inside & (scale < least), 4)
            found |= words[0] | words[1] | words[2] | words[3]
    return in_any_lane(found & 0x77777777 != 0)


@gluon.jit
def first_row_is_nan(sums: Sums, place: Place, work: Work) -> tl.tensor:
    """Weights whose table entry is NaN make the sums of every row of A NaN."""
    return in_any_lane(in_valid_rows((sums[0] != sums[0], sums[2] != sums[2]), place, work) & (place.lane & 3 == 0))


@gluon.jit
def needs_exact(doubts: Doubts, place: Place, work: Work, config: tl.constexpr) -> tl.tensor:
    """A NaN in A needs no second computation. So the weights themselves decide."""
    needed, steps = doubts.certain, Steps(doubts.first, doubts.stop)
    if doubts.possible:  # noqa: SIM102 (Triton evaluates both sides of an `and`.)
        if any_scale_beyond(doubts.bases, steps, place, work, config):
            needed |= any_group_beyond(doubts.bases, steps, place, work, config)
    return needed


@gluon.jit
def load_weight_group(
    weights: Weights, n: tl.tensor, group: tl.tensor, inside: tl.tensor, k: tl.tensor
) -> tuple[Words, tl.tensor]:
    codes, scales = weights
    exponent = gl.load(scales + scale_offset(n, group, k), inside, 0).to(gl.int32)
    return load_global(codes + code_offset(n, group * 16, k), inside, 4), weight_scale(exponent)


@gluon.jit
def exact_sums(
    row: tl.tensor, weights: Weights, n: tl.tensor, lane: tl.tensor, part: tl.tensor, work: Work, config: tl.constexpr
) -> Sums:
    """One `part` of the block's K for 8 rows of A and 16 of the weights, in wgmma's layout.

    A lane names a `row` of A, or -1, and the weights' rows n and n + 16. The lanes of a quad take a scale group each.
    """
    first, stop = part_steps(block_steps(work, config), part, config)
    stop = gl.minimum(stop * config.stage_k, work.k) >> 5
    sums = (gl.to_tensor(0.0),) * 4
    for quad in range(first * config.stage_k >> 5, stop, 4):
        group = quad + (lane & 3)
        source = work.source
        if source.column_stride is not None:  # Or the stride's multiples keep registers throughout the kernel.
            source = Source(source.a, source.row_stride, opaque(source.column_stride, quad))
        pairs = load_pairs(source, row, 32 * group, (row >= 0) & (group < stop), 16)
        upper, upper_scale = load_weight_group(weights, n, group, (n < work.n) & (group < stop), work.k)
        lower, lower_scale = load_weight_group(weights, n + 16, group, (n + 16 < work.n) & (group < stop), work.k)
        terms = round_to_bf16(pairs, config.bits, config.is_half)
        for word in gl.static_range(4):
            x = [scale_any_pairs(pair, upper_scale) for pair in spread_nibbles(upper[word])]
            y = [scale_any_pairs(pair, lower_scale) for pair in spread_nibbles(lower[word])]
            for j in gl.static_range(0, 4, 2):
                for term in gl.static_range(len(terms)):
                    columns = terms[term][4 * word + j], terms[term][4 * word + j + 1]
                    sums = mma_bf16(sums, (x[j], y[j], x[j + 1], y[j + 1]), columns)
    return [value * (32.0 if config.bits == 16 else 64.0) for value in sums]
