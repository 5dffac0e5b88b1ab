"""The GPU kernels, one algorithm a file, each with the plan that launches it.

A file's prefix names the GPU that it serves: gfx950, hopper, or portable for any other. One with no prefix serves more
than one.
"""
