"""Fits the constants of backends/hopper/costs.py to plan_times.csv, and prints them and their errors."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from mxfp4_mm.backends.hopper.costs import (
    COSTS,
    LOOP_COSTS,
    Costs,
    Features,
    LoopCosts,
    Rows,
    features,
    loop_kind,
    modelled_time,
)
from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan
from mxfp4_mm.runtime.problem import Gpu, Problem

TIMES, H100 = Path(__file__).with_name("plan_times.csv"), Gpu("sm90", 132)
SHIPPED = np.array([*COSTS, *(value for loop in LOOP_COSTS.values() for value in loop)])
PULL = 0.02  # towards the shipped constants, which holds those that the timings leave free


class Timings(NamedTuple):
    features: Features
    kinds: Rows  # places in LOOP_COSTS
    us: Rows


def load_timings() -> Timings:
    rows = []
    with TIMES.open(encoding="utf-8") as file:
        for line in csv.DictReader(file):
            us, bits, m, n, k = float(line.pop("us")), *(int(line.pop(name)) for name in ("bits", "m", "n", "k"))
            plan = HopperWgmmaPlan(**{name: int(value) for name, value in line.items()})  # type: ignore[arg-type]
            found = features(plan, Problem(m, n, k, H100, activation_bits=bits), np.array(m, dtype=np.float64))
            rows.append((*found, list(LOOP_COSTS).index(loop_kind(plan, bits)), us))
    *columns, kinds, times = np.array(rows, dtype=np.float64).T
    return Timings(Features(*columns), kinds, times)


def errors(constants: Rows, timings: Timings) -> Rows:
    """As logarithms."""
    loops = constants[len(COSTS) :].reshape(len(LOOP_COSTS), -1)[timings.kinds.astype(int)]
    return np.log(modelled_time(timings.features, Costs(*constants[: len(COSTS)]), LoopCosts(*loops.T)) / timings.us)


def fit(timings: Timings) -> Rows:
    """A plan that splits K and takes several waves is seldom chosen, so its timings count for less."""
    weights = np.where(timings.features.splits, timings.features.waves**-2.0, 1)

    def residuals(logs: Rows) -> Rows:
        return np.concatenate([weights * errors(SHIPPED * np.exp(logs), timings), PULL * logs])

    logs = least_squares(residuals, np.zeros(len(SHIPPED)), loss="soft_l1", f_scale=0.05).x
    return np.array([float(f"{value:.3g}") for value in SHIPPED * np.exp(logs)])


def main() -> None:
    timings = load_timings()
    fitted = fit(timings)
    print(f"COSTS = {Costs(*fitted[: len(COSTS)].tolist())}")
    loops = fitted[len(COSTS) :].reshape(len(LOOP_COSTS), -1).tolist()
    print(
        "LOOP_COSTS = {",
        *(f'"{kind}": LoopCosts{tuple(loop)},' for kind, loop in zip(LOOP_COSTS, loops, strict=True)),
        "}",
    )
    for name, constants in (("shipped", SHIPPED), ("fitted", fitted)):
        median, high = np.quantile(np.abs(np.expm1(errors(constants, timings))), (0.5, 0.95))
        print(f"# {name}: the median error of {len(timings.us)} is {median:.1%}, and the 95th percentile {high:.1%}")


if __name__ == "__main__":
    main()
