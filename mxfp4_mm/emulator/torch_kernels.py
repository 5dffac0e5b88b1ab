"""Notices torch's own operators. On the card each would launch a kernel, which the emulator never sees."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {each.untyped_storage() for each in tensors if each.numel()}


class TorchKernels(TorchDispatchMode):
    """Within the block, `names` gains each operator that writes a tensor's elements. Views and `empty` write none."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":  # A custom operator launches what its body does.
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        in_place = name.endswith("_") and torch.Tag.inplace_view not in op.tags
        if "empty" not in name and (in_place or _storages(result) - _storages(args)):
            self.names.append(name)
        return result
