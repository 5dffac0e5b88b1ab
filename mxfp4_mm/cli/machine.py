"""What a command runs on."""

import torch
import triton

from mxfp4_mm.cli.options import UsageError
from mxfp4_mm.gemm import device_arch


def require_gpu() -> str:
    """The current GPU's architecture."""
    if not torch.cuda.is_available():
        raise UsageError(
            "this needs a GPU, and torch finds none. `check` and `inspect` run without one, on an emulator"
        )
    return device_arch(torch.device("cuda"))


def software_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "triton": triton.__version__}


def describe_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
