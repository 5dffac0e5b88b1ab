"""Reloads of gpt-oss. vLLM's loader for it finds parameters by their names, which the wrappers for LoRA change."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from mxfp4_mm.integrations.checkpoints import gpt_oss
from mxfp4_mm.integrations.vllm.inventory import Inventory
from mxfp4_mm.integrations.vllm.rotations import Tensors

STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_(blocks|scales|bias)")
IN_VLLM = {"gate_up": "w13", "down": "w2", "blocks": "weight", "scales": "weight_scale", "bias": "bias"}


def reloadable(inventory: Inventory, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """The wrappers come after the first load."""
    for key, tensor in tensors:
        if not inventory.is_loaded:
            yield key, tensor
        elif inventory.format != gpt_oss.FORMAT:
            check_not_layerwise(inventory, key)
            yield key, tensor
        else:
            yield from ((name, tensor) for name in (wrapped_names(inventory.lora, key) if inventory.lora else [key]))


def check_not_layerwise(inventory: Inventory, key: str) -> None:
    """vLLM writes Quark's experts past their loaders. A layerwise reload would lose them, and keep the old ones."""
    if inventory.format.method == "quark" and ".experts." in key and not inventory.reloads_directly:
        raise ValueError(f"vLLM cannot reload {key} layer by layer: start it with VLLM_RELOAD_MODE=direct")


def wrapped_names(lora: Any, key: str) -> list[str]:
    from vllm.lora.utils import is_in_target_modules

    def is_wrapped(name: str) -> bool:
        return is_in_target_modules(name, lora.target_modules, {"qkv_proj": ["q_proj", "k_proj", "v_proj"]})

    layer, _, last = key.rpartition(".")
    parent, _, name = layer.rpartition(".")
    if stack := STACK.fullmatch(key):
        wrapped = f"{layer}.base_layer.routed_experts.{IN_VLLM[stack[2]]}_{IN_VLLM[stack[3]]}"
        return [wrapped if is_wrapped(layer) else key]
    if name in ("q_proj", "k_proj", "v_proj"):
        return [f"{layer}.base_layer.{last}" if is_wrapped(f"{parent}.qkv_proj") else key]
    if name in ("o_proj", "router", "embed_tokens"):  # Of these, the loader skips the name that it does not have.
        return [key, f"{layer.replace('embed_tokens', 'embedding')}.base_layer.{last}"]
    return [key]
