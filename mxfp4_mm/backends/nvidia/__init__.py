"""What the kernels of every NVIDIA GPU share: PTX wrappers, the decode of the weights, and the rounding of A."""
