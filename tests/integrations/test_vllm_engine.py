"""The plugin in vLLM's whole engine, on the CPU: generating, reloading, LoRA, the server and the benchmark."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run .ci/vllm", allow_module_level=True)


import httpx
import peft
import torch
from tiny_models import CHECKPOINTS, retrained, twin
from vllm_models import ENGINE, ENGINE_ENVIRONMENT, TOKENS, TOLERANCE

from tools import bench_vllm

BITS = {"gpt-oss": 16, "quark-w4a4-moe": 4, "compressed-tensors-w4a16": 16}


def generated(folder, *engines):
    (folder / "engines.json").write_text(json.dumps(engines, default=str))
    script = Path(__file__).with_name("vllm_engine.py")
    subprocess.run([sys.executable, script, folder], env=ENGINE_ENVIRONMENT, check=True, timeout=1800)
    return json.loads((folder / "generated.json").read_text())


@torch.no_grad()
def distance(stock, prompt, tokens, reported):
    """Of the chosen tokens from stock's best, and of their log probabilities from stock's, in units of their spread."""
    expected = stock(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    worst = max((expected.amax(-1) - chosen).max(), (torch.tensor(reported) - chosen).abs().max())
    return float(worst / expected.std())


def test_the_engine_generates_what_stock_transformers_would_before_and_after_a_reload(tmp_path):
    later = {name: retrained(CHECKPOINTS / name, tmp_path / f"later-{name}") for name in BITS}
    results = generated(tmp_path, *((CHECKPOINTS / name, {}, [{}, {"reload": later[name]}]) for name in BITS))
    for (name, bits), (before, after) in zip(BITS.items(), results, strict=True):
        assert before != after
        for folder, requests in ((CHECKPOINTS / name, before), (later[name], after)):
            stock = twin(folder, tmp_path / f"twin-{folder.name}", bits)
            assert max(distance(stock, *request) for request in requests) <= 4 * TOLERANCE[bits]


def adapted(checkpoint, folder, experts=False):
    """The stock model with random adapters on attention or on the experts, which PEFT saves in the folder."""
    stock = twin(checkpoint, folder.with_suffix(".twin"), 16)
    for module in stock.modules():  # The twin's own rounding would bypass PEFT.
        for name in ("forward", "_apply_gate"):
            vars(module).pop(name, None)
    torch.manual_seed(0)
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    targets = (
        {"target_modules": [], "target_parameters": stacks} if experts else {"target_modules": ["v_proj", "o_proj"]}
    )
    model = peft.get_peft_model(stock.float(), peft.LoraConfig(r=8, lora_alpha=16, **targets))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.15)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ["gpt-oss", "quark-w4a4-moe"])
def test_adapters_for_linear_layers_and_for_experts_are_applied(name, tmp_path):
    folders = tmp_path / "linear", tmp_path / "experts"
    linear, experts = (adapted(CHECKPOINTS / name, folder, folder.name == "experts") for folder in folders)
    base = twin(CHECKPOINTS / name, tmp_path / "base", 16)
    arguments = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "hf_overrides": {"activation_bits": 16}}
    arguments["dtype"] = "float16"  # Triton's interpreter has no bfloat16.
    steps = [{"adapters": folders}, {"adapters": [folders[1], None]}]
    engines, expected = [(CHECKPOINTS / name, arguments, steps)], [linear, experts, experts, base]
    if name == "gpt-oss":
        steps = [{"adapters": [folders[0], None]}]
        engines.append((CHECKPOINTS / name, arguments | {"lora_target_modules": ["v_proj", "o_proj"]}, steps))
        expected += [linear, base]
    else:
        arguments["enable_mixed_moe_lora_format"] = True  # PEFT adapts transformers' stacks of experts.
        steps[1]["reload"] = CHECKPOINTS / name
    requests = [request for engine in generated(tmp_path, *engines) for step in engine for request in step]
    for stock, request in zip(expected, requests, strict=True):
        assert distance(stock, *request) <= 4 * TOLERANCE[16]
        assert stock is base or distance(base, *request) > 16 * TOLERANCE[16]


def test_vllm_serve_answers_a_request(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", CHECKPOINTS / "gpt-oss", "--host", "127.0.0.1"]
    for key, value in (ENGINE | {"port": port}).items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += [f"--{key.replace('_', '-')}", *([] if value is True else [text])]
    server = subprocess.Popen(command, env=ENGINE_ENVIRONMENT, start_new_session=True)
    request = {"prompt": TOKENS.tolist(), "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    request |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            for _ in range(600):
                assert server.poll() is None
                try:
                    client.get("/health").raise_for_status()
                    break
                except httpx.ConnectError:
                    time.sleep(1)
            [choice] = client.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    stock = twin(CHECKPOINTS / "gpt-oss", tmp_path / "twin", 16)
    tokens, reported = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert len(tokens) == 4 and distance(stock, TOKENS.tolist(), tokens, reported) <= 4 * TOLERANCE[16]


def test_the_benchmark_times_our_engine_and_reports_a_backend_that_cannot_run():
    engine = {key: value for key, value in ENGINE.items() if key not in ("quantization", "max_model_len")}
    command = [sys.executable, "-m", "tools.bench_vllm", "--model", "tiny", "--contenders", "ours", "marlin"]
    command += ["--batches", "1", "3", "--context", "4", "--steps", "2", "--prompts", "2", "--prompt", "8"]
    command += ["--engine-args", json.dumps(engine)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=ENGINE_ENVIRONMENT, stdout=subprocess.PIPE)
    report = json.loads(run.stdout)
    assert list(report["ours"]) == ["load", "decode 1", "decode 3", "prefill", "serving"]
    assert report["ours"]["load"]["model_seconds"] < report["ours"]["load"]["engine_seconds"]
    assert run.returncode == 1 and "marlin" in report["marlin"]["failed"]["error"].lower()
    assert report["summary"] == {"left_out": ["triton_kernels", "humming", "marlin"]}


def test_the_benchmark_compares_each_stage_with_its_best_rival():
    def stages(seconds, *rates):
        names = "decode 1", "decode 32", "prefill"
        timed = {name: {"tokens_per_second": rate} for name, rate in zip(names, rates, strict=False)}
        return {"load": {"model_seconds": seconds}, **timed}

    results = {"ours": stages(12, 8, 9, 6), "marlin": stages(5, 2, 1, 4), "humming": stages(7, 1, 9)}
    assert bench_vllm.summarize(results) == {
        "left_out": ["triton_kernels", "humming"],
        "load": {"against": "marlin", "seconds_more": 7},
        "decode 1": {"against": "marlin", "speedup": 4},
        "decode 32": {"against": "humming", "speedup": 1},
        "prefill": {"against": "marlin", "speedup": 1.5},
        "decode_geometric_mean": pytest.approx(2),
    }
