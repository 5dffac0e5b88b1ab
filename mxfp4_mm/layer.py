"""The two layers and the experts' gate. Pickles, and torch.load's safe classes, know them by this module's name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch
from torch import nn

from mxfp4_mm.backends.common.experts import torch_gate
from mxfp4_mm.formats.checkpoint import GROUP_BYTES, plain_codes, plain_pair
from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.formats.validate import check_dtype
from mxfp4_mm.nn.activations import autocast, autocast_dtype, checked_bits
from mxfp4_mm.nn.experts_op import MAX_EXPERTS, checked_operands, first_half, run_experts, second_half
from mxfp4_mm.nn.functional import shuffled_linear
from mxfp4_mm.nn.layout import Layout, interleave
from mxfp4_mm.nn.low_rank import LowRank
from mxfp4_mm.nn.module import PackedModule, Slot, checked_size
from mxfp4_mm.nn.parameters import PackedParameter, plain
from mxfp4_mm.nn.quantize import FLOAT_DTYPES, quantize
from mxfp4_mm.nn.rotation import own_rotation, rotate, rotated_weight, runs_apart
from mxfp4_mm.nn.stand_ins import AdaptableStacks
from mxfp4_mm.runtime.problem import ExpertOperands, GateConstants


class MXFP4Linear(PackedModule, nn.Linear):
    """nn.Linear with frozen MXFP4 weights. The constructor gives zeros, to be loaded into.

    It holds only the shuffled weights. Its state_dict holds plain ones: `weight` [N, K/2] and `weight_scale` [N, K/32].
    """

    _keys, _biases, _rotations = ("weight", "weight_scale"), ("bias",), ("rotation",)
    weight_scale: torch.Tensor
    rotation: torch.Tensor | None
    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = torch.bfloat16,
        *,
        activation_bits: int = 16,
        rotation: torch.Tensor | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a float weight.
        self.in_features = checked_size("in_features", in_features, grouped=True)
        self.out_features = checked_size("out_features", out_features)
        self.activation_bits = activation_bits
        self._allocate([(self.out_features,)] if bias else None, device, dtype)
        self.rotation = rotation

    @classmethod
    def from_packed(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        activation_bits: int = 16,
        rotation: torch.Tensor | None = None,
    ) -> Self:
        """A layer from a checkpoint's tensors: codes [N, K/2] or [N, K/32, 16], and scales [N, K/32]."""
        codes, scales = plain_pair(plain(codes), plain(scales), rank=2)
        layer = cls(2 * codes.shape[1], len(codes), bias=False, device="meta", activation_bits=activation_bits)
        layer._copy_bias("bias", "bias", bias, (len(codes),), codes.device)
        layer.weight, layer.weight_scale = codes, scales  # type: ignore[misc]
        layer.rotation = rotation
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, activation_bits: int = 16, rotation: torch.Tensor | None = None) -> Self:
        """Quantize a linear layer, on its device, with its weights rotated to match. The layer is left as it is."""
        if not isinstance(linear, nn.Linear) or isinstance(linear, MXFP4Linear):
            raise TypeError(f"linear must be a torch.nn.Linear with float weights, got {type(linear).__name__}")
        checked_size("linear.in_features", linear.in_features, grouped=True)
        check_dtype("linear.weight", linear.weight, FLOAT_DTYPES)
        activation_bits = checked_bits(activation_bits)
        weight: torch.Tensor = linear.weight
        if rotation is not None:
            weight = rotated_weight(weight, own_rotation("rotation", rotation, linear.in_features, weight.device))
        layer = cls.from_packed(*quantize(weight), linear.bias, activation_bits=activation_bits, rotation=rotation)
        layer._dtype = linear.weight.dtype
        return layer

    def reset_parameters(self) -> None:
        """Zeros, as the constructor gives."""
        for parameter in self.parameters():
            parameter.data.copy_(torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device))

    def _slot(self, key: str) -> Slot:
        n, k = self.out_features, self.in_features
        if key == "weight":
            return Slot(Layout(scales=False), (n, k // 2), "_codes")
        return Slot(Layout(scales=True), (n, k // GROUP_SIZE), "_scales")

    def _input_width(self, rotation_key: str) -> int:
        return self.in_features

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The codes, under the dtype that the layer expects of its input: parents cast that to `weight.dtype`."""
        codes: Any = self._parameters.get("weight")
        if codes is None:
            raise AttributeError("weight")
        dtype = self._float_dtype()
        return codes.posing_as(dtype) if isinstance(codes, PackedParameter) else codes.view(torch.uint8).to(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes, scales, bias = self._packed("weight"), self._packed("weight_scale"), self._bias("bias")
        if scales.device != codes.device:
            raise ValueError(f"weight and weight_scale must be on one device, got {codes.device} and {scales.device}")
        if bias is not None and bias.dtype == torch.float32 and autocast_dtype(bias) is None:
            raise TypeError("the layer's bias is float32: call .to(torch.bfloat16) or .half(), and pass x likewise")
        n, k = self.out_features, self.in_features
        return shuffled_linear(x, codes, scales, n, k, bias, self.activation_bits, self._rotation("rotation"))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, activation_bits={self.activation_bits}{self._rotations_repr()}"


@dataclass(frozen=True)
class SwiGLU:
    """(u + offset) * g * sigmoid(alpha * g), with g capped above at `limit` and u clamped to it on both sides.

    Interleaved, g is the even rows of gate_up and u the odd ones. Otherwise g is the first half.
    """

    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"interleaved must be True or False, got {self.interleaved!r}")
        for name in ("alpha", "offset") if self.limit is None else ("limit", "alpha", "offset"):
            value = getattr(self, name)
            if not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {value!r}")
            if name != "limit" and not math.isfinite(value):
                raise ValueError(f"{name} must be finite, got {value}")
            object.__setattr__(self, name, float(value))
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit must be positive, or None for no limit, got {self.limit}")

    @classmethod
    def gpt_oss(cls) -> Self:
        return cls(interleaved=True, limit=7.0, alpha=1.702, offset=1.0)


Gate = Callable[[torch.Tensor], torch.Tensor]  # Any other: [rows, 2I] to [rows, I], each row by itself.
PLAIN_GATE = SwiGLU()
# One for both inputs of the experts, or those of gate_up and of down.
Rotations = torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None] | None


def is_in_halves(gate: SwiGLU | Gate) -> bool:
    """Whether the kernels need gate_up's rows in another order than they come in."""
    return isinstance(gate, SwiGLU) and not gate.interleaved


class MXFP4Experts(AdaptableStacks):
    """The sum, over each token's chosen experts, of weight * down(gate(gate_up(x))). It has no router.

    It holds only the shuffled weights. Its state_dict holds plain ones, under gpt-oss's names.
    """

    _keys = ("gate_up_proj_blocks", "gate_up_proj_scales", "down_proj_blocks", "down_proj_scales")
    _biases = ("gate_up_proj_bias", "down_proj_bias")
    _rotations = ("gate_up_proj_rotation", "down_proj_rotation")
    gate_up_proj_rotation: torch.Tensor | None
    down_proj_rotation: torch.Tensor | None
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = torch.bfloat16,
        *,
        gate: SwiGLU | Gate = PLAIN_GATE,
        activation_bits: int,
        rotation: Rotations = None,
    ) -> None:
        super().__init__()
        self.num_experts = e = checked_size("num_experts", num_experts)
        self.hidden_size = h = checked_size("hidden_size", hidden_size, grouped=True)
        self.intermediate_size = i = checked_size("intermediate_size", intermediate_size, grouped=True)
        if not 1 <= e <= MAX_EXPERTS:
            raise ValueError(f"num_experts must be from 1 to {MAX_EXPERTS}, got {e}")
        if not (h and i):
            raise ValueError(f"hidden_size and intermediate_size must be positive, got {h} and {i}")
        self.gate, self.activation_bits = gate, activation_bits
        self._allocate([(e, 2 * i), (e, h)] if bias else None, device, dtype)
        self._set_rotations(rotation)
        self._add_stand_ins()

    @classmethod
    def from_packed(
        cls,
        gate_up_codes: torch.Tensor,
        gate_up_scales: torch.Tensor,
        down_codes: torch.Tensor,
        down_scales: torch.Tensor,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        gate: SwiGLU | Gate = PLAIN_GATE,
        activation_bits: int,
        rotation: Rotations = None,
    ) -> Self:
        """A layer from a checkpoint's stacks: gate_up of [E, 2I, H] elements and down of [E, H, I]."""
        e, n, width = plain_codes("gate_up_codes", plain(gate_up_codes), rank=3).shape
        if n % (2 * GROUP_SIZE):
            raise ValueError(f"gate_up_codes must have 2I rows for each expert, with I a multiple of 32, got {n}")
        layer = cls(e, 2 * width, n // 2, device="meta", gate=gate, activation_bits=activation_bits)
        device = gate_up_codes.device
        layer._copy_bias("gate_up_proj_bias", "gate_up_bias", gate_up_bias, (e, n), device)
        layer._copy_bias("down_proj_bias", "down_bias", down_bias, (e, 2 * width), device)
        names = "gate_up_codes", "gate_up_scales", "down_codes", "down_scales"
        tensors = gate_up_codes, gate_up_scales, down_codes, down_scales
        for key, name, tensor in zip(cls._keys, names, tensors, strict=True):
            checked = layer._checked(key, name, plain(tensor))
            if tensor.device != device:
                raise ValueError(f"{name} must be on the same device as gate_up_codes, {device}, got {tensor.device}")
            setattr(layer, key, checked)
        layer._set_rotations(rotation)
        return layer

    def _set_rotations(self, rotation: Rotations) -> None:
        pair = rotation if isinstance(rotation, tuple | list) else (rotation, rotation)
        if len(pair) != 2:
            raise ValueError(f"rotation must be a tensor, or a pair for gate_up and down, got {len(pair)} items")
        self.gate_up_proj_rotation, self.down_proj_rotation = pair

    def _input_width(self, rotation_key: str) -> int:
        return self.hidden_size if rotation_key.startswith("gate_up") else self.intermediate_size

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gate":
            if isinstance(value, type) or not (isinstance(value, SwiGLU) or callable(value)):
                raise TypeError(f"gate must be an mxfp4_mm.SwiGLU, a function or a module, got {value!r}")
            if hasattr(self, "gate"):
                if is_in_halves(value) != is_in_halves(self.gate):
                    raise ValueError(
                        "gate.interleaved cannot change, nor can a SwiGLU in halves trade places with "
                        "another kind of gate, as the weights were packed by it: make a new layer"
                    )
                del self.gate  # torch lets only a module replace a module.
        super().__setattr__(name, value)

    @property
    def interleaved(self) -> bool:
        """Whether gate_up's rows are known to be g and u in turn, for a checkpoint that stores them apart."""
        return getattr(self.gate, "interleaved", False)

    def _slot(self, key: str) -> Slot:
        e, h, i = self.num_experts, self.hidden_size, self.intermediate_size
        first = key.startswith("gate_up")
        layout = Layout(scales=key.endswith("scales"), halves=first and is_in_halves(self.gate))
        shape = (e, 2 * i, h // GROUP_SIZE) if first else (e, h, i // GROUP_SIZE)
        return Slot(layout, shape if layout.scales else (*shape, GROUP_BYTES), f"_{key}")

    def _operands(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> ExpertOperands:
        up_bias, down_bias = self._bias("gate_up_proj_bias"), self._bias("down_proj_bias")
        if isinstance(x, torch.Tensor) and (dtype := autocast_dtype(x)) is not None:
            x, up_bias, down_bias = autocast(x, dtype), autocast(up_bias, dtype), autocast(down_bias, dtype)
        if up_bias is not None and is_in_halves(self.gate):
            up_bias = interleave(up_bias)
        up, up_scales, down, down_scales = map(self._packed, self._keys)
        rotations = self._rotation("gate_up_proj_rotation"), self._rotation("down_proj_rotation")
        operands = ExpertOperands(x, ids, weights, up, up_scales, up_bias, down, down_scales, down_bias, *rotations)
        return checked_operands(operands)

    def _kernel_gate(self) -> GateConstants | None:
        """None for a gate that the kernels lack."""
        if not isinstance(gate := self.gate, SwiGLU):
            return None
        return (math.inf if gate.limit is None else gate.limit, gate.alpha, gate.offset)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """[T, H], [T, k] and [T, k] to a new [T, H]. An id of -1 adds nothing; any other bad id makes its row NaN."""
        operands, inner, bits = self._operands(x, topk_ids, topk_weights), self.intermediate_size, self.activation_bits
        x, (up_update, down_update) = operands.x, self._updates()  # An adapter takes an input before its rotation.
        if runs_apart(operands.gate_up_rotation):
            operands = operands._replace(x=rotate(x, operands.gate_up_rotation), gate_up_rotation=None)
        if self._is_one_call() and up_update is None and down_update is None:
            return run_experts(operands, inner, self._kernel_gate(), bits)
        second = operands = second_half(operands, self._gated(operands, x, up_update))
        if runs_apart(second.down_rotation):
            second = second._replace(x=rotate(second.x, second.down_rotation), down_rotation=None)
        result = run_experts(second, inner, None, bits)
        return result if down_update is None else down_update.added_to(result, *operands[:3])

    def _gated(self, operands: ExpertOperands, x: torch.Tensor, update: LowRank | None) -> torch.Tensor:
        """The gate's result, [T * k, I]."""
        ids, constants = operands.ids, self._kernel_gate()
        in_kernel = constants if update is None else None
        rows = run_experts(first_half(operands), self.intermediate_size, in_kernel, self.activation_bits)
        # Unwritten rows may hold NaN, which would reach the gradients of parameters. A trace serves both modes.
        if torch.is_grad_enabled() or torch.jit.is_tracing():
            rows = rows.where(((ids >= 0) & (ids < self.num_experts)).view(-1, 1), 0)
        if update is not None:
            update = update._replace(b=interleave(update.b)) if is_in_halves(self.gate) else update
            rows = rows + update(x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1), ids.flatten())
        if not isinstance(self.gate, SwiGLU):
            return self.gate(rows)
        return rows if constants is None or update is None else torch_gate(rows, constants)

    def _is_one_call(self) -> bool:
        return isinstance(self.gate, SwiGLU) and not runs_apart(self._rotation("down_proj_rotation"))

    def _calls(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> list[tuple[ExpertOperands, GateConstants | None]]:
        """Each call that `forward` makes, to compile for. The gate's result is left uninitialised."""
        operands, gate = self._operands(x, ids, weights), self._kernel_gate()
        up_rotation, down_rotation = (None if runs_apart(each) else each for each in operands[-2:])
        operands = operands._replace(gate_up_rotation=up_rotation, down_rotation=down_rotation)
        if self._is_one_call():
            return [(operands, gate)]
        gated = x.new_empty(ids.numel(), self.intermediate_size)
        return [(first_half(operands), gate), (second_half(operands, gated), None)]

    def extra_repr(self) -> str:
        names = "num_experts", "hidden_size", "intermediate_size", "gate", "activation_bits"
        bias = self.gate_up_proj_bias is not None or self.down_proj_bias is not None
        return ", ".join(f"{name}={getattr(self, name)}" for name in names) + f", bias={bias}{self._rotations_repr()}"
