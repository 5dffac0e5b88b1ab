"""Reads a file of calibration text, and cuts it into sequences of tokens."""

import contextlib
import json
import random
import re
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

LENGTH = 512  # of a sequence
LEAST_TOKENS, MOST_TOKENS = 2**13, 2**18  # to calibrate on
LEAST_HELD, MOST_HELD = 2**10, 2**12  # to measure on
PASSAGE = re.compile(r".{1,4000}(?:\s|\Z)|.{1,4000}", re.DOTALL)
RUN = 8  # tokens, by which repeated text is known


def read_passages(path: Path, tokenizer: Any) -> list[str]:
    """Plain text, or JSON Lines with `text` or `messages`, in passages of at most a few pages."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes): save it as UTF-8")
    documents = [text]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or is_record(text.lstrip().partition("\n")[0]):
        lines = enumerate(text.split("\n"), start=1)
        documents = [document(line, f"line {number} of {path}", tokenizer) for number, line in lines if line.strip()]
    passages = (passage for each in documents for passage in PASSAGE.findall(each))
    return list(dict.fromkeys(passage for passage in passages if passage.strip()))


def is_record(line: str) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(json.loads(line), dict)
    return False


def document(line: str, where: str, tokenizer: Any) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is not JSON ({error.msg}): JSON Lines has one whole object on each line") from None
    match record:
        case {"messages": [_, *_] as messages}:
            if not all(isinstance(message, dict) and "role" in message for message in messages):
                raise ValueError(f'{where} has a message that is not an object with a "role"')
            if not tokenizer.chat_template:
                raise ValueError(f'{where} has "messages", and the model has no chat template: give it "text"')
            try:
                text = tokenizer.apply_chat_template(messages, tools=record.get("tools"), tokenize=False)
            except (TemplateError, TypeError) as error:
                raise ValueError(f"{where} has messages that the model's chat template refuses: {error}") from None
        case {"text": str(text)}:
            pass
        case _:
            raise ValueError(f'{where} is not an object with a string "text" or a list "messages"')
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, which no tokenizer takes.


def sequences(passages: list[str], tokenizer: Any, length: int, most: int) -> torch.Tensor:
    """[count, length] tokens. Each sequence opens as the tokenizer opens a text, which some models depend on."""
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    tokens: list[int] = []
    for passage in passages:
        ids = tokenizer(passage.rstrip() + "\n\n", add_special_tokens=False, verbose=False).input_ids
        tokens += ids[1:] if ids[:1] == start else ids  # A chat template has put it there.
        if len(tokens) >= most:
            break
    step = length - len(start)
    rows = [start + tokens[i : i + step] for i in range(0, len(tokens) - step + 1, step)]
    return torch.tensor(rows[: most // length], dtype=torch.int64).view(-1, length)


def read_calibration(path: Path, tokenizer: Any, length: int, widest: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequences to calibrate on, and those held back, drawn from the whole file.

    GPTQ estimates the covariance of a layer's inputs, so it needs more tokens than the `widest` layer has inputs.
    """
    passages = read_passages(path, tokenizer)
    random.Random(0).shuffle(passages)
    rows = sequences(passages, tokenizer, length, MOST_TOKENS + MOST_HELD)
    needed = max(LEAST_TOKENS, 2 * widest) + LEAST_HELD
    distinct = len(rows.unfold(1, RUN, 1).flatten(0, 1).unique(dim=0)) if len(rows) else 0
    if rows.numel() < needed or distinct < needed // 2:
        found = f"about {rows.numel():,} tokens" if rows.numel() < needed else "text that mostly repeats itself"
        raise ValueError(f"{path} holds {found}, and this model needs at least {needed:,} tokens of varied text")
    held = min(max(rows.numel() - needed, 0) // 8 + LEAST_HELD, MOST_HELD) // length
    return rows[held:], rows[:held]
