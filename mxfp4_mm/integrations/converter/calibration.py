"""Our recipe for llm-compressor: smoothing, a Hadamard rotation, then GPTQ. docs/api.md has its measurements."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import LoggerConfig, configure_logger, oneshot
from llmcompressor.modeling.moe.context import moe_calibration_context
from llmcompressor.modeling.moe.linearize import get_linearized_moes, linearize_moe
from llmcompressor.modeling.offset_norm import norm_calibration_context
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform import QuIPModifier
from torch import nn
from torch.utils.data import DataLoader
from transformers.core_model_loading import revert_weight_conversion

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.converter.channels import smoothable
from mxfp4_mm.integrations.converter.smoothing import SmoothingModifier
from mxfp4_mm.integrations.converter.source import Source
from mxfp4_mm.integrations.layers import is_conv1d

PROBE_TOKENS, SMOOTHING_SEQUENCES = 16, 16
DAMPING = 0.05


def any_of(names: Iterable[str]) -> str:
    """One pattern, as llm-compressor would try each name of a list on every module."""
    return f"re:({'|'.join(map(re.escape, names))})$"


@torch.no_grad()
def calibrate(
    source: Source, chosen: list[str], sequences: torch.Tensor, tokenizer: Any, bits: int, rotate: bool
) -> dict[str, torch.Tensor]:
    """The tensors of a 16-bit checkpoint in which the chosen layers' weights are MXFP4 values."""
    configure_logger(LoggerConfig(console_log_level="ERROR"))
    model, skeleton = source.load(), source.skeleton()
    keys = [*dict(model.named_parameters()), *dict(model.named_buffers()).keys() & model.state_dict().keys()]
    transposed = [name for name, module in model.named_modules() if is_conv1d(module)]
    for name in transposed:
        model.set_submodule(name, as_linear(model.get_submodule(name)))
    linearize_moe(model)
    parts = (part for name in chosen for part in model.get_submodule(name).named_modules(prefix=name))
    layers = [name for name, module in parts if isinstance(module, nn.Linear)]

    with norm_calibration_context(model), moe_calibration_context():
        # Smoothing down_proj's inputs took 5% off the KL divergence with 4-bit activations, and added 5% with more.
        readers = smoothable(model, set(layers), sequences[:1, :PROBE_TOKENS], across_gates=bits == 4)
    if readers:
        run(model, tokenizer, sequences[:SMOOTHING_SEQUENCES], [SmoothingModifier(readers=readers, squares={})])
    run(model, tokenizer, sequences, [rotation(layers), gptq(layers)] if rotate else [gptq(layers)])

    for name in [name for name, _ in get_linearized_moes(model)]:
        experts, stack = model.get_submodule(name), skeleton.get_submodule(name).to_empty(device="cpu")
        stack.is_transposed, stack.has_bias = experts.is_transposed, experts.has_bias  # Llama 4's do not say.
        for index in range(experts.num_experts):
            experts[index].copy_to_experts_module(stack, index)
        model.set_submodule(name, stack)
    state = model.state_dict()
    state |= {f"{name}.weight": state[f"{name}.weight"].T for name in transposed}
    return revert_weight_conversion(model, {key: state[key].cpu() for key in keys})


def as_linear(conv: Any) -> nn.Linear:
    """llm-compressor rotates no Conv1D."""
    linear = nn.Linear(conv.nx, conv.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(conv.weight.T.contiguous(), requires_grad=False), conv.bias
    return linear


def run(model: Any, tokenizer: Any, sequences: torch.Tensor, recipe: list[Any]) -> None:
    """llm-compressor moves one block at a time to the GPU, if there is one."""
    samples: Any = [{"input_ids": row} for row in sequences]
    oneshot(model, processor=tokenizer, dataset=DataLoader(samples), recipe=recipe, propagate_error=False)


def rotation(layers: list[str]) -> Any:
    options = {"transform_type": "hadamard", "transform_block_size": GROUP_SIZE, "precision": torch.float32}
    return QuIPModifier(rotations=["v"], targets=[any_of(layers)], ignore=[], **options)


def gptq(layers: list[str]) -> Any:
    """It rounds no activations while it calibrates, so one preset serves every mode."""
    scheme = preset_name_to_scheme("MXFP4A16", [any_of(layers)])
    # A group's scale is halved where that lowers the squared error, weighted by the inputs' squares.
    scheme.weights.observer, scheme.weights.observer_kwargs = "imatrix_mse", {"norm": 2.0, "maxshrink": 0.55}
    return GPTQModifier(config_groups={"weights": scheme}, dampening_frac=DAMPING)
