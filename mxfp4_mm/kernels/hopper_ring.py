"""The ring of shared-memory stages that feeds `wgmma`: its geometry, its barriers, and the warp that fills it.

Weights arrive by plain bulk copies, since 16 rows of them are contiguous along K. A tensor map would cost host time on
every call. Gluon has no such copy, so addresses here are raw, counted from the ring's one allocation:

    A of every stage | codes and scales of every stage | a full and an empty barrier for every stage
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from mxfp4_mm.kernels.hopper_tiles import ptx, thread_indices

STAGES_IN_FLIGHT = gl.constexpr(3)  # when A does not pace them. With more, DRAM serves late steps before early ones.


@dataclass(frozen=True)
class Ring:
    """A tile's sizes, then sizes and offsets in bytes."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr
    teams: tl.constexpr
    stages: tl.constexpr
    a_bytes: tl.constexpr  # of one stage
    strip_bytes: tl.constexpr  # of the codes of 16 rows in one stage
    weight_bytes: tl.constexpr  # of the codes and the scales of one stage
    weights: tl.constexpr
    barriers: tl.constexpr
    page_bytes: tl.constexpr  # A page is what one `wgmma` reads: 64 of K, for block_m rows and each team.
    pages: tl.constexpr


@gluon.constexpr_function
def ring_geometry(block_m: int, block_n: int, teams: int, stages: int) -> Ring:
    block_k = 128 * teams
    a_bytes, weight_bytes = 2 * block_m * block_k, block_n * block_k // 2 + 8 * block_n
    barriers = stages * (a_bytes + weight_bytes)
    page_bytes = 128 * block_m * teams
    pages = -(-(barriers + 1024) // page_bytes)
    sizes = a_bytes, 8 * block_k, weight_bytes, stages * a_bytes, barriers, page_bytes, pages
    return Ring(*map(gl.constexpr, (block_m, block_n, block_k, teams, stages, *sizes)))


def fitting_stages(block_m: int, block_n: int, teams: int, stages: int) -> int:
    """The most stages, up to `stages`, that fit in a block's 227 KB beside Triton's own few bytes."""
    ring = ring_geometry(block_m, block_n, teams, stages)
    return stages if ring.pages * ring.page_bytes <= 226 * 1024 else fitting_stages(block_m, block_n, teams, stages - 1)


@gluon.jit
def ring_address(offset: tl.tensor) -> tl.tensor:
    """Triton puts its largest allocation first, and a test holds it to that."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1) + offset


@gluon.jit
def open_ring(RING: tl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: tl.constexpr = [RING.pages, RING.block_m * RING.teams, 64]
    return gl.allocate_shared_memory(gl.bfloat16, SHAPE, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def full_barrier(stage: tl.tensor, RING: tl.constexpr, PASS: tl.constexpr) -> tl.tensor:
    """A stage's empty barrier follows its full one. A second pass over the ring has a set of its own."""
    return ring_address(RING.barriers + 512 * PASS + 16 * stage)


@gluon.jit
def init_barriers(RING: tl.constexpr, PASS: tl.constexpr) -> None:
    """A stage is full after one arrival and its bytes, and empty after an arrival from every multiplying warp."""
    thread = thread_indices()
    index = thread % 32 * gl.num_warps() + thread // 32  # A warp sets up one barrier at a time.
    gl.inline_asm_elementwise(
        "{.reg .pred p; setp.lt.s32 p, $3, $4; @p mbarrier.init.shared::cta.b64 [$1], $2;}",
        "=r,r,r,r,r",
        [full_barrier(0, RING, PASS) + 8 * index, gl.where(index % 2 == 0, 1, gl.num_warps()), index, 2 * RING.stages],
        gl.int32,
        False,
        1,
    )
    fence_async_shared()


@gluon.jit
def await_barrier(barrier: tl.tensor, phase: tl.tensor) -> None:
    code: tl.constexpr = "{.reg .pred p; spin: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni spin;}"
    gl.inline_asm_elementwise(code, "=r,r,r", [barrier, phase], gl.int32, False, 1)


@gluon.constexpr_function
def on_one_lane(instruction: str) -> str:
    return "{.reg .pred p; elect.sync _|p, -1; @p " + instruction + ";}"


@gluon.jit
def release_stage(full: tl.tensor, wanted: tl.tensor) -> None:
    code: tl.constexpr = (
        "{.reg .pred p; elect.sync _|p, -1; setp.ne.and.b32 p, $2, 0, p;"
        "@p mbarrier.arrive.shared::cta.b64 _, [$1 + 8];}"
    )
    gl.inline_asm_elementwise(code, "=r,r,r", [full, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def expect_bytes(full: tl.tensor, size: tl.tensor) -> None:
    code: tl.constexpr = on_one_lane("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2")
    gl.inline_asm_elementwise(code, "=r,r,r", [full, size], gl.int32, False, 1)


@gluon.jit
def bulk_copy(to: tl.tensor, source: tl.tensor, size: tl.tensor, full: tl.tensor, policy: tl.tensor) -> None:
    code: tl.constexpr = on_one_lane(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$1], [$2], $3, [$4], $5"
    )
    gl.inline_asm_elementwise(code, "=r,r,l,r,r,l", [to, source, size, full, policy], gl.int32, False, 1)


@gluon.jit
def l2_policy(PRIORITY: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "createpolicy.fractional.L2::" + PRIORITY + ".b64 $0, 1.0;"
    return gl.inline_asm_elementwise(code, "=l", [], gl.int64, True, 1)


@gluon.jit
def next_stage(stage: tl.tensor, phase: tl.tensor, STAGES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def copy_weights(
    b: tl.tensor,
    scales: tl.tensor,
    n0: tl.tensor,
    step: tl.tensor,
    stage: tl.tensor,
    full: tl.tensor,
    policy: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RING: tl.constexpr,
    A_BYTES: tl.constexpr,
) -> None:
    """Start a stage's copies of codes and scales. Its barrier also awaits A_BYTES of A."""
    STRIP: tl.constexpr = RING.strip_bytes
    to = ring_address(RING.weights + stage * RING.weight_bytes)
    size = gl.minimum(STRIP, 8 * K - step * STRIP) if K % RING.block_k else STRIP
    expect_bytes(full, A_BYTES + RING.block_n // 16 * size + RING.block_n * 8)
    for i in gl.static_range(RING.block_n // 16):
        strip = gl.minimum(n0 // 16 + i, (N - 1) // 16) if N % RING.block_n else n0 // 16 + i
        bulk_copy(to + i * STRIP, b + strip * (8 * K) + step * STRIP, size, full, policy)
    for i in gl.static_range(RING.block_n // 32):
        source = scales + (n0 // 32 + i) * ((K + 255) // 256 * 256) + (step * RING.block_k & -256)
        bulk_copy(to + RING.block_n // 16 * STRIP + i * 256, source, 256, full, policy)


@gluon.jit
def fill_ring(
    image: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    n0: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RING: tl.constexpr,
    FUSED: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """Copy steps start to stop in the order of their use. With FUSED, A is in the ring already, and it never wraps."""
    keep = l2_policy("evict_normal")
    # Weights that are read once should replace each other in L2, not lines that need writing back.
    policy = gl.where(m <= 2 * RING.block_m, l2_policy("evict_first"), keep)
    stage, phase = 0, 1
    for step in range(start, stop):
        full = full_barrier(stage, RING, PASS)
        if FUSED:
            if stage >= STAGES_IN_FLIGHT:
                await_barrier(full - 16 * STAGES_IN_FLIGHT, 0)
            copy_weights(b, scales, n0, step, stage, full, policy, N, K, RING, 0)
        else:
            await_barrier(full + 8, phase)
            copy_weights(b, scales, n0, step, stage, full, policy, N, K, RING, RING.a_bytes)
            ptx("griddepcontrol.wait;")  # Only A comes from the kernel before.
            source = image + step * (RING.a_bytes // 4)
            bulk_copy(ring_address(stage * RING.a_bytes), source, RING.a_bytes, full, keep)
        stage, phase = next_stage(stage, phase, RING.stages)
