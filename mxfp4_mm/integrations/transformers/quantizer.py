"""Our quantizer for transformers, and what it changes in a model that holds our layers."""

import copy
import os
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_mm.integrations.checkpoints import read_scheme
from mxfp4_mm.integrations.peft import has_fused_experts, named_parameters, state_dict
from mxfp4_mm.integrations.transformers import folder, saving
from mxfp4_mm.integrations.transformers.expanding import expand_layers
from mxfp4_mm.integrations.transformers.loading import Loading
from mxfp4_mm.integrations.transformers.methods import override
from mxfp4_mm.integrations.transformers.routes import ConvertByTable
from mxfp4_mm.nn.parameters import PackedParameter

# transformers has its own quantizers under the checkpoints' names, and lets none be replaced.
METHOD = "mxfp4_mm"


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
    is_trainable, is_compileable = True, True
    loading: Loading  # only while the model loads

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"dtype is {dtype}, and MXFP4 layers take 16-bit inputs: pass dtype=torch.bfloat16")
        return dtype

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """A linear layer's codes show a float dtype, by which transformers would reserve twice their memory."""
        return 1 if isinstance(param, PackedParameter) else param.element_size()

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Scales must not be cast to the dtype of their weights. Releases after 5.17 ask."""
        return None if isinstance(converter, ConvertByTable) else super().get_new_dtype(converter, param, dtype)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        scheme = read_scheme(config.stored, config.activation_bits, model.config)
        self.loading = Loading(model, scheme, kwargs["checkpoint_files"], config.key_mapping)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Every renaming applies, in order, and then the first converter that matches. Later releases pass `model`."""
        return [self.loading.converter, *weight_conversions, self.loading.renaming]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.loading.finish()
        del self.loading
        override_methods(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """save_pretrained calls this before it writes the config, which must describe the layers as they now are."""
        state = saving.stored_tensors(model)
        describe(model)
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        expand_layers(model)
        self.remove_quantization_config(model)
        for part in model.modules():
            for method in (save_pretrained, num_parameters, state_dict, named_parameters):
                vars(part).pop(method.__name__, None)
        return model if dtype is None else model.to(dtype)


def attach(model: Any) -> None:
    """Make a model that holds our layers, and each model within it, save as an MXFP4 checkpoint."""
    describe(model)
    override_methods(model)


def describe(model: Any) -> None:
    config = MXFP4Config(saving.stored_config(model))
    model.config.quantization_config, model.hf_quantizer = config, MXFP4Quantizer(config)
    model.is_quantized, model.quantization_method = True, METHOD


def override_methods(model: Any) -> None:
    """A quantizer has no say in where a save goes, nor in how parameters are counted."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            override(part, save_pretrained)
            override(part, num_parameters)
            override(part, state_dict)
            if has_fused_experts(part):
                override(part, named_parameters)


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
    """A part of a model may share its config with the whole, which then names other layers than the part has."""
    model.config, model.hf_quantizer = copy.copy(model.config), None
    vars(model.config).pop("quantization_config", None)
    if saving.layers_of(model):
        describe(model)
    with folder.replacing(save_directory) as new:
        type(model).save_pretrained(model, new, *args, **kwargs)


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """Two weights for a byte of codes, and none for a scale."""
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    for name, weight in () if only_trainable else model.named_parameters():
        if isinstance(weight, PackedParameter):
            count += -weight.numel() if name.endswith(("_scale", "_scales")) else weight.numel()
    return count


def check_convertible(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, MXFP4Quantizer):
        raise ValueError(
            f"model is quantized already, by {type(quantizer).__name__}: "
            "load it in 16 bits, or load an MXFP4 checkpoint with mxfp4_mm.from_pretrained"
        )
