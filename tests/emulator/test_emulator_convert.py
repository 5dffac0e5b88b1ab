"""The FP4 convert, against aiter's software quantizer."""

import pytest
import torch
import triton
import triton.language as tl

from mxfp4_mm.emulator import emulate


@triton.jit
def convert(Low, High, Scales, Out, n, ASM: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    operands = [tl.load(Low + i, i < n), tl.load(High + i, i < n), tl.load(Scales + i, i < n)]
    asm: tl.constexpr = "v_mov_b32 $0, 0x5a5a5a5a\n" + ASM
    tl.store(Out + i, tl.inline_asm_elementwise(asm, "=&v,v,v,v", operands, tl.int32, True, 1), i < n)


def run(x, scales, kind, byte=0):
    """Converts each pair of `x` into one byte of a word, and returns the word's four bytes."""
    if kind == "f32":
        low, high = x.float().view(-1, 2).T.contiguous()
    else:
        low = high = x.flatten().view(torch.int32)
    sources = "$1, $2" if kind == "f32" else "$1"
    asm = f"v_cvt_scalef32_pk_fp4_{kind} $0, {sources}, $3 op_sel:[0,0,{byte & 1},{byte >> 1}]"
    out = torch.empty(len(low), dtype=torch.int32)
    with emulate():
        convert[(triton.cdiv(len(out), 256),)](low, high, scales, out, len(out), asm)
    return out.view(torch.uint8).view(-1, 4)


@pytest.mark.parametrize(("kind", "byte"), [("f32", 0), ("f32", 1), ("f32", 2), ("bf16", 3), ("f16", 1)])
def test_golden_groups(golden, kind, byte):
    x, codes = golden["blocks"].view(-1, 32), golden["blocks_codes"].view(-1, 16)
    scales = golden["blocks_scales"].flatten().int() << 23
    if kind == "f16":
        exact = (x.half().bfloat16() == x).all(1)
        assert exact.sum() > 100
        x, codes, scales = x[exact].half(), codes[exact], scales[exact]
    expected = torch.full((codes.numel(), 4), 0x5A, dtype=torch.uint8)
    expected[:, byte] = codes.flatten()
    assert torch.equal(run(x, scales.repeat_interleave(16), kind, byte), expected)


def test_only_the_exponent_of_the_scale_counts():
    x = torch.tensor([[3.0, -12.0], [torch.inf, -0.0]])
    assert run(x, torch.tensor([3.9, -2.0]), "f32")[:, 0].tolist() == [0xF3, 0x87]
