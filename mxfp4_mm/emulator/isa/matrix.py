"""The matrix unit. In a W x W MFMA, lane l holds row l % W of A, or that column of B, and block l // W of K."""

from collections.abc import Callable

import numpy as np

from ..checks.hazards import Trait
from ..errors import UnsupportedError
from ..registers import LANES, Array, all_lanes, once_if_alike, to_bytes
from ..waves import Waves
from .formats import BF8, E8M0, FP4, FP8, field, from_bits, to_bits
from .operation import Builder, Operation, Reader, Step, Writer

Decoder = Callable[[Array], Array]

_FP4_PAIRS = np.stack([np.tile(FP4, 16), np.repeat(FP4, 16)], axis=-1).view(np.uint64).ravel()

_DECODERS: dict[str, Decoder] = {
    "f32": lambda data: data.view(np.float32).astype(np.float64),
    "f16": lambda data: data.view(np.float16).astype(np.float64),
    "bf16": lambda data: from_bits(data.view(np.uint16).astype(np.uint32), "bf16").astype(np.float64),
    "i8": lambda data: data.view(np.int8).astype(np.float64),
    "fp8": lambda data: FP8[data].astype(np.float64),
    "bf8": lambda data: BF8[data].astype(np.float64),
    # A block of FP4 products sums exactly in float32.
    "fp4": lambda data: _FP4_PAIRS.take(data).view(np.float32),
}
_F8F6F4 = {0: "fp8", 1: "bf8", 4: "fp4"}


def _blocks(value: Array, width: int) -> Array:
    """[workgroup, wave, lane, k] as [workgroup, wave, block, row, k]."""
    return value.reshape(*value.shape[:2], LANES // width, width, -1)


def _matrix(op: Operation, index: int, width: int, kind: str) -> Reader:
    words = op.words(index)
    count = 4 if kind == "fp4" else None
    in_halves = kind in ("fp8", "bf8") and op.opcode.endswith("f8f6f4")

    def read(waves: Waves) -> Array:
        data = _blocks(to_bytes([all_lanes(once_if_alike(word)) for word in words(waves)[:count]]), width)
        if in_halves:
            # Registers 0-3 of all lanes hold the first half of K, 16 elements a lane, and registers 4-7 the second.
            runs = np.concatenate([data[..., :16], data[..., 16:]], axis=2)
            data = np.concatenate([runs[:, :, 0::2], runs[:, :, 1::2]], axis=-1)
        return waves.mode.source(_DECODERS[kind](data), kind)

    return read


def _scales(op: Operation, width: int) -> list[Reader]:
    low, high = op.numbers("op_sel", 2), op.numbers("op_sel_hi", 2)

    def scale(i: int) -> Reader:
        if op.operand(4 + i).constant is not None:
            raise UnsupportedError(f"{op.opcode} with a constant scale is not modelled")
        read, start = op.source(4 + i), 8 * low[i] + 16 * high[i]
        return lambda waves: _blocks(E8M0[all_lanes(field(once_if_alike(read(waves)), start, 8))], width)

    return [scale(0), scale(1)]


def _declare(op: Operation, kind: str, passes: int) -> None:
    op.unit, op.addend, op.passes = "mfma", op.operand(3).registers, passes
    if kind == "f32":
        op.traits, op.latency = Trait.FLOAT32_MFMA, passes + 2
    else:
        op.addend_held, op.latency = passes - 1, passes + (3 if passes == 2 else 4)


def _accumulate(op: Operation, kind: str) -> Writer:
    """Writes C plus products that are laid out as [register, workgroup, wave, lane]. EXEC is ignored."""
    result = "i32" if kind == "i8" else "f32"
    c, registers = op.words(3, result), op.destination(0)

    def write(waves: Waves, sums: Array) -> None:
        addends = c(waves) if op.addend else c(waves)[:1] * len(registers)
        for register, total, addend in zip(registers, sums, addends, strict=True):
            total = total + from_bits(addend, result)
            waves.registers[register] = to_bits(total.astype(np.int64) if result == "i32" else total, result)

    return write


def _build(op: Operation, width: int, kinds: tuple[str, str], passes: int, scales: list[Reader]) -> Step:
    _declare(op, kinds[0], passes)
    a, b, write = _matrix(op, 1, width, kinds[0]), _matrix(op, 2, width, kinds[1]), _accumulate(op, kinds[0])

    def step(waves: Waves) -> None:
        products = a(waves) @ b(waves).swapaxes(-1, -2)
        if scales:
            products = products * scales[0](waves) * scales[1](waves).swapaxes(-1, -2)
        # Rows go four to a lane's consecutive registers, then across the blocks of lanes, then on to more registers.
        rows = products.sum(2).reshape(*products.shape[:2], -1, LANES // width, 4, width)
        write(waves, rows.transpose(2, 4, 0, 1, 3, 5).reshape(-1, *products.shape[:2], LANES))

    return step


def _sixteen_blocks(kind: str) -> Builder:
    """Each four lanes multiply 4 x 4 matrices of their own, unless the modifiers lend them another block's."""

    def build(op: Operation) -> Step:
        _declare(op, kind, passes=2)
        a, b, write = _matrix(op, 1, 4, kind), _matrix(op, 2, 4, kind), _accumulate(op, kind)
        # Each run of 2^cbsz blocks takes the A of its block number abid.
        run, blocks = 1 << op.number("cbsz"), np.arange(16)
        of_a = blocks - blocks % run + op.number("abid")
        of_b = [blocks, blocks % 8, blocks % 8 + 8, (blocks + 4) % 16, *(blocks % 4 + i for i in (0, 4, 8, 12))]
        chosen = of_b[op.number("blgp")]

        def step(waves: Waves) -> None:
            products = a(waves)[:, :, of_a] @ b(waves)[:, :, chosen].swapaxes(-1, -2)
            write(waves, products.transpose(3, 0, 1, 2, 4).reshape(4, *products.shape[:2], LANES))

        return step

    return build


def _mfma(width: int, a: str, b: str, passes: int) -> Builder:
    return lambda op: _build(op, width, (a, b), passes, [])


def _f8f6f4(width: int, scaled: bool) -> Builder:
    def build(op: Operation) -> Step:
        formats = op.number("cbsz"), op.number("blgp")
        if not set(formats) <= set(_F8F6F4):
            raise UnsupportedError(f"unknown modifier cbsz:{formats[0]} blgp:{formats[1]}: FP6 is not modelled")
        passes = width // 4 if formats == (4, 4) else width // 2
        scales = _scales(op, width) if scaled else []
        return _build(op, width, (_F8F6F4[formats[0]], _F8F6F4[formats[1]]), passes, scales)

    return build


OPCODES: dict[str, Builder] = {
    "v_mfma_f32_4x4x1_16b_f32": _sixteen_blocks("f32"),
    "v_mfma_f32_4x4x4_16b_f16": _sixteen_blocks("f16"),
    "v_mfma_f32_4x4x4_16b_bf16": _sixteen_blocks("bf16"),
    "v_mfma_i32_4x4x4_16b_i8": _sixteen_blocks("i8"),
}
for w in (16, 32):
    k = LANES // w
    OPCODES[f"v_mfma_f32_{w}x{w}x{k}_f32"] = _mfma(w, "f32", "f32", w // 2)
    OPCODES[f"v_mfma_f32_{w}x{w}x{32 * k}_f8f6f4"] = _f8f6f4(w, scaled=False)
    OPCODES[f"v_mfma_scale_f32_{w}x{w}x{32 * k}_f8f6f4"] = _f8f6f4(w, scaled=True)
    for per_lane in (4, 8):
        OPCODES[f"v_mfma_i32_{w}x{w}x{2 * per_lane * k}_i8"] = _mfma(w, "i8", "i8", w // 4)
        for t in ("f16", "bf16"):
            OPCODES[f"v_mfma_f32_{w}x{w}x{per_lane * k}_{t}"] = _mfma(w, t, t, w // 4)
    for t in ("fp8", "bf8"):
        for u in ("fp8", "bf8"):
            OPCODES[f"v_mfma_f32_{w}x{w}x{8 * k}_{t}_{u}"] = _mfma(w, t, u, w // 4)
