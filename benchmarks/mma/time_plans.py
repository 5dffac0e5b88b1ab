"""Times the mma backend's plans on the GPU at hand, beside Marlin and bf16 cuBLAS. Writes CSV."""

import csv
import functools
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

import torch

import mxfp4_mm
from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.nvidia.plans import ranked_plans
from mxfp4_mm.cli.benchmark.experts import MODELS, TOKEN_COUNTS, ExpertsCase, Layer
from mxfp4_mm.cli.benchmark.race import check_norm
from mxfp4_mm.cli.benchmark.rehearsal import rehearse
from mxfp4_mm.cli.machine import current_gpu
from mxfp4_mm.cli.options import SHAPE_SETS
from mxfp4_mm.cli.timing import Call, device_times
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.dispatch import Dispatcher
from mxfp4_mm.runtime.problem import Operands, Problem
from mxfp4_mm.runtime.schedule import Plan

DEVICE, REPEATS = "cuda", 9
TOLERANCES = {4: 0.25, 8: 0.08, 16: 0.015}  # of the norm, against unrounded activations
Name = tuple[int, str]  # the activations' bits, and a plan or a peer


@functools.lru_cache(maxsize=1)
def weight(n: int, k: int) -> tuple[Any, Any, torch.Tensor]:
    """Plain, packed and dequantized."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    draw = partial(torch.randint, dtype=torch.uint8, device=DEVICE, generator=generator)
    plain = draw(0, 256, (n, k // 2)), draw(118, 121, (n, k // 32))
    return plain, mxfp4_mm.pack(*plain), mxfp4_mm.dequantize(*plain).bfloat16()


@functools.lru_cache(maxsize=1)
def marlin_layer(n: int, k: int) -> Any:
    return importlib.import_module("mxfp4_mm.cli.benchmark.marlin").dense_layer(*weight(n, k)[0])


@dataclass(frozen=True)
class Dense:
    m: int
    n: int
    k: int

    @property
    def label(self) -> tuple[object, ...]:
        return "dense", self.m, self.n, self.k

    @functools.cached_property
    def a(self) -> torch.Tensor:
        return torch.randn(self.m, self.k, device=DEVICE).bfloat16()

    def plans(self, bits: int) -> Iterator[Plan]:
        problem = Problem(self.m, self.n, self.k, current_gpu(), activation_bits=bits)
        yield from ranked_plans(problem)[: 6 if bits != 16 or self.m > 256 else 40]

    def ours(self) -> dict[Name, Call]:
        packed = weight(self.n, self.k)[1]
        run = partial(gemm, Operands(self.a, packed._codes, packed._scales), self.n)
        return {(bits, str(plan)): partial(run, bits, plan) for bits in (16, 8, 4) for plan in self.plans(bits)}

    def peers(self) -> dict[Name, Call]:
        cublas = partial(torch.mm, self.a, weight(self.n, self.k)[2].T)
        return {(16, "bf16 cuBLAS"): cublas, (16, "Marlin"): partial(marlin_layer(self.n, self.k), self.a)}

    def answer(self) -> torch.Tensor:
        return self.a @ weight(self.n, self.k)[2].T


@dataclass(frozen=True)
class Experts:
    """gpt-oss-20b's layer, with one plan for both GEMMs."""

    tokens: int

    @property
    def label(self) -> tuple[object, ...]:
        return "experts", self.tokens, MODELS[0].hidden, MODELS[0].intermediate

    @functools.cached_property
    def case(self) -> ExpertsCase:
        return ExpertsCase(MODELS[0], self.tokens, "even", 16, "sm", DEVICE)

    def ours(self) -> dict[Name, Call]:
        model, layer = self.case.model, self.case.layer.once(Layer.ours, 16)
        call = layer._operands(self.case.x, *self.case.routes[1:]), model.intermediate, layer._kernel_gate()
        gate_up = Problem(self.tokens * model.top_k, 2 * model.intermediate, model.hidden, current_gpu())
        calls: dict[Name, Call] = {}
        for bits in (16, 8):
            plans = ranked_plans(gate_up._replace(experts=model.experts, top_k=model.top_k, activation_bits=bits))
            for plan in plans[: 14 if bits == 16 else 2]:
                calls[bits, str(plan)] = partial(dispatcher_for(plan).experts, *call, bits)
        return calls

    def peers(self) -> dict[Name, Call]:
        return {(16, "Marlin"): self.case.marlin()[0]}

    def answer(self) -> torch.Tensor:
        return self.case.layer.once(Layer.answer, "even", False)[: self.tokens]


def dispatcher_for(plan: Plan) -> Dispatcher:
    return Dispatcher(lambda arch: backend_for("mma")._replace(heuristic=lambda problem: plan), gemm.program)


@dataclass(frozen=True)
class Compile:
    case: Dense | Experts

    def __call__(self) -> None:
        for call in self.case.ours().values():
            call()


def cases() -> list[Dense | Experts]:
    return [*map(Experts, TOKEN_COUNTS), *(Dense(*shape) for shape in SHAPE_SETS["models"] + SHAPE_SETS["sweep"])]


def checked_calls(case: Dense | Experts) -> dict[Name, Call]:
    calls: dict[Name, Any] = case.ours() | case.peers()
    answer = case.answer()
    for (bits, _), call in calls.items():
        check_norm(call(), answer, TOLERANCES[bits])
    return calls


def write_times(file: TextIO, calls: dict[Dense | Experts, dict[Name, Call]]) -> None:
    table = csv.writer(file, lineterminator="\n")
    table.writerow(["kind", "m", "n", "k", "bits", "contender", "us"])
    for case, contenders in calls.items():
        table.writerows([*case.label, *name, f"{us:.2f}"] for name, us in device_times(contenders, REPEATS).items())
        file.flush()


if __name__ == "__main__":
    rehearse([[Compile(case)] for case in cases()], processes=16)
    write_times(sys.stdout, {case: checked_calls(case) for case in cases()})
