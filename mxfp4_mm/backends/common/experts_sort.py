"""Sorts the pairs (token, slot) by expert, into the tiles of a grouped GEMM.

It is a stable counting sort, so the result does not depend on scheduling. For tiles of block_m rows it writes:
- "tile_count" [1];
- "tile_experts" [most_tiles]: the used tiles' experts in ascending order, then -1;
- "tile_rows" [most_tiles * block_m]: each used tile's pairs, token * top_k + slot, then -1 for its spare rows;
- "pair_places" [m]: where each pair is in "tile_rows", or -1.
A pair whose id names no expert is in no tile.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.experts import follow_previous_launch, overlap_options
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, ceil_div

TILE_TENSORS = ("tile_count", "tile_experts", "tile_rows", "pair_places")
CHUNK = 128  # Pairs that are ranked at once, each against all the others.
RECOUNT = 1024  # Up to this many pairs, every workgroup counts them all, which saves a launch.
MOST_WORKGROUPS = 128  # Beyond, every workgroup reads the counts of all the others.


def most_tiles(m: int, experts: int, block_m: int) -> int:
    """For any routing of m pairs: only an expert's last tile has spare rows."""
    return min(m, min(experts, m) + m // block_m)


@triton.jit
def load_experts(ids: tl.tensor, pairs: tl.tensor, end: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The pairs' experts, with -1 for none and from `end` on."""
    expert = tl.load(ids + pairs, pairs < end, -1)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)


@triton.jit
def count_experts(experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)


@triton.jit
def count_span(
    ids: tl.tensor, first: tl.tensor, end: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, 512):
        total += count_experts(load_experts(ids, start + tl.arange(0, 512), end, EXPERTS), BINS)
    return total


@triton.jit
def count_others(condition: tl.tensor) -> tl.tensor:
    """Over [others, pairs]. A thread holds a column, so this sum takes few shuffles."""
    return tl.sum(condition.to(tl.int32), 0)


@triton.jit
def place_pairs(
    tile_experts: tl.tensor,
    tile_rows: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    first_tile: tl.tensor,
    rank: tl.tensor,
    last: tl.tensor,
    block_m: tl.tensor,
) -> tl.tensor:
    """The pairs' places. A tile's first pair names its expert, and an expert's `last` marks the spare rows after it."""
    tile, row = first_tile + rank // block_m, rank % block_m
    place = tile_rows + tile * block_m + row
    tl.store(place, pairs, experts >= 0)
    tl.store(tile_experts + tile, experts, (experts >= 0) & (row == 0))
    spare = tl.where((experts >= 0) & last, block_m - 1 - row, 0)
    for start in range(0, block_m, 16):
        step = start + tl.arange(0, 16)[None, :]
        tl.store(place[:, None] + 1 + step, -1, step < spare[:, None])
    return tl.where(experts >= 0, tile * block_m + row, -1)


@triton.jit(do_not_specialize=["m", "tiles", "block_m"])
def sort_few_pairs(
    ids: tl.tensor,
    tile_count: tl.tensor,
    tile_experts: tl.tensor,
    tile_rows: tl.tensor,
    pair_places: tl.tensor,
    m: tl.tensor,
    tiles: tl.tensor,
    block_m: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One workgroup compares every pair with every other, at a cost that does not grow with the experts."""
    follow_previous_launch(OVERLAP)
    pairs = tl.arange(0, PAIRS)
    experts = load_experts(ids, pairs, m, EXPERTS)
    same = experts[:, None] == experts[None, :]
    rank = count_others(same & (pairs[:, None] < pairs[None, :]))
    opens_tile = (experts >= 0) & (rank % block_m == 0)
    first_tile = count_others(tl.where(opens_tile, experts, EXPERTS)[:, None] < experts[None, :])
    last = rank + 1 == count_others(same)
    places = place_pairs(tile_experts, tile_rows, pairs, experts, first_tile, rank, last, block_m)
    tl.store(pair_places + pairs, places, pairs < m)
    used = tl.sum(opens_tile.to(tl.int32))
    tl.store(tile_count, used)
    tl.store(tile_experts + pairs, -1, (pairs >= used) & (pairs < tiles))


@triton.jit(do_not_specialize=["m", "span"])
def count_pairs(
    ids: tl.tensor,
    counts: tl.tensor,
    m: tl.tensor,
    span: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Row w of `counts` is how often each expert occurs in workgroup w's span of pairs."""
    follow_previous_launch(OVERLAP)
    first = tl.program_id(0) * span
    total = count_span(ids, first, tl.minimum(first + span, m), EXPERTS, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), total)


@triton.jit
def sum_counts(counts: tl.tensor, BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's pairs in the spans before this workgroup's, and in all."""
    ROWS: tl.constexpr = min(16384 // BINS, 128)
    before, total = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, tl.num_programs(0), ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        block = tl.load(counts + rows * BINS + tl.arange(0, BINS)[None, :], rows < tl.num_programs(0), 0)
        before += tl.sum(tl.where(rows < tl.program_id(0), block, 0), 0)
        total += tl.sum(block, 0)
    return before, total


@triton.jit(do_not_specialize=["m", "tiles", "block_m", "span"])
def sort_pairs(
    ids: tl.tensor,
    tile_count: tl.tensor,
    tile_experts: tl.tensor,
    tile_rows: tl.tensor,
    pair_places: tl.tensor,
    counts: tl.tensor,
    m: tl.tensor,
    tiles: tl.tensor,
    block_m: tl.tensor,
    span: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each workgroup places a span of pairs. With no `counts`, it counts all of the pairs itself."""
    follow_previous_launch(OVERLAP)
    first = tl.program_id(0) * span
    end = tl.minimum(first + span, m)
    lanes = tl.arange(0, CHUNK)
    upcoming = load_experts(ids, first + lanes, end, EXPERTS)  # A chunk ahead, to hide the load.
    if counts is None:
        before = count_span(ids, 0, first, EXPERTS, BINS)
        total = before + count_span(ids, first, m, EXPERTS, BINS)
    else:
        before, total = sum_counts(counts, BINS)
    own_tiles = (total + block_m - 1) // block_m
    first_tiles, used = tl.cumsum(own_tiles, 0) - own_tiles, tl.sum(own_tiles)
    tl.store(tile_count, used, first == 0)
    for start in range(first, end, CHUNK):
        pairs, experts = start + lanes, upcoming
        upcoming = load_experts(ids, pairs + CHUNK, end, EXPERTS)
        bins = tl.maximum(experts, 0)
        keys = (experts * (2 * CHUNK) + lanes).to(tl.uint32)  # An expert's earlier pairs have keys just below.
        rank = count_others(keys[None, :] - 1 - keys[:, None] < CHUNK)
        rank += tl.gather(before, bins, 0)
        last = rank + 1 == tl.gather(total, bins, 0)
        first_tile = tl.gather(first_tiles, bins, 0)
        places = place_pairs(tile_experts, tile_rows, pairs, experts, first_tile, rank, last, block_m)
        tl.store(pair_places + pairs, places, pairs < end)
        tl.store(tile_experts + pairs, -1, (pairs >= used) & (pairs < tiles))  # There are no more tiles than pairs.
        if counts is not None and start + CHUNK < end:
            before += count_experts(experts, BINS)


def sort_schedule(problem: Problem, prefixes: Mapping[int, str]) -> Schedule:
    """Sorts the m pairs of "ids" for each block_m in `prefixes`, into TILE_TENSORS with that prefix."""
    m, experts = problem.m, problem.experts
    bins = max(64, 1 << (experts - 1).bit_length())
    span = ceil_div(m, CHUNK * MOST_WORKGROUPS) * CHUNK
    grid = (ceil_div(m, span),)
    warps = CHUNK // (64 if problem.gpu.arch.startswith("gfx9") else 32)  # With spare threads, each would load a chunk.
    launches: list[Launch] = []
    scratch: list[Scratch] = []

    def launch(kernel: triton.JITFunction, grid: tuple[int], tensors: tuple[str, ...], **arguments: int | None) -> None:
        overlap = overlap_options(problem.gpu, first=not launches)
        launches.append(Launch(kernel, grid, ("ids", *tensors), {"m": m, "EXPERTS": experts, **arguments, **overlap}))

    if m > RECOUNT:
        scratch.append(Scratch("counts", (*grid, bins), torch.int32))
        launch(count_pairs, grid, ("counts",), span=span, BINS=bins, num_warps=4)
    for block_m, prefix in prefixes.items():
        tiles, names = most_tiles(m, experts, block_m), tuple([prefix + name for name in TILE_TENSORS])
        scratch += [
            Scratch(name, (size,), torch.int32)
            for name, size in zip(names, (1, tiles, tiles * block_m, m), strict=True)
        ]
        sizes = {"tiles": tiles, "block_m": block_m}
        spans = {"span": span, "BINS": bins, "CHUNK": CHUNK, "num_warps": warps}
        if m <= 16:  # One warp has no barrier to wait at.
            launch(sort_few_pairs, (1,), names, **sizes, PAIRS=16, num_warps=1)
        elif m <= 64:
            launch(sort_few_pairs, (1,), names, **sizes, PAIRS=64, num_warps=8)
        elif m <= RECOUNT:
            launch(sort_pairs, grid, names, counts=None, **sizes, **spans)
        else:
            launch(sort_pairs, grid, (*names, "counts"), **sizes, **spans)
    return Schedule(tuple(launches), tuple(scratch))
