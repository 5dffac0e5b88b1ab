"""The launches of a layer of experts: sort, grouped GEMM with the gate, grouped GEMM, weighted sum."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from mxfp4_mm.backends.common.experts_sort import TILE_TENSORS, sort_schedule
from mxfp4_mm.backends.common.experts_sum import sum_launch
from mxfp4_mm.runtime.backend import Gemm
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, Scratch


@runtime_checkable
class ReadsIds(Protocol):
    def prepare_unsorted(self, problem: Problem) -> Schedule | None:
        """A GEMM for one token that takes its experts straight from "ids", if this plan can."""


def ends_of(name: str, gemms: Mapping[str, Gemm]) -> dict[str, str]:
    """The layer's names for the "a" and the "out" of one of its GEMMs."""
    if name == "gate_up":
        return {"a": "x", "out": "gated" if "down" in gemms else "out"}
    return {"a": "gated" if "gate_up" in gemms else "x", "out": "results"}


def ends_scratch(gemms: Mapping[str, Gemm]) -> tuple[Scratch, ...]:
    if "down" not in gemms:
        return ()
    down = gemms["down"].problem
    results = Scratch("results", (down.m, down.n), down.dtype)
    return (Scratch("gated", (down.m, down.k), down.dtype), results) if "gate_up" in gemms else (results,)


def renamed(schedule: Schedule, gemm: str, names: Mapping[str, str]) -> Schedule:
    """Tensors that are not in `names` are a stack's or the plan's own scratch, and take the GEMM's name first."""
    steps = [
        step._replace(tensors=tuple([names.get(name) or f"{gemm}_{name}" for name in step.tensors]))
        for step in schedule.steps
    ]
    return Schedule(tuple(steps), tuple([each._replace(name=f"{gemm}_{each.name}") for each in schedule.scratch]))


def unsorted_gemms(gemms: Mapping[str, Gemm], top_k: int) -> dict[str, Schedule] | None:
    """For one token, if every plan can do without the sort."""
    schedules = {}
    for name, (problem, plan) in gemms.items():
        if problem.m > top_k or not isinstance(plan, ReadsIds) or not (schedule := plan.prepare_unsorted(problem)):
            return None
        schedules[name] = schedule
    return schedules


def experts_schedule(gemms: Mapping[str, Gemm], top_k: int) -> Schedule:
    """Over the fields of ExpertOperands, for plans that have a `block_m`."""
    plans: dict[str, Any] = {name: gemm.plan for name, gemm in gemms.items()}
    tiles = {plan.block_m: f"{name}_" for name, plan in plans.items()}  # One sort serves tiles of one height.
    layer, schedules = Schedule((), ends_scratch(gemms)), unsorted_gemms(gemms, top_k)
    if schedules is None:
        layer = layer.then(sort_schedule(next(iter(gemms.values())).problem, tiles))
        schedules = {name: plan.prepare(problem) for name, (problem, plan) in gemms.items()}
    for name, schedule in schedules.items():
        sorted_tiles = {tensor: tiles[plans[name].block_m] + tensor for tensor in TILE_TENSORS}
        layer = layer.then(renamed(schedule, name, ends_of(name, gemms) | sorted_tiles | {"ids": "ids"}))
    return layer.then(Schedule((sum_launch(gemms["down"].problem, top_k),))) if "down" in gemms else layer
