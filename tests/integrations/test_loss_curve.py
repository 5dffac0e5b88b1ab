"""A real model, fine-tuned in MXFP4 beside its dequantized twin. `pytest --slow -s` prints the figures."""

import copy
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import error

import mxfp4_mm

MODEL, STEPS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 256
pytestmark = pytest.mark.slow


def train(model, batches):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    optimizer, losses = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=5e-4), []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, torch.tensor(losses)


def test_it_follows_its_twin_on_pythons_manual(tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], return_tensors="pt").input_ids
    rows = tokens[0].unfold(0, LENGTH, LENGTH)
    held_out, *batches = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)), None][: STEPS + 1]
    ours = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    mxfp4_mm.convert(ours, activation_bits=16, progress=False)
    twin = copy.deepcopy(ours).dequantize()
    (ours, losses), (_, expected) = train(ours, batches), train(copy.deepcopy(twin), batches)
    ours.save_pretrained(tmp_path)
    with torch.no_grad():
        before, after = twin(held_out, labels=held_out), ours(held_out, labels=held_out)
        apart = error(after.logits.float(), peft.PeftModel.from_pretrained(twin, tmp_path)(held_out).logits.float())
        with ours.disable_adapter():
            at_first = error(ours(held_out).logits.float(), before.logits.float())
    gap = (losses / expected - 1).abs().max()
    print(f"\nlosses {losses}\nthe twin's {expected}\nlargest gap {gap:.2%}")
    print(f"held-out loss {before.loss:.3f} to {after.loss:.3f}; logits {apart:.2%} apart, {at_first:.2%} untrained")
    assert len(losses) == STEPS and gap < 0.02 and after.loss < 0.9 * before.loss
    assert apart < 0.03 < 0.1 * error(before.logits.float(), after.logits.float())


def test_the_example(tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(tmp_path), "--steps", "2"])
    runpy.run_path(str(example))
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())
    assert len(example.read_text(encoding="utf-8").splitlines()) < 40
