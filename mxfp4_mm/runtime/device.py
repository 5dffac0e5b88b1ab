"""Which GPU serves a device's tensors."""

from typing import Any

import torch
from triton.runtime import driver

from mxfp4_mm.runtime.problem import Gpu


def describe_gpu(device: torch.device, active: Any) -> Gpu:
    """A CPU's calls go to Triton only if its `active` driver serves CPU tensors, as the emulator's does."""
    on_gpu = device.type == "cuda"
    if not on_gpu and device.type != "cpu":
        raise ValueError(f"the tensors must be on a CUDA or ROCm GPU or on the CPU, not on '{device}'")
    if not on_gpu and (active is None or active.get_active_torch_device().type != "cpu"):
        return Gpu("cpu", 1)
    with torch.cuda.device(device if on_gpu else -1):
        target = driver.active.get_current_target()
        properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
    count = properties["multiprocessor_count"]
    if target.backend != "cuda":
        return Gpu(target.arch, count)
    rate = properties["mem_clock_rate"] * properties["mem_bus_width"] / 4 / properties["sm_clock_rate"]
    return Gpu(f"sm{target.arch}", count, False, properties["max_shared_mem"], rate / count)
