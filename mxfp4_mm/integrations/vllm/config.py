"""What `--quantization mxfp4_mm` selects: it reads a checkpoint's config, and gives each MXFP4 layer our method."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import vllm
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxfp4_mm.integrations.checkpoints import fp8, gpt_oss, read_scheme
from mxfp4_mm.integrations.checkpoints.scheme import FP8, Scheme, refusal
from mxfp4_mm.integrations.vllm.inventory import Inventory, logger

NAME = "mxfp4_mm"
TESTED_VLLM = "0.35"
ANY_VLLM = "MXFP4_MM_ALLOW_UNTESTED_VLLM"
GPT_OSS_IN_VLLM = "gpt_oss_mxfp4"
METHODS = {GPT_OSS_IN_VLLM: gpt_oss.FORMAT.method, "deepseek_v4_fp8": fp8.FORMAT.method}  # vLLM renames these.


def register() -> None:
    """The entry point. It adds a name to vLLM's list, and changes no other."""
    register_quantization_config(NAME)(Mxfp4MmConfig)


def check_vllm_version() -> None:
    if vllm.__version__.split(".")[:2] == TESTED_VLLM.split("."):
        return
    cause = f"mxfp4_mm was tested with vLLM {TESTED_VLLM}, whose internal classes it extends, not {vllm.__version__}"
    if os.environ.get(ANY_VLLM) != "1":
        raise ValueError(f"{cause}. Install 'vllm=={TESTED_VLLM}.*', or set {ANY_VLLM}=1 to try this one")
    logger.warning_once("%s", cause)


def renamed(config: Any, rename: Callable[[str], str], fields: tuple[str, ...], is_name: bool = False) -> Any:
    """A quantization_config in which these fields give layers by vLLM's names for them."""
    if isinstance(config, dict):
        return {
            rename(key) if is_name else key: renamed(value, rename, fields, key in fields)
            for key, value in config.items()
        }
    if isinstance(config, list) and is_name:
        return [renamed(name, rename, fields, is_name) for name in config]
    return rename(config) if is_name and isinstance(config, str) else config


def check_servable(scheme: Scheme) -> None:
    """vLLM would have no parameter for these scales."""
    advice = "Serve it without --quantization mxfp4_mm, or load it with mxfp4_mm.from_pretrained"
    if any(isinstance(rule.storage, FP8) for rule in scheme.rules):
        raise refusal(f"it has FP8 layers beside its MXFP4 ones, which the vLLM plugin does not serve. {advice}")
    if scheme.rotations:
        raise refusal(f"it needs a rotation at run time, which the vLLM plugin does not apply. {advice}")
    if scheme.has_cache_scales:
        raise refusal(f"it has scales for a quantized KV cache, which the vLLM plugin does not serve. {advice}")


class Mxfp4MmConfig(QuantizationConfig):
    def __init__(self, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__()
        if checkpoint is None:
            raise refusal("its config.json has no quantization_config. mxfp4_mm.convert makes an MXFP4 checkpoint")
        method = checkpoint.get("quant_method", "")
        self.checkpoint = checkpoint | {"quant_method": METHODS.get(method, method)}
        self.hf_config: Any = None
        self.inventory = Inventory()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        if user_quant != NAME:
            return None
        check_vllm_version()
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.hf_config = hf_config
        self.scheme = self.read_scheme()  # A refusal comes before any worker starts.

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def rename(name: str) -> str:
            return hf_to_vllm_mapper.apply_list([name])[0] if "." in name and not name.startswith("re:") else name

        self.checkpoint = renamed(self.checkpoint, rename, self.scheme.format.layer_fields)
        self.scheme = self.read_scheme()

    def read_scheme(self) -> Scheme:
        """`--hf-overrides '{"activation_bits": 8}'` replaces the checkpoint's mode."""
        scheme = read_scheme(self.checkpoint, getattr(self.hf_config, "activation_bits", None), self.hf_config)
        check_servable(scheme)
        return scheme

    scheme = functools.cached_property(read_scheme)

    def get_checkpoint_weight_mapper(self) -> Any:
        """Our layers know the scales by one name, and have no parameter for the tensors that they do not use."""
        from vllm.model_executor.models.utils import WeightsMapper

        format = self.scheme.format
        scales: dict[str, str | None] = {f".{name}": ".weight_scale" for name in format.scales}
        return WeightsMapper(orig_to_new_suffix=scales | {f".{name}": None for name in format.unused})

    def get_name(self) -> str:
        """vLLM's loader takes gpt-oss's stacked experts only under its own name for them."""
        stacked = self.scheme.format == gpt_oss.FORMAT and getattr(self.hf_config, "model_type", None) == "gpt_oss"
        return GPT_OSS_IN_VLLM if stacked else NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80  # The portable kernel multiplies in bfloat16.

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """vLLM imports this module at every start, so its layers and our methods are imported only here."""
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from mxfp4_mm.integrations.vllm.experts import Mxfp4MmExpertsMethod
        from mxfp4_mm.integrations.vllm.linear import Mxfp4MmLinearMethod

        is_own_head = isinstance(layer, ParallelLMHead) and not getattr(self.hf_config, "tie_word_embeddings", False)
        if isinstance(layer, LinearBase) or is_own_head:
            parent, dot, name = prefix.rpartition(".")
            parts = [parent + dot + part for part in self.packed_modules_mapping.get(name, [name])]
            if bits := self.claim("linear", prefix, parts):
                return Mxfp4MmLinearMethod(self.inventory, self.scheme.format.codes, prefix, bits)
            return None if is_own_head else UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts):
            names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
            experts = 0, layer.moe_config.num_logical_experts - 1
            if bits := self.claim("expert", prefix, [f"{prefix}.{i}.{name}" for name in names for i in experts]):
                return Mxfp4MmExpertsMethod(self.inventory, self.scheme.format.codes, layer, bits)
        return None

    def claim(self, kind: str, prefix: str, parts: Iterable[str]) -> int | None:
        """The activation bits of a layer that vLLM fuses from these parts of the checkpoint, or None if not MXFP4."""
        modes = {part: self.scheme.activation_bits(part) for part in parts}
        bits, *others = set(modes.values())
        if others:
            listed = ", ".join(f"{name} has {f'{n}-bit activations' if n else 'no MXFP4'}" for name, n in modes.items())
            raise refusal(f"vLLM runs {prefix} as one layer, but {listed}")
        if bits:
            check_engine()
            self.inventory.layers[kind, bits] += 1
        return bits


def check_engine() -> None:
    from vllm.config import get_current_vllm_config

    offload = get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise ValueError("mxfp4_mm cannot offload packed weights: drop --cpu-offload-gb and --offload-group-size")
