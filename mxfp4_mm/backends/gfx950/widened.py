"""The 16-bit activation mode: A passes through LDS as it is, and B is widened to bfloat16 in its lanes."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.groups import bfloat16_parts
from mxfp4_mm.backends.gfx950.fence import asm_fence
from mxfp4_mm.backends.gfx950.lanes import read_parts

PAIRS = tl.constexpr([gl.uint32] * 4)  # that a word of codes widens to


@gluon.constexpr_function
def floats_lds(rows: int, k: int) -> Any:
    """Lanes 16 apart read 64 bytes apart, so the rows' swizzle has bits 0 and 2 swapped to keep them in other banks."""
    along, down = ([1 << bit for bit in range(size.bit_length() - 1)] for size in (k, rows))
    swizzle = {1: 32, 2: 16, 4: 8, 8: 64}
    return gl.SharedLinearLayout([[0, place] for place in along] + [[row, swizzle.get(row, 0)] for row in down])


@gluon.constexpr_function
def widening_asm() -> str:
    """A group's four words of codes ($16 on) and their scales ($20 on) as 16 pairs of bfloat16.

    The compiler cannot see into the string. So it waits first for any MFMA that still uses a register that it writes,
    and last for the MFMA that reads them.
    """
    converts = [
        f"v_cvt_scalef32_pk_bf16_fp4 ${4 * byte + word}, ${16 + word}, ${20 + word} op_sel:[{byte & 1},{byte >> 1},0]"
        for word in range(4)
        for byte in range(4)
    ]
    return "\n".join(["s_nop 7", *converts, "s_nop 1"])


@gluon.jit
def widen(codes: tl.tensor, exponents: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Words of codes [parts, k / 8, columns] and scales [parts, columns, k / 32] as bfloat16 [parts, k, columns]."""
    words = codes.permute(0, 2, 1).reshape(exponents.numel, 4)
    scales = gl.convert_layout(exponents.reshape(exponents.numel), gl.SliceLayout(1, words.type.layout), True)
    inputs = words, scales.to(gl.uint32)[:, None] << 23
    p0, p1, p2, p3 = gl.inline_asm_elementwise(widening_asm(), "=&v," * 16 + "v," * 7 + "v", inputs, PAIRS, True, 4)
    pairs = gl.join(gl.join(p0, p2), gl.join(p1, p3))
    values = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(gl.bfloat16, bitcast=True)
    values = values.reshape(codes.shape[0], codes.shape[2], 8 * codes.shape[1]).permute(0, 2, 1)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@gluon.jit
def as_bfloat16(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    floats = asm_fence(loaded[0])
    return bfloat16_parts(floats) if floats.dtype == gl.float16 else (floats,)


@gluon.jit
def share_floats(terms: tl.tuple) -> tl.tuple:
    LAYOUT: tl.constexpr = floats_lds(terms[0].shape[0], terms[0].shape[1])
    return [gl.allocate_shared_memory(gl.bfloat16, term.shape, LAYOUT, term) for term in terms]


@gluon.jit
def leave_in_lds(shared: tl.tuple, PARTS: tl.constexpr, MFMA: tl.constexpr) -> tl.tuple:
    """A slice of floats is too much to read ahead."""
    return shared


@gluon.jit
def multiply_terms(terms: tl.tuple, values: tl.tensor, acc: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    """acc's rows, from FIRST on. A lane's group of B feeds four MFMAs, so it takes the same 32 elements of A."""
    for i in gl.static_range(len(terms)):
        rows = read_parts(
            terms[i].slice(FIRST, acc.shape[1], 0), acc.shape[0], gl.DotOperandLayout(0, acc.type.layout, 32)
        )
        acc = gl.amd.cdna4.mfma(rows, values, acc)
    return acc


@gluon.jit
def multiply_widened(terms: tl.tuple, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor) -> tl.tensor:
    MFMA: tl.constexpr = acc.type.layout
    values = widen(codes, exponents, gl.DotOperandLayout(1, MFMA, 32))
    if acc.shape[1] * len(terms) < 128:
        acc = multiply_terms(terms, values, acc, 0)
    else:  # In two halves, as all of the rows at once would spill.
        HALF: tl.constexpr = acc.shape[1] // 2
        top, bottom = gl.split(acc.reshape(acc.shape[0], 2, HALF, acc.shape[2]).permute(0, 2, 3, 1))
        top = multiply_terms(terms, values, gl.convert_layout(top, MFMA, assert_trivial=True), 0)
        bottom = multiply_terms(terms, values, gl.convert_layout(bottom, MFMA, assert_trivial=True), HALF)
        acc = gl.convert_layout(gl.join(top, bottom).permute(0, 3, 1, 2).reshape(acc.shape), MFMA, assert_trivial=True)
    return acc


# B is loaded as words. Carried around the loop as bytes, LLVM would unpack each load, and wait for it to do so.
WIDENED = {
    "b_type": gl.uint32,
    "round": as_bfloat16,
    "share": share_floats,
    "read": leave_in_lds,
    "multiply": multiply_widened,
}
