"""For a checkpoint with FP8 layers or KV-cache scales: vLLM's own config, with our methods for its MXFP4 layers.

These are subclasses because vLLM's models read their config's class and attributes to build the other layers.
"""

from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config

from mxfp4_mm.integrations.vllm.checkpoint import DEEPSEEK_V4_IN_VLLM
from mxfp4_mm.integrations.vllm.claims import Claims

Quark: Any = get_quantization_config("quark")
CompressedTensors: Any = get_quantization_config("compressed-tensors")
AutoRound: Any = get_quantization_config("inc")
Fp8: Any = get_quantization_config("fp8")
DeepseekV4: Any = get_quantization_config(DEEPSEEK_V4_IN_VLLM)


class MixedQuark(Claims, Quark):
    pass


class MixedCompressedTensors(Claims, CompressedTensors):
    pass


class MixedAutoRound(Claims, AutoRound):
    pass


class MixedFp8(Claims, Fp8):
    pass


class MixedDeepseekV4(Claims, DeepseekV4):
    pass


MIXED: dict[str, Any] = {
    "quark": MixedQuark,
    "compressed-tensors": MixedCompressedTensors,
    "auto-round": MixedAutoRound,
    "fp8": MixedFp8,
    DEEPSEEK_V4_IN_VLLM: MixedDeepseekV4,
}
