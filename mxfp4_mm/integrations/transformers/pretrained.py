"""Reads a checkpoint's config, and has transformers load the model under our quantizer."""

import copy
import json
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_mm.integrations.checkpoints import compressed_tensors, read_scheme
from mxfp4_mm.integrations.checkpoints.scheme import refusal
from mxfp4_mm.integrations.checkpoints.tensors import STACK_SCALES, missing, read_headers
from mxfp4_mm.integrations.transformers.loading import wrong_shape
from mxfp4_mm.integrations.transformers.quantizer import METHOD

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load(name_or_path: str | os.PathLike[str], activation_bits: int | None, kwargs: dict[str, Any]) -> Any:
    if "quantization_config" in kwargs:
        raise TypeError("quantization_config comes from the checkpoint: pass activation_bits to change its mode")
    for keyword in ("distributed_config", "tp_plan", "tp_size"):
        if kwargs.get(keyword) is not None:
            raise ValueError(f"{keyword} cannot shard MXFP4 layers: use device_map='auto', or serve with vLLM")
    wants_info, config = kwargs.pop("output_loading_info", False), kwargs.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:  # The config takes the keywords that name its fields. These are for the model as well, or alone.
        both = {key: kwargs[key] for key in (*HUB_KEYWORDS, "trust_remote_code") if key in kwargs}
        alone = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or name_or_path, return_unused_kwargs=True, **kwargs
        )
        kwargs |= both | alone

    nested = vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    stored = getattr(config, "quantization_config", None) or nested
    if not stored:
        stored = implied_config(Path(name_or_path, kwargs.get("subfolder") or ""), activation_bits)
    stored = stored.to_dict() if isinstance(stored, QuantizationConfigMixin) else stored
    read_scheme(stored, activation_bits, config)  # Refuse before the weights are downloaded.
    options = {"activation_bits": activation_bits, "key_mapping": kwargs.get("key_mapping")}
    config.quantization_config = {"quant_method": METHOD, "stored": stored, **options}

    if config.dtype != torch.float16:  # Some configs have none, and tools that ran on a CPU write float32.
        config.dtype = torch.bfloat16
    kwargs |= {"ignore_mismatched_sizes": True}  # Its own error would suggest this keyword, and random weights.

    try:
        model, info = model_class(config).from_pretrained(
            name_or_path, config=config, output_loading_info=True, **kwargs
        )
    except json.JSONDecodeError as error:
        cause = "a Git LFS pointer: run `git lfs pull`" if "git-lfs" in error.doc[:64] else f"damaged ({error})"
        raise refusal(f"{SAFE_WEIGHTS_INDEX_NAME} in {name_or_path} is {cause}") from error
    if info["missing_keys"]:
        raise missing(sorted(info["missing_keys"]))
    if info["mismatched_keys"]:
        raise wrong_shape(*min(info["mismatched_keys"]))
    return (model, info) if wants_info else model


def implied_config(path: Path, activation_bits: int | None) -> dict[str, Any]:
    """A model whose layers were replaced by hand saves their tensors, and nothing about them in its config."""
    tensors = read_headers(map(str, path.glob("model*.safetensors"))).values()
    scales = [key for key, dtype, _ in tensors if dtype == "U8" and key.endswith((".weight_scale", STACK_SCALES))]
    if not scales:
        raise ValueError(
            f"{path} has no quantization_config, so it is not an MXFP4 checkpoint: "
            "load a 16-bit model with transformers, then call mxfp4_mm.convert"
        )
    if activation_bits is None:
        raise ValueError(
            f"{path} has MXFP4 tensors, such as {scales[0]}, and no quantization_config to give their mode: "
            "pass activation_bits. transformers by itself would load it wrongly"
        )
    return compressed_tensors.write_config({activation_bits: []}, ignore=[], ours_only=False)


def model_class(config: Any) -> Any:
    """The class that saved the checkpoint, if it is one of transformers' own."""
    module, name = type(config).__module__, (config.architectures or [""])[0]
    if not module.startswith("transformers."):
        return transformers.AutoModelForCausalLM
    modeling = module.replace(".configuration_", ".modeling_")  # It also has the classes of a model's parts.
    home = transformers if hasattr(transformers, name) or not find_spec(modeling) else import_module(modeling)
    return getattr(home, name, transformers.AutoModelForCausalLM)
