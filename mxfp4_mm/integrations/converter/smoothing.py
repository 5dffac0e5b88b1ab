"""A step for llm-compressor, which evens out the channels that quantized layers read."""

from typing import Any

import torch
from compressed_tensors.offload import update_offload_parameter
from llmcompressor.modifiers import Modifier
from torch import nn

from mxfp4_mm.integrations.converter.channels import MOST_FACTOR, Readers


class SmoothingModifier(Modifier):
    """Gives each channel the same share of the activations' energy as of the weights'.

    llm-compressor's SmoothQuant balances their largest values instead. After a rotation the error follows the sums
    of squares, and balancing those gave about a tenth less KL divergence with 4-bit activations.
    """

    requires_calibration_data: bool = True
    readers: Readers
    squares: dict[str, Any]  # of what each module's readers are given, summed by channel

    def on_initialize(self, state: Any, **kwargs: Any) -> bool:
        return True

    def on_calibration_start(self, state: Any, event: Any, **kwargs: Any) -> None:
        names = {state.model.get_submodule(readers[0]): name for name, readers in self.readers.items()}

        def add(reader: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            self.squares[names[reader]] = self.squares.get(names[reader], 0) + column_squares(inputs[0])

        for reader in names:
            self.register_hook(reader, add, "forward_pre")

    def on_calibration_end(self, state: Any, event: Any, **kwargs: Any) -> None:
        self.remove_hooks()
        for name, squares in self.squares.items():
            module, *layers = map(state.model.get_submodule, (name, *self.readers[name]))
            factors = (squares / sum(column_squares(layer.weight) for layer in layers)) ** 0.25
            factors = (factors / factors.nanmedian()).nan_to_num(1).clamp(1 / MOST_FACTOR, MOST_FACTOR)
            for key, weight in list(module.named_parameters(recurse=False)):
                multiply(module, key, 1 / (factors if weight.ndim == 1 else factors[:, None]))
            for layer in layers:
                multiply(layer, "weight", factors)


def multiply(module: nn.Module, key: str, factors: torch.Tensor) -> None:
    weight = getattr(module, key)
    update_offload_parameter(module, key, (weight * factors.to(weight.device)).to(weight.dtype))


def column_squares(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().flatten(0, -2).square().sum(0).cpu()
