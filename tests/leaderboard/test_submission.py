"""submission.py as a file: current, self-contained and acceptable to the leaderboard's server."""

import ast
import base64
import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

from tools.bundle import MARKER, BundleError, bundle, defined_names

ROOT = Path(__file__).parents[2]
SOURCE = (ROOT / "submission.py").read_text(encoding="utf-8")


def test_it_is_current():
    is_current = bundle() == SOURCE
    assert is_current, "run `python tools/bundle.py`"


def test_it_reads_from_custom_kernel_to_the_launch():
    names = [name for node in ast.parse(SOURCE).body for name in defined_names(node)]
    assert names[0] == "custom_kernel" and names[-1] == "own_gemm"
    places = map(names.index, ("GFX950", "shared_rows_gemm", "reduce_partials", "AiterPlan", "run_schedule"))
    assert (places := list(places)) == sorted(places) and places[1] == places[0] + 1
    assert not {"Dispatcher", "grouped_gemm", "HopperWgmmaPlan"} & set(names)


def test_it_passes_the_upload_gates():
    assert SOURCE.splitlines()[:2] == ["#!POPCORN leaderboard amd-mxfp4-mm", "#!POPCORN gpu MI355X"]
    assert len(SOURCE.encode()) < 64_000
    # The server sends a job as base64 of zlib of its files in JSON, in 65,535 characters. The harness's take 10,200.
    job = json.dumps({"submission.py": SOURCE}).encode()
    assert len(base64.b64encode(zlib.compress(job))) + 10_200 <= 65_535
    assert [line for line in SOURCE.lower().splitlines() if "stream" in line] == []


def test_it_passes_kernelguard():
    pytest.importorskip("kernelguard")
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    verdict = json.loads(subprocess.run(command, input=SOURCE, capture_output=True, text=True, check=True).stdout)
    assert verdict["should_filter"] is False, verdict


ALONE = """
import sys
sys.modules.update(dict.fromkeys(["mxfp4_mm", "configs", "reference", "utils"]))  # Importing any of these now fails.
import torch, triton

def refuse(*args, **kwargs):
    raise AssertionError("importing submission.py touched the GPU or the compiler")

triton.compile = triton.compiler.compile = torch.cuda._lazy_init = refuse
from submission import custom_kernel
assert triton.runtime.driver._active is None and not torch.cuda.is_initialized()
data, expected = torch.load(sys.argv[1])
assert torch.equal(custom_kernel(data), expected)
"""


def test_it_runs_beside_task_py_alone_and_its_import_starts_nothing(tmp_path, golden):
    folder = tmp_path / "alone"
    folder.mkdir()
    for name in ("submission.py", "task.py"):
        shutil.copy(ROOT / name, folder)
    data = tuple(golden[f"m5_n48_k192_{name}"] for name in ("a", "b", "b_q", "b_shuffle", "b_scale_sh"))
    torch.save((data, golden["m5_n48_k192_c"]), tmp_path / "problem.pt")
    result = subprocess.run([sys.executable, "-c", ALONE, tmp_path / "problem.pt"], cwd=folder, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def bundle_of(root, validate, gemm):
    (root / "mxfp4_mm" / "leaderboard").mkdir(parents=True)
    for name, source in {"leaderboard/configs": "", "upload": validate, "gemm": gemm}.items():
        (root / "mxfp4_mm" / f"{name}.py").write_text(source)
    (root / "submission.py").write_text(f"def custom_kernel(data): return FOUR\n{MARKER}stale = 1\n")
    return bundle(root)


def test_bundling_drops_annotations_but_constexpr(tmp_path):
    gemm = 'def f(\n    x: int,\n    N: "tl.constexpr",\n    sign: str = "é",\n) -> list[int]:\n    return [x * N]\n'
    text = bundle_of(tmp_path, "from mxfp4_mm.gemm import f\nFOUR = f(2, 2)\n", gemm)
    assert 'def f(x, N: "tl.constexpr", sign = "é"):\n    return' in text


PINNED_ALONE = """
import reference, submission
from mxfp4_mm.emulator import emulate
data = reference.generate_input(5, 48, 192, 0, "cpu")
with emulate() as launches:
    output = submission.custom_kernel(data)
assert reference.check_implementation(data, output)[0] and launches[-1].name == "pipelined_gemm"
"""


def test_bundling_adds_the_pipelined_kernel_if_it_is_pinned(tmp_path):
    assert "pipelined_gemm" not in SOURCE
    shutil.copytree(ROOT / "mxfp4_mm", tmp_path / "mxfp4_mm", symlinks=True, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("submission.py", "task.py", "reference.py", "configs.py"):
        shutil.copy(ROOT / name, tmp_path)
    with (tmp_path / "configs.py").open("a") as configs:
        print('GFX950[5, 48, 192] = dict(kernel="pipelined", block_m=64, block_n=64, block_k=256)', file=configs)
    (tmp_path / "submission.py").write_text(bundle(tmp_path))
    result = subprocess.run([sys.executable, "-c", PINNED_ALONE], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_bundling_drops_what_only_other_problems_use(tmp_path):
    gemm = "def grouped(): ...\ndef f(problem):\n    if problem.experts:\n        return grouped()\n    return 4\n"
    text = bundle_of(tmp_path, "from mxfp4_mm.gemm import f\nFOUR = f(None)\n", gemm)
    exec(text, names := {})
    assert names["FOUR"] == 4 and "grouped" not in text


def test_bundling_keeps_comments_and_puts_a_module_after_those_it_imports(tmp_path):
    validate = "import math\nfrom mxfp4_mm.gemm import (\n    TWO,\n)\nFOUR = [2 * x for x in TWO]  # why\n"
    gemm = '"""Two."""\nimport math\nimport os\nTWO = [math.isqrt(x) for x in [4]]\n# unused\nunused = os.sep\n'
    text = bundle_of(tmp_path, validate, gemm)
    names = {}
    exec(text, names)
    assert names["FOUR"] == [4] and "stale" not in names
    assert text.count("import") == 1 and "# why" in text and "gemm.py" in text and "unused" not in text


@pytest.mark.parametrize(
    ("validate", "gemm", "message"),
    [
        ("def f(): ...", "f, g = 1, 2", "'f' comes from both mxfp4_mm/gemm.py and mxfp4_mm/upload.py"),
        ("from math import pi", "from cmath import pi", "'pi' comes from both cmath.pi and math.pi"),
        ("", "class custom_kernel: ...", "'custom_kernel' comes from both submission.py"),
        ("", "def max(): ...", "'max' comes from both builtins"),
        ("x = 1", "from mxfp4_mm.upload import x as y", "gemm.py:1: write"),
        ("x = 1", "from .validate import x", "gemm.py:1: write"),
        ("x = 1", "def f():\n    from mxfp4_mm.upload import x", "gemm.py:2: write"),
        ("", "from mxfp4_mm import validate", "not a module file"),
        ("from mxfp4_mm.gemm import x", "from mxfp4_mm.upload import y", "circular import"),
    ],
)
def test_bundling_refuses_what_would_change_meaning(tmp_path, validate, gemm, message):
    validate += "\nfrom mxfp4_mm.gemm import anything"
    with pytest.raises(BundleError, match=message):
        bundle_of(tmp_path, validate, gemm)
