"""All that is compiled into the wgmma kernel: its modes and its tile, and from them its shared memory and registers."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.decode import TABLE_ENTRIES, Decode

SHARED_BYTES = 227 * 1024
# Hardware barriers. The last is the first of a run, with one for each consumer warpgroup.
BLOCK_BARRIER, CONSUMERS_BARRIER, PRODUCER_BARRIER, WARPGROUP_BARRIER = map(gl.constexpr, range(4))
MOST_STAGES = 10
# Each stage has an mbarrier that says it is full. As many say that one is free, and the last that sums are staged.
FREE_MBARRIER, SUMS_MBARRIER, MBARRIERS = gl.constexpr(MOST_STAGES), gl.constexpr(2 * MOST_STAGES), 2 * MOST_STAGES + 1
# FP8 sums are promoted after each span of K, which one factor of A covers.
PROMOTION_K = gl.constexpr(512)
SCAN_UNIT = gl.constexpr(4)  # blocks of scales that are scanned at once
# Bytes of a warpgroup's 64 columns of a row, padded against bank conflicts: as float32 sums, and as results.
SUMS_PITCH, RESULTS_PITCH = gl.constexpr(256 + 16), gl.constexpr(128 + 16)
CLAIM_SLOTS = gl.constexpr(16)  # A ring. With a short K, the producer is a tile ahead for each stage.
# Prepared A starts with this many bytes of zeros: the count of claimed tiles, or a flag for each block.
COUNTERS_BYTES = gl.constexpr(1024)

# How A reaches shared memory. "prepared": the launch before has laid it out in stages, and bulk copies fetch those.
# "resident": the block prepares all of its own A first. "gathered": cp.async fetches 16-bit rows unchanged.
SourceMode = Literal["prepared", "resident", "gathered"]
# Which weight a row meets. "dense": there is one. "sorted": a sort has put each expert's rows in tiles of their own.
# "ids": one token's experts are read from its ids, and each is a tile of one row.
Routing = Literal["dense", "sorted", "ids"]
# Which tiles a block takes. "strided": every nth. "stream_k": those, and then an equal share of the last tiles' steps.
# "dynamic": the next from an atomic counter.
Scheduling = Literal["strided", "stream_k", "dynamic"]


class SharedMap(NamedTuple):
    """Sizes and offsets in bytes: stages | resident A | staged results | decode table | mbarriers | claims.

    A stage holds the codes, their scales and then, unless that is resident, A. A stage of A is a float32 factor a row,
    for FP8, and then what wgmma reads: for each 8 rows, 128 bytes of K at a time in the 128-byte swizzle.
    """

    stages: int
    stage_bytes: int
    scales: int  # within a stage
    scale_blocks: int  # for 256 of K each, that a stage holds when it holds nothing else
    row_bytes: int  # of a stage of A
    row_shift: int  # its logarithm
    factor_bytes: int
    a: int  # where the rows of the first stage of A start
    a_pitch: int  # from one stage of A to the next
    staged_rows: int  # that pass through shared memory at once
    staged: int
    table: int
    mbarriers: int
    claims: int
    size: int


class Registers(NamedTuple):
    """Of a thread. Warpgroups trade them once the block has started."""

    at_launch: int
    producer: int
    consumer: int


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True, kw_only=True)
class Config:
    """No size is compiled in, so one variant serves every layer of a model."""

    bits: int  # of the activations
    is_half: bool = False  # A and the result are float16.
    gate: tuple[float, ...] | None = None  # its limit, alpha and offset
    source: SourceMode
    routing: Routing = "dense"
    scheduling: Scheduling = "strided"
    follows_gemm: bool = False  # It is the second of the experts' two GEMMs.
    block_m: int
    block_n: int  # 64 for each warpgroup that works on a stage
    interleave: int  # This many warpgroups have the same columns and a part of K each. They take the stages in turn.
    split_k: int  # This many blocks, a cluster, share a tile's K.
    stage_k: int
    most_stages: int
    resident_steps: int  # stages of A that the block prepares itself, or 0
    store_width: int  # N is a multiple of this many results: 8, 4 or 1.
    ragged_k: bool  # K is no multiple of 256.

    def __repr__(self) -> str:
        """Triton puts this in the key of its cache, and in the name of every function that takes a config."""
        return "_".join(map(str, (*astuple(self), *self.smem, *self.registers, self.step_unit)))

    @property
    def warpgroups(self) -> int:
        """Those that multiply."""
        return self.block_n // 64 * self.interleave

    @property
    def consumers(self) -> int:
        return 128 * self.warpgroups

    @property
    def splits(self) -> bool:
        """Warpgroups or blocks split K, so the block has one tile."""
        return self.split_k * self.interleave > 1

    @property
    def partial_bytes(self) -> int:
        """Of a tile's sums in global memory, under stream-K."""
        return 4 * self.block_m * self.block_n

    @property
    def is_small(self) -> bool:
        """The tile leaves its consumers many registers."""
        return self.block_m <= 64 and self.warpgroups <= 2

    @property
    def step_unit(self) -> int:
        """K is shared out in multiples of this many steps. With 8 bits every plan must promote at the same places."""
        return PROMOTION_K.value // self.stage_k if self.bits == 8 else 1

    @property
    def operand_types(self) -> str:
        """As wgmma names them: the weights', then the activations'."""
        return {4: "e5m2.e5m2", 8: "e5m2.e4m3", 16: "f16.f16" if self.is_half else "bf16.bf16"}[self.bits]

    @property
    def decode(self) -> Decode:
        to: Literal["e5m2", "f16", "bf16"] = "e5m2" if self.bits != 16 else "f16" if self.is_half else "bf16"
        return Decode(to, in_order=self.source == "gathered")

    @cached_property
    def registers(self) -> Registers:
        """Of four warpgroups, one produces, and one that has no work keeps the fewest allowed, which is 24."""
        rows, gathers = self.block_m, self.source == "gathered"
        if self.warpgroups == 1:
            return Registers(255, 255, 255)
        # A block that leaves registers free can start beside the launch before it.
        at_launch = (
            96 if not gathers and rows <= (64 if self.warpgroups == 2 and self.routing != "sorted" else 32) else 128
        )
        if gathers:  # The producer keeps an address for each 16 rows.
            producer = 40 if rows <= 64 else 56 if self.warpgroups == 3 else 72
        elif self.warpgroups == 3:
            producer = 40 if self.bits != 16 and at_launch == 128 else 32
        else:
            producer = 24 if self.bits != 16 and rows > 160 else 40
        spare = 4 * at_launch - producer - 24 * (3 - self.warpgroups)
        return Registers(at_launch, producer, spare // self.warpgroups // 8 * 8)

    @cached_property
    def smem(self) -> SharedMap:
        rows, resident = self.block_m, self.resident_steps
        row_bytes, factor_bytes = (2 * self.stage_k, 0) if self.bits == 16 else (self.stage_k, round_up(4 * rows, 128))
        scales = self.block_n * self.stage_k // 2
        head = round_up(scales + self.block_n * 8 + (0 if resident else factor_bytes), 1024)
        stage_bytes = head if resident else head + rows * row_bytes
        a_pitch = round_up(factor_bytes, 1024) + rows * row_bytes if resident else stage_bytes
        room = SHARED_BYTES - resident * a_pitch - 8 * (TABLE_ENTRIES.value + MBARRIERS) - 4 * CLAIM_SLOTS.value
        staged_row = self.warpgroups * (SUMS_PITCH if self.splits else RESULTS_PITCH).value
        stages = min(self.most_stages, (room - (0 if self.splits else min(rows, 32) * staged_row)) // stage_bytes)
        stages -= stages % self.interleave
        used = stages * stage_bytes + resident * a_pitch
        if self.splits:  # The sums of the block's one tile take the place of the stages.
            staged_rows, staged, table = rows, 0, max(used, rows * staged_row)
        else:
            spare_rows = (room - stages * stage_bytes) // staged_row
            staged_rows = min(round_up(rows, 16), 64 if spare_rows >= 64 else 32)
            staged, table = used, used + staged_rows * staged_row
        mbarriers = table + 8 * TABLE_ENTRIES.value
        claims = mbarriers + 8 * MBARRIERS
        return SharedMap(
            stages=stages,
            stage_bytes=stage_bytes,
            scales=scales,
            scale_blocks=stage_bytes // (8 * self.block_n) & -SCAN_UNIT.value,
            row_bytes=row_bytes,
            row_shift=row_bytes.bit_length() - 1,
            factor_bytes=factor_bytes,
            a=stages * stage_bytes + round_up(factor_bytes, 1024) if resident else head,
            a_pitch=a_pitch,
            staged_rows=staged_rows,
            staged=staged,
            table=table,
            mbarriers=mbarriers,
            claims=claims,
            size=claims + 4 * CLAIM_SLOTS.value,
        )


@dataclass(frozen=True)
class Constexprs:
    """A Config as a kernel reads it. Triton wants each value wrapped."""

    plain: Config | SharedMap | Registers

    def __getattr__(self, name: str) -> tl.constexpr:
        value = getattr(self.plain, name)
        return gl.constexpr(Constexprs(value) if isinstance(value, SharedMap | Registers) else value)

    def __repr__(self) -> str:
        return repr(self.plain)


@gluon.constexpr_function
def as_constexprs(config: Config) -> Constexprs:
    return Constexprs(config)
