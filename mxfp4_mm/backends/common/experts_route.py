"""Chooses each token's experts from a router's logits, so that a layer needs no launch of its caller's for that.

It takes the top k logits, the first among equals, and their softmax. Where one workgroup sorts, it does this first.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.experts_sort import sort_few_pairs, sort_pairs
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, TorchCall, ceil_div

# logits [T, columns], is_padding [T] or None, and local_ids [columns] or None give weights and ids [T, k].
TENSORS = ("logits", "is_padding", "local_ids", "weights", "ids")
LEAST = tl.constexpr(-(2**31))
LOGITS_A_WARP = 512


@triton.jit
def in_order(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as it does, and back. A warp reduces integers in one step."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def route_block(
    tensors: tl.tuple,
    first: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logits, is_padding, local_ids, weights, ids = tensors
    token = first + tl.arange(0, BLOCK)[:, None]
    column, slot = tl.arange(0, triton.next_power_of_2(COLUMNS))[None, :], tl.arange(0, triton.next_power_of_2(TOP_K))
    scores = tl.load(logits + token * COLUMNS + column, (token < tokens) & (column < COLUMNS)).to(tl.float32)
    keys = tl.where(column < COLUMNS, in_order(scores.to(tl.int32, bitcast=True)), LEAST)
    chosen = tl.zeros((BLOCK, slot.shape[0]), tl.int32)
    top = tl.full(chosen.shape, float("-inf"), tl.float32)
    for i in tl.static_range(TOP_K):
        best = tl.max(keys, 1, keep_dims=True)
        place = tl.min(tl.where(keys == best, column, COLUMNS), 1, keep_dims=True)
        keys = tl.where(column == place, LEAST, keys)
        chosen = tl.where(slot == i, place, chosen)
        top = tl.where(slot == i, in_order(best).to(tl.float32, bitcast=True), top)
    shares = tl.exp(top - tl.max(top, 1, keep_dims=True))
    inside = (token < tokens) & (slot < TOP_K)
    if local_ids is not None:
        chosen = tl.load(local_ids + chosen, inside).to(tl.int32)
    if is_padding is not None:
        chosen = tl.where(tl.load(is_padding + token, token < tokens), -1, chosen)
    tl.store(ids + token * TOP_K + slot, chosen, inside)
    tl.store(weights + token * TOP_K + slot, shares / tl.sum(shares, 1, keep_dims=True), inside)


@triton.jit
def await_router(OVERLAP: tl.constexpr) -> None:
    """Later launches read x before their own wait, so they may start only now."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit(do_not_specialize=["m"])
def route_tokens(
    logits: tl.tensor,
    is_padding: tl.tensor,
    local_ids: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    m: tl.tensor,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_router(OVERLAP)
    tensors = logits, is_padding, local_ids, weights, ids
    route_block(tensors, tl.program_id(0) * BLOCK, m // TOP_K, COLUMNS, TOP_K, BLOCK)


@triton.jit(do_not_specialize=["m", "tiles", "block_m"])
def route_and_sort(
    logits: tl.tensor,
    is_padding: tl.tensor,
    local_ids: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tile_count: tl.tensor,
    tile_experts: tl.tensor,
    tile_rows: tl.tensor,
    pair_places: tl.tensor,
    m: tl.tensor,
    tiles: tl.tensor,
    block_m: tl.tensor,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_router(OVERLAP)
    for first in range(0, m // TOP_K, BLOCK):
        route_block((logits, is_padding, local_ids, weights, ids), first, m // TOP_K, COLUMNS, TOP_K, BLOCK)
    tl.debug_barrier()
    if BINS is None:
        sort_few_pairs(ids, tile_count, tile_experts, tile_rows, pair_places, m, tiles, block_m, EXPERTS, PAIRS, False)
    else:
        sort_pairs(
            ids,
            tile_count,
            tile_experts,
            tile_rows,
            pair_places,
            None,
            m,
            tiles,
            block_m,
            m,
            EXPERTS,
            BINS,
            PAIRS,
            False,
        )


@torch.no_grad()
def torch_route(
    logits: torch.Tensor, is_padding: Any, local_ids: Any, weights: torch.Tensor, ids: torch.Tensor
) -> None:
    top, chosen = (each[:, : ids.shape[1]] for each in logits.float().sort(descending=True, stable=True))
    weights.copy_(top.softmax(1))
    ids.copy_(chosen if local_ids is None else local_ids[chosen])
    if is_padding is not None:
        ids.masked_fill_(is_padding[:, None], -1)


@dataclass(frozen=True)
class Routing:
    """Puts the routing at the head of a layer's schedule."""

    columns: int  # of the logits

    def __call__(self, layer: Schedule, gate_up: Problem) -> Schedule:
        if gate_up.gpu.arch == "cpu":
            return Schedule((TorchCall(torch_route, TENSORS),)).then(layer)
        m, top_k, overlaps = gate_up.m, gate_up.top_k, gate_up.gpu.arch == "sm90"
        overlap = {"launch_pdl": True} if overlaps else {}
        arguments: dict[str, Any] = {"m": m, "COLUMNS": self.columns, "TOP_K": top_k, "OVERLAP": overlaps, **overlap}
        block = 1 if m == top_k else 4  # A warp takes a token.
        grid = (ceil_div(m // top_k, block),)
        route = Launch(route_tokens, grid, TENSORS, arguments | {"BLOCK": block, "num_warps": block})
        match layer.steps[:1]:
            case [Launch(kernel, (1,), tensors, given)] if kernel in (sort_few_pairs, sort_pairs):
                pairs, width = given.get("PAIRS") or given["CHUNK"], triton.next_power_of_2(self.columns)
                block = ceil_div(LOGITS_A_WARP * given["num_warps"], width)
                arguments |= {name: given.get(name) for name in ("tiles", "block_m", "EXPERTS", "BINS", "num_warps")}
                arguments |= {"PAIRS": pairs, "BLOCK": min(block, triton.next_power_of_2(ceil_div(pairs, top_k)))}
                steps = Launch(route_and_sort, (1,), TENSORS + tensors[1:], arguments), *layer.steps[1:]
            case [Launch() as first]:
                steps = route, first._replace(arguments=first.arguments | overlap), *layer.steps[1:]
            case _:
                steps = route, *layer.steps
        return layer._replace(steps=steps)
