"""The route through torch's dense matmul, against float64."""

import math

import pytest
import torch
from cases import A100, random_matrix
from float64 import assert_rounded_from, random_weight, rounded

from mxfp4_mm.backends.common.expanded import SLAB_BYTES, ExpandedPlan, expanded_plan
from mxfp4_mm.cli.entry import poisoned_allocations
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands, Problem

on_each_device = pytest.mark.parametrize(
    "backend", ["gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@on_each_device
@pytest.mark.parametrize(
    ("bits", "dtype", "transposed"),
    [(16, torch.bfloat16, False), (16, torch.float16, True), (8, torch.float16, False), (4, torch.bfloat16, False)],
    ids=str,
)
def test_ragged_slabs_are_rounded_once(backend, bits, dtype, transposed):
    m, n, k = 37, 555, 352
    a, (b, scales, values) = random_matrix(m, k, 0, dtype=dtype), random_weight(n, k, 1)
    a, bias = a.T.contiguous().T if transposed else a, random_matrix(1, 576, 2, dtype=dtype)[0, :n]
    with poisoned_allocations(), torch.autocast(backend.device, torch.float16):
        operands = Operands(*(each.to(backend.device) for each in (a.requires_grad_(), b, scales, bias)))
        output = gemm(operands, n, bits, ExpandedPlan(block_n=256))
    assert_rounded_from(output, rounded(a.detach(), bits) @ values.T + bias)


@pytest.mark.gpu
def test_a_long_k_with_few_tiles_is_summed_in_float32():
    """Here cuBLAS splits K."""
    a, (b, scales, values) = random_matrix(40, 32768, 0), random_weight(64, 32768, 1)
    output = gemm(Operands(a.cuda(), b.cuda(), scales.cuda()), 64, 16, ExpandedPlan(block_n=256))
    assert_rounded_from(output, a.double() @ values.T)


@pytest.mark.parametrize("shape", [(100, 151936, 896), (8192, 28672, 8192), (50000, 4096, 4096), (65, 17, 32)], ids=str)
def test_the_temporaries_are_bounded(shape):
    problem = Problem(*shape, A100, activation_bits=16)
    scratch = expanded_plan(problem).prepare(problem).scratch
    assert 0 < max(math.prod(size) * dtype.itemsize for _, size, dtype in scratch) <= SLAB_BYTES
