"""How the work of a call is described: a Plan turns a Problem into a Schedule of launches."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
import triton.language as tl

from mxfp4_mm.leaderboard.configs import Entry
from mxfp4_mm.runtime.problem import Problem


class Launch(NamedTuple):
    """One kernel launch.

    `tensors` names the kernel's leading parameters, in order: operands, "out", or scratch tensors. `arguments` holds
    its other parameters and Triton's options. One that varies with M should be in the kernel's `do_not_specialize`.
    """

    kernel: Any
    grid: tuple[int, ...]
    tensors: tuple[str, ...]
    arguments: dict[str, Any]


class TorchCall(NamedTuple):
    """A step that is no Triton kernel. It writes into the tensors that it is given, or returns the call's result."""

    function: Callable[..., torch.Tensor | None]
    tensors: tuple[str, ...]


class Scratch(NamedTuple):
    """An uninitialised tensor that lives for one call."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Schedule(NamedTuple):
    steps: tuple[Launch | TorchCall, ...]
    scratch: tuple[Scratch, ...] = ()

    def then(self, later: "Schedule") -> "Schedule":
        return Schedule(self.steps + later.steps, self.scratch + later.scratch)


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """An algorithm with its tile. A subclass's fields are the keys of its entries in configs.py."""

    kernel: ClassVar[str]

    @abstractmethod
    def prepare(self, problem: Problem) -> Schedule:
        """Describe the steps that solve the problem."""

    def require(self, name: str, allowed: Container[int | str]) -> None:
        value = getattr(self, name)
        if isinstance(value, float) or value not in allowed:
            raise ValueError(f"'{name}' of the {self.kernel} kernel must be in {allowed}, not {value!r}")

    def entry(self) -> Entry:
        """This plan as configs.py spells it, with defaults left out."""
        defaults = {option.name: option.default for option in fields(self)}
        return {"kernel": self.kernel} | {key: value for key, value in asdict(self).items() if value != defaults[key]}

    def __str__(self) -> str:
        return " ".join(str(value) if key == "kernel" else f"{key}={value}" for key, value in self.entry().items())


class PlanText(str):
    """A kernel's constexpr. The kernel reads its attributes, and Triton's caches and hooks take it as text."""

    plan: Plan | None
    parts: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        return tl.constexpr(self.parts[name] if name in self.parts else getattr(self.plan, name))


@functools.lru_cache(maxsize=1024)
def as_constexpr(plan: Plan | None, **parts: Any) -> PlanText:
    """A plan's fields, and the functions and constants that plug into its kernel."""
    text = PlanText(repr([plan, {name: getattr(part, "cache_key", part) for name, part in parts.items()}]))
    text.plan, text.parts = plan, parts
    return text


def plan_from_entry(entry: Entry, plans: Sequence[type[Plan]]) -> Plan:
    kernels = {plan.kernel: plan for plan in plans}
    try:
        if not isinstance(entry, dict) or str(entry.get("kernel")) not in kernels:
            raise ValueError(f"it must be a dict whose 'kernel' is one that this GPU runs: {', '.join(kernels)}")
        options = dict(entry)
        plan = kernels[str(options.pop("kernel"))]
        defaults = {option.name: option.default for option in fields(plan)}
        if unknown := [key for key in options if key not in defaults]:
            raise ValueError(f"the {plan.kernel} kernel has no {unknown[0]!r}, only {', '.join(defaults)}")
        if missing := [key for key, default in defaults.items() if default is MISSING and key not in options]:
            raise ValueError(f"the {plan.kernel} kernel needs {', '.join(missing)}")
        return plan(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the entry {entry!r} is pinned, but {error}") from None


def ceil_div(size: int, step: int) -> int:
    """triton.cdiv takes microseconds, which a server would pay for each new M."""
    return -(-size // step)
