"""What workgroups have in common is held once. That must never show in a result."""

import pytest
import torch
from handwritten import run

from mxfp4_mm.emulator import OutOfBoundsError, launch

WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"
OWN_WORD = "v_lshl_add_u32 v2, s4, 9, v1"
STORE = f"{WAIT}; {OWN_WORD}; global_store_dword v2, v4, s[2:3]"


def words(program, groups):
    tensor = torch.zeros(groups, 128, dtype=torch.int32)
    run(program, tensor, groups)
    assert (tensor == tensor[:, :1]).all()
    return tensor[:, 0].tolist()


def test_a_tensor_of_zeros_is_read_afresh_once_it_is_written():
    add_one = f"{OWN_WORD}; global_load_dword v4, v2, s[2:3]; {WAIT}; v_add_u32 v4, 1, v4; {STORE}"
    assert words(f"{add_one}; {add_one}", 3) == [2, 2, 2]


def test_one_word_among_zeros_is_read():
    tensor = torch.zeros(3, 128, dtype=torch.int32)
    tensor[2, 127] = 1 << 24
    run(f"{OWN_WORD}; global_load_dword v4, v2, s[2:3]; {WAIT}; v_add_u32 v4, 1, v4; {STORE}", tensor)
    assert tensor.sum() == 3 * 128 + (1 << 24)


def test_the_bounds_of_zeros_hold_in_a_larger_batch(monkeypatch):
    monkeypatch.setattr(launch, "WAVES_PER_BATCH", 4)
    load = f"{OWN_WORD}; global_load_dword v4, v2, s[2:3]; {WAIT}"
    assert run(load, torch.zeros(40 * 128), groups=40).instructions == 80 * run(load, groups=1).instructions_per_wave
    with pytest.raises(OutOfBoundsError, match="read at byte 20476"):
        run(load, torch.zeros(40 * 128 - 1), groups=40)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("s_cmp_eq_u32 s4, 1; s_cbranch_scc0 past; ds_write_b32 v1, v5; past: s_nop 0", [7, 9, 7]),
        ("s_cmp_eq_u32 s4, 1; s_cbranch_scc1 past; ds_write_b32 v1, v5; past: s_nop 0", [9, 7, 9]),
        ("v_mov_b32 v5, s4; ds_write_b32 v1, v5", [0, 1, 2]),
        ("ds_add_u32 v1, v5", [16, 16, 16]),
    ],
)
def test_a_workgroup_reads_its_own_lds(change, expected):
    start = "v_mov_b32 v4, 7; v_mov_b32 v5, 9; ds_write_b32 v1, v4"
    assert words(f"{start}; {change}; ds_read_b32 v4, v1; {STORE}", 3) == expected
