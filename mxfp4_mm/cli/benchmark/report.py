"""Turns the benchmark's times into ratios, geometric means and Markdown."""

from statistics import geometric_mean
from typing import Any

from mxfp4_mm.cli.machine import describe_versions
from mxfp4_mm.cli.tables import failure_list, markdown_table, shape_label

Row = dict[str, Any]

SUBMISSION, LINEAR, EXPERTS = "submission", "linear", "MXFP4Experts"
BEST_PEER, FLOOR = "best peer", "read floor"
EXPERTS_METHOD = (
    f"Each call is a CUDA graph. {EXPERTS} is timed whole, with its sorting and its weighted sum. Humming is timed "
    "without either. Marlin includes both, and so does triton_kernels, with the top-k that its sorting is part of. The "
    "read floor reads the tokens and the experts that they hit."
)


def summarize(rows: list[Row], peers: list[str], subject: str = SUBMISSION) -> Row:
    """Add each shape's best peer, and the geometric mean of every contender that has a time on all the shapes."""

    def with_speedup(times: dict[str, float]) -> Row:
        both = subject in times and BEST_PEER in times
        return {"us": times, "speedup": round(times[BEST_PEER] / times[subject], 3) if both else None}

    shapes: list[Row] = []
    for row in rows:
        times = row["us"]
        best = min((peer for peer in peers if peer in times), key=times.get, default=None)
        shapes.append(row | {"best_peer": best} | with_speedup(times | ({BEST_PEER: times[best]} if best else {})))
    complete = [name for name in shapes[0]["us"] if all(name in row["us"] for row in shapes)]
    means = {name: round(geometric_mean(row["us"][name] for row in shapes), 2) for name in complete}
    return {"shapes": shapes, "geomean": with_speedup(means)}


def label_of(row: Row) -> tuple[Any, ...]:
    return tuple(row["shape"]) if "shape" in row else (row["model"], row["tokens"], row["routing"])


def time_cells(row: Row, names: list[str]) -> list[str | None]:
    times = [f"{row['us'][name]:.2f}" if name in row["us"] else None for name in (*names, BEST_PEER)]
    return [*times, row["speedup"] and f"{row['speedup']:.2f}x"]


def set_table(group: Row, names: list[str]) -> str:
    rows = [
        [shape_label(row["shape"]), row["plan"] and row["plan"].split()[0], *time_cells(row, names)]
        for row in group["shapes"]
    ]
    rows.append(["**geomean**", "", *time_cells(group["geomean"], names)])
    return markdown_table(["M,N,K", "kernel", *names, BEST_PEER, "speedup"], rows, text_columns=2)


def experts_table(group: Row) -> str:
    names = group["contenders"]
    rows = [[row["model"], row["routing"], row["tokens"], *time_cells(row, names)] for row in group["shapes"]]
    rows.append(["**geomean**", "", "", *time_cells(group["geomean"], names)])
    return markdown_table(["layer", "routing", "tokens", *names, BEST_PEER, "speedup"], rows, text_columns=2)


def host_table(rows: list[Row]) -> str:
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


def host_parts(report: Row) -> list[str]:
    method = "µs of CPU time a call, with nothing waiting for the GPU. An empty launch is `kernel[(1,)]()` in Triton."
    parts = ["### Host time", method, host_table(report["host"])]
    if new := report["new_m"]:
        parts.append(
            f"A call of `linear` with an M that it has not seen takes {new['us']:.2f} µs once its kernel is compiled: "
            f"the median for M from {new['m'][0]} to {new['m'][1]}, with N = {new['n']} and K = {new['k']}."
        )
    return parts


def all_rows(report: Row) -> list[Row]:
    return [row for group in (*report["sets"].values(), *report["experts"]) for row in group["shapes"]]


def render(report: Row) -> str:
    subject = report["subject"]
    title = f"`{report['file']}`" if report["file"] else "mxfp4-mm"
    title += f", with the {report['backend']} backend forced," if report["backend"] else ""
    parts = [
        f"{title} on {report['device']} ({report['arch']}); {describe_versions(report['versions'])}.",
        f"Times are in µs: the median of {report['repeats']} calls between two device events. Contenders take turns, "
        f"and each call follows a {report['flush_bytes'] // 2**20} MiB fill that flushes the caches and hides host "
        "time. Every result was checked first.",
    ]
    if report["sets"]:
        parts.append(
            f"Activations have {report['activation_bits']} bits. The best peer is the fastest, shape by shape, "
            f"of: {', '.join(report['peers'])}. The speedup is its time over that of {subject}."
        )
    for name, group in report["sets"].items():
        parts += [f"### Shapes: {name}", set_table(group, report["contenders"])]
    if report["experts"]:
        parts.append(EXPERTS_METHOD)
    for group in report["experts"]:
        parts += [f"### Experts: {group['activation_bits']}-bit activations", experts_table(group)]
    failures = [(label_of(row), f"{name}: {why}") for row in all_rows(report) for name, why in row["failures"].items()]
    if failures:
        parts += ["### Missing or wrong", failure_list(failures)]
    return "\n\n".join(parts + (host_parts(report) if report["host"] else []))
