"""Fused MXFP4 quantize + GEMM. These names and `mxfp4_mm.emulator.emulate` are public; all else is internal."""

from mxfp4_mm.functional import linear
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.weights import PackedWeight, dequantize, pack, quantize

__all__ = ["MXFP4Linear", "PackedWeight", "dequantize", "linear", "pack", "quantize"]
