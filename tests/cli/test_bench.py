"""The bench and tune commands. With no GPU, they run on the emulator with a made-up clock."""

import ast
import json
import os
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from cases import MI355X

import mxfp4_mm
import reference
from mxfp4_mm.backends.cpu.plans import TorchPlan
from mxfp4_mm.backends.gfx950.plans import GFX950_BACKEND
from mxfp4_mm.cli import bench, main, timing, tune
from mxfp4_mm.cli.benchmark import contenders, dense, experts, host, humming, rehearsal, yardsticks
from mxfp4_mm.cli.benchmark.race import Entrant, WrongResult
from mxfp4_mm.cli.benchmark.report import summarize
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import Schedule

SHAPE = "--shape=5,48,192"


@pytest.fixture
def pretend_clock(monkeypatch):
    """CPU tensors in a GPU's place, and one process. Of n contenders, the first takes n µs and the last 1."""

    def clock(calls, repeats=0):
        return {name: float(len(calls) - place) for place, name in enumerate(calls)}

    for module in (bench, tune):
        monkeypatch.setattr(module, "require_gpu", lambda: "gfx950")
        monkeypatch.setattr(module, "DEVICE", "cpu")
        monkeypatch.setattr(module, "rehearse", lambda *arguments: {})
    for module, name in ((timing, "device_times"), (timing, "host_times"), (tune, "device_times")):
        monkeypatch.setattr(module, name, clock)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a pretend GPU")
    monkeypatch.setattr(yardsticks, "READ_TILES", yardsticks.READ_TILES[:1])
    monkeypatch.setattr(contenders, "QUANTIZE_TILES", yardsticks.QUANTIZE_TILES[:1])
    monkeypatch.setattr(host, "NEW_ROW_COUNTS", range(6, 8))
    for absent in ("aiter", "triton_kernels"):
        monkeypatch.setitem(sys.modules, absent, None)


@pytest.fixture
def pretend_gpu(pretend_clock):
    with emulate():
        yield


def bench_json(capsys, *arguments, status=0):
    assert main(["bench", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_contenders_take_turns_in_a_rotating_order():
    assert "".join(timing.in_turns(list("abc"), 4)) == "abcbcacababc"


def test_the_best_peer_is_chosen_shape_by_shape():
    rows = [{"us": {"submission": 1, "p": 2, "q": 3, "floor": 1}}, {"us": {"submission": 4, "p": 32, "q": 8}}]
    summary = summarize(rows, ["p", "q"])
    assert [(row["best_peer"], row["speedup"]) for row in summary["shapes"]] == [("p", 2), ("q", 2)]
    assert summary["geomean"] == {"us": {"submission": 2, "p": 8, "q": 4.9, "best peer": 4}, "speedup": 2}
    assert summarize(rows, ["absent"])["geomean"]["speedup"] is None


@pytest.mark.parametrize("backend", ["gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_peers_quantizer_gives_aiters_values(backend, golden):
    ordinary = golden["blocks_scales"][:, 0] < 227
    groups = golden["blocks"][ordinary].to(backend.device)
    expected = reference.dequantize(golden["blocks_codes"], golden["blocks_scales"])[ordinary].bfloat16()
    for tile in yardsticks.QUANTIZE_TILES:
        assert torch.equal(yardsticks.round_to_mxfp4(groups, *tile, False).cpu(), expected)


def test_bench_reports_times_ratios_and_a_missing_peer(pretend_gpu, capsys):
    assert main(["bench", SHAPE]) == 0
    lines = capsys.readouterr().out.splitlines()
    geomean = next(line for line in lines if "geomean" in line)
    assert geomean.replace("|", "").split()[1:] == ["5.00", "4.00", "3.00", "-", "2.00", "1.00", "3.00", "0.60x"]
    assert "a pretend GPU" in lines[0] and "### Host time" in lines and "an M that it has not seen" in lines[-1]
    assert any(line.startswith("- 5,48,192: aiter: could not run: ModuleNotFoundError") for line in lines)


def test_bench_times_nothing_that_is_wrong(pretend_gpu, capsys, monkeypatch, tmp_path):
    (tmp_path / "entry.py").write_text("def custom_kernel(data):\n    return data[0] @ data[1].T\n")
    monkeypatch.setattr(contenders, "round_to_mxfp4", lambda a, *tile: a)
    monkeypatch.setattr(yardsticks, "read_all", lambda words, *tile: words[0].clone())
    [row] = bench_json(capsys, str(tmp_path / "entry.py"), SHAPE, status=1)["sets"]["given"]["shapes"]
    assert list(row["us"]) == ["linear", "bf16 hipBLAS"] and row["speedup"] is None
    assert all("WrongResult" in row["failures"][name] for name in ("submission", "quantize + hipBLAS", "read floor"))


@pytest.mark.gpu
def test_the_fp8_peers_fold_keeps_mxfp4_values_exactly():
    torch.manual_seed(0)
    x = (torch.randn(4, 6, 32) * 2.0 ** torch.arange(-5, 7, 2)[:, None]).flatten(1).bfloat16()
    x[0] = 0
    rounded = reference.dequantize(*reference.quantize(x))
    for source, to_mxfp4 in ((x, True), (rounded.bfloat16(), False)):
        values, scales = yardsticks.fold_rows(source.cuda(), to_mxfp4)
        assert torch.equal((values.float() * scales).double().cpu(), rounded)


def test_each_width_of_activations_has_its_peers():
    peers = {bits: list(contenders.DenseCase((1, 16, 64), bits, "sm90", "cpu").peers) for bits in (4, 8, 16)}
    assert peers == {
        4: ["quantize + cuBLAS", "quantize + Humming", "FP8 cuBLAS"],
        8: ["Humming", "FP8 cuBLAS"],
        16: ["Humming", "Marlin", "bf16 cuBLAS"],
    }


@pytest.mark.parametrize("bits", [8, 16])
def test_wider_activations_time_linear(pretend_clock, capsys, bits):
    report = bench_json(capsys, SHAPE, "--shape=3,48,192", f"--activation-bits={bits}")
    assert (report["subject"], report["activation_bits"], report["file"]) == ("linear", bits, None)
    rows = report["sets"]["given"]["shapes"]
    assert [row["shape"][0] for row in rows if "linear" in row["us"]] == [5, 3]
    assert bits == 8 or rows[0]["speedup"] == 0.5


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_result_with_the_wrong_rounding_of_a_is_refused(bits):
    case = dense.Inputs((5, 48, 192), bits, "cpu", "cpu")
    case.check_ours(mxfp4_mm.linear(case.a, case.weight.packed, activation_bits=bits))
    with pytest.raises(WrongResult):
        case.check_ours(mxfp4_mm.linear(case.a, case.weight.packed, activation_bits=4 if bits == 8 else 8))


@pytest.mark.parametrize("option", ["--activation-bits=16", "--set=experts"])
def test_a_file_is_not_passed_over_in_silence(pretend_clock, capsys, option):
    assert main(["bench", "entry.py", option]) == 2
    assert "entry.py cannot be used" in capsys.readouterr().err


def test_an_entry_that_lacks_a_module_is_not_called_wrong(pretend_clock, capsys, tmp_path):
    (tmp_path / "entry.py").write_text("def custom_kernel(data):\n    import aiter\n")
    [row] = bench_json(capsys, str(tmp_path / "entry.py"), SHAPE, status=2)["sets"]["given"]["shapes"]
    assert "aiter" in row["failures"]["submission"] and "linear" in row["us"]


def test_what_broke_another_process_is_not_run(pretend_clock, capsys, monkeypatch):
    def rehearse(jobs, processes, backend):
        return {step: "it broke" for step in jobs[0] if isinstance(step, Entrant) and step.name == "bf16 hipBLAS"}

    monkeypatch.setattr(bench, "rehearse", rehearse)
    [row] = bench_json(capsys, SHAPE, "--activation-bits=16")["sets"]["given"]["shapes"]
    assert row["failures"]["bf16 hipBLAS"] == "it broke" and list(row["us"]) == ["linear"]


@pytest.mark.slow
def test_a_rehearsal_names_the_step_that_kills_its_process_and_goes_on(tmp_path):
    fatal, failing = partial(os._exit, 1), partial(int, "no number")
    faults = rehearsal.rehearse([[failing, fatal, (tmp_path / "ran").touch]], processes=2)
    assert list(faults) == [fatal] and (tmp_path / "ran").exists()


@pytest.fixture
def small_experts(monkeypatch):
    models = [model._replace(experts=8, hidden=256, intermediate=128) for model in experts.MODELS[1:]]
    monkeypatch.setattr(experts, "MODELS", models)
    monkeypatch.setattr(experts, "TOKEN_COUNTS", (1, 64))
    yield models
    experts.forget_layer()


@pytest.mark.parametrize(("options", "widths"), [([], [16, 8]), (["--activation-bits=4"], [4])])
def test_bench_times_experts(pretend_clock, small_experts, capsys, options, widths):
    groups = bench_json(capsys, "--set=experts", *options)["experts"]
    assert [group["activation_bits"] for group in groups] == widths
    assert all([("MXFP4Experts" in row["us"]) for row in group["shapes"]] == [True] * 8 for group in groups)


def test_skewed_routing_favours_few_experts_and_is_what_a_router_would_choose(small_experts):
    layer = experts.Layer(small_experts[0]._replace(experts=64), "cpu")
    even, skewed = map(layer.route, experts.ROUTINGS)
    assert skewed.ids.flatten().bincount().max() > 2 * even.ids.flatten().bincount().max()
    chosen = skewed.logits.topk(4)
    assert torch.equal(chosen.indices.int(), skewed.ids)
    assert torch.equal(chosen.values.float().softmax(1), skewed.weights)
    with pytest.raises(WrongResult):
        experts.ExpertsCase(layer.model, 64, "even", 8, "cpu", "cpu").check(layer.answer("skewed", False))


def test_pairs_are_sorted_into_blocks_for_humming():
    routing = humming.sorted_pairs(torch.tensor([[2, 0], [2, 3], [2, 0]]), experts=4, block=2)
    assert routing["num_tokens_padded"].tolist() == [8]
    assert routing["sorted_ids"][:8].tolist() == [1, 5, 0, 2, 4, 6, 3, 6]
    assert routing["expert_ids"][:4].tolist() == [0, 2, 2, 3]


WANTS = ("HIP out of memory.\nTried to allocate 2 GiB", "Failed to find C compiler")


@dataclass(frozen=True)
class FaultyPlan(TorchPlan):
    fault: str

    def prepare(self, problem):
        if self.fault == "compile":
            raise RuntimeError("out of registers")
        if self.fault in WANTS:
            raise RuntimeError(self.fault)
        return Schedule(())


def test_another_backend_is_timed_and_named(pretend_gpu, capsys, monkeypatch, request):
    monkeypatch.setattr(gemm, "backend_for", gemm.backend_for)
    request.addfinalizer(gemm.forget)
    request.addfinalizer(gemm.site.cache_clear)
    report = bench_json(capsys, SHAPE, "--backend=portable", "--activation-bits=16")
    (row,) = report["sets"]["given"]["shapes"]
    assert report["backend"] == "portable" and row["plan"].startswith("portable") and "linear" in row["us"]
    assert main(["bench", SHAPE, "--backend=portable"]) == 2
    assert "a submission runs its own kernels" in capsys.readouterr().err


def test_tune_drops_what_fails_and_prints_the_fastest_as_an_entry(pretend_gpu, capsys, monkeypatch):
    good = [TorchPlan(), GFX950_BACKEND.choose(Problem(5, 48, 192, MI355X))]
    monkeypatch.setattr(
        tune, "candidate_plans", lambda *_: [*good, FaultyPlan("writes nothing"), FaultyPlan("compile")]
    )
    assert main(["tune", SHAPE]) == 0
    printed = capsys.readouterr()
    assert GFX950_BACKEND.plan_from_entry(ast.literal_eval(printed.out)[5, 48, 192]) == good[1]
    assert "1.00 µs, the best of 2; the current plan takes 2.00" in printed.out
    assert "dropped torch fault=compile: RuntimeError: out of registers" in printed.err
    assert "dropped torch fault=writes nothing" in printed.err


@pytest.mark.parametrize("faults", [["compile"], [WANTS[0], "writes nothing"]])
def test_tune_fails_when_no_plan_passes(pretend_gpu, capsys, monkeypatch, faults):
    monkeypatch.setattr(tune, "candidate_plans", lambda *_: [*map(FaultyPlan, faults)])
    assert main(["tune", SHAPE]) == 1
    assert "no plan passed" in capsys.readouterr().out


@pytest.mark.parametrize("wants", [WANTS, WANTS[::-1]])
def test_tune_says_in_one_line_that_no_plan_could_run(pretend_gpu, capsys, monkeypatch, wants):
    monkeypatch.setattr(tune, "candidate_plans", lambda *_: [*map(FaultyPlan, wants)])
    assert main(["tune", SHAPE]) == 2
    assert capsys.readouterr().err == f"mxfp4-mm tune: could not run: RuntimeError: {' '.join(wants[0].split())}\n"


def test_tune_keeps_the_winners_of_the_shapes_that_ran(pretend_gpu, capsys, monkeypatch):
    plans = {5: [FaultyPlan(WANTS[0])], 6: [FaultyPlan(WANTS[0]), TorchPlan()]}
    monkeypatch.setattr(tune, "candidate_plans", lambda case: plans[case.shape[0]])
    assert main(["tune", SHAPE, "--shape=6,48,192"]) == 2
    printed = capsys.readouterr().out
    assert list(ast.literal_eval(printed)) == [(6, 48, 192)] and "# (5, 48, 192): could not run: " in printed


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "jobs"), [(4, 2), (8, 1), (16, 1)])
def test_bench_on_the_gpu(capsys, bits, jobs):
    report = bench_json(capsys, "--shape=5,256,256", "--repeats=2", f"--jobs={jobs}", f"--activation-bits={bits}")
    [row] = report["sets"]["given"]["shapes"]
    assert all("ModuleNotFoundError" in why for why in row["failures"].values()) and row["speedup"]
    assert "linear" in report["host"][0]["us"] and report["new_m"]["us"] > 0


@pytest.mark.gpu
def test_bench_of_experts_on_the_gpu(small_experts, capsys, monkeypatch):
    # Hiding vLLM itself would not do: an earlier test may have imported our wrapper of it.
    for slow_to_build in ("humming.layer", "mxfp4_mm.cli.benchmark.triton_kernels", "mxfp4_mm.cli.benchmark.marlin"):
        monkeypatch.setitem(sys.modules, slow_to_build, None)
    [group] = bench_json(capsys, "--set=experts", "--repeats=2", "--jobs=1", "--activation-bits=16")["experts"]
    assert all(list(row["us"]) == ["MXFP4Experts", "read floor"] for row in group["shapes"])


@pytest.mark.gpu
def test_tune_on_the_gpu(capsys, monkeypatch):
    candidates = tune.candidate_plans
    monkeypatch.setattr(tune, "candidate_plans", lambda *problem: candidates(*problem)[:3])
    assert main(["tune", SHAPE, "--repeats=2", "--jobs=1", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)["shapes"]
    assert row["current_us"] is not None
