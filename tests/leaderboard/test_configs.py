"""Pinned entries: those that the backends hold, and those that someone may type."""

import pytest

from mxfp4_mm.backends import backend_for
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES
from mxfp4_mm.runtime.problem import Gpu, Problem

SHAPE = (20, 272, 1088)
TILE = {"block_m": 16, "block_n": 64, "block_k": 512}


def test_every_pinned_entry_is_chosen_on_its_gpu_and_on_no_other():
    for arch in ("gfx950", "sm90"):
        backend = backend_for(arch)
        assert backend.pins.keys() >= RANKED_SHAPES.keys()
        for shape, entry in backend.pins.items():
            problem = Problem(*shape, Gpu(arch, 128))
            assert backend.choose(problem) == backend.plan_from_entry(entry)
            assert backend_for("portable").choose(problem).kernel in ("portable", "expanded")


@pytest.mark.parametrize(
    ("arch", "entry", "message"),
    [
        ("gfx950", "shared_rows", "must be a dict"),
        ("gfx950", {}, "whose 'kernel' is"),
        ("gfx950", {"kernel": "hopper_lanes", "block_m": 16, "block_n": 32}, "this GPU runs: shared_rows"),
        ("sm90", {"kernel": "shared_rows", **TILE}, "this GPU runs: hopper_"),
        ("sm80", {"kernel": "dot_scaled", **TILE}, "this GPU runs: mma, expanded$"),
        ("gfx950", {"kernel": "shared_rows", **TILE, "num_warps": 4}, "has no 'num_warps', only .*, warps,"),
        ("gfx950", {"kernel": "shared_rows", "block_m": 16}, "needs block_n, block_k$"),
        ("gfx950", {"kernel": "shared_rows", **TILE, "block_k": "512"}, "'block_k' of the shared_rows kernel must be"),
    ],
)
def test_a_bad_entry_is_named(arch, entry, message):
    backend = backend_for(arch)._replace(pins={SHAPE: entry})
    with pytest.raises(ValueError, match=f"the entry .* is pinned, but .*{message}"):
        backend.choose(Problem(*SHAPE, Gpu(arch, 128)))
