"""Chooses the plan for a GPU and a shape: the entry pinned in configs.py, else that GPU's heuristic."""

from mxfp4_mm.cpu import TorchPlan
from mxfp4_mm.gpus.gfx950 import GFX950_PLANS, gfx950_candidates, gfx950_heuristic
from mxfp4_mm.gpus.hopper import HOPPER_PLANS, hopper_candidates, hopper_heuristic
from mxfp4_mm.gpus.portable import portable_candidates, portable_heuristic
from mxfp4_mm.leaderboard.configs import PINNED, Entry
from mxfp4_mm.schedule import Plan

PLANS = {plan.kernel: plan for plan in (*GFX950_PLANS, *HOPPER_PLANS)}
HEURISTICS = {"gfx950": gfx950_heuristic, "sm90": hopper_heuristic}
CANDIDATES = {"gfx950": gfx950_candidates, "sm90": hopper_candidates}


def plan_from_entry(entry: Entry) -> Plan:
    """The plan that an entry of configs.py spells."""
    options = dict(entry)
    kernel = str(options.pop("kernel", None))
    if kernel not in PLANS:
        raise ValueError(f"configs.py: 'kernel' must be one of {', '.join(PLANS)} in {entry}")
    try:
        return PLANS[kernel](**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"configs.py: {error} in {entry}") from None


def choose_plan(arch: str, m: int, n: int, k: int) -> Plan:
    """The plan for a shape on "cpu", "gfx950", "sm90" or any other GPU."""
    if arch == "cpu":
        return TorchPlan()
    if entry := PINNED.get(arch, {}).get((m, n, k)):
        return plan_from_entry(entry)
    return HEURISTICS.get(arch, portable_heuristic)(m, n, k)


def candidate_plans(arch: str, m: int, n: int, k: int) -> list[Plan]:
    """The plans worth racing on a GPU, today's choice first."""
    return list(dict.fromkeys([choose_plan(arch, m, n, k), *CANDIDATES.get(arch, portable_candidates)(m, n, k)]))
