"""tools.bench_finetune, on its tiny model."""

import json

import pytest

from tools import bench_finetune


def test_every_contender_trains_the_same_model(tmp_path):
    assert not bench_finetune.main(["--tiny", "--length", "8", "--steps", "1", "--output", str(tmp_path / "out.json")])
    runs = json.loads((tmp_path / "out.json").read_text())["tiny"]
    ours, stock = runs[bench_finetune.OURS], [runs[experts] for experts in bench_finetune.STOCK]
    assert ours["losses"][-1] < ours["losses"][0]
    assert all(run["losses"] == pytest.approx(ours["losses"], rel=1e-3) for run in stock)
    assert runs["speedup"] == ours["tokens_per_second"] / max(run["tokens_per_second"] for run in stock)
