"""Multiplies each block of n inputs by a float32 matrix [n, n], on the 16-bit matrix units."""

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import bfloat16_parts
from mxfp4_mm.runtime.problem import Gpu, Problem
from mxfp4_mm.runtime.schedule import Launch, Schedule, Scratch, TorchCall, ceil_div

TILE_ROWS, TILE_WIDTH = 64, 64


@triton.jit
def float32_dot(x: tl.tensor, matrix: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + x @ matrix. A float32 is the exact sum of three bfloat16, and a float16 of two."""
    high = matrix.to(tl.bfloat16)
    middle, low = bfloat16_parts(matrix - high.to(tl.float32))
    if x.dtype == tl.float16:
        x, rest = bfloat16_parts(x)
        acc = tl.dot(rest, high, tl.dot(rest, middle, acc))
    return tl.dot(x, high, tl.dot(x, middle, tl.dot(x, low, acc)))


@triton.jit
def rotated_tile(
    starts: tl.tensor, inside: tl.tensor, stride: tl.tensor, rotation: tl.tensor, column: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Some columns [1, width] of the rotation of the blocks at `starts` [rows, 1], cast to the blocks' dtype."""
    WIDTH: tl.constexpr = column.shape[1]
    acc = tl.zeros((starts.shape[0], WIDTH), tl.float32)
    for first in range(0, SIZE, WIDTH):
        k = first + tl.arange(0, WIDTH)
        tile = tl.load(starts + k[None, :] * stride, inside & (k < SIZE)[None, :], 0)
        matrix = tl.load(rotation + (k[:, None] * SIZE + column), (k < SIZE)[:, None] & (column < SIZE), 0)
        acc = float32_dot(tile, matrix, acc)
    return acc.to(starts.dtype.element_ty)


@triton.jit(do_not_specialize=["blocks"])
def rotate_blocks(
    x: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """x and the result are [blocks, SIZE]."""
    ACROSS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    top = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS
    row, column = tl.arange(0, ROWS)[:, None], (tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH))[None, :]
    inside = top + row < blocks
    tile = rotated_tile(x + top * SIZE + row * SIZE, inside, 1, rotation, column, SIZE)
    tl.store(out + top * SIZE + (row * SIZE + column), tile, inside & (column < SIZE))


def torch_rotate(x: torch.Tensor, rotation: torch.Tensor, out: torch.Tensor) -> None:
    """In float64, which neither autocast nor torch's setting for float32 products lowers."""
    out.view(-1, len(rotation)).copy_(x.detach().reshape(-1, len(rotation)).double() @ rotation.detach().double())


def torch_rotation(problem: Problem) -> Schedule:
    """From "a" into the scratch "a_rotated"."""
    rotated = Scratch("a_rotated", (problem.m // problem.top_k, problem.k), problem.dtype)
    return Schedule((TorchCall(torch_rotate, ("a", "rotation", "a_rotated")),), (rotated,))


def rotate_schedule(gpu: Gpu, blocks: int, size: int) -> Schedule:
    """From "x" and "rotation" into "out"."""
    tensors, width = ("x", "rotation", "out"), min(size, TILE_WIDTH)
    if gpu.arch == "cpu":
        return Schedule((TorchCall(torch_rotate, tensors),))
    arguments = {"blocks": blocks, "SIZE": size, "ROWS": TILE_ROWS, "WIDTH": width, "num_warps": 4, "num_stages": 2}
    return Schedule(
        (Launch(rotate_blocks, (ceil_div(blocks, TILE_ROWS) * ceil_div(size, width),), tensors, arguments),)
    )
