"""What one model's MXFP4 layers share: a count for the log, and a record of which kernels are compiled."""

from collections import Counter
from collections.abc import Hashable

from vllm.logger import init_logger

logger = init_logger("vllm.mxfp4_mm")  # vLLM configures only the loggers under its own.


class Inventory:
    def __init__(self) -> None:
        self.layers: Counter[tuple[str, int]] = Counter()  # by kind and activation bits
        self.kinds: set[Hashable] = set()

    def announce(self) -> None:
        """Called as layers are packed, by when the model is built and all are counted."""
        counts = [f"{kind} layers with {bits}-bit activations: {count}" for (kind, bits), count in self.layers.items()]
        logger.info_once("mxfp4_mm runs this model's MXFP4 layers (%s)", "; ".join(counts))

    def is_new(self, *kind: Hashable) -> bool:
        """Whether this is the first layer of its kind, whose kernels must be compiled before vLLM captures graphs."""
        new = kind not in self.kinds
        self.kinds.add(kind)
        return new
