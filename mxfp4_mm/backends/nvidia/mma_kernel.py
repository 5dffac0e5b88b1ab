"""The GEMM for NVIDIA GPUs with no wgmma, dense or grouped, in sm80's instructions. It is written for one thread."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.mma_copies import Sources, fill_stage, own_row_offsets
from mxfp4_mm.backends.nvidia.mma_epilogue import load_own_bias, store_tile
from mxfp4_mm.backends.nvidia.mma_multiply import multiply_stage
from mxfp4_mm.backends.nvidia.mma_tile import Tile, locate_tile, product_row
from mxfp4_mm.backends.nvidia.ptx import await_copy_groups, instruction, opaque, reserve_shared, special_register


@gluon.jit
def multiply_tile(
    shared: tl.tensor, tile: Tile, sources: Sources, first: tl.tensor, thread: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """All stages but one are being filled. A step's barrier says that its stage is full, and the one before free."""
    LAST: tl.constexpr = (PLAN.stages - 1) * PLAN.stage_bytes
    full, free = shared, shared
    for k0 in range(first, first + (PLAN.stages - 1) * PLAN.block_k, PLAN.block_k):
        fill_stage(free, sources, k0, thread, PLAN)
        free += PLAN.stage_bytes
    short = None
    if PLAN.routing == "sorted" and PLAN.block_m > 32:
        short = product_row(tile, gl.to_tensor(PLAN.block_m // 2), PLAN) < 0
    sums = (((gl.to_tensor(0.0),) * 4,) * PLAN.panels,) * (PLAN.block_m // 8)
    for k0 in range(first, sources.end, PLAN.block_k):
        await_copy_groups(PLAN.stages - 2)
        instruction("bar.sync 0;")
        copier = opaque(thread, k0) & PLAN.threads - 1 if PLAN.crowded else thread  # Its addresses are not kept.
        fill_stage(free, sources, k0 + (PLAN.stages - 1) * PLAN.block_k, copier, PLAN)
        sums = multiply_stage(sums, full, k0, sources.k, short, thread, PLAN)
        free, full = full, full + gl.where(full == shared + LAST, -LAST, PLAN.stage_bytes)
    return sums


@gluon.jit(do_not_specialize=["m", "n", "k", "part", "row_stride"])
def mma_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tile_experts: tl.tensor,
    tile_rows: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    part: tl.tensor,
    row_stride: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """A block takes a tile, and `part` of its K. A's rows are contiguous and 16-byte aligned."""
    shared, thread = reserve_shared(PLAN.shared_bytes), special_register("%tid.x") & PLAN.threads - 1
    tile = locate_tile(tile_experts, tile_rows, m, n, PLAN)
    if tile.expert >= 0:
        first, b_row = gl.program_id(1) * part, tile.expert.to(gl.int64) * n + tile.n0  # A stack may pass 2 GiB.
        sources = Sources(
            codes=b + b_row * (k >> 1),
            scales=scales + b_row * (k + 255 >> 8 << 3),
            columns=n - tile.n0,
            a=a,
            row_offsets=own_row_offsets(tile, row_stride, thread, PLAN),
            k=k,
            end=gl.minimum(first + part, k),
        )
        if not PLAN.crowded:  # At the end, this trip to memory would show.
            own_bias = load_own_bias(bias, tile, n, thread, PLAN)
        sums = multiply_tile(shared, tile, sources, first, thread, PLAN)
        if PLAN.crowded:
            own_bias = load_own_bias(bias, tile, n, thread, PLAN)
        store_tile(out, shared, sums, own_bias, tile, n, thread, PLAN)
