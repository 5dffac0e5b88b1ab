"""Times `linear` on awkward but plausible data, over its time on normal data. Writes JSON."""

import argparse
import json
from collections.abc import Callable
from functools import partial

import torch

import mxfp4_mm
from mxfp4_mm.cli.machine import software_versions
from mxfp4_mm.cli.timing import device_times

ROWS, N, K = (8, 128, 1024), 4096, 4096
MODES = {
    "4 bits": (4, torch.bfloat16),
    "8 bits": (8, torch.bfloat16),
    "bfloat16": (16, torch.bfloat16),
    "float16": (16, torch.float16),
}
Change = Callable[[torch.Tensor], torch.Tensor]


def times_in(index: object, factor: float, x: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[index] *= factor  # type: ignore[index]
    return x


def last_quarter_nan(x: torch.Tensor) -> torch.Tensor:
    return times_in(slice(-len(x) // 4, None), torch.nan, x)


def scattered_scales(w: torch.Tensor) -> torch.Tensor:
    groups = w.view(N, -1, 32)
    powers = torch.randint(-14, 15, (*groups.shape[:2], 1), device=w.device)
    return (groups / groups.abs().amax(2, keepdim=True) * 2.0**powers / 16).view(N, K)


HEAD = slice(None), slice(128)
EVERY_OTHER_GROUP = slice(None), torch.arange(K) // 32 % 2 == 0


def large_with_zeros(zeros: object, w: torch.Tensor) -> torch.Tensor:
    return times_in(zeros, 0.0, w * 2**13)


# What is done to normal activations, and what to normal weights.
CASES: dict[str, tuple[Change, Change]] = {
    "normal": (torch.clone, torch.clone),
    "A quarter of the rows NaN": (last_quarter_nan, torch.clone),
    "A head of the weights times 1e-6": (torch.clone, partial(times_in, HEAD, 1e-6)),
    "A head of the weights zero": (torch.clone, partial(times_in, HEAD, 0.0)),
    "The same, among weights above 128": (torch.clone, partial(large_with_zeros, HEAD)),
    "Half of the groups zero, among such weights": (torch.clone, partial(large_with_zeros, EVERY_OTHER_GROUP)),
    "One group of the weights times 1e-6": (torch.clone, partial(times_in, (5, slice(32, 64)), 1e-6)),
    "Scales scattered over 28 powers of two": (torch.clone, scattered_scales),
    "A head of the weights times 1e-20": (torch.clone, partial(times_in, HEAD, 1e-20)),
    "A head of the weights times 1e-35": (torch.clone, partial(times_in, HEAD, 1e-35)),
    "relu(x - 2)^2": (lambda x: (x - 2).relu().square(), torch.clone),
    "softmax(12 x)": (lambda x: (12 * x).softmax(1), torch.clone),
}


def measure(m: int, bits: int, dtype: torch.dtype, repeats: int) -> dict[str, float]:
    torch.manual_seed(0)
    x, w = torch.randn(m, K, device="cuda"), torch.randn(N, K, device="cuda") / 50
    calls = {
        name: partial(
            mxfp4_mm.linear, of_x(x).to(dtype), mxfp4_mm.pack(*mxfp4_mm.quantize(of_w(w))), activation_bits=bits
        )
        for name, (of_x, of_w) in CASES.items()
    }
    return {name: round(time, 2) for name, time in device_times(calls, repeats).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    repeats = parser.parse_args().repeats
    rows = [{"mode": mode, "m": m, "us": measure(m, *MODES[mode], repeats)} for mode in MODES for m in ROWS]
    report = {"device": torch.cuda.get_device_name(), "versions": software_versions(), "n": N, "k": K, "rows": rows}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
