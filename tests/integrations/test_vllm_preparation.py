"""Kernels are compiled while vLLM loads a model, and never in a call."""

import contextlib
import copy
import gc
import importlib.util
from types import SimpleNamespace

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)

import vllm_models  # isort: skip  # It sets vLLM's environment.

import torch
from tiny_models import CHECKPOINTS, error
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm_models import TOLERANCE, loaded, logits, ours

from mxfp4_mm import MXFP4Experts, MXFP4Linear
from mxfp4_mm.emulator import emulate
from mxfp4_mm.integrations.vllm import arrivals, preparation
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime import variants

MODELS = {"quark-w4a4-moe": 4, "gpt-oss": 16, "compressed-tensors-hadamard32-w4a4": 4}


@pytest.fixture
def helpers(monkeypatch):
    """Of each helper: its process, what it was asked for, and how many tensors had been loaded by then."""
    seen, tensors, compiling, copies = [], [], preparation.compiling, arrivals.Copies

    @contextlib.contextmanager
    def watched():
        seen.append(helper := SimpleNamespace())
        with compiling() as request:
            yield lambda requests: vars(helper).update(process=request(requests), asked=requests, after=len(tensors))

    monkeypatch.setattr(preparation, "compiling", watched)
    monkeypatch.setattr(arrivals, "Copies", lambda: tensors.append(None) or copies())
    monkeypatch.setattr("mxfp4_mm.warming.WARMED", set())
    variants.cached_variant.cache_clear()
    gemm.forget()
    return seen


@pytest.mark.parametrize(("name", "bits"), MODELS.items())
def test_on_gfx950_one_helper_has_every_kernel_before_the_first_weight(name, bits, helpers, monkeypatch):
    compiled, compile_variant = [], variants.compile_variant
    monkeypatch.setattr(variants, "compile_variant", lambda *call: compiled.append(call) or compile_variant(*call))
    with emulate() as launches, loaded(CHECKPOINTS / name) as model:
        [helper] = helpers
        asked = [request[1:4] for request in helper.asked]
        assert compiled and all(variant in asked for variant in compiled)
        assert helper.after == 0 and helper.process.returncode is not None and not launches
        monkeypatch.setattr(variants, "compile_variant", lambda *_: pytest.fail("compiled in a call"))
        result = logits(model)
    with loaded(CHECKPOINTS / name) as model:
        assert len(launches) >= 4 and error(result, logits(model)) < TOLERANCE[bits]


def test_dummy_weights_leave_nothing_to_compile(helpers, monkeypatch):
    with emulate() as launches, loaded(CHECKPOINTS / "quark-w4a4-moe", load_format="dummy") as model:
        monkeypatch.setattr(variants, "compile_variant", lambda *_: pytest.fail("compiled in a call"))
        logits(model)
    assert len(helpers) == 1 and len(launches) >= 4


def test_a_model_may_copy_its_config_and_leave_layers_on_the_meta_device(helpers):
    with vllm_models.worker(CHECKPOINTS / "quark-w4a4") as config:
        options = {"quant_config": config.quant_config, "params_dtype": torch.bfloat16, "prefix": "extra"}
        with torch.device("meta"):
            unused = ColumnParallelLinear(64, 96, **options)
        used = ColumnParallelLinear(64, 48, **options)
        assert not copy.deepcopy(config.quant_config).inventory.preparation.layers
        prepared = config.quant_config.inventory.preparation
        assert [*prepared.layers] == [unused, used]
        prepared.finish()
    assert prepared.kinds == {used.quant_method.kind(used)} and len(helpers) == 1


@pytest.mark.parametrize("name", ["quark-w4a4-moe", "gpt-oss"])
def test_the_blank_layers_that_were_compiled_for_are_freed(name):
    def layers():
        gc.collect()
        return sum(type(each) in (MXFP4Linear, MXFP4Experts) for each in gc.get_objects())

    before = layers()
    with loaded(CHECKPOINTS / name) as model:
        assert layers() - before == sum(kind == "experts" for kind, *_ in ours(model)) > 0
