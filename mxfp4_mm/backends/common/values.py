"""The values of MXFP4's scales and codes, on any GPU."""

import triton
import triton.language as tl


@triton.jit
def scale_values(exponents: tl.tensor) -> tl.tensor:
    """E8M0 to float32. The top bit of the mantissa makes byte 0 the subnormal 2^-127, and byte 255 a NaN."""
    bits = exponents.to(tl.uint32) << 23
    return tl.where((exponents == 0) | (exponents == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)


@triton.jit
def decode_nibbles(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The top four bits of int32 codes, in float32. Spread over its fields, a code reads as 2^-126 times its value."""
    return (codes >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126 * scales
