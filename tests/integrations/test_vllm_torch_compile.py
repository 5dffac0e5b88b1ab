"""The plugin under vLLM's compiler. It runs last, as vLLM leaves some of its activations compiled afterwards."""

import importlib.util

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)

from vllm_models import TOLERANCE, engine_config, loaded, logits, reload, rotated  # isort: skip

import torch
from tiny_models import EXPERTS, error, retrained, tiny
from vllm.compilation.counter import compilation_counter
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode

import mxfp4_mm


def compiled(checkpoint, **arguments):
    config = engine_config(checkpoint, enforce_eager=False, **arguments)
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE  # A GPU's default, which the CPU's platform drops.
    config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    config.compilation_config.compile_sizes = []
    return loaded(config)


def test_a_rotated_model_is_compiled_reloaded_and_restarted_from_the_cache(tmp_path, monkeypatch):
    """Of a family that vLLM implements. Those that it runs in transformers' modules have no such cache."""
    model = tiny("qwen3_moe", **EXPERTS, num_experts=4, moe_intermediate_size=32, initializer_range=0.1)
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    model.save_pretrained(tmp_path / "plain")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # It names vLLM's missing operators.
    checkpoint, four = (
        rotated(tmp_path / "plain", tmp_path / "rotated", "re:.*_proj$"),
        {"hf_overrides": {"activation_bits": 4}},
    )
    later = retrained(checkpoint, tmp_path / "later")
    with compilation_counter.expect(num_inductor_compiles=1), compiled(checkpoint) as model:
        result = logits(model)
        reload(model, later)
        reloaded = logits(model)
    with compilation_counter.expect(num_inductor_compiles=0), compiled(checkpoint) as model:
        assert torch.equal(logits(model), result)
    with compilation_counter.expect(num_inductor_compiles=1), compiled(checkpoint, **four) as model:
        assert error(logits(model), result) > 2 * TOLERANCE[16]  # The cached graph has the other mode.
    for folder, expected in ((checkpoint, result), (later, reloaded)):
        with loaded(folder) as model:
            assert error(expected, logits(model)) < TOLERANCE[16]
