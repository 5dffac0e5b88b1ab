"""Fused MXFP4 quantize + GEMM. The names in `__all__`, here and in `mxfp4_mm.emulator`, are public; no others are."""

from mxfp4_mm.integrations.conversion import convert
from mxfp4_mm.integrations.transformers import from_pretrained
from mxfp4_mm.layer import MXFP4Experts, MXFP4Linear, SwiGLU
from mxfp4_mm.nn.quantize import dequantize, quantize
from mxfp4_mm.warming import warm_up
from mxfp4_mm.weights import PackedWeight, linear, pack

__all__ = [
    "MXFP4Experts",
    "MXFP4Linear",
    "PackedWeight",
    "SwiGLU",
    "convert",
    "dequantize",
    "from_pretrained",
    "linear",
    "pack",
    "quantize",
    "warm_up",
]
