"""How far a model's predictions are from the original's."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional


class Quality(NamedTuple):
    kl_divergence: float  # from the original, in nats for each token
    perplexity: float


@torch.no_grad()
def predictions(model: Any, sequences: torch.Tensor) -> list[torch.Tensor]:
    """The logits for each token but the first, on the CPU."""
    return [model(row[None].to(model.device), use_cache=False).logits[0, :-1].cpu() for row in sequences]


def quality(logits: list[torch.Tensor], original: list[torch.Tensor], sequences: torch.Tensor) -> Quality:
    divergence = loss = 0.0
    for ours, theirs, row in zip(logits, original, sequences, strict=True):
        ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
        divergence += float(functional.kl_div(ours, theirs, reduction="batchmean", log_target=True))
        loss += float(functional.nll_loss(ours, row[1:]))
    return Quality(divergence / len(sequences), math.exp(loss / len(sequences)))
