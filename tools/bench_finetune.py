"""Times a LoRA step of gpt-oss with random weights, in MXFP4 and in stock transformers' bfloat16, and prints JSON.

python -m tools.bench_finetune [--output FILE]    one 80 GB GPU, and no disk
python -m tools.bench_finetune --tiny             any machine; without a GPU it has no memory figures

A step is the forward pass, the backward pass and AdamW, with rank 16 on attention, gradient checkpointing and eager
attention. Both contenders have the same weights. Stock transformers cannot hold gpt-oss-120b on one card.
"""

import argparse
import gc
import json
import statistics
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers import AutoModelForCausalLM, GptOssConfig

import mxfp4_mm
from tools.model_runs import DEVICE, GPT_OSS_20B, TINY, Figures, device_name, memory, seconds

MODELS = {"gpt-oss-20b": GPT_OSS_20B, "gpt-oss-120b": {"num_hidden_layers": 36, "num_local_experts": 128}}
OURS, STOCK = "mxfp4_mm", ("grouped_mm", "eager")  # Stock's batched_mm copies an expert for each token.
BATCH, WARM_UP_STEPS = 2, 2


def random_stack(experts: int, k: int, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device=DEVICE)
    return codes, torch.randint(118, 121, (experts, n, k // 32), dtype=torch.uint8, device=DEVICE)


@torch.no_grad()
def random_model(sizes: dict[str, int], experts: str) -> Any:
    """Made on the device a layer at a time, so that no more than the model has to fit."""
    config = GptOssConfig(**sizes, use_cache=False)
    options = {"attn_implementation": "eager", "experts_implementation": None if experts == OURS else experts}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    torch.manual_seed(0)
    for key, weight in list(model.named_parameters()):
        if not key.endswith("_proj"):
            # Embeddings that outweigh what the layers add keep the tokens apart, and so spread over the experts.
            mean, deviation = (1.0, 0.02) if "norm" in key else (0.0, 4.0 if "embed" in key else 0.02)
            owner, _, name = key.rpartition(".")
            values = torch.empty_like(weight, device=DEVICE).normal_(mean, deviation)
            setattr(model.get_submodule(owner), name, nn.Parameter(values))
    for mlp in (layer.mlp for layer in model.model.layers):
        stock = mlp.experts
        up, down = random_stack(*stock.gate_up_proj.shape), random_stack(*stock.down_proj.shape)
        if experts == OURS:
            tensors, gate = (*up, *down, stock.gate_up_proj_bias, stock.down_proj_bias), mxfp4_mm.SwiGLU.gpt_oss()
            mlp.experts = mxfp4_mm.MXFP4Experts.from_packed(*tensors, gate=gate, activation_bits=16)
            continue
        for name, stack in (("gate_up_proj", up), ("down_proj", down)):
            dense = [mxfp4_mm.dequantize(*expert).bfloat16().T for expert in zip(*stack, strict=True)]
            setattr(stock, name, nn.Parameter(torch.stack(dense)))
    return model


def measure(sizes: dict[str, int], experts: str, length: int, steps: int) -> Figures:
    """Each step learns the same batch, so the loss must fall."""
    model = random_model(sizes, experts)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    tokens = torch.randint(model.config.vocab_size, (BATCH, length), generator=torch.Generator().manual_seed(0))
    tokens, losses = tokens.to(DEVICE), []

    def step() -> None:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    torch.cuda.empty_cache()
    loaded = memory()["bytes"]
    taken = [seconds(step) for _ in range(WARM_UP_STEPS + steps)][WARM_UP_STEPS:]
    rate = tokens.numel() / statistics.median(taken)
    return {"tokens_per_second": rate, "losses": [*map(float, losses)], "loaded_bytes": loaded, **memory()}


def speedup(runs: dict[str, Figures]) -> float | None:
    """Over stock's fastest experts, if both ran."""
    ours, *stock = (runs.get(experts, {}).get("tokens_per_second", 0) for experts in (OURS, *STOCK))
    return ours / max(stock) if ours and any(stock) else None


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a model of under a megabyte, to try this script")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--stock", nargs="*", choices=STOCK, default=STOCK, help="stock's experts implementations")
    parser.add_argument("--length", type=int, default=1024, help=f"tokens in each of the {BATCH} sequences")
    parser.add_argument("--steps", type=int, default=5, help="to take the median of")
    parser.add_argument("--output", type=Path, help="also write the JSON here, after each run")
    options = parser.parse_args(arguments)
    if DEVICE == "cpu" and not options.tiny:
        parser.error("the full size needs a GPU: pass --tiny")
    if options.length < 2 or options.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")

    versions = {name: version(name) for name in ("torch", "triton", "transformers", "peft")}
    results: Figures = {"device": device_name(), "versions": versions, "tokens": [BATCH, options.length]}
    failed = False
    for name, sizes in ({"tiny": TINY} if options.tiny else {name: MODELS[name] for name in options.models}).items():
        runs: dict[str, Figures] = {}
        for experts in (OURS,) if name == "gpt-oss-120b" else (OURS, *options.stock):
            try:
                runs[experts] = measure(sizes, experts, options.length, options.steps)
            except Exception:
                runs[experts], failed = {"error": traceback.format_exc()}, True
            gc.collect()  # PEFT's model is in a cycle.
            torch.cuda.empty_cache()
            print(name, experts, runs[experts], file=sys.stderr)
            results[name] = runs | {"speedup": speedup(runs)}
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
