"""The scalar unit: one value for each wave."""

import operator

import numpy as np

from ..registers import SCC, Array, to_words
from ..waves import Waves
from . import arithmetic as math
from .addressing import ZERO, Pointers
from .arithmetic import Function, wide
from .operation import Builder, Operation, Step


def _alu(signature: str, function: Function, in_place: bool = False) -> Builder:
    """`signature` is like "u32 scc = u32 u32". A result "nz" sets SCC to whether the first result is not zero."""
    results, sources = (side.split() for side in signature.split("="))

    def build(op: Operation) -> Step:
        first = 0 if in_place or results == ["scc"] else 1
        readers = [
            op.source(op.implicit("scc")) if kind == "scc" else op.source(index, kind)
            for index, kind in enumerate(sources, first)
        ]
        writers = [op.result(op.implicit("scc")) if kind in ("scc", "nz") else op.result(0, kind) for kind in results]

        def step(waves: Waves) -> None:
            value = function(*(read(waves) for read in readers))
            values = (value, value != 0) if "nz" in results else value if len(results) > 1 else (value,)
            for write, each in zip(writers, values, strict=True):
                write(waves, each)

        return step

    return build


def _save_exec(function: Function) -> Builder:
    def build(op: Operation) -> Step:
        mask = op.implicit("exec")
        read, read_exec = op.source(1, "u64"), op.source(mask, "u64")
        save, write_exec = op.result(0, "u64"), op.result(mask, "u64")

        def step(waves: Waves) -> None:
            old = read_exec(waves)
            new = function(read(waves), old)
            save(waves, old)
            write_exec(waves, new)
            waves.write(SCC, [(new != 0).astype(np.uint32)])

        return step

    return build


def _load(op: Operation) -> Step:
    op.unit = "smem"
    registers, base, offset, extra = op.destination(0), op.source(1, "i64"), op.source(2, "i32"), op.number("offset")
    op.flag("glc")

    def step(waves: Waves) -> None:
        addresses = (base(waves) + offset(waves) + extra) & ~3
        waves.write(registers.start, to_words(Pointers(op, waves, addresses, ZERO, None, 4 * len(registers)).read()))
        waves.counters.issue(op.instruction, "smem", registers)

    return step


def _overflowing(exact: Array) -> tuple[Array, Array]:
    return exact, exact != exact.astype(np.int32)


def _shift_add(count: int) -> Function:
    return lambda x, y: (total := (wide(x) << count) + y, total >> 32 != 0)


def _bit(x: Array, index: Array) -> Array:
    return math.shift_left(np.ones_like(x), index)


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda x, y: x & ~y,
    "orn2": lambda x, y: x | ~y,
    "nand": lambda x, y: ~(x & y),
    "nor": lambda x, y: ~(x | y),
    "xnor": lambda x, y: ~(x ^ y),
}

OPCODES: dict[str, Builder] = {
    "s_add_u32": _alu("u32 scc = u32 u32", math.add_with_carry),
    "s_addc_u32": _alu("u32 scc = u32 u32 scc", math.add_with_carry),
    "s_sub_u32": _alu("u32 scc = u32 u32", math.subtract_with_borrow),
    "s_subb_u32": _alu("u32 scc = u32 u32 scc", math.subtract_with_borrow),
    "s_add_i32": _alu("i32 scc = i32 i32", lambda x, y: _overflowing(wide(x) + y)),
    "s_sub_i32": _alu("i32 scc = i32 i32", lambda x, y: _overflowing(wide(x) - y)),
    "s_mul_i32": _alu("i32 = i32 i32", operator.mul),
    "s_abs_i32": _alu("i32 nz = i32", np.abs),
    "s_absdiff_i32": _alu("i32 nz = i32 i32", lambda x, y: np.abs(x - y)),
    "s_movk_i32": _alu("i32 = i16", math.identity),
    "s_addk_i32": _alu("i32 scc = i32 i16", lambda x, y: _overflowing(wide(x) + y), in_place=True),
    "s_mulk_i32": _alu("i32 = i32 i16", operator.mul, in_place=True),
    "s_cmovk_i32": _alu("i32 = i32 i16 scc", lambda old, x, scc: np.where(scc, x, old), in_place=True),
    "s_sext_i32_i8": _alu("i32 = i32", lambda x: x.astype(np.int8)),
    "s_sext_i32_i16": _alu("i32 = i16", math.identity),
    "s_bfm_b32": _alu("u32 = u32 u32", math.bit_mask),
    "s_flbit_i32": _alu("i32 = i32", math.leading_sign_bits),
    "s_flbit_i32_i64": _alu("i32 = i64", math.leading_sign_bits),
    "s_pack_ll_b32_b16": _alu("u32 = u32 u32", lambda x, y: x & 0xFFFF | y << 16),
    "s_pack_lh_b32_b16": _alu("u32 = u32 u32", lambda x, y: x & 0xFFFF | y & 0xFFFF0000),
    "s_pack_hh_b32_b16": _alu("u32 = u32 u32", lambda x, y: x >> 16 | y & 0xFFFF0000),
    "s_cmp_eq_u64": _alu("scc = u64 u64", operator.eq),
    "s_cmp_lg_u64": _alu("scc = u64 u64", operator.ne),
    **{f"s_lshl{count}_add_u32": _alu("u32 scc = u32 u32", _shift_add(count)) for count in (1, 2, 3, 4)},
    **{f"s_{name}_saveexec_b64": _save_exec(function) for name, function in _LOGIC.items()},
    **{f"s_load_dword{count}": _load for count in ("", "x2", "x4", "x8", "x16")},
}
for t in ("i32", "u32"):
    OPCODES[f"s_mul_hi_{t}"] = _alu(f"{t} = {t} {t}", math.multiply_high)
    OPCODES[f"s_min_{t}"] = _alu(f"{t} scc = {t} {t}", lambda x, y: (np.minimum(x, y), x < y))
    OPCODES[f"s_max_{t}"] = _alu(f"{t} scc = {t} {t}", lambda x, y: (np.maximum(x, y), x > y))
    for name, function in (math.COMPARISONS | {"lg": operator.ne}).items():
        OPCODES[f"s_cmp_{name}_{t}"] = _alu(f"scc = {t} {t}", function)
        OPCODES[f"s_cmpk_{name}_{t}"] = _alu(f"scc = {t} {t[0]}16", function)
for bits in (32, 64):
    b, u, i = f"b{bits}", f"u{bits}", f"i{bits}"
    OPCODES |= {
        f"s_mov_{b}": _alu(f"{u} = {u}", math.identity),
        f"s_cmov_{b}": _alu(f"{u} = {u} {u} scc", lambda old, x, scc: np.where(scc, x, old), in_place=True),
        f"s_cselect_{b}": _alu(f"{u} = {u} {u} scc", lambda x, y, scc: np.where(scc, x, y)),
        f"s_not_{b}": _alu(f"{u} nz = {u}", operator.invert),
        f"s_lshl_{b}": _alu(f"{u} nz = {u} u32", math.shift_left),
        f"s_lshr_{b}": _alu(f"{u} nz = {u} u32", math.shift_right),
        f"s_ashr_{i}": _alu(f"{i} nz = {i} u32", math.shift_right),
        f"s_brev_{b}": _alu(f"{u} = {u}", math.reverse_bits),
        f"s_bcnt1_i32_{b}": _alu(f"i32 nz = {u}", np.bitwise_count),
        f"s_ff1_i32_{b}": _alu(f"i32 = {u}", math.trailing_zeros),
        f"s_flbit_i32_{b}": _alu(f"i32 = {u}", math.leading_zeros),
        f"s_bitset0_{b}": _alu(f"{u} = {u} u32", lambda x, index: x & ~_bit(x, index), in_place=True),
        f"s_bitset1_{b}": _alu(f"{u} = {u} u32", lambda x, index: x | _bit(x, index), in_place=True),
        f"s_bitcmp0_{b}": _alu(f"scc = {u} u32", lambda x, index: x & _bit(x, index) == 0),
        f"s_bitcmp1_{b}": _alu(f"scc = {u} u32", lambda x, index: x & _bit(x, index) != 0),
        **{f"s_bfe_{t}": _alu(f"{t} nz = {t} u32", lambda x, y: math.bit_field(x, y, y >> 16 & 127)) for t in (u, i)},
        **{f"s_{name}_{b}": _alu(f"{u} nz = {u} {u}", function) for name, function in _LOGIC.items()},
    }
