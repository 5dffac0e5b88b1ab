"""What every format comes down to: how its tensors are named, and rules that say how each layer is stored."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

Config = Mapping[str, Any]

NVFP4 = "its weights are NVFP4, with an FP8 scale for every 16 elements, where MXFP4 has a power of two for every 32"
OVERRIDE = "; activation_bits=4, 8 or 16 runs its weights with our activations instead"
EVERY_LAYER, ROUTED_EXPERTS = re.compile(""), re.compile(r"(.*\.)?experts(\.|$)")


def refusal(cause: str) -> ValueError:
    return ValueError(f"mxfp4_mm cannot run this checkpoint: {cause}")


@dataclass(frozen=True)
class MXFP4:
    activation_bits: int


@dataclass(frozen=True)
class FP8:
    """E4M3 weights, with a scale for each block of this many rows and columns. None is all of them."""

    rows: int | None = None
    columns: int | None = None


Storage = MXFP4 | FP8


class Rule(NamedTuple):
    """How the layer of this name, or each that this pattern matches, is stored. None is not quantized."""

    target: str | re.Pattern[str]
    storage: Storage | None


@dataclass(frozen=True)
class Layers:
    """Some layers, by their names or by patterns."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def of(cls, targets: Sequence[str | re.Pattern[str]]) -> Self:
        names = frozenset(target for target in targets if isinstance(target, str))
        return cls(names, tuple(target for target in targets if not isinstance(target, str)))

    def __contains__(self, name: str) -> bool:
        return name in self.names or any(pattern.match(name) for pattern in self.patterns)


@dataclass(frozen=True, eq=False)
class Rotation:
    """Each block of these layers' inputs is multiplied by a stored matrix, before it is rounded."""

    targets: Layers
    ignore: Layers
    size: int | None  # of a block. None is all of a layer's inputs.
    tensor: str  # What follows a layer's name in the key of its own matrix.
    shared: re.Pattern[str]  # Finds the keys of the matrices that serve the layers that have none of their own.
    is_hadamard: bool  # Stored as 1 and -1, to be divided by the root of its size.
    transposed: bool = False


@dataclass(frozen=True)
class Format:
    """One `quant_method`. The names of tensors are those that follow a linear layer's own name."""

    method: str
    # From the quantization_config, and the activation bits that replace its own, if any. The first match decides.
    read_rules: Callable[[Config, int | None], Iterable[Rule]]
    read_rotations: Callable[[Config], Iterable[Rotation]] | None = None
    codes: str = "weight"  # of MXFP4. FP8's are always `weight`.
    scales: tuple[str, ...] = ("weight_scale",)
    unused: tuple[str, ...] = ()  # Calibrated scales: we scale activations as they come, and leave the cache alone.
    layer_fields: tuple[str, ...] = ()  # The config's fields that list layers, or are keyed by them.
    cache_fields: tuple[str, ...] = ()  # Those that, when set, say that the tool rounded attention or its cache.
    model_fields: tuple[str, ...] = ()  # Those that stand in the model's config, outside quantization_config.


@dataclass(frozen=True)
class Scheme:
    """One checkpoint's quantization_config, as read."""

    format: Format
    rules: tuple[Rule, ...]
    has_cache_scales: bool
    rotations: tuple[Rotation, ...]

    @functools.cached_property
    def _named(self) -> dict[str, int]:
        """A config may list thousands of layers, and be asked about a hundred thousand."""
        return {name: rank for rank, (name, _) in reversed([*enumerate(self.rules)]) if isinstance(name, str)}

    @functools.cached_property
    def _patterns(self) -> list[tuple[int, re.Pattern[str]]]:
        return [(rank, pattern) for rank, (pattern, _) in enumerate(self.rules) if not isinstance(pattern, str)]

    def storage(self, *names: str) -> Storage | None:
        """How a layer is stored, by the first rule that quantizes it under any of its names.

        A name is a linear layer's: "model.layers.0.self_attn.q_proj", or "model.layers.0.mlp.experts.0.up_proj".
        """
        ranks, last = [], len(self.rules)
        for name in names:
            matched = next((rank for rank, pattern in self._patterns if pattern.match(name)), last)
            ranks.append(min(matched, self._named.get(name, last)))
        return next(filter(None, (self.rules[rank].storage for rank in sorted(ranks) if rank < last)), None)

    def activation_bits(self, name: str) -> int | None:
        """The mode of a layer, or None if it is not MXFP4."""
        storage = self.storage(name)
        return storage.activation_bits if isinstance(storage, MXFP4) else None

    def rotation(self, *names: str) -> Rotation | None:
        """What rotates the input of a linear layer, quantized or not, that has these names."""
        found = [
            rotation
            for rotation in self.rotations
            if any(name in rotation.targets for name in names) and not any(name in rotation.ignore for name in names)
        ]
        if found[1:]:
            raise refusal(f"it rotates the input of {names[0]} more than once")
        return found[0] if found else None

    def rotation_stored_in(self, key: str) -> Rotation | None:
        """The rotation whose matrix a tensor is."""
        found = (each for each in self.rotations if key.endswith(f".{each.tensor}") or each.shared.search(key))
        return next(found, None)
