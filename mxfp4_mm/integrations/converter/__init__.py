"""What `mxfp4-mm convert` does: from a 16-bit checkpoint's folder to an MXFP4 one's. It needs transformers."""
