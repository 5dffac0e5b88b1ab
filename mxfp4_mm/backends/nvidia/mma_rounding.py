"""The launch that rounds A for the mma.sync kernel. DRAM would idle meanwhile, so further blocks prefetch weights."""

import triton
import triton.language as tl

from mxfp4_mm.backends.common.rounding import round_rows
from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, ceil_div

LINES_AN_SM = 128  # The launch ends only when they have come.
LINES_A_BLOCK = tl.constexpr(128)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit(do_not_specialize=["rows", "blocks", "n", "part", "splits"])
def round_and_prefetch(
    a: tl.tensor,
    out: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    blocks: tl.tensor,
    n: tl.tensor,
    part: tl.tensor,
    splits: tl.tensor,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The first `blocks` round. The others take 256 of K of each panel, or 16 lines, in each part of K in turn."""
    if tl.program_id(0) < blocks:
        round_rows(a, out, rows, row_stride, column_stride, K, PLAN)
    else:
        line, panels = (tl.program_id(0) - blocks) * LINES_A_BLOCK + tl.arange(0, LINES_A_BLOCK), tl.cdiv(n, 16)
        row, turn = line // 16 % panels * 16, line // 16 // panels
        k = tl.minimum(turn % splits * part + turn // splits * 256 + line % 16 * 16, K - 16)
        prefetch(b + code_offset(row, 0, K) + 8 * k)
        prefetch(scales + scale_offset(row & -32, 0, K) + (k & -256) + (row & 16) * 8)


def with_prefetch(rounding: Schedule, problem: Problem, part: int) -> Schedule:
    """In place of a schedule of `round_rows`, before a dense GEMM whose blocks each take `part` of K."""
    [launch], (_, n, k) = rounding.steps, problem.shape
    assert isinstance(launch, Launch)
    [blocks], lines = launch.grid, min(LINES_AN_SM * problem.gpu.processors, n * k // 256)
    arguments = launch.arguments | {"blocks": blocks, "n": n, "part": part, "splits": ceil_div(k, part)}
    grid = (blocks + lines // LINES_A_BLOCK.value,)
    return rounding._replace(steps=(Launch(round_and_prefetch, grid, (*launch.tensors, "b", "scales"), arguments),))
