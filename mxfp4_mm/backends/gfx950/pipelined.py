"""gfx950, many rows: A is quantized once, into B's layout, and both go straight to LDS, steps ahead of their use.

The shuffles are the MFMA's lane order, so a tile keeps them in LDS, and is read without a bank conflict.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset, unshuffle_code_tile, unshuffle_scale_tile
from mxfp4_mm.backends.common.tiles import TiledPlan, load_bias, result_offsets, tile_origin
from mxfp4_mm.backends.gfx950.epilogue import through_lds
from mxfp4_mm.backends.gfx950.fence import memory_fence
from mxfp4_mm.backends.gfx950.lanes import indices_of, tile_indices
from mxfp4_mm.backends.gfx950.options import LDS_BYTES, NO_AGPRS, require_gfx950_options
from mxfp4_mm.backends.gfx950.quantize_once import quantize_schedule
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, as_constexpr


@gluon.jit
def lds_source(
    base: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BUFFERS: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """LDS for ROWS rows, and the base, offsets, k and stride along K of their first half step of codes.

    With 0 BITS to an element, those of their first step of scales.
    """
    SCALES: tl.constexpr = BITS == 0
    RUN_ROWS: tl.constexpr = 32 if SCALES else 16
    RUN: tl.constexpr = 256 if SCALES else 256 * BITS  # bytes, which one wave loads
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4 if SCALES else 16], [1, 64], [gl.num_warps(), 1], [1, 0])
    # Every wave gets a run. Triton lets one that has none skip the load, but still counts it in the wave's waits.
    RUNS: tl.constexpr = max(ROWS // RUN_ROWS, gl.num_warps())
    run, byte = tile_indices(RUNS, RUN, LAYOUT)
    run = gl.minimum(first // RUN_ROWS + run % (ROWS // RUN_ROWS), (end - 1) // RUN_ROWS)  # The last comes again.
    offsets = run * (scale_offset(32, 0, K) if SCALES else code_offset(16, 0, K * BITS // 4)) + byte
    UNSWIZZLED: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    lds = gl.allocate_shared_memory(gl.uint8, [BUFFERS, RUNS, RUN], UNSWIZZLED)
    return lds, base, offsets, byte // max(256, 64 * BITS) * 32, 1 if SCALES else 2 * BITS


@gluon.jit
def copy_pair(pair: tl.tuple, buffer: tl.tensor, k0: tl.tensor, K: tl.constexpr, RAGGED: tl.constexpr) -> None:
    for i in gl.static_range(2):
        lds, base, offsets, k, stride = pair[i]
        async_copy.buffer_load_to_shared(lds.index(buffer), base, offsets + k0 * stride, k < K - k0 if RAGGED else None)


@gluon.jit
def copy_half(
    tiles: tl.tuple, stage: tl.tensor, k0: tl.tensor, HALF: tl.constexpr, K: tl.constexpr, RAGGED: tl.constexpr
) -> None:
    """Starts the loads of half a step. Unfenced, LLVM would sink them to the next wait."""
    if HALF == 0:
        copy_pair(tiles[1], stage, k0, K, RAGGED)
    copy_pair(tiles[0], 2 * stage + HALF, k0 + 128 * HALF, K, RAGGED)
    async_copy.commit_group()
    memory_fence("")


@gluon.jit
def read_operand(
    tiles: tl.tuple, stage: tl.tensor, groups: tl.tensor, HALF: tl.constexpr, OPERAND: tl.constexpr, MFMA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Half a step's codes and scales. Scales from `groups` on, if given, are zero, as the padding may be NaN."""
    codes_lds, scales_lds = tiles[0][OPERAND][0], tiles[1][OPERAND][0]
    codes = unshuffle_code_tile(codes_lds.index(2 * stage + HALF))
    ROWS: tl.constexpr = codes.shape[1]
    scales = unshuffle_scale_tile(scales_lds.index(stage)).slice(0, ROWS, 0)
    CODES: tl.constexpr = gl.DotOperandLayout(OPERAND, MFMA, 16)
    exponents = async_copy.load_shared_relaxed(scales, gl.amd.cdna4.get_mfma_scale_layout(CODES, [ROWS, 8]))
    if groups is not None:
        exponents = gl.where(indices_of(exponents)[1] < groups, exponents, 0)
    half = gl.split(exponents.reshape(ROWS, 2, 4).permute(0, 2, 1))[HALF]
    half = gl.convert_layout(half, gl.amd.cdna4.get_mfma_scale_layout(CODES, [ROWS, 4]), assert_trivial=True)
    return async_copy.load_shared_relaxed(codes.permute((1, 0)) if OPERAND == 0 else codes, CODES), half


@gluon.jit
def multiply_half(
    tiles: tl.tuple, stage: tl.tensor, groups: tl.tensor, acc: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    MFMA: tl.constexpr = acc.type.layout
    a, a_scales = read_operand(tiles, stage, groups, HALF, 0, MFMA)
    b, b_scales = read_operand(tiles, stage, groups, HALF, 1, MFMA)
    FORMAT: tl.constexpr = "e2m1" if a.shape[1] == b.shape[0] else "e4m3"
    return gl.amd.cdna4.mfma_scaled(a, a_scales, FORMAT, b, b_scales, "e2m1", acc)


@gluon.jit
def take_halves(
    tiles: tl.tuple,
    step: tl.tensor,
    k0: tl.tensor,
    acc: tl.tensor,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    RAGGED: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> tl.tensor:
    """In halves, as a step's loads are more than L1 has in flight, and a wave that stalls on one issues no MFMA."""
    k0 += 256 * step.to(gl.int32)
    groups = (K - k0) // 32 if RAGGED and (PARTIAL or K < 256) else None  # Else K ends in the last step.
    for half in gl.static_range(2):
        # The wait ends in a barrier, after which no wave reads the buffer that is filled next.
        async_copy.wait_group(2 * STAGES - 3)
        copy_half(tiles, ((step + STAGES - 1) % STAGES).to(gl.int32), k0 + 256 * (STAGES - 1), half, K, RAGGED)
        acc = multiply_half(tiles, (step % STAGES).to(gl.int32), groups, acc, half)
    return acc


@gluon.jit
def multiply_tile(
    operands: tl.tuple,
    m0: tl.tensor,
    m: tl.tensor,
    n0: tl.tensor,
    k0: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """A step is 256 of K. Their number is no constexpr, or LLVM would unroll them all into the instruction cache."""
    a_codes, a_scales, b, scales = operands
    BLOCK_M: tl.constexpr = PLAN.block_m
    BLOCK_N: tl.constexpr = PLAN.block_n
    STAGES: tl.constexpr = PLAN.stages
    RAGGED: tl.constexpr = PLAN.ragged
    # A word of scales spans 32 rows, so those stay in one wave.
    MFMA: tl.constexpr = gl.amd.AMDMFMALayout(4, [16, 16, 128], True, [2, PLAN.warps // 2], tiles_per_warp=[2, 2])
    AHEAD: tl.constexpr = STAGES - 1

    tiles = (  # the codes of A and B, then their scales
        (
            lds_source(a_codes, m0, m, 2 * STAGES, BLOCK_M, K, PLAN.bits),
            lds_source(b, n0, N, 2 * STAGES, BLOCK_N, K, 4),
        ),
        (lds_source(a_scales, m0, m, STAGES, BLOCK_M, K, 0), lds_source(scales, n0, N, STAGES, BLOCK_N, K, 0)),
    )
    for i in gl.static_range(2 * AHEAD):
        copy_half(tiles, i // 2, k0 + i // 2 * 256, i % 2, K, RAGGED)
    acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, MFMA)
    last = (steps - AHEAD).to(gl.uint32)
    acc = take_halves(tiles, gl.to_tensor(0), k0, acc, K, STAGES, RAGGED, PARTIAL)  # Its MFMAs add to a constant zero.
    for step in range(1, last):
        acc = take_halves(tiles, step, k0, acc, K, STAGES, RAGGED, PARTIAL)
    for i in gl.static_range(2 * AHEAD):
        async_copy.wait_group(2 * AHEAD - 1 - i)
        groups = (K - k0) // 32 - (steps - AHEAD + i // 2) * 8 if RAGGED else None
        acc = multiply_half(tiles, ((last + i // 2) % STAGES).to(gl.int32), groups, acc, i % 2)
    return acc


@gluon.jit(do_not_specialize=["first_row", "m", "steps"])
def pipelined_gemm(
    out: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    m0, n0 = tile_origin(m - first_row, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    m0 += first_row
    k0 = gl.program_id(1) * 256 * steps if PARTIAL else 0
    operands = a_codes, a_scales, b, scales
    acc = multiply_tile(operands, m0, m, n0, k0, steps, N, K, PARTIAL, PLAN)
    if bias is not None:
        acc += load_bias(bias, n0 + gl.arange(0, PLAN.block_n, gl.SliceLayout(0, acc.type.layout)), N)
    tile = through_lds(acc.to(out.dtype.element_ty), 128 // out.dtype.element_ty.primitive_bitwidth)
    rows = gl.arange(0, PLAN.block_m, gl.SliceLayout(1, tile.type.layout))
    columns = gl.arange(0, PLAN.block_n, gl.SliceLayout(0, tile.type.layout))
    offsets, inside = result_offsets(m0 + rows, n0 + columns, m, N, PARTIAL)
    gl.amd.cdna4.buffer_store(tile, out, offsets, inside, PLAN.out_cache)


@dataclass(frozen=True)
class PipelinedPlan(TiledPlan):
    kernel = "pipelined"
    widths = (64, 128, 256)
    stages: int = 2  # Buffers in LDS. All but one are being filled.
    # So many rows first take the largest tile, in a launch of their own. That tile is the fastest while it fills
    # whole rounds of the CUs, but a last round costs as much however few tiles it has.
    large_rows: int = 0
    convert: str = "f32"
    xcds: int = 1
    out_cache: str = ".wt"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_m", (64, 128, 256))
        self.require("block_k", (256,))
        area, shorter = self.block_m * self.block_n, min(self.block_m, self.block_n)
        self.require("warps", [warps for warps in (4, 8) if area <= 8192 * warps and shorter >= 16 * warps])
        self.require_stages(4)
        self.require("large_rows", range(0, 2**31, 256))
        if self.large_rows or 4 * area > LDS_BYTES:  # The partial sums pass through LDS.
            self.require("split_k", (1,))
        require_gfx950_options(self)

    def require_stages(self, bits: int) -> None:
        scales = sum(8 * max(rows, 32 * self.warps) for rows in (self.block_m, self.block_n))
        stage = 32 * bits * self.block_m + 128 * self.block_n + scales
        self.require("stages", range(2, min(6, LDS_BYTES // stage) + 1))

    def steps(self, k: int) -> int:
        return max(2, super().steps(k))

    def constants(self, problem: Problem) -> dict[str, Any]:
        """What the kernel is compiled for, which leaves `large_rows` out."""
        steps = self.steps(problem.k)
        tile = {name: getattr(self, name) for name in ("block_m", "block_n", "warps", "group_m", "xcds", "out_cache")}
        ragged = problem.k % (256 * steps) != 0
        return tile | {"bits": problem.activation_bits, "ragged": ragged, "stages": min(self.stages, steps)}

    def arguments(self, problem: Problem) -> dict[str, Any]:
        sizes = {"first_row": 0, "m": problem.m, "steps": self.steps(problem.k), "N": problem.n, "K": problem.k}
        plan = as_constexpr(None, **self.constants(problem))
        return sizes | {"PARTIAL": False, "PLAN": plan, "num_warps": self.warps, "waves_per_eu": 2} | NO_AGPRS

    def prepare(self, problem: Problem) -> Schedule:
        if problem.activation_bits != 4:
            if problem.activation_bits != 8:
                raise ValueError("the pipelined kernel takes 4- or 8-bit activations, not 16")
            self.require_stages(8)
            self.require("large_rows", (0,))
        inputs, rest = ("a_codes", "a_scales", "b", "scales"), problem.m - self.large_rows
        schedule = quantize_schedule(problem, self.convert, shuffle=True, shuffle_codes=True)
        if self.large_rows:
            first = Problem(min(problem.m, self.large_rows), *problem[1:])
            schedule = schedule.then(with_largest_tile(self).schedule(pipelined_gemm, first, inputs))
        if rest > 0:
            rows = {"first_row": self.large_rows, "m": problem.m}
            schedule = schedule.then(self.schedule(pipelined_gemm, Problem(rest, *problem[1:]), inputs, **rows))
        return schedule


@functools.lru_cache(maxsize=1024)
def with_largest_tile(plan: PipelinedPlan) -> PipelinedPlan:
    return replace(plan, block_m=256, block_n=256, warps=8, stages=2)
