"""Fused MXFP4 quantize + GEMM."""
