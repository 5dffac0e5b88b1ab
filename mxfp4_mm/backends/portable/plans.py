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
        # As the dot's first operand, the weights are shared out among the warps, and take fewer registers.
        weights_first = self.block_m > 16 or problem.gpu.arch.startswith("gfx")
        plan = as_constexpr(self, a_bits=16, multiply=decoded_dot, fence=None, weights_first=weights_first)
        inputs = a, "b", "scales", "scales"
        if problem.experts:
            return before.then(grouped_schedule(self, problem, inputs, PLAN=plan))
        return before.then(self.schedule(plain_gemm, problem, inputs, PLAN=plan))


def tallest_tile(problem: Problem) -> int:
    """RDNA holds each operand twice, and float16 has two terms. Both take the registers of a taller tile."""
    if problem.gpu.arch.startswith("sm7"):  # It has no bfloat16 matrix unit.
        return 32
    has_terms = problem.dtype == torch.float16 and problem.activation_bits == 16
    return 128 >> problem.gpu.arch.startswith("gfx1") >> has_terms


def portable_heuristic(problem: Problem) -> PortablePlan:
    m, n, k = problem.shape
    if problem.experts:
        return replace(portable_heuristic(problem._replace(m=rows_per_weight(problem), experts=0)), split_k=1)
    block_m = min(max(16, 1 << (m - 1).bit_length()), tallest_tile(problem))
    # A lane decodes 64 weights a step. With more it spills, and with fewer it loads only part of a group.
    block_k = 256 if problem.gpu.arch.startswith("gfx9") and block_m <= 32 else 128
    warps = 8 if problem.gpu.arch.startswith("gfx1") and block_m > 16 else 4
    stages = 2 if problem.gpu.arch.startswith("gfx") else 3  # An AMD workgroup has 64 KB.
    plan = PortablePlan(block_m=block_m, block_n=64, block_k=block_k, warps=warps, stages=stages)
    # Split K until each processor has several workgroups, but leave each a few steps to overlap.
    workgroups = (8 if block_m <= 32 else 2) * problem.gpu.processors
    return replace(plan, split_k=max(1, min(workgroups // plan.tiles(m, n), k // 512, 8)))


def portable_or_expanded(problem: Problem) -> Plan:
    """The portable kernel decodes the weights again for each tile of rows."""
    many = problem.m > 2 * tallest_tile(problem) and not problem.experts
    return expanded_plan(problem) if many else portable_heuristic(problem)


def portable_candidates(problem: Problem) -> list[Plan]:
    usual = portable_heuristic(problem)
    return [
        replace(usual, block_n=block_n, warps=warps, split_k=split_k)
        for block_n, warps in ((64, 4), (128, 8))
        for split_k in sorted({1, (usual.split_k + 1) // 2, usual.split_k})
    ]


PORTABLE_BACKEND = Backend((PortablePlan, ExpandedPlan), portable_or_expanded, portable_candidates, experts_schedule)
