"""The plugin in vLLM's whole engine on a GPU. As a script, this runs the engines."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from tiny_models import CHECKPOINTS, error, retrained, twin

import mxfp4_mm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

PROMPT = [3, 141, 59, 26, 53, 58, 97, 93, 238, 46, 26]
TWINS = {"gpt-oss": 16, "compressed-tensors-w4a16": 16, "quark-w4a8": 8, "quark-w4a4": 4, "quark-w4a4-moe": 4}
# These have no twin. On the CPU, `from_pretrained` gives the logits that their own tools stored.
OTHERS = {
    "auto-round-w4a4-moe": 16,
    "compressed-tensors-spinquant-w4a16": 16,
    "compressed-tensors-random-hadamard32-w4a16": 16,
    "compressed-tensors-hadamard32-w4a4": 4,
    "quark-rotation-w4a4": 4,
}
# A last bit in a norm or in attention can move a rounded activation by a whole step.
TOLERANCE = {4: 0.12, 8: 0.04, 16: 0.015}
ENGINE = {
    "quantization": "mxfp4_mm",
    "skip_tokenizer_init": True,
    "max_model_len": 32,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 1,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
}


def generate(name, eager, reload=None):
    """The tokens, the log probabilities of the whole vocabulary after each, and how often Inductor compiled."""
    import vllm
    from vllm.compilation.counter import compilation_counter

    before = compilation_counter.num_inductor_compiles
    engine = vllm.LLM(str(CHECKPOINTS / name), enforce_eager=eager, **ENGINE)
    if reload:
        engine.collective_rpc("reload_weights", kwargs={"weights_path": reload})
    sampling = vllm.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=-1, prompt_logprobs=-1)
    [request] = engine.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    steps = [*request.prompt_logprobs[1:], *request.outputs[0].logprobs]
    reported = torch.tensor([[step[token].logprob for token in range(len(step))] for step in steps])
    engine.llm_engine.engine_core.shutdown()
    return PROMPT + list(request.outputs[0].token_ids), reported, compilation_counter.num_inductor_compiles - before


def in_a_process(folder, engines):
    """The results of `generate` for each of these. Processes of one folder share a compile cache."""
    torch.save(engines, folder / "io")
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder / "cache")}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, __file__, folder / "io"], env=os.environ | environment, check=True, timeout=1800)
    return torch.load(folder / "io")


@torch.no_grad()
def distance(stock, tokens, reported):
    expected = stock(torch.tensor([tokens[:-1]])).logits[0].float()
    return error(*(each - each.mean(-1, keepdim=True) for each in (reported, expected)))


@pytest.mark.parametrize(("name", "bits"), (TWINS | OTHERS).items())
def test_eager_compiled_and_restarted_engines_give_transformers_log_probabilities(name, bits, tmp_path):
    source = CHECKPOINTS / name
    stock = twin(source, tmp_path / "twin", bits) if name in TWINS else mxfp4_mm.from_pretrained(source)
    results = in_a_process(tmp_path, [(name, True), (name, False)]) + in_a_process(tmp_path, [(name, False)])
    assert max(distance(stock, tokens, reported) for tokens, reported, _ in results) < TOLERANCE[bits]
    has_cache = name.endswith(("gpt-oss", "moe"))  # vLLM runs the others in transformers' modules, and keeps no graph.
    assert [compiles > 0 for *_, compiles in results] == [False, True, not has_cache]


def test_captured_graphs_see_reloaded_weights(tmp_path):
    later = retrained(CHECKPOINTS / "gpt-oss", tmp_path / "later")
    [(tokens, reported, _)] = in_a_process(tmp_path, [("gpt-oss", False, str(later))])
    before, after = (twin(each, tmp_path / f"twin of {each.name}", 16) for each in (CHECKPOINTS / "gpt-oss", later))
    assert distance(after, tokens, reported) < TOLERANCE[16] < distance(before, tokens, reported) / 4


if __name__ == "__main__":
    torch.save([generate(*engine) for engine in torch.load(sys.argv[1])], sys.argv[1])
