"""The gradients of a call of the experts. The rounding of activations passes them straight through.

The forward pass keeps only its inputs, so gate_up's product is computed again. Every sum has a fixed order.
"""

from collections.abc import Collection

import torch

from mxfp4_mm.backends.common.gate_backward import TENSORS, gate_backward_schedule
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.rotation import rotation_gradient, run_rotation
from mxfp4_mm.nn.transposed import Routes
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.problem import ExpertOperands, GateConstants


def gradients(
    grad: torch.Tensor,
    operands: ExpertOperands,
    sizes: tuple[int, int, int],
    gate: GateConstants | None,
    bits: int,
    wanted: Collection[str],
) -> dict[str, torch.Tensor]:
    """By the names of the operands, of those that are wanted and perhaps more, in any float dtype."""
    x, ids, weights, up, up_scales, _, down, down_scales, down_bias, up_rotation, down_rotation = operands
    (experts, _, inner), (tokens, top_k) = sizes, ids.shape
    if not tokens:
        return {name: torch.zeros_like(getattr(operands, name)) for name in wanted}
    routes, found = Routes(ids, experts), {}
    first = operands._replace(down_b=None, down_scales=None, down_bias=None, down_rotation=None)
    factors = weights.flatten().float() if down is not None else x.new_ones(ids.numel(), dtype=torch.float32)

    # A row for each pair from here on. The router's weights, `factors`, are applied as late as they can be.
    rows = grad if down is None else routes.times_stack(grad, down, down_scales)
    if "down_rotation" in wanted and down_rotation is not None:
        gated, named = x if up is None else gemm.experts(first, inner, gate, bits), routes.has_expert.view(-1, 1)
        weighted = (rows * factors[:, None]).where(named, 0)
        found["down_rotation"] = rotation_gradient(gated.where(named, 0), weighted, down_rotation)
    if down_rotation is not None:
        rows = run_rotation(rows.to(x.dtype), down_rotation.T)
    if gate is not None:
        rows, dots = through_gate(gemm.experts(first, inner, None, bits), rows, factors, gate)
    if "x" in wanted and up is None:
        found["x"] = (rows * factors[:, None]).where(routes.has_expert.view(-1, 1), 0)
    elif "x" in wanted or "gate_up_rotation" in wanted:
        found["x"] = routes.times_stack(rows, up, up_scales).unflatten(0, ids.shape).sum(1)
        if up_rotation is not None:
            if "gate_up_rotation" in wanted:
                found["gate_up_rotation"] = rotation_gradient(x, found["x"], up_rotation)
            found["x"] = run_rotation(found["x"].to(x.dtype), up_rotation.T)
    if "gate_up_bias" in wanted:
        found["gate_up_bias"] = routes.sum_by_expert(rows)
    if "down_bias" in wanted:
        found["down_bias"] = routes.sum_by_expert((grad[:, None] * factors.view(tokens, top_k, 1)).flatten(0, 1))
    if "weights" in wanted and down is None:  # gate_up alone does not read them.
        found["weights"] = torch.zeros_like(weights)
    elif "weights" in wanted:
        if gate is None or bits != 16:  # `dots` lacks the rounding of the gate's result.
            gated = x if up is None else gemm.experts(first, inner, gate, bits)
            dots = (results_of_pairs(operands, gated, bits).unflatten(0, ids.shape) * grad[:, None].float()).sum(2)
        elif down_bias is not None:
            dots += (grad.float() @ down_bias.float().T).gather(1, ids.clamp(0, experts - 1).long()).flatten()
        found["weights"] = dots.view_as(ids).where(routes.has_expert, 0)
    return found


def through_gate(
    gate_up: torch.Tensor, grad: torch.Tensor, factors: torch.Tensor, gate: GateConstants
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of the gate's input and of `factors`, by which its result is multiplied."""
    tensors = gate_up, grad, factors, torch.empty_like(factors)
    types = tuple(
        (name, (tensor.dtype, tensor.data_ptr() % 16 == 0, True))  # Any may pass 2 GiB.
        for name, tensor in zip(TENSORS, tensors, strict=False)
    )
    result, where = (gate_up.shape, gate_up.dtype), (grad.device, active_driver())
    return gemm.pass_runner(gate_backward_schedule, (*grad.shape, gate), types, *result, *where)(tensors), tensors[-1]


def results_of_pairs(operands: ExpertOperands, gated: torch.Tensor, bits: int) -> torch.Tensor:
    """What the router's weights multiplied: the second product, with each pair as a token of its own."""
    ids = operands.ids.view(-1, 1)
    alone = ExpertOperands(gated, ids, gated.new_ones(ids.shape), None, None, None, *operands[6:9])
    return gemm.experts(alone._replace(down_rotation=operands.down_rotation), gated.shape[1], None, bits)
