"""Tiny transformers models, and twins of MXFP4 checkpoints that stock transformers runs on dequantized weights."""

import json
import random
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import mxfp4_mm

CHECKPOINTS = Path(__file__).parent.parent / "data" / "checkpoints"
TOKENS = torch.randint(3, 256, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 256}
DECODER = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
FAMILIES = {
    "llama": DECODER | {"tie_word_embeddings": True, "attention_bias": True},
    "gpt2": SIZES | {"bos_token_id": 1, "eos_token_id": 1},
    "gpt_oss": EXPERTS | {"num_local_experts": 4},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 12, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}


def tiny(family, auto=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, {}) | changes)
    model = auto.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.02)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


def edited(source, folder, edit):
    """A copy of a checkpoint, after edit(config, tensors)."""
    shutil.copytree(source, folder)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(source / "model.safetensors")
    edit(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    return folder


def retrained(checkpoint, folder):
    """A copy in which every quantized tensor and every bias has changed."""

    def edit(_, tensors):
        for key, tensor in tensors.items():
            if tensor.dtype == torch.uint8 or key.endswith("bias"):
                tensors[key] = tensor.flip(0)

    return edited(checkpoint, folder, edit)


def byte_tokenizer():
    """A token for each byte, and a chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def varied_lines(count=120):
    letters = random.Random(0)
    return [" ".join("".join(letters.choices("aeioubcdfghlmnrst", k=5)) for _ in range(17)) for _ in range(count)]


def rounded(x, bits):
    if bits == 4:
        return mxfp4_mm.dequantize(*mxfp4_mm.quantize(x)).to(x.dtype)
    groups = x.float().unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    return x if bits == 16 else ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)


def from_fp8(codes, scales):
    """With a scale for each row, or for each of some whole blocks."""
    scales = scales.float().view(len(scales), -1)
    return codes.float() * torch.kron(scales, torch.ones(len(codes) // len(scales), codes.shape[1] // scales.shape[1]))


def round_as_our_experts_do(experts, bits):
    """The gate takes the first product in float32, and each expert's result is bfloat16 before it is weighted."""
    forward, gate = experts.float().forward, experts._apply_gate

    def weighted_sum(x, ids, weights):
        x, ones = rounded(x, bits).float(), torch.ones(len(x), 1)
        results = torch.stack([forward(x, slot, ones).bfloat16() for slot in ids.split(1, dim=1)], dim=1)
        return (results * weights[..., None].float()).sum(1).bfloat16()

    experts.forward, experts._apply_gate = weighted_sum, lambda x: rounded(gate(x).bfloat16(), bits).float()


def twin(source, folder, bits):
    """The stock model with the checkpoint's weights in bfloat16, and with the MXFP4 ones' inputs rounded to `bits`."""
    quantized = set()

    def dequantize(config, tensors):
        del config["quantization_config"]
        for key in list(tensors):
            name = key.removesuffix(".weight_scale").removesuffix(".scale").removesuffix("_scales")
            if key.endswith("_scales"):
                tensors[name] = mxfp4_mm.dequantize(tensors.pop(f"{name}_blocks"), tensors.pop(key)).mT.bfloat16()
            elif key.endswith((".weight_scale", ".scale")):
                codes = tensors.pop(f"{name}.weight_packed", tensors.get(f"{name}.weight"))
                if codes.dtype == torch.float8_e4m3fn:
                    tensors[f"{name}.weight"] = from_fp8(codes, tensors.pop(key)).bfloat16()
                else:
                    tensors[f"{name}.weight"] = mxfp4_mm.dequantize(codes, tensors.pop(key)).bfloat16()
                    quantized.add(name)
            elif key.endswith((".input_scale", ".output_scale")):
                del tensors[key]

    folder = edited(source, folder, dequantize)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation=None)
    for name, module in model.named_modules():
        if name in quantized:
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], bits))
        elif name.endswith(".experts"):
            round_as_our_experts_do(module, bits)
        elif name.endswith("norm"):  # transformers 5.17 cannot run DeepSeek-V4 with the float32 norms that it loads.
            module.bfloat16()
    return model
