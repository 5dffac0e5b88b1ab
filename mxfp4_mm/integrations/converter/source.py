"""The 16-bit checkpoint that is converted: its config, its tensors and its other files."""

import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from safetensors import safe_open
from transformers.utils import CHAT_TEMPLATE_DIR, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from mxfp4_mm.integrations.checkpoints.tensors import read_headers
from mxfp4_mm.integrations.converter.shards import DTYPES
from mxfp4_mm.integrations.transformers.pretrained import model_class

# Weights in any framework's format, and what a trainer keeps beside them.
WEIGHTS = (
    *("*.safetensors", "*.index.json", "*.gguf", "*.onnx*", "*.tflite", "*.ckpt", "*.pth", "*.nemo"),
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "optimizer*", "params.json"),
)
SUBFOLDERS = "*/*"


class Lazy(NamedTuple):
    """A tensor on the meta device, and a function that gives its values."""

    like: torch.Tensor
    read: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Lazy":
        return cls(tensor.to("meta"), lambda: tensor)


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    config: Any

    @classmethod
    def find(cls, name: str) -> "Source":
        """Of a model on the hub, it downloads all but the weights."""
        folder = Path(name) if Path(name).exists() else download_small_files(name)
        if not (folder / CONFIG_NAME).is_file():
            raise ValueError(f"{name} is not a model's folder: it holds no {CONFIG_NAME}")
        fields, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(f"{name} needs its own code: load it with transformers, then call mxfp4_mm.convert")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))):
            raise ValueError(f"{name} is quantized already: convert the 16-bit model that it was made from")
        config.dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
        return cls(name, folder, config)

    def skeleton(self) -> Any:
        """The model on the meta device, in the dtypes that it loads in."""
        kind, config = model_class(self.config), type(self.config).from_dict(self.config.to_dict())
        with torch.device("meta"):
            model = (getattr(kind, "_from_config", None) or kind.from_config)(config, dtype=self.config.dtype)
        for pattern, dtype in model._get_dtype_plan(self.config.dtype).items():
            for key, weight in model.named_parameters():
                if re.search(pattern.replace("*", ".*"), key):
                    weight.data = weight.data.to(dtype)
        return model.eval().requires_grad_(False)

    def load(self, **options: Any) -> Any:
        model = model_class(self.config).from_pretrained(self.folder, dtype=self.config.dtype, **options)
        return model.requires_grad_(False)

    @functools.cached_property
    def tensors(self) -> dict[str, Lazy]:
        tensors = {}
        for file in self.weight_files():
            stored = read_headers([file])
            offset = os.path.getsize(file)
            with safe_open(file, framework="numpy") as reader:
                keys = reader.offset_keys()
            for key in reversed(keys):  # The format leaves no gap between tensors, or after them.
                if stored[key].dtype not in DTYPES:
                    raise ValueError(f"{key} is {stored[key].dtype} in {file}, so the model is quantized already")
                like = torch.empty(stored[key].shape, dtype=DTYPES[stored[key].dtype], device="meta")
                offset -= like.nbytes
                tensors[key] = Lazy(like, functools.partial(mapped, file, offset, like))
        return tensors

    def weight_files(self) -> list[str]:
        def fetch(*names: str) -> None:
            if not Path(self.name).exists():
                snapshot_download(self.name, revision=self.folder.name, allow_patterns=list(names))

        fetch(SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
        if (self.folder / SAFE_WEIGHTS_NAME).exists():
            return [str(self.folder / SAFE_WEIGHTS_NAME)]
        if not (index := self.folder / SAFE_WEIGHTS_INDEX_NAME).exists():
            raise ValueError(f"{self.name} has no {SAFE_WEIGHTS_NAME}: load it with transformers, and save it again")
        try:
            shards = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        except (ValueError, KeyError) as error:
            raise ValueError(f"{index} is damaged, or is a Git LFS pointer ({error!r})") from None
        fetch(*shards)
        return [str(self.folder / shard) for shard in shards]

    def other_files(self) -> list[Path]:
        """The tokenizer, the licence and the like, from the folder."""
        paths = (*self.folder.glob("[!.]*"), *self.folder.glob(f"{CHAT_TEMPLATE_DIR}/*"))
        kept = (path for path in paths if path.is_file() and not any(fnmatch(path.name, each) for each in WEIGHTS))
        return [path.relative_to(self.folder) for path in kept if path.name != CONFIG_NAME]


def download_small_files(name: str) -> Path:
    try:
        folder = Path(snapshot_download(name, ignore_patterns=[*WEIGHTS, SUBFOLDERS]))
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise ValueError(f"{name} is neither a folder nor a model on the hub that you may read") from error
    snapshot_download(name, revision=folder.name, allow_patterns=f"{CHAT_TEMPLATE_DIR}/*")
    return folder


def mapped(file: str, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Only the pages that are read take memory, until the tensor is freed. safetensors would map the whole file."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    return torch.from_numpy(np.memmap(file, np.uint8, "c", offset, like.nbytes)).view(like.dtype).view(like.shape)
