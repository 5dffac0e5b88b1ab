"""Kernels address a tensor with signed 32-bit byte offsets. A call that needs more is split by rows."""

import math

from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, ceil_div

MAX_BYTES = 2**31 - 1


def check_weight_size(n: int, k: int) -> None:
    if (size := ceil_div(n, 16) * 8 * k) > MAX_BYTES:
        raise ValueError(f"the packed weight has {size} bytes, and the limit is 2^31 - 1: split it along N")


def rows_fit(problem: Problem) -> bool:
    """Whether the result and a contiguous A can be addressed."""
    return 2 * problem.m * max(problem.n, problem.k) <= MAX_BYTES


def view_fits(problem: Problem) -> bool:
    row_stride, column_stride = problem.a_strides
    return 2 * ((problem.m - 1) * row_stride + (problem.k - 1) * column_stride + 1) <= MAX_BYTES


def scratch_fits(schedule: Schedule) -> bool:
    return all([math.prod(shape) * dtype.itemsize <= MAX_BYTES for _, shape, dtype in schedule.scratch])


def first_half(m: int, n: int, k: int) -> int:
    """The rows of a split call's first part: whole tiles, or at least an aligned result."""
    if m <= 8:
        raise ValueError(f"with N = {n} and K = {k}, even 8 rows need a tensor of over 2 GiB")
    unit = 256 if m > 512 else 8
    return ceil_div(m, 2 * unit) * unit
