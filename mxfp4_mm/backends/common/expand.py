"""Dequantizes shuffled weights into a dense matrix."""

from functools import partial

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.common.values import decode_nibbles, scale_values
from mxfp4_mm.formats.layouts import unshuffle_codes, unshuffle_scales
from mxfp4_mm.formats.mxfp4 import from_mxfp4
from mxfp4_mm.runtime.problem import Gpu
from mxfp4_mm.runtime.schedule import Launch, Schedule, TorchCall, ceil_div

CPU_SLAB = 2**20  # elements


@triton.jit(do_not_specialize=["first", "rows"])
def expand_weights(
    b: tl.tensor, scales: tl.tensor, dense: tl.tensor, first: tl.tensor, rows: tl.tensor, K: tl.constexpr
) -> None:
    """Writes the rows from `first` on, a multiple of 32. A workgroup takes one block of scales: 32 rows by 256 of K."""
    ACROSS: tl.constexpr = (K + 255) // 256
    top, k0 = tl.program_id(0) // ACROSS * 32, tl.program_id(0) % ACROSS * 256
    n0 = (first + top).to(tl.int64)  # A stack of experts may pass 2 GiB.
    row, word = tl.arange(0, 32)[:, None], k0 // 8 + tl.arange(0, 32)[None, :]
    inside = (top + row < rows) & (word < K // 8)
    words = (b + code_offset(n0, 0, K)).to(tl.pointer_type(tl.int32)) + code_offset(row, 4 * word, K) // 4
    exponents = tl.load(scales + scale_offset(n0, 0, K) + scale_offset(row, word // 4, K), inside)
    codes = tl.load(words, inside)[:, :, None] << 28 - 4 * tl.arange(0, 8)[None, None, :]
    # With a third axis, Triton would give each lane of the store another row.
    values = decode_nibbles(codes, scale_values(exponents)[:, :, None]).reshape(32, 256).to(dense.dtype.element_ty)
    column = k0 + tl.arange(0, 256)[None, :]
    tl.store(dense + top.to(tl.int64) * K + (row * K + column), values, (top + row < rows) & (column < K))


def expand_launch(first: int, rows: int, k: int, dense: str) -> Launch:
    arguments = {"first": first, "rows": rows, "K": k, "num_warps": 4}
    return Launch(expand_weights, (ceil_div(rows, 32) * ceil_div(k, 256),), ("b", "scales", dense), arguments)


def torch_expand(n: int, k: int, b: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    b, scales = b.flatten(0, -2), unshuffle_scales(scales.flatten(0, -2), n, k)
    slab = max(CPU_SLAB // k // 16, 1) * 16
    for start in range(0, n, slab):
        rows = slice(start, start + slab)
        out[rows] = from_mxfp4(unshuffle_codes(b[rows], n - start), scales[rows])


def expand_schedule(gpu: Gpu, n: int, k: int) -> Schedule:
    """From "b" and "scales" into "out" [N, K]."""
    if gpu.arch == "cpu":
        return Schedule((TorchCall(partial(torch_expand, n, k), ("b", "scales", "out")),))
    return Schedule((expand_launch(0, n, k, "out"),))
