"""The public names, which a release promises to keep, against the table in docs/api.md."""

import importlib
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")


def documented(place):
    [row] = re.findall(rf"^\| \[?`{re.escape(place)}`[^|]*\|(.*)\|$", PAGE, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", row))


@pytest.mark.parametrize("package", ["mxfp4_mm", "mxfp4_mm.emulator"])
def test_a_package_exports_exactly_what_is_documented(package):
    assert set(importlib.import_module(package).__all__) == documented(package)


@pytest.mark.parametrize("module", ["submission", "reference", "task"])
def test_a_leaderboard_file_has_what_is_documented(module):
    assert set() < documented(f"{module}.py") <= set(vars(importlib.import_module(module)))
