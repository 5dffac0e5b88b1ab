"""gfx950: quantizes all of A into memory. With many tiles across N, that beats quantizing it again in each."""

from typing import Any

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.common.tiles import tile_origin
from mxfp4_mm.backends.gfx950.convert import quantize_tile
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.lanes import indices_of, quantizing_layout, tile_indices
from mxfp4_mm.backends.gfx950.mxfp8 import quantize_tile_8
from mxfp4_mm.backends.gfx950.rotation import load_rotation, rotate_tile, rotating_layout, rotation_terms
from mxfp4_mm.formats.layouts import shuffled_scales_shape
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, as_constexpr, ceil_div


@gluon.jit
def store_quantized(
    x: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m0: tl.tensor,
    m: tl.tensor,
    k0: tl.tensor,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    codes, exponents = PLAN.quantize(x, PLAN.convert, gl.num_warps())

    row, byte = indices_of(codes)
    ROW: tl.constexpr = K * PLAN.bits // 8
    row, byte = m0 + row, k0 // 8 * PLAN.bits + byte
    offsets = code_offset(row, byte, 2 * ROW) if PLAN.shuffle_codes else row * ROW + byte
    gl.amd.cdna4.buffer_store(codes, a_codes, offsets, (row < m) & (byte < ROW))
    row, group = indices_of(exponents)
    row, group = m0 + row, k0 // 32 + group
    offsets = scale_offset(row, group, K) if PLAN.shuffle_scales else row * (K // 32) + group
    gl.amd.cdna4.buffer_store(exponents, a_scales, offsets, (row < m) & (group < K // 32))


@gluon.jit(do_not_specialize=["m"])
def quantize_groups(
    a: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A workgroup takes 32 rows by 256 of K, which is one block of shuffled scales."""
    m0, k0 = tile_origin(m, K, 32, 256, 1, 1)
    row, k = tile_indices(32, 256, quantizing_layout(4, 256, 2, PLAN.transposed))
    row, k = m0 + row, k0 + k
    x = gl.amd.cdna4.buffer_load(a, row * row_stride + k * column_stride, (row < m) & (k < K))
    store_quantized(asm_fence(x), a_codes, a_scales, m0, m, k0, K, PLAN)


@gluon.jit(do_not_specialize=["m"])
def rotate_and_quantize(
    a: tl.tensor,
    rotation: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A workgroup takes ROWS rows by WIDTH of K, 256 at a time."""
    m0, k0 = tile_origin(m, K, ROWS, WIDTH, 1, 1)
    USUAL: tl.constexpr = quantizing_layout(4, 256, 2, PLAN.transposed)
    row, k = tile_indices(ROWS, 256, USUAL if PLAN.transposed else rotating_layout(4, ROWS, 256, SIZE, USUAL))
    row, k, matrix = m0 + row, k0 + k, load_rotation(rotation, SIZE)
    tiles: tl.tuple = ()
    for i in gl.static_range(0, WIDTH, 256):
        tiles += (gl.amd.cdna4.buffer_load(a, row * row_stride + (k + i) * column_stride, (row < m) & (k + i < K)),)
    terms = rotation_terms(matrix)
    for i in gl.static_range(len(tiles)):
        store_quantized(rotate_tile(asm_fence(tiles[i]), terms), a_codes, a_scales, m0, m, k0 + 256 * i, K, PLAN)


def rotating_quantizer(problem: Problem, arguments: dict[str, Any]) -> Launch:
    """Each workgroup loads the rotation, so they take more of A once they fill the CUs, and with few rows less."""
    m, _, k = problem.shape
    rows, width = 16 if m <= 16 else 32, 1024 if m * k >= 32 * 1024 * problem.gpu.processors else 256
    arguments = arguments | {"SIZE": problem.rotation, "ROWS": rows, "WIDTH": width}
    grid = (ceil_div(m, rows) * ceil_div(k, width),)
    return Launch(rotate_and_quantize, grid, ("a", "rotation", "a_codes", "a_scales"), arguments)


def quantize_schedule(problem: Problem, convert: str, shuffle: bool = False, shuffle_codes: bool = False) -> Schedule:
    """Fills the scratch "a_codes" and "a_scales". `shuffle` lays the scales out as B's are."""
    m, _, k = problem.shape
    row_stride, column_stride = problem.a_strides
    quantize, bits = quantize_tile, problem.activation_bits
    if problem.activation_bits != 4:
        quantize = quantize_tile_8
    layout = {"transposed": row_stride < column_stride, "shuffle_codes": shuffle_codes, "shuffle_scales": shuffle}
    plan = as_constexpr(None, quantize=quantize, convert=convert, bits=bits, **layout)
    arguments = {"m": m, "row_stride": row_stride, "column_stride": column_stride, "K": k, "PLAN": plan, "num_warps": 4}
    launch = Launch(quantize_groups, (ceil_div(m, 32) * ceil_div(k, 256),), ("a", "a_codes", "a_scales"), arguments)
    if problem.rotation:
        launch = rotating_quantizer(problem, arguments)
    codes = Scratch("a_codes", (ceil_div(m, 16) * 16 if shuffle_codes else m, k * bits // 8), torch.uint8)
    scales = Scratch("a_scales", shuffled_scales_shape(m, k) if shuffle else (m, k // 32), torch.uint8)
    return Schedule((launch,), (codes, scales))
