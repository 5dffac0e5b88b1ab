"""warm_up: after it, no number of tokens compiles anything."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from cases import H100, random_matrix
from torch import nn
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from mxfp4_mm import MXFP4Experts, MXFP4Linear, SwiGLU, warm_up
from mxfp4_mm.backends import backend_for
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.compilers import Request, compiler_for, compiling
from mxfp4_mm.runtime import variants
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.warming import token_counts


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows with each kernel variant that is compiled or read from Triton's cache."""
    seen, compile_variant = [], variants.compile_variant
    monkeypatch.setattr(variants, "compile_variant", lambda *call: seen.append(call) or compile_variant(*call))
    return seen


def test_it_compiles_without_launching_and_leaves_nothing_for_a_call(compiles, capsys):
    model = nn.Sequential(MXFP4Linear(224, 80), nn.ReLU(), MXFP4Linear(224, 80))
    with emulate() as launches:
        warm_up(model, 20)
        count = len(compiles)
        assert count and not launches and "100%" in capsys.readouterr().err
        for m in (1, 3, 16, 17, 20):
            model[2](random_matrix(m, 224, 0)[None])
    assert len(compiles) == count and launches


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, 192])
def test_rotated_layers_are_left_nothing_to_compile(compiles, size):
    options = {"activation_bits": 4, "rotation": torch.eye(size)}
    model = nn.Sequential(MXFP4Linear(192, 80, **options), MXFP4Experts(2, 192, 192, **options))
    x = random_matrix(1, 192, 0)
    with emulate():
        warm_up(model, 1, top_k=1, progress=False)
        count = len(compiles)
        model[0](x), model[1](x, torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    assert 0 < count == len(compiles)


@pytest.mark.gpu
@pytest.mark.parametrize("rotation", [None, torch.eye(32)], ids=["plain", "rotated"])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_no_length_compiles_on_a_gpu(compiles, bits, rotation):
    layer = MXFP4Linear(1056, 1040, device="cuda", activation_bits=bits, rotation=rotation)
    warm_up(layer, 600, progress=False)
    count, x = len(compiles), random_matrix(600, 1056, 0, "cuda")
    for m in range(1, 601):
        layer(x[:m])
    assert 0 < count == len(compiles)


@pytest.mark.parametrize(("device", "most"), [("cpu", 5), pytest.param("cuda", 400, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("gate", [SwiGLU(), nn.GLU()], ids=["SwiGLU", "another gate"])
def test_experts_take_top_k_from_the_config(compiles, device, most, gate):
    model = nn.Sequential(MXFP4Experts(6, 64, 96, device=device, gate=gate, activation_bits=16))
    config = SimpleNamespace(num_experts_per_tok=3)
    model.config = config if isinstance(gate, SwiGLU) else SimpleNamespace(text_config=config)
    with emulate() if device == "cpu" else torch.no_grad():
        warm_up(model, most, progress=False)
        count = len(compiles)
        for m in range(1, most + 1):
            ids = torch.zeros(m, 3, dtype=(torch.int32, torch.int64)[m % 2], device=device)
            weights = ids.to((torch.float32, torch.bfloat16)[m // 2 % 2])
            model[0](random_matrix(m, 64, 0, device), ids, weights)
    assert 0 < count == len(compiles)


def test_another_process_compiles_what_this_one_then_finds_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    problem, target, hits = Problem(9, 256, 256, H100, activation_bits=16), GPUTarget("cuda", 90, 32), []
    plan = backend_for("sm90").plan_from_entry({"kernel": "hopper_wgmma", "block_m": 8, "stages": 7})
    launch = plan.prepare(problem).steps[-1]
    dtypes = {"a": torch.bfloat16, "out": torch.bfloat16}
    types = tuple(None if name == "bias" else (dtypes.get(name, torch.uint8), True) for name in launch.tensors)
    request = Request(target, launch.kernel, types, launch.arguments)
    with compiling() as start:
        assert start([request]).wait() == 0
    monkeypatch.setattr(driver, "_active", compiler_for(target))
    monkeypatch.setattr(knobs.compilation, "listener", lambda **event: hits.append(event["cache_hit"]))
    variants.compile_variant(*request[1:4])
    assert hits == [True]


KEYS = """
import pkgutil, sys, triton, mxfp4_mm.backends as package
from mxfp4_mm.runtime.variants import keyed

modules = [pkgutil.resolve_name(each.name) for each in pkgutil.walk_packages(package.__path__, "mxfp4_mm.backends.")]
kernels = [each for module in modules for each in vars(module).values() if isinstance(each, triton.JITFunction)]
for kernel in kernels[:: int(sys.argv[1])]:
    keyed(kernel)
print(*[kernel.cache_key for kernel in kernels])
"""


def test_a_kernel_s_key_does_not_depend_on_what_the_process_compiled_before():
    first, second = (subprocess.check_output([sys.executable, "-c", KEYS, step]).split() for step in ("1", "-1"))
    assert len(first) > 300 and first == second


def test_the_work_hardly_grows_with_max_tokens():
    counts, backend = token_counts(2**20), backend_for("sm90")
    assert len(counts) < 1100
    planned = [{backend.planned_rows(Problem(m, 1, 32, H100)) for m in each} for each in (counts, range(1, 20000))]
    assert planned[0] >= planned[1]


def test_a_bad_argument_is_named():
    layer, experts = MXFP4Linear(32, 8), MXFP4Experts(2, 32, 32, activation_bits=4)
    for arguments, options, error, message in [
        ((layer.state_dict(), 8), {}, TypeError, r"module must be a torch\.nn\.Module"),
        ((nn.Linear(32, 8), 8), {}, ValueError, "holds no MXFP4Linear"),
        ((layer, 0), {}, ValueError, "max_tokens must be positive"),
        ((layer, 8.0), {}, TypeError, "max_tokens must be an integer"),
        ((layer, 8), {"dtype": "bfloat16"}, TypeError, r"dtype must be torch\.bfloat16"),
        ((MXFP4Linear(32, 8, dtype=torch.float32), 8), {}, TypeError, r"module is torch\.float32, so pass dtype"),
        ((nn.Sequential(MXFP4Linear(32, 8, device="meta")), 8), {}, ValueError, r"module\.0 is on the meta device"),
        ((experts, 8), {}, ValueError, "so pass top_k"),
        ((experts, 8), {"top_k": 17}, ValueError, "top_k must be from 1 to 16"),
    ]:
        with pytest.raises(error, match=message):
            warm_up(*arguments, **options)
