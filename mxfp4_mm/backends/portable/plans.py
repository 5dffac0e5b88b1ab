"""Any GPU without a kernel of its own: which tile of the portable kernel suits a shape."""

from dataclasses import dataclass, replace

from mxfp4_mm.backends.common.experts_gemm import grouped_schedule, rows_per_weight
from mxfp4_mm.backends.common.experts_schedule import experts_schedule
from mxfp4_mm.backends.common.plain_gemm import PlainPlan, plain_gemm
from mxfp4_mm.backends.portable.dot import software_dot, software_dot_8, software_dot_16
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, Schedule, as_constexpr, ceil_div


@dataclass(frozen=True)
class PortablePlan(PlainPlan):
    """The plain GEMM with a software convert."""

    kernel = "portable"
    xcds, b_cache, out_cache = 1, "", ""

    def prepare(self, problem: Problem) -> Schedule:
        inputs, multiply = ("a", "b", "scales", "scales"), software_dot
        if problem.activation_bits != 4:
            multiply = software_dot_8 if problem.activation_bits == 8 else software_dot_16
        plan = as_constexpr(self, a_bits=16, multiply=multiply, fence=None)
        if problem.experts:
            return grouped_schedule(self, problem, inputs, PLAN=plan)
        return self.schedule(plain_gemm, problem, inputs, PLAN=plan)


def portable_heuristic(problem: Problem) -> PortablePlan:
    m, n, k = problem.shape
    if problem.experts:
        return replace(portable_heuristic(problem._replace(m=rows_per_weight(problem), experts=0)), split_k=1)
    if m > 32:
        return PortablePlan(block_m=64, block_n=128, block_k=256, warps=8)
    block_m = 16 if m <= 16 else 32
    # Split K until there are two workgroups a processor, but leave each two steps to overlap.
    split_k = max(1, min(2 * problem.gpu.processors // ceil_div(n, 64), k // 512, 8))
    return PortablePlan(block_m=block_m, block_n=64, block_k=256, split_k=split_k)


def portable_candidates(problem: Problem) -> list[Plan]:
    usual = portable_heuristic(problem)
    return [
        replace(usual, block_n=block_n, warps=warps, split_k=split_k, stages=stages)
        for block_n, warps in ((32, 4), (64, 4), (128, 8))
        for split_k in sorted({1, usual.split_k})
        for stages in (1, 2)
    ]


PORTABLE_BACKEND = Backend((PortablePlan,), portable_heuristic, portable_candidates, experts_schedule)
