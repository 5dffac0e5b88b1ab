"""The path of CPU tensors: plain torch."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from mxfp4_mm.formats import from_mxfp4, to_mxfp4
from mxfp4_mm.layouts import unshuffle_codes, unshuffle_scales
from mxfp4_mm.schedule import Plan, Problem, Runner

SLAB_ELEMENTS = 2**20


@dataclass(frozen=True)
class TorchPlan(Plan):
    """Dequantize B a slab of rows at a time and multiply in float64, which holds every MXFP4 value."""

    kernel: ClassVar[str] = "torch"

    def prepare(self, problem: Problem) -> Runner:
        m, n, k = problem[:3]
        slab = max(SLAB_ELEMENTS // k // 16, 1) * 16

        def run(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            left = from_mxfp4(*to_mxfp4(a.detach()), torch.float64)
            b, scales = b.view(torch.uint8), unshuffle_scales(scales.view(torch.uint8), n, k)
            out = a.new_empty(m, n)
            for start in range(0, n, slab):
                rows = slice(start, start + slab)
                product = left @ from_mxfp4(unshuffle_codes(b[rows], n - start), scales[rows], torch.float64).T
                out[:, rows] = product if bias is None else product + bias.detach()[rows]
            return out

        return run
