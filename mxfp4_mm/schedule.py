"""What a kernel is told (Problem), and how it describes its work (Plan, Schedule, Launch)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import torch

# Kernels address a tensor with signed 32-bit byte offsets.
MAX_BYTES = 2**31 - 1


class Problem(NamedTuple):
    """Everything about a call but the values in its tensors. M >= 1, N >= 1 and K % 32 == 0."""

    m: int
    n: int
    k: int
    dtype: torch.dtype  # of A, the bias and the result: bfloat16 or float16
    a_strides: tuple[int, ...]  # of A's rows and columns, in elements
    has_bias: bool = False


# Takes (a, b, scales, bias) and returns a new [M, N] tensor.
Runner = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Launch:
    """One kernel launch.

    `tensors` names the kernel's leading parameters, in order: "a", "b", "scales", "bias" (None if there is none),
    "out", or a scratch tensor. `arguments` holds its other parameters and Triton's options, such as num_warps.
    """

    kernel: Any
    grid: tuple[int, ...]
    tensors: tuple[str, ...]
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Schedule:
    """The launches of one call, and the uninitialised scratch tensors they share: name -> (shape, dtype)."""

    launches: tuple[Launch, ...]
    scratch: dict[str, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan(ABC):
    """An algorithm with its tile. A subclass's fields are the keys of its entries in configs.py."""

    kernel: ClassVar[str]

    @abstractmethod
    def prepare(self, problem: Problem) -> Schedule | Runner:
        """Describe the Triton launches that solve the problem, or return a function that solves it."""

    def require(self, name: str, allowed: Container[int | str]) -> None:
        value = getattr(self, name)
        if isinstance(value, float) or value not in allowed:
            raise ValueError(f"'{name}' of the {self.kernel} kernel must be in {allowed}, not {value!r}")

    def entry(self) -> dict[str, str | int]:
        """This plan as configs.py spells it, with defaults left out."""
        defaults = {option.name: option.default for option in fields(self)}
        return {"kernel": self.kernel} | {key: value for key, value in asdict(self).items() if value != defaults[key]}

    def __str__(self) -> str:
        return " ".join(str(value) if key == "kernel" else f"{key}={value}" for key, value in self.entry().items())


def check_reach(name: str, size: int) -> None:
    """Refuse a tensor whose last byte lies beyond a 32-bit offset."""
    if size > MAX_BYTES:
        raise ValueError(f"{name} spans {size} bytes, and the limit is 2^31 - 1: split the call into smaller ones")
