"""`mxfp4-mm inspect`: the costs, the estimate, source lines, and two entries side by side."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import mxfp4_mm
from mxfp4_mm.cli import inspect_experts, main
from mxfp4_mm.emulator import emulate, estimate_call
from mxfp4_mm.emulator.timing.machine import ERROR

ENTRY = """
import torch, triton, triton.language as tl
from entry_settings import LAUNCHES, STRIDE

@triton.jit
def gather(x, out, STRIDE: tl.constexpr):
    index = tl.arange(0, 4096)
    values = tl.load(x + index * STRIDE) | 1
    tl.store(out + index, values)

def custom_kernel(data):
    for _ in range(LAUNCHES):
        gather[(1,)](torch.empty(4096 * STRIDE, dtype=torch.int32), torch.empty(4096, dtype=torch.int32), STRIDE)
"""
SHAPE = ["--shape", "1,16,64"]


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """Two files of one name and text, which differ in the module beside them."""
    paths = []
    for stride, launches in ((1, 1), (64, 2)):
        folder = tmp_path_factory.mktemp("entry")
        (folder / "entry_settings.py").write_text(f"STRIDE, LAUNCHES = {stride}, {launches}")
        (folder / "entry.py").write_text(ENTRY)
        paths.append(str(folder / "entry.py"))
    return paths


def test_two_entries_each_get_their_own_imports_and_costs(capsys, entries):
    assert main(["inspect", *entries, *SHAPE, "--json"]) == 0
    dense, strided = json.loads(capsys.readouterr().out)
    assert [dense["file"], strided["file"]] == entries
    assert (dense["l1_accesses"], dense["l1_accesses_needed"], dense["busiest_cu_bytes"]) == (512, 512, 32768)
    assert strided["l1_accesses"] > 4096 and strided["estimate_error"] == ERROR
    first, second = (kernel["estimated_us"] for kernel in strided["kernels"])
    assert dense["estimated_us"] < first < strided["estimated_us"] < first + second


def test_a_comparison_gives_the_ratio_and_the_estimates_error(capsys, entries):
    assert main(["inspect", *entries, *SHAPE, "--shape", "2,16,64"]) == 0
    text = capsys.readouterr().out
    [mean] = [line for line in text.splitlines() if line.startswith("| geometric mean")]
    a, b, ratio = map(float, mean.split("|")[-4:-1])
    assert ratio == pytest.approx(a / b, abs=0.002) and ratio < 1
    assert ERROR in text and "1,16,64 A" in text and "2,16,64 B" in text


def test_lines_are_shown_only_when_asked(capsys, entries):
    for flags in ([], ["--lines"]):
        assert main(["inspect", *entries, *SHAPE, *flags]) == 0
        text = capsys.readouterr().out
        assert ("entry.py:8" in text) == (r"tl.load(x + index * STRIDE) \| 1" in text) == bool(flags)


def test_lines_name_the_entrys_own_file_though_a_copy_is_in_the_cache(capsys, tmp_path, entries):
    copy = shutil.copytree(Path(entries[0]).parent, tmp_path / "copy") / "entry.py"
    assert main(["inspect", entries[0], str(copy), *SHAPE, "--lines", "--json"]) == 0
    for row in json.loads(capsys.readouterr().out):
        assert {line["file"] for line in row["kernels"][0]["lines"]} - {""} == {row["file"]}


def test_the_lines_of_our_entry_add_up(capsys):
    assert main(["inspect", "--shape", "5,48,192", "--lines", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    for kernel in row["kernels"]:
        for field in ("instructions", "l1_accesses", "lds_conflicts", "same_step_waits"):
            assert sum(line[field] for line in kernel["lines"]) == kernel[field]
    assert row["l1_accesses"] >= row["l1_accesses_needed"] > 0


@pytest.mark.parametrize(("source", "reason"), [(None, "does not exist"), ("custom_kernel = abs", "failed on 1,16,64")])
def test_the_entry_that_cannot_be_used_is_named(capsys, tmp_path, entries, source, reason):
    broken = tmp_path / "broken.py"
    if source:
        broken.write_text(source)
    assert main(["inspect", entries[0], str(broken), *SHAPE]) == 2
    printed = capsys.readouterr()
    assert reason in printed.err and str(broken) in printed.err and not printed.out


WITH_TORCH = """
launch = custom_kernel

@torch.library.custom_op("inspect_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2

def custom_kernel(data):
    out = torch.zeros(16, 16, device="cuda")
    launch(data)
    out.view(torch.int32).T[1:].unsqueeze(0).squeeze_(0), out.contiguous().reshape(-1), out.float(), out.new_empty(4)
    return doubled(torch.neg(out.add_(1), out=out.new_empty(16, 16))).to(torch.bfloat16)
"""


def test_torchs_own_kernels_are_counted_and_said_to_be_left_out(capsys, tmp_path, entries):
    entry = shutil.copytree(Path(entries[0]).parent, tmp_path / "copy") / "entry.py"
    entry.write_text(ENTRY + WITH_TORCH)
    assert main(["inspect", entries[0], str(entry), *SHAPE, "--json"]) == 0
    plain, mixed = json.loads(capsys.readouterr().out)
    assert (plain["launches"], plain["torch_kernels"]) == (1, [])
    assert (mixed["launches"], mixed["torch_kernels"]) == (6, ["zeros", "add_", "neg", "mul", "_to_copy"])
    assert main(["inspect", entries[0], str(entry), *SHAPE]) == 0
    assert "left out of every figure:\n\n- 1,16,64 B: zeros, add_, neg, mul, _to_copy\n\n" in capsys.readouterr().out


@pytest.fixture
def small_layer(monkeypatch):
    layer = inspect_experts.LAYERS["moe-mxfp4-33"]
    model = layer.model._replace(name="small", experts=9, top_k=3, hidden=256, intermediate=128)
    monkeypatch.setattr(inspect_experts, "LAYERS", {"small": layer._replace(model=model, tokens=(2,))})
    return inspect_experts.LAYERS["small"]


def test_a_layer_is_shown_beside_its_floor(capsys, small_layer):
    assert main(["inspect", "--set", "experts", *SHAPE]) == 0
    text = capsys.readouterr().out
    [cells] = [line.split("|") for line in text.splitlines() if line.startswith("| small | even")]
    chosen, _, estimate, floor, ratio = map(float, cells[5:-1])
    assert floor == pytest.approx(4.06 + chosen * 3 * 256 * 128 * 17 / 32 / 5.8e6, abs=0.006)
    assert ratio == pytest.approx(estimate / floor, abs=0.01) and ratio > 1
    assert "| 1,16,64 " in text and "small T=2 even A4" in text and "torch's own" not in text


def test_zeros_give_the_estimate_that_random_values_do(capsys, small_layer):
    assert main(["inspect", "--layer", "small", "--tokens", "5", "--routing", "skewed", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    generator = torch.Generator().manual_seed(0)
    stacks = (mxfp4_mm.quantize(torch.randn(9 * 256, k, generator=generator)) for k in (256, 128))
    tensors = (each.view(torch.uint8).view(9, 256, -1) for stack in stacks for each in stack)
    layer = mxfp4_mm.MXFP4Experts.from_packed(*tensors, activation_bits=4)
    ids = inspect_experts.Case(small_layer, 5, "skewed", 4).ids()
    with emulate() as launches:
        layer(torch.randn(5, 256, generator=generator).bfloat16(), ids, torch.rand(5, 3, generator=generator))
    assert (row["estimated_us"], row["experts_chosen"]) == (estimate_call(launches), len(ids.unique()))
    assert [kernel["instructions"] for kernel in row["kernels"]] == [launch.instructions for launch in launches]


def test_every_token_of_moe_mxfp4_chooses_the_last_expert_and_eight_others():
    ids = inspect_experts.Case(inspect_experts.LAYERS["moe-mxfp4-257"], 128, "even", 4).ids()
    assert ids.shape == (128, 9) and (ids[:, -1] == 256).all() and ids.sort().values.diff().all()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["mine.py", "--set", "experts"], "mine.py cannot be used"), (["--tokens", "8193"], "--tokens must be at most")],
)
def test_what_cannot_be_done_with_experts_is_refused(capsys, arguments, reason):
    assert main(["inspect", *arguments]) == 2
    assert reason in capsys.readouterr().err
