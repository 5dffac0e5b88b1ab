"""For many rows: dequantize the weights a slab at a time, and leave the product to torch's dense matmul.

That writes float32, as torch may otherwise add split-K's parts in bfloat16. A last kernel adds the bias and rounds.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.expand import expand_launch
from mxfp4_mm.backends.common.rounding import rounding_schedule
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Plan, Schedule, Scratch, TorchCall, ceil_div

SLAB_BYTES = 2**27  # The most for a slab's weights, and for its sums, unless the narrowest slab takes more.
SLAB_UNIT = 256


@triton.jit(do_not_specialize=["m", "first", "width"])
def store_slab(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    N: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """From sums [TERMS, M, 16 x width] to the result's columns from 16 x first on."""
    row = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    place = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    column = 16 * first + place
    in_slab = (place < 16 * width) & (column < N)
    total = tl.load(sums + (row * (16 * width) + place), (row < m) & in_slab)
    if TERMS == 2:
        total += tl.load(sums + ((m + row) * (16 * width) + place), (row < m) & in_slab)
    if bias is not None:
        total += tl.load(bias + column, in_slab).to(tl.float32)
    tl.store(out + (row * N + column), total.to(out.dtype.element_ty), (row < m) & in_slab)


def multiply_slab(width: int, a: torch.Tensor, slab: torch.Tensor, sums: torch.Tensor) -> None:
    rows = a.detach().view(-1, a.shape[-1])
    weights, sums = slab[:width].T, sums[: len(rows) * width].view(-1, width)
    if a.is_cuda:
        torch.mm(rows, weights, out_dtype=torch.float32, out=sums)
    else:  # The emulator's tensors are on the CPU, which has no out_dtype.
        torch.mm(rows.float(), weights.float(), out=sums)


@dataclass(frozen=True, kw_only=True)
class ExpandedPlan(Plan):
    kernel = "expanded"

    block_n: int  # The columns of a slab.

    def __post_init__(self) -> None:
        self.require("block_n", range(SLAB_UNIT, 2**31, SLAB_UNIT))

    def prepare(self, problem: Problem) -> Schedule:
        if problem.experts:
            raise ValueError("the expanded plan takes one weight, as torch's grouped matmul would synchronize")
        m, n, k = problem.shape
        a, terms, schedule = "a", 1, Schedule(())
        in_place = (problem.activation_bits, problem.dtype, problem.a_strides) == (16, torch.bfloat16, (k, 1))
        if problem.rotation or not in_place:
            schedule = rounding_schedule(problem)
            a, terms = "a_rounded", schedule.scratch[0].shape[0]
        padded = ceil_div(n, 16) * 16  # The packed weights have these rows, and the matmul is quicker for them.
        steps: list[Launch | TorchCall] = []
        for first in range(0, n, self.block_n):
            width = min(self.block_n, padded - first)
            arguments = {"m": m, "first": first // 16, "width": width // 16, "N": n, "TERMS": terms, "num_warps": 4}
            steps += (
                expand_launch(first, width, k, "slab"),
                TorchCall(partial(multiply_slab, width), (a, "slab", "sums")),
                Launch(store_slab, (ceil_div(m, 8), ceil_div(width, 256)), ("sums", "bias", "out"), arguments),
            )
        widest = min(self.block_n, padded)
        scratch = Scratch("slab", (widest, k), torch.bfloat16), Scratch("sums", (terms * m * widest,), torch.float32)
        return schedule.then(Schedule(tuple(steps), scratch))


def expanded_plan(problem: Problem) -> ExpandedPlan:
    """The fewest slabs, of about equal width."""
    m, n, k = problem.shape
    units = max(1, SLAB_BYTES // (SLAB_UNIT * max(2 * k, 4 * m)))
    return ExpandedPlan(block_n=ceil_div(n, ceil_div(n, units * SLAB_UNIT) * SLAB_UNIT) * SLAB_UNIT)
