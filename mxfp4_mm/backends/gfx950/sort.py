"""The first launch of a layer of experts with many pairs: it sorts them by expert, and can quantize x beside that."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.gfx950.lanes import indices_of, tile_indices
from mxfp4_mm.backends.gfx950.rotation import load_rotation, rotate_tile, rotating_layout, rotation_terms
from mxfp4_mm.backends.gfx950.routing import TALLEST, add

GROUPS = tl.constexpr(256)  # that a workgroup quantizes


@gluon.jit
def sort_expert(ids: tl.tensor, sort: tl.tensor, expert: tl.tensor, m: tl.tensor, BINS: tl.constexpr) -> None:
    """`sort` has BINS counts, and then for each expert m + TALLEST places: its pairs, and -1 to fill any tile."""
    CHUNK: tl.constexpr = 2048
    LAYOUT: tl.constexpr = gl.BlockedLayout([CHUNK // 64 // gl.num_warps()], [64], [gl.num_warps()], [0])
    places, lanes, count = sort + BINS + expert * (m + TALLEST), gl.arange(0, CHUNK, LAYOUT), 0
    upcoming = gl.load(ids + gl.minimum(lanes, m - 1))  # A chunk ahead, to hide the load.
    for start in range(0, m, CHUNK):
        pairs = start + lanes
        own = (upcoming == expert) & (pairs < m)
        upcoming = gl.load(ids + gl.minimum(pairs + CHUNK, m - 1))
        seen = gl.associative_scan(own.to(gl.int32), 0, add)
        gl.amd.cdna4.buffer_store(pairs, places, count + seen - 1, own)
        count += gl.max(seen, 0)
    spare = gl.arange(0, TALLEST, gl.BlockedLayout([1], [64], [gl.num_warps()], [0]))
    gl.store(places + count + spare, -1)
    gl.store(sort + expert, count)


@gluon.jit(do_not_specialize=["m", "groups"])
def sort_and_quantize(
    ids: tl.tensor,
    sort: tl.tensor,
    x: tl.tensor,
    rotation: tl.tensor,
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    m: tl.tensor,
    groups: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """A workgroup for each expert sorts. Any others rotate and quantize x, once for all of a token's experts."""
    if gl.program_id(0) < PLAN.experts:
        sort_expert(ids, sort, gl.program_id(0), m, PLAN.bins)
    elif x_codes is not None:
        first = (gl.program_id(0) - PLAN.experts) * GROUPS
        USUAL: tl.constexpr = gl.BlockedLayout([1, 16], [32, 2], [gl.num_warps(), 1], [1, 0])
        group, k = tile_indices(GROUPS, 32, rotating_layout(gl.num_warps(), GROUPS, 32, PLAN.rotation, USUAL))
        matrix = load_rotation(rotation, PLAN.rotation)
        floats = gl.amd.cdna4.buffer_load(x, (first + group) * 32 + k, first + group < groups)
        codes, exponents = PLAN.quantize(rotate_tile(floats, rotation_terms(matrix)), "f32", gl.num_warps())
        group, byte = indices_of(codes)
        gl.amd.cdna4.buffer_store(codes, x_codes, (first + group) * codes.shape[1] + byte, first + group < groups)
        group, _ = indices_of(exponents)
        gl.amd.cdna4.buffer_store(exponents, x_scales, first + group, first + group < groups)
