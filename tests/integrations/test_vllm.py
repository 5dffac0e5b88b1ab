"""The plugin, in vLLM's own config parsing, models, parallel layers and weight loaders. `.ci/vllm` installs vLLM."""

import gc
import importlib.util
import json
import logging
import pickle
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)

import vllm_models  # isort: skip  # It sets vLLM's environment.

import torch
import vllm
from tiny_models import CHECKPOINTS, edited, error, tiny, twin
from vllm.compilation.counter import compilation_counter
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.models.utils import WeightsMapper
from vllm_models import HIDDEN, TOKENS, engine_config, feed_forward, loaded, logits, ours

import mxfp4_mm
from mxfp4_mm.emulator import emulate
from mxfp4_mm.integrations.vllm.config import Mxfp4MmConfig, logger

# Of each checkpoint: its activation bits, and how many linear and expert layers vLLM fuses its MXFP4 tensors into.
MODELS = {
    "quark-w4a4": (4, 8, 0),
    "quark-w4a8": (8, 8, 0),
    "quark-w4a4-moe": (4, 2, 1),
    "compressed-tensors-w4a16": (16, 8, 0),
    "gpt-oss": (16, 0, 2),
    "compressed-tensors-moe": (16, 8, 2),  # with biases and a shared expert
    "quantized-head": (16, 9, 0),
}
# A last bit in a norm or in attention can move a rounded activation by a whole step. A wrong mode is further off.
TOLERANCE = {4: 0.08, 8: 0.02, 16: 0.012}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    vllm_models.join(tmp_path_factory.mktemp("ranks") / "rendezvous")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("checkpoints"), tiny("qwen2_moe", moe_intermediate_size=96)
    mxfp4_mm.convert(model, activation_bits=16, skip="shared_expert_gate", progress=False)
    model.save_pretrained(folder / "compressed-tensors-moe")

    def quantize_head(config, tensors):
        config["quantization_config"]["ignore"] = []
        tensors["lm_head.weight_packed"], tensors["lm_head.weight_scale"] = mxfp4_mm.quantize(
            tensors.pop("lm_head.weight")
        )

    edited(CHECKPOINTS / "compressed-tensors-w4a16", folder / "quantized-head", quantize_head)
    return {name: folder / name if (folder / name).exists() else CHECKPOINTS / name for name in MODELS}


def with_config(name, folder, **changes):
    return edited(
        CHECKPOINTS / name, folder / "edited", lambda config, _: config["quantization_config"].update(changes)
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_the_logits_of_stock_transformers_in_its_own_mode(checkpoints, name, tmp_path):
    bits, linear, experts = MODELS[name]
    with loaded(checkpoints[name]) as model:
        stock = twin(checkpoints[name], tmp_path / "twin", bits)
        assert Counter(layer[:2] for layer in ours(model)) == Counter(
            {("linear", bits): linear, ("experts", bits): experts}
        )
        assert error(logits(model), stock(TOKENS[None]).logits[0].float()) < TOLERANCE[bits]
        expected = stock.model.layers[0].mlp(HIDDEN[None])[0]
        assert error(feed_forward(model), expected.float().view(HIDDEN.shape)) < TOLERANCE[bits] / 2


@pytest.mark.parametrize("name", ["quark-w4a4-moe", "gpt-oss"])
def test_no_loaded_copy_outlives_packing(name, monkeypatch):
    copies = []
    for owner, function in ((mxfp4_mm, "pack"), (mxfp4_mm.MXFP4Experts, "from_packed")):
        original = getattr(owner, function)

        def pack(*tensors, original=original, **options):
            copies.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
            return original(*tensors, **options)

        monkeypatch.setattr(owner, function, pack)
    with loaded(CHECKPOINTS / name) as model:
        gc.collect()
        assert copies and not any(copy() is not None for copy in copies) and ours(model)


def test_one_log_line_says_what_runs(caplog):
    with (
        caplog.at_level(logging.INFO, logger.name),
        loaded(CHECKPOINTS / "quark-w4a4-moe", hf_overrides={"activation_bits": 8}),
    ):
        lines = [record.getMessage() for record in caplog.records if record.name == logger.name]
    counts = "linear layers with 8-bit activations: 2; expert layers with 8-bit activations: 1"
    assert lines == [f"mxfp4_mm runs this model's MXFP4 layers ({counts})"]


@pytest.mark.parametrize(("name", "stock"), [("quark-w4a4", "quark"), ("gpt-oss", "gpt_oss_mxfp4")])
def test_without_the_flag_nothing_changes(name, stock, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    config = engine_config(CHECKPOINTS / name, quantization=None)
    assert config.model_config.quantization == stock and type(config.quant_config).__module__.startswith("vllm.")


def test_the_flag_is_parsed_and_its_config_reaches_a_worker():
    parser = vllm.EngineArgs.add_cli_args(vllm.utils.argparse_utils.FlexibleArgumentParser())
    flags = parser.parse_args(["--quantization", "mxfp4_mm", "--hf-overrides", '{"activation_bits": 16}'])
    config = engine_config(CHECKPOINTS / "quark-w4a4", quantization=flags.quantization, hf_overrides=flags.hf_overrides)
    sent = pickle.loads(pickle.dumps(config.quant_config))
    assert type(sent) is Mxfp4MmConfig and sent.scheme.activation_bits("model.layers.0.mlp.up_proj") == 16


def test_an_untested_vllm_is_refused_unless_allowed(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.1")
    with pytest.raises(ValueError, match=r"tested with vLLM 0.35.* not 0.36.1.*MXFP4_MM_ALLOW_UNTESTED_VLLM=1"):
        engine_config(CHECKPOINTS / "quark-w4a4")
    monkeypatch.setenv("MXFP4_MM_ALLOW_UNTESTED_VLLM", "1")
    assert type(engine_config(CHECKPOINTS / "quark-w4a4").quant_config) is Mxfp4MmConfig


@pytest.mark.parametrize(
    ("name", "cause"), [("quark-fp8-attention-moe", "FP8 layers"), ("quark-kv-fp8-w4a8", "KV cache")]
)
def test_what_only_from_pretrained_loads_is_refused(name, cause):
    with pytest.raises(ValueError, match=f"{cause}.*does not serve"):
        engine_config(CHECKPOINTS / name)


def test_deepseek_v4_is_refused_under_vllms_name_for_its_format():
    config = Mxfp4MmConfig({"quant_method": "deepseek_v4_fp8", "weight_block_size": [128, 128]})
    with pytest.raises(ValueError, match="FP8 layers"):
        config.maybe_update_config("", SimpleNamespace(expert_dtype="fp4"))


@pytest.mark.parametrize("name", ["quark-w4a8", "quark-w4a4-moe"])
def test_quarks_other_names_for_scales(name, tmp_path):
    def edit(_, tensors):
        for key in list(tensors):
            tensors[key.replace("_scale", "_quantizer.scale")] = tensors.pop(key)

    with loaded(CHECKPOINTS / name) as model:
        expected = logits(model)
    with loaded(edited(CHECKPOINTS / name, tmp_path / name, edit)) as model:
        assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(("name", "bits"), [("compressed-tensors-spinquant-w4a16", 16), ("auto-round-w4a4-moe", 4)])
def test_folded_rotations_and_auto_round(name, bits, tmp_path):
    with loaded(CHECKPOINTS / name) as model:
        stock = twin(CHECKPOINTS / name, tmp_path / "twin", bits)
        assert {layer[1] for layer in ours(model)} == {bits}
        assert error(logits(model), stock(TOKENS[None]).logits[0].float()) < TOLERANCE[bits]


def test_a_checkpoint_that_is_not_ours_is_refused_before_any_worker_starts(tmp_path):
    with pytest.raises(ValueError, match="torchao stores its scales swizzled"):
        engine_config(CHECKPOINTS / "torchao-w4a4")
    dense = edited(CHECKPOINTS / "quark-w4a4", tmp_path / "dense", lambda config, _: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="has no quantization_config"):
        engine_config(dense)


@pytest.mark.parametrize(
    ("name", "exclude", "message"),
    [
        ("quark-w4a4", ["lm_head", "*.k_proj"], r"runs model.layers.0.self_attn.qkv_proj as one.*k_proj has no MXFP4"),
        ("quark-w4a4-moe", ["lm_head"], r"makes model.layers.0.mlp.gate MXFP4, but it holds torch.bfloat16"),
    ],
)
def test_a_config_that_does_not_fit_the_model_names_the_layer(tmp_path, name, exclude, message):
    with pytest.raises(ValueError, match=message), loaded(with_config(name, tmp_path, exclude=exclude)):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"enable_lora": True}, "LoRA"),
        ({"moe_backend": "triton"}, "triton"),
    ],
)
def test_an_option_that_we_cannot_serve_is_named(arguments, message):
    with pytest.raises(ValueError, match=f"mxfp4_mm cannot .*{message}"), loaded(CHECKPOINTS / "gpt-oss", **arguments):
        pass


def experts_of(model, **options):
    """A layer of vLLM's that is not among the model's."""
    config = next(layer.quant_config for layer in model.modules() if hasattr(layer, "mxfp4"))
    sizes = {"num_experts": 4, "top_k": 1, "hidden_size": 64, "intermediate_size": 32, "params_dtype": torch.bfloat16}
    return FusedMoEFactory(**sizes, quant_config=config, prefix="model.layers.9.mlp.experts", **options).routed_experts


@pytest.mark.parametrize(
    ("options", "message"),
    [({"activation": "gelu"}, "its activation is gelu"), ({"apply_router_weight_on_input": True}, "expert's input")],
)
def test_experts_that_we_cannot_run_are_named(options, message):
    with (
        loaded(CHECKPOINTS / "quark-w4a4-moe") as model,
        pytest.raises(ValueError, match=f"9.mlp.experts: .*{message}"),
    ):
        experts_of(model, **options)


@pytest.mark.parametrize(
    ("options", "gate"),
    [
        ({"swiglu_limit": 10.0}, mxfp4_mm.SwiGLU(limit=10)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
            mxfp4_mm.SwiGLU(limit=7, alpha=1.702, offset=1),
        ),
    ],
)
def test_the_gate_is_the_layers(options, gate):
    with loaded(CHECKPOINTS / "quark-w4a4-moe") as model:
        layer = experts_of(model, **options)
        layer.quant_method.process_weights_after_loading(layer)
        assert layer.mxfp4.gate == gate
        with pytest.raises(ValueError, match="cannot reload"):
            layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("skip_bias_add", [False, True])
def test_a_linear_layer_adds_the_bias_that_it_is_passed(skip_bias_add):
    weight, bias, x = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((48, 64), (48,), (3, 64)))
    codes, scales = mxfp4_mm.quantize(weight)
    with loaded(CHECKPOINTS / "quark-w4a4") as model:
        options = {"skip_bias_add": skip_bias_add, "params_dtype": torch.bfloat16, "prefix": "extra"}
        layer = ColumnParallelLinear(64, 48, quant_config=model.model.layers[0].mlp.down_proj.quant_config, **options)
        for parameter, tensor in ((layer.weight, codes), (layer.weight_scale, scales), (layer.bias, bias)):
            parameter.weight_loader(parameter, tensor)
        layer.quant_method.process_weights_after_loading(layer)
        packed = mxfp4_mm.pack(codes, scales)
        assert torch.equal(layer(x)[0], mxfp4_mm.linear(x, packed, None if skip_bias_add else bias, activation_bits=4))
        # DeepSeek's attention recovers a weight in this way.
        recovered = get_and_maybe_dequant_weights(layer, torch.bfloat16)
        assert torch.equal(recovered, mxfp4_mm.dequantize(codes, scales).bfloat16())


def test_the_configs_names_follow_the_models():
    config = engine_config(CHECKPOINTS / "quark-w4a4-moe").quant_config
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"model.": "language_model.model."}))
    modes = [config.scheme.activation_bits(f"language_model.model.layers.0.mlp.{name}") for name in ("gate", "other")]
    assert modes == [None, 4]


def test_the_model_runs_under_vllms_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # It names vLLM's missing operators.
    config = engine_config(checkpoint := CHECKPOINTS / "compressed-tensors-w4a16", enforce_eager=False)
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE  # A GPU's default, which the CPU's platform drops.
    config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    config.compilation_config.compile_sizes = []
    with compilation_counter.expect(num_inductor_compiles=1), loaded(config) as model:
        result = logits(model)
    with loaded(checkpoint) as model:
        assert error(result, logits(model)) < TOLERANCE[16]


def test_on_gfx950_every_kernel_is_compiled_while_loading(monkeypatch):
    with loaded(CHECKPOINTS / "quark-w4a4-moe") as model:
        expected = logits(model)
    with emulate() as launches, loaded(CHECKPOINTS / "quark-w4a4-moe") as model:
        assert not launches
        monkeypatch.setattr("mxfp4_mm.runtime.variants.compile_variant", lambda *_: pytest.fail("compiled in a call"))
        result = logits(model)
    assert len(launches) >= 6 and error(result, expected) < TOLERANCE[4]


def test_the_whole_engine_generates_what_stock_transformers_would(tmp_path):
    names = ["gpt-oss", "quark-w4a4-moe", "compressed-tensors-w4a16"]
    script = Path(__file__).with_name("vllm_engine.py")
    subprocess.run([sys.executable, script, tmp_path, *(CHECKPOINTS / name for name in names)], check=True, timeout=900)
    for name, requests in zip(names, torch.load(tmp_path / "generated.pt"), strict=True):
        stock, bits = twin(CHECKPOINTS / name, tmp_path / name, MODELS[name][0]), MODELS[name][0]
        for prompt, tokens, reported in requests:
            with torch.no_grad():
                expected = (
                    stock(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
                )
            chosen, slack = expected[range(4), tokens], 4 * TOLERANCE[bits] * expected.std()
            assert (expected.amax(-1) - chosen).max() <= slack and (
                torch.tensor(reported) - chosen
            ).abs().max() <= slack


EXPERT_MODELS = [name for name, (_, _, experts) in MODELS.items() if experts]
PARALLEL = [(name, False) for name in MODELS] + [(name, True) for name in EXPERT_MODELS]


@pytest.fixture(scope="module")
def two_ranks(checkpoints, tmp_path_factory):
    """What each of two processes over gloo makes of each case, and last of a model whose groups they would split."""
    folder = tmp_path_factory.mktemp("two_ranks")
    odd = edited(CHECKPOINTS / "quark-w4a4", folder / "odd", lambda config, _: config.update(intermediate_size=96))
    cases = [(str(checkpoints[name]), {"enable_expert_parallel": by_expert}) for name, by_expert in PARALLEL]
    (folder / "cases.json").write_text(json.dumps([*cases, (str(odd), {})]))
    ranks = [subprocess.Popen([sys.executable, Path(vllm_models.__file__), folder, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return list(zip(*(torch.load(folder / f"{rank}.pt") for rank in range(2)), strict=True))


@pytest.mark.parametrize(("name", "by_expert"), PARALLEL)
def test_two_ranks_give_the_result_of_one(checkpoints, two_ranks, name, by_expert):
    with loaded(checkpoints[name]) as model:
        for rank in two_ranks[PARALLEL.index((name, by_expert))]:
            assert "error" not in rank
            assert error(rank["logits"], logits(model)) < TOLERANCE[MODELS[name][0]]
            assert error(rank["feed_forward"], feed_forward(model)) < 0.006  # Each rank's sum is rounded to bfloat16.
            for (kind, _, (rows, columns)), (_, _, part) in zip(ours(model), rank["layers"], strict=True):
                if kind == "experts":  # An intermediate size of 96 is cut into 64 and 32.
                    assert part == ([rows // 2, 96] if by_expert else [rows, 64])
                else:
                    assert part in ([rows // 2, columns], [rows, columns // 2])


def test_a_token_of_padding_reaches_no_expert(two_ranks):
    padded = [
        rank["padding"] for (_, by_expert), case in zip(PARALLEL, two_ranks, strict=False) if by_expert for rank in case
    ]
    assert padded and not any(output.any() for output in padded)


def test_a_linear_layer_whose_groups_would_be_split_is_named(two_ranks):
    assert all("down_proj: each rank gets 48 of its 96 inputs" in rank["error"] for rank in two_ranks[-1])
