"""What both layers share: assigning, moving, saving, loading and pickling their packed parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.formats.validate import check_tensor
from mxfp4_mm.nn.activations import checked_bits
from mxfp4_mm.nn.layout import Layout
from mxfp4_mm.nn.parameters import PackedParameter, plain
from mxfp4_mm.nn.quantize import FLOAT_DTYPES
from mxfp4_mm.nn.rotation import own_rotation

# What the first release's pickles leave out, as it had no choice of either.
FIRST_RELEASE = {"activation_bits": 4, "_dtype": torch.bfloat16}


class Slot(NamedTuple):
    layout: Layout
    shape: tuple[int, ...]
    pickled_as: str


def checked_size(name: str, size: int, grouped: bool = False) -> int:
    if not isinstance(size, Integral):
        raise TypeError(f"{name} must be an integer, got {type(size).__name__}")
    if size < 0:
        raise ValueError(f"{name} must not be negative, got {size}")
    if grouped and size % GROUP_SIZE:
        raise ValueError(f"{name} must be a multiple of 32, got {size}")
    return int(size)


class PackedModule(nn.Module):
    """A layer whose codes and scales are PackedParameters, under the keys of its state dict."""

    activation_bits: int
    _dtype: torch.dtype
    _keys: tuple[str, ...]  # of the codes and scales
    _biases: tuple[str, ...]
    _rotations: tuple[str, ...]  # float32 buffers, or None
    _is_hf_initialized = True  # transformers resets any nn.Linear without this mark.

    def _slot(self, key: str) -> Slot:
        raise NotImplementedError

    def _input_width(self, rotation_key: str) -> int:
        raise NotImplementedError

    def _allocate(
        self, bias_shapes: list[tuple[int, ...]] | None, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype, which is the bias's, must be {' or '.join(map(str, FLOAT_DTYPES))}, got {dtype}")
        self._dtype = dtype or torch.get_default_dtype()
        for index, key in enumerate(self._biases):  # First, for those who ask a model's first parameter for its dtype.
            zeros = torch.zeros(bias_shapes[index], dtype=dtype, device=device) if bias_shapes else None
            self.register_parameter(key, None if zeros is None else nn.Parameter(zeros, requires_grad=False))
        for key in self._keys:
            layout, shape, _ = self._slot(key)
            zeros = torch.zeros(layout.packed_shape(shape), dtype=torch.uint8, device=device)
            self.register_parameter(key, PackedParameter.wrap(zeros, layout, shape))  # type: ignore[arg-type]
        for key in self._rotations:
            self.register_buffer(key, None)

    def _copy_bias(
        self, key: str, name: str, bias: torch.Tensor | None, shape: tuple[int, ...], device: torch.device
    ) -> None:
        if bias is not None:
            check_tensor(name, bias, FLOAT_DTYPES, shape, device)
            copy = bias.detach().clone(memory_format=torch.contiguous_format)
            setattr(self, key, nn.Parameter(copy, requires_grad=False))

    def _bias(self, key: str) -> Any:
        parameters = self._parameters
        return parameters[key] if key in parameters else getattr(self, key)  # A parametrization moves it.

    def _rotation(self, key: str) -> torch.Tensor | None:
        return self._buffers[key]

    def _own_rotation(self, key: str, name: str, rotation: torch.Tensor) -> torch.Tensor:
        return own_rotation(name, rotation, self._input_width(key), getattr(self, self._keys[1]).device)

    def _rotations_repr(self) -> str:
        return "".join(f", {key}={len(held)}" for key in self._rotations if (held := self._rotation(key)) is not None)

    def _float_dtype(self) -> torch.dtype:
        """The dtype that the layer expects of its input."""
        for key in self._biases:
            if (bias := self._bias(key)) is not None:
                return bias.dtype
        return self._dtype

    def _packed(self, key: str) -> torch.Tensor:
        """What the kernels read. torch.func.functional_call lends plain tensors, which are packed for that call."""
        tensor: Any = self._parameters[key]  # Module.__getattr__ would cost more than all of a call's checks.
        if isinstance(tensor, PackedParameter) and tensor.packing is not None:
            return tensor.packed
        layout, shape, _ = self._slot(key)
        if not isinstance(tensor, PackedParameter):
            return layout.shuffle(layout.checked(key, tensor, shape))
        if torch.compiler.is_compiling():  # A graph cannot change its parameters.
            return layout.shuffle(tensor.packed)
        with torch.inference_mode(tensor.packed.is_inference()):  # accelerate loaded it, and left the bytes plain.
            setattr(self, key, tensor)  # A new parameter, as another thread may be reading this one.
        return self._packed(key)

    def _checked(self, key: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it is packed as this key is, or else its plain bytes."""
        layout, shape, _ = self._slot(key)
        fits = isinstance(tensor, PackedParameter) and tensor.packing == layout and tensor.shape == shape
        return tensor if fits else layout.checked(name, plain(tensor), shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation_bits":
            value = checked_bits(value)
        if name in self._rotations and value is not None:
            value = self._own_rotation(name, name, value)
        if name not in self._keys:
            super().__setattr__(name, value)
            return
        if isinstance(value, torch.Tensor) and value.dtype in FLOAT_DTYPES and not isinstance(value, PackedParameter):
            raise TypeError(
                f"{name} of an {type(self).__name__} takes MXFP4 bytes, got {value.dtype}: use mxfp4_mm.quantize. "
                "It cannot be tied to an embedding: for such an output head, set config.tie_word_embeddings = False"
            )
        layout, shape, _ = self._slot(name)
        value_bytes = self._checked(name, name, value)
        packed = value_bytes.packed if isinstance(value_bytes, PackedParameter) else layout.pack(value_bytes)
        parameter = PackedParameter.wrap(packed, layout, shape)
        parameter.__dict__ = value.__dict__ | parameter.__dict__  # A loader's marks.
        self._parameters[name] = parameter  # type: ignore[assignment]

    @contextmanager
    def _without_packed(self) -> Iterator[dict[str, Any]]:
        """Hide the codes and scales from nn.Module, which goes on to treat the other tensors as it always does."""
        hidden = {key: self._parameters.pop(key) for key in self._keys}
        try:
            yield hidden
        finally:
            self._parameters.update(hidden)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """nn.Module would swap the parameters' contents, which it cannot once torch.compile has seen them."""
        for key in self._keys:
            self._packed(key)  # Packs what accelerate has loaded: it ends by moving the model.
        rotations = {key: rotation for key in self._rotations if (rotation := self._rotation(key)) is not None}
        with self._without_packed() as hidden:
            super()._apply(fn, recurse)
            for key, rotation in rotations.items():  # Rounded, it would no longer match the weights.
                if (moved := getattr(self, key)).dtype != rotation.dtype:
                    self._buffers[key] = rotation.to(moved.device)
            for key, old in hidden.items():
                if (packed := fn(old.packed).to(torch.uint8)) is not old.packed:  # Module.type casts integers too.
                    hidden[key] = old.wrap(packed, old.packing, old.shape)
                    hidden[key].__dict__ = old.__dict__ | hidden[key].__dict__
            self._dtype = fn(old.packed.new_empty(0, dtype=self._dtype)).dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weights = {prefix + key: plain(self._parameters[key]) for key in self._keys}
        destination.update(weights)  # For their place, before the biases.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(weights)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """torch loads the tensors. Before that, each form that codes and scales come in becomes the layer's own."""
        causes, earlier = [], len(error_msgs)
        for key in self._keys:
            if (name := prefix + key) in state_dict:
                try:
                    state_dict[name] = self._checked(key, name, state_dict[name])
                except (TypeError, ValueError) as error:
                    causes.append(str(error))
        for key in self._rotations:  # The layer takes one that it lacks, as its weights are of no use without it.
            if (name := prefix + key) in state_dict:
                try:
                    rotation, held = self._own_rotation(key, name, state_dict[name]), self._rotation(key)
                except (TypeError, ValueError) as error:
                    error_msgs.append(str(error))
                    del state_dict[name]
                else:
                    self._buffers[key] = held if held is not None and held.shape == rotation.shape else rotation
        report = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *report)
        if error_msgs[earlier:]:  # Otherwise a load hook has mended the tensor.
            error_msgs += causes

    def __getstate__(self) -> dict[str, Any]:
        """The packed tensors as buffers, which names no class but the layer's: torch.load must be told of each."""
        state = super().__getstate__()
        packed = {self._slot(key).pickled_as: self._packed(key) for key in self._keys}
        parameters = {key: tensor for key, tensor in self._parameters.items() if key not in self._keys}
        return state | {"_parameters": parameters, "_buffers": state["_buffers"] | packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(FIRST_RELEASE | state | {"_buffers": dict.fromkeys(self._rotations) | state["_buffers"]})
        for key in self._keys:
            layout, shape, name = self._slot(key)
            self._parameters[key] = PackedParameter.wrap(self.get_buffer(name), layout, shape)  # type: ignore[assignment]
            delattr(self, name)
