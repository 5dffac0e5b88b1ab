"""Writes a checkpoint into a folder whole, or leaves the folder as it was."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

CONFIG = "config.json"


def variant_of(name: str) -> str | None:
    """None if it is no file of a model's weights. transformers puts a variant's name before the last extension."""
    name = re.sub(r"(\.safetensors)?-\d+-of-\d+(?=\.safetensors$)", "", name)
    match = re.fullmatch(r"model(.*)\.safetensors|model\.safetensors\.index(.*)\.json", name)
    variant = match and (match[1] or match[2] or "")
    return variant if variant is not None and variant[:1] in ("", ".") else None


def quantization_config(folder: Path) -> object:
    return json.loads((folder / CONFIG).read_bytes()).get("quantization_config")


def shards_in(index: Path) -> list[str]:
    """Some makers name their shards otherwise, and vLLM reads every safetensors file of a folder that has no index."""
    return re.findall(r'"([^"]+\.safetensors)"', index.read_text(encoding="utf-8", errors="replace"))


@contextlib.contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder to write to. Its files then take the place of the old ones, and of the old weights in any other form."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        new = Path(scratch, folder.name)  # The name is push_to_hub's default.
        new.mkdir()
        yield new
        written, present = set(os.listdir(new)), set(os.listdir(folder))
        variants = {*map(variant_of, written)} - {None}
        others = sorted(name for name in present if variant_of(name) not in {*variants, None})
        if variants and others and CONFIG in present and quantization_config(folder) != quantization_config(new):
            raise ValueError(f"{folder / others[0]} would not load under this model's {CONFIG}: save to another folder")
        weights = {name for name in present if variant_of(name) in variants}
        shards = {shard for name in weights if name.endswith(".json") for shard in shards_in(folder / name)}
        exchange(folder, present & (written | weights | shards), new)


def exchange(folder: Path, outdated: set[str], new: Path) -> None:
    """The config leaves first and comes last, so that nothing loads a mixture even if the process is killed."""
    old = Path(tempfile.mkdtemp(prefix=".replaced-", dir=folder))
    moves = [(folder / name, old / name) for name in sorted(outdated, key=lambda name: name != CONFIG)]
    moves += [(new / name, folder / name) for name in sorted(os.listdir(new), key=lambda name: name == CONFIG)]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.rename(source)
        old.rmdir()
        raise
    shutil.rmtree(old)
