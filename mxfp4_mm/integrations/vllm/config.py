"""What `--quantization mxfp4_mm` selects. vLLM imports this module at every start."""

import copy
from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxfp4_mm.integrations.checkpoints import fp8, gpt_oss, read_scheme
from mxfp4_mm.integrations.checkpoints.scheme import refusal
from mxfp4_mm.integrations.vllm.checkpoint import GPT_OSS_IN_VLLM, Checkpoint, is_mixed
from mxfp4_mm.integrations.vllm.claims import Claims
from mxfp4_mm.integrations.vllm.releases import check_release

NAME = "mxfp4_mm"


def register() -> None:
    """The entry point. It adds a name to vLLM's list, and changes no other."""
    register_quantization_config(NAME)(Mxfp4MmConfig)


class Mxfp4MmConfig(Claims, QuantizationConfig):
    """Of a checkpoint in which all that is quantized is MXFP4."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        super().__init__()
        if checkpoint is None:
            raise refusal("its config.json has no quantization_config. `mxfp4-mm convert` makes an MXFP4 checkpoint")
        self.checkpoint = checkpoint

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        if user_quant != NAME:
            return None
        check_release()
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Claims:
        checkpoint = Checkpoint(config)
        # The model's config, which may hold the mode and the mark of an FP8 checkpoint's experts, comes later.
        if checkpoint.config["quant_method"] != fp8.FORMAT.method and not is_mixed(read_scheme(checkpoint.config, 16)):
            return cls(checkpoint)
        from mxfp4_mm.integrations.vllm.mixed import MIXED

        mixed = MIXED[config["quant_method"]].from_config(copy.deepcopy(config))  # vLLM's readers edit it.
        mixed.checkpoint = checkpoint
        return mixed

    def get_name(self) -> str:
        """vLLM's loader takes gpt-oss's stacked experts only under its own name for them."""
        is_gpt_oss = getattr(self.checkpoint.hf_config, "model_type", None) == "gpt_oss"
        return GPT_OSS_IN_VLLM if is_gpt_oss and self.checkpoint.scheme.format == gpt_oss.FORMAT else NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
