"""How PEFT's `target_parameters` reaches experts that have no 16-bit stacks.

PEFT looks for a stack in each module's own `named_parameters`. For the length of a call it then gives the stack a
parametrization, baddbmm(stack, B, A). So a layer lists an empty stand-in for each stack, which takes note of B and A.
"""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from mxfp4_mm.nn.low_rank import LowRank
from mxfp4_mm.nn.module import PackedModule
from mxfp4_mm.nn.parameters import HOW_TO_MERGE

STACKS = ("gate_up_proj", "down_proj")


class StandIn(torch.Tensor):
    """A stack's shape, behind a dimension of 0. Each is made for one use."""

    factors: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def ds_shape(self) -> torch.Size:
        """Where PEFT finds the shape of a parameter that holds no values, as those that DeepSpeed has sharded."""
        return self.shape[1:]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.baddbmm:
            stack, left, right = args
            stack.factors = left * kwargs["alpha"], right
            return stack
        return super().__torch_function__(function, types, args, kwargs)

    def __iadd__(self, other: Any) -> NoReturn:
        raise TypeError(f"MXFP4 experts cannot be added to. {HOW_TO_MERGE}")

    def __add__(self, other: Any) -> NoReturn:
        raise TypeError(
            "PEFT expanded an update to MXFP4 experts, which take only its two factors: "
            "use PEFT 0.22 or later, with one adapter active at a time"
        )


class AdaptableStacks(PackedModule):
    """Each stack's name is a buffer of None, which torch can parametrize, and which nothing saves, moves or counts."""

    is_transposed = False  # Whether the model's own stacks are [E, K, N], as gpt-oss's are. PEFT reads it too.

    def _add_stand_ins(self) -> None:
        for name in STACKS:
            self.register_buffer(name, None)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        """Removing a parametrization puts the stand-in back."""
        if name in STACKS:
            tensor, persistent = None, False
        super().register_buffer(name, tensor, persistent)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in STACKS:
            return found
        experts, n, groups, group_bytes = self._slot(f"{name}_blocks").shape
        codes, k = getattr(self, self._keys[0]), 2 * groups * group_bytes
        shape = (0, experts, k, n) if self.is_transposed else (0, experts, n, k)
        device = "cpu" if codes.is_meta else codes.device  # Or accelerate would ask for its values.
        return torch.empty(shape, dtype=self._float_dtype(), device=device).as_subclass(StandIn)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """An offloader replaces each parameter as it comes. It has nothing to load for stand-ins, so it gets none."""
        codes = getattr(self, self._keys[0])
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        if not recurse and getattr(self, self._keys[0]) is codes:
            yield from ((f"{prefix}.{name}" if prefix else name, getattr(self, name)) for name in STACKS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._add_stand_ins()

    def _updates(self) -> tuple[LowRank | None, LowRank | None]:
        """What the active adapter adds to each stack."""
        if "parametrizations" not in self._modules:
            return None, None
        return self._update(STACKS[0]), self._update(STACKS[1])

    def _update(self, name: str) -> LowRank | None:
        if (factors := getattr(self, name).factors) is None:
            return None
        left, right = factors
        return LowRank(left.mT, right.mT) if self.is_transposed else LowRank(right, left)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """PEFT loads with strict=False. An adapter's tensors come here only if it has not wrapped the layer."""
        super()._load_from_state_dict(state_dict, prefix, *others)
        pattern = re.compile(rf"{re.escape(prefix)}(base_layer\.|\d+\.\w+\.)?lora_")  # The stacks', or an expert's.
        if stray := [key for key in state_dict if pattern.match(key)]:
            others[-1].append(f"{stray[0]} would be dropped: name {' and '.join(STACKS)} in target_parameters")
