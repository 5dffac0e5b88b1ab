"""Refits the constants of the gfx950 estimate to times.csv, and prints its errors on times outside the fit."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.gfx950.table import Time, costs, load_times
from mxfp4_mm.cli.tables import markdown_table
from mxfp4_mm.emulator.registers import Array
from mxfp4_mm.emulator.timing.estimate import call_us, play
from mxfp4_mm.emulator.timing.machine import MI355X, Machine
from mxfp4_mm.emulator.timing.record import Kind

OF_A_KERNEL = ("memory_latency", "shared_latency", "loaded_matrix_pass", "dispatch", "atomic_rate")
SHIPPED = {name: getattr(MI355X, name) for name in (*OF_A_KERNEL, "call_us", "next_launch_us")}
# A profiler's times have another fixed cost than the harness's, and a latency past L2 that is a part of the harness's.
SHIPPED |= {"profiler_us": 1.35, "profiler_latency": 0.84}
RANKED_EXTRA_US = 0.36  # The leaderboard's ranked mode over its benchmark mode, as entrants report.
POWER = 5  # Of the relative errors whose mean is minimized. A high one holds down the worst.
_NUDGE = 0.2  # For a slope. Where workgroups share a CU, the turns that waves take make the time jump by a few percent.

# The functions below take constants as `factors`: multiples of the shipped ones, in their order.
AS_SHIPPED = np.ones(len(SHIPPED))


@cache
def _kernel_us(launch: int, machine: Machine) -> float:
    return play(costs()[launch], machine)[0]


@cache
def _idle(launch: int) -> dict[str, float]:
    """The constants that a launch cannot depend on. Holding them fixed saves replays."""
    kinds = {step.code.kind for each, _ in costs()[launch] for wave in each.waves for step in wave.steps}
    needs = {"atomic_rate": Kind.ATOMIC, "loaded_matrix_pass": Kind.MATRIX}
    return {name: SHIPPED[name] for name, kind in needs.items() if kind not in kinds}


def estimate(time: Time, factors: Array) -> float:
    constants = {name: value * factor for (name, value), factor in zip(SHIPPED.items(), factors.tolist(), strict=True)}
    latency = constants["profiler_latency"] if time.mode == "profiler" else 1
    own = {name: constants[name] * (latency if name.endswith("latency") else 1) for name in OF_A_KERNEL}
    kernels = [_kernel_us(launch, Machine(**own | _idle(launch))) for launch in time.launches]
    if time.mode == "profiler":
        return constants["profiler_us"] + sum(kernels)
    harness = Machine(call_us=constants["call_us"], next_launch_us=constants["next_launch_us"])
    return call_us(kernels, harness) - RANKED_EXTRA_US * (time.mode == "benchmark")


def errors(times: list[Time], factors: Array) -> Array:
    return np.array([estimate(time, factors) / time.us - 1 for time in times])


def slopes(times: list[Time], factors: Array) -> Array:
    """[time, constant]"""
    nudged = [errors(times, each) for each in factors + _NUDGE * np.eye(len(factors))]
    return (nudged - errors(times, factors)).T / _NUDGE


def loss(off: Array) -> float:
    return float(np.mean(abs(off) ** POWER) ** (1 / POWER))


def minimize(off: Callable[[Array], Array], slope: Callable[[Array], Array], start: Array) -> Array:
    """A constant that none of the errors depends on stays where it starts."""
    free = np.eye(len(start))[slope(start).any(0)]

    def residuals(change: Array) -> Array:
        each = off(start + change @ free)
        return each * abs(each) ** (POWER / 2 - 1)

    def jacobian(change: Array) -> Array:
        at = start + change @ free
        return POWER / 2 * abs(off(at))[:, None] ** (POWER / 2 - 1) * slope(at) @ free.T

    solution = least_squares(residuals, np.zeros(len(free)), jacobian, (-0.9, np.inf), ftol=1e-4, xtol=1e-2, gtol=None)
    return start + solution.x @ free


def refit(times: list[Time]) -> Array:
    """From a start that is 30% off in every constant, so that the result owes little to the shipped ones."""
    start = np.resize([1.3, 0.7], len(SHIPPED))
    return minimize(partial(errors, times), partial(slopes, times), start)


def quick_refit(times: list[Time]) -> Array:
    """With no further replays: it takes the errors to be linear in the constants, around the shipped ones."""
    off, slope = errors(times, AS_SHIPPED), slopes(times, AS_SHIPPED)
    return minimize(lambda factors: off + slope @ (factors - 1), lambda _: slope, AS_SHIPPED)


def outside_the_fit(times: list[Time]) -> Array:
    """Each time's estimate, from constants that were fitted without any time of its shape."""
    fitted = [time for time in times if time.fitted]
    shapes = {time.shape for time in fitted}
    factors = {shape: quick_refit([time for time in fitted if time.shape != shape]) for shape in shapes}
    return np.array([estimate(time, factors.get(time.shape, AS_SHIPPED)) for time in times])


def groups(times: list[Time]) -> dict[str, list[int]]:
    def name(time: Time) -> str:
        if time.fitted and time.language != "asm":
            return "Triton, in the harness"
        if time.fitted:
            return f"ASM, {'by the profiler' if time.mode == 'profiler' else 'in the harness'}"
        rounds = sum(count for launch in time.launches for _, count in costs()[launch])
        return f"Never fitted, {'one round' if rounds == 1 else 'several rounds'}"

    found = {"All": list(range(len(times)))}
    for index, time in enumerate(times):
        found.setdefault(name(time), []).append(index)
    return found


def error_table(times: list[Time], estimates: Array) -> str:
    off = abs(estimates / [time.us for time in times] - 1)
    rows = [
        [name, len(own), *(f"{each:.1%}" for each in np.quantile(off[own], (0.5, 0.9, 1)))]
        for name, own in groups(times).items()
    ]
    return markdown_table(["Rows", "Times", "Median error", "Nine in ten", "Worst"], rows)


def ordering(times: list[Time], estimates: Array) -> str:
    in_harness = [(time, us) for time, us in zip(times, estimates, strict=True) if time.mode != "profiler"]
    right = [
        (a.us - b.us) * (a_us - b_us) > 0
        for (a, a_us), (b, b_us) in combinations(in_harness, 2)
        if a.shape == b.shape and max(a.us, b.us) > 1.1 * min(a.us, b.us)
    ]
    pairs = f"{len(right)} pairs of harness times on one shape that differ by over 10%"
    return f"Of the {pairs}, the model orders {sum(right)} rightly."


def write_chart(times: list[Time], estimates: Array, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {"svg.hashsalt": "mxfp4-mm", "svg.fonttype": "none"}
    with rc_context(style):
        axes = Figure(figsize=(6.4, 5.6), layout="constrained").subplots()
        ends, ticks = np.array([3, 800]), [5, 10, 20, 50, 100, 200, 500]
        axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.92", label="Within 20%")
        for (name, own), marker in zip([*groups(times).items()][1:], "os^x+", strict=True):
            axes.loglog([times[index].us for index in own], estimates[own], marker, markersize=4, label=name)
        axes.set(xlabel="Measured by others on an MI355X, µs", ylabel="Estimated, µs", xlim=ends, ylim=ends)
        axes.set(xticks=ticks, xticklabels=ticks, yticks=ticks, yticklabels=ticks)
        axes.legend(frameon=False)
        axes.figure.figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="also draw the estimates against the times, into this file")
    args = parser.parse_args()
    times = load_times()
    fitted = [time for time in times if time.fitted]
    best, estimates = refit(fitted), outside_the_fit(times)
    rows = [[name, value, f"{value * factor:.4g}"] for (name, value), factor in zip(SHIPPED.items(), best, strict=True)]
    rows.append(["loss", *(f"{loss(errors(fitted, factors)):.2%}" for factors in (AS_SHIPPED, best))])
    print(markdown_table(["Constant", "Shipped", "Refitted"], rows), error_table(times, estimates), sep="\n\n")
    print(f"\n{ordering(times, estimates)}")
    if args.chart:
        write_chart(times, estimates, args.chart)


if __name__ == "__main__":
    main()
