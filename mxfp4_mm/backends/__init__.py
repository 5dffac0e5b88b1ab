"""A folder for each kind of GPU, with its kernels and, in plans.py, its choice among them."""

import functools
import pkgutil

from mxfp4_mm.runtime.backend import Backend

BACKENDS = {
    "cpu": "cpu.plans:CPU_BACKEND",
    "gfx950": "gfx950.plans:GFX950_BACKEND",
    "sm90": "hopper.plans:HOPPER_BACKEND",
    "mma": "nvidia.plans:MMA_BACKEND",
    "portable": "portable.plans:PORTABLE_BACKEND",
}


@functools.cache
def backend_for(arch: str) -> Backend:
    """The backend of a GPU, or of that name. It is imported when it is first met."""
    other = "mma" if arch.startswith("sm") and int(arch[2:]) >= 80 else "portable"
    backend: Backend = pkgutil.resolve_name(f"{__name__}.{BACKENDS.get(arch, BACKENDS[other])}")
    return backend
