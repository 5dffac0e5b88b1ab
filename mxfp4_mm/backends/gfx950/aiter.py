"""AMD's assembly GEMM from aiter, for large shapes on gfx950. aiter is optional."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mxfp4_mm.backends.gfx950.dot_scaled import quantize_once_plan
from mxfp4_mm.backends.gfx950.quantize_once import quantize_schedule
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, Schedule, TorchCall


@functools.cache
def aiter_gemm() -> Callable[..., torch.Tensor] | None:
    """aiter.gemm_a4w4, or None. PyPI has an unrelated package of the same name, which lacks it."""
    if importlib.util.find_spec("aiter") is None:
        return None
    try:
        import aiter
    except Exception as error:  # Importing it runs a compiler, which can fail in any way.
        warnings.warn(f"aiter failed to import, so large shapes will run in Triton: {error!r}", stacklevel=2)
        return None
    return getattr(aiter, "gemm_a4w4", None)


def aiter_is_safe(m: int, n: int, k: int) -> bool:
    """It multiplies by the scales' padding, and stores whole tiles, up to 512 wide, past the end of a row."""
    return k % 256 == 0 and n % 512 == 0


def aiter_can_run(problem: Problem) -> bool:
    """It writes only bf16, and takes no [N] bias."""
    plain = problem.dtype == torch.bfloat16 and not problem.has_bias
    return problem.gpu.has_aiter and plain and aiter_is_safe(*problem.shape)


@dataclass(frozen=True)
class AiterPlan(Plan):
    """Our quantizer, as aiter's turns NaN into a number, then aiter's GEMM. A bias or fp16 takes our GEMM."""

    kernel = "aiter"

    def prepare(self, problem: Problem) -> Schedule:
        m, n, k = problem.shape
        if not aiter_is_safe(m, n, k):
            raise ValueError(f"aiter's GEMM is not safe for N, K = {n}, {k}: it needs N % 512 == 0 and K % 256 == 0")
        if problem.has_bias or problem.dtype != torch.bfloat16:
            return quantize_once_plan(m, n).prepare(problem)
        multiply = aiter_gemm()
        if multiply is None:
            raise RuntimeError("the aiter plan needs AMD's aiter (github.com/ROCm/aiter), which is not installed")
        fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

        def run(a_codes: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            # aiter reads N and the strides from the shapes.
            b, scales = b.view(fp4).view(n, k // 2), scales.view(e8m0).view(-1, k // 32)
            return multiply(a_codes.view(fp4), b, a_scales.view(e8m0), scales, dtype=torch.bfloat16, bpreshuffle=True)

        call = TorchCall(run, ("a_codes", "a_scales", "b", "scales"))
        return quantize_schedule(problem, "f32", shuffle=True).then(Schedule((call,)))
