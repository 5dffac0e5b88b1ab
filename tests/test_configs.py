"""The entries of configs.py: those that it holds, and those that someone may type into it."""

import pytest

from mxfp4_mm.leaderboard.configs import PINNED
from mxfp4_mm.plan import choose_plan, plan_from_entry

SHAPE = (20, 272, 1088)
TILE = {"block_m": 16, "block_n": 32, "block_k": 512}


def test_every_pinned_entry_is_chosen_on_its_gpu():
    for arch, table in PINNED.items():
        for shape, entry in table.items():
            assert choose_plan(arch, *shape) == plan_from_entry(entry)


@pytest.mark.parametrize("arch", ["gfx950", "sm90", "sm80"])
def test_any_gpu_may_pin_the_portable_kernel(monkeypatch, arch):
    entry = {"kernel": "portable", **TILE}
    monkeypatch.setitem(PINNED, arch, {SHAPE: entry})
    assert choose_plan(arch, *SHAPE).entry() == entry


@pytest.mark.parametrize(
    ("arch", "entry", "message"),
    [
        ("gfx950", "wave_split", "must be a dict"),
        ("gfx950", {}, "whose 'kernel' is"),
        ("gfx950", {"kernel": "hopper_lanes", "block_m": 16, "block_n": 32}, "this GPU runs: wave_split"),
        ("sm90", {"kernel": "wave_split", **TILE}, "this GPU runs: hopper_"),
        ("sm80", {"kernel": "dot_scaled", **TILE}, "this GPU runs: portable$"),
        ("gfx950", {"kernel": "wave_split", **TILE, "num_warps": 4}, "has no 'num_warps', only .*, warps,"),
        ("gfx950", {"kernel": "wave_split", "block_m": 16}, "needs block_n, block_k$"),
        ("gfx950", {"kernel": "wave_split", **TILE, "block_k": "512"}, "'block_k' of the wave_split kernel must be"),
    ],
)
def test_a_bad_entry_is_named(monkeypatch, arch, entry, message):
    monkeypatch.setitem(PINNED, arch, {SHAPE: entry})
    with pytest.raises(ValueError, match=rf"configs\.py has the entry .*{message}"):
        choose_plan(arch, *SHAPE)
