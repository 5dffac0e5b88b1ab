"""Rounds A to its MXFP4 or MXFP8 values, which bfloat16 holds, with no hardware for either. It can rotate A first."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import amax_bits, amax_exponents, bfloat16_parts, mxfp8_exponents
from mxfp4_mm.backends.common.rotate import rotated_tile
from mxfp4_mm.backends.common.values import scale_values
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, as_constexpr, ceil_div


@triton.jit
def round_tile(tile: tl.tensor) -> tl.tensor:
    """The values that a tile has in MXFP4."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = amax_exponents(amax_bits(x))[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    # A sum with 1.5 x 2^22 binades has E2M1's spacing, so float32 does the rounding. Nothing reaches 7 to saturate.
    shift = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    return (((scaled + shift) - shift) * scale_values(exponents)).to(tl.bfloat16).reshape(tile.shape)


@triton.jit
def round_tile_8(tile: tl.tensor) -> tl.tensor:
    """The values that a tile has in MXFP8."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = mxfp8_exponents(amax_bits(x))[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, (127 - 6) << 23)  # E4M3's least is 2^-6.
    # A sum with 1.5 x 2^20 binades has E4M3's spacing, so float32 does the rounding.
    shift = (binade + ((20 << 23) + 0x400000)).to(tl.float32, bitcast=True)
    return (((scaled + shift) - shift) * scale_values(exponents)).to(tl.bfloat16).reshape(tile.shape)


@triton.jit
def unrounded(tile: tl.tensor) -> tl.tensor:
    return tile


@triton.jit(do_not_specialize=["rows"])
def round_rows(
    a: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A workgroup takes 32 groups."""
    group, place = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    row, column = group // (K // 32), group % (K // 32) * 32 + place
    x = PLAN.round(tl.load(a + (row * row_stride + column * column_stride), row < rows))
    if x.dtype != out.dtype.element_ty:
        x, rest = bfloat16_parts(x)
        tl.store(out + (rows * K + 32 * group + place), rest, row < rows)
    tl.store(out + (32 * group + place), x, row < rows)


@triton.jit(do_not_specialize=["rows"])
def rotate_and_round(
    a: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A workgroup takes BLOCKS blocks of SIZE inputs, and up to 32 columns of the rotation."""
    WIDTH: tl.constexpr = min(SIZE, 32)
    block = tl.program_id(0) // (SIZE // WIDTH) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    column = tl.program_id(0) % (SIZE // WIDTH) * WIDTH + tl.arange(0, WIDTH)[None, :]
    row, first = block // (K // SIZE), block % (K // SIZE) * SIZE
    starts = a + (row * row_stride + first * column_stride)
    x = PLAN.round(rotated_tile(starts, row < rows, column_stride, rotation, column, SIZE))
    if x.dtype != out.dtype.element_ty:
        x, rest = bfloat16_parts(x)
        tl.store(out + (rows * K + SIZE * block + column), rest, row < rows)
    tl.store(out + (SIZE * block + column), x, row < rows)


def rotating_launch(rounding: Launch, size: int) -> Launch:
    """In place of a launch of `round_rows`."""
    blocks, each = rounding.arguments["rows"] * rounding.arguments["K"] // size, 128 if size == 16 else 64
    arguments = rounding.arguments | {"SIZE": size, "BLOCKS": each, "num_warps": 8 if size == 128 else 4}
    grid = (ceil_div(blocks, each) * ceil_div(size, 32),)
    return Launch(rotate_and_round, grid, ("a", "rotation", "a_rounded"), arguments)


def rounding_schedule(problem: Problem, dtype: torch.dtype = torch.bfloat16) -> Schedule:
    """Fills the scratch "a_rounded" [terms, rows, K]. An unrounded float16 takes two terms of bfloat16."""
    rows, k, rounding, terms = problem.m // problem.top_k, problem.k, round_tile, 1
    if problem.activation_bits != 4:
        rounding = round_tile_8 if problem.activation_bits == 8 else unrounded
        terms += problem.activation_bits == 16 and dtype != problem.dtype
    (row_stride, column_stride), plan = problem.a_strides, as_constexpr(None, round=rounding)
    arguments = {"rows": rows, "row_stride": row_stride, "column_stride": column_stride, "K": k, "PLAN": plan}
    launch = Launch(round_rows, (ceil_div(rows * k, 1024),), ("a", "a_rounded"), arguments)
    if problem.rotation:
        launch = rotating_launch(launch, problem.rotation)
    return Schedule((launch,), (Scratch("a_rounded", (terms, rows, k), dtype),))


def rotated_first(prepare: Callable[[Problem], Schedule], problem: Problem) -> Schedule:
    """A launch that only rotates A, and then the steps of a plan that does not."""
    steps, scratch = prepare(problem._replace(rotation=0, strides=None, aligned=True))
    steps = tuple(
        [step._replace(tensors=tuple([{"a": "a_rounded"}.get(t, t) for t in step.tensors])) for step in steps]
    )
    return rounding_schedule(problem._replace(activation_bits=16), problem.dtype).then(Schedule(steps, scratch))
