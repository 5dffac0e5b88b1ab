"""The docs against the data and the files that they describe."""

import re
from pathlib import Path

import pytest

from tools import report

ROOT = Path(__file__).parent.parent


def test_the_benchmark_table_and_chart_are_current(tmp_path):
    results, page = report.load(report.RESULTS), report.PAGE.read_text(encoding="utf-8")
    assert report.with_tables(page, results) == page, "run `python -m tools.report`"

    assert report.full_tables(results) == report.TABLES.read_text(encoding="utf-8"), "run `python -m tools.report`"

    def words(chart):
        return re.findall(r">([^<>]+)</text>", chart.read_text(encoding="utf-8"))

    report.write_charts(results, tmp_path)
    charts = {chart.name: words(chart) for chart in tmp_path.iterdir()}
    assert charts and charts == {name: words(report.DOCS / name) for name in charts}, "run `python -m tools.report`"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
