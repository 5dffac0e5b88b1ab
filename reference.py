"""The task's inputs and its right answer, in plain torch on any device.

This is a second implementation of the arithmetic and the layouts: it shares no code with the kernels.
"""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from task import input_t, output_t

RTOL = ATOL = 1e-2
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """2 ** exponent in float64, from its bits: pow() need not be exact on a GPU."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, K] to uint8 codes [rows, K/2], the even element in the low nibble, and scales [rows, K/32]."""
    rows, k = x.shape
    groups = x.reshape(rows, k // 32, 32)
    size = groups.abs().float()
    amax = size.amax(dim=2, keepdim=True)
    fraction, exponent = torch.frexp(amax.double().clamp(min=2.0**-125))  # amax = fraction * 2 ** exponent
    exponent = (exponent - 3 + (fraction >= 0.875).int()).clamp(-127, 126)
    size *= power_of_two(-exponent).float()

    codes = groups.signbit().to(torch.uint8) * 8
    for code in range(1, 8):
        halfway = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += (size > halfway if code % 2 else size >= halfway).view(torch.uint8)
    pairs = codes.reshape(rows, k // 2, 2)
    scales = torch.where(amax.isfinite(), exponent + 127, 255).to(torch.uint8)
    return pairs[:, :, 0] + 16 * pairs[:, :, 1], scales.reshape(rows, k // 32)


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The exact float64 values [rows, K]."""
    signed = MAGNITUDES + tuple(-magnitude for magnitude in MAGNITUDES)
    table = torch.tensor([(low, high) for high in signed for low in signed], dtype=torch.float64, device=codes.device)
    values = table.index_select(0, codes.flatten().int()).reshape(*scales.shape, 32)
    values *= torch.where(scales == 255, torch.nan, power_of_two(scales.long() - 127))[:, :, None]
    return values.flatten(1)


def scale_offsets(n: int, k: int, device: torch.device) -> torch.Tensor:
    """Where the scale of each [row, group] sits in B_scale_sh."""
    row, group = torch.arange(n, device=device)[:, None], torch.arange(k // 32, device=device)
    width = (k + 255) // 256 * 8
    of_row = row // 32 * 32 * width + row % 16 * 4 + row // 16 % 2
    return of_row + (group // 8 * 256 + group % 4 * 64 + group // 4 % 2 * 2)


def make_input(a: torch.Tensor, b: torch.Tensor) -> "input_t":
    """The input tuple for given A [M, K] and B [N, K]."""
    n, k = b.shape
    if n % 16 or k % 64:
        raise ValueError(f"N must be a multiple of 16 and K of 64, got N = {n} and K = {k}")
    codes, scales = quantize(b)
    shuffled = codes.reshape(n // 16, 16, k // 32, 16).permute(0, 2, 1, 3).contiguous().view(n, k // 2)
    # The leaderboard leaves the padding uninitialised. NaN is the worst that it can hold.
    padded = scales.new_full(((n + 255) // 256 * 256, (k + 255) // 256 * 8), 255)
    padded.view(-1)[scale_offsets(n, k, b.device)] = scales
    fp4 = torch.float4_e2m1fn_x2
    return a, b, codes.view(fp4), shuffled.view(fp4), padded.view(torch.float8_e8m0fnu)


def generate_input(m: int, n: int, k: int, seed: int, device: torch.device | str | None = None) -> "input_t":
    """Draw A, then B, from a standard normal, on the GPU if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    generator = torch.Generator(device).manual_seed(seed)
    a = torch.randn(m, k, dtype=torch.bfloat16, device=device, generator=generator)
    b = torch.randn(n, k, dtype=torch.bfloat16, device=device, generator=generator)
    return make_input(a, b)


def plain_weights(data: "input_t") -> tuple[torch.Tensor, torch.Tensor]:
    """B's codes [N, K/2] and scales [N, K/32], as uint8 and not shuffled."""
    _, b, b_q, _, b_scale_sh = data
    n, k = b.shape
    return b_q.view(torch.uint8), b_scale_sh.view(torch.uint8).flatten()[scale_offsets(n, k, b.device)]


def ref_kernel(data: "input_t") -> "output_t":
    """quantize(A) @ B.T in float64, rounded to A's dtype. A NaN or Inf in a row of A makes that row NaN."""
    a = data[0]
    return (dequantize(*quantize(a)) @ dequantize(*plain_weights(data)).T).to(a.dtype)


def compare(output: object, expected: torch.Tensor) -> tuple[bool, str]:
    """The leaderboard's tolerance. Where NaN is expected, any value that is not finite passes."""
    if not isinstance(output, torch.Tensor):
        return False, f"expected a tensor, got {type(output).__name__}"
    for name in ("shape", "dtype", "device"):
        if getattr(output, name) != getattr(expected, name):
            return False, f"expected {name} {getattr(expected, name)}, got {getattr(output, name)}"
    close = torch.isclose(output.float(), expected.float(), rtol=RTOL, atol=ATOL)
    wrong = torch.where(expected.isnan(), output.isfinite(), ~close)
    if not wrong.any():
        return True, ""
    first = tuple(wrong.nonzero()[0].tolist())
    return False, (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; "
        f"the first, at {first}, is {output[first].item()} for {expected[first].item()}"
    )


def check_implementation(data: "input_t", output: "output_t") -> tuple[bool, str]:
    return compare(output, ref_kernel(data))
