"""What a backend offers, and how a plan is chosen: the one that it pins for the shape, or else by its heuristic."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from mxfp4_mm.leaderboard.configs import Entry, Shape
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Plan, Schedule, plan_from_entry


class Gemm(NamedTuple):
    problem: Problem
    plan: Plan


class Backend(NamedTuple):
    """The kernels that a kind of GPU can run. Its functions are pure: they see their arguments and nothing else."""

    plans: tuple[type[Plan], ...]
    heuristic: Callable[[Problem], Plan]
    candidates: Callable[[Problem], list[Plan]]  # for the tuner to race
    # The launches of a layer of experts, from its GEMMs ("gate_up", "down" or both) and its top_k.
    experts: Callable[[Mapping[str, Gemm], int], Schedule]
    pins: Mapping[Shape, Entry] = {}  # for the leaderboard's problem only: 4 bits, one weight and no rotation
    # For when the chosen plan fails to compile. With None, the portable kernel runs.
    fallback: Callable[[Problem], Plan | None] = lambda problem: None
    finds_aiter: Callable[[], bool] = lambda: False

    def plan_from_entry(self, entry: Entry) -> Plan:
        return plan_from_entry(entry, self.plans)

    def pinned(self, problem: Problem) -> Entry | None:
        plain = problem.activation_bits == 4 and not (problem.experts or problem.rotation)
        return self.pins.get(problem[:3]) if plain else None

    def planned_rows(self, problem: Problem) -> int:
        """The M that a plan is chosen for. A server meets new ones all day, so neighbours share a choice.

        M rounds up to 1, 2, 4, a multiple of 8 up to 512, and from there to one of 32 steps in each doubling.
        """
        m = problem.m
        if problem.experts or self.pinned(problem) is not None:
            return m
        bits = (m - 1).bit_length()
        step = 1 << (bits if bits <= 3 else max(3, bits - 6))
        return -(-m // step) * step

    def choose(self, problem: Problem) -> Plan:
        rounded = Problem(self.planned_rows(problem), *problem[1:])
        entry = self.pinned(rounded)
        return self.heuristic(rounded) if entry is None else self.plan_from_entry(entry)

    def contenders(self, problem: Problem) -> list[Plan]:
        """The plans worth racing, today's choice first."""
        return list(dict.fromkeys([self.choose(problem), *self.candidates(problem)]))
