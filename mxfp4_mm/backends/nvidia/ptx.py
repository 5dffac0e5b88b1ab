"""Named wrappers of PTX instructions that sm80 has. They take and give one thread's scalars, as in CUDA.

Shared-memory addresses are 32-bit integers.
"""

from typing import TypeAlias

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mbarrier

# A thread's registers, as tuples of scalars.
Words: TypeAlias = tl.tuple  # of any bits
Pairs: TypeAlias = tl.tuple  # of two 16-bit floats each
Sums: TypeAlias = tl.tuple  # of float32, in the order of an MMA's accumulator


@gluon.jit
def execute(CODE: tl.constexpr, INPUTS: tl.constexpr, operands: Words) -> None:
    """An instruction with no result. Its operands count from $1."""
    gl.inline_asm_elementwise(CODE, "=r" + INPUTS, operands, gl.int32, False, 1)


@gluon.jit
def instruction(CODE: tl.constexpr) -> None:
    execute(CODE, "", ())


@gluon.jit
def compute(CODE: tl.constexpr, operands: Words) -> tl.tensor:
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
def from_quad(x: tl.tensor, QUAD: tl.constexpr) -> tl.tensor:
    """From the lane that has this one's place in that quad."""
    code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x31f, -1;"
    return gl.inline_asm_elementwise(code, "=r,r,n", [x, 4 * QUAD], gl.int32, False, 1)


@gluon.jit
def in_any_lane(condition: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;}"
    return gl.inline_asm_elementwise(code, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1) != 0


@gluon.jit
def keep_loads_above() -> None:
    """ptxas sinks loads to their uses, which chains their latencies. It moves nothing across this no-op."""
    instruction("pmevent 0;")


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
def load_words(address: tl.tensor, WORDS: tl.constexpr, SPACE: tl.constexpr) -> Words:
    code: tl.constexpr = load_code(SPACE, WORDS, False)
    return gl.inline_asm_elementwise(code, "=r," * WORDS + "r", [address], repeated(gl.int32, WORDS), False, 1)


@gluon.jit
def load_shared(address: tl.tensor, WORDS: tl.constexpr) -> Words:
    return load_words(address, WORDS, "shared")


@gluon.jit
def load_shared_half(address: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def load_global(pointer: tl.tensor, inside: tl.tensor, WORDS: tl.constexpr) -> Words:
    """Zeros where not `inside`."""
    code: tl.constexpr = load_code("global", WORDS, True)
    operands = [pointer, inside.to(gl.int32)]
    return gl.inline_asm_elementwise(code, "=&r," * WORDS + "l,r", operands, repeated(gl.int32, WORDS), False, 1)


@gluon.jit
def store_words(address: tl.tensor, words: Words) -> None:
    """To global memory if the address is a pointer, and otherwise to shared memory."""
    if address.dtype.is_ptr():
        execute(store_code("global", len(words)), ",l" + ",r" * len(words), (address,) + words)  # noqa: RUF005
    else:
        execute(store_code("shared", len(words)), ",r" + ",r" * len(words), (address,) + words)  # noqa: RUF005


@gluon.jit
def store_global(pointer: tl.tensor, words: Words, wanted: tl.tensor, TYPE: tl.constexpr) -> None:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.global." + TYPE + " [$1], " + vector(3, len(words))
    execute(code + ";}", ",l,r" + ",r" * len(words), (pointer, wanted.to(gl.int32)) + words)  # noqa: RUF005


@gluon.jit
def barrier_sync(barrier: tl.tensor, THREADS: tl.constexpr) -> None:
    execute("bar.sync $1, $2;", ",r,r", (barrier, THREADS))


@gluon.jit
def barrier_arrive(barrier: tl.tensor, THREADS: tl.constexpr) -> None:
    """A negative barrier is none."""
    execute("{.reg .pred p; setp.ge.s32 p, $1, 0; @p bar.arrive $1, $2;}", ",r,r", (barrier, THREADS))


@gluon.jit
def in_any_thread(condition: tl.tensor, barrier: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Of those that meet at a barrier. The vote tells ptxas that all lanes agree."""
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; bar.red.or.pred p, $2, $3, p; selp.b32 $0, 1, 0, p;}"
    found = gl.inline_asm_elementwise(code, "=r,r,r,n", [condition.to(gl.int32), barrier, THREADS], gl.int32, False, 1)
    return in_any_lane(found != 0)


@gluon.jit
def load_acquire(pointer: tl.tensor) -> tl.tensor:
    """Later loads take nothing from L1 that was there before."""
    return gl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [pointer], gl.int32, False, 1)


@gluon.jit
def prefetch_line(pointer: tl.tensor, wanted: tl.tensor) -> None:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}"
    execute(code, ",l,r", (pointer, wanted.to(gl.int32)))


@gluon.jit
def count_up(pointer: tl.tensor, thread: tl.tensor) -> tl.tensor:
    """Thread 0 gets the count before. At an address that a warp shares, ptxas would wait for it, to shuffle it."""
    code: tl.constexpr = "{.reg .pred p; setp.eq.b32 p, $2, 0; @p atom.relaxed.gpu.global.add.u32 $0, [$1], 1;}"
    return gl.inline_asm_elementwise(code, "=r,l,r", [pointer + thread, thread], gl.int32, False, 1)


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
def await_copy_groups(PENDING: tl.constexpr) -> None:
    """All of this thread's groups but the latest PENDING."""
    execute("cp.async.wait_group $1;", ",n", (PENDING,))


@gluon.jit
def l2_policy(PRIORITY: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "createpolicy.fractional.L2::" + PRIORITY + ".b64 $0, 1.0;"
    return gl.inline_asm_elementwise(code, "=l", [], gl.int64, True, 1)


@gluon.constexpr_function
def tied(count: int) -> str:
    """Constraints of `count` floats that are read and written in place."""
    return ",".join(["=f"] * count + [str(index) for index in range(count)])


@gluon.jit
def mma_bf16(sums: Sums, rows: Words, columns: Words) -> Sums:
    code: tl.constexpr = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$0, $1, $2, $3};"
    )
    return gl.inline_asm_elementwise(code, tied(4) + ",r" * 6, sums + rows + columns, repeated(gl.float32, 4), False, 1)


@gluon.jit
def mma_tf32(sums: Sums, rows: Words, columns: Words) -> Sums:
    code: tl.constexpr = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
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
