"""The plain Triton GEMM: a loop over K with layouts left to the compiler. A backend supplies the multiplication."""

from dataclasses import dataclass
from typing import Any, ClassVar

import triton
import triton.language as tl

from mxfp4_mm.backends.common.shuffle import unshuffle_code_tile, unshuffle_scale_tile
from mxfp4_mm.backends.common.tiles import TiledPlan, load_bias, result_offsets, tile_origin
from mxfp4_mm.runtime.problem import Problem


@triton.jit
def load_span(
    starts: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    END: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
    wanted: tl.tensor = True,
) -> tl.tensor:
    """WIDTH elements from `first` on, in each of the rows that begin at `starts`. Those from END on are zero."""
    index = (first + tl.arange(0, WIDTH))[None, :]
    return tl.load(
        starts[:, None] + index * stride, (index < END) & wanted if RAGGED else wanted, 0, cache_modifier=CACHE
    )


@triton.jit
def tile_product(
    inputs: tl.tuple,
    strides: tl.tuple,
    rows: tl.tensor,
    n0: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """A's `rows` times B's from n0 on. `a` holds floats if A_BITS is 16, else codes, and `a_scales` their scales.

    Spare rows are negative. If they repeated a row, one slice of L2 would have to serve them all.
    """
    a, b, scales, a_scales = inputs
    BLOCK_N: tl.constexpr = PLAN.block_n
    BLOCK_K: tl.constexpr = PLAN.block_k
    A_BITS: tl.constexpr = PLAN.a_bits
    RAGGED: tl.constexpr = K % (STEPS * BLOCK_K) != 0
    PADDED_K: tl.constexpr = (K + 255) // 256 * 256
    ROW: tl.constexpr = K * A_BITS // 8
    b += tl.minimum(n0 // 16 + tl.arange(0, BLOCK_N // 16), (N - 1) // 16) * (8 * K)
    scales += tl.minimum(n0 // 32 + tl.arange(0, BLOCK_N // 32), (N - 1) // 32) * PADDED_K
    first = tl.program_id(1) * (STEPS * BLOCK_K) if STEPS * BLOCK_K < K else 0
    acc, used = tl.zeros((rows.shape[0], BLOCK_N), tl.float32), rows[:, None] >= 0
    for step in range(STEPS):
        k0 = first + step * BLOCK_K
        if A_BITS == 16:
            x = load_span(a + rows * strides[0], k0, strides[1], BLOCK_K, K, RAGGED, "", used)
        else:
            x = (
                load_span(a + rows * ROW, k0 // 8 * A_BITS, 1, BLOCK_K // 8 * A_BITS, ROW, RAGGED, "", used),
                load_span(a_scales + rows * (K // 32), k0 // 32, 1, BLOCK_K // 32, K // 32, RAGGED, "", used),
            )
        codes = unshuffle_code_tile(load_span(b, 8 * k0, 1, 8 * BLOCK_K, 8 * K, RAGGED, PLAN.b_cache))
        if BLOCK_K == 128:  # Half of a block of scales.
            exponents = unshuffle_scale_tile(load_span(scales, k0 // 256 * 256, 1, 256, PADDED_K, RAGGED, ""))
            low, high = tl.split(exponents.reshape(BLOCK_N, 2, 4).permute(0, 2, 1))
            exponents = tl.where(k0 % 256 == 0, low, high)
        else:
            exponents = unshuffle_scale_tile(load_span(scales, k0, 1, BLOCK_K, PADDED_K, RAGGED, PLAN.b_cache))
        if K % 256 != 0:  # The padding may be NaN, which a zero code would not hide.
            exponents = tl.where((k0 // 32 + tl.arange(0, BLOCK_K // 32) < K // 32)[None, :], exponents, 0)
        acc = PLAN.multiply(x, codes, exponents, acc, PLAN)
    return acc if PLAN.fence is None else PLAN.fence(acc)


@triton.jit(do_not_specialize=["m"])
def plain_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    a_scales: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    PARTIAL: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    m0, n0 = tile_origin(m, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    rows = m0 + tl.arange(0, PLAN.block_m)
    inputs, strides = (a, b, scales, a_scales), (row_stride, column_stride)
    acc = tile_product(inputs, strides, tl.where(rows < m, rows, -1), n0, N, K, STEPS, PLAN)
    columns = n0 + tl.arange(0, PLAN.block_n)
    if bias is not None:
        acc += load_bias(bias, columns, N)
    offsets, inside = result_offsets(rows, columns, m, N, PARTIAL)
    tl.store(out + offsets, acc.to(out.dtype.element_ty), inside, cache_modifier=PLAN.out_cache)


@dataclass(frozen=True)
class PlainPlan(TiledPlan):
    """Its kernel's parts: `multiply(x, codes, exponents, acc, PLAN)` adds a step, and `fence(acc)` follows the last."""

    depths: ClassVar[tuple[int, ...]] = (256, 512, 1024)
    stages: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_n", (32, 64, 128, 256))  # The scales are shuffled in blocks of 32 x 256.
        self.require("block_k", self.depths)
        self.require("warps", (2, 4, 8, 16))  # With one, Triton falls back to bf16 MFMA on gfx950.
        self.require("stages", range(1, 5))

    def options(self, problem: Problem) -> dict[str, Any]:
        return {"num_stages": self.stages}
