"""gfx950, up to a few hundred rows: a workgroup quantizes its rows of A into LDS, and its waves split N and K."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import scale_offset, unshuffle_scale_tile
from mxfp4_mm.backends.common.tiles import tile_origin
from mxfp4_mm.backends.gfx950.convert import quantize_tile
from mxfp4_mm.backends.gfx950.epilogue import begin_tile, finish_tile
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.lanes import (
    Slice,
    b_code_slice,
    indices_of,
    load_slice,
    mfma_layout,
    quantizing_layout,
    scale_layout,
    tile_indices,
)
from mxfp4_mm.runtime.compat import batched_mfma_scaled


@gluon.constexpr_function
def a_scales_lds(rows: int, groups: int) -> Any:
    """A word holds four scales that one lane needs, and the 64 words that a wave reads lie in 64 banks."""
    down, along = ([1 << bit for bit in range(size.bit_length() - 1)] for size in (rows, groups))
    low, high = [[0, 4], [0, 8], [0, 1], [0, 2]], [[0, group] for group in along[4:]]
    return gl.SharedLinearLayout(low + [[row, 0] for row in down] + high)


@gluon.constexpr_function
def in_lane_order(layout: Any) -> Any:
    """The LDS layout in which each lane of `layout` has 16 bytes together, next to its neighbour's."""
    return gl.SharedLinearLayout(layout.reg_bases[:4] + layout.lane_bases + layout.warp_bases + layout.reg_bases[4:])


@gluon.jit
def b_scale_slice(
    scales: tl.tensor, n0: tl.tensor, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr
) -> Slice:
    """A step's scales of B as they lie in memory, 16 bytes to a lane. Lanes that are left over load nothing."""
    WAVES: tl.constexpr = gl.num_warps()
    RUN: tl.constexpr = max(triton.next_power_of_2(BLOCK_K), 1024 * WAVES * 32 // WIDTH)
    LANES: tl.constexpr = min(64, RUN // 16)
    ALONG: tl.constexpr = min(WAVES, RUN // 16 // LANES)
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 16], [64 // LANES, LANES], [WAVES // ALONG, ALONG], [1, 0])
    block, byte = tile_indices(WIDTH // 32, RUN, LAYOUT)
    n = n0 // 32 * 32 + block * 32
    return Slice(scales, n // 32 * scale_offset(32, 0, K) + byte, (n < N) & (byte < BLOCK_K), byte // 256 * 256, 1)


@gluon.jit
def read_parts(lds: gl.shared_memory_descriptor, PARTS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[rows, k] in LDS as [parts, rows, k / parts]."""
    ROWS: tl.constexpr = lds.shape[0]
    SIZE: tl.constexpr = lds.shape[1] // PARTS
    whole = gl.zeros([PARTS, ROWS, SIZE], gl.uint8, LAYOUT).permute(1, 0, 2).reshape(ROWS, PARTS * SIZE)
    parts = lds.load(whole.type.layout).reshape(ROWS, PARTS, SIZE).permute(1, 0, 2)
    return gl.convert_layout(parts, LAYOUT, assert_trivial=True)


@gluon.jit
def load_step(
    first: Slice,
    k0: tl.tensor,
    end: tl.tensor,
    BLOCK_K: tl.constexpr,
    SLICE_K: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:
    slices: tl.tuple = ()
    for i in gl.static_range(0, BLOCK_K, SLICE_K):
        slices += (load_slice(first, k0 + i, end, RAGGED, CACHE),)
    return slices


@gluon.jit(do_not_specialize=["m"])
def shared_rows_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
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
    BLOCK_M: tl.constexpr = PLAN.block_m
    BLOCK_N: tl.constexpr = PLAN.block_n
    BLOCK_K: tl.constexpr = PLAN.block_k
    WIDTH: tl.constexpr = PLAN.width
    SLICE_K: tl.constexpr = PLAN.slice_k
    WAVES: tl.constexpr = PLAN.warps
    PARTS: tl.constexpr = PLAN.k_warps
    CONVERT: tl.constexpr = PLAN.convert
    B_CACHE: tl.constexpr = PLAN.b_cache
    SLICES: tl.constexpr = BLOCK_K // SLICE_K
    # A wave stalls at a load while L1 has its fill in flight. B's later slices can wait until A is being quantized.
    EARLY: tl.constexpr = 1 if PLAN.interleave else SLICES
    GROUPS: tl.constexpr = SLICE_K // 32
    MFMA: tl.constexpr = mfma_layout(PLAN.mfma, PARTS, WAVES // PARTS, WIDTH)
    B_SHAPE: tl.constexpr = (PARTS, SLICE_K // PARTS // 2, WIDTH)
    A_CODES: tl.constexpr = gl.DotOperandLayout(0, MFMA, 16)
    A_SCALES: tl.constexpr = scale_layout(gl.to_linear_layout(A_CODES, [PARTS, BLOCK_M, B_SHAPE[1]]), 0)
    B_SCALES: tl.constexpr = scale_layout(gl.to_linear_layout(gl.DotOperandLayout(1, MFMA, 16), B_SHAPE), 1)
    RAGGED: tl.constexpr = K % BLOCK_K != 0 or STEPS > 1

    m0, n0 = tile_origin(m, N, BLOCK_M, BLOCK_N, PLAN.group_m, PLAN.xcds)
    k0 = gl.program_id(1) * (STEPS * BLOCK_K) if PARTIAL else 0
    end = gl.minimum(k0 + STEPS * BLOCK_K, K) if STEPS > 1 else K
    rows, k = tile_indices(BLOCK_M, SLICE_K, quantizing_layout(WAVES, SLICE_K, PLAN.group_lanes, TRANSPOSED))
    a_first = Slice(a, (m0 + rows) * row_stride + k * column_stride, m0 + rows < m, k // 32 * 32, column_stride)
    # Loads return in order. With A's first, it is quantized while B is still on its way.
    floats = load_step(a_first, k0, end, BLOCK_K, SLICE_K, RAGGED, "")
    scales_first = b_scale_slice(scales, n0, N, K, WIDTH, BLOCK_K)
    runs = load_slice(scales_first, k0, end, RAGGED, B_CACHE)
    b_first = b_code_slice(b, n0, N, K, BLOCK_N, B_SHAPE, MFMA)
    early = load_step(b_first, k0, end, EARLY * SLICE_K, SLICE_K, RAGGED, B_CACHE)
    acc = gl.zeros([PARTS, BLOCK_M, WIDTH], gl.float32, MFMA)
    begun = begin_tile(acc, bias, n0, N)

    for _ in range(STEPS):
        a_lds: tl.tuple = ()
        b_codes = early
        for i in gl.static_range(SLICES):
            codes, exponents = quantize_tile(asm_fence(floats[i]), CONVERT, WAVES)
            codes_lds = gl.allocate_shared_memory(gl.uint8, codes.shape, gl.SwizzledSharedLayout(16, 1, 16, [1, 0]))
            scales_lds = gl.allocate_shared_memory(gl.uint8, exponents.shape, a_scales_lds(BLOCK_M, GROUPS))
            codes_lds.store(codes)
            scales_lds.store(exponents)
            a_lds += ((codes_lds, scales_lds),)
            if i >= EARLY:
                b_codes += (load_slice(b_first, k0 + i * SLICE_K, end, RAGGED, B_CACHE),)
        exponents = unshuffle_scale_tile(runs)
        if K % 256 != 0:  # The padding may be NaN, which a zero code would not hide.
            exponents = gl.where(indices_of(exponents)[1] < (K - k0) // 32, exponents, 0)
        b_lds = gl.allocate_shared_memory(gl.uint8, exponents.shape, in_lane_order(exponents.type.layout), exponents)
        k0 += BLOCK_K
        if STEPS > 1:  # The next step's loads take the registers as they come free.
            floats = load_step(a_first, k0, end, BLOCK_K, SLICE_K, RAGGED, "")
            runs = load_slice(scales_first, k0, end, RAGGED, B_CACHE)

        shared: tl.tuple = ()
        for i in gl.static_range(SLICES):
            b_scales = read_parts(b_lds.slice(i * GROUPS, GROUPS, 1), PARTS, B_SCALES)
            shared += ((read_parts(a_lds[i][0], PARTS, A_CODES), read_parts(a_lds[i][1], PARTS, A_SCALES), b_scales),)
        if SLICES > 1:
            acc = asm_fence(acc)  # Every read of LDS is issued before the first MFMA waits for one.
        early = ()
        for i in gl.static_range(SLICES):
            acc = batched_mfma_scaled(shared[i][0], shared[i][1], "E2M1", b_codes[i], shared[i][2], acc)
            if i < EARLY:
                early += (load_slice(b_first, k0 + i * SLICE_K, end, RAGGED, B_CACHE) if STEPS > 1 else b_codes[i],)
    finish_tile(out, acc, begun, m0, n0, m, N, PARTIAL, PLAN)
