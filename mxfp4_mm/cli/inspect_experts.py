"""The layers of experts that `inspect` estimates, their routing, and the least time that reading them takes."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import mxfp4_mm
from mxfp4_mm.cli import options
from mxfp4_mm.cli.benchmark.experts import MODELS, ROUTINGS, Model
from mxfp4_mm.emulator.timing.machine import CYCLES_PER_US, MI355X

BYTES_A_WEIGHT = 1 / 2 + 1 / 32  # Its code, and its share of a scale.
MAX_TOKENS = 8192


class Layer(NamedTuple):
    model: Model
    tokens: tuple[int, ...]
    activation_bits: tuple[int, ...]
    shared_experts: int = 0  # The last experts, which every token chooses.


def _moe_mxfp4(experts: int, intermediate: int) -> Layer:
    """GPU MODE's `moe-mxfp4` problem: one GPU's part of DeepSeek-R1."""
    model = Model(f"moe-mxfp4-{experts}", experts, 9, 7168, intermediate, mxfp4_mm.SwiGLU(), has_bias=False)
    return Layer(model, (16, 128, 512), (4,), shared_experts=1)


_LAYERS = [*(Layer(model, (1, 16, 128), (16, 8)) for model in MODELS), _moe_mxfp4(257, 256), _moe_mxfp4(33, 512)]
LAYERS = {layer.model.name: layer for layer in _LAYERS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("experts", "each of these implies --set experts, and may be repeated")
    group.add_argument("--layer", action="append", choices=LAYERS, help="(default: all)")
    group.add_argument("--tokens", action="append", type=options.parse_count, help="(default: three for each layer)")
    group.add_argument("--routing", action="append", choices=ROUTINGS, help="(default: even)")


class Case(NamedTuple):
    layer: Layer
    tokens: int
    routing: str
    activation_bits: int

    def ids(self) -> torch.Tensor:
        """Drawn without replacement, as `bench` draws them."""
        model, shared = self.layer.model, self.layer.shared_experts
        popularity = torch.arange(1, model.experts + 1) ** -ROUTINGS[self.routing]
        keys = torch.rand(self.tokens, model.experts, generator=torch.Generator().manual_seed(0)).log() / popularity
        keys[:, model.experts - shared :] = 1
        return keys.topk(model.top_k).indices.flip(1).int()

    def call(self) -> Callable[[], object]:
        """On zeros, which the emulator runs far faster than other values, and through the same instructions."""
        model = self.layer.model
        sizes = model.experts, model.hidden, model.intermediate
        experts = mxfp4_mm.MXFP4Experts(*sizes, model.has_bias, gate=model.gate, activation_bits=self.activation_bits)
        x = torch.zeros(self.tokens, model.hidden, dtype=torch.bfloat16)
        return partial(experts, x, self.ids(), torch.ones(self.tokens, model.top_k))

    def description(self) -> dict[str, Any]:
        chosen = len(self.ids().unique())
        cycles = chosen * self.layer.model.weights_an_expert * BYTES_A_WEIGHT / MI355X.memory_rate
        return {
            "layer": self.layer.model.name,
            "tokens": self.tokens,
            "routing": self.routing,
            "activation_bits": self.activation_bits,
            "experts_chosen": chosen,
            "floor_us": MI355X.call_us + cycles / CYCLES_PER_US,
        }


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    if not ("experts" in (args.sets or ()) or args.layer or args.tokens or args.routing):
        return []
    if max(args.tokens or [0]) > MAX_TOKENS:
        raise options.UsageError(f"--tokens must be at most {MAX_TOKENS}, got {max(args.tokens)}")
    cases = (
        Case(layer, tokens, routing, bits)
        for layer in (LAYERS[name] for name in args.layer or LAYERS)
        for bits in ([args.activation_bits] if args.activation_bits else layer.activation_bits)
        for routing in args.routing or ["even"]
        for tokens in args.tokens or layer.tokens
    )
    return list(dict.fromkeys(cases))
