"""Chooses the plan for a GPU and a shape: the entry pinned in configs.py, else that GPU's heuristic."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from typing import NamedTuple

from mxfp4_mm.cpu import TorchPlan
from mxfp4_mm.gpus.gfx950 import GFX950_PLANS, gfx950_candidates, gfx950_heuristic
from mxfp4_mm.gpus.hopper import HOPPER_PLANS, hopper_candidates, hopper_heuristic
from mxfp4_mm.gpus.portable import PORTABLE_PLANS, portable_candidates, portable_heuristic
from mxfp4_mm.leaderboard.configs import PINNED, Entry
from mxfp4_mm.schedule import Plan


class Gpu(NamedTuple):
    """The kernels that a kind of GPU can run, and what it chooses and races for (M, N, K)."""

    plans: tuple[type[Plan], ...]
    heuristic: Callable[[int, int, int], Plan]
    candidates: Callable[[int, int, int], list[Plan]]


GPUS = {
    "gfx950": Gpu(GFX950_PLANS + PORTABLE_PLANS, gfx950_heuristic, gfx950_candidates),
    "sm90": Gpu(HOPPER_PLANS + PORTABLE_PLANS, hopper_heuristic, hopper_candidates),
}
OTHER_GPU = Gpu(PORTABLE_PLANS, portable_heuristic, portable_candidates)
EVERY_PLAN = [plan for gpu in GPUS.values() for plan in gpu.plans]


def plan_from_entry(entry: Entry, plans: Sequence[type[Plan]] = EVERY_PLAN) -> Plan:
    """The plan that an entry of configs.py spells, which must be one of `plans`."""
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
        raise ValueError(f"configs.py has the entry {entry!r}, but {error}") from None


def choose_plan(arch: str, m: int, n: int, k: int) -> Plan:
    """The plan for a shape on "cpu", "gfx950", "sm90" or any other GPU."""
    if arch == "cpu":
        return TorchPlan()
    gpu, entry = GPUS.get(arch, OTHER_GPU), PINNED.get(arch, {}).get((m, n, k))
    return gpu.heuristic(m, n, k) if entry is None else plan_from_entry(entry, gpu.plans)


def candidate_plans(arch: str, m: int, n: int, k: int) -> list[Plan]:
    """The plans worth racing on a GPU, today's choice first."""
    return list(dict.fromkeys([choose_plan(arch, m, n, k), *GPUS.get(arch, OTHER_GPU).candidates(m, n, k)]))
