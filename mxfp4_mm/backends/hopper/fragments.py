"""Takes a warp's weights from a stage in shared memory, through the decode, into wgmma.

A warp has 8 rows of the weights and the 8 that lie 16 further on, as those share their words of scales.
"""

from typing import NamedTuple, TypeAlias

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.ptx import wgmma, wgmma_commit, wgmma_fence
from mxfp4_mm.backends.hopper.work import Place
from mxfp4_mm.backends.nvidia.decode import Constants, decode_constants, decode_group, row_table, table_entry
from mxfp4_mm.backends.nvidia.ptx import Sums, Words, load_shared, permute_bytes

WIDEST_MMA = gl.constexpr(192)  # ptxas holds one instruction to the registers that a thread is launched with.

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
def own_scales(place: Place, config: tl.constexpr) -> tl.tensor:
    """Where this thread's rows start in a block of the tile's scales."""
    warp = place.warp & 3 if config.interleave > 1 else place.warp
    return (warp >> 1) * 256 + (warp & 1) * 32 + (place.lane >> 2) * 4


@gluon.jit
def make_decoder(shared: tl.tensor, bases: Words, place: Place, config: tl.constexpr) -> Decoder:
    warp, lane = place.warp & 3 if config.interleave > 1 else place.warp, place.lane
    codes, row = shared + (warp & -2) * (8 * config.stage_k) + (warp & 1) * 128, lane >> 2
    if config.source == "gathered":
        codes += row * 16
    else:
        group = own_group(lane, config)
        codes += group * 256 + swizzled_row(row, group) * 16 + ((lane & 1) * 8 if config.stage_k == 64 else 0)
    scales = shared + config.smem.scales + own_scales(place, config)
    tables = [row_table(shared + config.smem.table, base, config.decode) for base in bases]
    filler = bases[0] - 1 | bases[1] - 1 << 8
    constants = decode_constants(shared + config.smem.table, lane, config.decode)
    return Decoder(codes, scales, tables, filler, constants, lane)


@gluon.jit
def load_scales(
    decoder: Decoder, at: tl.tensor, j: tl.tensor, k: tl.tensor, k0: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """The scales of this thread's two rows, for groups j and j + 4 of the stage from k0."""
    STAGE_K: tl.constexpr = config.stage_k
    word = load_shared(decoder.scales + at + (2 * (k0 & 64) if STAGE_K == 64 else 0) + 64 * j, 1)[0]
    own = 0x3210 if STAGE_K == 256 else gl.where(k0 & 128 == 0, 0x3210, 0x1032)  # selectors of bytes
    if config.ragged_k:
        if STAGE_K == 256:
            own = gl.where(k - k0 > 32 * j + 128, own, 0x5410)
        own = gl.where(k - k0 > 32 * j, own, 0x5454)
    return permute_bytes(word, decoder.filler, own) if config.ragged_k or STAGE_K < 256 else word


@gluon.jit
def stage_scales(decoder: Decoder, at: tl.tensor, k: tl.tensor, step: tl.tensor, config: tl.constexpr) -> Words:
    """The scales that this thread needs of the stage that starts at byte `at`."""
    words: Words = ()
    for j in gl.static_range(min(config.stage_k // 32, 4) if config.source == "gathered" else 1):
        group = j if config.source == "gathered" else own_group(decoder.lane, config)
        words += (load_scales(decoder, at, group, k, step * config.stage_k, config),)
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


@gluon.jit
def multiply_batch(
    sums: Sums, fragments: Words, a: tl.tensor, keep: tl.tensor, GROUP: tl.constexpr, config: tl.constexpr
) -> Sums:
    """A wgmma takes 32 bytes of each row of A. Its descriptor counts in units of 16."""
    FIRST: tl.constexpr = GROUP * config.smem.row_bytes // config.stage_k
    HALF: tl.constexpr = config.block_m // 16 * 4
    fragments = wgmma_fence(fragments)
    for i in gl.static_range(FIRST, FIRST + len(fragments) // 4):
        descriptor = ((a & 0x3FFFF) >> 4) + (i // 4 * 64 + i % 4 * 2)
        four, kept = fragments[4 * (i - FIRST) : 4 * (i - FIRST) + 4], keep if i == 0 else 1
        if len(sums) > HALF and config.block_m > WIDEST_MMA:
            upper = wgmma(sums[:HALF], four, descriptor, kept, config)
            sums = upper + wgmma(sums[HALF:], four, descriptor + HALF * config.smem.row_bytes // 8, kept, config)
        else:
            sums = wgmma(sums, four, descriptor, kept, config)
    wgmma_commit()
    return sums
