"""What a backend offers, and how a plan is chosen: the entry pinned in configs.py, else the backend's heuristic."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import NamedTuple

from mxfp4_mm.leaderboard.configs import PINNED, Entry
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan


def pinned_entry(problem: Problem) -> Entry | None:
    """configs.py pins plans for the leaderboard's problem only: 4-bit activations and one weight."""
    pinnable = problem.activation_bits == 4 and not problem.experts
    return PINNED.get(problem.gpu.arch, {}).get(problem[:3]) if pinnable else None


def planned_rows(problem: Problem) -> int:
    """The M that a plan is chosen for. A server meets new ones all day, so neighbours share a choice.

    M rounds up to 1, 2, 4, a multiple of 8 up to 512, and from there to one of 32 steps in each doubling.
    """
    m = problem.m
    if problem.experts or pinned_entry(problem) is not None:
        return m
    bits = (m - 1).bit_length()
    step = 1 << (bits if bits <= 3 else max(3, bits - 6))
    return -(-m // step) * step


class Backend(NamedTuple):
    """The kernels that a kind of GPU can run. Its functions are pure: they see the Problem and nothing else."""

    plans: tuple[type[Plan], ...]
    heuristic: Callable[[Problem], Plan]
    candidates: Callable[[Problem], list[Plan]]  # for the tuner to race
    fallback: Callable[[Problem], Plan] | None = None  # if the chosen plan fails to compile
    finds_aiter: Callable[[], bool] | None = None

    def plan_from_entry(self, entry: Entry) -> Plan:
        """The plan that an entry of configs.py spells."""
        kernels = {plan.kernel: plan for plan in self.plans}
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
            raise ValueError(f"configs.py has the entry {entry!r}, but {error}") from None

    def choose(self, problem: Problem) -> Plan:
        rounded = Problem(planned_rows(problem), *problem[1:])
        entry = pinned_entry(rounded)
        return self.heuristic(rounded) if entry is None else self.plan_from_entry(entry)

    def contenders(self, problem: Problem) -> list[Plan]:
        """The plans worth racing, today's choice first."""
        return list(dict.fromkeys([self.choose(problem), *self.candidates(problem)]))
