"""A layer of experts in torch. As on a GPU, each GEMM's result is rounded to x's dtype."""

from collections.abc import Mapping
from functools import partial

import torch

from mxfp4_mm.backends.common.experts import torch_gate
from mxfp4_mm.backends.common.experts_schedule import ends_of, ends_scratch, renamed
from mxfp4_mm.backends.common.rotate import torch_rotation
from mxfp4_mm.backends.cpu.gemm import torch_gemm
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, TorchCall


@torch.no_grad()
def torch_grouped_gemm(
    problem: Problem,
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    ids: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """A loop over the experts that have tokens. The rows of the other pairs are NaN."""
    out.fill_(torch.nan)
    for expert in ids[(ids >= 0) & (ids < problem.experts)].unique().tolist():
        pairs = (ids.flatten() == expert).nonzero()[:, 0]
        product = a.new_empty(len(pairs), problem.n, dtype=torch.float64)
        weight = b[expert], scales[expert], None if bias is None else bias[expert]
        torch_gemm(problem, a[pairs // problem.top_k], *weight, product)
        out[pairs] = (torch_gate(product, problem.gate) if problem.gate else product).to(out.dtype)


@torch.no_grad()
def torch_weighted_sum(results: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    total, top_k = torch.zeros_like(out, dtype=torch.float32), ids.shape[1]
    for slot in range(top_k):
        total += torch.where(ids[:, slot, None] == -1, 0, results[slot::top_k] * weights[:, slot, None].float())
    out.copy_(total)


def torch_experts(gemms: Mapping[str, Gemm], top_k: int) -> Schedule:
    layer = Schedule((), ends_scratch(gemms))
    for name, (problem, _) in gemms.items():
        a, before = ("a_rotated", torch_rotation(problem)) if problem.rotation else ("a", Schedule(()))
        step = TorchCall(partial(torch_grouped_gemm, problem), (a, "b", "scales", "bias", "ids", "out"))
        layer = layer.then(renamed(before.then(Schedule((step,))), name, ends_of(name, gemms) | {"ids": "ids"}))
    total = TorchCall(torch_weighted_sum, ("results", "ids", "weights", "out"))
    return layer.then(Schedule((total,))) if "down" in gemms else layer
