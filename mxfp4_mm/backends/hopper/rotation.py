"""Rotates a block's spans of A on the TF32 tensor cores, which hold either 16-bit type exactly.

The matrix goes in as two TF32 terms, whose sum is within float32's last bit. An MMA takes 16 rotated blocks as its
rows. Those of over 32 elements fill several spans, whose warps then compute 32 columns each.
"""

from typing import TypeAlias

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import BLOCK_BARRIER, PROMOTION_K
from mxfp4_mm.backends.nvidia.ptx import (
    Pairs,
    as_bits,
    as_float,
    barrier_sync,
    compute,
    load_global,
    load_shared,
    mma_tf32,
    special_register,
    store_words,
)
from mxfp4_mm.backends.nvidia.values import narrow_pair, widen_pair

ROTATING_WARPS = gl.constexpr(4)  # Their registers leave room for a block of the GEMM.
SPAN_BYTES = gl.constexpr(2 * PROMOTION_K.value)

Matrix: TypeAlias = tl.tuple  # a lane's part of 32 x 32: 8 rows of 4 words
Tiles: TypeAlias = tl.tuple  # the sums of four MMAs


@gluon.jit
def load_matrix(rotation: tl.tensor, TOP: tl.constexpr, warp: tl.tensor, SIZE: tl.constexpr) -> Matrix:
    """Of 32 rows from TOP, lane 4r + q takes 8 from 8q, and 4 of its warp's columns from 4r. 16 x 16 comes twice."""
    lane = special_register("%laneid")
    row, column = TOP + 8 * (lane & 3), 32 * warp + (lane & -4)
    inside = (row ^ column) & 16 == 0 if SIZE == 16 else gl.to_tensor(True)
    first = rotation + ((row & SIZE - 1) * SIZE + (column & SIZE - 1))
    return [load_global(first + i * SIZE, inside, 4) for i in (0, 1, 2, 3, 4, 5, 6, 7)]


@gluon.jit
def multiply_chunk(sums: Tiles, upper: Pairs, lower: Pairs, matrix: Matrix, IS_HALF: tl.constexpr) -> Tiles:
    """32 elements of each block. The sums of MMA j belong to every fourth column from j."""
    for i in gl.static_range(4):
        near, far = widen_pair(upper[i], IS_HALF), widen_pair(lower[i], IS_HALF)
        rows = [as_bits(value) for value in (near[0], far[0], near[1], far[1])]
        added: tl.tuple = ()
        for j in gl.static_range(4):
            words = matrix[2 * i][j], matrix[2 * i + 1][j]
            leading = [compute("cvt.rn.tf32.f32 $0, $1;", (word,)) for word in words]
            rest = [as_bits(as_float(words[c]) - as_float(leading[c])) for c in (0, 1)]
            added += (mma_tf32(mma_tf32(sums[j], rows, rest), rows, leading),)
        sums = added
    return sums


@gluon.jit
def rotate_span(
    shared: tl.tensor,
    pairs: Pairs,
    start: tl.tensor,
    rotation: tl.tensor,
    matrix: Matrix,
    warp: tl.tensor,
    SIZE: tl.constexpr,
    IS_HALF: tl.constexpr,
) -> Pairs:
    """A lane's 16 elements from `start` in its span. `matrix` is the first 32 rows, loaded ahead of them."""
    CHUNKS: tl.constexpr = max(SIZE // 32, 1)
    RESULTS: tl.constexpr = ROTATING_WARPS * SPAN_BYTES
    lane, own = special_register("%laneid"), shared + warp * SPAN_BYTES + 2 * start
    store_words(own, pairs[:4])
    store_words(own + 16, pairs[4:])
    barrier_sync(BLOCK_BARRIER, 32 * ROTATING_WARPS)
    upper = shared + (warp & -CHUNKS) * SPAN_BYTES + (lane >> 2) * (64 * CHUNKS) + (lane & 3) * 16
    sums = ((gl.to_tensor(0.0),) * 4,) * 4
    for chunk in gl.static_range(CHUNKS):
        if chunk > 0:
            matrix = load_matrix(rotation, 32 * chunk, warp, SIZE)
        halves = [load_shared(upper + 64 * chunk + half * (512 * CHUNKS), 4) for half in (0, 1)]
        sums = multiply_chunk(sums, halves[0], halves[1], matrix, IS_HALF)
    for half in gl.static_range(2):
        words: Pairs = ()
        for i in gl.static_range(4):
            words += (narrow_pair(sums[i % 2 * 2][2 * half + i // 2], sums[i % 2 * 2 + 1][2 * half + i // 2], IS_HALF),)
        store_words(upper + RESULTS + 64 * (warp & CHUNKS - 1) + half * (512 * CHUNKS), words)
    barrier_sync(BLOCK_BARRIER, 32 * ROTATING_WARPS)
    return load_shared(own + RESULTS, 4) + load_shared(own + RESULTS + 16, 4)
