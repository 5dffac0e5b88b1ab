"""A call: its description (Problem) and its tensors (Operands)."""

from typing import Any, NamedTuple

import torch

# A SwiGLU's limit (math.inf for none), alpha and offset. Its g is a product's even columns, and its u the odd ones.
GateConstants = tuple[float, float, float]


class Gpu(NamedTuple):
    arch: str  # "cpu", or a GPU's name, such as "gfx950" or "sm90"
    processors: int  # SMs or CUs
    has_aiter: bool = False
    shared_bytes: int = 0  # that one block may have. This and the next are known only on NVIDIA.
    bytes_a_clock: float = 0  # DRAM's peak, for each SM


class Problem(NamedTuple):
    """Everything about a call but the values in its tensors. M >= 1, N >= 1 and K % 32 == 0."""

    m: int
    n: int
    k: int
    gpu: Gpu
    dtype: torch.dtype = torch.bfloat16  # of A, the bias and the result: bfloat16 or float16
    strides: tuple[int, ...] | None = None  # of A's rows and columns, in elements. None is contiguous.
    has_bias: bool = False
    activation_bits: int = 4
    experts: int = 0  # weights in the stack. With 0 there is one weight, for every row.
    top_k: int = 1  # rows of the product that share a row of A
    gate: GateConstants | None = None  # turns each two columns of the product into one of the result
    aligned: bool = True  # whether A starts at a multiple of 16 bytes
    follows_gemm: bool = False  # whether the launch before it is its layer's first GEMM
    rotation: int = 0  # Each block of so many inputs is first multiplied by the tensor "rotation": 16, 32, 64 or 128.

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def a_strides(self) -> tuple[int, ...]:
        return self.strides or (self.k, 1)


class Operands(NamedTuple):
    """The inputs of quantize(a) @ B.T + bias."""

    a: torch.Tensor  # [M, K] with any strides, or [..., K] and contiguous
    b: torch.Tensor  # shuffled codes, with N padded to 16: contiguous and 16-byte aligned, as are the scales
    scales: torch.Tensor  # shuffled, with N padded to 256
    bias: torch.Tensor | None = None  # [N], contiguous, of a's dtype
    rotation: torch.Tensor | None = None  # [n, n]. A schedule gets it in float32, contiguous and 16-byte aligned.

    def part(self, rows: slice) -> "Operands":
        return self._replace(a=self.a.view(-1, self.a.shape[-1])[rows])


class ExpertOperands(NamedTuple):
    """All contiguous. A stack is shuffled expert by expert and 16-byte aligned, or None if its GEMM is not to run."""

    x: torch.Tensor  # [T, H]
    ids: torch.Tensor  # [T, k], int32 or int64. -1 adds nothing, and any other that names no expert makes its row NaN.
    weights: torch.Tensor  # [T, k], floats
    gate_up_b: Any  # [E, 2I, H / 2]
    gate_up_scales: Any  # [E, 2I, H / 32 padded to 8]
    gate_up_bias: torch.Tensor | None  # [E, 2I], of x's dtype
    down_b: Any  # [E, H, I / 2]
    down_scales: Any  # [E, H, I / 32 padded to 8]
    down_bias: torch.Tensor | None  # [E, H], of x's dtype
    gate_up_rotation: torch.Tensor | None = None  # Each is as in Operands, and None without its stack.
    down_rotation: torch.Tensor | None = None

    def part(self, tokens: slice) -> "ExpertOperands":
        x = self.x.view(len(self.ids), -1, self.x.shape[1])[tokens].flatten(0, 1)
        return self._replace(x=x, ids=self.ids[tokens], weights=self.weights[tokens])
