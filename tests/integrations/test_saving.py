"""save_pretrained: a folder loads right or raises, and a save that fails changes nothing."""

import copy
import gc
import json
import pickle
import resource
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import SafetensorError
from tiny_models import CHECKPOINTS, EXPERTS, TOKENS, error, logits, tiny

import mxfp4_mm

SHARDS, ONE_FILE = "50KB", "1GB"


def converted(model, **keywords):
    mxfp4_mm.convert(model, activation_bits=16, progress=False, **keywords)
    return model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("size", [SHARDS, ONE_FILE])
def test_a_full_disk_leaves_the_source_as_it_was(size, tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="80KB")
    model, before = converted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), contents(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Room for the config, and not for the weights.
    try:
        with pytest.raises(SafetensorError):
            model.save_pretrained(tmp_path, max_shard_size=size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", range(6))
def test_an_interruption_as_the_files_are_exchanged_is_undone(step, tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    before, steps, rename = contents(tmp_path), iter(range(99)), Path.rename

    def interrupted(source, destination):
        rename(source, destination)
        if next(steps) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        converted(tiny("llama")).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("old", "new"), [(ONE_FILE, SHARDS), (SHARDS, ONE_FILE), ("20KB", SHARDS)])
def test_a_save_replaces_the_old_weights_and_keeps_every_other_file(old, new, tmp_path):
    folder, others = tmp_path / "source", {"tokenizer.json", "model_head.safetensors"}
    tiny("llama").save_pretrained(folder, max_shard_size=old)
    for name in others:
        (folder / name).touch()
    model = converted(transformers.AutoModelForCausalLM.from_pretrained(folder))
    for each in (folder, tmp_path / "empty"):
        model.save_pretrained(each, max_shard_size=new)
    assert {path.name for path in folder.iterdir()} == {path.name for path in (tmp_path / "empty").iterdir()} | others
    assert torch.equal(logits(mxfp4_mm.from_pretrained(folder)), logits(model))


def test_old_shards_go_whatever_their_names(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "part0.safetensors"}}')
    (tmp_path / "part0.safetensors").touch()
    converted(tiny("llama")).save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*safetensors*")] == ["model.safetensors"]


@pytest.mark.parametrize("size", [SHARDS, ONE_FILE])
def test_a_variant_cannot_take_the_config_of_the_weights_beside_it(size, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "source")
    model, before = converted(tiny("llama")), contents(tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors would not load"):
        model.save_pretrained(tmp_path / "source", variant="mxfp4", max_shard_size=size)
    assert contents(tmp_path) == before
    for each in (ONE_FILE, size):
        model.save_pretrained(tmp_path / "own", variant="mxfp4", max_shard_size=each)
    assert (tmp_path / "own" / "model.mxfp4.safetensors").exists() == (size == ONE_FILE)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path / "own", variant="mxfp4")), logits(model))


def test_a_file_in_the_folders_place_is_an_error(tmp_path):
    (tmp_path / "model").write_text("kept")
    with pytest.raises(FileExistsError):
        converted(tiny("llama")).save_pretrained(tmp_path / "model")


@torch.no_grad()
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "quark-w4a4-moe"])
def test_the_base_model_saves_by_itself(name, tmp_path):
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / name) if "-" in name else converted(tiny(name), skip="1.self_attn")
    before = model.config.to_dict()
    model.model.save_pretrained(tmp_path)
    assert model.config.to_dict() == before
    assert torch.equal(mxfp4_mm.from_pretrained(tmp_path)(TOKENS)[0], model.model(TOKENS)[0])
    if name == "mixtral":
        theirs, info = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(info.values()) and error(theirs(TOKENS)[0], model.model(TOKENS)[0]) < 0.01


def test_each_part_says_whether_it_holds_mxfp4_itself(tmp_path):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model = converted(tiny("bart", transformers.AutoModelForSeq2SeqLM, vocab_size=256, **sizes), skip="encoder")
    model.model.encoder.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    model.model.decoder.save_pretrained(tmp_path)
    assert torch.equal(mxfp4_mm.from_pretrained(tmp_path)(TOKENS)[0], model.model.decoder(TOKENS)[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_itself(duplicate, tmp_path):
    model = converted(tiny("llama"))
    other = duplicate(model)
    other.model.norm.weight.mul_(2)
    other.save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), 2 * logits(model))


def test_a_deleted_model_frees_its_weights_at_once():
    model = mxfp4_mm.from_pretrained(CHECKPOINTS / "quark-fp8-attention-moe")
    gc.collect()
    layers = [weakref.ref(layer) for layer in model.modules()]
    del model
    assert not any(layer() for layer in layers)


@pytest.mark.parametrize(
    ("family", "sizes", "skip"),
    [
        ("gpt2", {}, []),
        ("granitemoe", EXPERTS | {"num_local_experts": 4}, []),
        ("gpt_oss", {}, ["layers.0"]),  # With two modes, it does not fit its own format.
        ("mixtral", {}, ["experts"]),
        ("llama4_text", EXPERTS | {"num_local_experts": 4, "intermediate_size_mlp": 96}, []),
    ],
)
def test_stock_transformers_refuses_what_it_would_load_with_layers_missing(family, sizes, skip, tmp_path):
    model = converted(tiny(family, **sizes), skip=skip)
    if family == "gpt_oss":
        mxfp4_mm.convert(model, activation_bits=8, progress=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match=r"load with mxfp4_mm\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
