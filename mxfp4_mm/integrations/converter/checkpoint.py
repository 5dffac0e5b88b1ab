"""Writes an MXFP4 checkpoint's folder, whole or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import CONFIG_NAME

from mxfp4_mm.integrations.converter.rounding import Rounding
from mxfp4_mm.integrations.converter.shards import write_shards
from mxfp4_mm.integrations.converter.source import Source


@contextlib.contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """A folder beside the destination, which takes its name once all is written. Its parent is for scratch files."""
    check_absent(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=destination.parent) as scratch:
        (folder := Path(scratch, "new")).mkdir()
        yield folder
        check_absent(destination)
        folder.rename(destination)


def check_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise ValueError(f"{destination} exists already, and is not overwritten: name a new folder")


def write_checkpoint(folder: Path, source: Source, rounding: Rounding) -> int:
    """Returns the size of the tensors. The config is edited as text, so that it keeps the fields that others read."""
    for path in source.other_files():
        (folder / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / path, folder / path)
    dtype = str(rounding.dtype).removeprefix("torch.")

    def with_dtype(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {key: dtype for key in ("dtype", "torch_dtype") if fields.get(key) == "float32"}

    config = json.loads((source.folder / CONFIG_NAME).read_bytes(), object_hook=with_dtype) | {
        "architectures": source.config.architectures or [type(rounding.model).__name__],
        "dtype": dtype,
        "quantization_config": rounding.config,
        "transformers_version": transformers.__version__,
    }
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return write_shards(folder, rounding.jobs)
