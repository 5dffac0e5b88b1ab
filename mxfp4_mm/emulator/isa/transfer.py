"""How the bytes of a load or store sit in registers. LDS and global memory have the same forms under other names."""

from dataclasses import dataclass

import numpy as np

from ..registers import Array, once_if_alike, to_bytes, to_words


@dataclass(frozen=True)
class Form:
    size: int
    signed: bool = False
    half: int | None = None  # The d16 forms use one half of a register.

    def words(self, data: Array) -> list[Array]:
        if self.size >= 4:
            return to_words(data)
        data = np.ascontiguousarray(once_if_alike(data))
        word = data.view(f"{'i' if self.signed else 'u'}{self.size}")[..., 0].astype(np.uint32)
        # With ECC on the registers a d16 load clears the other half, so compiled code never counts on keeping it.
        return [word if self.half is None else (word & 0xFFFF) << 16 * self.half]

    def bytes(self, words: list[Array]) -> Array:
        start = 2 * (self.half or 0)
        return to_bytes(words)[..., start : start + self.size]


def halves(name: str, size: int, signed: bool = False) -> dict[str, Form]:
    return {f"{name}_d16": Form(size, signed, 0), f"{name}_d16_hi": Form(size, signed, 1)}
