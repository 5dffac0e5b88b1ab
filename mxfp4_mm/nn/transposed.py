"""The products of a backward pass: rows times weights that are dequantized a slab at a time."""

import torch
from torch.nn.functional import grouped_mm

from mxfp4_mm.nn.expand import expand

SLAB_BYTES = 2**29  # of dequantized weights at once: half of a stack of gpt-oss-20b's gate_up
SLAB_EXPERTS = 512  # grouped_mm takes fewer than 1,024 groups.
# Scale bytes. float16 holds every code under the scales from 2^-23 to 2^13. Under those up to 2^-64, as groups of zeros
# have, no sum of products reaches its least value. The padding is NaN, which any dtype holds.
HALF_LEAST, HALF_MOST, NEGLIGIBLE, NAN = 127 - 23, 127 + 13, 127 - 64, 255


def holds(dtype: torch.dtype, scales: torch.Tensor) -> bool:
    """Whether a product can take these weights in this dtype. For float16, it waits for the device to learn that."""
    if dtype != torch.float16:
        return True
    if scales.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return not ((scales.clamp(HALF_LEAST, HALF_MOST) != scales) & (scales > NEGLIGIBLE) & (scales != NAN)).any()


def times_weight(rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[M, N] times a shuffled weight [N, K]."""
    (m, n), k = rows.shape, 2 * codes.shape[1]
    if not (m and n and k):
        return rows.new_zeros(m, k)
    dtype = rows.dtype if holds(rows.dtype, scales) else torch.float32
    step = max(SLAB_BYTES // (dtype.itemsize * k) // 32, 1) * 32
    if n <= step:
        return (rows.to(dtype) @ expand(codes, scales, n, k, dtype)).to(rows.dtype)
    total = rows.new_zeros(m, k, dtype=torch.float32)
    for first, part in zip(range(0, n, step), rows.split(step, dim=1), strict=True):
        total += part.to(dtype) @ expand(codes[first:], scales[first:], part.shape[1], k, dtype)
    return total.to(rows.dtype)


class Routes:
    """The pairs of a token and a slot, sorted by their expert. It waits for the device once, to learn the counts."""

    def __init__(self, ids: torch.Tensor, experts: int) -> None:
        self.has_expert = (ids >= 0) & (ids < experts)
        in_order, self.pairs = ids.where(self.has_expert, experts).flatten().sort(stable=True)
        numbers = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
        self.offsets = torch.searchsorted(in_order, numbers, out_int32=True)
        self.starts: list[int] = self.offsets.tolist()  # The last is that of the pairs with no expert.

    def times_stack(self, rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Each pair's row, or its token's, times its expert's weight [N, K]. A pair with no expert gives zeros."""
        (experts, n, width), count = codes.shape, len(self.pairs)
        sources = self.pairs if len(rows) == count else self.pairs // (count // len(rows))
        result = (rows.new_empty if self.starts[-1] == count else rows.new_zeros)((count, 2 * width))
        step = min(max(SLAB_BYTES // (4 * n * width), 1), SLAB_EXPERTS) if holds(rows.dtype, scales) else 1
        for first in range(0, experts, step):
            end = min(first + step, experts)
            start, stop = self.starts[first], self.starts[end]
            if start == stop:
                continue
            part = rows.index_select(0, sources[start:stop])
            if step == 1:
                part = times_weight(part, codes[first], scales[first])
            else:
                slab = expand(codes[first:end], scales[first:end], (end - first) * n, 2 * width, rows.dtype)
                part = grouped_mm(part, slab.unflatten(0, (-1, n)), offs=self.offsets[first + 1 : end + 1] - start)
                del slab  # before the next is made
            # torch copies by index an element at a time, so the elements are made wide.
            result.view(torch.int64).index_copy_(0, self.pairs[start:stop], part.view(torch.int64))
        return result

    def sum_by_expert(self, rows: torch.Tensor) -> torch.Tensor:
        """[E, N] from a row for each pair. index_add_ would sum in another order each time."""
        parts = rows.index_select(0, self.pairs).tensor_split(self.starts[1:])
        return torch.stack([part.sum(0) for part in parts[:-1]])
