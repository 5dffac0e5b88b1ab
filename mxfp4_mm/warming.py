"""warm_up: compile ahead of time what a model's layers can need."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import nn
from tqdm.auto import tqdm

from mxfp4_mm.layer import MXFP4Experts, MXFP4Linear
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, autocast_dtype
from mxfp4_mm.nn.experts_op import MAX_TOP_K
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.module import checked_size
from mxfp4_mm.runtime.compat import active_driver


def token_counts(max_tokens: int) -> list[int]:
    """Beyond the first rows a backend changes its plan only at a multiple of 8, so both sides of each will do.

    The largest comes first, so that the allocator's blocks for it serve the rest.
    """
    return [m for m in range(max_tokens, 0, -1) if m <= 256 or m % 8 < 2 or m == max_tokens]


def compile_linear(layer: MXFP4Linear, dtype: torch.dtype, m: int) -> None:
    n, k, bits, device = layer.out_features, layer.in_features, layer.activation_bits, layer.weight_scale.device
    aligned = True, None if layer.bias is None else layer.bias.dtype != dtype or layer.bias.data_ptr() % 16 == 0
    gemm.runner(torch.Size((m, k)), (k, 1), dtype, device, aligned, n, bits, None, active_driver())


def compile_experts(layer: MXFP4Experts, dtype: torch.dtype, top_k: int, m: int) -> None:
    """For each dtype of ids and weights that routers give. Nothing reads the tensors, so they stay uninitialised."""
    empty = functools.partial(torch.empty, device=layer._packed("down_proj_blocks").device)
    x = empty(m, layer.hidden_size, dtype=dtype)
    for ids in (torch.int32, torch.int64):
        for weights in (dtype, torch.float32):
            with torch.autocast(x.device.type, dtype):  # For the biases.
                calls = layer._calls(x, empty(m, top_k, dtype=ids), empty(m, top_k, dtype=weights))
            for operands in calls:
                gemm.experts(
                    operands, layer.intermediate_size, layer._kernel_gate(), layer.activation_bits, dry_run=True
                )


def checked_top_k(module: nn.Module, top_k: int | None) -> int:
    if top_k is None:
        top_k = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    if top_k is None:
        raise ValueError("module has experts and no config.num_experts_per_tok, so pass top_k")
    if not 1 <= checked_size("top_k", top_k) <= MAX_TOP_K:
        raise ValueError(f"top_k must be from 1 to {MAX_TOP_K}, got {top_k}")
    return int(top_k)


def warm_up(
    module: nn.Module,
    max_tokens: int,
    *,
    top_k: int | None = None,
    dtype: torch.dtype | None = None,
    progress: bool = True,
) -> None:
    """Compile and load every kernel that the module's MXFP4 layers need for calls of up to `max_tokens` rows."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not checked_size("max_tokens", max_tokens):
        raise ValueError("max_tokens must be positive, got 0")
    if dtype is not None and dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"dtype must be torch.bfloat16 or torch.float16, got {dtype!r}")
    jobs: dict[Hashable, Callable[[int], None]] = {}
    for name, layer in module.named_modules(prefix="module"):
        if not isinstance(layer, MXFP4Linear | MXFP4Experts):
            continue
        codes = layer._packed(layer._keys[0])
        if codes.is_meta:
            raise ValueError(f"{name} is on the meta device: load it onto the device where it will run first")
        x_dtype = dtype or autocast_dtype(codes) or layer._float_dtype()
        if x_dtype not in ACTIVATION_DTYPES:
            raise TypeError(f"{name} is {x_dtype}, so pass dtype, which is that of its input")
        kind = layer.extra_repr(), codes.device, x_dtype, *(getattr(layer, key) is None for key in layer._biases)
        if isinstance(layer, MXFP4Linear):
            jobs[kind] = functools.partial(compile_linear, layer, x_dtype)
        else:
            jobs[kind] = functools.partial(compile_experts, layer, x_dtype, checked_top_k(module, top_k))
    if not jobs:
        raise ValueError("module holds no MXFP4Linear and no MXFP4Experts")
    steps = [(job, m) for m in token_counts(max_tokens) for job in jobs.values()]
    with torch.no_grad():
        for job, m in tqdm(steps, "Compiling MXFP4 kernels", unit="shape", disable=not progress):
            job(m)
