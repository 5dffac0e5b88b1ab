"""gfx950's fused GEMM: a workgroup rounds its rows of A into LDS, and its waves split N and K.

B goes from memory straight to the MFMA's registers. The activation mode plugs in as PLAN's `round`, `share`, `read`
and `multiply`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import scale_offset, unshuffle_scale_tile
from mxfp4_mm.backends.common.tiles import tile_origin
from mxfp4_mm.backends.gfx950.epilogue import begin_sums, finish_sums, in_rows
from mxfp4_mm.backends.gfx950.fence import asm_fence, memory_fence
from mxfp4_mm.backends.gfx950.lanes import (
    Slice,
    b_code_slice,
    in_span,
    indices_of,
    k_index,
    load_slice,
    quantizing_layout,
    read_parts,
    scale_layout,
    tile_indices,
)


@gluon.constexpr_function
def in_lane_order(layout: Any) -> Any:
    """The LDS layout in which each lane of `layout` has 16 bytes together, next to its neighbour's."""
    return gl.SharedLinearLayout(layout.reg_bases[:4] + layout.lane_bases + layout.warp_bases + layout.reg_bases[4:])


@gluon.jit
def b_scale_slice(
    scales: tl.tensor, span: tl.tuple, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr
) -> Slice:
    """A step's scales of B as they lie in memory, 16 bytes to a lane. Lanes that are left over load nothing."""
    WAVES: tl.constexpr = gl.num_warps()
    RUN: tl.constexpr = max(triton.next_power_of_2(BLOCK_K), 1024 * WAVES * 32 // WIDTH)
    LANES: tl.constexpr = min(64, RUN // 16)
    ALONG: tl.constexpr = min(WAVES, RUN // 16 // LANES)
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 16], [64 // LANES, LANES], [WAVES // ALONG, ALONG], [1, 0])
    block, byte = tile_indices(WIDTH // 32, RUN, LAYOUT)
    n = span[0] // 32 * 32 + block * 32
    inside = (n < span[1]) & (byte < BLOCK_K)
    return Slice(scales, n // 32 * scale_offset(32, 0, K) + byte, inside, byte // 256 * 256, 32)


class Sources(NamedTuple):
    """Where a tile's operands lie."""

    a: tl.tuple  # of Slices: floats, or codes and scales
    scales: Slice
    codes: Slice
    rotation: tl.tuple  # its terms, if A is rotated here


@gluon.jit
def sources_of(
    a: tl.tuple, b: tl.tensor, scales: tl.tensor, span: tl.tuple, K: tl.constexpr, PLAN: tl.constexpr
) -> Sources:
    """`span` bounds the tile's columns."""
    SHAPE: tl.constexpr = (PLAN.k_warps, PLAN.slice_k // PLAN.k_warps // 2, PLAN.width)
    codes = b_code_slice(b.to(gl.pointer_type(PLAN.b_type)), span, K, SHAPE, PLAN.sums)
    return Sources(a, b_scale_slice(scales, span, K, PLAN.width, PLAN.block_k), codes, ())


@gluon.jit
def load_a(sources: Sources, k0: tl.tensor, END: tl.constexpr) -> tl.tuple:
    return [load_slice(each, k0, END, "") for each in sources.a]


@gluon.jit
def load_step(sources: Sources, k0: tl.tensor, END: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    """Loads return in order. With A's first, it is quantized while B is still on its way."""
    a: tl.tuple = ()
    for i in gl.static_range(0, PLAN.block_k, PLAN.slice_k):
        a += (load_a(sources, k0 + i, END),)
    runs = load_slice(sources.scales, k0, END, PLAN.b_cache)
    codes: tl.tuple = ()
    # A wave stalls at a load while L1 has its fill in flight. B's later slices can wait until A is being quantized.
    for i in gl.static_range(0, PLAN.slice_k if PLAN.interleave else PLAN.block_k, PLAN.slice_k):
        codes += (load_slice(sources.codes, k0 + i, END, PLAN.b_cache),)
    return a, runs, codes


@gluon.jit
def read_b_scales(
    lds: gl.shared_memory_descriptor, first: tl.constexpr, groups: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """The scales of the slice from `first` on. The step's from `groups` on, if given, are padding, and may be NaN."""
    SHAPE: tl.constexpr = (PLAN.k_warps, PLAN.slice_k // PLAN.k_warps // 2, PLAN.width)
    LAYOUT: tl.constexpr = scale_layout(gl.to_linear_layout(gl.DotOperandLayout(1, PLAN.sums, 16), SHAPE), 1)
    scales = read_parts(lds.slice(first // 32, PLAN.slice_k // 32, 1), PLAN.k_warps, LAYOUT)
    if groups is not None:
        scales = gl.where(first // 32 + k_index(PLAN.k_warps, scales.shape[2], 2, LAYOUT) < groups, scales, 0)
    return scales


@gluon.jit
def take_step(
    acc: tl.tensor,
    loaded: tl.tuple,
    sources: Sources,
    k0: tl.tensor,
    following: Sources,
    k1: tl.tensor,
    END: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Adds the step that was loaded from k0. The registers that come free take the `following` step, from k1."""
    SLICE_K: tl.constexpr = PLAN.slice_k
    SLICES: tl.constexpr = PLAN.block_k // SLICE_K
    a, runs, codes = loaded
    EARLY: tl.constexpr = len(codes)
    shared: tl.tuple = ()
    for i in gl.static_range(SLICES):
        shared += (PLAN.share(PLAN.round(a[i] + sources.rotation, PLAN)),)
        if i >= EARLY:
            codes += (load_slice(sources.codes, k0 + i * SLICE_K, END, PLAN.b_cache),)
    exponents = unshuffle_scale_tile(runs)
    b_lds = gl.allocate_shared_memory(gl.uint8, exponents.shape, in_lane_order(exponents.type.layout), exponents)
    a = ()
    if following is not None:
        for i in gl.static_range(0 if PLAN.paced else SLICES):
            a += (load_a(following, k1 + i * SLICE_K, END),)
        runs = load_slice(following.scales, k1, END, PLAN.b_cache)

    operands: tl.tuple = ()
    for i in gl.static_range(SLICES):
        scales = read_b_scales(b_lds, i * SLICE_K, (END - k0) // 32 if END % 256 else None, PLAN)
        operands += ((scales,) if PLAN.paced else (scales, PLAN.read(shared[i], PLAN.k_warps, PLAN.sums)),)
    if SLICES > 1 and PLAN.bits == 4 and not PLAN.paced:
        acc = asm_fence(acc)  # Every read of LDS is issued before the first MFMA waits for one.
    next_codes: tl.tuple = ()
    for i in gl.static_range(SLICES):
        if PLAN.paced and following is not None:
            a += (load_a(following, k1 + i * SLICE_K, END),)
            memory_fence("")
        rows = PLAN.read(shared[i], PLAN.k_warps, PLAN.sums) if PLAN.paced else operands[i][1]
        acc = PLAN.multiply(rows, codes[i], operands[i][0], acc)
        if following is not None and i < EARLY:
            if PLAN.bits < 16:
                acc = asm_fence(acc)  # A load ahead of this MFMA would need other registers, and then a copy.
            next_codes += (load_slice(following.codes, k1 + i * SLICE_K, END, PLAN.b_cache),)
    return acc, (a, runs, next_codes)


@gluon.jit
def multiply_rows(
    loaded: tl.tuple,
    sources: Sources,
    following: Sources,
    bias: tl.tensor,
    span: tl.tuple,
    k0: tl.tensor,
    END: tl.constexpr,
    STEPS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """A tile's sums with the bias, from its first step's loads. Then those of the `following` tile, if there is one."""
    acc = gl.zeros([PLAN.k_warps, PLAN.block_m, PLAN.width], gl.float32, PLAN.sums)
    begun = begin_sums(acc, bias, span)
    for _ in range(STEPS - 1):
        acc, loaded = take_step(acc, loaded, sources, k0, sources, k0 + PLAN.block_k, END, PLAN)
        k0 += PLAN.block_k
    acc, loaded = take_step(acc, loaded, sources, k0, following, 0, END, PLAN)
    return finish_sums(acc, begun), loaded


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
    """If PARTIAL, the grid's second axis splits K, and `out` is [splits, M, N], for the reduce kernel to sum."""
    m0, n0 = tile_origin(m, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    span = n0, gl.minimum(n0 + PLAN.block_n, N)
    k0 = gl.program_id(1) * (STEPS * PLAN.block_k) if PARTIAL else 0
    LOADS: tl.constexpr = quantizing_layout(PLAN.warps, PLAN.slice_k, PLAN.group_lanes, TRANSPOSED)
    rows, k = tile_indices(PLAN.block_m, PLAN.slice_k, LOADS)
    floats = Slice(a, (m0 + rows) * row_stride + k * column_stride, m0 + rows < m, k // 32 * 32, 32 * column_stride)
    sources = sources_of((floats,), b, scales, span, K, PLAN)
    END: tl.constexpr = K if K % (STEPS * PLAN.block_k) else 0
    total, _ = multiply_rows(load_step(sources, k0, END, PLAN), sources, None, bias, span, k0, END, STEPS, PLAN)
    store_rows(total, out, m0, m, span, N, PARTIAL, PLAN)


@gluon.jit
def store_rows(
    total: tl.tensor,
    out: tl.tensor,
    m0: tl.tensor,
    m: tl.tensor,
    span: tl.tuple,
    N: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    result = in_rows(total.to(out.dtype.element_ty), PLAN)
    rows, n = indices_of(result)
    rows, n = m0 + rows, span[0] // 32 * 32 + n
    offsets = (gl.program_id(1) * m + rows if PARTIAL else rows) * N + n
    # A buffer store masks by address, so there is no branch for LLVM to sink the MFMAs into.
    inside = (rows < m) & in_span(n, span)
    gl.amd.cdna4.buffer_store(result, out, offsets, inside, PLAN.out_cache)
