"""warm_up: compile ahead of time what a model's layers can need."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from mxfp4_mm.layer import MXFP4Experts, MXFP4Linear
from mxfp4_mm.nn.activations import ACTIVATION_DTYPES, autocast_dtype
from mxfp4_mm.nn.compilers import Request, compiling
from mxfp4_mm.nn.experts_op import MAX_TOP_K
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.nn.module import checked_size
from mxfp4_mm.nn.rotation import rotation_runner, runs_apart
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.dispatch import Dispatcher, Site
from mxfp4_mm.runtime.program import tensor_types
from mxfp4_mm.runtime.schedule import Launch, Schedule
from mxfp4_mm.runtime.variants import TensorType, free_arguments, keyed

TOP_K_FIELDS = ("num_experts_per_tok", "moe_topk", "top_k_experts")
WARMED: set[Hashable] = set()  # variants that need no more compiling in this process

Job = Callable[[Dispatcher, int], None]  # prepares a layer's calls for a number of tokens


def token_counts(max_tokens: int) -> list[int]:
    """Both sides of each M at which a backend may change its plan. Above 512 there are 32 of those in a doubling."""
    steps = (step << shift for shift in range(3, max_tokens.bit_length()) for step in range(32, 64))
    counts = {*range(1, 257), *(m + more for m in steps for more in (0, 1)), max_tokens}
    return sorted((m for m in counts if m <= max_tokens), reverse=True)


def prepare_rotations(layer: MXFP4Linear | MXFP4Experts, dtype: torch.dtype, dispatcher: Dispatcher) -> None:
    """Those with a launch of their own. One variant serves any number of rows."""
    for rotation in map(layer._rotation, layer._rotations):
        if runs_apart(rotation):
            rotation_runner(dispatcher, rotation.shape, dtype, len(rotation), rotation.device)


def prepare_linear(layer: MXFP4Linear, dtype: torch.dtype, dispatcher: Dispatcher, m: int) -> None:
    prepare_rotations(layer, dtype, dispatcher)
    n, k, bits, device = layer.out_features, layer.in_features, layer.activation_bits, layer.weight_scale.device
    aligned = True, None if layer.bias is None else layer.bias.dtype != dtype or layer.bias.data_ptr() % 16 == 0
    block = 0 if layer.rotation is None or runs_apart(layer.rotation) else len(layer.rotation)
    dispatcher.runner(torch.Size((m, k)), (k, 1), dtype, device, aligned, n, bits, block, None, active_driver())


def experts_job(layer: MXFP4Experts, dtype: torch.dtype, top_k: int) -> Job:
    """For each dtype of ids and weights that routers give. Nothing reads the tensors, so one token stands for all."""
    empty = functools.partial(torch.empty, 1, device=layer._packed("down_proj_blocks").device)
    calls = []
    for ids, weights in itertools.product((torch.int32, torch.int64), (dtype, torch.float32)):
        x = empty(layer.hidden_size, dtype=dtype)
        with torch.no_grad(), torch.autocast(x.device.type, dtype):  # For the biases.
            calls += layer._calls(x, empty(top_k, dtype=ids), empty(top_k, dtype=weights))

    def prepare(dispatcher: Dispatcher, m: int) -> None:
        prepare_rotations(layer, dtype, dispatcher)
        for call, gate in calls:
            operands = call._replace(ids=call.ids.expand(m, top_k))
            dispatcher.experts(operands, layer.intermediate_size, gate, layer.activation_bits, dry_run=True)

    return prepare


class Survey:
    """Stands in for a dispatcher's Programs, and only notes which variants they would load."""

    def __init__(self) -> None:
        self.dispatcher = Dispatcher(gemm.backend_for, self.note)
        self.requests: dict[Hashable, Request] = {}

    def note(self, schedule: Schedule, operands: Mapping[str, TensorType], *others: Any) -> Any:
        shape, dtype, device, _ = others
        types = tensor_types(schedule, operands, shape, dtype)
        for step in schedule.steps:
            if isinstance(step, Launch):
                kinds, arguments = tuple(map(types.__getitem__, step.tensors)), step.arguments | free_arguments(step)
                if (key := (keyed(step.kernel), kinds, device, *sorted(arguments.items()))) not in self.requests:
                    site = self.dispatcher.site(device, active_driver())
                    variant = step.kernel, kinds, arguments
                    self.requests[key] = Request(compile_target(site), *variant, site.driver.launcher_cls)
        return self

    def resized(self, *_: object) -> None:
        return None

    def finds_more(self, job: Job, m: int) -> bool:
        before = len(self.requests)
        job(self.dispatcher, m)
        return len(self.requests) > before


def compile_target(site: Site) -> Any:
    with torch.cuda.device(site.device if site.guarded else -1):
        return site.driver.get_current_target()


def configured_top_k(config: Any) -> int | None:
    """The most experts that a token gets, by a model's config or by the text config within it."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else getattr(config, "text_config", None)
    count = next(filter(None, (getattr(each, field, None) for each in (config, text) for field in TOP_K_FIELDS)), None)
    return max(count) if isinstance(count, list | tuple) else count


def checked_top_k(module: nn.Module, top_k: int | None) -> int:
    if top_k is None:
        top_k = configured_top_k(getattr(module, "config", None))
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
    jobs = jobs_of(module, top_k, dtype)
    with compiling() as request:
        start_jobs(jobs, max_tokens, request, progress)()


def jobs_of(module: nn.Module, top_k: int | None = None, dtype: torch.dtype | None = None) -> list[Job]:
    """One for each kind of MXFP4 layer."""
    jobs: dict[Hashable, Job] = {}
    for name, layer in module.named_modules(prefix="module"):
        if not isinstance(layer, MXFP4Linear | MXFP4Experts):
            continue
        codes = layer._packed(layer._keys[0])
        if codes.is_meta:
            raise ValueError(f"{name} is on the meta device: load it onto the device where it will run first")
        if codes.is_cuda:  # Some plans call cuBLAS, which cannot start while a graph is captured.
            with torch.cuda.device(codes.device):
                torch.cuda.current_blas_handle()
        x_dtype = dtype or autocast_dtype(codes) or layer._float_dtype()
        if x_dtype not in ACTIVATION_DTYPES:
            raise TypeError(f"{name} is {x_dtype}, so pass dtype, which is that of its input")
        kind = layer.extra_repr(), codes.device, x_dtype, *(getattr(layer, key) is None for key in layer._biases)
        if isinstance(layer, MXFP4Linear):
            jobs[kind] = functools.partial(prepare_linear, layer, x_dtype)
        elif kind not in jobs:
            jobs[kind] = experts_job(layer, x_dtype, checked_top_k(module, top_k))
    if not jobs:
        raise ValueError("module holds no MXFP4Linear and no MXFP4Experts")
    return list(jobs.values())


def start_jobs(
    jobs: list[Job], max_tokens: int, request: Callable[[list[Request]], object], progress: bool
) -> Callable[[], None]:
    """Sets the helper to work. The result loads the kernels, and compiles those that the helper has not."""
    survey = Survey()
    steps = [(job, m) for m in token_counts(max_tokens) for job in jobs if survey.finds_more(job, m)]
    request([each for key, each in survey.requests.items() if key not in WARMED])

    def load() -> None:
        # The helpers have the tallest tiles first, which take longest.
        for job, m in tqdm(steps[::-1], "Compiling MXFP4 kernels", unit="plan", disable=not progress):
            job(gemm, m)
        WARMED.update(survey.requests)

    return load
