"""The 16-bit checkpoint that is converted: its config, its tensors and its other files."""

import functools
import json
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from transformers.utils import (
    CHAT_TEMPLATE_DIR,
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from mxfp4_mm.integrations.converter.files import Lazy, read_pickle, read_safetensors, slabs
from mxfp4_mm.integrations.transformers.pretrained import model_class

# Weights in any framework's format, and what a trainer keeps beside them.
WEIGHTS = (
    *("*.safetensors", "*.index.json", "*.gguf", "*.onnx*", "*.tflite", "*.ckpt", "*.pth", "*.nemo"),
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "optimizer*", "params.json"),
)
SUBFOLDERS = "*/*"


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
        tensors: dict[str, Lazy] = {}
        for file in self.weight_files():
            tensors |= read_safetensors(file) if file.endswith(".safetensors") else read_pickle(file)
        for copy, original in self.skeleton().all_tied_weights_keys.items():  # torch saves both of a tied pair.
            if copy in tensors and original in tensors and same_values(tensors[copy], tensors[original]):
                del tensors[copy]
        return tensors

    def weight_files(self) -> list[str]:
        def fetch(*names: str) -> None:
            if not Path(self.name).exists():
                download(self.name, self.folder, *names)

        for whole, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
            fetch(whole, index)
            if (self.folder / whole).exists():
                return [str(self.folder / whole)]
            if (self.folder / index).exists():
                fetch(*(shards := shards_in(self.folder / index)))
                return [str(self.folder / shard) for shard in shards]
        raise ValueError(
            f"{self.name} has no {SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}: load it with transformers, and save it again"
        )

    def other_files(self) -> list[Path]:
        """The tokenizer, the licence and the like, from the folder."""
        top = (path for path in self.folder.glob("[!.]*") if not any(fnmatch(path.name, each) for each in WEIGHTS))
        paths = (*top, *(path for name in subfolders(self.folder) for path in self.folder.glob(f"{name}/*")))
        kept = (path.relative_to(self.folder) for path in paths if path.is_file())
        return [path for path in kept if path != Path(CONFIG_NAME)]


def subfolders(folder: Path) -> list[str]:
    """Those that belong to the model. Without sentence-transformers', vLLM would pool its embeddings wrongly."""
    if not (listing := folder / "modules.json").is_file():
        return [CHAT_TEMPLATE_DIR]
    try:
        names = [module["path"] for module in json.loads(listing.read_bytes())]
        return [CHAT_TEMPLATE_DIR, *filter(re.compile(r"\w[\w.-]*").fullmatch, names)]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{listing} is not sentence-transformers' list of modules ({error!r})") from None


def download_small_files(name: str) -> Path:
    try:
        folder = Path(snapshot_download(name, ignore_patterns=[*WEIGHTS, SUBFOLDERS]))
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise ValueError(f"{name} is neither a folder nor a model on the hub that you may read") from error
    download(name, folder, *(f"{each}/*" for each in subfolders(folder)))
    return folder


def download(name: str, folder: Path, *patterns: str) -> None:
    """Those of the files that exist. With the config among them, the hub does not warn that there are none."""
    snapshot_download(name, revision=folder.name, allow_patterns=[CONFIG_NAME, *patterns])


def shards_in(index: Path) -> list[str]:
    try:
        return sorted({*json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError) as error:
        raise ValueError(f"{index} is damaged, or is a Git LFS pointer ({error!r})") from None


def same_values(first: Lazy, second: Lazy) -> bool:
    alike = (first.like.shape, first.like.dtype) == (second.like.shape, second.like.dtype)
    return alike and all(map(torch.equal, slabs(first), slabs(second)))
