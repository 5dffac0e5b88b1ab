"""Finds the tensors that a load has left out of a layer. vLLM checks none of a quantized model's.

One parameter holds several tensors, such as q, k and v, or one for each expert. A tensor has arrived if the layer's
loader copied into its rows. Some models write past the loaders, so it has also arrived if its rows are no longer blank.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mxfp4_mm.integrations.checkpoints.tensors import missing

BLANK = -0.0  # what a new parameter holds. Unlike +0, it is not what a bias starts its training from.


class Copies(TorchFunctionMode):
    """Collects the first and last address of each copy's destination."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[tuple[int, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.copy_ and not (into := args[0]).is_meta:
            last = sum((size - 1) * stride for size, stride in zip(into.shape, into.stride(), strict=True))
            first = into.untyped_storage().data_ptr() + into.storage_offset() * into.itemsize
            self.spans.append((first, first + max(last, 0) * into.itemsize))
        return function(*args, **kwargs or {})


class Arrivals:
    """Of one layer."""

    def __init__(self, is_dummy: bool, on_arrival: Callable[[], None]) -> None:
        self.is_dummy, self.on_arrival, self.is_reload = is_dummy, on_arrival, False
        self.tensors: dict[str, list[tuple[str, int]]] = {}  # of each parameter: their names and rows, in order
        self.spans: list[tuple[int, int]] = []

    def watched(self, load: Any) -> Callable[..., Any]:
        """A layer's loader. Like it, the result is a method of the layer."""
        function = load.__func__

        @functools.wraps(function)
        def watching(layer: Any, *args: Any, **kwargs: Any) -> Any:
            self.on_arrival()
            with Copies() as copies:
                result = function(layer, *args, **kwargs)
            self.spans += copies.spans
            return result

        return MethodType(watching, load.__self__)

    def check(self, layer: nn.Module) -> None:
        """Ends a load."""
        keys = self.tensors if self.is_reload or not self.is_dummy else ()
        absent = [name for key in keys for name in self.absent(key, getattr(layer, key).data)]
        was_reload, self.is_reload, self.spans = self.is_reload, True, []
        if absent and was_reload:
            raise ValueError(
                f"mxfp4_mm cannot reload a part of a layer, and {absent[0]} was not sent. "
                "Send all the tensors of each layer that vLLM fuses, or none of them. Restart vLLM first"
            )
        if absent:
            raise missing(list(dict.fromkeys(absent)))

    def absent(self, key: str, parameter: torch.Tensor) -> Iterator[str]:
        names, rows = zip(*self.tensors[key], strict=True)
        parts = parameter.flatten().split([count * parameter.numel() // sum(rows) for count in rows])
        starts = list(itertools.accumulate((part.nbytes for part in parts), initial=parameter.data_ptr()))
        copied: set[int] = set()
        for first, last in self.spans:
            copied.update(range(bisect.bisect(starts, first) - 1, bisect.bisect(starts, last)))
        for index, (name, part) in enumerate(zip(names, parts, strict=True)):
            if index not in copied and part.numel() and self.is_blank(key, part):
                yield name

    def is_blank(self, key: str, part: torch.Tensor) -> bool:
        if key == "bias":  # A linear layer makes its own, and leaves it uninitialised. A reload keeps its values.
            return bool(self.spans) and not self.is_reload
        if not part.is_floating_point():
            return not part.any()
        # A reload starts from +0, so one that passes the loaders cannot be told from a bias of zeros.
        return not part.any() and bool(self.spans if self.is_reload else part.signbit().all())
