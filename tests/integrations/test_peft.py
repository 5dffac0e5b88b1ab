"""PEFT and Trainer on MXFP4 models, against the same calls on their dequantized twins."""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file
from tiny_models import CHECKPOINTS, TOKENS, error, logits, tiny

import mxfp4_mm
from mxfp4_mm.integrations.layers import matrices

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "named": ("llama", {"target_modules": ["q_proj", "down_proj"], "bias": "all"}),
    "all-linear": ("llama", {"target_modules": "all-linear"}),
    "Conv1D": ("gpt2", {"target_modules": "all-linear"}),
    "gpt-oss": ("gpt_oss", {"target_modules": "all-linear", "target_parameters": STACKS}),
    "one stack": ("gpt_oss", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
    "all-linear names experts": ("mixtral", {"target_modules": "all-linear"}),
    "experts by their old names": ("qwen2_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "a regex names experts": ("mixtral", {"target_modules": r".*\.(q_proj|w1|w2|w3)"}),
    "a regex names experts alone": ("mixtral", {"target_modules": r".*experts.*\.w\d"}),
    "a regex names shared experts too": ("qwen2_moe", {"target_modules": r".*\.(gate|up|down)_proj"}),
}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Careful", "ignore:.*gradient_checkpointing")


def twins(family):
    """A converted model, and a stock one with its values. Each token takes every expert, so no tie parts them."""
    sizes = {"num_experts_per_tok": 4} | ({"num_experts": 4} if family == "qwen2_moe" else {})
    ours, twin = tiny(family, **sizes), tiny(family, **sizes)
    for name in mxfp4_mm.convert(ours, activation_bits=16, progress=False).converted:
        for weight in matrices(twin.get_submodule(name)):
            weight.copy_(mxfp4_mm.dequantize(*mxfp4_mm.quantize(weight)))
    return ours, twin


def adapted(model, **options):
    """With adapters that change the logits by far more than rounding does."""
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, **options))


def adapter_gradients(model, tokens=TOKENS):
    model.zero_grad()
    tokens = tokens.to(next(model.parameters()).device)
    model(tokens, labels=tokens).loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: each.to("cpu", torch.float32, copy=True) for name, each in gradients.items()}  # .cuda() moves them.


def joined(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("case", CASES)
def test_the_same_modules_are_adapted_with_the_same_logits_and_gradients(case):
    family, options = CASES[case]
    ours, twin = twins(family)
    before = logits(ours)
    ours, twin = adapted(ours, **options).eval(), adapted(twin, **options).eval()
    found, expected = adapter_gradients(ours), adapter_gradients(twin)
    assert found.keys() == expected.keys()
    assert error(logits(ours), logits(twin)) < 0.015 and error(before, logits(twin)) > 0.05
    for part in ("lora_A", "lora_B", "experts") if family not in ("llama", "gpt2") else ("lora_A", "lora_B"):
        assert error(*(joined({k: v for k, v in each.items() if part in k}) for each in (found, expected))) < 0.03
    with ours.disable_adapter():
        assert torch.equal(logits(ours), before)


@pytest.mark.parametrize("case", ["all-linear", "gpt-oss", "all-linear names experts", "a regex names experts"])
def test_an_adapter_moves_between_ours_and_stock_by_every_route(case, tmp_path):
    family, options = CASES[case]
    ours, twin = twins(family)
    ours.save_pretrained(tmp_path / "base")
    expected = logits(adapted(ours, **options).eval())
    adapted(twins(family)[0], **options).save_pretrained(tmp_path / "ours")
    adapted(copy.deepcopy(twin), **options).save_pretrained(tmp_path / "stock")
    assert error(logits(peft.PeftModel.from_pretrained(twin, tmp_path / "ours")), expected) < 0.015
    loaded = peft.PeftModel.from_pretrained(mxfp4_mm.from_pretrained(tmp_path / "base"), tmp_path / "stock")
    assert torch.equal(logits(loaded), expected)
    loaded.load_adapter(tmp_path / "ours", "second")
    loaded.set_adapter("second")
    assert torch.equal(logits(loaded), expected)

    model = mxfp4_mm.from_pretrained(tmp_path / "base")
    model.load_adapter(str(tmp_path / "stock"))
    assert error(logits(model), expected) < 0.015
    model.save_pretrained(tmp_path / "again")
    again, stock = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("again", "stock"))
    assert again.keys() == stock.keys() and error(joined(again).float(), joined(stock)) < 0.005


def test_adapters_on_experts_go_beside_a_rotation_and_skip_ids_of_minus_one():
    generator = torch.Generator().manual_seed(0)
    x, gate_up, down = (torch.randn(size, generator=generator) / 4 for size in ((5, 64), (3, 64, 64), (3, 64, 32)))
    order = torch.randperm(32, generator=generator)  # It keeps each group's values, so both layers round alike.
    ids, weights = torch.tensor([[0, 2], [-1, 2], [-1, -1], [2, 2], [0, -1]]), torch.rand(5, 2, generator=generator)
    results = []
    for rotation in (torch.eye(32)[order], torch.eye(32)):
        stacks = [
            mxfp4_mm.quantize((stack.unflatten(-1, (-1, 32)) @ rotation).flatten(-2)) for stack in (gate_up, down)
        ]
        layer = mxfp4_mm.MXFP4Experts.from_packed(*stacks[0], *stacks[1], activation_bits=16, rotation=rotation)
        model = adapted(torch.nn.Sequential(layer), target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
        output = model.base_model.model[0](x.bfloat16(), ids, weights.where(ids >= 0, torch.nan))
        output.square().sum().backward()
        results.append(
            torch.cat([output.detach().flatten(), *(w.grad.flatten() for w in model.parameters() if w.requires_grad)])
        )
        assert not output[2].any() and error(output.detach(), layer(x.bfloat16(), ids, weights)) > 0.05
    assert error(*results) < 0.005


def test_an_adapter_that_peft_would_drop_is_refused(tmp_path):
    ours, twin = twins("mixtral")
    adapted(twin, target_modules="all-linear").save_pretrained(tmp_path)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    with pytest.raises(RuntimeError, match="would be dropped: name gate_up_proj and down_proj in target_parameters"):
        peft.PeftModel.from_pretrained(ours, tmp_path, config=config)


def test_a_regex_that_names_half_of_a_stack_raises_as_in_stock():
    for model in twins("mixtral"):
        with pytest.raises(ValueError, match="without also targeting w3"):
            adapted(model, target_modules=r".*\.(q_proj|w1)")


def test_the_stand_ins_that_a_regex_sees_disturb_nothing(tmp_path):
    model, twin = twins("mixtral")
    expected, listed = logits(model), dict(model.named_parameters())
    assert {listed[key].numel() for key in listed.keys() - model.state_dict().keys()} == {0}
    assert len(list(model.parameters())) == len(model.state_dict()) and model.num_parameters() == twin.num_parameters()
    assert torch.equal(torch.func.functional_call(model, listed, TOKENS).logits.float(), expected)
    assert torch.equal(accelerate.cpu_offload(copy.deepcopy(model), "cpu")(TOKENS).logits.float(), expected)
    model.add_adapter(peft.LoraConfig(**CASES["a regex names experts"][1]))
    trainer(model, tmp_path, max_steps=2).train()
    saved = load_file(tmp_path / "checkpoint-2" / "adapter_model.safetensors")
    assert sum("experts" in key for key in saved) == 8 and all(tensor.any() for tensor in saved.values())


def test_a_model_that_lists_stand_ins_compiles_in_one_graph():
    """Many models ask for their dtype as they run, which goes through `named_parameters`."""
    model = twins("mixtral")[0]
    torch.compiler.reset()
    run = torch.compile(lambda: model(TOKENS).logits.to(model.device, model.dtype), backend="eager", fullgraph=True)
    with torch.no_grad():
        assert torch.equal(run().float(), logits(model))


def test_two_active_adapters_on_experts_are_refused():
    model = adapted(twins("gpt_oss")[0], **CASES["gpt-oss"][1])
    model.add_adapter("second", peft.LoraConfig(r=4, **CASES["gpt-oss"][1]))
    expected = logits(model)
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(TypeError, match="one adapter active at a time"):
        logits(model)
    model.set_adapter("default")
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("case", ["all-linear", "one stack"])
def test_merging_is_refused_with_the_way_that_works(case, safe_merge):
    family, options = CASES[case]
    model = adapted(twins(family)[0], **options).eval()
    expected = logits(model)
    with pytest.raises(TypeError, match=r"call model.dequantize\(\) first"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), expected)
    model.dequantize()
    assert error(logits(model.merge_and_unload(safe_merge=safe_merge)), expected) < 0.015


def test_an_adapter_on_16_bit_layers_merges_and_the_experts_stay_packed(tmp_path):
    model = adapted(twins("gpt_oss")[0], target_modules="all-linear").eval()
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert error(logits(mxfp4_mm.from_pretrained(tmp_path)), expected) < 0.015


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"target_parameters": ["k_proj.weight"]}], ids=str
)
def test_what_computes_with_the_weights_is_refused(options):
    with pytest.raises(TypeError, match="weights are packed"):
        logits(peft.get_peft_model(twins("llama")[0], peft.LoraConfig(target_modules=["q_proj"], **options)))


@pytest.mark.parametrize("config", [peft.HiraConfig, peft.DeftConfig, peft.HRAConfig])
def test_other_methods_that_compute_with_the_weights_are_refused(config):
    with pytest.raises(TypeError, match="weights are packed"):
        logits(peft.get_peft_model(twins("llama")[0], config(target_modules=["q_proj"])))


@pytest.mark.parametrize("config", [peft.VeraConfig, peft.OFTConfig, peft.MissConfig])
def test_other_methods_give_the_twins_logits(config):
    results, plain = [], logits(twins("llama")[1])
    for model in twins("llama"):
        torch.manual_seed(0)
        results.append(logits(peft.get_peft_model(model, config(target_modules=["down_proj"], init_weights=False))))
    assert error(*results) < error(plain, results[1]) / 10


def test_a_module_to_save_that_cannot_learn_is_reported():
    with pytest.warns(UserWarning, match="MXFP4 weights stay frozen"):
        adapted(twins("llama")[0], target_modules=["q_proj"], modules_to_save=["down_proj"])


def test_the_stand_ins_are_not_saved_copied_or_offloaded():
    model = twins("gpt_oss")[0]
    keys, expected = list(model.state_dict()), logits(model)
    with_adapter = adapted(pickle.loads(pickle.dumps(model)), **CASES["gpt-oss"][1])
    assert torch.equal(logits(copy.deepcopy(with_adapter)), logits(with_adapter))
    model = with_adapter.unload()
    assert list(model.state_dict()) == keys and dict(model.named_parameters()).keys() == set(keys)
    assert not any("experts" in name for name, _ in model.named_buffers())
    assert torch.equal(accelerate.cpu_offload(model, "cpu")(TOKENS).logits.float(), expected)


@pytest.mark.gpu
def test_on_a_gpu_the_gradients_are_the_cpus_and_saving_copies_no_model():
    model = adapted(twins("gpt_oss")[0], **CASES["gpt-oss"][1])
    expected, found = adapter_gradients(model), adapter_gradients(model.cuda())
    assert error(joined(found), joined(expected)) < 0.05
    assert torch.equal(joined(adapter_gradients(model)), joined(found))
    assert all(tensor.is_cuda == (tensor.dtype != torch.uint8) for tensor in model.state_dict().values())


def trainer(model, folder, **options):
    options = {"max_steps": 4, "per_device_train_batch_size": 1, "learning_rate": 0.02, "save_steps": 2} | options
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, logging_steps=1, **options)
    return transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 4)


def test_trainer_learns_and_resumes_to_the_same_bits(tmp_path):
    results = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model = adapted(mxfp4_mm.from_pretrained(CHECKPOINTS / "gpt-oss"), **CASES["gpt-oss"][1], task_type="CAUSAL_LM")
        run = trainer(model, tmp_path, gradient_checkpointing=True)
        run.train(resume)
        results.append(joined(get_peft_model_state_dict(model)))
        first, *_, last = (entry["loss"] for entry in run.state.log_history if "loss" in entry)
        assert last < first - 0.1
    assert torch.equal(*results)


@pytest.mark.parametrize("route", ["add_adapter", "prepare_model_for_kbit_training"])
def test_trainer_by_the_other_usual_routes(route, tmp_path):
    model, config = twins("gpt_oss")[0], peft.LoraConfig(**CASES["gpt-oss"][1])
    if route == "add_adapter":
        model.add_adapter(config)
    else:  # It casts all but our weights to float32, which autocast casts back.
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config)
    trainer(model, tmp_path, bf16=True, max_steps=2).train()
    saved = load_file(tmp_path / "checkpoint-2" / "adapter_model.safetensors")
    assert sum("experts" in key for key in saved) == 8 and all(tensor.any() for tensor in saved.values())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["all-linear", "gpt-oss"])
def test_a_compiled_model_has_the_same_gradients(case):
    family, options = CASES[case]
    model = adapted(twins(family)[0], **options)
    expected = adapter_gradients(model)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=case == "all-linear")
    assert error(joined(adapter_gradients(model)), joined(expected)) < 0.01


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = adapted(twins("gpt_oss")[0], **CASES["gpt-oss"][1])
    model.gradient_checkpointing_enable()
    parallel = torch.nn.parallel.DistributedDataParallel(model.train())
    for _ in range(2):  # The second step fails if the first left a parameter without a gradient.
        found = adapter_gradients(parallel, TOKENS[rank : rank + 1])
    torch.save(joined(found), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_give_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=2)
    model = adapted(twins("gpt_oss")[0], **CASES["gpt-oss"][1])
    halves = [joined(adapter_gradients(model, row[None])) for row in TOKENS]
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert torch.equal(found, sum(halves) / 2) and error(found, joined(adapter_gradients(model))) < 0.01
