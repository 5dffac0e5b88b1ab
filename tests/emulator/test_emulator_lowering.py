"""Code that Triton and LLVM wrote, against torch: a misreading of the ISA cannot be on both sides here."""

import pytest
import torch
import triton
import triton.language as tl

from mxfp4_mm.emulator import emulate

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def small_integers(*shape, dtype=torch.float32):
    """Values whose sums are exact, so that the order of summation cannot hide an error."""
    return torch.randint(-4, 5, shape).to(dtype)


def scaled_operand(rows, k, kind):
    scales = torch.randint(125, 130, (rows, k // 32), dtype=torch.uint8)
    if kind == "e2m1":
        stored = torch.randint(0, 256, (rows, k // 2), dtype=torch.uint8)
        values = E2M1[torch.stack([stored & 15, stored >> 4], -1).flatten(1).long()]
    else:
        values = small_integers(rows, k)
        stored = values.to(FP8.get(kind, torch.bfloat16))
    return stored, scales, values * torch.exp2(scales.double() - 127).repeat_interleave(32, 1)


@triton.jit
def load_tile(pointer, rows, start, width: tl.constexpr, stride):
    return tl.load(pointer + rows[:, None] * stride + start + tl.arange(0, width)[None, :])


@triton.jit
def scaled_matmul(A, AScale, B, BScale, C, K, A_KIND: tl.constexpr, B_KIND: tl.constexpr, BK: tl.constexpr):
    A_PACK: tl.constexpr = 2 if A_KIND == "e2m1" else 1
    B_PACK: tl.constexpr = 2 if B_KIND == "e2m1" else 1
    m, n = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 64)
    total = tl.zeros((32, 64), tl.float32)
    for k in range(0, K, BK):
        a = load_tile(A, m, k // A_PACK, BK // A_PACK, K // A_PACK)
        b = load_tile(B, n, k // B_PACK, BK // B_PACK, K // B_PACK)
        a_scale = None if A_KIND == "bf16" else load_tile(AScale, m, k // 32, BK // 32, K // 32)
        total = tl.dot_scaled(a, a_scale, A_KIND, b.T, load_tile(BScale, n, k // 32, BK // 32, K // 32), B_KIND, total)
    tl.store(C + m[:, None] * 64 + n[None, :], total)


@pytest.mark.parametrize(
    ("a_kind", "b_kind", "width", "opcode"),
    [
        ("e2m1", "e2m1", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("e2m1", "e2m1", 32, "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("e4m3", "e2m1", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("e2m1", "e5m2", 32, "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("bf16", "e2m1", 16, "v_cvt_scalef32_pk_bf16_fp4"),
    ],
)
def test_dot_scaled(a_kind, b_kind, width, opcode):
    a, a_scales, a_values = scaled_operand(96, 768, a_kind)
    b, b_scales, b_values = scaled_operand(64, 768, b_kind)
    c = torch.empty(96, 64)
    with emulate() as launches:
        scaled_matmul[(3,)](a, a_scales, b, b_scales, c, 768, a_kind, b_kind, 256, matrix_instr_nonkdim=width)
    assert opcode in launches[0].asm
    assert torch.equal(c.double(), (a.double() if a_kind == "bf16" else a_values) @ b_values.T)


@triton.jit
def matmul(A, B, C, K, SIZE: tl.constexpr, BK: tl.constexpr):
    r = tl.arange(0, SIZE)
    total = tl.zeros((SIZE, SIZE), C.dtype.element_ty)
    for k in range(0, K, BK):
        a, b = load_tile(A, r, k, BK, K), load_tile(B, k + tl.arange(0, BK), 0, SIZE, SIZE)
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(C + r[:, None] * SIZE + r[None, :], total)


@pytest.mark.parametrize(
    ("dtype", "size", "block_k", "opcode"),
    [
        (torch.bfloat16, 64, 64, "ds_read_b64_tr_b16"),
        (torch.bfloat16, 16, 32, "v_mfma_f32_16x16x32_bf16"),
        (torch.float16, 32, 32, "v_mfma_f32_32x32x16_f16"),
        (torch.float16, 16, 16, "v_mfma_f32_16x16x16_f16"),
        (torch.float32, 32, 16, "v_mfma_f32_32x32x2_f32"),
        (torch.float32, 16, 16, "v_mfma_f32_16x16x4_f32"),
        (torch.int8, 64, 64, "ds_read_b64_tr_b8"),
        (torch.float8_e4m3fn, 32, 32, "v_mfma_f32_32x32x16_fp8_fp8"),
        (torch.float8_e5m2, 32, 64, "v_mfma_f32_32x32x64_f8f6f4"),
    ],
)
def test_dot(dtype, size, block_k, opcode):
    a, b = small_integers(size, 192, dtype=dtype), small_integers(192, size, dtype=dtype)
    c = torch.empty(size, size, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    with emulate() as launches:
        matmul[(1,)](a, b, c, 192, size, block_k, matrix_instr_nonkdim=min(size, 32))
    assert opcode in launches[0].asm
    assert torch.equal(c.double(), a.double() @ b.double())


def test_dot_pipelined_with_loads_straight_into_lds():
    a, b = small_integers(64, 320, dtype=torch.float16), small_integers(320, 64, dtype=torch.float16)
    c = torch.empty(64, 64)
    with triton.knobs.amd.scope(), emulate() as launches:
        triton.knobs.amd.use_async_copy = True
        matmul[(1,)](a, b, c, 320, 64, 64, num_stages=3)
    assert "offen lds" in launches[0].asm
    assert torch.equal(c, a.float() @ b.float())


@triton.jit
def reductions(X, Out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
    x = load_tile(X, tl.arange(0, ROWS), 0, COLUMNS, COLUMNS)
    KEPT: tl.constexpr = ROWS if AXIS else COLUMNS
    out = Out + tl.arange(0, KEPT)
    tl.store(out, tl.sum(x, AXIS))
    tl.store(out + KEPT, tl.max(x, AXIS))
    tl.store(out + 2 * KEPT, tl.min(x, AXIS))
    tl.store(out + 3 * KEPT, tl.argmax(x, AXIS))
    tl.store(out + 4 * KEPT, tl.max(tl.cumsum(x, AXIS), AXIS))


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "axis"),
    [
        (torch.float32, 2, 1024, 1),
        (torch.float32, 64, 32, 0),
        (torch.float16, 32, 32, 1),
        (torch.int32, 8, 128, 1),
        (torch.int16, 64, 16, 0),
    ],
)
def test_reductions(dtype, rows, columns, axis):
    x = torch.randint(-50, 50, (rows, columns)).to(dtype)
    out = torch.empty(5, rows if axis else columns)
    with emulate():
        reductions[(1,)](x, out, rows, columns, axis)
    x = x.float()
    assert torch.equal(
        out, torch.stack([x.sum(axis), x.amax(axis), x.amin(axis), x.argmax(axis), x.cumsum(axis).amax(axis)])
    )


@triton.jit
def transpose(X, Out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    tl.store(Out + columns[:, None] * ROWS + rows[None, :], load_tile(X, rows, 0, COLUMNS, COLUMNS).T)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize(("rows", "columns", "warps"), [(64, 32, 4), (16, 16, 1), (4, 8, 8)])
def test_transpose(dtype, rows, columns, warps):
    x = torch.randint(-(2**62), 2**62, (rows, columns)).to(dtype)
    out = torch.empty(columns, rows, dtype=dtype)
    with emulate():
        transpose[(1,)](x, out, rows, columns, num_warps=warps)
    assert torch.equal(out, x.T)


@triton.jit
def integer_arithmetic(X, Y, Out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == 1:
        i = tl.program_id(0)  # One value for the wave, so the scalar unit does the work.
    x, y = tl.load(X + i), tl.load(Y + i)
    results = (
        x + y, x - y, x * y, x // y, x % y, x // 7, x << (y & 7), x >> (y & 7), (x & y) ^ (x | ~y), (x >> 2) & 15,
        tl.maximum(x, y), tl.minimum(tl.maximum(x, 3), 90), tl.abs(x), tl.where(x < y, x * 5 + 1, y),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(Out + row * n + i, results[row])


@pytest.mark.parametrize("block", [1, 256])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_arithmetic(dtype, block):
    x, y = (torch.randint(-(2**63), 2**63 - 1, (2, 512)) >> torch.randint(0, 64, (2, 512))).to(dtype)
    y[(y == 0) | (y == -1)] = 3
    quotient, seventh = x.div(y, rounding_mode="trunc"), x.div(7, rounding_mode="trunc")
    expected = torch.stack([
        x + y, x - y, x * y, quotient, x - quotient * y, seventh, x << (y & 7), x >> (y & 7), (x & y) ^ (x | ~y),
        (x >> 2) & 15, x.maximum(y), x.clamp(3, 90), x.abs(), torch.where(x < y, x * 5 + 1, y),
    ])  # fmt: skip
    out = torch.empty_like(expected)
    with emulate():
        integer_arithmetic[(512 // block,)](x, y, out, 512, block, num_warps=1)
    assert torch.equal(out, expected)


@triton.jit
def float_arithmetic(X, Y, Out, n):
    i = tl.arange(0, 256)
    x, y = tl.load(X + i, i < n), tl.load(Y + i, i < n)
    wide = x.to(tl.float32)
    results = (
        x + y, x - y, x * y, tl.maximum(x, y), tl.minimum(x, y, tl.PropagateNan.ALL), tl.where(x <= y, -x, tl.abs(y)),
        tl.div_rn(wide, y.to(tl.float32)), tl.floor(wide), tl.clamp(wide, -1.0, 2.0).to(tl.int32),
        tl.fma(wide, 0.75, y.to(tl.float32)), tl.exp(wide), tl.log(wide), tl.sqrt_rn(wide), tl.rsqrt(wide),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(Out + row * n + i, results[row], i < n)


@pytest.mark.parametrize("n", [240, 201])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_float_arithmetic(dtype, n):
    x, y = torch.randn(n).to(dtype), torch.randn(n).to(dtype)
    x[:4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
    y[3:7] = torch.tensor([torch.inf, torch.nan, 0.0, 1e-40])
    wide = x.float()
    exact = [
        x + y, x - y, x * y, x.fmax(y), x.minimum(y), torch.where(x <= y, -x, y.abs()),
        wide / y.float(), wide.floor(), wide.clamp(-1, 2).int(),
    ]  # fmt: skip
    close = [wide * 0.75 + y.float(), wide.exp(), wide.log(), wide.sqrt(), wide.rsqrt()]
    expected = torch.stack([row.to(dtype) for row in exact + close])
    out = torch.empty_like(expected)
    with emulate():
        float_arithmetic[(1,)](x, y, out, n, num_warps=1)
    torch.testing.assert_close(out[: len(exact)], expected[: len(exact)], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(out, expected, equal_nan=True)


@triton.jit
def collatz(Start, Steps):
    value, steps = tl.load(Start + tl.program_id(0)), 0
    while value != 1:
        if value % 2 == 0:
            value //= 2
        else:
            value = 3 * value + 1
        steps += 1
    tl.store(Steps + tl.program_id(0), steps)


def test_workgroups_that_loop_for_different_lengths():
    steps = torch.empty(9, dtype=torch.int32)
    with emulate() as launches:
        collatz[(9,)](torch.arange(1, 10, dtype=torch.int32), steps)
    assert steps.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]
    assert launches[0].instructions < launches[0].waves * launches[0].instructions_per_wave


@triton.jit
def histogram(Bins, Values, Sums, Largest, Tickets, Counter):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    bins, values = tl.load(Bins + i), tl.load(Values + i)
    tl.atomic_add(Sums + bins, values)
    tl.atomic_max(Largest + bins, i)
    tl.store(Tickets + tl.program_id(0), tl.atomic_add(Counter, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_atomics(dtype):
    bins, values = torch.randint(0, 16, (640,)), small_integers(640, dtype=dtype)
    sums = torch.zeros(16, dtype=dtype)
    largest, tickets, counter = (torch.zeros(size, dtype=torch.int32) for size in (16, 5, 1))
    with emulate():
        histogram[(5,)](bins, values, sums, largest, tickets, counter)
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, bins, values))
    assert torch.equal(largest, torch.zeros_like(largest).scatter_reduce(0, bins, torch.arange(640).int(), "amax"))
    assert sorted(tickets.tolist()) == [0, 1, 2, 3, 4]


@triton.jit
def add_under_a_lock(Lock, Total):
    while tl.atomic_cas(Lock, 0, 1) == 1:
        pass
    i = tl.arange(0, 256)
    tl.store(Total + i, tl.load(Total + i) + i)
    tl.debug_barrier()
    tl.atomic_xchg(Lock, 0)


@pytest.mark.parametrize("warps", [1, 4])
def test_workgroups_take_turns_at_a_lock(warps):
    lock, total = torch.zeros(1, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    with emulate():
        add_under_a_lock[(5,)](lock, total, num_warps=warps)
    assert total.tolist() == list(range(0, 5 * 256, 5))


def test_a_kernel_that_spills():
    a, b = small_integers(128, 128), small_integers(128, 128)
    c = torch.empty(128, 128)
    with emulate() as launches:
        matmul[(1,)](a, b, c, 128, 128, 32, waves_per_eu=8)
    assert launches[0].spills > 0
    assert "scratch_load" in launches[0].asm
    assert torch.equal(c, a @ b)
