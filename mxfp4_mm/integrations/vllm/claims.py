"""The part of a quantization config that gives each MXFP4 layer our method, and leaves the others to its base class."""

import functools
from typing import TYPE_CHECKING, Any

from mxfp4_mm.integrations.checkpoints.scheme import FP8, MXFP4, Storage, refusal
from mxfp4_mm.integrations.vllm.checkpoint import Checkpoint, is_mixed

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig as Base
else:
    Base = object


class Claims(Base):
    """vLLM imports this module at every start, so its layers and our methods are imported only where they are used."""

    checkpoint: Checkpoint

    @classmethod
    def get_min_capability(cls) -> int:
        return 80  # The portable kernel multiplies in bfloat16.

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.checkpoint.model, self.checkpoint.hf_config = model_name, hf_config
        self.checkpoint.read()  # A refusal comes before any worker starts.
        if not self.checkpoint.scheme.rotations:  # Quark's would refuse learned ones, which only our layers apply.
            super().maybe_update_config(model_name, hf_config=hf_config, revision=revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.checkpoint.follow(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    @functools.cached_property
    def inventory(self) -> Any:
        from mxfp4_mm.integrations.vllm.inventory import Inventory

        return Inventory(self.checkpoint)

    def get_checkpoint_weight_mapper(self) -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        from mxfp4_mm.integrations.vllm.gpt_oss import reloadable

        transforms = [self.inventory.rotations.taken_out] if self.checkpoint.scheme.rotations else []
        if getattr(self.checkpoint.hf_config, "model_type", None) == "gpt_oss":
            transforms.append(functools.partial(reloadable, self.inventory))
        return super().get_checkpoint_weight_mapper() | WeightsMapper(
            weights_transforms=transforms,
            orig_to_new_regex=self.checkpoint.tensor_renames(),
            orig_to_new_suffix={f".{name}": None for name in self.checkpoint.unused_tensors()},
        )

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        if isinstance(layer, LinearBase):
            return self.linear_method(layer, prefix)
        if isinstance(layer, ParallelLMHead):
            return self.head_method(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self.experts_method(layer, prefix)
        return super().get_quant_method(layer, prefix) if is_mixed(self.checkpoint.scheme) else None

    def linear_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        from mxfp4_mm.integrations.vllm.linear import Mxfp4MmLinearMethod, RotationFoldingMethod

        parent, dot, name = prefix.rpartition(".")
        parts = [parent + dot + part for part in self.packed_modules_mapping.get(name, [name])]
        storage = self.common_storage(prefix, parts)
        rotation = self.inventory.rotations.of_linear(parts, layer.input_size, storage)
        if isinstance(storage, MXFP4):
            return Mxfp4MmLinearMethod(self.inventory, prefix, parts, storage.activation_bits, rotation)
        if isinstance(storage, FP8):
            return super().get_quant_method(layer, prefix)
        return UnquantizedLinearMethod() if rotation is None else RotationFoldingMethod(prefix, rotation)

    def head_method(self, layer: Any, prefix: str) -> Any:
        from mxfp4_mm.integrations.vllm.linear import Mxfp4MmLinearMethod

        storage = self.checkpoint.head_storage(prefix, self.inventory.revision)
        if not isinstance(storage, MXFP4):  # If it is rotated, it is refused with the other layers that were left.
            return None if storage is None else super().get_quant_method(layer, prefix)
        rotation = self.inventory.rotations.of_linear([prefix], layer.input_size, storage)
        return Mxfp4MmLinearMethod(self.inventory, prefix, [prefix], storage.activation_bits, rotation)

    def experts_method(self, layer: Any, prefix: str) -> Any:
        from mxfp4_mm.integrations.vllm.experts import Mxfp4MmExpertsMethod

        names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
        experts = 0, layer.moe_config.num_logical_experts - 1
        storage = self.common_storage(prefix, [f"{prefix}.{i}.{name}" for name in names for i in experts])
        rotations = self.inventory.rotations.of_experts(layer, prefix, storage)
        if isinstance(storage, MXFP4):
            return Mxfp4MmExpertsMethod(self.inventory, layer, storage.activation_bits, rotations)
        return None if storage is None else super().get_quant_method(layer, prefix)

    def common_storage(self, prefix: str, parts: list[str]) -> Storage | None:
        """Of a layer that vLLM fuses from these parts of the checkpoint. Where none is MXFP4, vLLM judges them."""
        stored = {part: self.checkpoint.storage(part) for part in parts}
        kinds = set(stored.values())
        if len(kinds) > 1 and any(isinstance(kind, MXFP4) for kind in kinds):
            listed = ", ".join(f"{name} has {described(kind)}" for name, kind in stored.items())
            raise refusal(f"vLLM runs {prefix} as one layer, but {listed}")
        return next(filter(None, kinds), None)


def described(storage: Storage | None) -> str:
    return f"{storage.activation_bits}-bit activations" if isinstance(storage, MXFP4) else "no MXFP4"
