"""Writes safetensors files piece by piece. The library's own writer needs all of a file's tensors in memory."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

SHARD_BYTES = 5 * 10**9
DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool},
    **{"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}
Pieces = Iterable[tuple[str, torch.Tensor]]


class Job(NamedTuple):
    """Tensors on the meta device, and a function that gives each one's rows in order, some at a time."""

    tensors: dict[str, torch.Tensor]
    run: Callable[[], Pieces]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def write_shards(folder: Path, jobs: list[Job]) -> int:
    """Returns the size of the tensors."""
    shards: list[list[Job]] = []
    room, total = 0, sum(job.nbytes for job in jobs)
    for job in jobs:
        if job.nbytes > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(job)
        room -= job.nbytes
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    with tqdm(desc="Writing MXFP4", total=total, unit="B", unit_scale=True) as progress:
        for name, shard in zip(names if shards[1:] else [SAFE_WEIGHTS_NAME], shards, strict=True):
            write_shard(folder / name, shard, progress.update)
    if shards[1:]:
        places = {key: name for name, shard in zip(names, shards, strict=True) for job in shard for key in job.tensors}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")
    return total


def write_shard(path: Path, jobs: list[Job], advance: Callable[[int], object]) -> None:
    tensors = {key: tensor for job in jobs for key, tensor in job.tensors.items()}
    dtypes = {dtype: name for name, dtype in DTYPES.items()}
    entries, cursors, end = {}, {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # This aligns them.
        cursors[key], end = end, end + tensor.nbytes
        entries[key] = {"dtype": dtypes[tensor.dtype], "shape": [*tensor.shape], "data_offsets": [cursors[key], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for job in jobs:
            for key, piece in job.run():
                file.seek(start + cursors[key])
                cursors[key] += file.write(piece.contiguous().flatten().view(torch.uint8).numpy().data)
                advance(piece.nbytes)
        file.flush()
        os.fsync(file.fileno())
    assert all(entry["data_offsets"][1] == cursors[key] for key, entry in entries.items())
