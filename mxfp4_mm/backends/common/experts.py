"""What the kernels of a layer of experts share: the gate between its GEMMs, and how its launches overlap."""

import math

import torch
import triton
import triton.language as tl

from mxfp4_mm.runtime.problem import GateConstants, Gpu


@triton.jit
def apply_gate(g: tl.tensor, u: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    """SwiGLU, in float32. The limits let a NaN through."""
    if float("inf") != LIMIT:
        g = tl.minimum(g, LIMIT, tl.PropagateNan.ALL)
        u = tl.maximum(tl.minimum(u, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    return (u + OFFSET) * g / (1 + tl.exp(-ALPHA * g))


def torch_gate(gate_up: torch.Tensor, gate: GateConstants) -> torch.Tensor:
    """The same in torch, for rows that hold g and u in turn."""
    (limit, alpha, offset), (g, u) = gate, gate_up.unflatten(1, (-1, 2)).unbind(2)
    if limit != math.inf:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return (u + offset) * g * torch.sigmoid(alpha * g)


@triton.jit
def follow_previous_launch(OVERLAP: tl.constexpr) -> None:
    """Hopper's programmatic dependent launch: lets the next launch start, then waits for the previous one's results."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def overlap_options(gpu: Gpu, first: bool = False) -> dict[str, bool]:
    """The arguments of a kernel that opens with `follow_previous_launch`. A call's first launch starts as any other."""
    return {"OVERLAP": True, "launch_pdl": not first} if gpu.arch == "sm90" else {"OVERLAP": False}
