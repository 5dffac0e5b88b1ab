"""A folder for each kind of GPU, with its kernels and, in plans.py, its choice among them."""

import functools
import pkgutil

from mxfp4_mm.runtime.backend import Backend

BACKENDS = {
    "cpu": "cpu.plans:CPU_BACKEND",
    "gfx950": "gfx950.plans:GFX950_BACKEND",
    "sm90": "hopper.plans:HOPPER_BACKEND",
    "portable": "portable.plans:PORTABLE_BACKEND",
}


@functools.cache
def backend_for(arch: str) -> Backend:
    """The backend of "cpu", "gfx950", "sm90" or any other GPU. It is imported when its GPU is first met."""
    backend: Backend = pkgutil.resolve_name(f"{__name__}.{BACKENDS.get(arch, BACKENDS['portable'])}")
    return backend
