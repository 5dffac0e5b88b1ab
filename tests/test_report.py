"""tools/report.py on made-up results."""

import json

from mxfp4_mm.cli.benchmark.report import summarize
from mxfp4_mm.cli.options import SHAPE_SETS
from tools import report


def test_the_summary_splits_the_sweep_at_128_rows_and_counts_what_has_no_time(tmp_path):
    def row(shape):
        times = {"linear": 1.0, "p": 2.0 if shape[0] <= 128 else 0.5, "bf16 cuBLAS": 3.0 + shape[0]}
        return {"shape": shape, "plan": None, "us": {} if shape[0] == 4096 else times, "failures": {}}

    sets = {name: summarize(list(map(row, SHAPE_SETS[name])), ["p"], "linear") for name in ("models", "sweep")}
    results = {"device": "a GPU", "activation_bits": 8, "subject": "linear", "sets": sets}
    (tmp_path / "h100-8bit.json").write_text(json.dumps(results))
    lines = report.summary(report.load(tmp_path)).splitlines()
    few, many = ([cell.strip() for cell in line.split("|")] for line in lines[-2:])
    assert few[3:7] == ["36", "2.00x", "2.00x", "4.00x"] and many[3:7] == ["28 of 32", "0.50x", "0.50x", "132.00x"]
    report.write_charts(report.load(tmp_path), tmp_path)
    assert [chart.name for chart in tmp_path.glob("*.svg")] == ["sweep.svg"]
    assert "N, K = 4608, 7168" in (tmp_path / "sweep.svg").read_text()
