"""The extra memory that preparing and loading weights takes."""

import weakref

import pytest
import torch
from cases import random_matrix
from torch.utils._python_dispatch import TorchDispatchMode

import mxfp4_mm


class Allocations(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that operators have allocated."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # The subclass runs first, and its own operators come here.
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not (op.is_view or op._schema.is_mutable or result.is_meta):
            storage = result.untyped_storage()
            self.alive[address := storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self.alive.pop, address, None)
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("view", [lambda x: x, torch.t, torch.flatten, lambda x: x.view(2, 1, -1, 64).transpose(0, 2)])
def test_quantize_needs_less_than_its_input(dtype, view):
    x = view(random_matrix(512, 1024, 0, dtype=dtype))
    with Allocations() as allocations:
        codes, scales = mxfp4_mm.quantize(x)
    assert codes.nbytes + scales.nbytes < allocations.peak < x.nbytes


@pytest.mark.parametrize(
    "make",
    [lambda: mxfp4_mm.MXFP4Linear(512, 2040), lambda: mxfp4_mm.MXFP4Experts(8, 256, 256, activation_bits=16)],
    ids=["linear", "experts"],
)
@pytest.mark.parametrize("assign", [False, True])
def test_loading_needs_a_part_of_one_layer_beyond_what_it_keeps(make, assign):
    model = torch.nn.Sequential(make(), make(), make())
    state, size = model.state_dict(), sum(tensor.nbytes for tensor in model[0].parameters())
    with Allocations() as allocations:
        model.load_state_dict(state, assign=assign)
    assert 0 < allocations.peak - sum(allocations.alive.values()) < size / 2
