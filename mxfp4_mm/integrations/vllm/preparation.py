"""Compiles the kernels of all of a model's layers at once, in other processes, while vLLM reads the weights."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from mxfp4_mm.nn.compilers import Request, compiling
from mxfp4_mm.warming import Job, start_jobs


class Method(Protocol):
    def kind(self, layer: Any) -> Hashable:
        """Layers of one kind need the same kernels."""

    def job(self, layer: Any) -> Job:
        """From the layer's shapes alone, as its weights may not have come."""


class Preparation:
    def __init__(self) -> None:
        self.layers = WeakKeyDictionary[Any, Method]()  # A load that fails must not keep them alive.
        self.kinds: set[Hashable] = set()
        self.max_tokens = 0
        self.helper = contextlib.ExitStack()
        self.request: Callable[[list[Request]], object] | None = None  # of a helper that waits for its work
        self.loads: list[Callable[[], None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Some models copy the engine's config as they are built. The copy takes no layer and no process along."""
        return Preparation, ()

    def add(self, method: Method, layer: Any, max_tokens: int) -> None:
        """As the layer is built. Meanwhile the helper imports torch."""
        self.request = self.request or self.helper.enter_context(compiling())
        self.layers[layer] = method
        self.max_tokens = max(self.max_tokens, max_tokens)

    def start(self) -> None:
        """When the first weight comes, by when every layer is whole."""
        request, self.request, jobs = self.request, None, []
        if request is None:
            return
        for layer, method in self.layers.items():
            is_left_out = any(parameter.is_meta for parameter in layer.parameters())  # As an unused vision tower is.
            if not is_left_out and (kind := method.kind(layer)) not in self.kinds:
                self.kinds.add(kind)
                jobs.append(method.job(layer))
        self.layers.clear()
        self.loads.append(start_jobs(jobs, self.max_tokens, request, progress=False))

    def finish(self) -> None:
        """Before vLLM captures graphs, every kernel must be loaded."""
        with self.helper:
            self.start()
            while self.loads:
                self.loads.pop()()
