"""The backward pass of SwiGLU, in float32 and in one pass over its input."""

from functools import partial

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.common.groups import split_pairs
from mxfp4_mm.runtime.problem import GateConstants, Gpu
from mxfp4_mm.runtime.schedule import Launch, Schedule, TorchCall

TENSORS = ("gate_up", "grad", "factors", "dots", "out")


@triton.jit
def gate_backward(
    gate_up: tl.tensor,
    grad: tl.tensor,
    factors: tl.tensor,
    dots: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A workgroup takes one row."""
    row = tl.program_id(0).to(tl.int64)
    factor, dot = tl.load(factors + row), tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column, pair = first + tl.arange(0, BLOCK)[None, :], 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        g, u = split_pairs(tl.load(gate_up + row * 2 * WIDTH + pair, pair < 2 * WIDTH, 0).to(tl.float32))
        incoming = tl.load(grad + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
        g_capped, u_clamped = g > LIMIT, tl.abs(u) > LIMIT
        g, u = tl.where(g_capped, LIMIT, g), tl.where(u_clamped, tl.where(u < 0, -LIMIT, LIMIT), u) + OFFSET
        sigmoid = 1 / (1 + tl.exp(-ALPHA * g))
        dot += incoming * u * g * sigmoid
        incoming *= factor * sigmoid
        for_g = tl.where(g_capped, 0, incoming * u * (1 + ALPHA * g * (1 - sigmoid)))
        both = tl.interleave(for_g, tl.where(u_clamped, 0, incoming * g))
        tl.store(out + row * 2 * WIDTH + pair, both.to(out.dtype.element_ty), pair < 2 * WIDTH)
    tl.store(dots + row, tl.sum(dot))


def torch_gate_backward(
    gate: GateConstants,
    gate_up: torch.Tensor,
    grad: torch.Tensor,
    factors: torch.Tensor,
    dots: torch.Tensor,
    out: torch.Tensor,
) -> None:
    (limit, alpha, offset), g, u = gate, gate_up[:, 0::2].float(), gate_up[:, 1::2].float()
    g_capped, u_clamped = g > limit, u.abs() > limit
    g, u = g.clamp(max=limit), u.clamp(-limit, limit) + offset
    sigmoid = torch.sigmoid(alpha * g)
    dots.copy_((grad * u * g * sigmoid).sum(1))
    incoming = grad * sigmoid * factors[:, None]
    out[:, 0::2] = torch.where(g_capped, 0, incoming * u * (1 + alpha * g * (1 - sigmoid)))
    out[:, 1::2] = torch.where(u_clamped, 0, incoming * g)


def gate_backward_schedule(gpu: Gpu, rows: int, width: int, gate: GateConstants) -> Schedule:
    """The gate took "gate_up" [rows, 2 * width], and its result's gradient is "grad" with each row times its factor.

    "out" gets the gradient of "gate_up", and "dots" that of "factors": each row of "grad" times the gate's result.
    """
    if gpu.arch == "cpu":
        return Schedule((TorchCall(partial(torch_gate_backward, gate), TENSORS),))
    arguments = dict(zip(("LIMIT", "ALPHA", "OFFSET"), gate, strict=True), WIDTH=width, BLOCK=1024, num_warps=4)
    return Schedule((Launch(gate_backward, (rows,), TENSORS, arguments),))
