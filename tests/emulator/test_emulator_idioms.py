"""What Triton's tutorials and people's entries use beyond loads, arithmetic and large MFMAs, against torch."""

import handwritten
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import driver

from mxfp4_mm.emulator import EmulatorError, OutOfBoundsError, UnsupportedError, emulate


def integers(*shape, high=4, dtype=torch.float32):
    return torch.randint(-high, high, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def cast(X, Y):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + i).to(Y.dtype.element_ty))


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_16_bit_value_to_fp8(source, narrow):
    patterns = torch.arange(2**16).to(torch.int16)
    x = patterns.view(torch.bfloat16 if source is torch.bfloat16 else torch.float16).to(source)
    y, limit = torch.empty(2**16, dtype=narrow), torch.finfo(narrow).max
    with emulate():
        cast[(64,)](x, y)
    expected = x.float().clamp(-limit, limit).to(narrow)  # Triton's casts saturate.
    assert torch.equal(y.float().isnan(), x.isnan())
    assert torch.equal(y.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])


@triton.jit
def arithmetic(X, Y, factor):
    i = tl.arange(0, 4)
    x = tl.load(X + i)
    tl.store(Y + i, x * factor)
    tl.store(Y + 4 + i, tl.div_rn(x, factor))
    tl.store(Y + 8 + i, tl.where(i < 3, x, factor))


@pytest.mark.parametrize("allowed", [False, True])
def test_allow_flush_denorm(allowed):
    x, y = torch.tensor([3.0, 2.0**-126, 2.0**-127, 1.0]), torch.empty(3, 4)
    with emulate() as launches:
        arithmetic[(1,)](x, y, 0.5, allow_flush_denorm=allowed)
    flush = ".amdhsa_float_denorm_mode_32 0" in launches[0].asm  # Triton 3.8 keeps denormals though it need not.
    assert allowed or not flush
    assert y[0].tolist() == ([1.5, 0, 0, 0.5] if flush else (x / 2).tolist())
    assert y[1].tolist() == [6, 2.0**-125, 0 if flush else 2.0**-126, 2]
    assert torch.equal(y[2, :3], x[:3])


@pytest.mark.parametrize(("mode", "expected"), [(3, 2.0**-127), (0, 0)])
def test_the_descriptor_says_whether_denormals_are_flushed(monkeypatch, mode, expected):
    monkeypatch.setattr(handwritten, "DESCRIPTOR", f"{handwritten.DESCRIPTOR}.amdhsa_float_denorm_mode_32 {mode}")
    x = torch.ones(128)
    handwritten.run("v_mov_b32 v2, 0x800000; v_mul_f32 v2, 0.5, v2; global_store_dword v1, v2, s[2:3]", x, groups=1)
    assert x.tolist() == [expected] * 128


@triton.jit
def dot(A, B, C, M: tl.constexpr, N: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 64)
    tl.store(C + m * N + n, tl.dot(tl.load(A + m * 64 + k[None, :]), tl.load(B + k[:, None] * N + n)))


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(4, 64, torch.float16), (64, 4, torch.bfloat16), (4, 64, torch.float32), (4, 64, torch.int8)],
    ids=str,
)
def test_a_dot_of_four_rows_or_columns(m, n, dtype):
    a, b, c = integers(m, 64, dtype=dtype), integers(64, n, dtype=dtype), torch.empty(m, n)
    with emulate() as launches:
        dot[(1,)](a, b, c, m, n)
    assert "_4x4x" in launches[0].asm
    assert torch.equal(c, a.float() @ b.float())


@triton.jit
def histogram(X, Counts):
    row = tl.program_id(0)
    tl.store(Counts + row * 64 + tl.arange(0, 64), tl.histogram(tl.load(X + row * 1024 + tl.arange(0, 1024)), 64))


def test_histogram():
    x, counts = integers(2, 1024, high=32, dtype=torch.int32) + 32, torch.empty(2, 64, dtype=torch.int32)
    with emulate() as launches:
        histogram[(2,)](x, counts)
    assert "ds_add_u32" in launches[0].asm
    assert counts.tolist() == [row.bincount(minlength=64).tolist() for row in x]


@triton.jit
def wide_atomics(X, Sums, Largest, Word, Old):
    i = tl.arange(0, 256)
    x = tl.load(X + tl.program_id(0) * 256 + i)
    tl.atomic_add(Sums + i % 4, x)
    tl.atomic_max(Largest + i, x)
    mine = (tl.program_id(0) + 1).to(tl.int64) << 40
    tl.store(Old + tl.program_id(0), tl.atomic_cas(Word, mine - (1 << 40), mine))


def test_64_bit_atomics():
    x, sums, largest = integers(3, 256, high=2**50, dtype=torch.int64), torch.zeros(4).long(), torch.zeros(256).long()
    word, old = torch.zeros(1).long(), torch.empty(3).long()
    with emulate():
        wide_atomics[(3,)](x, sums, largest, word, old)
    assert torch.equal(sums, x.view(-1, 4).sum(0))
    assert torch.equal(largest, x.amax(0).clamp(min=0))
    assert [*old.tolist(), word.item()] == [each << 40 for each in range(4)]


@triton.jit
def add_into(X, Y, n):
    i = tl.arange(0, 64)
    tl.atomic_add(Y + i, tl.load(X + i, i < n), i < n)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("start", [0, 1])
def test_16_bit_atomics_on_an_odd_length(dtype, start):
    x, storage = integers(40, dtype=dtype), torch.full((40,), 7, dtype=dtype)
    expected = storage.clone()
    expected[start : start + 33] += 2 * x[:33]
    with emulate():
        add_into[(2,)](x, storage[start : start + 33], 33)
        assert torch.equal(storage, expected)
        with pytest.raises(OutOfBoundsError, match=r"`Y\[33\]`"):
            add_into[(2,)](torch.ones_like(x), storage[start : start + 33], 34)


@triton.jit
def grouped_copy(Sources, Targets, Sizes):
    group, i = tl.program_id(0), tl.arange(0, 128)
    source = tl.load(Sources + group).to(tl.pointer_type(tl.float32))
    target = tl.load(Targets + group).to(tl.pointer_type(tl.float32))
    mask = i < tl.load(Sizes + group)
    tl.store(target + i, tl.load(source + i, mask), mask)


def test_tables_of_pointers():
    sources, targets = [integers(100), integers(3, 20)[1:]], [torch.empty(100), torch.empty(2, 20)]
    tables = [torch.tensor([each.data_ptr() for each in tensors]) for tensors in (sources, targets)]
    with emulate():
        grouped_copy[(2,)](*tables, torch.tensor([100, 40]))
        assert all(map(torch.equal, sources, targets))
        with pytest.raises(OutOfBoundsError, match=r"(?s)at byte 400 of `\*0x.*program \(0, 0, 0\), wave 1, lane 36"):
            grouped_copy[(2,)](*tables, torch.tensor([101, 40]))
        with pytest.raises(OutOfBoundsError, match="read at 0x0, which is in no tensor"):
            grouped_copy[(2,)](tables[0] * 0, tables[1], torch.tensor([100, 40]))


class Wrapper:
    def __init__(self, tensor, keep):
        self.dtype, self.address, self.tensor = tensor.dtype, tensor.data_ptr(), tensor if keep else None

    def data_ptr(self):
        return self.address


@pytest.mark.parametrize("keep", [True, False], ids=["of a tensor", "of an address"])
def test_a_wrapper_with_a_data_ptr(keep):
    x, y = integers(1024), torch.empty(1024)
    with emulate():
        cast[(1,)](Wrapper(x, keep), Wrapper(y, keep))
        assert torch.equal(x, y)
        with pytest.raises(OutOfBoundsError, match="`X`" if keep else None):
            cast[(2,)](Wrapper(x, keep), Wrapper(y, keep))


def test_what_sizes_a_persistent_grid():
    x = torch.empty(1024)
    with emulate() as launches:
        properties = driver.active.utils.get_device_properties(driver.active.get_active_torch_device().index)
        compiled = cast[(1,)](x, x)
    assert launches[0].vgprs <= compiled.n_regs < launches[0].vgprs + 8
    assert compiled.n_spills == 0
    assert properties["max_threads_per_sm"] // properties["warpSize"] == 32
    assert 2 * properties["max_num_regs"] // properties["warpSize"] == 4 * 512


def test_code_that_names_the_gpu():
    with emulate(as_cuda=True), torch.cuda.device(torch.cuda.current_device()):
        x, y = integers(1024).cuda(), torch.empty(1024, device="cuda")
        others = x.to("cuda:0"), x.to(device=torch.device("cuda", 0)), torch.tensor([1], device=0)
        assert all(each.is_cuda and each.device == torch.device("cuda") for each in (x, y, *others))
        assert torch.cuda.get_device_properties("cuda").multi_processor_count == 256
        cast[(1,)](x, y)
        torch.cuda.synchronize()
    assert torch.equal(x, y) and not y.is_cuda


@triton.jit
def fill(Y, BLOCK: tl.constexpr):
    tl.store(Y + tl.arange(0, BLOCK), BLOCK)


def test_every_configuration():
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=[])(fill)
    y = torch.zeros(128)
    with emulate():
        tuned[(1,)](y[:64])
    with emulate(every_config=True) as launches:
        tuned[(1,)](y)
        assert len(launches) == 3 and y.tolist() == [64] * 64 + [128] * 64
        with pytest.raises(OutOfBoundsError):
            tuned[(1,)](y[:64])
    assert not tuned.cache


@triton.jit(noinline=True)
def store_product(Y, x, y):
    tl.store(Y, x * y)


@triton.jit
def calls(X, Y):
    i = tl.program_id(0)
    for turn in range(2):
        store_product(Y + 2 * i + turn, tl.load(X + i), turn + 2.0)


def test_a_function_that_is_not_inlined():
    x, y = integers(3), torch.empty(3, 2)
    with emulate() as launches:
        calls[(3,)](x, y)
    assert "s_swappc" in launches[0].asm
    assert torch.equal(y, x[:, None] * torch.tensor([2, 3]))


@triton.jit
def debugging(X, PRINT: tl.constexpr):
    x = tl.load(X + tl.program_id(0))
    if PRINT:
        tl.device_print("x", x)
    else:
        tl.device_assert(x > 0, "positive")


def test_device_print_is_refused_by_name():
    with emulate(), pytest.raises(UnsupportedError, match=r"calls tl\.device_print"):
        debugging[(1,)](torch.ones(1), True)


def test_device_assert():
    with emulate():
        debugging[(3,)](torch.ones(3), False, debug=True)
        with pytest.raises(EmulatorError, match=r"(?s)device_assert fail.*\"positive\".*program \(1, 0, 0\)"):
            debugging[(3,)](torch.tensor([1.0, -1, 1]), False, debug=True)


@tl.core.extern
def dispatch_id(_semantic=None):
    intrinsic = {(): ("llvm.amdgcn.dispatch.id", tl.int64)}
    return tl.core.extern_elementwise("", "", [], intrinsic, is_pure=True, _semantic=_semantic)


@triton.jit
def stamps(Out):
    out = Out + 3 * tl.program_id(0)
    tl.store(out, dispatch_id())
    clock = tl.inline_asm_elementwise(
        "s_setprio 1\ns_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, False, 1
    )
    tl.store(out + 1, clock)
    tl.store(out + 2, tl.inline_asm_elementwise("s_getreg_b32 $0, hwreg(HW_REG_XCC_ID)", "=s", [], tl.int32, False, 1))


def test_what_tells_launches_and_workgroups_apart():
    out = torch.empty(2, 10, 3, dtype=torch.int64)
    with emulate():
        for each in out:
            stamps[(10,)](each)
    dispatches, clocks, xcds = out.unbind(2)
    assert (dispatches - dispatches[0, 0]).tolist() == [[0] * 10, [1] * 10]
    assert clocks.flatten().diff().min() > 0
    assert xcds.tolist() == [[0, 1, 2, 3, 4, 5, 6, 7, 0, 1]] * 2
