"""The pipelined kernel over a stack of experts. Its A is quantized, shuffled, and in the tiles' order."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.tiles import load_bias, tile_origin
from mxfp4_mm.backends.gfx950.epilogue import through_lds
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.grouped_rows import Tile, divide_up, gated, pairs_lds, scatter
from mxfp4_mm.backends.gfx950.lanes import quantizing_layout, tile_indices
from mxfp4_mm.backends.gfx950.pipelined import multiply_tile
from mxfp4_mm.backends.gfx950.quantize_once import store_quantized
from mxfp4_mm.backends.gfx950.rotation import load_rotation, rotate_tile, rotating_layout, rotation_terms
from mxfp4_mm.backends.gfx950.routing import begin_with_sort, find_in_sort, sorted_places

GATHERED_ROWS, GATHERED_K = tl.constexpr(32), tl.constexpr(1024)  # by a workgroup: four blocks of shuffled scales


@gluon.jit(do_not_specialize=["m"])
def gather_and_quantize(
    sort: tl.tensor,
    x: tl.tensor,
    rotation: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Writes the rows of x, after any rotation, in the tiles' order, with zeros for spare rows."""
    tiles, routes = begin_with_sort(sort, m, PLAN)
    m0 = gl.program_id(0) * GATHERED_ROWS
    if m0 >= tiles * PLAN.block_m:
        return
    USUAL: tl.constexpr = quantizing_layout(PLAN.warps, 256, 2, False)
    row, k = tile_indices(GATHERED_ROWS, 256, rotating_layout(PLAN.warps, GATHERED_ROWS, 256, PLAN.rotation, USUAL))
    matrix = load_rotation(rotation, PLAN.rotation)
    _, pairs = sorted_places(routes, m0 // PLAN.block_m, PLAN)
    pairs = gl.load(pairs + m0 % PLAN.block_m + row)
    starts = (pairs.to(gl.uint32) // PLAN.top_k).to(gl.int32) * K
    k0 = gl.program_id(1) * GATHERED_K
    blocks: tl.tuple = ()
    for i in gl.static_range(0, GATHERED_K, 256):
        blocks += (gl.amd.cdna4.buffer_load(x, starts + k0 + i + k, (pairs >= 0) & (k0 + i + k < K)),)
    terms = rotation_terms(matrix)
    for i in gl.static_range(len(blocks)):
        block = rotate_tile(asm_fence(blocks[i]), terms)
        store_quantized(block, a_codes, a_scales, m0, m0 + GATHERED_ROWS, k0 + 256 * i, K, PLAN)


@gluon.jit(do_not_specialize=["m", "steps"])
def grouped_pipelined_gemm(
    sort: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tensor,
    a_scales: tl.tensor,
    out_scales: tl.tensor,
    m: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """With `out_scales`, it writes the next GEMM's A, after that GEMM's `rotation` if PLAN.out_rotation is its size.

    The grid is for the worst routing, so its end may be idle.
    """
    tiles, routes = begin_with_sort(sort, m, PLAN)
    if gl.program_id(0) >= tiles * divide_up(N, PLAN.block_n):
        return
    rows, matrix = tiles * PLAN.block_m, load_rotation(rotation, PLAN.out_rotation)
    m0, n0 = tile_origin(rows, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    expert, pairs = find_in_sort(routes, m0 // PLAN.block_m, PLAN)
    first = expert.to(gl.int64) * N  # A stack may pass 2 GiB.
    operands = a, a_scales, b + first * (K // 2), scales + first * divide_up(K, 256) * 8
    acc = multiply_tile(operands, m0, rows, n0, gl.to_tensor(0), steps, N, K, False, PLAN)
    if bias is not None:
        acc += load_bias(bias + first, n0 + gl.arange(0, PLAN.block_n, gl.SliceLayout(0, acc.type.layout)), N)
    result = gated(acc, PLAN)
    result = rotate_tile(result, rotation_terms(matrix)) if PLAN.out_rotation else through_lds(result, 8)
    if out_scales is None:
        span = n0, gl.minimum(n0 + PLAN.block_n, N)
        scatter(result, out, pairs_lds(Tile(expert, span, pairs)), span, N, PLAN)
    else:
        store_quantized(result, out, out_scales, m0, rows, n0 // 2, N // 2, PLAN)
