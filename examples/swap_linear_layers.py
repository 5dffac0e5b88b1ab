"""Swap a Hugging Face model's linear layers for MXFP4Linear, and print its perplexity and memory before and after."""

import argparse
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxfp4_mm import MXFP4Linear


def swap_linear_layers(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, MXFP4Linear.from_linear(child))
        else:
            swap_linear_layers(child)


def mebibytes(module: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())) / 2**20


@torch.inference_mode()
def report(label: str, model: nn.Module, tokens: torch.Tensor) -> None:
    perplexity = model(tokens, labels=tokens).loss.exp()
    layers = [layer for layer in model.get_submodule("model").modules() if isinstance(layer, nn.Linear | MXFP4Linear)]
    memory = f"linear layers {sum(map(mebibytes, layers)):.1f} MiB, whole model {mebibytes(model):.1f} MiB"
    print(f"{label}: perplexity {perplexity:.2f}, {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like model")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="the text to score")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[:, :2048].to(device)
    print(f"{args.model} on {device}, {tokens.numel()} tokens")

    report("bf16 ", model, tokens)
    swap_linear_layers(model.model)  # Not the output head, which often shares its weights with the embedding.
    report("MXFP4", model, tokens)


if __name__ == "__main__":
    main()
