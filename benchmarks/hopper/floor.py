"""Times gpt-oss-20b's layer of experts with 16-bit activations, over the time of only reading them. Writes JSON."""

import json

import torch

from mxfp4_mm.cli.benchmark.experts import MODELS, ROUTINGS, ExpertsCase
from mxfp4_mm.cli.benchmark.race import prepare
from mxfp4_mm.cli.benchmark.report import EXPERTS, FLOOR
from mxfp4_mm.cli.machine import software_versions
from mxfp4_mm.cli.timing import device_times

TOKENS, REPEATS = (4, 8, 16, 32, 64, 128), 15


def measure(tokens: int, routing: str) -> dict[str, object]:
    case = ExpertsCase(MODELS[0], tokens, routing, 16, "sm90", "cuda")
    times = device_times({name: prepare(case, case.contenders[name]) for name in (EXPERTS, FLOOR)}, REPEATS)
    us = {name: round(time, 2) for name, time in times.items()}
    return {"tokens": tokens, "routing": routing, "us": us, "ratio": round(times[EXPERTS] / times[FLOOR], 3)}


if __name__ == "__main__":
    rows = [measure(tokens, routing) for routing in ROUTINGS for tokens in TOKENS]
    print(json.dumps({"device": torch.cuda.get_device_name(), "versions": software_versions(), "rows": rows}, indent=1))
