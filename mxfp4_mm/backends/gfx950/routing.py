"""How a grouped GEMM finds a tile's expert and its pairs (token * top_k + slot): from the ids, or from a sort.

Either way it begins with each expert's count of pairs. Experts take whole tiles in ascending order, and an expert's
pairs keep their order, so the result does not depend on scheduling. A pair whose id names no expert is in no tile.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.experts_sort import load_experts
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.lanes import tile_indices

FEW_PAIRS = tl.constexpr(256)  # Up to so many, every workgroup routes them itself, which saves a launch.
TALLEST = tl.constexpr(128)  # rows of a tile
EXPERT_BITS = tl.constexpr(11)


@gluon.constexpr_function
def in_each_wave(size: int, waves: int) -> Any:
    """Every wave has the whole vector, so a sum along it needs no barrier."""
    return gl.BlockedLayout([max(1, size // 64)], [64], [waves], [0])


@gluon.constexpr_function
def scan_asm() -> str:
    """A running sum over the lanes, by DPP, which must not read a register for two wait states after its write."""
    moves = [f"row_shr:{lanes}" for lanes in (1, 2, 4, 8)] + ["row_bcast:15 row_mask:0xa", "row_bcast:31 row_mask:0xc"]
    return "".join(f"s_nop 1\nv_add_u32_dpp $0, $0, $0 {move}\n" for move in moves) + "s_nop 1"


@gluon.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@gluon.jit
def running_sum(x: tl.tensor) -> tl.tensor:
    """Of a vector in_each_wave. Triton's own scan crosses the lanes through LDS, which takes five times as long."""
    BY_LANE: tl.constexpr = gl.BlockedLayout([1, x.shape[0] // 64], [64, 1], [gl.num_warps(), 1], [1, 0])
    own = gl.convert_layout(x.reshape(64, x.shape[0] // 64), BY_LANE, assert_trivial=True)
    total = gl.sum(own, 1)
    before = gl.inline_asm_elementwise(scan_asm(), "=v,0", [total], gl.int32, False, 1) - total
    sums = gl.associative_scan(own, 1, add) + before[:, None]
    return gl.convert_layout(sums.reshape(x.shape[0]), x.type.layout, assert_trivial=True)


@gluon.jit
def tile_ends(counts: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The number of tiles. And for each expert, the tiles up to its last, with the next expert in the low bits."""
    ends = running_sum(((counts + BLOCK_M - 1).to(gl.uint32) // BLOCK_M).to(gl.int32))
    return gl.max(ends, 0), (ends << EXPERT_BITS) + 1 + gl.arange(0, counts.shape[0], counts.type.layout)


@gluon.jit
def tile_owner(ends: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert, and how many of that expert's pairs lie in earlier tiles."""
    before = gl.max(gl.where(ends < (tile + 1) << EXPERT_BITS, ends, 0), 0)
    return before & (1 << EXPERT_BITS) - 1, (tile - (before >> EXPERT_BITS)) * BLOCK_M


@gluon.jit
def begin_with_ids(ids: tl.tensor, m: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    ONE_EACH: tl.constexpr = gl.BlockedLayout([1], [64], [PLAN.warps], [0])
    experts = load_experts(ids, gl.arange(0, max(FEW_PAIRS, 64 * PLAN.warps), ONE_EACH), m, PLAN.experts)
    in_waves = load_experts(ids, gl.arange(0, FEW_PAIRS, in_each_wave(FEW_PAIRS, PLAN.warps)), m, PLAN.experts)
    counts = gl.histogram(gl.maximum(experts, 0), PLAN.bins, experts >= 0, in_each_wave(PLAN.bins, PLAN.warps))
    tiles, ends = tile_ends(counts, PLAN.block_m)
    return tiles, (ends, in_waves)


@gluon.jit
def find_in_ids(routes: tl.tuple, tile: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An expert's pair of rank r comes after all those that have at most r of its pairs up to them."""
    ends, experts = routes
    expert, first = tile_owner(ends, tile, PLAN.block_m)
    BY_RANK: tl.constexpr = gl.BlockedLayout([1, FEW_PAIRS // 64], [1, 64], [PLAN.warps, 1], [1, 0])
    rank, _ = tile_indices(PLAN.block_m, FEW_PAIRS, BY_RANK)
    seen = running_sum((experts == expert).to(gl.int32))
    seen = gl.convert_layout(seen, gl.SliceLayout(0, BY_RANK), assert_trivial=True)
    pairs = gl.sum((seen[None, :] <= first + rank).to(gl.int32), 1)
    return expert, gl.where(pairs < FEW_PAIRS, pairs, -1)


@gluon.jit
def begin_with_sort(sort: tl.tensor, m: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    experts = gl.arange(0, PLAN.bins, in_each_wave(PLAN.bins, PLAN.warps))
    counts = gl.load(sort + experts)
    stride = asm_fence(m + TALLEST)  # Its load from the kernel's arguments then overlaps that of the counts.
    tiles, ends = tile_ends(gl.where(experts < PLAN.experts, counts, 0), PLAN.block_m)
    return tiles, (ends, sort + PLAN.bins, stride)


@gluon.jit
def sorted_places(routes: tl.tuple, tile: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert, and where its pairs lie."""
    ends, sorted_pairs, stride = routes
    expert, first = tile_owner(ends, tile, PLAN.block_m)
    return expert, sorted_pairs + (expert * stride + first)


@gluon.jit
def find_in_sort(routes: tl.tuple, tile: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    expert, places = sorted_places(routes, tile, PLAN)
    return expert, gl.load(places + gl.arange(0, PLAN.block_m, in_each_wave(PLAN.block_m, PLAN.warps)))


# `begin` gives the number of tiles, and what `locate` needs to give a tile's expert and pairs, with -1 for a spare row.
FROM_IDS = {"begin": begin_with_ids, "locate": find_in_ids}
FROM_SORT = {"begin": begin_with_sort, "locate": find_in_sort}
