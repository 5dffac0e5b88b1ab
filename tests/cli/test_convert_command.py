"""mxfp4-mm convert, rounding to nearest, and the reading of its calibration text."""

import json
import os
import pickle
import signal
import subprocess
import sys
import zipfile
from fractions import Fraction

import pytest
import torch
import transformers
from integrations.tiny_models import (
    CHECKPOINTS,
    EXPERTS,
    FAMILIES,
    byte_tokenizer,
    edited,
    error,
    logits,
    tiny,
    varied_lines,
)
from safetensors.torch import load_file

import mxfp4_mm
from mxfp4_mm.cli import main
from mxfp4_mm.integrations.converter import files, rounding, shards
from mxfp4_mm.integrations.converter.source import Source
from mxfp4_mm.integrations.converter.text import read_calibration, read_passages

UP = "model.layers.0.mlp.up_proj.weight"


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny("llama").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    for name in ("LICENSE", "pytorch_model.bin", ".gitattributes"):
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_it_writes_what_convert_and_save_pretrained_do(family, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SLAB", 1000)
    model = tiny(family)
    model.save_pretrained(tmp_path / "source", max_shard_size="50KB")
    assert convert(tmp_path / "source", tmp_path / "ours", "--activation-bits", 4) == 0
    mxfp4_mm.convert(model, activation_bits=4, progress=False)
    model.save_pretrained(tmp_path / "saved")
    ours, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "saved"))
    torch.testing.assert_close(ours, saved, rtol=0, atol=0)
    ours, saved = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "saved"))
    assert ours == saved


def test_the_folder_is_complete_in_shards_and_in_16_bits_by_default(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shards, "SHARD_BYTES", 40_000)
    folder = tmp_path / "new" / "mödel 1"
    assert convert(source, folder, "--skip", "down_proj", "--json") == 0
    out, err = capsys.readouterr()
    assert len(json.loads(out)["converted"]) == 12 and "100%" in err
    weights = {path.name for path in folder.glob("model*")}
    assert len(weights) > 2 and os.listdir(folder.parent) == [folder.name]
    left_out = {"model.safetensors", "pytorch_model.bin", ".gitattributes"}
    assert {*os.listdir(folder)} - weights == {*os.listdir(source)} - left_out
    model = tiny("llama")
    mxfp4_mm.convert(model, activation_bits=16, skip="down_proj", progress=False)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(folder)), logits(model))
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(folder)), logits(model)) < 0.01


def test_an_embedding_model_keeps_its_pooling_and_its_projection(source, tmp_path):
    folder, kept = (
        edited(source, tmp_path / "source", lambda *_: None),
        {"1_Pooling/config.json", "2_Dense/model.safetensors"},
    )
    (folder / "modules.json").write_text(json.dumps([{"path": name} for name in ("", "1_Pooling", "2_Dense")]))
    for name in (*kept, "onnx/config.json"):
        (folder / name).parent.mkdir()
        (folder / name).write_text(name)
    assert convert(folder, tmp_path / "ours") == 0
    assert {path.read_text() for path in tmp_path.glob("ours/*/*")} == kept


@pytest.mark.parametrize(("stored", "dtype"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float16)])
def test_float32_is_cast_and_float16_stays(stored, dtype, tmp_path):
    model = tiny("mixtral").to(stored)
    model.save_pretrained(tmp_path / "source")
    assert convert(tmp_path / "source", tmp_path / "ours") == 0
    assert {each.dtype for each in load_file(tmp_path / "ours" / "model.safetensors").values()} == {dtype, torch.uint8}
    assert transformers.AutoConfig.from_pretrained(tmp_path / "ours").dtype == dtype


def test_stacks_that_transformers_transposes_as_it_loads(tmp_path):
    text = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 96}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    model = tiny("qwen3_vl_moe", transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision)
    model.save_pretrained(tmp_path / "saved", save_original_format=False)

    def as_published(config, tensors):
        tensors |= {key: stack.mT for key, stack in tensors.items() if ".experts." in key}

    assert convert(edited(tmp_path / "saved", tmp_path / "source", as_published), tmp_path / "ours") == 0
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    assert torch.equal(logits(mxfp4_mm.from_pretrained(tmp_path / "ours")), logits(model))


def test_layers_that_transformers_does_not_load_are_kept_in_16_bits(source, tmp_path):
    extra = {"mtp.fc.weight": torch.ones(32, 64, dtype=torch.bfloat16), "mtp.step": torch.tensor(3)}
    assert convert(edited(source, tmp_path / "mtp", lambda _, tensors: tensors.update(extra)), tmp_path / "ours") == 0
    tensors = load_file(tmp_path / "ours" / "model.safetensors")
    assert all(tensors[key].equal(tensor) for key, tensor in extra.items())
    assert "mtp.fc" in transformers.AutoConfig.from_pretrained(tmp_path / "ours").quantization_config["ignore"]


def save_as_shards(state, path):
    places = {key: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, key in enumerate(state)}
    for name in {*places.values()}:
        torch.save({key: state[key] for key in state if places[key] == name}, path.with_name(name))
    path.with_suffix(".bin.index.json").write_text(json.dumps({"weight_map": places}))


def save_as_views(state, path):
    """Of one buffer, and each transposed."""
    parts = torch.cat([each.t().flatten() for each in state.values()]).split([each.numel() for each in state.values()])
    torch.save({key: part.view(state[key].t().shape).t() for key, part in zip(state, parts, strict=True)}, path)


def save_compressed(state, path):
    torch.save(state, plain := path.with_name("pytorch_model.zip"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_as_before_torch_1_6(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def torch_reads(path):
    try:
        return bool(torch.load(path, weights_only=True))
    except pickle.UnpicklingError:
        return False


@pytest.mark.parametrize("save", [torch.save, save_as_shards, save_as_views, save_compressed, save_as_before_torch_1_6])
def test_torchs_files_give_what_safetensors_do(save, tmp_path, capsys):
    model = tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "safetensors")
    pickled(lambda path: save(model.state_dict(), path))(tmp_path / "safetensors", tmp_path / "torch")
    if save is save_as_before_torch_1_6 and not torch_reads(tmp_path / "torch" / "pytorch_model.bin"):
        assert convert(tmp_path / "torch", tmp_path / "ours") == 2 and "before torch 1.6" in capsys.readouterr().err
        return
    written = []
    for name in ("safetensors", "torch"):
        assert convert(tmp_path / name, tmp_path / name / "ours") == 0
        written.append({path.name: path.read_bytes() for path in (tmp_path / name / "ours").iterdir()})
    assert written[0] == written[1]


def cut_short(source, folder):
    os.truncate(edited(source, folder, lambda *_: None) / "model.safetensors", 9000)
    return folder


def pickled(write):
    def make(source, folder):
        (edited(source, folder, lambda *_: None) / "model.safetensors").unlink()
        write(folder / "pytorch_model.bin")
        return folder

    return make


def half_a_pickle(path):
    torch.save(tiny("llama").state_dict(), path)
    os.truncate(path, path.stat().st_size // 2)


def with_edit(edit):
    return lambda source, folder: edited(source, folder, edit)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda source, folder: folder, [], "neither a folder nor a model"),
        (lambda source, folder: source / "model.safetensors", [], "holds no config.json"),
        (lambda source, folder: CHECKPOINTS / "gpt-oss", [], "quantized already"),
        (lambda source, folder: source, ["--skip", "nothing"], "skip has 'nothing'"),
        (lambda source, folder: source, ["--skip", "layers"], "no layer to convert"),
        (with_edit(lambda config, _: config.update(model_type="own", auto_map={"AutoConfig": "a.B"})), [], "own code"),
        (cut_short, [], "cut short"),
        (pickled(lambda path: path.unlink(missing_ok=True)), [], "has no model.safetensors or pytorch_model.bin"),
        (pickled(half_a_pickle), [], "cut short"),
        (pickled(lambda path: path.write_text("")), [], "of 0 bytes, is cut short"),
        (pickled(lambda path: path.write_text("version https://git-lfs.github.com/spec/v1")), [], "git lfs pull"),
        (pickled(lambda path: torch.save({UP: Fraction(1, 2)}, path)), [], "holds more than tensors"),
        (pickled(lambda path: torch.save({"model": {}, "step": 3}, path)), [], "is not a state dict"),
        (with_edit(lambda _, tensors: tensors.pop(UP)), [], f"lacks {UP}"),
        (with_edit(lambda _, tensors: tensors.update({UP: tensors[UP][:32]})), [], "shape [32, 64]"),
        (with_edit(lambda _, tensors: tensors.update({UP: tensors[UP].char()})), [], "torch.int8"),
    ],
)
def test_a_bad_source_is_named_and_leaves_nothing(make, options, cause, source, tmp_path, capsys):
    assert convert(make(source, tmp_path / "source"), tmp_path / "out" / "model", *options) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1] and not list(tmp_path.glob("out/*"))


def test_an_existing_destination_is_not_touched(source, capsys):
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert convert(source, source) == 2 and "exists already" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 2)])
def test_a_failure_half_way_leaves_nothing(failure, status, source, tmp_path, monkeypatch):
    def fail(rows):
        raise failure

    monkeypatch.setattr(rounding, "quantize", fail)
    assert convert(source, tmp_path / "model") == status and os.listdir(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_half_way_leaves_nothing(number, source, tmp_path, monkeypatch):
    def send(rows):
        assert list(tmp_path.glob(".converting-*")) and callable(signal.getsignal(number))  # Or pytest would end.
        signal.raise_signal(number)

    monkeypatch.setattr(rounding, "quantize", send)
    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        convert(source, tmp_path / "model")
    assert signal.signal(number, before) == signal.SIG_DFL and os.listdir(tmp_path) == []


def test_under_nohup_a_hangup_is_ignored(source, tmp_path, monkeypatch):
    monkeypatch.setattr(
        rounding, "quantize", lambda rows: signal.raise_signal(signal.SIGHUP) or mxfp4_mm.quantize(rows)
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert convert(source, tmp_path / "model") == 0 and signal.signal(signal.SIGHUP, before) == signal.SIG_IGN


def test_a_file_larger_than_memory_is_read_a_tensor_at_a_time(source, tmp_path):
    """The file is sparse. Linux refuses to map all of it at once, as safetensors does for torch."""
    size, count = 2**30, 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    header = {
        str(i): {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]} for i in range(count)
    }
    text = json.dumps(header).encode()
    with (edited(source, tmp_path / "large", lambda *_: None) / "model.safetensors").open("wb") as file:
        file.seek(file.write(len(text).to_bytes(8, "little") + text) + count * size - 1)
        file.write(b"\7")
    assert Source.find(str(tmp_path / "large")).tensors[str(count - 1)].read()[-2:].tolist() == [0, 7]
    os.unlink(file.name)


def peak_megabytes(folder, name, **sizes):
    """Of the command, on a Llama whose file is sparse, and so costs nothing to make."""
    config = transformers.LlamaConfig(num_attention_heads=8, dtype="bfloat16", **sizes)
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).bfloat16().state_dict()
    config.save_pretrained(folder)
    header, end = {}, 0
    for key, tensor in state.items():
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    if name.endswith(".bin"):
        with torch.serialization.skip_data():
            torch.save({key: torch.empty_like(tensor, device="cpu") for key, tensor in state.items()}, folder / name)
    else:
        text = json.dumps(header).encode().ljust(2**17)
        with (folder / name).open("wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    code = (
        "import sys, mxfp4_mm.cli; assert not mxfp4_mm.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", code, "convert", folder, folder / "ours"]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return end / 1e6, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_memory_does_not_grow_with_the_model(name, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096}
    (_, few), (_, many) = (peak_megabytes(tmp_path / str(n), name, num_hidden_layers=n, **sizes) for n in (3, 30))
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 256_000, "num_hidden_layers": 15}
    size, peak = peak_megabytes(tmp_path / "large", name, **sizes)
    print(f"3 layers: {few:.0f} MB; 30 layers: {many:.0f} MB; a model of {size:.0f} MB: {peak:.0f} MB")
    assert many < 1.05 * few and size > 4000 and peak < 1500


LINES = varied_lines()
RECORDS = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", RECORDS),
        ("a.JSONL", "\ufeff\n" + RECORDS.replace("\n", "\r\n\r\n").rstrip()),
        ("a.txt", RECORDS + RECORDS),
    ],
    ids=["clean", "windows", "misnamed and repeated"],
)
def test_json_lines_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_passages(tmp_path / name, byte_tokenizer()) == LINES


def test_text_stays_whole_and_messages_take_the_chat_template(tmp_path):
    text = "{not JSON} é\u2028" + "\n".join(LINES) + "字" * 5000
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert "".join(read_passages(tmp_path / "a.txt", byte_tokenizer())) == text
    chat = {"messages": [{"role": "user", "content": "a\u2028b"}, {"role": "assistant", "content": "c"}]}
    (tmp_path / "a.jsonl").write_bytes(json.dumps(chat, ensure_ascii=False).encode())
    assert read_passages(tmp_path / "a.jsonl", byte_tokenizer()) == ["<user>a\u2028b<assistant>c"]


def test_the_text_held_back_is_not_calibrated_on(tmp_path):
    (tmp_path / "a.jsonl").write_text(RECORDS)
    used, held = read_calibration(tmp_path / "a.jsonl", byte_tokenizer(), 512, 64)
    assert used.numel() >= 8192 and held.numel() >= 1024
    runs = [{*map(tuple, rows.unfold(1, 24, 1).flatten(0, 1).tolist())} for rows in (used, held)]
    assert not runs[0] & runs[1]
    with pytest.raises(ValueError, match="at least 29,696 tokens"):
        read_calibration(tmp_path / "a.jsonl", byte_tokenizer(), 512, 14336)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "about 0 tokens"),
        ("a.txt", "\n".join(LINES[:50]).encode(), "at least 9,216 tokens"),
        ("a.txt", "".join(f"Line {i % 97} says the same.\n" for i in range(4000)).encode(), "repeats itself"),
        ("a.txt", "\n".join(LINES).encode("utf-16"), "not UTF-8"),
        ("a.txt", "\n".join(LINES).encode("utf-16-le"), "not UTF-8"),
        ("a.json", json.dumps([{"text": "a"}], indent=1).encode(), "line 1 of .* is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"prompt": "b"}', 'line 3 of .* "text" or a list "messages"'),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', 'line 1 of .* "role"'),
    ],
    ids=range(8),
)
def test_unusable_text_is_refused_with_its_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_calibration(tmp_path / name, byte_tokenizer(), 512, 64)
