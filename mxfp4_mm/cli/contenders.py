"""What the benchmark races. Each function prepares a call, and raises if it cannot or if the result is wrong."""

import importlib
from collections.abc import Callable
from functools import cached_property, partial
from types import ModuleType

import torch

from mxfp4_mm.cli.entry import cloned
from mxfp4_mm.cli.timing import Call, fastest
from mxfp4_mm.cli.yardsticks import QUANTIZE_TILES, READ_EVICTIONS, READ_TILES, read_all, round_to_mxfp4
from mxfp4_mm.leaderboard import reference
from mxfp4_mm.leaderboard.task import input_t

# Peers may sum partial results in bfloat16, so they get a bound on the whole error, not the leaderboard's on each
# element. Leaving A unquantized would be ten times over it.
PEER_TOLERANCE = 0.01


class WrongResult(Exception):
    pass


class Case:
    """One shape's inputs, and what several contenders need of them."""

    def __init__(self, data: input_t, arch: str) -> None:
        self.data, self.a, self.arch = data, data[0], arch
        self.expected = reference.ref_kernel(data)

    @cached_property
    def dense_weight(self) -> torch.Tensor:
        return reference.dequantize(*reference.plain_weights(self.data)).to(torch.bfloat16)

    @cached_property
    def quantize(self) -> Callable[[], torch.Tensor]:
        overlap = self.arch.startswith("sm") and int(self.arch[2:]) >= 90
        return fastest([partial(round_to_mxfp4, self.a, *tile, overlap) for tile in QUANTIZE_TILES])


def verified(call: Callable[[], torch.Tensor], expected: torch.Tensor) -> Call:
    output = call()
    if output.shape != expected.shape:
        raise WrongResult(f"expected shape {list(expected.shape)}, got {list(output.shape)}")
    error = float((output.float() - expected.float()).norm() / expected.float().norm())
    if not error <= PEER_TOLERANCE:
        raise WrongResult(f"the relative error is {error:.2g}")
    return call


def submission(entry: ModuleType, case: Case) -> Call:
    call = partial(entry.custom_kernel, cloned(case.data))
    for _ in range(2):  # The first call compiles, and may take another path than those that are timed.
        good, message = reference.compare(call(), case.expected)
        if not good:
            raise WrongResult(message)
    return call


def quantize_then_blas(case: Case) -> Call:
    quantize, weight = case.quantize, case.dense_weight.T
    return verified(lambda: torch.mm(quantize(), weight), case.expected)


def quantize_then_humming(case: Case) -> Call:
    codes, scales = reference.plain_weights(case.data)
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=codes.shape[0],
        shape_k=2 * codes.shape[1],
        weight_config={"quant_method": "mxfp4"},
        torch_dtype=torch.bfloat16,
        pad_n_to_multiple=128,
    )
    layer.to(codes.device).load_from_tensors({"weight": codes, "weight_scale": scales})
    layer.transform()
    quantize = case.quantize
    return verified(lambda: layer(quantize()), case.expected)


def aiter(case: Case) -> Call:
    """The leaderboard's own reference."""
    multiply = importlib.import_module("aiter").gemm_a4w4
    quantize = importlib.import_module("aiter.ops.triton.quant").dynamic_mxfp4_quant
    shuffle = importlib.import_module("aiter.utility.fp4_utils").e8m0_shuffle
    a, _, _, b, b_scales = case.data

    def call() -> torch.Tensor:
        codes, scales = quantize(a)
        codes, scales = codes.view(b.dtype), shuffle(scales).view(b_scales.dtype)
        return multiply(codes, b, scales, b_scales, dtype=torch.bfloat16, bpreshuffle=True)

    return verified(call, case.expected)


def blas_alone(case: Case) -> Call:
    weight = case.dense_weight.T
    return verified(partial(torch.mm, case.a, weight), case.a.double() @ weight.double())


def read_floor(case: Case) -> Call:
    words = [tensor.view(torch.uint8).view(torch.int32) for tensor in (case.a, *case.data[3:])]
    call = fastest([partial(read_all, words, *tile, hint) for tile in READ_TILES for hint in READ_EVICTIONS])
    if (int(call().sum()) - sum(int(tensor.sum()) for tensor in words)) % 2**32:
        raise WrongResult("the sum of the words that it read is not the sum of the inputs")
    return call


def peers(arch: str) -> dict[str, Callable[[Case], Call]]:
    """Other ways to the same result."""
    if arch.startswith("sm"):
        return {"quantize + cuBLAS": quantize_then_blas, "quantize + Humming": quantize_then_humming}
    return {"quantize + hipBLAS": quantize_then_blas, "aiter": aiter}


def lighter_work(arch: str) -> dict[str, Callable[[Case], Call]]:
    """Points of reference that compute less."""
    return {"bf16 cuBLAS" if arch.startswith("sm") else "bf16 hipBLAS": blas_alone, "read floor": read_floor}
