"""Quantizes all of A into memory. With many tiles across N, that beats quantizing it again in each of them."""

import torch
import triton
import triton.language as tl

from mxfp4_mm.kernels.convert import quantize_tile
from mxfp4_mm.schedule import Launch, Problem, Schedule


@triton.jit(do_not_specialize=["m"])
def quantize_rows(
    a: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    CONVERT: tl.constexpr,
) -> None:
    groups = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]  # Counted over the whole of A.
    rows, columns = groups // (K // 32), groups % (K // 32) * 32 + tl.arange(0, 32)[None, :]
    inside = rows < m
    codes, scales = quantize_tile(tl.load(a + (rows * row_stride + columns * column_stride), inside), CONVERT)
    tl.store(a_codes + (groups * 16 + tl.arange(0, 16)[None, :]), codes, inside)
    tl.store(a_scales + groups, scales, inside)


def quantize_first(problem: Problem, convert: str, then: Schedule) -> Schedule:
    """`then`, after a launch that fills the scratch "a_codes" [M, K / 2] and "a_scales" [M, K / 32]."""
    m, k, block = problem.m, problem.k, 256
    row_stride, column_stride = problem.a_strides
    arguments = {"m": m, "row_stride": row_stride, "column_stride": column_stride}
    launch = Launch(
        quantize_rows,
        (triton.cdiv(m * k // 32, block),),
        ("a", "a_codes", "a_scales"),
        {**arguments, "K": k, "BLOCK": block, "CONVERT": convert, "num_warps": 4},
    )
    scratch = {"a_codes": ((m, k // 2), torch.uint8), "a_scales": ((m, k // 32), torch.uint8)}
    return Schedule((launch, *then.launches), {**scratch, **then.scratch})
