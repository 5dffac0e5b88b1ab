"""Named wrappers of PTX instructions. They take and give one thread's scalars, as in CUDA.

Gluon has no bulk copy without a tensor map, no clusters and no tile but a power of two, so the wgmma kernel is written
with these. Shared-memory addresses are 32-bit integers.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def execute(CODE: tl.constexpr, INPUTS: tl.constexpr, operands: tl.tuple) -> None:
    """An instruction with no result. Its operands count from $1."""
    gl.inline_asm_elementwise(CODE, "=r" + INPUTS, operands, gl.int32, False, 1)


@gluon.jit
def instruction(CODE: tl.constexpr) -> None:
    execute(CODE, "", ())


@gluon.jit
def compute(CODE: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """A pure function of 32-bit registers, element by element."""
    return gl.inline_asm_elementwise(CODE, "=r" + ",r" * len(operands), operands, gl.int32, True, 1)


@gluon.jit
def special_register(NAME: tl.constexpr) -> tl.tensor:
    return compute("mov.u32 $0, " + NAME + ";", ())


@gluon.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(gl.float32, bitcast=True)


@gluon.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(gl.int32, bitcast=True)


@gluon.jit
def divide(x: tl.tensor, y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and remainder of numbers that are not negative. Unsigned division is shorter."""
    quotient = (x.to(gl.uint32) // gl.to_tensor(y).to(gl.uint32)).to(gl.int32)
    return quotient, x - quotient * y


@gluon.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four low nibbles picks one of 8 bytes or, with its top bit set, that byte's sign."""
    return compute("prmt.b32 $0, $1, $2, $3;", (low, high, selector))


@gluon.jit
def byte_dot(x: tl.tensor, y: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return compute("dp4a.u32.u32 $0, $1, $2, $3;", (x, y, addend))


@gluon.jit
def high_half(x: tl.tensor) -> tl.tensor:
    """x >> 16, as a dot product, which leaves the integer pipe to `prmt`."""
    return compute("dp2a.lo.u32.u32 $0, $1, 256, 0;", (x,))


@gluon.jit
def warp_index() -> tl.tensor:
    """The shuffle tells ptxas that all lanes agree, so that what follows can stay in uniform registers."""
    code: tl.constexpr = "{.reg .b32 x; mov.u32 x, %tid.x; shr.u32 x, x, 5; shfl.sync.idx.b32 $0, x, 0, 31, -1;}"
    return gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1)


@gluon.jit
def from_lane_xor(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, mask], gl.int32, False, 1)


@gluon.jit
def reduce_warp(x: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    return gl.inline_asm_elementwise("redux.sync." + OPERATION + " $0, $1, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def opaque(x: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """x, in a form that seems to vary with a loop's counter, which is not negative."""
    return compute("{.reg .b32 s; shr.u32 s, $2, 31; add.s32 $0, $1, s;}", (x, counter))


@gluon.jit
def from_lane(x: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, lane], gl.int32, False, 1)


@gluon.jit
def in_any_lane(condition: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;}"
    return gl.inline_asm_elementwise(code, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1) != 0


@gluon.jit
def keep_loads_above() -> None:
    """ptxas sinks loads to their uses, which chains their latencies. It moves nothing across this no-op."""
    instruction("pmevent 0;")


@gluon.jit
def let_next_kernel_start() -> None:
    instruction("griddepcontrol.launch_dependents;")


@gluon.jit
def await_kernel_before() -> None:
    instruction("griddepcontrol.wait;")


@gluon.constexpr_function
def vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


@gluon.constexpr_function
def load_code(space: str, words: int, masked: bool) -> str:
    load = f"ld.{space}{f'.v{words}' * (words > 1)}.b32 {vector(0, words)}, [${words}];"
    zero = "".join(f"mov.b32 ${word}, 0;" for word in range(words))
    return f"{{.reg .pred p; setp.ne.b32 p, ${words + 1}, 0; {zero} @p {load}}}" if masked else load


@gluon.constexpr_function
def store_code(space: str, words: int) -> str:
    return f"st.{space}{f'.v{words}' * (words > 1)}.b32 [$1], {vector(2, words)};"


@gluon.constexpr_function
def repeated(value: object, count: int) -> tuple[object, ...]:
    return (value,) * count


@gluon.jit
def load_words(address: tl.tensor, WORDS: tl.constexpr, SPACE: tl.constexpr) -> tl.tuple:
    code: tl.constexpr = load_code(SPACE, WORDS, False)
    return gl.inline_asm_elementwise(code, "=r," * WORDS + "r", [address], repeated(gl.int32, WORDS), False, 1)


@gluon.jit
def load_shared(address: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    return load_words(address, WORDS, "shared")


@gluon.jit
def load_global(pointer: tl.tensor, inside: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """Zeros where not `inside`."""
    code: tl.constexpr = load_code("global", WORDS, True)
    operands = [pointer, inside.to(gl.int32)]
    return gl.inline_asm_elementwise(code, "=&r," * WORDS + "l,r", operands, repeated(gl.int32, WORDS), False, 1)


@gluon.jit
def store_words(address: tl.tensor, words: tl.tuple) -> None:
    """To global memory if the address is a pointer, and otherwise to shared memory."""
    if address.dtype.is_ptr():
        execute(store_code("global", len(words)), ",l" + ",r" * len(words), (address,) + words)  # noqa: RUF005
    else:
        execute(store_code("shared", len(words)), ",r" + ",r" * len(words), (address,) + words)  # noqa: RUF005


@gluon.jit
def store_global(pointer: tl.tensor, words: tl.tuple, wanted: tl.tensor, TYPE: tl.constexpr) -> None:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.global." + TYPE + " [$1], " + vector(3, len(words))
    execute(code + ";}", ",l,r" + ",r" * len(words), (pointer, wanted.to(gl.int32)) + words)  # noqa: RUF005


@gluon.constexpr_function
def matrices_code(count: int) -> str:
    return f"stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16 [$1], {vector(2, count)};"


@gluon.jit
def store_transposed(address: tl.tensor, words: tl.tuple) -> None:
    """Lane 8i + 2q + c names 16 bytes. Their element r gets half c of register i of lane 4r + q."""
    execute(matrices_code(len(words)), ",r" + ",r" * len(words), (address,) + words)  # noqa: RUF005


@gluon.jit
def barrier_sync(barrier: tl.tensor, THREADS: tl.constexpr) -> None:
    execute("bar.sync $1, $2;", ",r,r", (barrier, THREADS))


@gluon.jit
def barrier_arrive(barrier: tl.tensor, THREADS: tl.constexpr) -> None:
    """A negative barrier is none."""
    execute("{.reg .pred p; setp.ge.s32 p, $1, 0; @p bar.arrive $1, $2;}", ",r,r", (barrier, THREADS))


@gluon.jit
def cluster_sync() -> None:
    """Waits for the cluster's threads that have not exited. It orders shared memory only, which is far quicker."""
    instruction(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;"
        "barrier.cluster.wait.aligned;"
    )


@gluon.jit
def prefetch_line(pointer: tl.tensor) -> None:
    execute("prefetch.global.L2 [$1];", ",l", (pointer,))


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
def count_up(pointer: tl.tensor, thread: tl.tensor) -> tl.tensor:
    """Thread 0 gets the count before. At an address that a warp shares, ptxas would wait for it, to shuffle it."""
    code: tl.constexpr = "{.reg .pred p; setp.eq.b32 p, $2, 0; @p atom.relaxed.gpu.global.add.u32 $0, [$1], 1;}"
    return gl.inline_asm_elementwise(code, "=r,l,r", [pointer + thread, thread], gl.int32, False, 1)


@gluon.jit
def mbarrier_init(address: tl.tensor, ARRIVALS: tl.constexpr) -> None:
    """A phase ends after these arrivals and the bytes that they expect."""
    execute("mbarrier.init.shared::cta.b64 [$1], $2;", ",r,n", (address, ARRIVALS))


@gluon.jit
def mbarrier_arrive(address: tl.tensor) -> None:
    execute("mbarrier.arrive.shared::cta.b64 _, [$1];", ",r", (address,))


@gluon.jit
def mbarrier_expect(address: tl.tensor, size: tl.tensor) -> None:
    execute(on_one_lane("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2"), ",r,r", (address, size))


@gluon.jit
def mbarrier_arrive_after_copies(address: tl.tensor) -> None:
    execute("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (address,))


@gluon.jit
def mbarrier_wait(address: tl.tensor, phase: tl.tensor) -> None:
    code: tl.constexpr = "{.reg .pred p; spin: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni spin;}"
    execute(code, ",r,r", (address, phase))


@gluon.jit
def bulk_copy(to: tl.tensor, source: tl.tensor, size: tl.tensor, address: tl.tensor) -> None:
    """Its bytes count towards the mbarrier at `address`."""
    code: tl.constexpr = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4]"
    execute(on_one_lane(code), ",r,l,r,r", (to, source, size, address))


@gluon.jit
def copy_async(to: tl.tensor, source: tl.tensor, wanted: tl.tensor, policy: tl.tensor) -> None:
    """16 bytes."""
    code: tl.constexpr = (
        "{.reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.cg.shared.global.L2::cache_hint [$1], [$2], 16, $4;}"
    )
    execute(code, ",r,l,r,l", (to, source, wanted.to(gl.int32), policy))


@gluon.jit
def copy_or_zero_async(to: tl.tensor, source: tl.tensor, wanted: tl.tensor, zero: tl.tensor) -> None:
    """16 bytes, with no cache hint. With `zero` it reads nothing."""
    code: tl.constexpr = (
        "{.reg .pred p, q; setp.ne.b32 p, $3, 0; setp.ne.b32 q, $4, 0; @p cp.async.cg.shared.global [$1], [$2], 16, q;}"
    )
    execute(code, ",r,l,r,r", (to, source, wanted.to(gl.int32), gl.to_tensor(zero).to(gl.int32)))


@gluon.jit
def await_copies() -> None:
    instruction("cp.async.wait_all;")


@gluon.jit
def l2_policy(PRIORITY: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "createpolicy.fractional.L2::" + PRIORITY + ".b64 $0, 1.0;"
    return gl.inline_asm_elementwise(code, "=l", [], gl.int64, True, 1)


@gluon.constexpr_function
def set_registers_code(direction: str, count: int) -> str:
    return f"setmaxnreg.{direction}.sync.aligned.u32 {count};"


@gluon.constexpr_function
def tied(count: int) -> str:
    """Constraints of `count` floats that are read and written in place."""
    return ",".join(["=f"] * count + [str(index) for index in range(count)])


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
def wgmma(sums: tl.tuple, fragment: tl.tuple, descriptor: tl.tensor, keep: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Starts sums = fragment x (the tile at 16 x descriptor in shared memory) + (sums if `keep`)."""
    COUNT: tl.constexpr = len(sums)
    operands = sums + fragment + (descriptor, gl.to_tensor(keep))
    code: tl.constexpr = wgmma_code(COUNT, TILE.types, TILE.row_bytes)
    return gl.inline_asm_elementwise(code, tied(COUNT) + ",r" * 6, operands, repeated(gl.float32, COUNT), False, 1)


@gluon.jit
def wgmma_fence(fragments: tl.tuple) -> tl.tuple:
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
def wgmma_await_all(sums: tl.tuple) -> tl.tuple:
    code: tl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(code, tied(len(sums)), sums, repeated(gl.float32, len(sums)), False, 1)


@gluon.jit
def mma_bf16(sums: tl.tuple, rows: tl.tuple, columns: tl.tuple) -> tl.tuple:
    code: tl.constexpr = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$0, $1, $2, $3};"
    )
    return gl.inline_asm_elementwise(code, tied(4) + ",r" * 6, sums + rows + columns, repeated(gl.float32, 4), False, 1)


@gluon.constexpr_function
def whole_in_each_block(blocks: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, [0], cga_layout=[[0]] * (blocks.bit_length() - 1))


@gluon.jit
def reserve_shared(SIZE: tl.constexpr) -> tl.tensor:
    """The address of SIZE bytes, which must be the kernel's only shared memory."""
    memory = gl.allocate_shared_memory(gl.int64, [(SIZE + 7) // 8, 1], whole_in_each_block(gl.num_ctas()))
    if special_register("%tid.y") != 0:  # Never, but Gluon drops an allocation that it sees no use of.
        mbarrier.invalidate(memory.index(0))
    return special_register("global_smem")
