"""The package's GEMMs: every backend, launched with the least host time."""

from mxfp4_mm.backends import backend_for
from mxfp4_mm.runtime.direct import fastest_program
from mxfp4_mm.runtime.dispatch import Dispatcher

gemm = Dispatcher(backend_for, fastest_program)
