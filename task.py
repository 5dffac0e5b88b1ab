"""The types of GPU MODE's amd-mxfp4-mm task."""

from typing import TypedDict

import torch

# A [M, K] and B [N, K] in bfloat16; B_q and B_shuffle [N, K/2] in FP4; B_scale_sh in E8M0, padded and shuffled.
input_t = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
# C [M, N] in bfloat16.
output_t = torch.Tensor


class TestSpec(TypedDict):
    m: int
    n: int
    k: int
    seed: int
