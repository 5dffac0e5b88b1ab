"""Layers of experts: three models' sizes, their routing, the right answer, and what races on them."""

import functools
import importlib
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

import mxfp4_mm
from mxfp4_mm.cli.benchmark import humming
from mxfp4_mm.cli.benchmark.race import Call, Contender, check_norm
from mxfp4_mm.cli.benchmark.report import EXPERTS, FLOOR
from mxfp4_mm.cli.benchmark.yardsticks import read_floor
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import ExpertOperands

TOKEN_COUNTS = (1, 4, 32, 128, 1024, 8192)
# The n-th expert is chosen in proportion to n ** -exponent.
ROUTINGS = {"even": 0.0, "skewed": 1.0}
# Of the norm. The answer for 8 bits leaves the activations as they are, and both GEMMs round theirs. For 4 bits it
# rounds them, but a value near a tie can go either way before the second GEMM.
TOLERANCES = {4: 0.08, 8: 0.08, 16: 0.015}


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gate: mxfp4_mm.SwiGLU
    has_bias: bool

    @property
    def weights_an_expert(self) -> int:
        return 3 * self.hidden * self.intermediate


MODELS = (
    Model("gpt-oss-20b", 32, 4, 2880, 2880, mxfp4_mm.SwiGLU.gpt_oss(), has_bias=True),
    Model("gpt-oss-120b", 128, 4, 2880, 2880, mxfp4_mm.SwiGLU.gpt_oss(), has_bias=True),
    Model("DeepSeek-V4-Flash", 256, 6, 4096, 2048, mxfp4_mm.SwiGLU(limit=10.0), has_bias=False),
)


class Projection(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None

    def apply(self, expert: int, x: torch.Tensor, to_mxfp4: bool) -> torch.Tensor:
        x = mxfp4_mm.dequantize(*mxfp4_mm.quantize(x)) if to_mxfp4 else x
        bias = None if self.bias is None else self.bias[expert].float()
        return torch.nn.functional.linear(x, mxfp4_mm.dequantize(self.codes[expert], self.scales[expert]), bias)


class Routing(NamedTuple):
    logits: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


class Layer:
    """Random weights and tokens. Fewer tokens are the first of the most, so one answer serves every count."""

    def __init__(self, model: Model, device: str) -> None:
        self.model, self.built = model, dict[Any, Any]()
        options: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        experts, hidden, intermediate = model.experts, model.hidden, model.intermediate
        self.x = torch.randn(max(TOKEN_COUNTS), hidden, dtype=torch.bfloat16, **options)
        self.noise = torch.rand(len(self.x), experts, **options)

        # Random codes have a root mean square near 3, so these scales keep the results near 1.
        scale, size = 127 - round(math.log2(3 * math.sqrt(hidden))), experts * model.weights_an_expert
        self.codes = torch.randint(-(2**31), 2**31, (size // 8,), dtype=torch.int32, **options).view(torch.uint8)
        self.scales = torch.randint(scale - 1, scale + 2, (size // 32,), dtype=torch.uint8, **options)
        parts = (tensor.tensor_split([len(tensor) // 3 * 2]) for tensor in (self.codes, self.scales))
        self.projections = [
            Projection(
                codes.view(experts, n, -1),
                scales.view(experts, n, -1),
                torch.randn(experts, n, dtype=torch.bfloat16, **options) if model.has_bias else None,
            )
            for n, codes, scales in zip((2 * intermediate, hidden), *parts, strict=True)
        ]

    def once(self, build: Any, *arguments: Any) -> Any:
        """build(self, *arguments), kept for as long as the layer."""
        if (build, arguments) not in self.built:
            self.built[build, arguments] = build(self, *arguments)
        return self.built[build, arguments]

    def route(self, routing: str) -> Routing:
        """Draws without replacement. The logits make a router choose the same experts, with the same weights."""
        popularity = torch.arange(1, self.model.experts + 1, device=self.x.device) ** -ROUTINGS[routing]
        ids = (self.noise.log() / popularity).topk(self.model.top_k).indices
        chosen = torch.linspace(1, -1, self.model.top_k, device=ids.device).bfloat16().expand_as(ids)
        logits = torch.full_like(self.noise, -30, dtype=torch.bfloat16).scatter_(1, ids, chosen)
        return Routing(logits, ids.int(), chosen.float().softmax(1))

    def answer(self, routing: str, to_mxfp4: bool) -> torch.Tensor:
        (gate_up, down), gate = self.projections, self.model.gate
        _, ids, weights = self.once(Layer.route, routing)
        total, limit = torch.zeros_like(self.x, dtype=torch.float32), gate.limit or math.inf
        for expert in range(self.model.experts):
            tokens, slots = torch.where(ids == expert)
            both = gate_up.apply(expert, self.x[tokens].float(), to_mxfp4)
            g, u = (both[:, 0::2], both[:, 1::2]) if gate.interleaved else both.chunk(2, dim=1)
            g, u = g.clamp(max=limit), u.clamp(-limit, limit)
            hidden = ((u + gate.offset) * g * torch.sigmoid(gate.alpha * g)).bfloat16().float()
            total[tokens] += weights[tokens, slots, None] * down.apply(expert, hidden, to_mxfp4)
        return total

    def ours(self, activation_bits: int) -> mxfp4_mm.MXFP4Experts:
        (*gate_up, gate_up_bias), (*down, down_bias) = self.projections
        tensors: list[Any] = [*gate_up, *down, gate_up_bias, down_bias]
        return mxfp4_mm.MXFP4Experts.from_packed(*tensors, gate=self.model.gate, activation_bits=activation_bits)

    def for_humming(self, activation_bits: int) -> list[Any]:
        return [humming.make_layer(*projection, activation_bits) for projection in self.projections]

    def for_marlin(self) -> Any:
        return importlib.import_module("mxfp4_mm.cli.benchmark.marlin").Experts(self.projections)

    def for_triton_kernels(self) -> Any:
        return importlib.import_module("mxfp4_mm.cli.benchmark.triton_kernels").Experts(self.projections)


latest_layer = functools.lru_cache(maxsize=1)(Layer)


def forget_layer() -> None:
    latest_layer.cache_clear()


@dataclass(frozen=True)
class ExpertsCase:
    model: Model
    tokens: int
    routing: str
    activation_bits: int
    arch: str
    device: str

    @property
    def graphed(self) -> bool:
        return self.device == "cuda"

    @property
    def layer(self) -> Layer:
        return latest_layer(self.model, self.device)

    @cached_property
    def x(self) -> torch.Tensor:
        return self.layer.x[: self.tokens]

    @cached_property
    def routes(self) -> Routing:
        return Routing(*(tensor[: self.tokens] for tensor in self.layer.once(Layer.route, self.routing)))

    def check(self, result: torch.Tensor) -> None:
        if result.ndim == 3:
            result = (result * self.routes.weights[:, :, None]).sum(1)
        answer = self.layer.once(Layer.answer, self.routing, self.activation_bits == 4)
        check_norm(result, answer[: self.tokens], TOLERANCES[self.activation_bits])

    def ours(self) -> list[Call]:
        return [partial(self.layer.once(Layer.ours, self.activation_bits), self.x, *self.routes[1:])]

    def compile_ours(self) -> None:
        """With stand-ins for the weights, which take no memory."""
        _, experts, top_k, hidden, intermediate, gate, has_bias = self.model

        def stand_in(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.empty(1, dtype=dtype, device=self.device).expand(shape)

        x = torch.empty(self.tokens, hidden, dtype=torch.bfloat16, device=self.device)
        tensors: list[Any] = [x, *(x.new_empty(self.tokens, top_k, dtype=kind) for kind in (torch.int32, torch.float))]
        for n, k in ((2 * intermediate, hidden), (hidden, intermediate)):
            tensors += [stand_in(torch.uint8, experts, n, width) for width in (k // 2, -(-k // 256) * 8)]
            tensors.append(stand_in(x.dtype, experts, n) if has_bias else None)
        constants = (gate.limit or math.inf, gate.alpha, gate.offset)
        gemm.experts(ExpertOperands(*tensors), intermediate, constants, self.activation_bits, dry_run=True)

    def humming(self) -> list[Call]:
        layers = self.layer.once(Layer.for_humming, self.activation_bits)
        return [humming.experts_call(layers, self.model.gate, self.x, self.routes.ids, TOKEN_COUNTS)]

    def triton_kernels(self) -> list[Call]:
        return [partial(self.layer.once(Layer.for_triton_kernels), self.x, self.routes.logits, self.model.top_k)]

    def marlin(self) -> list[Call]:
        return [self.layer.once(Layer.for_marlin).call(self.x, *self.routes[1:])]

    def least_read(self) -> tuple[torch.Tensor, ...]:
        """The tokens, and as many bytes of weights as the experts that they hit have."""
        size = len(self.routes.ids.unique()) * self.model.weights_an_expert
        return self.x, self.layer.codes[: size // 2], self.layer.scales[: size // 32]

    @property
    def peers(self) -> dict[str, Contender]:
        """None rounds activations to 4 bits. triton_kernels and Marlin are set up for gpt-oss's gate only."""
        peers = {}
        if self.arch.startswith("sm") and self.activation_bits != 4:
            peers["Humming"] = Contender(ExpertsCase.humming, ExpertsCase.check)
        if self.activation_bits == 16 and self.model.gate == mxfp4_mm.SwiGLU.gpt_oss():
            peers["triton_kernels"] = Contender(ExpertsCase.triton_kernels, ExpertsCase.check)
            if self.arch.startswith("sm"):
                peers["Marlin"] = Contender(ExpertsCase.marlin, ExpertsCase.check)
        return peers

    @property
    def contenders(self) -> dict[str, Contender]:
        ours = Contender(ExpertsCase.ours, ExpertsCase.check)
        return {EXPERTS: ours, **self.peers, FLOOR: read_floor(ExpertsCase.least_read)}
