"""Takes a warp's weights from a stage in shared memory to the registers that wgmma reads.

A warp has 8 rows of the weights and the 8 that lie 16 further on, as those share their words of scales.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.decode import decode_group, table_entry
from mxfp4_mm.backends.hopper.producer import swizzled_row
from mxfp4_mm.backends.hopper.ptx import load_shared, permute_bytes


@gluon.jit
def own_group(lane: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The lanes of a quad share out 128 of K, or all of a shorter stage."""
    return lane & 3 if TILE.stage_k > 64 else lane >> 1 & 1


@gluon.jit
def own_weights(shared: tl.tensor, warp: tl.tensor, lane: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where this thread's codes and scales start in stage 0."""
    codes, row = shared + (warp & -2) * (8 * TILE.stage_k) + (warp & 1) * 128, lane >> 2
    if TILE.gathers:
        codes += row * 16
    else:
        group = own_group(lane, TILE)
        codes += group * 256 + swizzled_row(row, group) * 16 + ((lane & 1) * 8 if TILE.stage_k == 64 else 0)
    return codes, shared + TILE.scales + (warp >> 1) * 256 + (warp & 1) * 32 + row * 4


@gluon.jit
def load_scales(
    row_scales: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    k0: tl.tensor,
    filler: tl.tensor,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The scales of this thread's two rows, for groups j and j + 4 of the SPAN of K from k0.

    Past the end of K, `filler` replaces the padding.
    """
    word = load_shared(row_scales + (2 * (k0 & 64) if SPAN == 64 else 0) + 64 * j, 1)[0]
    own = 0x3210 if SPAN == 256 else gl.where(k0 & 128 == 0, 0x3210, 0x1032)  # selectors of bytes
    if TILE.ragged_k:
        if SPAN == 256:
            own = gl.where(k - k0 > 32 * j + 128, own, 0x5410)
        own = gl.where(k - k0 > 32 * j, own, 0x5454)
    return permute_bytes(word, filler, own) if TILE.ragged_k or SPAN < 256 else word


@gluon.jit
def stage_scales(
    row_scales: tl.tensor, lane: tl.tensor, k: tl.tensor, step: tl.tensor, filler: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    words: tl.tuple = ()
    for j in gl.static_range(min(TILE.stage_k // 32, 4) if TILE.gathers else 1):
        group = j if TILE.gathers else own_group(lane, TILE)
        words += (load_scales(row_scales, group, k, step * TILE.stage_k, filler, TILE.stage_k, TILE),)
    return words


@gluon.jit
def load_codes(
    codes: tl.tensor,
    scale_words: tl.tuple,
    tables: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """For each 32 of K and both of this thread's rows, its codes and their table entry.

    Every load from shared memory delays wgmma. So if A is reordered, a lane takes a whole group under one entry.
    """
    loaded: tl.tuple = ()
    for group in gl.static_range(FIRST, FIRST + COUNT):
        if TILE.gathers or group == FIRST:
            words = [
                load_shared(codes + 256 * group + 8 * TILE.stage_k * j, 4 if TILE.gathers else COUNT) for j in (0, 1)
            ]
            entries = [table_entry(tables[j], scale_words[group % 4], group // 4 * 2 + j, TILE) for j in (0, 1)]
        for j in gl.static_range(2):
            loaded += ((words[j] if TILE.gathers else (words[j][group - FIRST],), entries[j]),)
    return loaded


@gluon.jit
def decode_batch(loaded: tl.tuple, constants: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Four registers for each wgmma."""
    fragments: tl.tuple = ()
    for i in gl.static_range(0, len(loaded), 2):
        upper = decode_group(loaded[i][0], loaded[i][1], constants, TILE)
        lower = decode_group(loaded[i + 1][0], loaded[i + 1][1], constants, TILE)
        for j in gl.static_range(len(upper)):
            fragments += (upper[j], lower[j])
    return fragments
