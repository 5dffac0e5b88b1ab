"""The docs against the data and the files that they describe."""

import json
import re
from pathlib import Path

import pytest

from tools import report

ROOT = Path(__file__).parent.parent


def test_the_benchmark_table_and_chart_are_current(tmp_path):
    results, page = json.loads(report.RESULTS.read_text(encoding="utf-8")), report.PAGE.read_text(encoding="utf-8")
    assert report.with_table(page, results) == page, "run `python -m tools.report`"

    def words(chart):
        return re.findall(r">([^<>]+)</text>", chart.read_text(encoding="utf-8"))

    report.draw_chart(results, tmp_path / "chart.svg")
    assert words(tmp_path / "chart.svg") == words(report.CHART) != [], "run `python -m tools.report`"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
