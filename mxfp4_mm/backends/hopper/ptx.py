"""Wrappers of the PTX instructions that came with Hopper: wgmma, bulk copies, mbarriers, clusters.

Gluon has no bulk copy without a tensor map, no clusters and no tile but a power of two, so the wgmma kernel is written
with these.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.nvidia.ptx import Sums, Words, compute, execute, instruction, repeated, tied, vector


@gluon.jit
def let_next_kernel_start() -> None:
    instruction("griddepcontrol.launch_dependents;")


@gluon.jit
def await_kernel_before() -> None:
    instruction("griddepcontrol.wait;")


@gluon.constexpr_function
def matrices_code(count: int) -> str:
    return f"stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16 [$1], {vector(2, count)};"


@gluon.jit
def store_transposed(address: tl.tensor, words: Words) -> None:
    """Lane 8i + 2q + c names 16 bytes. Their element r gets half c of register i of lane 4r + q."""
    execute(matrices_code(len(words)), ",r" + ",r" * len(words), (address,) + words)  # noqa: RUF005


@gluon.jit
def cluster_sync() -> None:
    """Waits for the cluster's threads that have not exited. It orders shared memory only, which is far quicker."""
    instruction(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;"
        "barrier.cluster.wait.aligned;"
    )


@gluon.jit
def in_block(address: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The same place in the shared memory of the cluster's block `rank`."""
    return compute("mapa.shared::cluster.u32 $0, $1, $2;", (address, rank))


@gluon.jit
def fence_async_proxy() -> None:
    """Orders accesses to shared memory before those of wgmma and the copy engine, as no barrier does."""
    instruction("fence.proxy.async.shared::cta;")


@gluon.constexpr_function
def on_one_lane(code: str) -> str:
    return "{.reg .pred p; elect.sync _|p, -1; @p " + code + ";}"


@gluon.jit
def raise_flag(pointer: tl.tensor) -> None:
    """It follows the stores of every thread that has arrived at a barrier with this one."""
    execute(on_one_lane("st.release.gpu.global.b32 [$1], 1"), ",l", (pointer,))


@gluon.jit
def await_flag(pointer: tl.tensor) -> None:
    """After this, a bulk copy sees the stores that the flag followed."""
    code: tl.constexpr = (
        "{.reg .pred p; .reg .b32 x; spin: ld.acquire.gpu.global.b32 x, [$1]; setp.eq.b32 p, x, 0; @p bra spin;"
        "fence.proxy.async.global;}"
    )
    execute(code, ",l", (pointer,))


@gluon.jit
def mbarrier_init(address: tl.tensor, ARRIVALS: tl.constexpr) -> None:
    """A phase ends after these arrivals and the bytes that they expect."""
    execute("mbarrier.init.shared::cta.b64 [$1], $2;", ",r,n", (address, ARRIVALS))


@gluon.jit
def mbarrier_arrive(address: tl.tensor, wanted: tl.tensor = True) -> None:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p mbarrier.arrive.shared::cta.b64 _, [$1];}"
    execute(code, ",r,r", (address, gl.to_tensor(wanted).to(gl.int32)))


@gluon.jit
def mbarrier_expect(address: tl.tensor, size: tl.tensor) -> None:
    execute(on_one_lane("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2"), ",r,r", (address, size))


@gluon.jit
def mbarrier_arrive_after_copies(address: tl.tensor) -> None:
    """The maximum keeps ptxas from making an offset of part of the address, which racecheck would not follow."""
    code: tl.constexpr = "{.reg .b32 x; max.s32 x, $1, 0; cp.async.mbarrier.arrive.noinc.shared::cta.b64 [x];}"
    execute(code, ",r", (address,))


@gluon.jit
def mbarrier_wait(address: tl.tensor, phase: tl.tensor) -> None:
    code: tl.constexpr = "{.reg .pred p; spin: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni spin;}"
    execute(code, ",r,r", (address, phase))


@gluon.jit
def bulk_copy(to: tl.tensor, source: tl.tensor, size: tl.tensor, address: tl.tensor) -> None:
    """Its bytes count towards the mbarrier at `address`."""
    code: tl.constexpr = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4]"
    execute(on_one_lane(code), ",r,l,r,r", (to, source, size, address))


@gluon.constexpr_function
def set_registers_code(direction: str, count: int) -> str:
    return f"setmaxnreg.{direction}.sync.aligned.u32 {count};"


@gluon.constexpr_function
def wgmma_code(sums: int, types: str, row_bytes: int) -> str:
    # The high word of the descriptor: the 128-byte swizzle, and the bytes from 8 rows to the next 8.
    high = 1 << 30 | 8 * row_bytes >> 4
    depth, transposed = (32, "") if "e5m2" in types else (16, ", 0")
    return (
        f"{{.reg .pred p; .reg .b64 d; mov.b64 d, {{${2 * sums + 4}, {high}}}; setp.ne.b32 p, ${2 * sums + 5}, 0;"
        f"wgmma.mma_async.sync.aligned.m64n{2 * sums}k{depth}.f32.{types} "
        f"{vector(0, sums)}, {vector(2 * sums, 4)}, d, p, 1, 1{transposed};}}"
    )


@gluon.jit
def wgmma(sums: Sums, fragment: Words, descriptor: tl.tensor, keep: tl.tensor, config: tl.constexpr) -> Sums:
    """Starts sums = fragment x (the tile at 16 x descriptor in shared memory) + (sums if `keep`)."""
    COUNT: tl.constexpr = len(sums)
    operands = sums + fragment + (descriptor, gl.to_tensor(keep))
    code: tl.constexpr = wgmma_code(COUNT, config.operand_types, config.smem.row_bytes)
    return gl.inline_asm_elementwise(code, tied(COUNT) + ",r" * 6, operands, repeated(gl.float32, COUNT), False, 1)


@gluon.jit
def wgmma_fence(fragments: Words) -> Words:
    """The fragments pass through, so that the compiler finishes them first."""
    COUNT: tl.constexpr = len(fragments)
    code: tl.constexpr = "wgmma.fence.sync.aligned;"
    constraints: tl.constexpr = tied(COUNT).replace("f", "r")
    return gl.inline_asm_elementwise(code, constraints, fragments, repeated(gl.int32, COUNT), False, 1)


@gluon.jit
def wgmma_commit() -> None:
    instruction("wgmma.commit_group.sync.aligned;")


@gluon.jit
def wgmma_await(PENDING: tl.constexpr) -> None:
    execute("wgmma.wait_group.sync.aligned $1;", ",n", (PENDING,))


@gluon.jit
def wgmma_await_all(sums: Sums) -> Sums:
    code: tl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(code, tied(len(sums)), sums, repeated(gl.float32, len(sums)), False, 1)
