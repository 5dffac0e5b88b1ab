"""Fits the constants of backends/nvidia/costs.py to h200_times.csv."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.common.expanded import ExpandedPlan
from mxfp4_mm.backends.nvidia.costs import COSTS, Costs, clocks
from mxfp4_mm.backends.nvidia.mma import MmaPlan
from mxfp4_mm.runtime.problem import Gpu, Problem

TIMES = Path(__file__).with_name("h200_times.csv")
H200, CLOCKS_A_US = Gpu("sm90", 132, shared_bytes=227 * 1024, bytes_a_clock=18.4), 1980
EMPTY_US = 4.5  # Where the fit starts, for the time of a launch that does nothing.
PULL = 0.3  # towards the shipped constants, which holds those that the timings leave free
Times = dict[Problem, dict[str, float]]


def load_times() -> Times:
    """The experts' are under their first GEMM."""
    times: Times = defaultdict(dict)
    with TIMES.open(encoding="utf-8") as file:
        for line in csv.DictReader(file):
            m, n, k, bits = (int(line[name]) for name in ("m", "n", "k", "bits"))
            problem = Problem(m, n, k, H200, activation_bits=bits)
            if line["kind"] == "experts":
                problem = problem._replace(m=4 * m, n=2 * k, k=n, experts=32, top_k=4)
            times[problem][line["contender"]] = float(line["us"])
    return dict(times)


def plan_named(name: str) -> Any:
    kernel, *words = name.split()
    options = {key: value == "True" or int(value) for key, value in (word.split("=") for word in words)}
    return backend_for("mma").plan_from_entry({"kernel": kernel, **options})


def fit(times: Times) -> tuple[Costs, Any]:
    """To the dense timings. It gives the errors too, as logarithms."""
    rows = [
        (plan_named(name), problem, us)
        for problem, contenders in times.items()
        for name, us in contenders.items()
        if name.startswith((MmaPlan.kernel, ExpandedPlan.kernel)) and not problem.experts
    ]

    def errors(logs: Any) -> Any:
        *constants, empty = (np.array([*COSTS, EMPTY_US]) * np.exp(logs)).tolist()
        costs = Costs(*constants)
        return np.log([(clocks(plan, problem, costs) / CLOCKS_A_US + empty) / us for plan, problem, us in rows])

    start = np.zeros(len(COSTS) + 1)
    logs = least_squares(lambda x: np.concatenate([errors(x), PULL * x]), start, ftol=1e-4).x
    return Costs(*(float(f"{value:.3g}") for value in np.array(COSTS) * np.exp(logs[:-1]))), errors(logs)


def main() -> None:
    times = load_times()
    costs, errors = fit(times)
    median, high = np.quantile(np.abs(np.expm1(errors)), (0.5, 0.95))
    print(f"{costs}\n# The median error of {len(errors)} is {median:.1%}, and the 95th percentile {high:.1%}")


if __name__ == "__main__":
    main()
