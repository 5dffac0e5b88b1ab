"""What `inspect` prints."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from mxfp4_mm.cli.tables import markdown_table, shape_label
from mxfp4_mm.emulator.timing.machine import ERROR

Row = dict[str, Any]

# A LaunchReport's field: its heading.
COUNTS = {
    "workgroups": "workgroups",
    "waves": "waves",
    "vgprs": "VGPRs",
    "lds_bytes": "LDS bytes",
    "spills": "spills",
    "code_bytes": "code bytes",
    "instructions": "instructions",
    "instructions_per_wave": "a wave",
    "barriers_per_wave": "barriers",
    "round_trips": "round trips",
}
COSTS = {
    "l1_accesses": "L1 accesses",
    "l1_accesses_needed": "needed",
    "lds_conflicts": "LDS conflicts",
    "same_step_waits": "same-step waits",
    "busiest_cu_bytes": "bytes, busiest CU",
    "occupancy": "occupancy",
    "kernel_us": "in the kernel, us",
    "estimated_us": "estimate, us",
    "bound": "bound by",
}
_OF_A_LINE = ("instructions", "l1_accesses", "l1_accesses_needed", "lds_conflicts", "same_step_waits", "estimated_us")
_SOURCE_WIDTH = 60

_LEGEND = (
    "Counts from the gfx950 emulator. Instructions are those executed: by all waves, then by one. Barriers, dependent "
    "round trips to global memory and waits for a load of the same loop step are a wave's too. Occupancy is the waves "
    "that fit on a SIMD."
)
_CAVEAT = (
    f"Times are estimates of what the leaderboard's harness would report on an MI355X, not measurements: {ERROR}. "
    "A kernel's estimate is for a call that launches only it."
)
_FLOOR = "The floor is a call's fixed cost, and the time to read the chosen experts' weights once at full bandwidth."


def label(row: Row) -> str:
    if "shape" in row:
        return shape_label(row["shape"])
    return f"{row['layer']} T={row['tokens']} {row['routing']} A{row['activation_bits']}"


def _cells(values: Row, fields: Any) -> list[Any]:
    return [f"{values[field]:.2f}" if field.endswith("_us") else values[field] for field in fields]


def _lines(label: str, kernel: Row) -> str:
    rows = [
        [
            f"{Path(line['file']).name}:{line['line']}",
            line["source"][:_SOURCE_WIDTH].replace("|", r"\|"),
            *_cells(line, _OF_A_LINE),
        ]
        for line in kernel["lines"]
    ]
    table = markdown_table(["line", "source", *((COUNTS | COSTS)[field] for field in _OF_A_LINE)], rows, text_columns=2)
    savings = ", ".join(f"{name} {us:.2f}" for name, us in kernel["estimated_savings_us"].items() if us >= 0.005)
    notes = [f"Estimated us saved if one thing were twice as good: {savings or 'none'}."]
    if (mfmas := kernel["mfmas_behind_loads"]) is not None:
        notes.append(f"Fewest MFMAs between a load in a loop and the wait for it: {mfmas}.")
    return f"{label}: {kernel['name']}\n\n{table}\n\n{' '.join(notes)}"


def _kernels(rows: list[tuple[str, Row]]) -> list[str]:
    kernels = [(label, kernel) for label, row in rows for kernel in row["kernels"]]
    tables = [
        markdown_table(
            ["call", "kernel", *fields.values()],
            [[label, kernel["name"], *_cells(kernel, fields)] for label, kernel in kernels],
            text_columns=2,
        )
        for fields in (COUNTS, COSTS)
    ]
    left_out = [f"- {label}: {', '.join(row['torch_kernels'])}" for label, row in rows if row["torch_kernels"]]
    warning = "These calls also launch torch's own kernels, whose costs and time are left out of every figure:"
    return [
        *([warning, "\n".join(left_out)] if left_out else []),
        *tables,
        _LEGEND,
        _CAVEAT,
        *(_lines(label, kernel) for label, kernel in kernels if "lines" in kernel),
        *(f"; {label}: {kernel['name']}\n{kernel['asm']}" for label, kernel in kernels if "asm" in kernel),
    ]


def _mean(rows: list[Row]) -> float:
    return geometric_mean(row["estimated_us"] for row in rows)


def _shapes(rows: list[Row]) -> str:
    calls = [[label(row), *_cells(row, ("plan", "launches", "estimated_us"))] for row in rows]
    if len(rows) > 1:
        calls.append(["geometric mean", "", "", f"{_mean(rows):.2f}"])
    return markdown_table(["M,N,K", "plan", "launches", "estimate, us"], calls, text_columns=2)


def _layers(rows: list[Row]) -> str:
    fields = "layer", "routing", "tokens", "activation_bits", "experts_chosen", "launches", "estimated_us", "floor_us"
    calls = [[*_cells(row, fields), f"{row['estimated_us'] / row['floor_us']:.2f}"] for row in rows]
    header = ["layer", "routing", "tokens", "bits", "experts chosen", "launches", "estimate, us", "floor, us", "ratio"]
    return f"{markdown_table(header, calls, text_columns=2)}\n\n{_FLOOR}"


def render(shapes: list[Row], layers: list[Row]) -> str:
    tables = [table(rows) for table, rows in ((_shapes, shapes), (_layers, layers)) if rows]
    return "\n\n".join([*tables, *_kernels([(label(row), row) for row in shapes + layers])])


def render_comparison(first: list[Row], second: list[Row]) -> str:
    def times(a: float, b: float) -> list[str]:
        return [f"{a:.2f}", f"{b:.2f}", f"{a / b:.3f}"]

    pairs = list(zip(first, second, strict=True))
    calls = [
        [shape_label(a["shape"]), a["launches"], b["launches"], *times(a["estimated_us"], b["estimated_us"])]
        for a, b in pairs
    ]
    if len(pairs) > 1:
        calls.append(["geometric mean", "", "", *times(_mean(first), _mean(second))])
    header = ["M,N,K", "A: launches", "B: launches", "A: estimate, us", "B: estimate, us", "A / B"]
    rows = [(f"{shape_label(row['shape'])} {name}", row) for a, b in pairs for name, row in (("A", a), ("B", b))]
    names = f"A is {first[0]['file']}, and B is {second[0]['file']}."
    return "\n\n".join([names, markdown_table(header, calls), *_kernels(rows)])
