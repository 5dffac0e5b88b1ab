"""Sums each token's results by the router's weights, in float32 and in the order of its slots."""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.experts import follow_previous_launch, overlap_options
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, ceil_div


@triton.jit
def weighted_sum(
    out: tl.tensor,
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    follow_previous_launch(OVERLAP)
    ACROSS: tl.constexpr = (H + BLOCK - 1) // BLOCK
    token, columns = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    rows: tl.tuple = ()
    factors: tl.tuple = ()
    experts: tl.tuple = ()
    for slot in tl.static_range(TOP_K):  # A row that no GEMM wrote is read and dropped, so no load waits for an id.
        pair = token * TOP_K + slot
        rows += (tl.load(results + pair * H + columns, columns < H),)
        factors += (tl.load(weights + pair).to(tl.float32),)
        experts += (tl.load(ids + pair),)
    if FENCE:  # On AMD, LLVM would sink each load to its use, and wait for it there. This empty asm uses them all.
        tl.inline_asm_elementwise("", "=v,=v" + ",v" * 5 * TOP_K.value, rows + factors + experts, tl.int32, False, 2)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        expert = experts[slot]
        without_expert = tl.where(expert == -1, 0.0, float("nan"))
        total += tl.where((expert >= 0) & (expert < EXPERTS), factors[slot] * rows[slot].to(tl.float32), without_expert)
    tl.store(out + token * H + columns, total.to(out.dtype.element_ty), columns < H)


def sum_launch(down: Problem, top_k: int) -> Launch:
    """From the scratch "results" [tokens * top_k, H] of the second GEMM, `down`, into "out"."""
    tokens, on_nvidia = down.m // top_k, down.gpu.arch.startswith("sm")
    # AMD's dispatcher starts workgroups more slowly than they finish, so with many tokens they are larger.
    block, warps = (1024, 4) if on_nvidia or tokens * down.n <= 1024 * down.gpu.processors else (4096, 8)
    arguments = {"H": down.n, "TOP_K": top_k, "EXPERTS": down.experts, "BLOCK": block, "num_warps": warps}
    arguments |= {"FENCE": not on_nvidia}
    grid = (tokens * ceil_div(down.n, block),)
    if on_nvidia:  # Left alone, ptxas saves registers by waiting for half of the loads first.
        arguments["maxnreg"] = 128
    return Launch(weighted_sum, grid, ("out", "results", "ids", "weights"), arguments | overlap_options(down.gpu))
