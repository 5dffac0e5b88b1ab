"""Any GPU without a kernel of its own: which tile of the portable kernel suits a shape."""

from dataclasses import replace

import triton

from mxfp4_mm.kernels.dot_scaled import PortablePlan
from mxfp4_mm.schedule import Plan

PORTABLE_PLANS: tuple[type[Plan], ...] = (PortablePlan,)


def portable_heuristic(m: int, n: int, k: int) -> PortablePlan:
    if m > 32:
        return PortablePlan(64, 128, 256, warps=8)
    block_m = 16 if m <= 16 else 32
    # Split K until there are workgroups for a hundred or so processors, but leave each two steps to overlap.
    split_k = max(1, min(256 // triton.cdiv(n, 64), k // 512, 8))
    return PortablePlan(block_m, 64, 256, split_k=split_k)


def portable_candidates(m: int, n: int, k: int) -> list[Plan]:
    usual = portable_heuristic(m, n, k)
    return [
        replace(usual, block_n=block_n, warps=warps, split_k=split_k, stages=stages)
        for block_n, warps in ((32, 4), (64, 4), (128, 8))
        for split_k in sorted({1, usual.split_k})
        for stages in (1, 2)
    ]
