"""gfx950 (MI350X, MI355X): which kernel and tile suit a shape. The rules come from counts, not from timings."""

from dataclasses import replace
from typing import Any

import triton

from mxfp4_mm.fallback import AiterPlan, aiter_can_run
from mxfp4_mm.kernels.dot_scaled import DotScaledPlan, quantize_once_plan
from mxfp4_mm.kernels.gfx950_shared_rows import SharedRowsPlan, shared_rows_plan
from mxfp4_mm.kernels.gfx950_wave_split import WaveSplitPlan, wave_split_plan
from mxfp4_mm.kernels.tiles import Gfx950Plan
from mxfp4_mm.leaderboard.configs import GFX950_PLAIN, GFX950_USE_PLAIN
from mxfp4_mm.schedule import Plan

GFX950_PLANS: tuple[type[Plan], ...] = (WaveSplitPlan, SharedRowsPlan, DotScaledPlan, AiterPlan)
GFX950_CUS = 256


def gfx950_splits(tiles: int, k: int, least_k: int) -> int:
    """As many parts of K as fill the CUs. Only a long K repays the second launch."""
    return max(1, min(GFX950_CUS // tiles, k // least_k, 16)) if k > 4096 else 1


def gfx950_plain_plan(m: int, n: int, k: int) -> Gfx950Plan:
    plan = DotScaledPlan(16, 128, 256, waves_per_eu=2)
    if m > 64 and plan.tiles(m, n) > 2 * GFX950_CUS:
        return quantize_once_plan(m, n)
    return replace(plan, split_k=gfx950_splits(plan.tiles(m, n), k, 512))


def gfx950_gluon_plan(m: int, n: int, k: int) -> Gfx950Plan:
    """The smallest tile that leaves no CU two workgroups, as a CU's time follows the bytes that it loads."""
    down = triton.cdiv(m, 16)
    if k <= 512 and down * triton.cdiv(n, 32) <= 2 * GFX950_CUS:
        return wave_split_plan(16, 32, k)
    tiles = down * triton.cdiv(n, 64)
    if (split_k := gfx950_splits(tiles, k, 1024)) > 2:
        return wave_split_plan(16, 64, k, split_k)
    plans = [
        *(wave_split_plan(16, block_n, k) for block_n in (16, 32, 64)),
        *(shared_rows_plan(16, block_n, 8, k) for block_n in (128, 256)),
        shared_rows_plan(32 if m > 16 else 16, 256, 8, k),
    ]
    # Every tile across N quantizes its rows again. With many rows and tiles, a launch that does it once costs less.
    beyond = quantize_once_plan(m, n) if m > 64 else plans[-1]
    return next((plan for plan in plans if plan.tiles(m, n) <= GFX950_CUS), beyond)


def gfx950_heuristic(m: int, n: int, k: int) -> Plan:
    if m > 256 and n > 256:
        return AiterPlan() if aiter_can_run(m, n, k) else quantize_once_plan(m, n)
    return gfx950_plain_plan(m, n, k) if GFX950_USE_PLAIN else gfx950_gluon_plan(m, n, k)


def gfx950_tiles(m: int, n: int, k: int) -> list[Gfx950Plan]:
    """The Gluon kernels' tiles that give a fair share of the CUs work, and none much more than the others."""
    plans: list[Gfx950Plan] = []
    for block_m in (16, 32) if m > 16 else (16,):
        for block_n in (16, 32, 64, 128, 256):
            split_k = gfx950_splits(triton.cdiv(m, block_m) * triton.cdiv(n, block_n), k, 512)
            if block_m * block_n <= 2048:
                plans.append(wave_split_plan(block_m, block_n, k))
                if split_k > 1:
                    plans.append(wave_split_plan(block_m, block_n, k, split_k))
            if block_n >= 64:
                plans.append(shared_rows_plan(block_m, block_n, min(8, block_n // 16), k, split_k))
    return [plan for plan in plans if GFX950_CUS // 6 <= plan.tiles(m, n) * plan.split_k <= 3 * GFX950_CUS // 2]


def gfx950_candidates(m: int, n: int, k: int) -> list[Plan]:
    """Every fair tile with both converts, then the choices that public entries disagree on, one at a time."""
    usual, plain, once = gfx950_gluon_plan(m, n, k), gfx950_plain_plan(m, n, k), quantize_once_plan(m, n)
    if entry := GFX950_PLAIN.get((m, n, k)):
        tile: dict[str, Any] = {key: value for key, value in entry.items() if key != "kernel"}
        plain = DotScaledPlan(**tile)
    tiles = [usual, plain, once, *gfx950_tiles(m, n, k)]
    plans: list[Plan] = [replace(plan, convert=convert) for plan in tiles for convert in ("f32", "bf16")]
    changes: list[dict[str, Any]] = [{"b_cache": ".cg"}, {"b_cache": ".cg", "convert": "bf16"}, {"out_cache": ""}]
    changes += [{"xcds": 8}, {"group_m": 4}] if m > usual.block_m else [{"xcds": 8}]
    if isinstance(usual, SharedRowsPlan):
        changes.append({"group_lanes": 4})
    plans += [replace(usual, **change) for change in changes]
    if m > 16:
        wide = wave_split_plan(32, 32, k) if k <= 512 else shared_rows_plan(32, 128, 4, k)
        plans += [replace(wide, mfma=32), replace(once, mfma=32)]
    if aiter_can_run(m, n, k):
        plans.append(AiterPlan())
    return list(dict.fromkeys(plans))
