"""The plain GEMM on gfx950: the hardware convert, then tl.dot_scaled."""

from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from mxfp4_mm.backends.common.plain_gemm import PlainPlan, plain_gemm
from mxfp4_mm.backends.gfx950.convert import quantize_tile
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.options import Gfx950Plan
from mxfp4_mm.backends.gfx950.quantize_once import quantize_schedule
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, as_constexpr


@triton.jit
def quantized_dot(x: tl.tuple, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.dot_scaled(x[0], x[1], "e2m1", codes, exponents, "e2m1", acc)


@triton.jit
def scaled_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return quantized_dot(quantize_tile(x, PLAN.convert, PLAN.warps), codes, exponents, acc, PLAN)


@dataclass(frozen=True)
class DotScaledPlan(Gfx950Plan, PlainPlan):
    """The plain kernel with gfx950's convert."""

    kernel = "dot_scaled"
    waves_per_eu: int = 0
    quantize_once: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("waves_per_eu", range(9))
        self.require("quantize_once", (False, True))

    def options(self, problem: Problem) -> dict[str, Any]:
        return super().options(problem) | {"matrix_instr_nonkdim": self.mfma, "waves_per_eu": self.waves_per_eu}

    def prepare(self, problem: Problem) -> Schedule:
        if problem.activation_bits != 4:
            raise ValueError(f"the dot_scaled kernel takes 4-bit activations, not {problem.activation_bits}")
        if problem.rotation and not self.quantize_once:
            return replace(self, quantize_once=True).prepare(problem)
        # Unfenced, LLVM would sink the last MFMAs into a masked store's branch, where they read lanes that are off.
        if not self.quantize_once:
            plan = as_constexpr(self, a_bits=16, multiply=scaled_dot, fence=asm_fence)
            return self.schedule(plain_gemm, problem, ("a", "b", "scales", "scales"), PLAN=plan)
        plan = as_constexpr(self, a_bits=4, multiply=quantized_dot, fence=asm_fence)
        gemm = self.schedule(plain_gemm, problem, ("a_codes", "b", "scales", "a_scales"), PLAN=plan)
        return quantize_schedule(problem, self.convert).then(gemm)


def quantize_once_plan(m: int, n: int) -> DotScaledPlan:
    """The largest tile that still gives most of gfx950's 256 CUs one."""
    shapes = ((128, 128, 256), (64, 128, 256), (32, 128, 512), (32, 64, 512))
    # With two waves to a SIMD, the compiler leaves the sums in place instead of copying them to and from AGPRs.
    plans = [DotScaledPlan(block_m=m, block_n=n, block_k=k, waves_per_eu=2, quantize_once=True) for m, n, k in shapes]
    return next((plan for plan in plans if plan.tiles(m, n) >= 192 and plan.block_m < 2 * m), plans[-1])


def gfx950_plain_plan(problem: Problem) -> DotScaledPlan:
    m, n, k = problem.shape
    plan, processors = DotScaledPlan(block_m=16, block_n=128, block_k=256, waves_per_eu=2), problem.gpu.processors
    if m > 64 and plan.tiles(m, n) > 2 * processors:
        return quantize_once_plan(m, n)
    # Only a long K repays the second launch.
    return replace(plan, split_k=max(1, min(processors // plan.tiles(m, n), k // 512, 16)) if k > 4096 else 1)
