"""Our quantizer for transformers, and the call that puts a checkpoint in its hands."""

import copy
import os
import re
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_mm.integrations.schemes import read_scheme, refusal
from mxfp4_mm.integrations.transformers import loading, saving
from mxfp4_mm.nn.parameters import PackedParameter

# transformers has its own quantizers under the checkpoints' names, and lets none be replaced.
METHOD = "mxfp4_mm"
HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@register_quantization_config(METHOD)
class MXFP4Config(QuantizationConfigMixin):
    """Carries a checkpoint's own quantization_config, which is all that config.json gets."""

    def __init__(
        self,
        stored: dict[str, Any],
        activation_bits: int | None = None,
        key_mapping: dict[str, str] | None = None,
        quant_method: str = METHOD,
    ) -> None:
        self.stored, self.activation_bits = stored, activation_bits
        self.key_mapping, self.quant_method = key_mapping, quant_method

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


@register_quantizer(METHOD)
class MXFP4Quantizer(HfQuantizer):
    requires_calibration = True  # It reads quantized checkpoints only.
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: MXFP4Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.conversions: list[Any] = []

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"dtype is {dtype}, and MXFP4 layers take 16-bit inputs: pass dtype=torch.bfloat16")
        return dtype

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """A linear layer's codes show a float dtype, by which transformers would reserve twice their memory."""
        return 1 if isinstance(param, PackedParameter) else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        scheme = read_scheme(config.stored, config.activation_bits)
        self.conversions = loading.replace_layers(model, scheme, kwargs["checkpoint_files"], config.key_mapping)
        self.expected = {key: (weight.shape, weight.dtype) for key, weight in model.state_dict().items()}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Every renaming applies, in order, and then the first converter that matches. Later releases pass `model`."""
        return [*self.conversions[:-1], *weight_conversions, *self.conversions[-1:]]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Under a quantizer, transformers checks no shape, and casts no tensor that it renames."""
        kept_wide = model._get_dtype_plan(model.config.dtype)
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            shape, dtype = self.expected.get(key, (tensor.shape, tensor.dtype))
            if tensor.shape != shape:
                raise refusal(f"{key} has shape {list(tensor.shape)}, where the model's config gives {list(shape)}")
            if dtype.is_floating_point and tensor.dtype != dtype and not any(re.search(p, key) for p in kept_wide):
                tensor.data = tensor.data.to(dtype)
        model._weight_conversions = [entry for entry in model._weight_conversions if entry not in self.conversions]
        self.conversions, self.expected = [], {}

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """save_pretrained calls this before it writes the config, which must describe the layers as they now are."""
        state = saving.stored_tensors(model)
        attach(model)
        return state, {}


def attach(model: Any) -> None:
    """Make a model that holds our layers save as an MXFP4 checkpoint."""
    config = MXFP4Config(saving.stored_config(model))
    model.config.quantization_config, model.hf_quantizer = config, MXFP4Quantizer(config)
    model.is_quantized, model.quantization_method = True, METHOD


def check_convertible(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, MXFP4Quantizer):
        raise ValueError(
            f"model is quantized already, by {type(quantizer).__name__}: "
            "load it in 16 bits, or load an MXFP4 checkpoint with mxfp4_mm.from_pretrained"
        )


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
        raise ValueError(
            f"{name_or_path} has no quantization_config, so it is not an MXFP4 checkpoint: "
            "load it with transformers, then call mxfp4_mm.convert"
        )
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    read_scheme(stored, activation_bits)  # Refuse before the weights are downloaded.
    options = {"activation_bits": activation_bits, "key_mapping": kwargs.get("key_mapping")}
    config.quantization_config = {"quant_method": METHOD, "stored": stored, **options}

    model, info = model_class(config).from_pretrained(name_or_path, config=config, output_loading_info=True, **kwargs)
    if info["missing_keys"]:
        raise loading.missing(sorted(info["missing_keys"]))
    return (model, info) if wants_info else model


def model_class(config: Any) -> Any:
    """The class that saved the checkpoint, if it is one of transformers' own."""
    own = type(config).__module__.startswith("transformers.")
    name = (config.architectures or [""])[0] if own else ""
    return getattr(transformers, name, transformers.AutoModelForCausalLM)
