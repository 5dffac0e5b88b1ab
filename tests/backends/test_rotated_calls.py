"""The rotation inside each backend's own launches."""

import pytest
import torch
from cases import GPU_BACKENDS, orthogonal, random_matrix
from float64 import assert_rows_close, rotated, rounded

import mxfp4_mm
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES

K = 384  # It leaves a tail in every kernel.
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS]
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "unaligned": lambda x: torch.cat([x[:, :3], x], 1)[:, 3:],
}


def cases():
    """Without --slow, each size, mode, dtype, view and number of rows is met once or twice."""
    quick = {
        (32, 4, torch.bfloat16): (5, "contiguous"),
        (16, 8, torch.float16): (5, "unaligned"),
        (64, 16, torch.float16): (70, "contiguous"),
        (128, 4, torch.bfloat16): (300, "transposed"),
    }
    kinds = [(n, bits, dtype) for n in (16, 32, 64, 128) for bits in (4, 8, 16) for dtype in ACTIVATION_DTYPES]
    for index, kind in enumerate(kinds):
        for place, m in enumerate((5, 70, 300)):
            is_quick = quick.get(kind, (0,))[0] == m
            view = quick[kind][1] if is_quick else list(VIEWS)[(index + index // 6 + place) % 3]
            yield pytest.param(*kind, m, view, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize("backend", ["cpu", "gfx950", "portable gfx950", *GPUS], indirect=True)
@pytest.mark.parametrize(("n", "bits", "dtype", "m", "view"), list(cases()), ids=str)
def test_a_is_rotated_then_cast_then_rounded(backend, n, bits, dtype, m, view):
    """The weight is the identity, so the result is A as the GEMM took it."""
    x, rotation = random_matrix(m, K, 0, dtype=dtype), orthogonal(n)
    x[1, 40] = torch.nan
    identity = mxfp4_mm.pack(*mxfp4_mm.quantize(torch.eye(K))).to(backend.device)
    a = VIEWS[view](x.to(backend.device))
    output = mxfp4_mm.linear(a, identity, activation_bits=bits, rotation=rotation.to(backend.device)).cpu()
    clean = torch.arange(m) != 1
    expected = rounded(rotated(x[clean], rotation).to(dtype), bits)
    assert not output[1].isfinite().any()
    assert_rows_close(output[clean], expected, 0.05)
    # Sums in float32 can tip a rounding. A rotation with fewer bits would tip many times as many.
    assert (output[clean] != expected).float().mean() < {4: 0.0002, 8: 0.002, 16: 0.005}[bits]
