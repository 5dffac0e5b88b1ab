"""Hopper, many rows or long K: `wgmma` with B decoded in registers and quantized A in shared memory.

One warp keeps a ring of stages full. The others multiply: four of them for every 64 columns, in one team or in two
that take alternate steps of 128, so that one decodes while the other is in the tensor cores.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from mxfp4_mm.kernels.hopper_image import image_schedule, quantize_into_ring
from mxfp4_mm.kernels.hopper_ring import (
    await_barrier,
    fill_ring,
    fitting_stages,
    full_barrier,
    init_barriers,
    next_stage,
    open_ring,
    release_stage,
    ring_address,
    ring_geometry,
)
from mxfp4_mm.kernels.hopper_tiles import let_next_kernel_start, quad_indices, quad_layout, tile_columns, write_sums
from mxfp4_mm.kernels.hopper_values import as_operand, decode_pairs
from mxfp4_mm.kernels.reduce import reduce_launch
from mxfp4_mm.schedule import Launch, Plan, Problem, Schedule


@gluon.jit
def weight_addresses(RING: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's scale group in a stage, and the addresses of its codes and its scale in the first."""
    BLOCK_N: tl.constexpr = RING.block_n
    row, group, _ = quad_indices(BLOCK_N, 1, quad_layout(BLOCK_N, 1, 16, RING.teams))
    if RING.teams == 2:  # To Gluon the teams hold copies of one operand. Only their addresses differ.
        group += gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1) // (2 * BLOCK_N) * 4
    codes = row // 16 * RING.strip_bytes + group * 256 + row % 16 * 16
    scale = row // 32 * 256 + group % 4 * 64 + row % 16 * 4 + group // 4 * 2 + row // 16 % 2
    return (
        group,
        ring_address(RING.weights + codes),
        ring_address(RING.weights + BLOCK_N // 16 * RING.strip_bytes + scale),
    )


@gluon.jit
def read_weights(
    addresses: tl.tuple, stage: tl.tensor, step: tl.tensor, K: tl.constexpr, RING: tl.constexpr
) -> tuple[tuple[tl.tensor, tl.tensor], tl.tensor]:
    """This team's 128 of a stage: two [block_n, 4, 2] halves of the codes, and the scale bytes."""
    group, codes, scale = addresses
    if RING.teams == 1:  # A stage has the scales of an even and an odd step.
        scale += (step & 1) * 2
    w0, w1, w2, w3, exponent = gl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$5]; ld.shared.u8 $4, [$6];",
        "=&r,=&r,=&r,=&r,=r,r,r",
        [codes + stage * RING.weight_bytes, scale + stage * RING.weight_bytes],
        (gl.int32,) * 5,
        False,
        1,
    )
    if K % RING.block_k:  # Past the end A is zero and the codes are stale, but the scale may be NaN.
        exponent = gl.where(group < (K - step * RING.block_k) // 32, exponent, 0)
    return (gl.join(w0, w1).reshape(RING.block_n, 4, 2), gl.join(w2, w3).reshape(RING.block_n, 4, 2)), exponent


@gluon.jit
def multiply_ring(
    pages: gl.shared_memory_descriptor,
    a: tl.tensor,
    rows_left: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    K: tl.constexpr,
    RING: tl.constexpr,
    FUSED: tl.constexpr,
    ANY_SCALE: tl.constexpr,
) -> tuple[tl.tensor]:
    """The sums [block_n, teams x block_m] over steps start to stop."""
    MMA: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [RING.block_n // 16, RING.teams], [16, RING.block_m, 16])
    if FUSED:
        quantize_into_ring(a, rows_left, row_stride, column_stride, start, K, RING)
    acc = gl.zeros([RING.block_n, RING.teams * RING.block_m], gl.float32, MMA)
    addresses = weight_addresses(RING)
    stage, phase, previous = 0, 0, 0
    gl.assume(stop > start)
    for step in range(start, stop):
        await_barrier(full_barrier(stage, RING, ANY_SCALE), phase)
        halves, exponent = read_weights(addresses, stage, step, K, RING)
        for half in gl.static_range(2):  # One half is decoded while the other is multiplied.
            columns = as_operand(decode_pairs(halves[half], exponent, ANY_SCALE))
            columns = gl.convert_layout(columns, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
            rows = pages.index(2 * stage + half).permute((1, 0))
            acc = warpgroup_mma_wait(1, [warpgroup_mma(columns, rows, acc, is_async=True)])
            if half == 0 and not FUSED:
                release_stage(full_barrier(previous, RING, ANY_SCALE), step > start)
        previous = stage
        stage, phase = next_stage(stage, phase, RING.stages)
    return (warpgroup_mma_wait(0, [acc]),)


@gluon.jit
def sum_teams(acc: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """[block_n, teams x block_m] to [block_n, block_m]."""
    if RING.teams == 2:
        LAYOUT: tl.constexpr = gl.BlockedLayout([8, 2, 1], [8, 1, 4], [1, 1, gl.num_warps()], [0, 2, 1])
        acc = gl.sum(gl.convert_layout(acc.reshape(RING.block_n, 2, RING.block_m), LAYOUT), 1)
    return acc


@gluon.jit
def all_finite(total: tl.tensor, n0: tl.tensor, N: tl.constexpr) -> tl.tensor:
    zeros = total * 0.0
    if N % total.shape[0] != 0:
        zeros = gl.where(tile_columns(total, n0) < N, zeros, 0.0)
    return gl.sum(zeros) == 0.0


@gluon.jit(do_not_specialize=["m", "steps"])
def hopper_wgmma_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TEAMS: tl.constexpr,
    STAGES: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """`a` is A itself if FUSED, and otherwise its image."""
    RING: tl.constexpr = ring_geometry(BLOCK_M, BLOCK_N, TEAMS, STAGES)
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    if out.dtype.element_ty == gl.float32:
        let_next_kernel_start()
    n0, m0 = gl.program_id(0) % ACROSS * BLOCK_N, gl.program_id(0) // ACROSS * BLOCK_M
    start = gl.program_id(1) * steps
    stop = gl.minimum(start + steps, (K + RING.block_k - 1) // RING.block_k)
    a += m0 * row_stride

    # The short decode makes NaN or Inf of a scale above 2^6. A tile that ends up with either is done again in full.
    done = False
    for any_scale in gl.static_range(2):
        if not done:
            pages = open_ring(RING)
            init_barriers(RING, any_scale)
            (acc,) = gl.warp_specialize(
                [
                    (
                        multiply_ring,
                        (pages, a, m - m0, row_stride, column_stride, start, stop, K, RING, FUSED, any_scale),
                    ),
                    (fill_ring, (a, b, scales, m, n0, start, stop, N, K, RING, FUSED, any_scale)),
                ],
                worker_num_warps=[1],
                worker_num_regs=[40],
            )
            total = sum_teams(acc, RING)
            write_sums(out, bias, total, m0, n0, m, N, TEAMS == 1)
            done = all_finite(total, n0, N)


@dataclass(frozen=True)
class HopperWgmmaPlan(Plan):
    """A block computes block_m x block_n of the result, after a launch that quantizes A unless it is `fused`."""

    kernel = "hopper_wgmma"

    block_m: int
    block_n: int = 64
    teams: int = 2
    split_k: int = 1  # At most this many blocks share a tile's K, and a further launch sums their parts.
    stages: int = 8  # At most: shared memory may hold fewer.
    fused: bool = False  # A block quantizes all its A before it multiplies. K is split until a part fits in the ring.

    def __post_init__(self) -> None:
        self.require("fused", (False, True))
        self.require("block_n", (64, 128))
        self.require("teams", (2,) if self.fused else (1, 2))
        self.require("split_k", range(1, 65))
        self.require("stages", range(2, 17))
        # The sums must leave registers for the operands.
        widest = 256 if self.teams == 1 else 128 if self.block_n == 64 else 32
        self.require(
            "block_m", (8, 16, 32) if self.fused else [rows for rows in (16, 32, 64, 128, 256) if rows <= widest]
        )

    def prepare(self, problem: Problem) -> Schedule:
        m, n, k, _, (row_stride, column_stride), _ = problem
        stages = min(self.stages, 128 // self.block_m) if self.fused else self.stages  # Fused, A is all in registers.
        stages = fitting_stages(self.block_m, self.block_n, self.teams, stages)
        all_steps = triton.cdiv(k, 128 * self.teams)
        steps = triton.cdiv(all_steps, max(self.split_k, triton.cdiv(all_steps, stages) if self.fused else 1))
        splits = triton.cdiv(all_steps, steps)
        warps = self.block_n // 16 * self.teams
        arguments = {
            "m": m,
            "row_stride": row_stride if self.fused else triton.cdiv(k, 256) * 128,
            "column_stride": column_stride if self.fused else 1,
            "steps": steps,
            "N": n,
            "K": k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "TEAMS": self.teams,
            "STAGES": min(stages, steps),
            "FUSED": self.fused,
            "num_warps": warps,
            "maxnreg": 96 if warps == 16 else 168 if self.block_m >= 128 else 128,
            "launch_pdl": not self.fused,
        }
        grid = (triton.cdiv(m, self.block_m) * triton.cdiv(n, self.block_n), splits)
        tensors = ("a" if self.fused else "image", "b", "scales", "bias", "out" if splits == 1 else "partials")
        schedule = Schedule(()) if self.fused else image_schedule(problem, self.block_m, self.teams, splits, steps)
        launches = (*schedule.launches, Launch(hopper_wgmma_gemm, grid, tensors, arguments))
        if splits == 1:
            return Schedule(launches, schedule.scratch)
        scratch = schedule.scratch | {"partials": ((splits, m, n), torch.float32)}
        return Schedule((*launches, reduce_launch(problem, splits, overlap=True)), scratch)
