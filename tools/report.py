"""Writes the table in docs/benchmarks.md and the README's chart from the output of `mxfp4-mm bench --json`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from mxfp4_mm.cli.bench_report import SUBMISSION, render

DOCS = Path(__file__).resolve().parent.parent / "docs"
RESULTS, PAGE, CHART = DOCS / "results" / "h100.json", DOCS / "benchmarks.md", DOCS / "benchmarks.svg"
START, END = "<!-- Written by tools/report.py -->", "<!-- End of what tools/report.py writes -->"
COLOURS = ("#0072b2", "#e69f00", "#cc79a7", "#b0b0b0")


def with_table(page: str, report: dict[str, Any]) -> str:
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"{PAGE.name} needs the lines {START} and {END}, in that order")
    return f"{before}{START}\n\n{render(report)}\n\n{END}{after}"


def draw_chart(report: dict[str, Any], path: Path) -> None:
    """The ranked shapes and their geometric mean: ours, the peers and the floor."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ranked = report["sets"]["ranked"]
    rows = [*ranked["shapes"], ranked["geomean"]]
    names = [SUBMISSION, *report["peers"], "read floor"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    width = 0.86 / len(names)
    for place, (name, colour) in enumerate(zip(names, COLOURS, strict=True)):
        centres = [index + (place - (len(names) - 1) / 2) * width for index in range(len(rows))]
        times = [row["us"].get(name, float("nan")) for row in rows]
        bars = axes.bar(centres, times, width, color=colour, label="mxfp4-mm" if name == SUBMISSION else name)
        axes.bar_label(bars, fmt="%.1f", fontsize=7.5, padding=1)
    labels = [", ".join(map(str, row["shape"])) for row in ranked["shapes"]]
    axes.set_xticks(range(len(rows)), [*labels, "geometric mean"], fontsize=9)
    axes.set(xlabel="M, N, K", ylabel="µs a call (less is better)", title=f"The ranked shapes on {report['device']}")
    axes.margins(x=0.01, y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=len(names), frameon=False, loc="upper center")
    with rc_context({"svg.hashsalt": "mxfp4-mm", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        report = json.loads(RESULTS.read_text(encoding="utf-8"))
        PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8"), report), encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"report: {error}")
    draw_chart(report, CHART)


if __name__ == "__main__":
    main()
