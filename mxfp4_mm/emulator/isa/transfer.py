"""How the bytes of a load or store sit in registers. LDS and global memory have the same forms under other names."""

from dataclasses import dataclass

import numpy as np

from ..registers import Array, to_bytes, to_words


@dataclass(frozen=True)
class Form:
    size: int
    signed: bool = False
    half: int | None = None  # The d16 forms use one half of a register.

    def words(self, data: Array) -> list[Array]:
        if self.size >= 4:
            return to_words(data)
        word = np.ascontiguousarray(data).view(f"{'i' if self.signed else 'u'}{self.size}")[..., 0].astype(np.uint32)
        # With ECC on, as on every MI300 and MI350, a d16 load clears the half that the manual says it keeps.
        return [word if self.half is None else (word & 0xFFFF) << 16 * self.half]

    def bytes(self, words: list[Array]) -> Array:
        start = 2 * (self.half or 0)
        return to_bytes(words)[..., start : start + self.size]


def forms(whole: dict[str, int], signed: tuple[str, ...] = ()) -> dict[str, Form]:
    """Opcode suffixes, from those of the whole-register forms and their sizes."""
    table = {name: Form(size, name in signed) for name, size in whole.items()}
    for name, size in whole.items():
        if size < 4:
            table |= {f"{name}_d16": Form(size, name in signed, 0), f"{name}_d16_hi": Form(size, name in signed, 1)}
    return table
