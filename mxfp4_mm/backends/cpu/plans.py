"""The plan for CPU tensors."""

import functools
from dataclasses import dataclass

from mxfp4_mm.backends.cpu.experts import torch_experts
from mxfp4_mm.backends.cpu.gemm import torch_gemm
from mxfp4_mm.runtime.backend import Backend
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, Schedule, TorchCall


@dataclass(frozen=True)
class TorchPlan(Plan):
    kernel = "torch"

    def prepare(self, problem: Problem) -> Schedule:
        return Schedule((TorchCall(functools.partial(torch_gemm, problem), ("a", "b", "scales", "bias", "out")),))


CPU_BACKEND = Backend((TorchPlan,), lambda problem: TorchPlan(), lambda problem: [], torch_experts)
