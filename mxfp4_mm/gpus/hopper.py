"""Hopper (H100, H200): which kernel and tile suit a shape."""

import triton

from mxfp4_mm.kernels.hopper_lanes import HopperLanesPlan
from mxfp4_mm.kernels.hopper_wgmma import HopperWgmmaPlan
from mxfp4_mm.schedule import Plan

HOPPER_PLANS: tuple[type[Plan], ...] = (HopperLanesPlan, HopperWgmmaPlan)


def hopper_heuristic(m: int, n: int, k: int) -> Plan:
    if m <= 32 and k <= 1024:
        return HopperLanesPlan(8 if m <= 8 else 16, 32)
    if m <= 32 and n <= 4096:
        return HopperWgmmaPlan(16, fused=3, split_k=min(64, 132 // triton.cdiv(n, 64)))
    if m > 256:
        return HopperWgmmaPlan(256, 128, 1)
    return HopperWgmmaPlan(min(128, max(16, triton.next_power_of_2(m))))


def hopper_candidates(m: int, n: int, k: int) -> list[Plan]:
    return []
