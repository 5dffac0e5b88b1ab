from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: pass --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def golden():
    """data/aiter.npz as CPU tensors. An array named x_bf16_bits is the bfloat16 tensor x."""
    with np.load(Path(__file__).parent / "data" / "aiter.npz") as arrays:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {
        name.removesuffix("_bf16_bits"): tensor.view(torch.bfloat16) if name.endswith("_bf16_bits") else tensor
        for name, tensor in tensors.items()
    }
