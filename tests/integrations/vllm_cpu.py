"""What vLLM's official wheel lacks for a worker on the CPU. An engine takes it as `--worker-extension-cls`.

Attention, the activations and a sort are done here in torch. With TRITON_INTERPRET=1, Triton runs vLLM's own kernels.
"""

import itertools
from types import SimpleNamespace

from vllm_models import attention  # isort: skip  # It sets vLLM's environment.

import torch
from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn

GPT_OSS_GATE = SimpleNamespace(alpha=1.702, limit=7.0)


class Extension:
    """A worker imports its extension before it does anything else."""


def store(impl, layer, key, value, cache, slots):
    """The cache is [blocks, heads, tokens of a block, key and value]."""
    rows, slots = torch.cat([key, value], -1)[: len(slots)][slots >= 0], slots[slots >= 0]
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = rows


def attend(impl, layer, query, key, value, cache, batch, output, **scales):
    output.zero_()
    for request, length in enumerate([] if batch is None else batch.seq_lens.tolist()):
        rows = slice(*batch.query_start_loc[request : request + 2].tolist())
        past = cache[batch.block_table[request]].transpose(1, 2).flatten(0, 1)[:length]
        output[rows] = attention(impl, query[rows], *past.chunk(2, -1))


def sort_by_adapter(ids, token_slots, experts, block, slots, most_pairs, most_blocks, pairs, owners, counts, *_):
    """For each adapter's slot, its pairs of token and expert, in blocks of one expert that are padded past the end."""
    pair_slots = token_slots[: len(ids)].repeat_interleave(ids.shape[1])
    pairs.fill_(ids.numel())
    counts.zero_()
    for slot, expert in itertools.product(range(slots), range(experts)):
        [found], start = torch.where((pair_slots == slot) & (ids.flatten() == expert)), int(counts[slot])
        pairs.view(slots, most_pairs)[slot, start : start + len(found)] = found
        counts[slot] += len(found) + -len(found) % block
        owners.view(slots, most_blocks)[slot, start // block : counts[slot] // block] = expert


torch.ops._moe_C.moe_lora_align_block_size = sort_by_adapter
cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update, cpu_attn.CPUAttentionBackendImpl.forward = store, attend
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **sizes: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None  # It binds memory to a NUMA node.
torch.ops._C.silu_and_mul = lambda out, x: out.copy_(SiluAndMul.forward_native(x))
torch.ops._C.swigluoai_and_mul = lambda out, x: out.copy_(SwigluOAIAndMul.forward_native(GPT_OSS_GATE, x))
# The CPU's own has no adapters for experts.
CpuPlatform.get_punica_wrapper = lambda _: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
torch.accelerator.current_device_index = lambda: 0  # That one tunes its kernels for the current device.
