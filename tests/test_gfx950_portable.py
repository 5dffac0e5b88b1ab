"""The portable kernel compiles for GPUs with no FP4 hardware, and fits their shared memory."""

from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from mxfp4_mm.gpus.portable import portable_heuristic
from mxfp4_mm.schedule import Problem

# Each with the least shared memory that a workgroup has on any GPU of its family.
TARGETS = [
    (GPUTarget("cuda", 80, 32), 99 * 1024),
    (GPUTarget("cuda", 90, 32), 227 * 1024),
    (GPUTarget("hip", "gfx942", 64), 64 * 1024),
]


@pytest.mark.parametrize(("target", "shared_bytes"), TARGETS, ids=lambda value: str(getattr(value, "arch", "")))
@pytest.mark.parametrize("m", [5, 300])
def test_the_portable_kernel_compiles(monkeypatch, target, shared_bytes, m):
    compiler = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda device: 0
    )
    monkeypatch.setattr(driver, "_active", compiler)
    schedule = portable_heuristic(m, 100, 1440).prepare(Problem(m, 100, 1440, torch.bfloat16, (1440, 1), True))
    dtypes = {"b": torch.uint8, "scales": torch.uint8, "partials": torch.float32}
    for launch in schedule.launches:
        tensors = [torch.empty(16, dtype=dtypes.get(name, torch.bfloat16)) for name in launch.tensors]
        compiled = launch.kernel.run(*tensors, grid=launch.grid, warmup=True, **launch.arguments)
        assert compiled.kernel and compiled.metadata.shared <= shared_bytes
