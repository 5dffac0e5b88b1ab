"""convert never breaks a model that worked, another model, or a later save."""

import copy
import json

import accelerate
import peft
import pytest
import torch
import transformers
from tiny_models import DECODER, SIZES, TOKENS, error, logits, rounded, tiny
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, MXFP4Linear

X = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)).bfloat16()


def convert(model, **keywords):
    return mxfp4_mm.convert(model, activation_bits=16, progress=False, **keywords)


def holds_mxfp4(model):
    return any(isinstance(layer, MXFP4Linear | MXFP4Experts) for layer in model.modules())


def twin_of(model, names):
    """A 16-bit model, with the weights of these linear layers and experts rounded."""
    for name in names:
        for key, weight in model.get_submodule(name).named_parameters():
            if not key.endswith("bias"):
                weight.data.copy_(rounded(weight, 4))
    return model


PARTS = {
    "the base model": lambda model: model.model,
    "the compiled base model": lambda model: torch.compile(model.model),
    "an mlp": lambda model: model.model.layers[0].mlp,
    "a slice of the blocks": lambda model: model.model.layers[1:],
}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_of_a_transformers_model_is_refused(part):
    model = tiny("mixtral")
    with pytest.raises(ValueError, match=r"part of a transformers model .*MixtralForCausalLM.* in skip"):
        convert(PARTS[part](model))
    assert not holds_mxfp4(model) and not hasattr(model.config, "quantization_config")


def test_a_base_model_that_stands_alone_converts_and_saves(tmp_path):
    parent = tiny("mixtral")
    parent.cycle, orphan = [parent], parent.model
    del parent
    for name, model in (("auto", tiny("mixtral", transformers.AutoModel)), ("orphan", orphan)):
        assert len(convert(model).converted) == 10
        model.save_pretrained(tmp_path / name)
        assert torch.equal(mxfp4_mm.from_pretrained(tmp_path / name)(TOKENS)[0], model(TOKENS)[0])


@pytest.mark.parametrize("wrap", [torch.compile, nn.Sequential])
def test_a_model_that_is_converted_through_a_wrapper_saves(wrap, tmp_path):
    model = tiny("mixtral")
    prefix = "" if wrap is torch.compile else "0."
    assert convert(wrap(model)).left[f"{prefix}lm_head"] == "it is the output head"
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))


def test_a_compiled_model_runs_its_new_layers():
    model = nn.Sequential(nn.Linear(32, 32), torch.compile(nn.Linear(32, 32), backend="eager")).bfloat16()
    compiled = torch.compile(model, backend="eager")
    before, report = compiled(X), convert(compiled)
    assert report.converted == ["0"] and "compiled by itself" in str(report)
    assert torch.equal(compiled(X), model(X)) and not torch.equal(model(X), before)


def llava():
    text = transformers.LlamaConfig(**DECODER)
    vision = transformers.CLIPVisionConfig(**SIZES, intermediate_size=64, image_size=8, patch_size=4)
    return tiny("llava", transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision)


@pytest.mark.parametrize("make", [lambda: tiny("llama"), llava], ids=["plain", "nested"])
def test_another_model_on_the_same_config_stays_16_bit(make, tmp_path):
    model = make()
    other, before = type(model)(model.config), copy.deepcopy(model.config.to_dict())
    convert(model)
    assert other.config.to_dict() == before
    configs = {id(module.config) for module in model.modules() if hasattr(module, "config")}
    assert configs == {id(model.config), *(id(getattr(model.config, key)) for key in model.config.sub_configs)}
    other.save_pretrained(tmp_path)
    assert "quantization_config" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"num_local_experts": 24, "num_experts_per_tok": 22}, "takes 22 of its experts, and the limit is 16"),
        ({"num_local_experts": 1100}, "1100 experts, and the limit is 1024"),
    ],
)
def test_experts_beyond_a_limit_are_left_and_the_model_runs(sizes, cause):
    model, twin = (tiny("mixtral", num_hidden_layers=1, intermediate_size=32, **sizes) for _ in range(2))
    report = convert(model)
    assert cause in report.left["model.layers.0.mlp.experts"] and len(report.converted) == 4
    assert error(logits(model), logits(twin_of(twin, report.converted))) < 0.01


def test_a_weight_beyond_2_gib_is_left():
    model = nn.Sequential(nn.Linear(2**16, 2**16, device="meta"), nn.Linear(32, 32)).bfloat16()
    assert "2 GiB" in convert(model).left["0"] and holds_mxfp4(model)


def test_rwkv_keeps_the_weights_that_it_rescales():
    model, twin = (tiny("rwkv", hidden_size=64, num_hidden_layers=3, vocab_size=256, rescale_every=1) for _ in range(2))
    report = convert(model)
    read = {name.split(".", 3)[3] for name, reason in report.left.items() if "RwkvModel reads its weight" in reason}
    assert read == {"attention.output", "feed_forward.value"} and len(report.converted) == 15
    assert error(logits(model), logits(twin_of(twin, report.converted))) < 0.01


def times(x, layer):
    return x @ layer.weight


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.slow, self.stack = False, nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        for name in ("direct", "aliased", "helped", "handed", "lent", "cast", "trained", "optional", "called"):
            setattr(self, name, nn.Linear(32, 32))

    def helper(self, x, other):
        return times(x @ self.helped.weight @ other.weight, layer=self.lent)

    def forward(self, x):
        layer = self.aliased
        x = self.helper(x @ self.direct.weight @ layer.weight.T, self.handed) + sum(
            each.weight[0] for each in self.stack
        )
        if self.training and x.numel():
            x = x @ self.trained.weight
        if self.slow:
            x = x @ self.optional.weight
        return self.called(self.optional(self.trained(self.cast(x.to(self.cast.weight.dtype)))))


@pytest.mark.parametrize("slow", [False, True])
def test_any_parent_keeps_the_weights_that_it_reads_in_inference(slow):
    torch.manual_seed(0)
    model = Reader().bfloat16().eval().requires_grad_(False)
    model.slow = slow
    twin, report = copy.deepcopy(model), convert(model)
    assert report.converted == ["cast", "trained", *([] if slow else ["optional"]), "called"]
    assert error(model(X), twin_of(twin, report.converted)(X)) < 0.01


def test_a_subclass_that_only_multiplies_is_converted():
    model, twin = (tiny("falcon", **SIZES, bias=True) for _ in range(2))
    report = convert(model)
    assert len(report.converted) == 8
    assert error(logits(model), logits(twin_of(twin, report.converted))) < 0.01


class Transposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight + self.bias


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1e4)


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), training=self.training)


def test_a_layer_that_does_or_holds_more_is_left():
    layers = {kind.__name__: kind(32, 32) for kind in (Transposed, Clamped, Noisy)}
    model = nn.ModuleDict(layers | {name: nn.Linear(32, 32) for name in ("masked", "patched", "mixed", "plain")})
    model.bfloat16().eval().masked.register_buffer("mask", torch.ones(32))
    model.patched.forward = torch.relu
    model.mixed.bias.data = model.mixed.bias.float()
    assert convert(model).converted == ["plain"]


def test_a_layer_keeps_the_hook_that_moves_its_input():
    model, hook = nn.Sequential(nn.Linear(32, 32)).bfloat16(), accelerate.hooks.AlignDevicesHook("cpu")
    accelerate.hooks.add_hook_to_module(model[0], hook)
    wanted = MXFP4Linear.from_linear(model[0])(X)
    assert convert(model).converted == ["0"] and model[0]._hf_hook is hook and torch.equal(model(X), wanted)


def adapted(**options):
    config = peft.LoraConfig(r=32, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(tiny("llama"), config, autocast_adapter_dtype=False).eval()


@pytest.mark.parametrize(
    ("options", "include", "count"), [({}, None, 14), ({}, "lora_A", 18), ({"use_dora": True}, None, 10)]
)
def test_lora_matrices_are_left_unless_included(options, include, count):
    model, twin = adapted(**options), adapted(**options)
    report = convert(model, include=include)
    assert len(report.converted) == count and not any("lora_B" in name for name in report.converted)
    assert error(logits(model), logits(twin_of(twin, report.converted))) < 0.01


@pytest.mark.parametrize(
    ("keywords", "parts"),
    [
        ({}, {"language_model"}),
        ({"include": "vision_tower"}, {"language_model", "vision_tower"}),
        ({"include": "*", "skip": "vision_tower"}, {"language_model", "multi_modal_projector"}),
    ],
)
def test_vision_towers_and_projectors_are_left_unless_included(keywords, parts):
    assert {name.split(".")[1] for name in convert(llava(), **keywords).converted} == parts


def test_a_tower_is_known_by_its_place_whatever_its_name():
    model = llava()
    model.model.bridge = nn.Linear(32, 32).bfloat16()
    assert "tower or a projector" in convert(model).left["model.bridge"]


def test_a_vision_model_that_stands_alone_is_converted():
    model = nn.ModuleDict({"vision_model": nn.Sequential(nn.Linear(32, 32)), "head": nn.Linear(32, 32)})
    assert convert(model.bfloat16()).converted == ["vision_model.0"]


@pytest.mark.parametrize(
    ("include", "cause"), [("language_model", "'language_model', which matches no"), (3, "include must hold names")]
)
def test_a_bad_include_is_named(include, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        convert(model := llava(), include=include)
    assert not holds_mxfp4(model)
