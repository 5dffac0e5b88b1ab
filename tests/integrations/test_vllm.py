"""The plugin, in vLLM's own config parsing, models, parallel layers and weight loaders. `.ci/vllm` installs vLLM."""

import abc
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

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)

import vllm_models  # isort: skip  # It sets vLLM's environment.

import torch
import vllm
from tiny_models import CHECKPOINTS, edited, error, retrained, tiny, twin
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, FusedMoEMethodBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearMethodBase
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.models.utils import WeightsMapper
from vllm_models import (
    HIDDEN,
    TOKENS,
    TOLERANCE,
    engine_config,
    feed_forward,
    loaded,
    logits,
    methods,
    ours,
    reload,
    rotated,
)

import mxfp4_mm
from mxfp4_mm.integrations.vllm import linear
from mxfp4_mm.integrations.vllm.config import Mxfp4MmConfig
from mxfp4_mm.integrations.vllm.inventory import logger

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
ROTATED = "compressed-tensors-random-hadamard32-w4a16"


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
    bits, dense, experts = MODELS[name]
    with loaded(checkpoints[name]) as model:
        stock = twin(checkpoints[name], tmp_path / "twin", bits)
        assert Counter(layer[:2] for layer in ours(model)) == Counter(
            {("linear", bits): dense, ("experts", bits): experts}
        )
        assert error(logits(model), stock(TOKENS[None]).logits[0].float()) < TOLERANCE[bits]
        expected = stock.model.layers[0].mlp(HIDDEN[None])[0]
        assert error(feed_forward(model), expected.float().view(HIDDEN.shape)) < TOLERANCE[bits] / 2


@pytest.mark.parametrize("name", ["quark-w4a4-moe", "gpt-oss", "compressed-tensors-moe"])
def test_a_model_holds_one_copy_of_its_weights_and_can_be_freed(checkpoints, name):
    with loaded(checkpoints[name]) as model:
        addresses = {parameter.data_ptr() for parameter in model.parameters()}
        stacks = [method.experts for method in methods(model).values() if hasattr(method, "experts")]
        assert stacks and {tensor.data_ptr() for stack in stacks for tensor in stack.parameters()} <= addresses
        layers = [weakref.ref(model.get_submodule(name)) for name in methods(model)]
    del model
    with loaded(CHECKPOINTS / "quark-w4a4"):  # vLLM keeps the last config, which lists the experts.
        gc.collect()
    assert not any(layer() for layer in layers)


def addresses(model):
    """All that a captured graph reads."""
    held = [model, *(method.experts for method in methods(model).values() if hasattr(method, "experts"))]
    return [{key: each.data_ptr() for key, each in (*part.named_parameters(), *part.named_buffers())} for part in held]


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("name", MODELS)
def test_weights_reload_in_place(checkpoints, name, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    with loaded(later := retrained(checkpoints[name], tmp_path / "later")) as model:
        expected = logits(model)
    with loaded(checkpoints[name]) as model:
        first, before = logits(model), addresses(model)
        for folder, result in ((later, expected), (checkpoints[name], first)):
            reload(model, folder)
            assert torch.equal(logits(model), result) and addresses(model) == before
    assert error(first, expected) > 0.1


def test_a_reload_of_16_bit_weights_is_refused(tmp_path):
    twin(CHECKPOINTS / "quark-w4a4", tmp_path / "twin", 16)
    with loaded(CHECKPOINTS / "quark-w4a4") as model, pytest.raises(ValueError, match=r"MXFP4, but it holds torch\.bf"):
        reload(model, tmp_path / "twin")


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
    assert type(sent) is Mxfp4MmConfig and sent.checkpoint.scheme.activation_bits("model.layers.0.mlp.up_proj") == 16


def test_a_later_release_with_our_interfaces_runs_after_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    engine_config(CHECKPOINTS / "quark-w4a4")
    with loaded(CHECKPOINTS / "quark-w4a4") as model:
        assert len(ours(model)) == 8
    [warning] = [line for line in caplog.messages if "was tested with" in line]
    assert "0.35 and 0.36. 0.99.0 has the interfaces" in warning


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.delattr(FusedMoEMethodBase, "maybe_roundup_sizes"), "Base has no maybe_roundup_sizes"),
        (lambda patch: patch.delattr("vllm.model_executor.utils.replace_parameter"), "import name 'replace_parameter'"),
        (
            lambda patch: (
                patch.setattr(LinearMethodBase, "novel", abc.abstractmethod(lambda: None), raising=False),
                patch.setattr(LinearMethodBase, "__abstractmethods__", {"novel"}),
            ),
            "requires novel of our Mxfp4MmLinearMethod",
        ),
    ],
)
def test_a_later_release_that_lacks_an_interface_is_refused(change, cause, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    name = linear.__name__
    monkeypatch.delitem(sys.modules, name)  # It is imported again, as it would be under that release.
    monkeypatch.setattr(name, linear)
    change(monkeypatch)
    with pytest.raises(ValueError, match=f"cannot run in 0.99.0: .*{cause}.*Install 'vllm==0.36"):
        engine_config(CHECKPOINTS / "quark-w4a4")


@pytest.mark.parametrize("name", ["quark-w4a8", "quark-w4a4-moe"])
def test_quarks_other_names_for_scales(name, tmp_path):
    def edit(_, tensors):
        for key in list(tensors):
            tensors[key.replace("_scale", "_quantizer.scale")] = tensors.pop(key)

    with loaded(CHECKPOINTS / name) as model:
        expected = logits(model)
    with loaded(edited(CHECKPOINTS / name, tmp_path / name, edit)) as model:
        assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(("name", "bits"), [("compressed-tensors-spinquant-w4a16", 16), ("auto-round-w4a4-moe", 16)])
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
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"moe_backend": "triton"}, "triton"),
    ],
)
def test_an_option_that_we_cannot_serve_is_named(arguments, message):
    with pytest.raises(ValueError, match=f"mxfp4_mm cannot .*{message}"), loaded(CHECKPOINTS / "gpt-oss", **arguments):
        pass


def experts_of(model, **options):
    """A layer of vLLM's that is not among the model's."""
    config = model.get_submodule(next(iter(methods(model)))).quant_config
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
    with loaded(CHECKPOINTS / "quark-w4a4-moe", load_format="dummy") as model:
        layer = experts_of(model, **options)
        layer.quant_method.process_weights_after_loading(layer)
        assert layer.quant_method.experts.gate == gate


def test_biases_in_halves_are_interleaved_once_and_not_in_each_call():
    torch.manual_seed(0)
    stacks = [*mxfp4_mm.quantize(torch.randn(4, 64, 64)), *mxfp4_mm.quantize(torch.randn(4, 64, 32))]
    stacks += [torch.randn(4, 64).bfloat16() for _ in range(2)]
    routing = {"topk_ids": torch.randint(4, (len(HIDDEN), 1)), "topk_weights": torch.rand(len(HIDDEN), 1)}
    with loaded(CHECKPOINTS / "quark-w4a4-moe") as model:
        layer = experts_of(model, has_bias=True)
        for name, tensor in zip(layer.quant_method.keys, stacks, strict=True):
            getattr(layer, name).copy_(tensor)
        layer.quant_method.process_weights_after_loading(layer)
        expected = mxfp4_mm.MXFP4Experts.from_packed(*stacks, activation_bits=4)(HIDDEN, **routing)
        method = layer.quant_method
        assert method.experts.interleaved and torch.equal(method.apply(layer, HIDDEN, **routing), expected)


@pytest.mark.parametrize(
    ("options", "routes"),
    [
        ({}, True),
        ({"renormalize": False}, False),
        ({"scoring_func": "sigmoid"}, False),
        ({"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}, False),
        ({"e_score_correction_bias": torch.ones(4)}, False),
        ({"routed_scaling_factor": 2.0}, False),
    ],
    ids=str,
)
def test_we_route_only_by_the_softmax_of_the_top_logits(options, routes):
    with loaded(CHECKPOINTS / "quark-w4a4-moe") as model:
        assert experts_of(model, **options).quant_method.is_monolithic == routes


def test_vllm_routes_when_it_is_to_return_the_routes():
    for wanted in (False, True):
        with loaded(CHECKPOINTS / "gpt-oss", enable_return_routed_experts=wanted) as model:
            assert model.model.layers[0].mlp.experts.is_monolithic != wanted


def test_our_routes_are_vllms(monkeypatch):
    torch.manual_seed(0)
    tokens = 9
    with loaded(CHECKPOINTS / "gpt-oss") as model:
        runner = model.model.layers[0].mlp.experts
        layer, is_padding = runner.routed_experts, torch.arange(tokens) == 3
        x, logits = torch.randn(tokens, layer.hidden_size).bfloat16(), torch.randn(tokens, layer.global_num_experts)
        weights, ids = runner.router.select_experts(x, logits)
        expected = layer.quant_method.apply(layer, x, weights, ids)
        torch.testing.assert_close(layer.forward_monolithic(x, logits), expected)
        monkeypatch.setattr("mxfp4_mm.integrations.vllm.experts.get_moe_padding_mask", lambda count: is_padding[:count])
        assert layer.forward_monolithic(x[:5], logits[:5]).any(1).tolist() == [True, True, True, False, True]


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
    stored = [config.checkpoint.storage(f"language_model.model.layers.0.mlp.{name}") for name in ("gate", "other")]
    assert [each and each.activation_bits for each in stored] == [None, 4]


EXPERT_MODELS = [name for name, (_, _, experts) in MODELS.items() if experts]
PARALLEL = [(name, False) for name in MODELS] + [(name, True) for name in EXPERT_MODELS]


@pytest.fixture(scope="module")
def rotated_moe(checkpoints, tmp_path_factory):
    return rotated(checkpoints["compressed-tensors-moe"], tmp_path_factory.mktemp("rotated") / "moe", "re:.*_proj$")


@pytest.fixture(scope="module")
def two_ranks(checkpoints, rotated_moe, tmp_path_factory):
    """What each of two processes over gloo makes of each case, and then of the checkpoints of the tests below."""
    folder = tmp_path_factory.mktemp("two_ranks")
    odd = edited(CHECKPOINTS / "quark-w4a4", folder / "odd", lambda config, _: config.update(intermediate_size=96))
    wide_blocks = rotated(CHECKPOINTS / "compressed-tensors-w4a16", folder / "wide", "re:.*o_proj", size=64)
    cases = [(str(checkpoints[name]), {"enable_expert_parallel": by_expert}) for name, by_expert in PARALLEL]
    others = [(str(each), {}) for each in (CHECKPOINTS / ROTATED, rotated_moe, wide_blocks, odd)]
    others.insert(2, (str(rotated_moe), {"enable_expert_parallel": True}))
    others.insert(0, (str(checkpoints["compressed-tensors-moe"]), {"enable_lora": True}))
    (folder / "cases.json").write_text(json.dumps([*cases, *others]))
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


def test_two_ranks_rotate_as_one_does(two_ranks, rotated_moe):
    for folder, ranks in zip((CHECKPOINTS / ROTATED, rotated_moe, rotated_moe), two_ranks[-5:-2], strict=True):
        with loaded(folder) as model:
            assert all(error(rank["logits"], logits(model)) < TOLERANCE[16] for rank in ranks)
            assert all(error(rank["feed_forward"], feed_forward(model)) < 0.006 for rank in ranks)


def test_a_rotation_whose_blocks_would_be_split_is_named(two_ranks):
    assert all(
        "o_proj: each rank gets 32 of its 64 inputs, which splits a block" in rank["error"] for rank in two_ranks[-2]
    )


def test_adapters_whose_shards_would_not_match_the_experts_are_refused(two_ranks):
    assert all("cannot shard its adapters" in rank["error"] for rank in two_ranks[-6])


def test_a_linear_layer_whose_groups_would_be_split_is_named(two_ranks):
    assert all("down_proj: each rank gets 48 of its 96 inputs" in rank["error"] for rank in two_ranks[-1])
