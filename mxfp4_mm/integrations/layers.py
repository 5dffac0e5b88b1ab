"""The layers that ours can replace: nn.Linear, and transformers' Conv1D and stacked experts, known by their form."""

from typing import Any

import torch
from torch import nn

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.layer import MXFP4Experts, MXFP4Linear, SwiGLU
from mxfp4_mm.nn.quantize import quantize

Layer = MXFP4Linear | MXFP4Experts
EXPERT_WEIGHTS, EXPERT_BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")


def is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_dense(module: nn.Module) -> bool:
    """A linear layer with float weights."""
    return (isinstance(module, nn.Linear) and not isinstance(module, MXFP4Linear)) or is_conv1d(module)


def is_experts(module: nn.Module) -> bool:
    """Any stack of matrices under that name, whether or not we can run it."""
    stacked = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    return stacked and "Expert" in type(module).__name__ and not isinstance(module, Layer)


def matrices(module: Any) -> list[torch.Tensor]:
    """The weights as [..., N, K]."""
    if is_dense(module):
        return [module.weight.mT if is_conv1d(module) else module.weight]
    return [weight.mT if module.is_transposed else weight for weight in (module.gate_up_proj, module.down_proj)]


def gate_of(experts: Any) -> SwiGLU | None:
    """The gate that gives what the module's own does. Models name its constants, and none names its formula."""
    limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
    alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", 1.0))
    limit, interleaved = None if limit == torch.inf else limit, not experts.is_concatenated
    values = torch.tensor([-300, -20, -3, -0.5, 0.25, 1, 2.5, 6, 20, 300], dtype=torch.float64, device="cpu")
    pairs = torch.cartesian_prod(values, values)
    given = experts._apply_gate((pairs if interleaved else pairs.T).reshape(1, -1).clone()).flatten()
    g, u = pairs.T
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    for offset in (0.0, 1.0):
        if torch.allclose(given, (u + offset) * g * torch.sigmoid(alpha * g)):
            return SwiGLU(interleaved=interleaved, limit=limit, alpha=alpha, offset=offset)
    return None


def obstacle(module: nn.Module) -> str | None:
    """Why no layer of ours computes what this dense layer or stack of experts does."""
    if isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward:
        return f"{type(module).__name__} has a forward of its own"
    if not is_dense(module):
        names = {name for name, _ in module.named_parameters()}
        if not hasattr(module, "_apply_gate") or names not in ({*EXPERT_WEIGHTS}, {*EXPERT_WEIGHTS, *EXPERT_BIASES}):
            return f"{type(module).__name__} is not a stack of gated experts with transformers' common interface"
        if gate_of(module) is None:
            return f"the gate of {type(module).__name__} is not SwiGLU"
    for weight in matrices(module):
        if weight.shape[-1] % GROUP_SIZE:
            return f"it has {weight.shape[-1]} input features, which is not a multiple of 32"
    return None


def empty_layer(module: Any, activation_bits: int, dtype: torch.dtype) -> Layer:
    """Our layer of the same size, on the meta device."""
    shape = matrices(module)[-1].shape
    if is_dense(module):
        layer = MXFP4Linear(shape[1], shape[0], module.bias is not None, "meta", dtype, activation_bits=activation_bits)
        vars(layer)["was_conv1d"] = is_conv1d(module)  # Other tools cannot read such a layer from a checkpoint.
        return layer
    bias, gate = hasattr(module, EXPERT_BIASES[0]), gate_of(module)
    assert gate is not None
    return MXFP4Experts(shape[0], shape[1], shape[2], bias, "meta", dtype, gate=gate, activation_bits=activation_bits)


def quantized_layer(module: nn.Module, activation_bits: int) -> Layer:
    """Our layer with the module's weights, on their device."""
    weights = matrices(module)
    layer = empty_layer(module, activation_bits, weights[0].dtype)
    codes_and_scales = [("weight", "weight_scale")]
    if not is_dense(module):
        codes_and_scales = [(f"{name}_blocks", f"{name}_scales") for name in EXPERT_WEIGHTS]
    state = {name: getattr(module, name).detach() for name, _ in layer.named_parameters() if name.endswith("bias")}
    for keys, weight in zip(codes_and_scales, weights, strict=True):
        state.update(zip(keys, quantize(weight), strict=True))
    layer.load_state_dict(state, assign=True)
    return layer.train(module.training)
