"""AMD's assembly GEMM from aiter, for large shapes on gfx950. aiter is optional, and imported only when needed."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from triton.runtime import driver

from mxfp4_mm.kernels.dot_scaled import quantize_once_plan
from mxfp4_mm.kernels.gfx950_quantize_once import quantize_launch
from mxfp4_mm.layouts import shuffled_scales_shape
from mxfp4_mm.schedule import Plan, Problem, Runner, Schedule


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
    """It multiplies by the scales' padding, and is reported wrong for a narrow N with few rows."""
    return k % 256 == 0 and n % 16 == 0 and not (n <= 128 and 2 <= m <= 64)


def launches_reach_a_gpu() -> bool:
    """False where a stand-in for Triton's driver serves CPU tensors, which aiter cannot."""
    active = driver._active
    return active is not None and active.get_active_torch_device().type == "cuda"


def aiter_can_run(m: int, n: int, k: int) -> bool:
    return aiter_is_safe(m, n, k) and launches_reach_a_gpu() and aiter_gemm() is not None


@dataclass(frozen=True)
class AiterPlan(Plan):
    """Our quantizer, as aiter's turns NaN into a number, then aiter's GEMM. A bias or fp16 takes our GEMM."""

    kernel = "aiter"

    def prepare(self, problem: Problem) -> Schedule | Runner:
        m, n, k = problem[:3]
        if not aiter_is_safe(m, n, k):
            raise ValueError(
                f"aiter's GEMM is not safe for M, N, K = {m}, {n}, {k}: "
                "it needs K % 256 == 0, N % 16 == 0, and N > 128 if 2 <= M <= 64"
            )
        if problem.has_bias or problem.dtype != torch.bfloat16:  # It writes only bf16, and takes no [N] bias.
            return quantize_once_plan(m, n).prepare(problem)
        multiply = aiter_gemm()
        if multiply is None:
            raise RuntimeError("the aiter plan needs AMD's aiter (github.com/ROCm/aiter), which is not installed")
        launch = quantize_launch(problem, "f32", shuffle=True)
        fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

        def run(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            a_codes = torch.empty(m, k // 2, dtype=torch.uint8, device=a.device)
            a_scales = torch.empty(shuffled_scales_shape(m, k), dtype=torch.uint8, device=a.device)
            launch.kernel[launch.grid](a, a_codes, a_scales, **launch.arguments)
            # aiter reads N and the strides from the shapes.
            b, scales = b.view(fp4).view(n, k // 2), scales.view(e8m0).view(-1, k // 32)
            return multiply(a_codes.view(fp4), b, a_scales.view(e8m0), scales, dtype=torch.bfloat16, bpreshuffle=True)

        return run
