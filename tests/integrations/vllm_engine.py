"""A script: vLLM's whole engine generates on the CPU. Its argument is a folder, with `engines.json` in it.

An engine has a checkpoint, arguments and steps. A step may reload a checkpoint or name an adapter, and generates.
"""

import copy
import json
import os
import sys
from pathlib import Path

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")

from vllm_models import ENGINE, TOKENS  # isort: skip  # It sets vLLM's environment.

import vllm
from vllm.lora.request import LoRARequest

PROMPTS = [TOKENS.tolist(), TOKENS[3:8].tolist()]


def generate(engine, number, reload=None, adapters=(None, None)):
    """For each prompt, the new tokens and their log probabilities. The prompts run in one batch."""
    if reload:
        engine.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        engine.reset_prefix_cache()
    requests = [
        path and LoRARequest(path, 1 + 2 * number + index, path, is_3d_lora_weight=True)
        for index, path in enumerate(adapters)
    ]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS]
    outputs = [each.outputs[0] for each in engine.generate(prompts, sampling, lora_request=requests)]
    reported = [[entry.logprob for step in output.logprobs for entry in step.values()] for output in outputs]
    return list(zip(PROMPTS, [list(output.token_ids) for output in outputs], reported, strict=True))


def run(checkpoint, arguments, steps):
    engine = vllm.LLM(checkpoint, **copy.deepcopy(ENGINE) | arguments)
    generated = [generate(engine, number, **step) for number, step in enumerate(steps)]
    engine.llm_engine.engine_core.shutdown()
    return generated


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    engines = json.loads((folder / "engines.json").read_text())
    (folder / "generated.json").write_text(json.dumps([run(*engine) for engine in engines]))
