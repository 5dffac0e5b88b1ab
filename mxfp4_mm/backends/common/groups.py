"""The steps of rounding A that gfx950's convert and the portable kernel share."""

import triton
import triton.language as tl


@triton.jit
def max_with_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax_exponents(amax: tl.tensor) -> tl.tensor:
    """The scale for the float32 bits of an amax: its exponent field, rounded up from 1.75, less 2, and at least 0.

    Inf and NaN give 255, which makes the product NaN.
    """
    ROUND_UP_LESS_TWO: tl.constexpr = (2 << 23) - (1 << 21)
    INFINITY: tl.constexpr = 255 << 23
    return tl.where(amax >= INFINITY, 255, (tl.maximum(amax, ROUND_UP_LESS_TWO) - ROUND_UP_LESS_TWO) >> 23)


@triton.jit
def amax_bits(groups: tl.tensor) -> tl.tensor:
    """Of each row of [groups, 32], as a float32."""
    return tl.reduce(tl.abs(groups.to(tl.float32)), 1, max_with_nan).to(tl.uint32, bitcast=True)


@triton.jit
def split_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd elements of [groups, n]."""
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def mxfp8_exponents(amax: tl.tensor) -> tl.tensor:
    """MXFP8's scale for the float32 bits of an amax, as formats/mxfp8.py has it."""
    return tl.where(amax >= 0x7F800000, 255, tl.maximum((amax + 0x1FFFFF) >> 23, 8) - 8)


@triton.jit
def bfloat16_parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A float16 as the exact sum of two bfloat16. A float16 dot will not do, as weights can lie beyond its range."""
    high = x.to(tl.float32).to(tl.bfloat16)
    return high, (x.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
