"""The formats of MXFP4 checkpoints, one record to a module. Nothing here knows of transformers or vLLM."""

from collections.abc import Mapping
from typing import Any

from mxfp4_mm.integrations.checkpoints import auto_round, compressed_tensors, fp8, gpt_oss, quark
from mxfp4_mm.integrations.checkpoints.scheme import MXFP4, NVFP4, Config, Scheme, refusal
from mxfp4_mm.nn.activations import checked_bits

FORMATS = {module.FORMAT.method: module.FORMAT for module in (gpt_oss, quark, compressed_tensors, auto_round, fp8)}


def read_scheme(config: Config, activation_bits: int | None = None, model_config: Any = None) -> Scheme:
    """The scheme of a `quantization_config`. `activation_bits` replaces the mode of every MXFP4 layer."""
    override = None if activation_bits is None else checked_bits(activation_bits)
    if not isinstance(config, Mapping):
        raise refusal(f"its quantization_config must be an object, got {config!r}")
    method = str(config.get("quant_method"))
    if method == "torchao":
        raise refusal("torchao stores its scales swizzled for NVIDIA's tensor cores, and rounds activations otherwise")
    if "NVFP4" in str(config.get("quant_algo") or config.get("quantization", "")):
        raise refusal(NVFP4)
    if (format := FORMATS.get(method)) is None:
        raise refusal(f"its quant_method is {method!r}, not {' or '.join(map(repr, FORMATS))}")
    outer = {field: getattr(model_config, field, None) for field in format.model_fields}
    rules = tuple(format.read_rules({**outer, **config}, override))
    if not any(isinstance(rule.storage, MXFP4) for rule in rules):
        raise refusal("its quantization_config names no MXFP4 layer")
    rotations = tuple(format.read_rotations(config)) if format.read_rotations else ()
    return Scheme(format, rules, any(config.get(field) for field in format.cache_fields), rotations)
