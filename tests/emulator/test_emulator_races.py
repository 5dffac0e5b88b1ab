"""Races through global memory, each beside its repaired twin."""

import pytest
import torch
import triton
import triton.language as tl
from handwritten import run
from packaging.version import Version

from mxfp4_mm.emulator import DeadlockError, MemoryRaceError, emulate, launch
from mxfp4_mm.emulator.orders import ORDERS

needs_bare_releases = pytest.mark.skipif(
    Version(triton.__version__) >= Version("3.9"), reason="Triton adds the barrier"
)


def integers(*shape):
    return torch.randint(1, 100, shape, generator=torch.Generator().manual_seed(0)).float()


def counters(count):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def split_sum(X, Partials, Count, Out, SEM: tl.constexpr, BARRIER: tl.constexpr):
    split, i = tl.program_id(0), tl.arange(0, 256)
    tl.store(Partials + split * 256 + i, tl.load(X + split * 256 + i))
    if BARRIER:
        tl.debug_barrier()
    if split == 0 if SEM == "" else tl.atomic_add(Count, 1, sem=SEM) == 3:
        total = tl.zeros((256,), tl.float32)
        for each in tl.static_range(4):
            total += tl.load(Partials + each * 256 + i)
        tl.store(Out + i, total)
        tl.store(Count, 0)


def run_split_sum(sem, order, barrier=True):
    x, count, out = integers(4, 256), counters(1), torch.empty(256)
    with emulate(order=order):
        split_sum[(4,)](x, torch.empty(4, 256), count, out, sem, barrier)
    assert torch.equal(out, x.sum(0))
    assert not count.any()


@pytest.mark.parametrize("order", ORDERS)
def test_split_k_behind_an_acquire_and_a_release(order):
    run_split_sum("acq_rel", order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("sem", "barrier", "report"),
    [
        ("", True, "nothing orders the two"),
        ("relaxed", True, "still be in its XCD's L2"),
        ("acquire", True, "still be in its XCD's L2"),
        ("release", True, "stale line"),
        pytest.param("acq_rel", False, "without waiting for it at a barrier", marks=needs_bare_releases),
    ],
)
def test_split_k_with_less(sem, barrier, report, order):
    with pytest.raises(MemoryRaceError, match=rf"`Partials\[\d, \d+\]`.*{report}"):
        run_split_sum(sem, order, barrier)


def test_the_error_names_both_lines_both_threads_and_the_element():
    report = (
        r"(?s)`Partials\[1, 0\]` is written by one thread and read by another.*"
        r"races.py:\d+: total \+= tl.load.*in program \(0, 0, 0\), wave 0, lane 0.*"
        r"races.py:\d+: tl.store\(Partials.*in program \(1, 0, 0\), wave 0, lane 0"
    )
    with pytest.raises(MemoryRaceError, match=report):
        run_split_sum("", "ascending")


@triton.jit
def tiles(Out, columns, limit, value, MODIFIER: tl.constexpr):
    row, column = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64)
    offsets = row * columns + column
    mask = (column < limit) & (offsets < tl.num_programs(1) * columns)
    tl.store(Out + offsets, value * (row + 1.0), mask, cache_modifier=MODIFIER)


@pytest.mark.parametrize("modifier", ["", ".wt"])
def test_a_missing_column_mask(modifier):
    out = torch.empty(3, 100)
    with emulate():
        tiles[(2, 3)](out, 100, 100, 1.0, modifier)
        assert torch.equal(out, torch.arange(1.0, 4)[:, None].expand(3, 100))
        tiles[(2, 3)](out, 100, 1000, 0.0, modifier)  # Two writes of one value.
        with pytest.raises(MemoryRaceError, match=r"(?s)`Out\[1, 0\]` is written.*\(0, 1, 0\).*\(1, 0, 0\).*lane 36"):
            tiles[(2, 3)](out, 100, 1000, 1.0, modifier)


def test_a_race_between_batches(monkeypatch):
    monkeypatch.setattr(launch, "WAVES_PER_BATCH", 4)
    with emulate(), pytest.raises(MemoryRaceError):
        tiles[(2, 3)](torch.empty(3, 100), 100, 1000, 1.0, "")


@triton.jit
def accumulate(X, Out, HOW: tl.constexpr):
    i = tl.arange(0, 256)
    x = tl.load(X + tl.program_id(0) * 256 + i)
    if HOW == "zeroed here" and tl.program_id(0) == 0:
        tl.store(Out + i, 0.0, cache_modifier=".wt")
    if HOW == "plain":
        tl.store(Out + i, tl.load(Out + i) + x)
    elif HOW == "coherent":
        tl.store(Out + i, tl.load(Out + i, cache_modifier=".cv") + x, cache_modifier=".wt")
    else:
        tl.atomic_add(Out + i, x, sem="relaxed")


@pytest.mark.parametrize("how", ["plain", "coherent", "zeroed here"])
def test_adding_into_one_output(how):
    x, out = torch.ones(3, 256), torch.zeros(256)
    with emulate():
        accumulate[(3,)](x, out, "atomic")
        assert torch.equal(out, x.sum(0))
        with pytest.raises(MemoryRaceError, match=r"`Out\[\d+\]`"):
            accumulate[(3,)](x, out, how)


@triton.jit
def reverse(X, Scratch, Out, BARRIER: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(Scratch + i, tl.load(X + i))
    if BARRIER:
        tl.debug_barrier()
    tl.store(Out + i, tl.load(Scratch + 255 - i))


def test_scratch_read_by_another_wave():
    x, out = integers(256), torch.empty(256)
    with emulate():
        reverse[(1,)](x, torch.empty(256), out, True)
        assert torch.equal(out, x.flip(0))
        reverse[(3,)](x, torch.empty(256), out, True)  # Each reads what it wrote itself, and all write the same.
        with pytest.raises(MemoryRaceError, match=r"(?s)`Scratch\[0\]`.*no barrier.*wave 3, lane 63.*wave 0, lane 0"):
            reverse[(1,)](x, torch.empty(256), out, False)


@triton.jit
def scale(X, Y, Divisor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, tl.load(X + i) / tl.load(Divisor + i * 0))


@pytest.mark.parametrize("block", [16, 256])
def test_one_tensor_under_two_names(block):
    x, two = integers(2 * block + 1), torch.tensor([2.0])
    with emulate():
        scale[(2,)](x, x, two, block)  # At 16 elements every wave loads them all, and one stores.
        assert torch.equal(x[:-1], integers(2 * block + 1)[:-1] / 2)
        with pytest.raises(MemoryRaceError, match=r"`X\[\d+\]` is read by one thread and written as `Y\[\d+\]`"):
            scale[(2,)](x, x[1:], two, block)


def test_in_place_by_an_element_that_another_wave_overwrites():
    x = integers(256)
    with emulate(), pytest.raises(MemoryRaceError, match=r"`Divisor\[0\]`.*no barrier"):
        scale[(1,)](x, x, x[:1], 256)


def test_two_lanes_of_one_store():
    program = "v_and_b32 v4, 0x1f8, v1; global_store_dword v4, @, s[2:3]"
    run(program.replace("@", "v4"))
    with pytest.raises(MemoryRaceError, match=r"(?s)two lanes of one store.*lane 1.*lane 0"):
        run(program.replace("@", "v0"))


@triton.jit
def locked_sum(X, Locks, Out, LOCKS: tl.constexpr, SEM: tl.constexpr, UNLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, 256)
    lock, out = Locks + row % LOCKS, Out + row % LOCKS * 256 + i
    x = tl.load(X + row * 256 + i)
    while tl.atomic_cas(lock, 0, 1, sem=SEM) == 1:
        pass
    if tl.load(lock + LOCKS) == 0:
        tl.atomic_xchg(lock + LOCKS, 1)
    else:
        x += tl.load(out)
    tl.store(out, x)
    tl.debug_barrier()
    if UNLOCK:
        tl.atomic_xchg(lock, 0, sem=SEM)


@pytest.mark.parametrize("order", ORDERS)
def test_locks(order):
    x, out = integers(6, 2, 256), torch.empty(2, 256)
    with emulate(order=order):
        locked_sum[(12,)](x, counters(4), out, 2, "acq_rel", True)
        assert torch.equal(out, x.sum(0))
        with pytest.raises(MemoryRaceError):
            locked_sum[(12,)](x, counters(4), out, 2, "relaxed", True)


@pytest.mark.parametrize("order", ["ascending", "shuffled"])
def test_a_lock_that_is_never_released(order):
    report = r"(?s)still running \(2\) waits in a loop.*tl.atomic_cas.*in program"
    with emulate(order=order), pytest.raises(DeadlockError, match=report):
        locked_sum[(3,)](integers(3, 256), counters(4), torch.empty(2, 256), 1, "acq_rel", False)


# Each of the 2 * groups waves counts itself in with its first lane, then waits for the others.
GRID_BARRIER = """
    s_mov_b64 exec, 1; v_mov_b32 v2, 0; v_mov_b32 v3, 1; global_atomic_add v2, v3, s[2:3]
    again: global_load_dword v4, v2, s[2:3] {}; s_waitcnt vmcnt(0); v_cmp_gt_u32 vcc, {}, v4; s_cbranch_vccnz again
"""


@pytest.mark.parametrize("order", ORDERS)
def test_waiting_for_workgroups_that_have_not_started(monkeypatch, order):
    monkeypatch.setattr(launch, "WAVES_PER_BATCH", 4)
    count = counters(1)
    assert run(GRID_BARRIER.format("sc1", 14), count, 7, order).workgroups == 7
    assert count.item() == 14
    with pytest.raises(MemoryRaceError, match=r"nothing orders|no barrier"):
        run(GRID_BARRIER.format("", 14), counters(1), 7, order)


def test_waiting_for_more_workgroups_than_the_card_holds(monkeypatch):
    monkeypatch.setattr(launch, "WAVES_PER_BATCH", 4)
    monkeypatch.setattr(launch, "CUS", 1)
    run(GRID_BARRIER.format("sc1", 32), counters(1), 16)
    with pytest.raises(DeadlockError, match="no room to start the rest"):
        run(GRID_BARRIER.format("sc1", 34), counters(1), 17)


@triton.jit
def take_tickets(Count, Tickets):
    tl.store(Tickets + tl.program_id(0), tl.atomic_add(Count, 1, sem="relaxed"))


def test_the_orders(monkeypatch):
    def tickets(order, seed=0):
        taken = counters(12)
        with emulate(order=order, seed=seed):
            take_tickets[(12,)](counters(1), taken)
        return taken.tolist()

    monkeypatch.setattr(launch, "WAVES_PER_BATCH", 16)
    assert tickets("ascending") == tickets("descending")[::-1] == sorted(tickets("shuffled")) == list(range(12))
    assert tickets("shuffled", 1) == tickets("shuffled", 1) != tickets("shuffled", 2)


@pytest.mark.parametrize(
    ("options", "report"), [({"order": "random"}, "order must be"), ({"seed": -1}, "seed must be")]
)
def test_bad_options(options, report):
    with pytest.raises(ValueError, match=report), emulate(**options):
        pass
