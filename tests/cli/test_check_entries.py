"""What `check` makes of other people's entries, and how the command ends when it cannot run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from mxfp4_mm.cli import activations, main

ROOT = Path(__file__).parents[2]
# An entry whose kernels only pass the reference's result along. Tests redefine its parts.
ENTRY = """
import functools, torch, triton, triton.language as tl
from reference import ref_kernel

@triton.jit
def move(X, Y, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * 64 + tl.arange(0, BLOCK)
    tl.store(Y + i, tl.load(X + i))

def copy(x, y):
    move[(4,)](x, y)

result, output = ref_kernel, torch.empty_like

def custom_kernel(data):
    x = result(data)
    y = output(x)
    copy(x, y)
    return y
"""
SPLIT_K = """
@triton.jit
def halves(X, Partials, Count, Y):
    i = tl.arange(0, 256)
    tl.store(Partials + tl.program_id(0) * 256 + i, tl.load(X + i) / 2)
    tl.debug_barrier()
    if {}:
        tl.store(Y + i, tl.load(Partials + i) + tl.load(Partials + 256 + i))

def copy(x, y):
    halves[(2,)](x, torch.empty(512), torch.zeros(1, dtype=torch.int32), y)
"""
TUNED = "move = triton.autotune([triton.Config({'BLOCK': block}) for block in (64, 32)], key=[])(move)"


@pytest.fixture
def entry(tmp_path):
    def write(changes):
        (tmp_path / "entry.py").write_text(f"{ENTRY}\n{changes}\n")
        return [str(tmp_path / "entry.py"), "--shape=4,64,64"]

    return write


@pytest.fixture
def verdict(entry, capsys):
    def run(changes, *flags):
        status = main(["check", *entry(changes), "--target=gfx950", "--json", *flags])
        [row] = json.loads(capsys.readouterr().out)["shapes"]
        assert status == (not row["passed"])
        return row["message"]

    return run


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        pytest.param(
            "",
            "kept = {}\nresult = lambda d: kept.setdefault((d[0].data_ptr(), d[0]._version), ref_kernel(d))",
            "on a second call, with new values in the same buffers: 25",
            id="cached by address",
        ),
        pytest.param(
            "",
            "kept = {}\noutput = lambda x: kept.setdefault(x.shape, torch.empty_like(x))",
            "the result of the first call was overwritten",
            id="one output",
        ),
        pytest.param(
            SPLIT_K.format("tl.atomic_add(Count, 1) == 1"),
            SPLIT_K.format("tl.program_id(0) == 0"),
            "MemoryRaceError: `Partials[256]`",
            id="summed by workgroup 0",
        ),
    ],
)
def test_a_fault_that_one_call_does_not_show(verdict, right, wrong, reason):
    assert verdict(right) == ""
    assert reason in verdict(wrong)


def test_an_entry_that_is_right_in_one_order_only(verdict):
    message = verdict(SPLIT_K.format("tl.atomic_add(Count, 1) == 1 and tl.program_id(0) == 1"))
    assert "is nan" in message and ("order 'descending'" in message or "second call" in message)


def test_every_autotune_configuration(verdict):
    assert verdict(TUNED) == ""
    assert verdict(TUNED.replace("32", "64"), "--every-config") == ""
    assert "configuration 1, counting from 0: 128 of 256 elements are wrong" in verdict(TUNED, "--every-config")


def test_an_edit_that_keeps_the_files_size_and_time_is_checked(entry, monkeypatch):
    """Python takes those two as proof that its bytecode is current."""
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for factor, status in ((1, 0), (2, 1)):
        file, shape = entry(f"result = lambda data: {factor} * ref_kernel(data)")
        os.utime(file, (0, 0))
        assert main(["check", file, shape, "--target=gfx950"]) == status


def test_such_an_edit_to_a_file_beside_the_entry_is_checked(entry, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    file, shape = entry("from beside import FACTOR\nresult = lambda data: FACTOR * ref_kernel(data)")
    for factor, status in ((1, 0), (2, 1)):
        (beside := Path(file).with_name("beside.py")).write_text(f"FACTOR = {factor}")
        os.utime(beside, (0, 0))
        assert main(["check", file, shape, "--target=gfx950"]) == status
        del sys.modules["beside"]


def test_an_entry_that_names_the_gpu(entry, verdict):
    source = """
ONE = torch.ones(1, device="cuda")
assert triton.runtime.driver.active.get_current_target().arch == "gfx950"

def output(x):
    assert x.is_cuda
    torch.cuda.synchronize()
    return torch.empty(x.shape, dtype=x.dtype, device="cuda")
"""
    assert verdict(source) == ""
    assert main(["inspect", *entry(source)]) == 0


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("torch.empty(2**60, dtype=torch.uint8)", "can't allocate memory"),
        ("bytearray(2**60)", "MemoryError"),
        ("raise torch.OutOfMemoryError('HIP\\nis full')", "HIP is full"),
        ("import subprocess; subprocess.run(['no-such-hipcc'])", "no-such-hipcc"),
        ("printing[(1,)](x)", "tl.device_print"),
    ],
)
def test_what_could_not_run_is_not_a_wrong_result(entry, capsys, body, reason):
    printing = "@triton.jit\ndef printing(X):\n    tl.device_print('x', tl.load(X))"
    assert main(["check", *entry(f"{printing}\ndef copy(x, y):\n    {body}"), "--target=gfx950"]) == 2
    output = capsys.readouterr()
    [line] = output.err.splitlines()
    assert not output.out and line.startswith("mxfp4-mm check: cannot run 4,64,64: ") and reason in line


def test_a_missing_c_compiler(entry, capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    source = "from triton.runtime.build import compile_module_from_src as build\ncopy = lambda x, y: build('?', 'no')"
    assert main(["check", *entry(source), "--target=gfx950"]) == 2
    assert "Failed to find C compiler" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written(entry, capsys, tmp_path):
    (tmp_path / "file").touch()
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "file" / "cache")
        assert main(["check", *entry(""), "--target=gfx950"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "Not a directory" in line


def test_the_reference_out_of_memory(capsys, monkeypatch):
    monkeypatch.setattr(activations.reference, "ref_kernel", lambda data: data[0].new_empty(2**60))
    assert main(["check", "--shape=4,64,64", "--target=cpu"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "can't allocate memory" in line


@pytest.mark.parametrize("source", ["{}", "def copy(x, y):\n    {}"], ids=["importing", "calling"])
def test_ctrl_c_is_quiet(entry, capsys, request, source):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    assert main(["check", *entry(source.format("import signal; signal.raise_signal(signal.SIGINT)"))]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_full_disk_under_stdout_and_a_triton_with_no_nvidia_backend():
    """Both need a process of their own, and share one."""
    code = """
import runpy, sys, triton.language.extra as extra
for name in ("triton.language.extra.cuda", "triton.backends.nvidia.compiler", "triton.backends.nvidia.driver"):
    sys.modules[name] = None
del extra.cuda
runpy.run_module("mxfp4_mm", run_name="__main__")
"""
    command = [sys.executable, "-c", code, "check", "--target=cpu", "--shape=4,64,64"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "mxfp4-mm check: OSError: [Errno 28] No space left on device\n")
