"""The vLLM plugin. vLLM imports `config` at every start, and the layers only under `--quantization mxfp4_mm`."""
