"""Takes a warp's weights from a stage in shared memory to the registers that wgmma reads.

A warp has 8 rows of the weights and the 8 that lie 16 further on, as those share their words of scales.
"""

from typing import NamedTuple, TypeAlias

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.decode import Constants, decode_group, row_base, table_entry
from mxfp4_mm.backends.nvidia.ptx import Words, compute, from_lane_xor, load_shared, permute_bytes

# For each 32 of K and each of a lane's two rows, a pair: the words of its codes, and the table's entry for their scale.
Codes: TypeAlias = tl.tuple


class Decoder(NamedTuple):
    """What a thread needs in order to load and decode its two rows of a tile's weights."""

    codes: tl.tensor  # their address in stage 0
    scales: tl.tensor
    tables: Words  # a `row_table` for each row
    filler: tl.tensor  # two scale bytes that are within reach, to replace the padding past the end of K
    constants: Constants
    lane: tl.tensor


@gluon.jit
def swizzled_row(row: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Where a row's codes lie among its panel's 16, so that a quad's groups are in different banks."""
    return row ^ ((group & 1) * 4 + (group & 2))


@gluon.jit
def own_group(lane: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The lanes of a quad share out 128 of K, or all of a shorter stage."""
    return lane & 3 if config.stage_k > 64 else lane >> 1 & 1


@gluon.jit
def own_weights(
    shared: tl.tensor, warp: tl.tensor, lane: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where this thread's codes and scales start in stage 0."""
    codes, row = shared + (warp & -2) * (8 * config.stage_k) + (warp & 1) * 128, lane >> 2
    if config.source == "gathered":
        codes += row * 16
    else:
        group = own_group(lane, config)
        codes += group * 256 + swizzled_row(row, group) * 16 + ((lane & 1) * 8 if config.stage_k == 64 else 0)
    return codes, shared + config.smem.scales + (warp >> 1) * 256 + (warp & 1) * 32 + row * 4


@gluon.jit
def load_scales(
    row_scales: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    k0: tl.tensor,
    filler: tl.tensor,
    SPAN: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """The scales of this thread's two rows, for groups j and j + 4 of the SPAN of K from k0."""
    word = load_shared(row_scales + (2 * (k0 & 64) if SPAN == 64 else 0) + 64 * j, 1)[0]
    own = 0x3210 if SPAN == 256 else gl.where(k0 & 128 == 0, 0x3210, 0x1032)  # selectors of bytes
    if config.ragged_k:
        if SPAN == 256:
            own = gl.where(k - k0 > 32 * j + 128, own, 0x5410)
        own = gl.where(k - k0 > 32 * j, own, 0x5454)
    return permute_bytes(word, filler, own) if config.ragged_k or SPAN < 256 else word


@gluon.jit
def row_bases(scale_word: tl.tensor, config: tl.constexpr) -> Words:
    """Of this thread's two rows, from its quad's scales of a first 256 of K."""
    LARGER: tl.constexpr = "max.u16x2 $0, $1, $2;"
    both = compute(LARGER, (permute_bytes(scale_word, 0, 0x4140), permute_bytes(scale_word, 0, 0x4342)))
    for mask in gl.static_range(1, 3):
        both = compute(LARGER, (both, from_lane_xor(both, mask)))
    return row_base(both & 0xFF, config.decode), row_base(both >> 16, config.decode)


@gluon.jit
def stage_scales(decoder: Decoder, at: tl.tensor, k: tl.tensor, step: tl.tensor, config: tl.constexpr) -> Words:
    """The scales that this thread needs of the stage that starts at byte `at`."""
    words: Words = ()
    for j in gl.static_range(min(config.stage_k // 32, 4) if config.source == "gathered" else 1):
        group = j if config.source == "gathered" else own_group(decoder.lane, config)
        k0 = step * config.stage_k
        words += (load_scales(decoder.scales + at, group, k, k0, decoder.filler, config.stage_k, config),)
    return words


@gluon.jit
def load_codes(
    decoder: Decoder, at: tl.tensor, scales: Words, FIRST: tl.constexpr, COUNT: tl.constexpr, config: tl.constexpr
) -> Codes:
    """Those of both rows for each of COUNT groups.

    Every load from shared memory delays wgmma. So if A is reordered, a lane takes a whole group under one entry.
    """
    GATHERED: tl.constexpr = config.source == "gathered"
    loaded: Codes = ()
    codes = decoder.codes + at
    for group in gl.static_range(FIRST, FIRST + COUNT):
        if GATHERED or group == FIRST:
            words = [
                load_shared(codes + 256 * group + 8 * config.stage_k * j, 4 if GATHERED else COUNT) for j in (0, 1)
            ]
            entries = [
                table_entry(decoder.tables[j], scales[group % 4], group // 4 * 2 + j, config.decode) for j in (0, 1)
            ]
        for j in gl.static_range(2):
            loaded += ((words[j] if GATHERED else (words[j][group - FIRST],), entries[j]),)
    return loaded


@gluon.jit
def decode_batch(loaded: Codes, decoder: Decoder, config: tl.constexpr) -> Words:
    """Four registers for each wgmma."""
    fragments: Words = ()
    for i in gl.static_range(0, len(loaded), 2):
        upper = decode_group(loaded[i][0], loaded[i][1], decoder.constants, config.decode)
        lower = decode_group(loaded[i + 1][0], loaded[i + 1][1], decoder.constants, config.decode)
        for j in gl.static_range(len(upper)):
            fragments += (upper[j], lower[j])
    return fragments
