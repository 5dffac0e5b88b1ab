"""Reads, writes and atomics of the LDS."""

from collections.abc import Callable

import numpy as np

from ..errors import UnsupportedError
from ..lds import Access
from ..memory import gather, scatter
from ..registers import Array, all_lanes, to_bytes, to_words
from ..waves import Waves
from .atomics import LDS_ATOMICS, Atomic, turns
from .operation import Builder, Operation, Step
from .transfer import Form, halves


def _access(
    op: Operation, waves: Waves, addresses: Array, size: int, written: Array | None = None, atomic: bool = False
) -> Access:
    offsets = waves.lds.offsets(all_lanes(addresses), waves.active, size)
    unwaited = tuple(waves.counters.lds_accesses("vmem"))
    access = Access(op.instruction, waves.groups, waves.waves, offsets, size, written, unwaited, atomic)
    waves.trace.lds_access(access)
    if written is None:
        waves.dataflow.read_lds(op, access)
    else:
        waves.dataflow.write_lds(access, waves.group_ids, waves.lds.size)
    return access


def _offsets(op: Operation, stride: int) -> list[int]:
    """The forms that move two values count their offsets in units of `stride` bytes."""
    return [op.number(f"offset{i}") * stride for i in (0, 1)] if stride else [op.number("offset")]


def _read(form: Form, stride: int = 0, rearrange: Callable[[Waves, Array], Array] = lambda _, data: data) -> Builder:
    def build(op: Operation) -> Step:
        op.unit = "lds"
        registers, address, offsets = op.destination(0), op.source(1), _offsets(op, stride)

        def step(waves: Waves) -> None:
            accesses = [_access(op, waves, address(waves) + offset, form.size) for offset in offsets]
            words = [word for access in accesses for word in form.words(rearrange(waves, waves.lds.read(access)))]
            waves.write(registers.start, words)
            waves.counters.issue(op.instruction, "lds", registers, accesses)

        return step

    return build


def _write(form: Form, stride: int = 0) -> Builder:
    def build(op: Operation) -> Step:
        op.unit = "lds"
        address = op.source(0)
        parts = [(offset, op.words(index)) for index, offset in enumerate(_offsets(op, stride), 1)]

        def step(waves: Waves) -> None:
            base = address(waves)
            accesses = [_access(op, waves, base + at, form.size, form.bytes(words(waves))) for at, words in parts]
            for access in accesses:
                waves.lds.write(access)
            waves.counters.issue(op.instruction, "lds", accesses=accesses)

        return step

    return build


def _atomic(atomic: Atomic, returns: bool) -> Builder:
    def build(op: Operation) -> Step:
        op.unit = "lds"
        registers, address, offset = op.destination(0) if returns else range(0), op.source(returns), op.number("offset")
        readers = [op.words(index) for index in range(returns + 1, len(op.operands))]

        def step(waves: Waves) -> None:
            words = [word for read in readers for word in read(waves)[: atomic.size // 4]]
            access = _access(op, waves, address(waves) + offset, atomic.size, to_bytes(words)[..., : atomic.size], True)
            waves.lds.unshare(waves.groups)
            operands, memory = atomic.operands(words, waves.shape), waves.lds.data.ravel()
            offsets = np.broadcast_to(waves.lds.flat(access), waves.shape).ravel()
            before = np.zeros((offsets.size, atomic.size), np.uint8)
            for now in turns(offsets, np.broadcast_to(access.offsets >= 0, waves.shape)):
                before[now] = gather(memory, offsets[now], atomic.size)
                scatter(memory, offsets[now], atomic.apply(before[now], operands[now]))
            waves.lds.log.append(access)
            if returns:
                waves.write(registers.start, to_words(before.reshape(*waves.shape, -1)))
            waves.counters.issue(op.instruction, "lds", registers, [access])

        return step

    return build


def _transposing_read(bits: int) -> Builder:
    """In each 16 lanes, with n elements a lane, element j of lane l is element l % n of lane 16 / n * j + l // n."""
    n = 64 // bits

    def transpose(waves: Waves, data: Array) -> Array:
        if waves.active is not None and not waves.active.all():
            raise UnsupportedError("a transposing LDS read needs every lane switched on")
        elements = np.stack([data & 15, data >> 4], axis=-1) if bits == 4 else data.view(f"u{bits // 8}")
        moved = elements.reshape(*data.shape[:2], 4, n, 16).swapaxes(-1, -2).reshape(*data.shape[:3], n)
        return moved[..., 0::2] | moved[..., 1::2] << 4 if bits == 4 else np.ascontiguousarray(moved).view(np.uint8)

    return _read(Form(8), rearrange=transpose)


_WORDS = {f"b{8 * size}": Form(size) for size in (4, 8, 12, 16)}
_READS = _WORDS | {"u8": Form(1), "i8": Form(1, signed=True), "u16": Form(2), "i16": Form(2, signed=True)}
_READS |= halves("u8", 1) | halves("i8", 1, signed=True) | halves("u16", 2)
_WRITES = _WORDS | {"b8": Form(1), "b16": Form(2), "b8_d16_hi": Form(1, half=1), "b16_d16_hi": Form(2, half=1)}

OPCODES: dict[str, Builder] = {
    **{f"ds_read_{name}": _read(form) for name, form in _READS.items()},
    **{f"ds_write_{name}": _write(form) for name, form in _WRITES.items()},
    **{f"ds_read_b64_tr_b{bits}": _transposing_read(bits) for bits in (4, 8, 16)},
    **{f"ds_{name}_{kind}": _atomic(atomic, returns=False) for (name, kind), atomic in LDS_ATOMICS.items()},
    **{f"ds_{name}_rtn_{kind}": _atomic(atomic, returns=True) for (name, kind), atomic in LDS_ATOMICS.items()},
}
for size in (4, 8):
    for suffix, stride in {"2": size, "2st64": 64 * size}.items():
        OPCODES[f"ds_read{suffix}_b{8 * size}"] = _read(Form(size), stride)
        OPCODES[f"ds_write{suffix}_b{8 * size}"] = _write(Form(size), stride)
