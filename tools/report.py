"""Writes the benchmarks' tables and charts from the JSON in benchmarks/hopper/results."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from mxfp4_mm.cli.benchmark.report import EXPERTS, FLOOR, SUBMISSION, Row, render
from mxfp4_mm.cli.tables import markdown_table
from tools import bench_model

DOCS = Path(__file__).resolve().parent.parent / "docs"
RESULTS = DOCS.parent / "benchmarks" / "hopper" / "results"
PAGE, TABLES = DOCS / "benchmarks.md", RESULTS.parent / "tables.md"
# The output of `mxfp4-mm bench --json`, by heading.
DENSE = {
    "4-bit activations": "h100.json",
    "8-bit activations": "h100-8bit.json",
    "16-bit activations": "h100-16bit.json",
}
BENCH = DENSE | {"Experts": "h100-experts.json"}
# From data.py and rotation.py in benchmarks/hopper, and from tools/bench_model.py.
DATA, ROTATION, MODEL = "Unusual data", "Rotation", "A whole model"
FILES = BENCH | {DATA: "h100-data.json", ROTATION: "h100-rotation.json", MODEL: "h100-model.json"}
START, END = "<!-- Written by tools/report.py -->", "<!-- End of what tools/report.py writes -->"
COLOURS = ("#0072b2", "#e69f00", "#cc79a7", "#009e73")
PLAIN, MOST_DECODE_ROWS = "bf16 cuBLAS", 128

Results = dict[str, Row]


def load(folder: Path) -> Results:
    found = {heading: folder / name for heading, name in FILES.items() if (folder / name).exists()}
    return {heading: json.loads(path.read_text(encoding="utf-8")) for heading, path in found.items()}


def rows_of(report: Row, name: str) -> list[Row]:
    return list(report["sets"].get(name, {}).get("shapes", ()))


def groups_of(report: Row) -> dict[str, list[Row]]:
    sweep, limit = rows_of(report, "sweep"), MOST_DECODE_ROWS
    few, many = ([row for row in sweep if (row["shape"][0] <= limit) == side] for side in (True, False))
    return {
        "`ranked`": rows_of(report, "ranked"),
        "`models`" + f", and `sweep` up to M = {limit}" * bool(few): rows_of(report, "models") + few,
        "`large`" + f", and `sweep` above M = {limit}" * bool(many): rows_of(report, "large") + many,
    }


def ratios(rows: list[Row], slower: str, faster: str) -> list[float]:
    return [row["us"][slower] / row["us"][faster] for row in rows if {slower, faster} <= row["us"].keys()]


def summary_cells(rows: list[Row], subject: str) -> list[str | None]:
    """A row without a time is counted, so that it cannot drop out of a mean unseen."""
    speedups, over_plain = ratios(rows, "best peer", subject), ratios(rows, PLAIN, subject)
    count = str(len(rows)) if len(speedups) == len(rows) else f"{len(speedups)} of {len(rows)}"
    figures = [speedups and geometric_mean(speedups), min(speedups, default=0), min(over_plain, default=0)]
    return [count, *(f"{figure:.2f}x" if figure else None for figure in figures)]


def summary(results: Results) -> str:
    lines = []
    for report in (results[heading] for heading in DENSE if heading in results):
        bits, subject = report["activation_bits"], report["subject"]
        lines += [[bits, name, *summary_cells(rows, subject)] for name, rows in groups_of(report).items() if rows]
    for group in results["Experts"]["experts"] if "Experts" in results else ():
        lines.append([group["activation_bits"], "`experts`", *summary_cells(group["shapes"], EXPERTS)])
    header = ["activation bits", "shapes", "count", "geometric mean", "lowest", f"lowest over {PLAIN}"]
    return "Speedups over the best peer of each shape.\n\n" + markdown_table(header, lines, text_columns=2)


def data_table(report: Row) -> str:
    worst: dict[str, dict[str, float]] = {}
    for row in report["rows"]:
        for name, time in row["us"].items():
            cells = worst.setdefault(name, {})
            cells[row["mode"]] = max(cells.get(row["mode"], 0), time / row["us"]["normal"])
    modes, counts = worst.pop("normal"), ", ".join(map(str, sorted({row["m"] for row in report["rows"]})))
    method = (
        f"The time of `linear` with such data, over its time with normal data, on {report['device']}. N is "
        f"{report['n']} and K is {report['k']}. Each figure is the worst of M = {counts}."
    )
    lines = [[name, *(f"{ratio:.2f}x" for ratio in cells.values())] for name, cells in worst.items()]
    return f"{method}\n\n{markdown_table(['data', *modes], lines)}"


def rotation_cost(report: Row) -> str:
    *_, second, worst = rows = sorted(report["rows"], key=lambda row: row["ratio"])
    return (
        f"On {report['device']}, a rotation in blocks of {report['size']} makes a 4-bit call take "
        f"{report['geometric_mean']['all']:.2f}x as long, as a geometric mean over {len(rows)} shapes of `models` and "
        f"`sweep`. The worst is {worst['ratio']:.2f}x, at M, N, K = {', '.join(map(str, worst['shape']))}, and the "
        f"next is {second['ratio']:.2f}x."
    )


def full_tables(results: Results) -> str:
    parts = [f"## {heading}\n\n{render(results[heading])}" for heading in BENCH if heading in results]
    head = "`tools/report.py` writes this page. [The benchmarks](../../docs/benchmarks.md) give the method."
    return "\n\n".join(["# All times on Hopper", head, *parts]) + "\n"


def with_tables(page: str, results: Results) -> str:
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"{PAGE.name} needs the lines {START} and {END}, in that order")
    sections = {DATA: data_table, ROTATION: rotation_cost, MODEL: bench_model.render}
    parts = [f"## {name}\n\n{section(results[name])}" for name, section in sections.items() if name in results]
    return "\n\n".join([f"{before}{START}", "## Summary", summary(results), *parts, f"{END}{after}"])


def draw_ranked(figure: Any, results: Results) -> bool:
    """The ranked shapes and their geometric mean: ours, the peers and the floor."""
    report = results.get("4-bit activations")
    if not report or "ranked" not in report["sets"]:
        return False
    ranked = report["sets"]["ranked"]
    rows = [*ranked["shapes"], ranked["geomean"]]
    colours = dict(zip([SUBMISSION, *report["peers"]], COLOURS, strict=False)) | {FLOOR: "#b0b0b0"}
    axes = figure.subplots()
    width = 0.9 / len(colours)
    for place, (name, colour) in enumerate(colours.items()):
        centres = [index + (place - (len(colours) - 1) / 2) * width for index in range(len(rows))]
        times = [row["us"].get(name, float("nan")) for row in rows]
        bars = axes.bar(centres, times, width, color=colour, label="mxfp4-mm" if name == SUBMISSION else name)
        axes.bar_label(bars, fmt="%.1f", fontsize=6.5, padding=1)
    labels = [", ".join(map(str, row["shape"])) for row in ranked["shapes"]]
    axes.set_xticks(range(len(rows)), [*labels, "geometric mean"], fontsize=9)
    axes.set(xlabel="M, N, K", ylabel="µs a call (less is better)", title=f"The ranked shapes on {report['device']}")
    axes.margins(x=0.01, y=0.2)
    axes.legend(ncols=len(colours), frameon=False, loc="upper center")
    return True


def draw_sweep(figure: Any, results: Results) -> bool:
    """The speedup against M: a panel for each width of the activations, and a line for each weight."""
    sweeps = {name: results[name] for name in DENSE if name in results and "sweep" in results[name]["sets"]}
    if not sweeps:
        return False
    [panels] = figure.subplots(1, len(sweeps), sharey=True, squeeze=False)
    for axes, (heading, report) in zip(panels, sweeps.items(), strict=True):
        lines: dict[str, dict[int, float]] = {}
        for row in rows_of(report, "sweep"):
            m, n, k = row["shape"]
            lines.setdefault(f"N, K = {n}, {k}", {})[m] = row["speedup"] or float("nan")
        for (label, line), colour in zip(lines.items(), COLOURS, strict=False):
            axes.plot(list(line), list(line.values()), color=colour, label=label, marker="o", markersize=3)
        axes.axhline(1, color="#808080", linewidth=1, linestyle="--")
        axes.set(xscale="log", xlabel="M", title=heading)
        axes.set_xticks(ticks := [4**power for power in range(7)], list(map(str, ticks)))
        axes.minorticks_off()
    panels[0].set_ylabel("speedup over the best peer")
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=4, frameon=False, loc="outside lower center")
    figure.suptitle(f"The sweep on {report['device']}")
    return True


CHARTS: dict[str, Callable[[Any, Results], bool]] = {"benchmarks.svg": draw_ranked, "sweep.svg": draw_sweep}


def write_charts(results: Results, folder: Path) -> None:
    """Those that there are results for."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    spines = {"axes.spines.top": False, "axes.spines.right": False}
    style: Any = {"svg.hashsalt": "mxfp4-mm", "svg.fonttype": "none", **spines}
    with rc_context(style):
        for name, draw in CHARTS.items():
            if draw(figure := Figure(figsize=(10, 3.8), layout="constrained"), results):
                figure.savefig(folder / name, metadata={"Date": None})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        results = load(RESULTS)
        PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
        TABLES.write_text(full_tables(results), encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"report: {error}")
    write_charts(results, DOCS)


if __name__ == "__main__":
    main()
