"""Races the vLLM plugin against each of vLLM's own backends on a gpt-oss with random weights, and prints JSON.

python -m tools.bench_vllm [--output FILE]     gpt-oss-20b: one 80 GB GPU and 14 GB of disk
python -m tools.bench_vllm --model 120b        no disk: the weights are drawn on the GPU as they load

Each engine has a process and empty Triton and vLLM caches of its own, and vLLM's default compilation and graphs.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tools.bench_model import Figures, collect

CONTENDERS = {
    "ours": {"quantization": "mxfp4_mm"},
    "triton_kernels": {"moe_backend": "triton"},
    "humming": {"moe_backend": "humming"},
    "marlin": {"moe_backend": "marlin"},
}
SETTLING_STEPS, REPEATS = 4, 5


class LoadingTime(logging.Filter):
    """vLLM's own figure for loading the model, which leaves out its compilation and the capture of its graphs."""

    seconds: float | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if found := re.match(r"Model loading took .* ([\d.]+) seconds", record.getMessage()):
            self.seconds = float(found[1])
        return True


def register_random_loader() -> str:
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    from tools.model_runs import GPT_OSS_120B, GptOssConfig, random_weights

    @register_model_loader("random")
    class RandomLoader(DefaultModelLoader):
        def get_all_weights(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
            return random_weights(GptOssConfig(**GPT_OSS_120B))

    return "random"


def start(contender: str, folder: Path, options: argparse.Namespace) -> tuple[Any, Figures]:
    import vllm

    logging.getLogger("vllm.v1.worker.gpu.model_runner").addFilter(loading := LoadingTime())
    arguments = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(options.prompt + 1, options.context + decoded_tokens(options)),
        "max_num_seqs": max(*options.batches, options.prompts),
        "kv_cache_memory_bytes": (6 if options.model == "120b" else 4) << 30,
        "gpu_memory_utilization": 0.1,  # With the cache's size given, it is only what must be free at the start.
        "load_format": register_random_loader() if options.model == "120b" else "auto",
    }
    began = time.perf_counter()
    engine = vllm.LLM(str(folder), **arguments | CONTENDERS[contender] | options.engine_args)
    config = engine.llm_engine.vllm_config.compilation_config
    setup = {"vllm": vllm.__version__, "compilation": config.mode.name, "graphs": config.cudagraph_mode.name}
    return engine, {"model_seconds": loading.seconds, "engine_seconds": time.perf_counter() - began, **setup}


def decoded_tokens(options: argparse.Namespace) -> int:
    """Enough that the first request is still running when the last has been timed."""
    return REPEATS * options.steps + 4 * SETTLING_STEPS + max(options.batches) * options.context // 1024


def prompts(engine: Any, count: int, length: int) -> list[dict[str, list[int]]]:
    draw, vocabulary = random.Random(0), range(engine.llm_engine.model_config.get_vocab_size())
    return [{"prompt_token_ids": draw.choices(vocabulary, k=length)} for _ in range(count)]


def spread(rates: list[float]) -> Figures:
    return {"tokens_per_second": statistics.median(rates), "slowest": min(rates), "fastest": max(rates)}


def finished_steps(core: Any) -> Iterator[list[Any]]:
    """The engine core's own. By default, vLLM makes results of them in another process, which holds up no step."""
    client = core.engine_core
    while client.engine_core.scheduler.has_unfinished_requests():
        if outputs := client.get_output().outputs:  # With asynchronous scheduling, a call may only queue a step.
            yield outputs


def decode(engine: Any, batch: int, options: argparse.Namespace) -> Figures:
    """Times only the steps in which every request gains one token."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    core, waiting = engine.llm_engine, {f"{batch}-{number}" for number in range(batch)}
    sampling = SamplingParams(
        temperature=0, max_tokens=decoded_tokens(options), ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    for name, prompt in zip(sorted(waiting), prompts(engine, batch, options.context), strict=True):
        core.add_request(name, prompt, sampling)
    while waiting:
        waiting -= {output.request_id for output in core.step()}
    for _ in range(SETTLING_STEPS):
        core.step()
    rates = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        steps = list(itertools.islice(finished_steps(core), options.steps))
        rates.append(batch * options.steps / (time.perf_counter() - began))
        tokens = [[token for output in step for token in output.new_token_ids] for step in steps]
        if (counts := [*map(len, tokens)]) != [batch] * options.steps:
            raise RuntimeError(f"the timed steps gave {counts} tokens, not {batch}: the cache or a limit is too small")
    while core.has_unfinished_requests():
        core.step()
    return spread(rates) | {"distinct_tokens": len(set(tokens[-1]))}  # Few would mean that few experts ran.


def prefill(engine: Any, options: argparse.Namespace) -> Figures:
    from vllm import SamplingParams

    batch, rates = prompts(engine, options.prompts, options.prompt), []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        engine.generate(batch, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        rates.append(options.prompts * options.prompt / (time.perf_counter() - began))
    return spread(rates[1:])


def measure(engine: Any, cache: Path, options: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    before = set(cache.rglob("*.ttir"))
    for batch in options.batches:
        yield f"decode {batch}", decode(engine, batch, options)
    yield "prefill", prefill(engine, options)
    yield "serving", {"triton_kernels_compiled": sorted(path.stem for path in set(cache.rglob("*.ttir")) - before)}


def serve(contender: str, folder: Path, options: argparse.Namespace, pipe: Connection) -> None:
    """A contender's process."""
    cache = folder / f"cache-{contender}"
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CACHE_ROOT=str(cache), VLLM_NO_USAGE_STATS="1")
    os.environ.update(TRITON_CACHE_DIR=str(cache / "triton"), TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout, where the JSON goes.
    try:
        engine, figures = start(contender, folder / "model", options)
        pipe.send(("load", figures))
        for result in measure(engine, cache, options):
            pipe.send(result)
    except Exception:
        pipe.send(("failed", {"error": traceback.format_exc()}))
    pipe.send(None)


def run(contender: str, folder: Path, options: argparse.Namespace) -> Figures:
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=serve, args=(contender, folder, options, far_end))
    process.start()
    far_end.close()
    try:
        return collect(contender, pipe, options.timeout)
    finally:
        process.kill()
        process.join()


def summarize(results: dict[str, Figures]) -> Figures:
    """Ours against the best of the backends that ran each stage."""
    ours, others = results.get("ours", {}), {name: stages for name, stages in results.items() if name != "ours"}
    summary: Figures = {"left_out": [name for name in CONTENDERS if "prefill" not in results.get(name, {})]}
    for stage, figures in ours.items():
        key = "model_seconds" if stage == "load" else "tokens_per_second"
        rivals = {name: value for name, stages in others.items() if (value := stages.get(stage, {}).get(key))}
        if not (rivals and figures.get(key)):
            continue
        best = (min if stage == "load" else max)(rivals, key=rivals.__getitem__)
        ahead = {"seconds_more": figures[key] - rivals[best]} if stage == "load" else {}
        summary[stage] = {"against": best} | (ahead or {"speedup": figures[key] / rivals[best]})
    if speedups := [figures["speedup"] for stage, figures in summary.items() if stage.startswith("decode")]:
        summary["decode_geometric_mean"] = statistics.geometric_mean(speedups)
    return summary


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["20b", "120b", "tiny"], default="20b", help="tiny is to try this script")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256], help="requests in a decode step")
    parser.add_argument("--context", type=int, default=128, help="tokens in each request before it decodes")
    parser.add_argument("--steps", type=int, default=30, help=f"decode steps in each of {REPEATS} timings")
    parser.add_argument("--prompts", type=int, default=16, help="prompts to prefill")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens in each")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON: more arguments for every vllm.LLM")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for an engine to start and be timed")
    parser.add_argument("--output", type=Path, help="also write the JSON here, as each engine finishes")
    options = parser.parse_args()
    if min(*options.batches, options.context, options.steps, options.prompts, options.prompt) < 1:
        parser.error("--batches, --context, --steps, --prompts and --prompt must be positive")
    from tools import model_runs

    if model_runs.DEVICE == "cpu" and options.model != "tiny":
        parser.error("the full sizes need a GPU: pass --model tiny")
    settings = {name: value for name, value in vars(options).items() if name not in ("output", "timeout")}
    results: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as folder:
        if options.model == "120b":
            model_runs.write_config(Path(folder) / "model", model_runs.GPT_OSS_120B)
        else:
            model_runs.write_checkpoint(Path(folder) / "model", options.model == "tiny")
        for contender in options.contenders:
            results[contender] = run(contender, Path(folder), options)
            report = {"device": model_runs.device_name(), **settings, **results, "summary": summarize(results)}
            text = json.dumps(report, indent=1)
            if options.output:
                options.output.write_text(text + "\n")
    print(text)
    return any("failed" in stages for stages in results.values())


if __name__ == "__main__":
    sys.exit(int(main()))
