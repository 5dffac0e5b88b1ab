"""What every NVIDIA GPU shares, and the mma.sync kernel for those that have no wgmma."""
