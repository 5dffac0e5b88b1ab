"""The estimate, on programs that strain one resource, whose time follows from that resource's figure."""

import pytest
import torch
from handwritten import run

from mxfp4_mm.emulator import estimate_call
from mxfp4_mm.emulator.timing import workload
from mxfp4_mm.emulator.timing.machine import CYCLES_PER_US, MI355X

WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"
# Each step, a workgroup's two waves read the 2 KB after those of the step before.
START = "v_lshlrev_b32 v2, 4, v0"
LOAD = "global_load_dwordx4 v[4:7], v2, s[2:3]"
NEXT = "v_add_u32 v2, 0x800, v2"


def repeat(body, times, start=START, groups=1, size=2**20):
    loop = f"s_mov_b32 s6, {times}; loop: {body}; s_sub_u32 s6, s6, 1; s_cmp_eq_u32 s6, 0; s_cbranch_scc0 loop"
    return run(f"{start}; {loop}; {WAIT}", torch.zeros(size, dtype=torch.uint8), groups)


def cycles(report):
    return report.kernel_us * CYCLES_PER_US


def test_a_wave_issues_once_in_four_cycles_and_waits_for_a_result():
    independent = repeat("v_mov_b32 v4, v0; v_mov_b32 v5, v0; " * 10 + "s_nop 0", 100)
    dependent = repeat("v_mov_b32 v4, v5; v_mov_b32 v5, v4; " * 10 + "s_nop 0", 100)
    assert cycles(independent) == pytest.approx(100 * 24 * 4, rel=0.01)
    assert cycles(dependent) - cycles(independent) == 100 * 19 * 4
    assert independent.bound == "issue"


def test_each_dependent_load_costs_the_latency_of_where_its_line_is():
    fresh, again = repeat(f"{LOAD}; {WAIT}; {NEXT}", 50), repeat(f"{LOAD}; {WAIT}", 50)
    past_l1 = repeat(f"{LOAD} nt; {WAIT}", 50)
    assert cycles(fresh) == pytest.approx(50 * MI355X.memory_latency, rel=0.05)
    assert cycles(again) < cycles(past_l1) < cycles(fresh) / 4
    assert cycles(repeat(f"{LOAD} sc0 sc1; {WAIT}", 50)) == pytest.approx(cycles(fresh), rel=0.01)
    assert fresh.bound == "latency"


def test_independent_loads_are_limited_by_the_bytes_in_flight():
    report = repeat(f"{LOAD}; {NEXT}", 512)
    assert cycles(report) == pytest.approx(2**20 / MI355X.bytes_in_flight * MI355X.memory_latency, rel=0.06)
    assert report.bound in ("bytes in flight", "latency")


def test_the_whole_chip_reads_no_faster_than_its_memory():
    own_part = f"{START}; s_lshl_b32 s7, s4, 18; v_add_u32 v2, s7, v2"
    apart = repeat(f"{LOAD}; {NEXT}", 128, own_part, groups=256, size=2**26)
    assert 1 < cycles(apart) / (2**26 / MI355X.memory_rate) < 1.2
    assert apart.bound == "bandwidth"
    assert cycles(repeat(f"{LOAD}; {NEXT}", 128, groups=256)) < 0.6 * cycles(apart)


def test_scattered_hits_are_bound_by_l1():
    report = repeat("global_load_dword v4, v2, s[2:3]", 200, "v_lshlrev_b32 v2, 7, v0")
    assert cycles(report) == pytest.approx(report.l1_accesses * MI355X.l1_access, rel=0.1)
    assert report.bound == "L1"


def test_conflicts_make_lds_the_bound():
    report = repeat("; ".join(["ds_read_b64 v[4:5], v2"] * 8), 200, "v_and_b32 v2, 3, v0; v_lshlrev_b32 v2, 8, v2")
    assert cycles(report) == pytest.approx(2 * 200 * 8 * 8, rel=0.02)
    assert report.bound == "LDS"


def test_the_matrix_rate_falls_when_every_cu_multiplies():
    body = "; ".join(["v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[4:7], v[4:7], a[0:3] cbsz:4 blgp:4"] * 4)
    alone, together = (repeat(body, 200, groups=groups) for groups in (1, 256))
    assert cycles(alone) == pytest.approx(800 * 16, rel=0.01)
    assert cycles(together) == pytest.approx(800 * 4 * MI355X.loaded_matrix_pass + 31 * MI355X.dispatch, rel=0.01)
    assert alone.bound == "MFMA"


def test_a_barrier_holds_a_wave_until_the_other_arrives():
    def slow_if_wave_is(wave):
        return f"s_cmp_eq_u32 s5, {wave}; s_cbranch_scc0 past{wave}; {'s_nop 15; ' * 10}past{wave}: s_nop 0"

    free, in_turn = (
        repeat(f"{slow_if_wave_is(0)}; {b}; {slow_if_wave_is(1)}; {b}", 20) for b in ("s_nop 0", "s_barrier")
    )
    assert cycles(in_turn) - cycles(free) == 20 * 10 * 16 * 4


def test_only_a_store_that_is_written_through_waits_for_memory():
    cached, through = (repeat(f"global_store_dword v1, v0, s[2:3] {policy}; {WAIT}", 20) for policy in ("", "sc0 sc1"))
    assert cycles(through) - cycles(cached) == pytest.approx(20 * (MI355X.memory_latency - MI355X.l2_latency))


def test_the_slowest_workgroup_sets_the_time():
    only_group_1 = f"{START}; s_cmp_eq_u32 s4, 1; s_cbranch_scc1 stay; s_endpgm; stay: s_nop 0"
    assert cycles(repeat("s_nop 15", 100, only_group_1, groups=3)) == pytest.approx(100 * 19 * 4, rel=0.01)


def test_workgroups_that_do_not_fit_at_once_take_another_round():
    one, two = (cycles(run("s_nop 0", groups=groups)) for groups in (16 * 256, 32 * 256))
    assert two == 2 * one


def reading(groups, part="s_mov_b32 s7, s4"):
    """Each workgroup reads the part of 256 KB that s7 numbers."""
    start = f"{START}; {part}; s_lshl_b32 s7, s7, 18; v_add_u32 v2, s7, v2"
    return cycles(repeat(f"{LOAD}; {NEXT}", 128, start, groups, size=2**27))


def test_a_round_is_priced_by_what_the_chip_does_in_it(monkeypatch):
    monkeypatch.setattr(workload, "resident_groups", lambda *_: 1)
    alone, full = reading(1), reading(256)
    assert alone < 0.8 * full
    head_start = 31 * MI355X.dispatch  # Of the CU that gets a second workgroup, over the last of its XCD.
    assert reading(257) == pytest.approx(full - head_start + alone, rel=0.01)
    assert reading(512) == pytest.approx(2 * full, rel=0.01)
    first_round_shares = "s_max_u32 s7, s4, 255"
    assert reading(512, first_round_shares) == pytest.approx(reading(256, first_round_shares) + full, rel=0.01)


def test_a_call_pays_the_harness_once_and_never_beats_an_empty_kernel():
    empty, slow = run("s_nop 0"), repeat("s_nop 15", 200)
    assert (empty.estimated_us, empty.bound) == (MI355X.empty_call_us, "launch")
    assert run("s_nop 0", groups=0).estimated_us == MI355X.empty_call_us
    kernel_us = cycles(slow) / CYCLES_PER_US
    assert slow.estimated_us == estimate_call([slow]) == pytest.approx(MI355X.call_us + kernel_us)
    assert estimate_call([slow, slow]) == pytest.approx(slow.estimated_us + MI355X.next_launch_us + kernel_us)
    with pytest.raises(ValueError, match="`launches` is empty"):
        estimate_call([])
