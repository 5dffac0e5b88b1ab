"""Fine-tune an MXFP4 model on a text with LoRA, and save the adapter. Its weights stay in 4 bits throughout."""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import mxfp4_mm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="a folder for the adapter")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="such as openai/gpt-oss-20b")
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="the text to learn")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

tokens = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8-sig")).input_ids
if len(tokens) < 128:
    parser.error(f"{args.text} has {len(tokens)} tokens, and a sample takes 128")
samples = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 128, 128)]

if hasattr(transformers.AutoConfig.from_pretrained(args.model), "quantization_config"):
    model = mxfp4_mm.from_pretrained(args.model)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    mxfp4_mm.convert(model, activation_bits=16)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

options = {"max_steps": args.steps, "learning_rate": 1e-3, "per_device_train_batch_size": 1, "logging_steps": 5}
arguments = transformers.TrainingArguments(args.output, gradient_checkpointing=True, **options)
transformers.Trainer(model, arguments, train_dataset=samples).train()
model.save_pretrained(args.output)
