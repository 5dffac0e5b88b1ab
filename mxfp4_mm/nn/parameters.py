"""A layer's codes and scales as parameters: the checkpoint's shape and bytes outside, the kernels' layout inside.

Loaders find a module's tensors by the state dict's keys, compare shapes, and move or replace them without asking the
module. So the layout has to travel with the tensor, or shuffled bytes would be taken for plain ones.
"""

import functools
import warnings
from collections.abc import Sequence
from numbers import Number
from typing import Any, Self

import torch

from mxfp4_mm.nn.layout import Layout
from mxfp4_mm.runtime.compat import WrapperParameter, writes_an_argument

PLACEMENT = ("device", "non_blocking", "pin_memory")
HOW_TO_MERGE = "To merge an adapter, call model.dequantize() first: rounding to MXFP4 again would lose most of it"

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def unsupported(name: str) -> TypeError:
    return TypeError(
        f"an MXFP4 layer's weights are packed, so they do not support {name}: take their bytes from "
        "state_dict() and their values from mxfp4_mm.dequantize, and assign or load them whole"
        + (f". {HOW_TO_MERGE}" if name in ("add_", "__iadd__") else "")
    )


class PackedParameter(WrapperParameter):
    """A frozen uint8 parameter that can be moved, read and replaced whole. Its only memory is `packed`."""

    packed: torch.Tensor
    packing: Layout | None  # None while the bytes are plain. torch has taken the name `layout`.
    _is_hf_initialized = True  # transformers draws random values for any tensor without this mark.

    def __new__(cls, data: torch.Tensor, requires_grad: bool = False, **_: Any) -> Self:
        """Made as a Parameter is, which is how accelerate makes it, after casting the bytes to the old dtype.

        It does not say which tensor this is, so the bytes stay plain until their layer needs them.
        """
        if isinstance(data, cls):
            return cls.wrap(data.packed, data.packing, data.shape)
        if data.is_floating_point():
            data = data.to(torch.int16).to(torch.uint8)
        return cls.wrap(data.detach().view(torch.uint8), None, data.shape)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def wrap(
        cls, packed: torch.Tensor, packing: Layout | None, shape: Sequence[int], dtype: torch.dtype = torch.uint8
    ) -> Self:
        wrapper = cls.without_memory(shape, dtype, packed.device)
        wrapper.packed, wrapper.packing = packed, packing
        return wrapper

    def posing_as(self, dtype: torch.dtype) -> torch.Tensor:
        """The same parameter under a float dtype. Its values mean nothing as floats, so it cannot be computed with."""
        if torch.compiler.is_dynamo_compiling():
            return self.to(dtype)  # Dropped from the graph, as nothing reads its values.
        alias = self.wrap(self.packed, self.packing, self.shape, dtype)
        alias.__dict__ = self.__dict__  # Loaders mark what they have loaded with an attribute.
        return alias

    def overwrite(self, source: torch.Tensor) -> Self:
        """In place, so that captured graphs see the new weights."""
        if self.is_meta and not source.is_meta:
            raise ValueError("weights cannot be copied into a layer on the meta device: pass assign=True")
        if self.packing is None:
            self.packed.copy_(source.view(torch.uint8))
        else:
            self.packing.shuffle_into(self.packed, self.packing.checked("the tensor to copy", source, self.shape))
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, own = op.overloadpacket.__name__, kwargs or {}, args[0]
        if isinstance(own, PackedParameter):
            if name in ("detach", "alias"):
                with torch.inference_mode(own.is_inference()):  # A view must be of its base's kind.
                    return own.wrap(own.packed.detach(), own.packing, own.shape, own.dtype)
            if name in ("clone", "_to_copy", "empty_like", "zeros_like"):
                packed = op(own.packed, **{key: value for key, value in kwargs.items() if key in PLACEMENT})
                return own.wrap(packed, own.packing, own.shape, kwargs.get("dtype") or own.dtype)
            if name == "copy_":
                return own.overwrite(plain(args[1]))
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # Under inference_mode, `to` comes whole.
            return result

        # A write to a view would be lost. `view` is let through for torch.distributed, which copies back.
        reads = name in ("view", "copy_") or not (op.is_view or writes_an_argument(op))

        def read(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(read, value)]
            if isinstance(value, PackedParameter) and not (reads and (value.dtype == torch.uint8 or name == "equal")):
                raise unsupported(name)
            return plain(value)

        return op(*map(read, args), **{key: read(value) for key, value in kwargs.items()})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Layout | None, torch.dtype]]:
        return ["packed"], (self.packing, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], context: Any, shape: Sequence[int], _: Any) -> Self:
        packing, dtype = context
        return cls.wrap(inner["packed"], packing, shape, dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wrap, (self.packed, self.packing, tuple(self.shape), self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, device='{self.device}')"

    def module_load(self, other: torch.Tensor, assign: bool = False) -> torch.Tensor:
        """What load_state_dict swaps this for, if torch.__future__ is set to swap."""
        return (torch.empty_like(self, device=other.device) if assign else self).copy_(other).detach()

    def data_ptr(self) -> int:
        return self.packed.data_ptr()  # accelerate takes equal addresses for tied weights.

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode:  # No error, so that a whole model can be unfrozen.
            warnings.warn("MXFP4 weights stay frozen: to train such a layer, give it an adapter", stacklevel=2)
        return self

    def set_data(self, value: torch.Tensor) -> None:
        if value.device != self.device:
            raise ValueError(f"an MXFP4 layer's weights move with the layer: call layer.to('{value.device}')")
        self.copy_(value)

    data = property(torch.Tensor.detach, set_data)
    requires_grad = property(lambda self: False, requires_grad_)


def operate(self: PackedParameter, name: str, other: Any) -> Any:
    """torch's operators turn a TypeError into NotImplemented. That hides the cause, and makes `==` give False."""
    result = getattr(torch.Tensor, name)(self, other)
    if result is NotImplemented and isinstance(other, torch.Tensor | Number):
        raise unsupported(name)
    return result


for method in (f"__{each}__" for each in (*COMPARISONS, *(form + op for op in ARITHMETIC for form in ("", "r", "i")))):
    if hasattr(torch.Tensor, method):
        setattr(PackedParameter, method, functools.partialmethod(operate, method))


def plain(value: Any) -> Any:
    """A copy of a PackedParameter's bytes that is no part of a larger tensor, which safetensors would refuse."""
    if not isinstance(value, PackedParameter):
        return value
    result = value.packed if value.packing is None else value.packing.unshuffle(value.packed, value.shape)
    storage = result.untyped_storage()
    return result.clone() if storage is value.packed.untyped_storage() or storage.nbytes() > result.nbytes else result
