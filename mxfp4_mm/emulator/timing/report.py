"""Adds up what a launch's waves did."""

import math
from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Any

import numpy as np

from ..addresses import LINE, Addresses
from ..registers import Array
from ..waves import Waves
from .costs import Costs
from .estimate import call_us
from .machine import SIMDS, resident_groups
from .passes import BYTES_PER_ACCESS
from .record import Code, Path, Record, describe


@dataclass(frozen=True)
class LaunchReport:
    """Counts for one launch. The `_per_wave` fields and `round_trips` are the largest over all waves.

    A load is one round trip deeper than the deepest that its wave has waited for, and a barrier gives each wave its
    workgroup's depth. Scalar loads count too, so arguments past the 56 preloaded bytes cost a trip.
    """

    name: str
    workgroups: int
    waves: int
    vgprs: int
    lds_bytes: int
    spills: int
    code_bytes: int
    instructions_per_wave: int
    instructions: int
    barriers_per_wave: int
    round_trips: int
    asm: str
    _costs: InitVar[Costs | None] = None  # Not a field, so that `==`, `repr` and `asdict` leave it alone.

    def __post_init__(self, _costs: Costs | None) -> None:
        vars(self)["_costs"] = _costs

    @property
    def l1_accesses(self) -> int:
        """By all loads, stores and atomics: one for each 128-byte line that each four lanes touch."""
        return costs_of(self).counts.total("l1_accesses")

    @property
    def l1_accesses_needed(self) -> int:
        """The fewest that could move the same bytes."""
        return -(-costs_of(self).counts.total("bytes") // BYTES_PER_ACCESS)

    @property
    def lds_conflicts(self) -> int:
        """Extra passes through the LDS banks, by all waves."""
        return costs_of(self).counts.total("lds_conflicts")

    @property
    def busiest_cu_bytes(self) -> int:
        """Bytes loaded and stored by the CU that moves the most."""
        return int(costs_of(self).counts.bytes_by_cu.max())

    @property
    def occupancy(self) -> int:
        """The waves that a SIMD has room for, given the kernel's registers and LDS."""
        waves = costs_of(self).record.waves_per_group
        return math.ceil(resident_groups(waves, self.vgprs, self.lds_bytes) * waves / SIMDS)

    @property
    def same_step_waits(self) -> int:
        """How often a wave in a loop waits for a global load that it issued in the same iteration."""
        return sum(not wait.steps for wait in costs_of(self).loop_waits)

    @property
    def kernel_us(self) -> float:
        """The part of the estimate that is the kernel's own, without the harness's share or a gap between launches."""
        return costs_of(self).estimate.kernel_us

    @property
    def estimated_us(self) -> float:
        """An estimate, not a measurement, of the harness's time for a call that makes only this launch."""
        return estimate_call([self])

    @property
    def bound(self) -> str:
        """The resource that would lower the estimate most if it were twice as good."""
        return costs_of(self).estimate.bound


def costs_of(report: LaunchReport) -> Costs:
    return vars(report)["_costs"]


def estimate_call(launches: Sequence[LaunchReport]) -> float:
    """The estimate, in microseconds, for a call that makes these launches. The harness's share is counted once."""
    if not launches:
        raise ValueError("`launches` is empty: there is nothing to estimate")
    return call_us(launch.kernel_us for launch in launches)


def _as_on_a_gpu(path: Waves) -> list[Addresses]:
    """A GPU's allocations start on a line. The CPU's may start halfway along one, which must not change the costs."""
    traced = list(path.trace.addresses)
    extremes = {index: each.extremes() for index, each in enumerate(traced) if not each.in_lds}
    examples = {index: each[-1] for index, each in extremes.items() if len(each)}
    for region, chosen in path.memory.regions_of(np.array(list(examples.values()), np.int64)):
        if region and (region.address - region.host + region.tensor.untyped_storage().data_ptr()) & LINE // 2:
            for index in np.array(list(examples))[chosen]:
                traced[index] = traced[index].moved(-LINE // 2)
    return traced


class Tally:
    def __init__(self, kernel: Any, grid: tuple[int, int, int]):
        self.kernel, self.grid = kernel, grid
        self.groups = self.longest = self.total = self.barriers = self.round_trips = 0
        self.paths: list[Path] = []
        self.code: dict[int, Code] = {}

    def add(self, ids: Array, paths: list[Waves]) -> None:
        """A finished batch. `ids[path.groups]` are a path's workgroups, numbered with x fastest."""
        self.groups += len(ids)
        for path in paths:
            self.longest = max(self.longest, path.executed)
            self.total += path.executed * len(path.groups) * len(path.waves)
            self.barriers = max(self.barriers, path.barriers)
            self.round_trips = max(self.round_trips, path.counters.round_trips)
            operations = path.trace.operations
            distinct = {id(op): op for op in operations}
            self.code |= {key: describe(op) for key, op in distinct.items() if key not in self.code}
            code = [self.code[id(op)] for op in operations]
            self.paths.append(Path(ids[path.groups], path.waves, code, _as_on_a_gpu(path), path.trace.splits))

    def report(self) -> LaunchReport:
        kernel, vgprs = self.kernel, self.kernel.settings["vgpr_count"]
        record = Record(math.prod(self.grid), kernel.waves_per_group, vgprs, kernel.lds_bytes, self.paths)
        return LaunchReport(
            name=kernel.name,
            workgroups=math.prod(self.grid),
            waves=math.prod(self.grid) * kernel.waves_per_group,
            vgprs=vgprs,
            lds_bytes=kernel.lds_bytes,
            spills=kernel.spills,
            code_bytes=kernel.code_bytes,
            instructions_per_wave=self.longest,
            instructions=self.total,
            barriers_per_wave=self.barriers,
            round_trips=self.round_trips,
            asm=kernel.asm,
            _costs=Costs(record, kernel.asm),
        )
