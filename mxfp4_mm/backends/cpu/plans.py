"""The plan for CPU tensors."""

import functools
from dataclasses import dataclass

from mxfp4_mm.backends.common.rotate import torch_rotation
from mxfp4_mm.backends.cpu.experts import torch_experts
from mxfp4_mm.backends.cpu.gemm import torch_gemm
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, Schedule, TorchCall


@dataclass(frozen=True)
class TorchPlan(Plan):
    kernel = "torch"

    def prepare(self, problem: Problem) -> Schedule:
        multiply, others = functools.partial(torch_gemm, problem), ("b", "scales", "bias", "out")
        if problem.rotation:
            return torch_rotation(problem).then(Schedule((TorchCall(multiply, ("a_rotated", *others)),)))
        return Schedule((TorchCall(multiply, ("a", *others)),))


CPU_BACKEND = Backend((TorchPlan,), lambda problem: TorchPlan(), lambda problem: [], torch_experts)
