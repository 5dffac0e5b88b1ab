"""The inputs of a dense shape, its right answer, and how near to that a result must be."""

import functools
import importlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import mxfp4_mm
from mxfp4_mm.cli.activations import within_bound
from mxfp4_mm.cli.benchmark import humming
from mxfp4_mm.cli.benchmark.race import WrongResult, check_norm
from mxfp4_mm.cli.benchmark.yardsticks import fold_rows
from mxfp4_mm.cli.entry import input_for
from mxfp4_mm.leaderboard import reference
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES, TEST_SHAPES, Shape
from mxfp4_mm.leaderboard.task import input_t

OFFICIAL = TEST_SHAPES | RANKED_SHAPES
# Peers may sum partial results in bfloat16, so they get a bound on the whole error, not one on each element.
# Leaving A unquantized would be ten times over it.
PEER_TOLERANCE = 0.01
FP8_TOLERANCE = 0.04  # Against the product of A as it is given: the contenders scale it in different ways.


class Weight:
    """B, in the form that each contender needs."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.data = input_for(shape, device)
        self.plain = reference.plain_weights(self.data)
        self.humming_layers: dict[int, Any] = {}

    @cached_property
    def exact(self) -> torch.Tensor:
        return reference.dequantize(*self.plain)

    @cached_property
    def dense(self) -> torch.Tensor:
        return mxfp4_mm.dequantize(*self.plain).bfloat16()

    @cached_property
    def packed(self) -> mxfp4_mm.PackedWeight:
        return mxfp4_mm.pack(*self.plain)

    @cached_property
    def folded(self) -> tuple[torch.Tensor, torch.Tensor]:
        return fold_rows(self.dense, to_mxfp4=False)

    @cached_property
    def marlin_layer(self) -> Any:
        return importlib.import_module("mxfp4_mm.cli.benchmark.marlin").dense_layer(*self.plain)

    def humming_layer(self, activation_bits: int) -> Any:
        if activation_bits not in self.humming_layers:
            self.humming_layers[activation_bits] = humming.make_layer(*self.plain, None, activation_bits)
        return self.humming_layers[activation_bits]


latest_weight = functools.lru_cache(maxsize=1)(Weight)


@dataclass(frozen=True)
class Inputs:
    """The official shapes have the leaderboard's inputs. Others share one B for each N and K."""

    shape: Shape
    activation_bits: int
    arch: str
    device: str
    file: Path | None = None  # with a custom_kernel

    @cached_property
    def weight(self) -> Weight:
        return latest_weight(self.shape if self.shape in OFFICIAL else (0, *self.shape[1:]), self.device)

    @cached_property
    def a(self) -> torch.Tensor:
        if self.shape in OFFICIAL:
            return self.weight.data[0]
        (m, _, k), generator = self.shape, torch.Generator(self.device).manual_seed(1)
        return torch.randn(m, k, dtype=torch.bfloat16, device=self.device, generator=generator)

    @property
    def data(self) -> input_t:
        return self.a, *self.weight.data[1:]

    @cached_property
    def plain_product(self) -> torch.Tensor:
        return self.a.double() @ self.weight.exact.T

    @cached_property
    def expected(self) -> torch.Tensor:
        if self.activation_bits != 4:
            return self.plain_product
        return reference.dequantize(*reference.quantize(self.a)) @ self.weight.exact.T

    def check_peer(self, result: torch.Tensor) -> None:
        check_norm(result, self.expected, FP8_TOLERANCE if self.activation_bits == 8 else PEER_TOLERANCE)

    def check_unquantized(self, result: torch.Tensor) -> None:
        check_norm(result, self.plain_product, PEER_TOLERANCE)

    def check_ours(self, result: torch.Tensor) -> None:
        """The leaderboard's tolerance. Off its shapes, the bound that `linear` promises will also do."""
        if self.activation_bits == 8:
            return self.check_peer(result)
        if self.shape in OFFICIAL and self.activation_bits == 4:
            good, message = reference.compare(result, self.expected.bfloat16())
        else:
            good, message = within_bound(result, self.expected)
        if not good:
            raise WrongResult(message)
