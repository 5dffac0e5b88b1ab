"""How a tile's sums leave the MFMA's lanes: through LDS, which sums the waves' parts of K and gives whole rows."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def along_rows(waves: int, columns: int, each: int) -> Any:
    lanes = min(64, columns // each)
    return gl.BlockedLayout([1, each], [64 // lanes, lanes], [waves, 1], [1, 0])


@gluon.constexpr_function
def summing_layout(waves: int, shape: list[int]) -> Any:
    """Spreads [parts, rows, columns] over the workgroup: an element's parts in one lane, and a row in one wave."""
    parts, rows, columns = shape
    width = max(1, min(4, rows * columns // (64 * waves)))
    lanes = min(64, columns // width)
    return gl.BlockedLayout([parts, 1, width], [1, 64 // lanes, lanes], [1, waves, 1], [2, 1, 0])


@gluon.jit
def begin_sums(acc: tl.tensor, bias: tl.tensor, span: tl.tuple) -> tl.tuple:
    """Taken early: the bias, and LDS that no operand shares, which would cost a barrier."""
    LAYOUT: tl.constexpr = acc.type.layout if acc.shape[0] == 1 else summing_layout(gl.num_warps(), acc.shape)
    n = span[0] // 32 * 32 + gl.arange(0, acc.shape[2], gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))
    biases = () if bias is None else (gl.amd.cdna4.buffer_load(bias, n, n < span[1]),)
    lds: tl.tuple = ()
    if acc.shape[0] > 1:
        lds = (gl.allocate_shared_memory(gl.float32, acc.shape, gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0])),)
    return biases, lds


@gluon.jit
def finish_sums(acc: tl.tensor, begun: tl.tuple) -> tl.tensor:
    biases, lds = begun
    if len(lds):
        lds[0].store(acc)
        acc = lds[0].load(summing_layout(gl.num_warps(), acc.shape))
    return gl.sum(acc, 0) + biases[0][None, :] if len(biases) else gl.sum(acc, 0)


@gluon.jit
def through_lds(tile: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """In whole rows, with EACH neighbours in a lane."""
    lds = gl.allocate_shared_memory(tile.dtype, tile.shape, gl.SwizzledSharedLayout(4, 1, 16, [1, 0]), tile)
    BANKS: tl.constexpr = 2048 // tile.dtype.primitive_bitwidth  # the elements that fill them once
    return lds.load(along_rows(gl.num_warps(), min(tile.shape[1], BANKS), EACH))


@gluon.jit
def in_rows(tile: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """For its store. With no parts to sum, a tile passes through LDS only now, when it is narrower."""
    EACH: tl.constexpr = max(1, min(128 // tile.dtype.primitive_bitwidth, tile.numel // (64 * PLAN.warps)))
    return through_lds(tile, EACH) if PLAN.k_warps == 1 else tile
