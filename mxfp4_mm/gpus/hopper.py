"""Hopper (H100, H200): which kernel and tile suit a shape."""

from mxfp4_mm.gpus.portable import portable_candidates, portable_heuristic
from mxfp4_mm.schedule import Plan

HOPPER_PLANS: tuple[type[Plan], ...] = ()


def hopper_heuristic(m: int, n: int, k: int) -> Plan:
    return portable_heuristic(m, n, k)


def hopper_candidates(m: int, n: int, k: int) -> list[Plan]:
    return portable_candidates(m, n, k)
