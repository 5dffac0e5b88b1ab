"""What races on a dense shape, for each width of the activations."""

import functools
import importlib
from functools import partial

import torch

import mxfp4_mm
from mxfp4_mm.cli.benchmark import humming
from mxfp4_mm.cli.benchmark.dense import Inputs
from mxfp4_mm.cli.benchmark.race import Call, Contender
from mxfp4_mm.cli.benchmark.report import FLOOR, LINEAR, SUBMISSION
from mxfp4_mm.cli.benchmark.yardsticks import QUANTIZE_TILES, fold_rows, read_floor, round_to_mxfp4
from mxfp4_mm.cli.entry import cloned, load_entry

loaded_entry = functools.lru_cache(maxsize=1)(load_entry)


def submission(case: Inputs) -> list[Call]:
    return [partial(loaded_entry(case.file).custom_kernel, cloned(case.data))]


def linear(case: Inputs) -> list[Call]:
    return [partial(mxfp4_mm.linear, case.a, case.weight.packed, activation_bits=case.activation_bits)]


def quantizers(case: Inputs) -> list[Call]:
    overlap = case.arch.startswith("sm") and int(case.arch[2:]) >= 90
    return [partial(round_to_mxfp4, case.a, *tile, overlap) for tile in QUANTIZE_TILES]


def quantize_then_blas(case: Inputs) -> list[Call]:
    weight = case.weight.dense.T
    return [partial(lambda quantize: torch.mm(quantize(), weight), quantize) for quantize in quantizers(case)]


def quantize_then_humming(case: Inputs) -> list[Call]:
    return [humming.dense_call(case.weight.humming_layer(16), len(case.a), quantize) for quantize in quantizers(case)]


def humming_alone(case: Inputs) -> list[Call]:
    return [humming.dense_call(case.weight.humming_layer(case.activation_bits), len(case.a), lambda: case.a)]


def marlin(case: Inputs) -> list[Call]:
    return [partial(case.weight.marlin_layer, case.a)]


def fp8_blas(case: Inputs) -> list[Call]:
    """E4M3 by E4M3 with a scale for each row of both, and partial sums moved into float32 as it goes."""
    weight, weight_scales = (tensor.T for tensor in case.weight.folded)

    def call() -> torch.Tensor:
        rows, row_scales = fold_rows(case.a, to_mxfp4=case.activation_bits == 4)
        return torch._scaled_mm(rows, weight, row_scales, weight_scales, out_dtype=torch.bfloat16)

    return [call]


def aiter(case: Inputs) -> list[Call]:
    """The leaderboard's own reference."""
    multiply = importlib.import_module("aiter").gemm_a4w4
    quantize = importlib.import_module("aiter.ops.triton.quant").dynamic_mxfp4_quant
    shuffle = importlib.import_module("aiter.utility.fp4_utils").e8m0_shuffle
    a, _, _, b, b_scales = case.data

    def call() -> torch.Tensor:
        codes, scales = quantize(a)
        codes, scales = codes.view(b.dtype), shuffle(scales).view(b_scales.dtype)
        return multiply(codes, b, scales, b_scales, dtype=torch.bfloat16, bpreshuffle=True)

    return [call]


def blas_alone(case: Inputs) -> list[Call]:
    return [partial(torch.mm, case.a, case.weight.dense.T)]


class DenseCase(Inputs):
    graphed = False

    @property
    def subject(self) -> str:
        """The contender that the speedup is of."""
        return SUBMISSION if self.file else LINEAR

    @property
    def blas(self) -> str:
        return "cuBLAS" if self.arch.startswith("sm") else "hipBLAS"

    @property
    def peers(self) -> dict[str, Contender]:
        """Other ways to the same result."""
        fp8, plain = {f"FP8 {self.blas}": fp8_blas}, {f"bf16 {self.blas}": blas_alone}
        if self.arch.startswith("sm"):
            four_bit, weight_only = {"quantize + Humming": quantize_then_humming, **fp8}, {"Humming": humming_alone}
            plain = {"Marlin": marlin, **plain}
        else:
            four_bit, weight_only = {"aiter": aiter}, {}
        by_bits = {
            4: {f"quantize + {self.blas}": quantize_then_blas, **four_bit},
            8: weight_only | fp8,
            16: weight_only | plain,
        }
        return {name: Contender(calls, Inputs.check_peer) for name, calls in by_bits[self.activation_bits].items()}

    @property
    def contenders(self) -> dict[str, Contender]:
        """Ours, the peers, and points of reference that compute less."""
        return {
            **({SUBMISSION: Contender(submission, Inputs.check_ours)} if self.file else {}),
            LINEAR: Contender(linear, Inputs.check_ours),
            **self.peers,
            f"bf16 {self.blas}": Contender(blas_alone, Inputs.check_unquantized),
            FLOOR: read_floor(lambda case: (case.a, *case.data[3:])),
        }
