"""The wgmma kernel's tile, and its map of shared memory.

    pipeline stages | this block's A, if it quantizes that | staged results | decode table | mbarriers | claims

A stage holds the codes, their scales and then, unless the block has all of it, A. A stage of A is a float32 factor a
row, for FP8, and then what wgmma reads: for each 8 rows, 128 bytes of K at a time in the 128-byte swizzle.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SHARED_BYTES = 227 * 1024
# A block has 16 hardware barriers: one for all its threads, one for the consumers, one for each warpgroup,
# and one for each stage.
CONSUMERS_BARRIER, PRODUCER_BARRIER, WARPGROUP_BARRIER, STAGE_BARRIER = map(gl.constexpr, (1, 2, 3, 6))
MOST_STAGES = 10
# Each stage has an mbarrier that says it is full. One more follows, for the consumers that quantize A.
QUANTIZED = gl.constexpr(MOST_STAGES)
MBARRIERS = MOST_STAGES + 1
# FP8 sums are promoted after each span of K, which one factor of A covers. A span is this long, or four times as long.
PROMOTION_K = gl.constexpr(512)
# Bytes of a warpgroup's 64 columns of a row, padded against bank conflicts: as float32 sums, and as results.
SUMS_PITCH, RESULTS_PITCH = gl.constexpr(256 + 16), gl.constexpr(128 + 16)
TABLE_ENTRIES = gl.constexpr(512)
CLAIM_SLOTS = gl.constexpr(16)  # A ring. With a short K, the producer is a tile ahead for each stage.
# Prepared A starts with this many bytes of zeros: the count of claimed tiles, or a flag for each block.
COUNTERS_BYTES = gl.constexpr(1024)


@dataclass(frozen=True)
class Tile:
    """Each field is a constexpr. Sizes and offsets are in bytes."""

    is_half: tl.constexpr  # A and the result are float16.
    gate: tl.constexpr  # its limit, alpha and offset, or None
    run: tl.constexpr  # N is a multiple of this many results: 8, 4 or 1.
    ragged_k: tl.constexpr  # K is no multiple of 256.
    bits: tl.constexpr  # of the activations
    types: tl.constexpr  # of wgmma's operands: the weights', then the activations'
    span: tl.constexpr  # of K, from one promotion to the next, or 0 for none
    packs: tl.constexpr  # Promoted sums are kept as pairs of bf16, as there are no registers for float32.
    gathers: tl.constexpr  # The producer copies A row by row. Otherwise A comes as whole stages.
    block_m: tl.constexpr
    block_n: tl.constexpr  # 64 for each warpgroup that works on a stage
    interleave: tl.constexpr  # This many warpgroups have the same columns, and take the stages in turn.
    consumers: tl.constexpr  # threads that multiply
    split_k: tl.constexpr
    splits: tl.constexpr  # Warpgroups or blocks split K, so the block has one tile.
    partial_bytes: tl.constexpr  # of a tile's sums in global memory under stream-K, or 0
    claims: tl.constexpr  # Blocks claim their tiles as they go.
    resident: tl.constexpr  # stages of A that the block quantizes itself, or 0
    stage_k: tl.constexpr
    stages: tl.constexpr
    row_bytes: tl.constexpr  # of a stage of A
    row_shift: tl.constexpr  # its logarithm
    factor_bytes: tl.constexpr
    a: tl.constexpr  # where the rows of the first stage of A start
    a_pitch: tl.constexpr  # from one stage of A to the next
    scales: tl.constexpr  # within a stage
    stage_bytes: tl.constexpr
    staged_rows: tl.constexpr  # that pass through shared memory at once
    staged: tl.constexpr
    table: tl.constexpr
    mbarriers: tl.constexpr
    claimed: tl.constexpr
    size: tl.constexpr

    def __repr__(self) -> str:
        """Triton puts this in the name of every function that takes a tile."""
        return "_".join(str(value.value) for value in vars(self).values())


@gluon.constexpr_function
def tile_geometry(
    is_half: bool,
    limit: float | None,
    alpha: float | None,
    offset: float | None,
    run: int,
    ragged_k: bool,
    bits: int,
    span: int,
    packs: bool,
    gathers: bool,
    block_m: int,
    block_n: int,
    interleave: int,
    split_k: int,
    stream_k: bool,
    claims: bool,
    resident: int,
    stage_k: int,
    most_stages: int,
) -> Tile:
    def round_up(size: int, unit: int) -> int:
        return -(-size // unit) * unit

    types = {4: "e5m2.e5m2", 8: "e5m2.e4m3", 16: "f16.f16" if is_half else "bf16.bf16"}[bits]
    gate = None if limit is None else (limit, alpha, offset)
    consumers, splits = 2 * block_n * interleave, split_k * interleave > 1
    row_bytes, factor_bytes = (2 * stage_k, 0) if bits == 16 else (stage_k, round_up(4 * block_m, 128))
    scales = block_n * stage_k // 2
    head = round_up(scales + block_n * 8 + (0 if resident else factor_bytes), 1024)
    stage_bytes = head if resident else head + block_m * row_bytes
    a_pitch = round_up(factor_bytes, 1024) + block_m * row_bytes if resident else stage_bytes
    room = SHARED_BYTES - resident * a_pitch - 8 * (TABLE_ENTRIES.value + MBARRIERS) - 4 * CLAIM_SLOTS.value
    staged_row = consumers // 128 * (SUMS_PITCH if splits else RESULTS_PITCH).value
    stages = min(most_stages, (room - (0 if splits else min(block_m, 32) * staged_row)) // stage_bytes)
    stages -= stages % interleave
    used = stages * stage_bytes + resident * a_pitch
    if splits:  # The sums of the block's one tile take the place of the stages.
        staged_rows, staged, table = block_m, 0, max(used, block_m * staged_row)
    else:
        spare_rows = (room - stages * stage_bytes) // staged_row
        staged_rows = min(round_up(block_m, 16), 64 if spare_rows >= 64 else 32)
        staged, table = used, used + staged_rows * staged_row
    a = stages * stage_bytes + round_up(factor_bytes, 1024) if resident else head
    mbarriers = table + 8 * TABLE_ENTRIES.value
    claimed = mbarriers + 8 * MBARRIERS
    partial_bytes = stream_k * block_n * (2 * round_up(block_m, 16) if bits == 8 else 4 * block_m)
    values = locals() | {"row_shift": row_bytes.bit_length() - 1, "size": claimed + 4 * CLAIM_SLOTS.value}
    return Tile(**{name: gl.constexpr(values[name]) for name in Tile.__annotations__})


@gluon.jit
def mbarrier(shared: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return shared + TILE.mbarriers + 8 * index


@gluon.jit
def next_stage(stage: tl.tensor, phase: tl.tensor, STRIDE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    wraps = stage >= TILE.stages - STRIDE
    return stage + gl.where(wraps, STRIDE - TILE.stages, STRIDE), gl.where(wraps, phase ^ 1, phase)
