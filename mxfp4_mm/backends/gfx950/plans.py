"""gfx950 (MI350X, MI355X): which kernel suits a call."""

from mxfp4_mm.backends.gfx950.aiter import AiterPlan, aiter_can_run, aiter_gemm
from mxfp4_mm.backends.gfx950.candidates import gfx950_candidates
from mxfp4_mm.backends.gfx950.costs import fused_choice, pipelined_choice, rotation_choice
from mxfp4_mm.backends.gfx950.dot_scaled import DotScaledPlan, gfx950_plain_plan, quantize_once_plan
from mxfp4_mm.backends.gfx950.experts import gfx950_experts
from mxfp4_mm.backends.gfx950.pipelined import PipelinedPlan
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan
from mxfp4_mm.backends.gfx950.tiles import float_choice, grouped_heuristic
from mxfp4_mm.leaderboard.configs import GFX950, GFX950_USE_PLAIN
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan


def leaderboard_heuristic(problem: Problem) -> Plan:
    """For 4-bit activations and one weight, on a shape that is not pinned."""
    m, n, _ = problem.shape
    if m > 256 and n > 256:
        return AiterPlan() if aiter_can_run(problem) else quantize_once_plan(m, n)
    return gfx950_plain_plan(problem) if GFX950_USE_PLAIN else fused_choice(problem)[1]


def is_leaderboards(problem: Problem) -> bool:
    return problem.activation_bits == 4 and not problem.experts


def with_rotation_placed(problem: Problem, plan: Plan) -> Plan:
    return rotation_choice(problem, plan)[1] if isinstance(plan, SharedRowsPlan) else plan


def gfx950_heuristic(problem: Problem) -> Plan:
    (m, n, _), bits = problem.shape, problem.activation_bits
    if problem.experts:
        return with_rotation_placed(problem, grouped_heuristic(problem))
    if bits == 4 and (GFX950_USE_PLAIN or m <= 16 or (min(m, n) > 256 and aiter_can_run(problem))):
        return with_rotation_placed(problem, leaderboard_heuristic(problem))
    fused_us, fused = fused_choice(problem) if bits == 4 else float_choice(problem)
    rotation_us, fused = rotation_choice(problem, fused)
    if bits == 16 or m <= 16:
        return fused
    pipelined_us, pipelined = pipelined_choice(problem)
    return fused if fused_us + rotation_us <= pipelined_us else pipelined


GFX950_BACKEND = Backend(
    plans=(SharedRowsPlan, PipelinedPlan, DotScaledPlan, AiterPlan),
    heuristic=gfx950_heuristic,
    candidates=gfx950_candidates,
    experts=gfx950_experts,
    pins=GFX950,
    fallback=lambda problem: gfx950_plain_plan(problem) if is_leaderboards(problem) else None,
    finds_aiter=lambda: aiter_gemm() is not None,
)
