"""What a command runs on."""

import torch
import triton

from mxfp4_mm.backends import backend_for
from mxfp4_mm.cli.options import UsageError
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Gpu


def require_gpu() -> str:
    """The current GPU's architecture."""
    if not torch.cuda.is_available():
        raise UsageError(
            "this needs a GPU, and torch finds none. `check` and `inspect` run without one, on an emulator"
        )
    return current_gpu().arch


def use_backend(name: str | None) -> None:
    """For the rest of this process, in place of the GPU's own."""
    if name is None:
        return
    if name == "mma" and not (torch.version.cuda and torch.cuda.get_device_capability() >= (8, 0)):
        raise UsageError(f"--backend mma needs an NVIDIA GPU from sm80 on, and this is {current_gpu().arch}")
    gemm.backend_for = lambda arch: backend_for(arch if arch in ("cpu", "portable") else name)
    gemm.site.cache_clear()
    gemm.forget()


def current_gpu() -> Gpu:
    return gemm.site(torch.device("cuda", torch.cuda.current_device()), None).gpu


def gpu_named(arch: str) -> Gpu:
    """The current GPU if it is of that kind, and otherwise what stands in for it: the CPU or the emulator."""
    if arch != "cpu" and torch.cuda.is_available() and (gpu := current_gpu()).arch == arch:
        return gpu
    return Gpu(arch, 1 if arch == "cpu" else 256)


def software_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "triton": triton.__version__}


def describe_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
