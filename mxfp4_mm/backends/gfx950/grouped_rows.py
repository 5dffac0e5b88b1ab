"""shared_rows over a stack of experts. A workgroup stays on its CU and takes tile after tile.

The routing is known only on the GPU. So the kernel chooses its tiles' width there, to fill whole rounds of workgroups.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.experts import apply_gate
from mxfp4_mm.backends.common.groups import split_pairs
from mxfp4_mm.backends.gfx950.epilogue import along_rows, in_rows, through_lds
from mxfp4_mm.backends.gfx950.lanes import Slice, in_span, indices_of, quantizing_layout
from mxfp4_mm.backends.gfx950.rotated_rows import with_rotation
from mxfp4_mm.backends.gfx950.rotation import load_rotation, rotate_tile, rotating_layout, rotation_terms
from mxfp4_mm.backends.gfx950.shared_rows import Sources, load_step, multiply_rows, sources_of

XCDS = tl.constexpr(8)


@gluon.jit
def divide_up(size: tl.tensor, step: tl.tensor) -> tl.tensor:
    return (size + step - 1) // step


@gluon.jit
def tile_width(tiles: tl.tensor, N: tl.constexpr, UNIT: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """The least multiple of UNIT columns that needs no more rounds than block_n does."""
    tiles = gl.maximum(tiles, 1).to(gl.uint32)
    rounds = divide_up(tiles * divide_up(N, PLAN.block_n), PLAN.workgroups)
    return divide_up(N // UNIT, rounds * PLAN.workgroups // tiles).to(gl.int32) * UNIT


@gluon.jit
def pairs_in(pairs: gl.base_value, LAYOUT: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """A tile's pairs in LDS, or one token's slot, as a column with -1 for a spare row."""
    if isinstance(pairs, tl.tensor):
        column = gl.where(gl.arange(0, PLAN.block_m, gl.SliceLayout(1, LAYOUT)) == 0, pairs, -1)
    else:
        column = pairs.load(gl.SliceLayout(1, LAYOUT))
    return column[:, None]


@gluon.jit
def gathered(
    base: tl.tensor,
    pairs: gl.base_value,
    K: tl.constexpr,
    PER_GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    PLAN: tl.constexpr,
) -> Slice:
    """The tile's rows of a tensor that has PER_GROUP elements for 32 of K."""
    own = pairs_in(pairs, LAYOUT, PLAN)
    column = gl.arange(0, PLAN.slice_k // 32 * PER_GROUP, gl.SliceLayout(0, LAYOUT))[None, :]
    rows = (own.to(gl.uint32) // PLAN.top_k).to(gl.int32)
    return Slice(base, rows * (K // 32 * PER_GROUP) + column, own >= 0, column // PER_GROUP * 32, PER_GROUP)


@gluon.jit
def gather_a(a: tl.tensor, a_scales: tl.tensor, pairs: gl.base_value, K: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    if a_scales is None:
        USUAL: tl.constexpr = quantizing_layout(PLAN.warps, PLAN.slice_k, PLAN.group_lanes, False)
        FLOATS: tl.constexpr = rotating_layout(PLAN.warps, PLAN.block_m, PLAN.slice_k, PLAN.rotation, USUAL)
        slices: tl.tuple = (gathered(a, pairs, K, 32, FLOATS, PLAN),)
    else:
        CODES: tl.constexpr = along_rows(PLAN.warps, PLAN.slice_k * PLAN.bits // 8, 16)
        SCALES: tl.constexpr = along_rows(PLAN.warps, PLAN.slice_k // 32, 1)
        slices = gathered(a, pairs, K, 4 * PLAN.bits, CODES, PLAN), gathered(a_scales, pairs, K, 1, SCALES, PLAN)
    return slices


class Tile(NamedTuple):
    expert: tl.tensor
    span: tl.tuple  # of its columns
    pairs: tl.tensor


@gluon.jit
def find_tile(
    routes: tl.tuple, place: tl.tensor, end: tl.tensor, width: tl.tensor, N: tl.constexpr, PLAN: tl.constexpr
) -> Tile:
    """From `end` on, a tile has no columns."""
    across, inside = divide_up(N, width.to(gl.uint32)), gl.minimum(place, end - 1).to(gl.uint32)
    expert, pairs = PLAN.locate(routes, (inside // across).to(gl.int32), PLAN)
    n0 = (inside % across).to(gl.int32) * width
    return Tile(expert, (n0, gl.where(place < end, gl.minimum(n0 + width, N), 0)), pairs)


@gluon.jit
def pairs_lds(tile: Tile) -> gl.shared_memory_descriptor:
    """From which each load and store takes them in its own layout."""
    pairs = gl.where(tile.span[1] > 0, tile.pairs, -1)
    return gl.allocate_shared_memory(gl.int32, pairs.shape, gl.SwizzledSharedLayout(1, 1, 1, [0]), pairs)


@gluon.jit
def tile_sources(
    tile: Tile,
    pairs: gl.base_value,
    tensors: tl.tuple,
    a_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> Sources:
    a, b, scales = tensors
    rows = tile.expert.to(gl.int64) * N  # A stack may pass 2 GiB.
    b, scales = b + rows * (K // 2), scales + rows * divide_up(K, 256) * 8
    return sources_of(gather_a(a, a_scales, pairs, K, PLAN), b, scales, tile.span, K, PLAN)


@gluon.jit
def scatter(
    tile: tl.tensor,
    out: tl.tensor,
    pairs: gl.base_value,
    span: tl.tuple,
    N: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Stores each row as its pair's. An element of `tile` and of `out` stands for one or more of the N columns."""
    EACH: tl.constexpr = PLAN.width // tile.shape[1]
    LAYOUT: tl.constexpr = tile.type.layout
    own, column = pairs_in(pairs, LAYOUT, PLAN), indices_of(tile)[1]
    column += span[0] // 32 * 32 // EACH
    inside = (own >= 0) & in_span(column, (span[0] // EACH, span[1] // EACH))
    gl.amd.cdna4.buffer_store(tile, out, own * (N // EACH) + column, inside, PLAN.out_cache)


@gluon.jit
def gated(total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Through the gate if there is one, and rounded to the activations' dtype."""
    if PLAN.has_gate:
        g, u = split_pairs(total)
        total = apply_gate(g, u, PLAN.limit, PLAN.alpha, PLAN.offset)
    return total.to(PLAN.dtype)


@gluon.jit
def store_tile(
    total: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    pairs: gl.base_value,
    span: tl.tuple,
    terms: tl.tuple,
    N: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """With `out_scales`, it is quantized for the next GEMM, after the rotation that has these terms, if any."""
    result = gated(total, PLAN)
    if out_scales is None:
        scatter(in_rows(result, PLAN), out, pairs, span, N, PLAN)
    else:
        result = rotate_tile(result, terms) if len(terms) else through_lds(result, 8)
        codes, exponents = PLAN.quantize(result, "f32", min(PLAN.warps, result.numel // 512))
        scatter(codes, out, pairs, span, N, PLAN)
        scatter(exponents, out_scales, pairs, span, N, PLAN)


@gluon.jit(do_not_specialize=["m"])
def grouped_rows_gemm(
    routing: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tensor,
    a_scales: tl.tensor,
    out_scales: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """`routing` is the ids, or the sort's result. With `a_scales` or `out_scales`, `a` or `out` holds codes.

    `rotation` is A's if PLAN.rotation gives its size, or the result's if PLAN.out_rotation does.
    """
    matrix, out_matrix = load_rotation(rotation, PLAN.rotation), load_rotation(rotation, PLAN.out_rotation)
    tiles, routes = PLAN.begin(routing, m, PLAN)
    width = tile_width(tiles, N, 16 if out_scales is None else 64, PLAN)  # 64 columns give a group of gated ones.
    places = tiles * divide_up(N, width.to(gl.uint32)).to(gl.int32)
    # Workgroups go to the XCDs in turn. Each XCD takes a run of tiles, so that its L2 serves those that share rows.
    STRIDE: tl.constexpr = PLAN.workgroups // XCDS
    xcd, run = gl.program_id(0) % XCDS, divide_up(places, XCDS)
    first, end = xcd * run + gl.program_id(0) // XCDS, gl.minimum((xcd + 1) * run, places)
    if first >= end:
        return
    END: tl.constexpr = K if K % (STEPS * PLAN.block_k) else 0
    tensors = a, b, scales
    # A tile is found two tiles ahead, and its first step loaded during the last step of the one before.
    tile = find_tile(routes, first, end, width, N, PLAN)
    upcoming = find_tile(routes, first + STRIDE, end, width, N, PLAN)
    loaded = load_step(tile_sources(tile, pairs_lds(tile), tensors, a_scales, N, K, PLAN), 0, END, PLAN)
    terms, out_terms = rotation_terms(matrix), rotation_terms(out_matrix)
    for place in range(first, end, STRIDE):
        later = find_tile(routes, place + 2 * STRIDE, end, width, N, PLAN)
        pairs, next_pairs, span = pairs_lds(tile), pairs_lds(upcoming), tile.span
        sources = with_rotation(tile_sources(tile, pairs, tensors, a_scales, N, K, PLAN), terms)
        following = tile_sources(upcoming, next_pairs, tensors, a_scales, N, K, PLAN)
        own_bias = None if bias is None else bias + tile.expert.to(gl.int64) * N
        total, loaded = multiply_rows(loaded, sources, following, own_bias, span, gl.to_tensor(0), END, STEPS, PLAN)
        store_tile(total, out, out_scales, pairs, span, out_terms, N, PLAN)
        tile, upcoming = upcoming, later


@gluon.jit
def one_token_gemm(
    ids: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tensor,
    a_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Each slot is a row of tiles, so there is nothing to count, and a workgroup takes one tile."""
    ACROSS: tl.constexpr = (N + PLAN.block_n - 1) // PLAN.block_n
    slot, n0 = gl.program_id(0) // ACROSS, gl.program_id(0) % ACROSS * PLAN.block_n
    expert, matrix = gl.load(ids + slot), load_rotation(rotation, PLAN.rotation)
    # With no expert the tile has no columns. A branch would keep the work on addresses from overlapping that load.
    named = (expert >= 0) & (expert < PLAN.experts)
    span = n0, gl.where(named, gl.minimum(n0 + PLAN.block_n, N), 0)
    tile = Tile(gl.where(named, expert, 0).to(gl.int32), span, slot)
    END: tl.constexpr = K if K % (STEPS * PLAN.block_k) else 0
    sources = tile_sources(tile, slot, (a, b, scales), a_scales, N, K, PLAN)
    loaded = load_step(sources, 0, END, PLAN)
    sources = with_rotation(sources, rotation_terms(matrix))
    own_bias = None if bias is None else bias + tile.expert.to(gl.int64) * N
    total, _ = multiply_rows(loaded, sources, None, own_bias, span, gl.to_tensor(0), END, STEPS, PLAN)
    store_tile(total, out, None, slot, span, (), N, PLAN)
