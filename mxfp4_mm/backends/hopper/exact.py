"""The route for scales that the decode or FP8 cannot reach: one warp, from global memory, in bf16 at any scale."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.hopper.scheduler import block_steps
from mxfp4_mm.backends.hopper.work import Weights, Work
from mxfp4_mm.backends.nvidia.activations import Source, load_pairs, round_to_bf16
from mxfp4_mm.backends.nvidia.ptx import Sums, Words, divide, load_global, mma_bf16, opaque
from mxfp4_mm.backends.nvidia.values import scale_any_pairs, spread_nibbles, weight_scale


@gluon.jit
def load_weight_group(
    weights: Weights, n: tl.tensor, group: tl.tensor, inside: tl.tensor, k: tl.tensor
) -> tuple[Words, tl.tensor]:
    codes, scales = weights
    exponent = gl.load(scales + scale_offset(n, group, k), inside, 0).to(gl.int32)
    return load_global(codes + code_offset(n, group * 16, k), inside, 4), weight_scale(exponent)


@gluon.jit
def exact_sums(
    row: tl.tensor, weights: Weights, n: tl.tensor, lane: tl.tensor, turn: tl.tensor, work: Work, config: tl.constexpr
) -> Sums:
    """The part of K of the warpgroup with this `turn` for 8 rows of A and 16 of the weights, in wgmma's layout.

    A lane names a `row` of A, or -1, and the weights' rows n and n + 16. The lanes of a quad take a scale group each.
    """
    first, last = block_steps(work, config)
    GROUPS: tl.constexpr = config.stage_k // 32
    first += turn
    stop = gl.minimum(last * GROUPS, work.k >> 5)
    sums = (gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0))
    for quad in range(0, (last - first + config.interleave - 1) // config.interleave * GROUPS, 4):
        step, within = divide(quad, GROUPS)
        group = (first + step * config.interleave) * GROUPS + within + (lane & 3)
        source = work.source
        if source.column_stride is not None:  # Or the stride's multiples keep registers throughout the kernel.
            source = Source(source.a, source.row_stride, opaque(source.column_stride, quad + first))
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
