"""Loads, stores and atomics on global memory, and loads from it straight into LDS."""

from collections.abc import Callable

import numpy as np

from ..checks.access_log import Marker
from ..lds import Access
from ..registers import LANE, Array, to_words
from ..waves import Waves
from . import addressing
from .addressing import Addressing
from .atomics import GLOBAL_ATOMICS, Atomic, turns
from .operation import Builder, Operation, Step
from .transfer import Form, halves


def _begin(op: Operation) -> None:
    op.unit = "vmem"
    op.coherent = op.flag("sc1") or "atomic" in op.opcode
    for within_an_xcd in ("sc0", "nt"):
        op.flag(within_an_xcd)


def _locate(op: Operation, address: int, last: int, immediate: int) -> Addressing:
    """Operand `last` is the descriptor, with the lanes' offsets just before it, or else the scalar base."""
    _begin(op)
    if op.opcode.startswith("buffer"):
        return addressing.buffer(op, last - 1, immediate)
    return (addressing.global_ if op.opcode.startswith("global") else addressing.scratch)(op, address, last, immediate)


def _data(op: Operation, index: int) -> Callable[[Waves], list[Array]]:
    """A buffer store with a register for its scalar offset is slow enough to be spared the hazard of wide data."""
    registers = op.operand(index).registers
    if len(registers) > 2 and not (op.opcode.startswith("buffer") and op.operand(3).registers):
        op.wide_data = registers
    return op.words(index)


def _fetch(waves: Waves, locate: Addressing, size: int) -> Array:
    data = [piece.read() for piece in locate(waves, size)]
    return data[0] if len(data) == 1 else np.concatenate(np.broadcast_arrays(*data), axis=-1)


def _load(form: Form) -> Builder:
    def build(op: Operation) -> Step:
        if form.size in (4, 16) and op.flag("lds"):
            return _load_to_lds(form.size)(op)
        registers, locate = op.destination(0), _locate(op, 1, 2, op.number("offset"))

        def step(waves: Waves) -> None:
            waves.write(registers.start, form.words(_fetch(waves, locate, form.size)))
            waves.counters.issue(op.instruction, "vmem", registers)

        return step

    return build


def _load_to_lds(size: int) -> Builder:
    """Lanes land side by side from the address in M0. The instruction's offset moves both ends."""

    def build(op: Operation) -> Step:
        immediate = op.number("offset")
        locate, base = _locate(op, 0, 1, immediate), op.source(op.implicit("m0"))

        def step(waves: Waves) -> None:
            offsets = waves.lds.offsets(base(waves) + immediate % 2**32 + size * LANE, waves.active, size)
            access = Access(op.instruction, waves.groups, waves.waves, offsets, size, _fetch(waves, locate, size))
            waves.lds.write(access)
            waves.trace.lds_access(access)
            waves.dataflow.write_lds(access, waves.group_ids, waves.lds.size)
            waves.counters.issue(op.instruction, "vmem", accesses=[access])

        return step

    return build


def _store(form: Form) -> Builder:
    def build(op: Operation) -> Step:
        words, locate = _data(op, 0 if op.opcode.startswith("buffer") else 1), _locate(op, 0, 2, op.number("offset"))

        def step(waves: Waves) -> None:
            pieces = locate(waves, form.size)
            for piece, data in zip(pieces, np.split(form.bytes(words(waves)), len(pieces), axis=-1), strict=True):
                piece.write(data)
            waves.counters.issue(op.instruction, "vmem")

        return step

    return build


def _atomic(atomic: Atomic) -> Builder:
    def build(op: Operation) -> Step:
        returns = op.flag("sc0")
        is_buffer = op.opcode.startswith("buffer")
        shift = int(returns and not is_buffer)
        words = _data(op, 0 if is_buffer else shift + 1)
        locate = _locate(op, shift, shift + 2, op.number("offset"))
        registers = op.operand(0).registers[: atomic.size // 4] if returns else range(0)
        op.writes += registers

        def step(waves: Waves) -> None:
            pointers, *_ = locate(waves, atomic.size)
            addresses, operands = pointers.spread(pointers.addresses), atomic.operands(words(waves), waves.shape)
            pointers.log("atomic", pointers.locate(addresses, pointers.chosen(), "atomic").regions)
            addresses, before = addresses.ravel(), np.zeros((addresses.size, atomic.size), np.uint8)
            for now in turns(addresses, pointers.chosen()):
                located = waves.memory.locate(addresses[now], atomic.size, "atomic", overhang=True)
                before[now] = located.read()
                located.write(after := atomic.apply(before[now], operands[now]))
                waves.log.changes += bool((after != before[now]).any())
            if returns:
                waves.write(registers.start, to_words(before.reshape(*waves.shape, -1)))
            waves.counters.issue(op.instruction, "vmem", registers)

        return step

    return build


def _cache_control(marker: Marker) -> Builder:
    """Without sc1 these concern one workgroup, whose waves share their caches anyway."""

    def build(op: Operation) -> Step:
        _begin(op)

        def step(waves: Waves) -> None:
            waves.counters.issue(op.instruction, "vmem")
            if op.coherent:
                waves.log.mark(marker, waves.group_ids, waves.waves, waves.counters.issued)

        return step

    return build


_WORDS = {"dword": Form(4), "dwordx2": Form(8), "dwordx3": Form(12), "dwordx4": Form(16)}
_LOADS = _WORDS | {"ubyte": Form(1), "sbyte": Form(1, signed=True), "ushort": Form(2), "sshort": Form(2, signed=True)}
_LOADS |= halves("ubyte", 1) | halves("sbyte", 1, signed=True) | halves("short", 2)
_STORES = _WORDS | {"byte": Form(1), "short": Form(2), "byte_d16_hi": Form(1, half=1), "short_d16_hi": Form(2, half=1)}

OPCODES: dict[str, Builder] = {
    "global_load_lds_dword": _load_to_lds(4),
    "global_load_lds_dwordx4": _load_to_lds(16),
    "buffer_wbl2": _cache_control("write-back"),
    "buffer_inv": _cache_control("invalidate"),
}
for space in ("buffer", "global", "scratch"):
    OPCODES |= {f"{space}_load_{name}": _load(form) for name, form in _LOADS.items()}
    OPCODES |= {f"{space}_store_{name}": _store(form) for name, form in _STORES.items()}
for space in ("buffer", "global"):
    OPCODES |= {f"{space}_atomic_{name}": _atomic(atomic) for name, atomic in GLOBAL_ATOMICS.items()}
