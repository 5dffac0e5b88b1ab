"""For an A that a kernel cannot read well in place."""

import torch


def copy_rows(a: torch.Tensor, rows: torch.Tensor) -> None:
    rows.view(a.shape).copy_(a.detach())
