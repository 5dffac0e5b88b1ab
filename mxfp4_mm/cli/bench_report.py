"""Turns the benchmark's times into ratios, geometric means and Markdown."""

from statistics import geometric_mean
from typing import Any

from mxfp4_mm.cli.machine import describe_versions
from mxfp4_mm.cli.tables import failure_list, markdown_table, shape_label

SUBMISSION = "submission"
BEST_PEER = "best peer"


def with_speedup(times: dict[str, float]) -> dict[str, Any]:
    both = SUBMISSION in times and BEST_PEER in times
    return {"us": times, "speedup": round(times[BEST_PEER] / times[SUBMISSION], 3) if both else None}


def summarize(rows: list[dict[str, Any]], peers: list[str]) -> dict[str, Any]:
    """Add each shape's best peer, and the geometric mean of every contender that has a time on all the shapes."""
    shapes: list[dict[str, Any]] = []
    for row in rows:
        times = row["us"]
        best = min((peer for peer in peers if peer in times), key=times.get, default=None)
        shapes.append(row | {"best_peer": best} | with_speedup(times | ({BEST_PEER: times[best]} if best else {})))
    complete = [name for name in shapes[0]["us"] if all(name in row["us"] for row in shapes)]
    means = {name: round(geometric_mean(row["us"][name] for row in shapes), 2) for name in complete}
    return {"shapes": shapes, "geomean": with_speedup(means)}


def set_table(group: dict[str, Any], names: list[str]) -> str:
    def cells(row: dict[str, Any]) -> list[str | None]:
        times = [f"{row['us'][name]:.2f}" if name in row["us"] else None for name in (*names, BEST_PEER)]
        return [*times, row["speedup"] and f"{row['speedup']:.2f}x"]

    rows = [[shape_label(row["shape"]), row["plan"] and row["plan"].split()[0], *cells(row)] for row in group["shapes"]]
    rows.append(["**geomean**", "", *cells(group["geomean"])])
    return markdown_table(["M,N,K", "kernel", *names, BEST_PEER, "speedup"], rows, text_columns=2)


def host_table(rows: list[dict[str, Any]]) -> str:
    cells = [
        [
            shape_label(row["shape"]),
            row["launches"],
            *(f"{time:.2f}" for time in row["us"].values()),
            f"{row['us']['linear'] / row['us']['empty launch']:.2f}x",
        ]
        for row in rows
    ]
    return markdown_table(["M,N,K", "launches", *rows[0]["us"], "linear / empty launch"], cells)


def render(report: dict[str, Any]) -> str:
    parts = [
        f"`{report['file']}` on {report['device']} ({report['arch']}); {describe_versions(report['versions'])}.",
        f"Times are in µs: the median of {report['repeats']} calls between two device events. Contenders take turns, "
        f"and each call follows a {report['flush_bytes'] // 2**20} MiB fill that flushes the caches and hides host "
        f"time. Every result was checked first. The best peer is the faster of {' and '.join(report['peers'])}, "
        "shape by shape, and the speedup is its time over the submission's.",
    ]
    for name, group in report["sets"].items():
        parts += [f"### Shapes: {name}", set_table(group, report["contenders"])]
    rows = [row for group in report["sets"].values() for row in group["shapes"]]
    if failures := [(row["shape"], f"{name}: {why}") for row in rows for name, why in row["failures"].items()]:
        parts += ["### Missing or wrong", failure_list(failures)]
    if report["host"]:
        method = (
            "µs of CPU time a call, with nothing waiting for the GPU. An empty launch is `kernel[(1,)]()` in Triton."
        )
        parts += ["### Host time", method, host_table(report["host"])]
    return "\n\n".join(parts)
