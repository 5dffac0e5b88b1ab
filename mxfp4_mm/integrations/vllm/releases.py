"""We extend vLLM's internal classes. On a release that we have not tested, we look for what we use, and go on."""

import importlib
import inspect
import pkgutil

import vllm
from vllm.logger import init_logger

logger = init_logger("vllm.mxfp4_mm")

TESTED = "0.35", "0.36"
LAYERS = "vllm.model_executor.layers"
# Importing our modules checks the names that they import. These are the members that they read or override.
MEMBERS = {
    f"{LAYERS}.quantization.base_config:QuantizationConfig": """
        from_config override_quantization_method maybe_update_config apply_vllm_mapper get_quant_method
        get_checkpoint_weight_mapper""",
    f"{LAYERS}.linear:LinearMethodBase": "create_weights process_weights_after_loading apply",
    f"{LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase": """
        maybe_roundup_sizes create_weights process_weights_after_loading apply is_monolithic apply_monolithic""",
    f"{LAYERS}.fused_moe:RoutedExperts": "expert_map weight_loader",
    f"{LAYERS}.fused_moe.config:FusedMoEConfig": """
        activation swiglu_limit swiglu_alpha swiglu_beta has_bias hidden_dim intermediate_size num_logical_experts
        intermediate_size_per_partition tp_shard_with_padding moe_backend moe_parallel_config dp_size pcp_size
        is_sequence_parallel tp_rank routing_method require_decomposed_backend has_hash_routing""",
    f"{LAYERS}.fused_moe.config:FusedMoEParallelConfig": """
        enable_eplb all2all_backend use_all2all_kernels use_ag_rs_all2all_kernels""",
    f"{LAYERS}.fused_moe.experts.lora_experts_mixin:LoRAExpertsMixin": "apply_w13_lora apply_w2_lora _lora_context",
    "vllm.model_executor.models.utils:WeightsMapper": """
        apply_list weights_transforms orig_to_new_regex orig_to_new_substr orig_to_new_prefix orig_to_new_suffix""",
    "vllm.config.aux_output:AuxOutputConfig": "enable_return_routed_experts",
    "vllm.lora.utils": "is_in_target_modules",
    "vllm.transformers_utils.config": "get_safetensors_params_metadata",
}
MODULES = "config", "mixed", "linear", "experts", "lora"


def missing_interface() -> str | None:
    try:
        modules = [importlib.import_module(f"{__package__}.{name}") for name in MODULES]
        owners = {path: pkgutil.resolve_name(path) for path in MEMBERS}
    except (ImportError, AttributeError, ValueError) as error:
        return str(error)
    for path, owner in owners.items():
        if lacking := set(MEMBERS[path].split()) - {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}:
            return f"{path} has no {min(lacking)}"
    for module in modules:
        for name, ours in inspect.getmembers(module, inspect.isabstract):
            if ours.__module__ == module.__name__:
                return f"it requires {min(ours.__abstractmethods__)} of our {name}"
    return None


def check_release() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) in TESTED:
        return
    tested = f"mxfp4_mm was tested with vLLM {' and '.join(TESTED)}"
    if cause := missing_interface():
        raise ValueError(f"{tested}, and cannot run in {vllm.__version__}: {cause}. Install 'vllm=={TESTED[-1]}.*'")
    logger.warning_once("%s. %s has the interfaces that it uses, so it goes on", tested, vllm.__version__)
