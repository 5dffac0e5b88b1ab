"""The built wheel, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, source, symlinks=True, ignore=litter, dirs_exist_ok=True)
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    [wheel] = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def test_it_adds_one_name_and_carries_the_leaderboard_files(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["mxfp4_mm"]
    for name in ("submission.py", "task.py", "reference.py", "configs.py"):
        assert (site / "mxfp4_mm" / "leaderboard" / name).read_bytes() == (ROOT / name).read_bytes()


def test_check_runs_from_any_folder(site, tmp_path):
    command = ["-m", "mxfp4_mm", "check", "--target", "cpu", "--shape", "5,48,192"]
    assert "1 of 1 shapes pass" in python(*command, cwd=tmp_path, path=site)


def test_the_readmes_snippets_run(site, tmp_path):
    """The one for a model needs a download."""
    entry, _, layers = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert python("-c", entry + "print(good)", cwd=ROOT) == "True\n"
    installed = f"{site}{os.pathsep}{site / 'mxfp4_mm' / 'leaderboard'}"
    assert python("-c", entry + "print(good)", cwd=tmp_path, path=installed) == "True\n"
    assert python("-c", layers + "print(mxfp4_mm.__file__)", cwd=tmp_path, path=site).startswith(str(site))
