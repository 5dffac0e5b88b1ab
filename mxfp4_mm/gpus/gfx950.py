"""gfx950 (MI350X, MI355X): which kernel and tile suit a shape."""

import triton

from mxfp4_mm.kernels.dot_scaled import DotScaledPlan, PortablePlan
from mxfp4_mm.schedule import Plan

GFX950_PLANS: tuple[type[Plan], ...] = (DotScaledPlan, PortablePlan)


def gfx950_heuristic(m: int, n: int, k: int) -> Plan:
    if m > 256:
        return DotScaledPlan(128, 128, 256, quantize_once=True)
    tiles = triton.cdiv(m, 16) * triton.cdiv(n, 128)
    return DotScaledPlan(16, 128, 256, split_k=max(1, min(256 // tiles, 16)) if k > 2048 else 1)


def gfx950_candidates(m: int, n: int, k: int) -> list[Plan]:
    return [gfx950_heuristic(m, n, k)]
