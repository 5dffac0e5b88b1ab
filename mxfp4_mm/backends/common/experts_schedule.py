"""The launches of a mixture of experts: sort, grouped GEMM with the gate, grouped GEMM, weighted sum."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from mxfp4_mm.backends.common.experts_sort import TILE_TENSORS, sort_schedule
from mxfp4_mm.backends.common.experts_sum import sum_launch
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule, Scratch


@runtime_checkable
class ReadsIds(Protocol):
    def prepare_unsorted(self, problem: Problem) -> Schedule | None:
        """A GEMM for one token that takes its experts straight from "ids", if this plan can."""


def renamed_gemm(schedule: Schedule, prefix: str, tiles_prefix: str, a: str, out: str) -> Schedule:
    """The stack's tensors and the plan's own scratch take `prefix`."""
    names = {"a": a, "out": out, "ids": "ids", **{name: tiles_prefix + name for name in TILE_TENSORS}}
    steps = [
        step._replace(tensors=tuple([names.get(name) or prefix + name for name in step.tensors]))
        for step in schedule.steps
    ]
    return Schedule(tuple(steps), tuple([each._replace(name=prefix + each.name) for each in schedule.scratch]))


def experts_schedule(gate_up: Problem, down: Problem, choose: Callable[[Problem], Any]) -> Schedule:
    """Over the fields of ExpertOperands. `choose` gives a GEMM's plan, which has a `block_m`."""
    first, second = choose(gate_up), choose(down)
    tiles = {second.block_m: "down_", first.block_m: "gate_up_"}  # One sort serves both if their tiles are as tall.
    one_token = gate_up.m == gate_up.top_k and isinstance(first, ReadsIds) and isinstance(second, ReadsIds)
    if one_token and (up_gemm := first.prepare_unsorted(gate_up)) and (down_gemm := second.prepare_unsorted(down)):
        sort = Schedule(())
    else:
        sort, up_gemm, down_gemm = sort_schedule(gate_up, tiles), first.prepare(gate_up), second.prepare(down)
    between = (
        Scratch("gated", (down.m, down.k), down.dtype),
        Scratch("results", (down.m, down.n), down.dtype),
    )
    return (
        sort.then(renamed_gemm(up_gemm, "gate_up_", tiles[first.block_m], a="x", out="gated"))
        .then(renamed_gemm(down_gemm, "down_", tiles[second.block_m], a="gated", out="results"))
        .then(Schedule((sum_launch(down, gate_up.top_k),), between))
    )
