"""How the fused Gluon kernel ends: the parts of K are summed, and the tile is stored in whole rows."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.tiles import load_bias
from mxfp4_mm.backends.gfx950.lanes import in_tile, tile_indices


@gluon.constexpr_function
def summing_layout(waves: int, shape: list[int]) -> Any:
    """Spreads [parts, rows, columns] over the workgroup: an element's parts in one lane, and a row in one wave."""
    parts, rows, columns = shape
    width = max(1, min(4, rows * columns // (64 * waves)))
    lanes = min(64, columns // width)
    return gl.BlockedLayout([parts, 1, width], [1, 64 // lanes, lanes], [1, waves, 1], [2, 1, 0])


@gluon.constexpr_function
def row_layout(waves: int, shape: list[int]) -> Any:
    """summing_layout, once the parts are summed."""
    parts = summing_layout(waves, shape)
    return gl.BlockedLayout(parts.size_per_thread[1:], parts.threads_per_warp[1:], [waves, 1], [1, 0])


@gluon.jit
def begin_tile(acc: tl.tensor, bias: tl.tensor, n0: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """What finish_tile needs, taken early: the bias, and LDS that no operand shares, which would cost a barrier."""
    lds = gl.allocate_shared_memory(gl.float32, acc.shape, gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0]))
    across = gl.arange(0, acc.shape[2], gl.SliceLayout(0, row_layout(gl.num_warps(), acc.shape)))
    return (lds,) if bias is None else (lds, load_bias(bias, n0 // 32 * 32 + across, N))


@gluon.jit
def finish_tile(
    out: tl.tensor,
    acc: tl.tensor,
    begun: tl.tuple,
    m0: tl.tensor,
    n0: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """If PARTIAL, `out` is [splits, M, N], for a second launch to sum."""
    ROWS: tl.constexpr = row_layout(gl.num_warps(), acc.shape)
    begun[0].store(acc)
    total = gl.sum(begun[0].load(summing_layout(gl.num_warps(), acc.shape)), 0)
    total = gl.convert_layout(total, ROWS, assert_trivial=True)
    rows, n = tile_indices(acc.shape[1], acc.shape[2], ROWS)
    rows, n = m0 + rows, n0 // 32 * 32 + n
    wanted = rows < m
    if len(begun) > 1:
        total += begun[1]
    if PARTIAL:
        rows += gl.program_id(1) * m
    # A buffer store masks by address, so there is no branch for LLVM to sink the MFMAs into.
    inside = wanted & in_tile(n, n0, N, PLAN.block_n, acc.shape[2])
    gl.amd.cdna4.buffer_store(total.to(out.dtype.element_ty), out, rows * N + n, inside, PLAN.out_cache)
