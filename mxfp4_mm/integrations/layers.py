"""The layers that ours can replace: nn.Linear, and transformers' Conv1D and stacked experts, known by their form."""

import contextlib
import copy
import functools
import inspect
import math
from typing import Any

import torch
from torch import nn

from mxfp4_mm.formats.layouts import shuffled_codes_shape
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.layer import MXFP4Experts, MXFP4Linear, SwiGLU
from mxfp4_mm.nn.experts_op import MAX_EXPERTS, MAX_TOP_K
from mxfp4_mm.nn.quantize import quantize
from mxfp4_mm.warming import configured_top_k

Layer = MXFP4Linear | MXFP4Experts
EXPERT_WEIGHTS, EXPERT_BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
PRODUCT_NAMES = {"weight", "bias", "T", "t", "torch", "nn", "functional", "F", "linear", "matmul", "super", "forward"}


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
    return [weight_rows(module, key) for key in weight_keys(module)]


def weight_keys(module: nn.Module) -> tuple[str, ...]:
    """The names of the 16-bit weights that a layer has, or that one of ours stands for."""
    return EXPERT_WEIGHTS if is_experts(module) or isinstance(module, MXFP4Experts) else ("weight",)


def weight_rows(module: nn.Module, key: str) -> torch.Tensor:
    weight = getattr(module, key)
    return weight.mT if is_conv1d(module) or (is_experts(module) and module.is_transposed) else weight


def rotation_key(weight_key: str) -> str:
    return "rotation" if weight_key == "weight" else f"{weight_key}_rotation"


class ModelGate:
    """The gate of transformers' experts, run by a copy of them that has no weights. Pickles know it by this name."""

    def __init__(self, experts: Any) -> None:
        self.experts = copy.deepcopy(experts, {id(weight): None for weight in experts.parameters()})
        self.interleaved = not experts.is_concatenated

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        return self.experts._apply_gate(gate_up)

    def __repr__(self) -> str:
        return f"ModelGate({type(self.experts).__name__})"


def gate_of(experts: Any) -> SwiGLU | ModelGate:
    """A SwiGLU if one gives what the module's own gate does. Models name its constants, and none names its formula."""
    limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
    alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", 1.0))
    limit, interleaved = None if limit == torch.inf else limit, not experts.is_concatenated
    values = torch.tensor([-300, -20, -3, -0.5, 0.25, 1, 2.5, 6, 20, 300], dtype=torch.float64, device="cpu")
    pairs = torch.cartesian_prod(values, values)
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # Another gate may not take this width.
        given = experts._apply_gate((pairs if interleaved else pairs.T).reshape(1, -1).clone()).flatten()
        g, u = pairs.T
        if limit is not None:
            g, u = g.clamp(max=limit), u.clamp(-limit, limit)
        for offset in (0.0, 1.0):
            if torch.allclose(given, (u + offset) * g * torch.sigmoid(alpha * g)):
                return SwiGLU(interleaved=interleaved, limit=limit, alpha=alpha, offset=offset)
    return ModelGate(experts)


def top_k_of(experts: nn.Module) -> int | None:
    """The most experts that the model's config gives a token."""
    return configured_top_k(getattr(experts, "config", None))


@functools.cache
def only_multiplies(kind: type) -> bool:
    """Whether a subclass's forward names nothing that could make it differ, and agrees with nn.Linear on a sample."""
    for base in (base for base in kind.__mro__ if issubclass(base, nn.Linear)):
        code = getattr(inspect.unwrap(base.forward), "__code__", None)
        if code is None or code.co_argcount + code.co_kwonlyargcount != 2 or not set(code.co_names) <= PRODUCT_NAMES:
            return False
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = torch.randn(3, 32, 32, generator=generator, dtype=torch.float64, device="cpu")
    sample = nn.Linear(32, 32, device="meta")
    sample.__class__, sample.weight, sample.bias = kind, nn.Parameter(weight), nn.Parameter(bias[0])
    try:
        result = sample.forward(x)
    except (RuntimeError, IndexError):
        return False
    return isinstance(result, torch.Tensor) and result.shape == x.shape and result.allclose(x @ weight.T + bias[0])


def obstacle(module: nn.Module) -> str | None:
    """Why no layer of ours computes what this dense layer or stack of experts does."""
    kind: type = type(module)
    names = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if is_dense(module):
        if isinstance(module, nn.Linear) and not only_multiplies(kind):
            return f"{kind.__name__} has a forward of its own"
        if names - {"weight", "bias"} or "weight" not in names:
            return f"{kind.__name__} holds other tensors than a weight and a bias"
    elif (
        not hasattr(module, "_apply_gate")
        or names not in ({*EXPERT_WEIGHTS}, {*EXPERT_WEIGHTS, *EXPERT_BIASES})
        or getattr(module, "has_post_expert_norm", False)
    ):
        return f"{kind.__name__} is not a stack of gated experts with transformers' common interface"
    elif (count := len(matrices(module)[0])) > MAX_EXPERTS:
        return f"it has {count} experts, and the limit is {MAX_EXPERTS}"
    elif (top_k := top_k_of(module) or 0) > MAX_TOP_K:
        return f"a token takes {top_k} of its experts, and the limit is {MAX_TOP_K}"
    for weight in matrices(module):
        n, k = weight.shape[-2:]
        if k % GROUP_SIZE:
            return f"it has {k} input features, which is not a multiple of 32"
        if not weight.numel():
            return "its weight is empty"
        if math.prod(shuffled_codes_shape(n, k)) >= 2**31:
            return f"its packed weight, {n} by {k}, would not be under 2 GiB"
    return None


def empty_layer(module: Any, activation_bits: int, dtype: torch.dtype) -> Layer:
    """Our layer of the same size, on the meta device."""
    shape = matrices(module)[-1].shape
    if is_dense(module):
        layer = MXFP4Linear(shape[1], shape[0], module.bias is not None, "meta", dtype, activation_bits=activation_bits)
        vars(layer)["was_conv1d"] = is_conv1d(module)  # Other tools cannot read such a layer from a checkpoint.
        return layer
    bias, gate = hasattr(module, EXPERT_BIASES[0]), gate_of(module)
    stack = MXFP4Experts(shape[0], shape[1], shape[2], bias, "meta", dtype, gate=gate, activation_bits=activation_bits)
    stack.is_transposed = module.is_transposed  # PEFT's wrapper keeps this orientation after model.dequantize().
    return stack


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
