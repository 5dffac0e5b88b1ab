"""shared_rows for a rotated A. Either each workgroup rotates its own rows, or a first launch has quantized them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.tiles import tile_origin
from mxfp4_mm.backends.gfx950.epilogue import along_rows
from mxfp4_mm.backends.gfx950.lanes import Slice, tile_indices
from mxfp4_mm.backends.gfx950.rotation import load_rotation, rotating_layout, rotation_terms
from mxfp4_mm.backends.gfx950.shared_rows import Sources, load_step, multiply_rows, sources_of, store_rows


@gluon.jit
def rows_slice(
    base: tl.tensor,
    m0: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    PER_GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    PLAN: tl.constexpr,
) -> Slice:
    """The tile's rows of a tensor that has PER_GROUP elements for 32 of K."""
    rows, column = tile_indices(PLAN.block_m, PLAN.slice_k // 32 * PER_GROUP, LAYOUT)
    return Slice(base, (m0 + rows) * row_stride + column, m0 + rows < m, column // PER_GROUP * 32, PER_GROUP)


@gluon.jit
def with_rotation(sources: Sources, terms: tl.tuple) -> Sources:
    return Sources(sources.a, sources.scales, sources.codes, terms)


@gluon.jit(do_not_specialize=["m"])
def rotated_rows_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    a_scales: tl.tensor,
    rotation: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """As shared_rows_gemm. With PLAN.rotation, `a` has floats in contiguous rows. Without, it has codes."""
    m0, n0 = tile_origin(m, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    span = n0, gl.minimum(n0 + PLAN.block_n, N)
    k0 = gl.program_id(1) * (STEPS * PLAN.block_k) if PARTIAL else 0
    if PLAN.rotation:
        FLOATS: tl.constexpr = rotating_layout(PLAN.warps, PLAN.block_m, PLAN.slice_k, PLAN.rotation, None)
        slices: tl.tuple = (rows_slice(a, m0, m, row_stride, 32, FLOATS, PLAN),)
    else:
        CODES: tl.constexpr = along_rows(PLAN.warps, PLAN.slice_k * PLAN.bits // 8, 16)
        SCALES: tl.constexpr = along_rows(PLAN.warps, PLAN.slice_k // 32, 1)
        codes = rows_slice(a, m0, m, K * PLAN.bits // 8, 4 * PLAN.bits, CODES, PLAN)
        slices = codes, rows_slice(a_scales, m0, m, K // 32, 1, SCALES, PLAN)
    matrix, sources = load_rotation(rotation, PLAN.rotation), sources_of(slices, b, scales, span, K, PLAN)
    END: tl.constexpr = K if K % (STEPS * PLAN.block_k) else 0
    loaded = load_step(sources, k0, END, PLAN)
    sources = with_rotation(sources, rotation_terms(matrix))
    total, _ = multiply_rows(loaded, sources, None, bias, span, k0, END, STEPS, PLAN)
    store_rows(total, out, m0, m, span, N, PARTIAL, PLAN)
