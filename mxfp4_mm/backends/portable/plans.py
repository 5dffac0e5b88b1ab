"""Any GPU without a kernel of its own: which tile of the portable kernel suits a shape."""

from dataclasses import dataclass, replace

import torch

from mxfp4_mm.backends.common.expanded import ExpandedPlan, expanded_plan
from mxfp4_mm.backends.common.experts_gemm import grouped_schedule, rows_per_weight
from mxfp4_mm.backends.common.experts_schedule import experts_schedule
from mxfp4_mm.backends.common.plain_gemm import PlainPlan, plain_gemm
from mxfp4_mm.backends.common.rounding import rounding_schedule
from mxfp4_mm.backends.portable.dot import decoded_dot
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, Schedule, as_constexpr


@dataclass(frozen=True)
class PortablePlan(PlainPlan):
    """The plain GEMM in bfloat16. With 4 or 8 bits, or a rotation, a first launch prepares A."""

    kernel = "portable"
    depths = (128, 256)
    xcds, b_cache, out_cache = 1, "", ""

    def prepare(self, problem: Problem) -> Schedule:
        a, before = "a", Schedule(())
        if problem.activation_bits != 16:
            a, before, problem = "a_rounded", rounding_schedule(problem), problem._replace(strides=None)
        if problem.rotation and problem.activation_bits == 16:
            a, before, problem = "a_rounded", rounding_schedule(problem, problem.dtype), problem._replace(strides=None)
        inputs, plan = (a, "b", "scales", "scales"), as_constexpr(self, a_bits=16, multiply=decoded_dot, fence=None)
        if problem.experts:
            return before.then(grouped_schedule(self, problem, inputs, PLAN=plan))
        return before.then(self.schedule(plain_gemm, problem, inputs, PLAN=plan))


def portable_heuristic(problem: Problem) -> PortablePlan:
    m, n, k = problem.shape
    if problem.experts:
        return replace(portable_heuristic(problem._replace(m=rows_per_weight(problem), experts=0)), split_k=1)
    # A lane decodes 64 weights a step. With more it spills, and with fewer it loads only part of a group.
    block_k = 256 if problem.gpu.arch.startswith("gfx9") else 128
    # RDNA holds each operand twice, and float16 has two terms. Neither leaves the registers for a tall tile.
    if m > 64 and not problem.gpu.arch.startswith("gfx1") and problem.dtype == torch.bfloat16:
        return PortablePlan(block_m=64, block_n=128, block_k=block_k, warps=8)
    plan = PortablePlan(block_m=16 if m <= 16 else 32, block_n=64, block_k=block_k)
    # Split K until there are four workgroups a processor, but leave each a few steps to overlap.
    return replace(plan, split_k=max(1, min(4 * problem.gpu.processors // plan.tiles(m, n), k // 512, 8)))


def portable_or_expanded(problem: Problem) -> Plan:
    """The portable kernel decodes the weights again for each tile of rows."""
    return expanded_plan(problem) if problem.m > 64 and not problem.experts else portable_heuristic(problem)


def portable_candidates(problem: Problem) -> list[Plan]:
    usual = portable_heuristic(problem)
    return [
        replace(usual, block_n=block_n, warps=warps, split_k=split_k, stages=stages)
        for block_n, warps in ((32, 4), (64, 4), (128, 8))
        for split_k in sorted({1, usual.split_k})
        for stages in (2, 3)
    ]


PORTABLE_BACKEND = Backend((PortablePlan, ExpandedPlan), portable_or_expanded, portable_candidates, experts_schedule)
