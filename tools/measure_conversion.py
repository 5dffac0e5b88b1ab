"""Convert a model with and without calibration on Wikipedia, and judge both on news. The texts come with gensim."""

import argparse
import bz2
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from gensim.corpora.wikicorpus import extract_pages, filter_wiki
from gensim.test.utils import datapath

import mxfp4_mm
from mxfp4_mm.cli.tables import markdown_table
from mxfp4_mm.integrations.converter.quality import predictions, quality
from mxfp4_mm.integrations.converter.text import LENGTH, sequences

WIKIPEDIA, NEWS = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2", "lee_background.cor"
CHARACTERS, NEWS_TOKENS = 2000, 8192  # of each article, and of all the news
MOST_KL = {16: 0.35, 4: 0.3}  # The goals, over that of rounding to nearest.


def write_wikipedia(path: Path) -> None:
    """A few paragraphs from across each article."""
    with bz2.open(datapath(WIKIPEDIA)) as dump, path.open("w", encoding="utf-8") as file:
        for _, markup, _ in extract_pages(dump):
            lines = filter_wiki(markup).replace("'''", "").replace("''", "").splitlines()
            long = [line for line in lines if len(line) > 200]
            print(json.dumps({"text": "\n".join(long[:: len(long) // 4 + 1])[:CHARACTERS]}), file=file)


def convert(name: str, folder: Path, *options: str) -> Path:
    subprocess.run([sys.executable, "-m", "mxfp4_mm", "convert", name, folder, *options], check=True)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model")
    name = parser.parse_args().model

    stories = Path(datapath(NEWS)).read_text(encoding="utf-8").splitlines()
    news = sequences(stories, transformers.AutoTokenizer.from_pretrained(name), LENGTH, NEWS_TOKENS)
    original = predictions(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), news)
    rows, passed = [], True
    with tempfile.TemporaryDirectory() as scratch:
        write_wikipedia(text := Path(scratch, "wikipedia.jsonl"))
        rounded = convert(name, Path(scratch, "rounded"))
        wide, narrow = (
            convert(name, Path(scratch, bits), "--calibration", str(text), "--activation-bits", bits)
            for bits in ("16", "4")
        )
        for bits, calibrated in {16: wide, 8: wide, 4: narrow}.items():  # 8 bits take the recipe of 16.
            models = (mxfp4_mm.from_pretrained(folder, activation_bits=bits) for folder in (rounded, calibrated))
            plain, ours = (quality(predictions(model, news), original, news) for model in models)
            ratio = ours.kl_divergence / plain.kl_divergence
            divergences = (f"{each.kl_divergence:.3f}" for each in (plain, ours))
            rows.append((bits, *divergences, f"{ratio:.3f}", *(f"{each.perplexity:.1f}" for each in (plain, ours))))
            passed &= ratio <= MOST_KL.get(bits, 1)
    perplexity = quality(original, original, news).perplexity
    print(f"\nOn {news.numel():,} tokens of news, where the original's perplexity is {perplexity:.1f}:\n")
    header = (
        "Activation bits",
        "KL, rounded",
        "KL, calibrated",
        "Ratio",
        "Perplexity, rounded",
        "Perplexity, calibrated",
    )
    print(markdown_table(header, rows))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
