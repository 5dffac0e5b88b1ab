"""The product in torch. It multiplies in float64, which holds every MXFP4 value."""

import torch

from mxfp4_mm.formats.layouts import unshuffle_codes, unshuffle_scales
from mxfp4_mm.formats.mxfp4 import from_mxfp4, to_mxfp4
from mxfp4_mm.formats.mxfp8 import from_mxfp8, to_mxfp8
from mxfp4_mm.runtime.problem import Problem

SLAB_ELEMENTS = 2**20


def rounded_rows(problem: Problem, a: torch.Tensor) -> torch.Tensor:
    if problem.activation_bits != 4:
        return from_mxfp8(*to_mxfp8(a), torch.float64) if problem.activation_bits == 8 else a.double()
    return from_mxfp4(*to_mxfp4(a), torch.float64)


def torch_gemm(
    problem: Problem,
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Dequantizes B a slab of rows at a time."""
    _, n, k = problem.shape
    left, slab = rounded_rows(problem, a.detach().view(-1, k)), max(SLAB_ELEMENTS // k // 16, 1) * 16
    b, scales = b.view(torch.uint8), unshuffle_scales(scales.view(torch.uint8), n, k)
    for start in range(0, n, slab):
        rows = slice(start, start + slab)
        product = left @ from_mxfp4(unshuffle_codes(b[rows], n - start), scales[rows], torch.float64).T
        out.view(-1, n)[:, rows] = product if bias is None else product + bias.detach()[rows]
