"""The GPU kernels, one algorithm a file, each with the plan that launches it."""
