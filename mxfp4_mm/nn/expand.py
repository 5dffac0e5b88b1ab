"""Packed weights as a dense matrix."""

import torch

from mxfp4_mm.backends.common.expand import expand_schedule
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.limits import MAX_BYTES


def expand(codes: torch.Tensor, scales: torch.Tensor, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    """The first n rows, [n, k], of shuffled weights that the caller has validated. bfloat16 holds them exactly.

    They may be a weight from a multiple of 32 rows on, or any run of a stack's experts, with n counting all their rows.
    """
    if not (n and k):
        return codes.new_empty(n, k, dtype=dtype)
    packed = torch.uint8, True, n * k // 2 > MAX_BYTES
    types, where = (("b", packed), ("scales", packed)), (codes.device, active_driver())
    return gemm.pass_runner(expand_schedule, (n, k), types, (n, k), dtype, *where)((codes, scales))
