"""What tools.bench_model runs: writing a random gpt-oss, and loading, prefilling and decoding with it."""

import argparse
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers import GptOssConfig, GptOssForCausalLM
from transformers.cache_utils import Cache, StaticLayer

import mxfp4_mm

Figures = dict[str, Any]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}  # Its other sizes are GptOssConfig's defaults.
GPT_OSS_120B = {"num_hidden_layers": 36, "num_local_experts": 128}
TINY = {
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "head_dim": 16,
    "vocab_size": 512,
}
# Stock's eager experts wait for the GPU, so no graph holds them. batched_mm copies an expert for each token.
PREFILL = {"ours": ["mxfp4_mm"], "stock": ["grouped_mm", "eager"]}
DECODE = {"ours": ["mxfp4_mm"], "stock": ["batched_mm", "grouped_mm"]}
CACHE_LENGTH, CHECKED_STEPS, TIMED_STEPS, REPEATS = 256, 4, 40, 5


def device_name() -> str:
    return torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"


def write_config(folder: Path, sizes: dict[str, int]) -> GptOssConfig:
    config = GptOssConfig(**sizes, dtype="bfloat16", quantization_config={"quant_method": "mxfp4"})
    config.architectures = [GptOssForCausalLM.__name__]  # Without it, vLLM takes this for an embedding model.
    config.save_pretrained(folder)
    return config


def random_weights(config: GptOssConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """In OpenAI's format, made on the device one at a time."""
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in GptOssForCausalLM(config).state_dict().items()}
    generator = torch.Generator(DEVICE).manual_seed(0)
    draw = partial(torch.randint, dtype=torch.uint8, device=DEVICE, generator=generator)
    for key, shape in shapes.items():
        if key.endswith("_proj"):
            experts, k, n = shape
            yield f"{key}_blocks", draw(256, (experts, n, k // 32, 16))
            yield f"{key}_scales", draw(118, 121, (experts, n, k // 32))
        else:
            # Embeddings that outweigh what the layers add keep the tokens apart, and so spread over the experts.
            mean, deviation = (1.0, 0.02) if "norm" in key else (0.0, 4.0 if "embed" in key else 0.02)
            yield (
                key,
                torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(mean, deviation, generator=generator),
            )


def write_checkpoint(folder: Path, tiny: bool) -> int:
    """Of gpt-oss-20b, with a file for each layer. Returns the size of the files."""
    weights, weight_map, writes = random_weights(write_config(folder, TINY if tiny else GPT_OSS_20B)), {}, []
    with ThreadPoolExecutor(8) as pool:
        for file, items in groupby(weights, lambda item: f"{'-'.join(item[0].split('.')[:3])}.safetensors"):
            tensors = {name: tensor.cpu() for name, tensor in items}
            weight_map.update(dict.fromkeys(tensors, file))
            writes.append(pool.submit(save_file, tensors, folder / file, {"format": "pt"}))
    for write in writes:
        write.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    torch.cuda.empty_cache()
    return sum((folder / file).stat().st_size for file in set(weight_map.values()))


def seconds(run: Callable[[], object], times: int = 1) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(times):
        run()
    synchronize()
    return (time.perf_counter() - start) / times


def memory() -> Figures:
    """Of the GPU, with peaks since the last call."""
    stats = torch.cuda.memory_stats()
    if stats:
        torch.cuda.reset_peak_memory_stats()
    keys = {
        "bytes": "allocated_bytes.all.current",
        "peak_bytes": "allocated_bytes.all.peak",
        "peak_reserved_bytes": "reserved_bytes.all.peak",
    }
    return {name: stats.get(key) for name, key in keys.items()}


def load(contender: str, folder: str) -> Any:
    if contender == "ours":
        return mxfp4_mm.from_pretrained(folder, device_map=DEVICE)
    # What stock transformers does by itself where its kernels have not been downloaded.
    expanded = transformers.Mxfp4Config(dequantize=True)
    return GptOssForCausalLM.from_pretrained(folder, device_map=DEVICE, quantization_config=expanded)


def prefill(model: Any, options: argparse.Namespace) -> Figures:
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt), generator=torch.Generator().manual_seed(0))
    prompt = prompt.to(DEVICE)
    logits = model(prompt, logits_to_keep=1).logits.flatten()[:4096].tolist()
    taken = statistics.median(seconds(lambda: model(prompt, logits_to_keep=1)) for _ in range(REPEATS))
    return {"tokens_per_second": options.prompt / taken, "logits": logits}


class Decoder:
    """Greedy decoding at batch 1 with all of its state on the device, so that one graph makes every token."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # transformers' sliding cache counts on the host, so these layers get a whole cache, and their window by mask.
        self.cache = Cache(layers=[StaticLayer(CACHE_LENGTH) for _ in model.config.layer_types])
        self.token, self.position = (torch.zeros(1, 1, dtype=torch.int64, device=DEVICE) for _ in range(2))
        self.places = torch.arange(CACHE_LENGTH, device=DEVICE).view(1, 1, 1, -1)
        self.step()  # Compiles kernels and allocates the cache.

    def step(self) -> None:
        age = self.position - self.places
        hidden = {"full_attention": age < 0, "sliding_attention": (age < 0) | (age >= self.model.config.sliding_window)}
        masks = {kind: mask.to(torch.bfloat16) * torch.finfo(torch.bfloat16).min for kind, mask in hidden.items()}
        output = self.model(self.token, attention_mask=masks, position_ids=self.position, past_key_values=self.cache)
        self.token.copy_(output.logits.argmax(-1))
        self.position.add_(1)

    def restart(self) -> None:
        self.cache.reset()
        self.token.zero_()
        self.position.zero_()

    def first_tokens(self, step: Callable[[], None]) -> list[int]:
        self.restart()
        tokens = []
        for _ in range(CHECKED_STEPS):
            step()
            tokens.append(int(self.token))
        return tokens


def decode(model: Any, options: argparse.Namespace) -> Figures:
    decoder = Decoder(model)
    step = torch.compile(decoder.step) if options.compile else decoder.step
    tokens = decoder.first_tokens(step)
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    same = decoder.first_tokens(step) == tokens
    decoder.restart()
    taken = statistics.median(seconds(step, TIMED_STEPS) for _ in range(REPEATS))
    return {"tokens_per_second": 1 / taken, "in_graph": DEVICE == "cuda", "tokens": tokens, "graph_agrees": same}


@torch.no_grad()
def measure(contender: str, folder: str, options: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    transformers.logging.disable_progress_bar()
    start = time.perf_counter()
    model = load(contender, folder)
    yield "load", {"seconds": time.perf_counter() - start, **memory()}
    for stage, implementations in ((prefill, PREFILL), (decode, DECODE)):
        for experts in implementations[contender]:
            try:
                if contender == "stock":
                    model.set_experts_implementation(experts)
                figures = {"experts": experts} | stage(model, options) | memory()
            except Exception:
                figures = {"error": traceback.format_exc()}
            yield f"{stage.__name__} {experts}", figures
