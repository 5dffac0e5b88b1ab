"""The estimate's constants and its stated errors, against the table of measured times."""

import json
import re
from pathlib import Path

import pytest
import torch
from handwritten import run

from benchmarks.gfx950 import fit, table
from mxfp4_mm.emulator.timing.estimate import play
from mxfp4_mm.emulator.timing.machine import ERROR, MI355X
from mxfp4_mm.emulator.timing.report import costs_of

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "benchmarks" / "gfx950" / "README.md").read_text(encoding="utf-8")
TIMES = table.load_times()
FITTED = [time for time in TIMES if time.fitted]


def figures(text, row):
    [line] = re.findall(rf"^\| {row} +\|(.*)", text, re.MULTILINE)
    return [float(each) for each in re.findall(r"[\d.]+", line)]


def test_the_constants_and_the_documented_errors_follow_from_the_table():
    """One test, as both halves need the same replays."""
    off, best = fit.errors(FITTED, fit.AS_SHIPPED), fit.quick_refit(FITTED)
    assert best == pytest.approx(fit.AS_SHIPPED, abs=0.25)
    assert fit.loss(off + fit.slopes(FITTED, fit.AS_SHIPPED) @ (best - 1)) > 0.98 * fit.loss(off)
    errors = fit.error_table(TIMES, fit.outside_the_fit(TIMES))
    for row in fit.groups(TIMES):
        assert figures(PAGE, row) == pytest.approx(figures(errors, row), abs=0.25), errors


@pytest.mark.slow
def test_a_fit_from_far_away_comes_back_to_the_shipped_constants():
    best = fit.refit(FITTED)
    assert best == pytest.approx(fit.AS_SHIPPED, abs=0.15)
    assert fit.loss(fit.errors(FITTED, best)) == pytest.approx(fit.loss(fit.errors(FITTED, fit.AS_SHIPPED)), rel=0.01)


def test_no_shape_of_a_check_is_fitted():
    checks = {time.shape for time in TIMES if not time.fitted}
    assert checks and checks.isdisjoint(time.shape for time in FITTED)


def test_the_error_shown_with_an_estimate_is_the_documented_one():
    summary = re.search("On times outside the fit.*", (ROOT / "docs" / "estimate.md").read_text(encoding="utf-8"))[0]
    for text in (ERROR, summary):
        assert [float(each) for each in re.findall(r"([\d.]+)%", text)] == figures(PAGE, "All")[1:]


def test_recorded_costs_replay_to_the_launchs_own_estimate():
    wait = "s_waitcnt vmcnt(0) lgkmcnt(0)"
    program = f"v_lshl_add_u32 v2, s4, 9, v1; global_load_dword v4, v2, s[2:3]; {wait}; ds_write_b32 v1, v4; {wait}"
    launch = run(f"{program}; s_barrier; global_store_dword v2, v1, s[2:3]", torch.zeros(4100, 128), groups=4100)
    work = table.from_data(json.loads(json.dumps(table.as_data(costs_of(launch).estimate.work))))
    assert len(work) == 2 and play(work, MI355X)[0] == launch.kernel_us
