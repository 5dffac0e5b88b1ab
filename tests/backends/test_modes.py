"""8- and 16-bit activations, on every backend, against float64."""

import pytest
import torch
from cases import random_matrix
from float64 import assert_rounded_from, assert_rows_close, random_weight, rounded

from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands

pytestmark = pytest.mark.parametrize("bits", [8, 16])
M, N, K = 5, 40, 352


def product(backend, a, b, scales, n, bits, bias=None, plan=None):
    operands = Operands(*(None if each is None else each.to(backend.device) for each in (a, b, scales, bias)))
    return gemm(operands, n, bits, plan).cpu()


def assert_right(backend, output, a, values, bits, bias=0):
    assert output.dtype == a.dtype
    if bits == 8 and backend.name == "gpu":  # Hopper's scales cover a row, and its FP8 sums are short.
        assert_rows_close(output, a.double() @ values.T + bias, 0.06)
    else:
        assert_rounded_from(output, rounded(a, bits) @ values.T + bias)


def diagonal(exponent):
    """2^exponent times the first N rows of the identity."""
    codes = torch.zeros(N, K // 2, dtype=torch.uint8)
    codes[torch.arange(N), torch.arange(N) // 2] = (2 << torch.arange(N) % 2 * 4).to(torch.uint8)
    return shuffle_codes(codes), shuffle_scales(torch.full((N, K // 32), 127 + exponent, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("shape", "dtype", "has_bias"),
    [((M, N, K), torch.bfloat16, False), ((16, N, 4160), torch.float16, True), ((300, 300, K), torch.bfloat16, True)],
    ids=["small", "deep", "tall"],
)
def test_the_product_is_float64s(backend, bits, shape, dtype, has_bias):
    m, n, k = shape
    a, (b, scales, values) = random_matrix(m, k, 0, dtype=dtype), random_weight(n, k, 1)
    bias = random_matrix(1, 320, 2, dtype=dtype)[0, :n] if has_bias else None
    output = product(backend, a, b, scales, n, bits, bias)
    assert_right(backend, output, a, values, bits, bias if has_bias else 0)
    exact = a.double() @ values.T + (bias if has_bias else 0)
    assert (output - exact).norm() <= 0.04 * exact.norm()
    assert torch.equal(output, product(backend, a, b, scales, n, bits, bias))


def test_a_transposed_a_is_read_in_place(backend, bits):
    a, (b, scales, values) = random_matrix(M, K, 0).T.contiguous().T, random_weight(N, K, 1)
    assert_right(backend, product(backend, a, b, scales, N, bits), a, values, bits)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_row_alone(backend, bits, value):
    a, (b, scales, _) = random_matrix(M, K, 0), random_weight(N, K, 1)
    clean = product(backend, a, b, scales, N, bits)
    a[3, K - 1] = value
    output = product(backend, a, b, scales, N, bits)
    assert not output[3].isfinite().any()
    assert torch.equal(output[[0, 1, 2, 4]], clean[[0, 1, 2, 4]])


def test_ties_the_edges_of_a_scale_and_zeros(backend, bits):
    a = torch.zeros(M, K, dtype=torch.bfloat16)
    ties = torch.tensor([17, 19, -21, 23, 2**-10, 3 * 2**-10, -5 * 2**-10, 2**-9, 431, 0.0166])
    for row, (amax, size) in enumerate(((448, 1), (450, 1), (-448, 2.0**100), (256, 2.0**-100))):
        a[row, :11] = torch.cat([ties, torch.tensor([amax])]) * size
    output = product(backend, a, *diagonal(0), N, bits)
    assert torch.equal(output.double(), rounded(a, bits)[:, :N])


@pytest.mark.parametrize("exponent", [-28, 18])
def test_float16_takes_weights_beyond_its_own_range(backend, bits, exponent):
    a = (random_matrix(M, K, 0, dtype=torch.float32) * 2.0 ** (13 if exponent < 0 else -8)).half()
    output = product(backend, a, *diagonal(exponent), N, bits)
    expected = (rounded(a, bits)[:, :N] * 2.0**exponent).half()
    assert expected.count_nonzero() > expected.numel() / 2
    if bits == 8 and backend.name == "gpu":
        assert_rows_close(output, expected.double(), 0.06)
    else:
        assert torch.equal(output, expected)


@pytest.mark.parametrize("backend", ["portable on gfx950"], indirect=True)
def test_the_portable_kernel_on_the_emulator(backend, bits):
    test_the_product_is_float64s(backend, bits, (M, N, K), torch.bfloat16, False)
    test_ties_the_edges_of_a_scale_and_zeros(backend, bits)
    test_a_value_that_is_not_finite_spoils_its_row_alone(backend, bits, torch.inf)
    if bits == 16:
        test_float16_takes_weights_beyond_its_own_range(backend, bits, -28)
