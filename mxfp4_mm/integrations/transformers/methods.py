"""Replaces a method of one model, and of no other of its class."""

import weakref
from collections.abc import Callable
from typing import Any


def override(model: Any, function: Callable[..., Any]) -> None:
    setattr(model, function.__name__, Method(function, model))


class Method:
    """Calls its function on a shallow copy of the model, whose attributes the function is free to rebind.

    A bound method would tie the model in a cycle, and `del model` would free no memory. So this holds the model's
    attributes, and takes itself out of them when the model goes.
    """

    def __init__(self, function: Callable[..., Any], model: Any) -> None:
        attributes = vars(model)
        self.function, self.kind, self.attributes = function, type(model), attributes
        self.model = weakref.ref(model, lambda _: attributes.pop(function.__name__, None))

    @property
    def __func__(self) -> Callable[..., Any]:
        """torch.compile reads this of `named_parameters`, as of a bound method."""
        return self.function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = object.__new__(self.kind)
        vars(model).update(self.attributes)
        return self.function(model, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Method, (self.function, self.model())
