"""Finds the rotation of each of vLLM's layers, and refuses a checkpoint in which one would be left out."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf, filter_duplicate_safetensors_files

from mxfp4_mm.integrations.checkpoints.rotations import Rotations, as_applied
from mxfp4_mm.integrations.checkpoints.scheme import FP8, MXFP4, Storage, refusal
from mxfp4_mm.integrations.checkpoints.tensors import read_headers, weight_name
from mxfp4_mm.integrations.vllm.checkpoint import HEAD, Checkpoint

Matrix = torch.Tensor | None
Tensors = Iterable[tuple[str, torch.Tensor]]

# A rule for every linear layer matches these too. No tool rotates an embedding, and some rotate a router.
EMBEDDING, ROUTER = re.compile(r"(^|\.)(\w*embed\w*|wte|wpe)$"), re.compile(r"\.(gate|router)$")
BLOCK = re.compile(r"layers\.\d+\.")
IF_LEFT = "If the tool did not rotate it, list it under the transform's `ignore`"


def check_share(name: str, rotation: Matrix, share: int, whole: int) -> None:
    if rotation is not None and share % len(rotation):
        raise ValueError(
            f"mxfp4_mm cannot run {name}: each rank gets {share} of its {whole} inputs, which splits a block of "
            f"{len(rotation)} that is rotated as one. Use a smaller --tensor-parallel-size"
        )


class LayerRotations:
    """A layer's matrix may be stored under another's name, so all are read from the files before any weight comes."""

    def __init__(self, checkpoint: Checkpoint, revision: str | None, cache: str | None) -> None:
        self.checkpoint, self.files = checkpoint, []
        self.applied: set[str] = set()  # every name of the layers that got their rotation
        self.blocks: set[str] = set()  # those that this stage of the pipeline has built
        self.moved: dict[torch.Tensor, torch.Tensor] = {}
        if checkpoint.scheme.rotations:
            folder = checkpoint.model
            if not Path(folder).is_dir():
                folder = download_weights_from_hf(folder, cache, ["*.safetensors"], revision)
            files = sorted(map(str, Path(folder).glob("*.safetensors")))
            self.files = filter_duplicate_safetensors_files(files, folder, SAFE_WEIGHTS_INDEX_NAME)
        self.last = Rotations(checkpoint.scheme, self.files)

    @property
    def stored(self) -> Rotations:
        if self.last.scheme is not self.checkpoint.scheme:  # An inner model has renamed the layers again.
            self.last = Rotations(self.checkpoint.scheme, self.files)
        return self.last

    def on_device(self, matrix: torch.Tensor, device: torch.device) -> torch.Tensor:
        """One copy for all the layers that share a matrix, and for every reload of them."""
        if matrix not in self.moved:
            self.moved[matrix] = matrix.to(device)
        return self.moved[matrix]

    def common(self, parts: list[str], in_features: int) -> Matrix:
        if not self.checkpoint.scheme.rotations:
            return None
        layers = [self.checkpoint.spellings(part) for part in parts]
        self.blocks.update(block for names in layers for name in names for block in BLOCK.findall(name))
        if (matrix := self.stored.common(layers, in_features)) is not None:
            self.applied.update(*layers)
        return matrix

    def of_linear(self, parts: list[str], in_features: int, storage: Storage | None) -> Matrix:
        if (matrix := self.common(parts, in_features)) is None:
            return None
        if isinstance(storage, FP8):
            raise refusal(f"it rotates the input of {parts[0]}, which is FP8")
        if storage is None and ROUTER.search(parts[0]):
            raise refusal(f"its config may or may not rotate the input of the router {parts[0]}. {IF_LEFT}")
        return matrix

    def of_experts(self, layer: Any, prefix: str, storage: Storage | None) -> tuple[Matrix, Matrix]:
        moe = layer.moe_config

        def common(in_features: int, *names: str | None) -> Matrix:
            parts = [f"{prefix}.{i}.{name}" for name in names if name for i in range(moe.num_logical_experts)]
            return self.common(parts, in_features)

        up = common(moe.hidden_dim, layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name)
        down = common(moe.intermediate_size, layer.ckpt_down_proj_name)
        if not isinstance(storage, MXFP4) and not (up is None and down is None):
            raise refusal(f"it rotates the inputs of {prefix}, whose experts are not MXFP4")
        return up, down

    def check_all_applied(self) -> None:
        """vLLM builds some layers, such as routers, without asking us, and others under names that we cannot trace."""
        if not (scheme := self.checkpoint.scheme).rotations:
            return
        keys = (key for key, _, shape in read_headers(self.files).values() if len(shape) > 1)
        weights = (weight_name(key, scheme.format) for key in keys if not scheme.rotation_stored_in(key))
        stored = dict.fromkeys(weight.removesuffix(".weight") for weight in weights if weight)
        if not any(name.endswith(HEAD) for name in stored):  # It is tied to the embedding.
            stored[HEAD] = None
        layers = {name: self.checkpoint.aliases(name) for name in stored if not EMBEDDING.search(name)}
        known = set().union(*layers.values())
        for targets in (rotation.targets for rotation in scheme.rotations):
            unmatched = (each.pattern for each in targets.patterns if not any(map(each.match, known)))
            if target := min({*targets.names - known, *unmatched}, default=None):
                raise refusal(f"it rotates the input of {target}, and its files have no layer of that name")
        for name, names in layers.items():
            is_here = block[0] in self.blocks if (block := BLOCK.search(name)) else get_pp_group().is_last_rank
            if is_here and names.isdisjoint(self.applied) and scheme.rotation(*names):
                raise refusal(f"it rotates the input of {name}, and vLLM gives us no such layer to rotate. {IF_LEFT}")

    def taken_out(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """A stream of weights without the matrices. Those of a reload must be the ones that the layers hold."""
        matrices = self.stored.matrices
        for key, tensor in tensors:
            if (rotation := self.checkpoint.scheme.rotation_stored_in(key)) is None:
                yield key, tensor
                continue
            matrix = as_applied(rotation, key, tensor.cpu())
            if not any(map(matrix.equal, [matrices[key]] if key in matrices else matrices.values())):
                raise ValueError(f"mxfp4_mm cannot reload {key}: it differs from the rotation in use. Restart vLLM")
