"""gfx950's plans for 8- and 16-bit activations and for stacks of experts."""

from dataclasses import replace

import pytest
import torch
from cases import MI355X, random_matrix
from float64 import Layer, assert_rounded_from, assert_rows_close, random_weight, rounded

from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.gfx950.any_bits_plans import any_bits_plan, tiles_for
from mxfp4_mm.backends.gfx950.dot_scaled import DotScaledPlan
from mxfp4_mm.emulator import emulate
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands, Problem

choose = backend_for("gfx950").choose
INSTRUCTIONS = {
    4: ["v_cvt_scalef32_pk_fp4_f32", "v_mfma_scale_f32"],
    8: ["v_cvt_scalef32_pk_fp8_f32", "v_mfma_scale_f32"],
    16: ["v_cvt_scalef32_pk_bf16_fp4"],
}


def every_tile(all_bits, quick=()):
    cases = [
        (tile, bits, dtype, f"{tile.block_m}x{tile.block_n}-{bits}-{str(dtype).removeprefix('torch.')}")
        for bits in all_bits
        for dtype in ((torch.bfloat16, torch.float16) if bits == 16 else (torch.bfloat16,))
        for tile in tiles_for(bits, dtype)
    ]
    parameters = [
        pytest.param(*case, id=name, marks=() if name in quick else pytest.mark.slow) for *case, name in cases
    ]
    return pytest.mark.parametrize(("tile", "bits", "dtype"), parameters)


def assert_on_the_hardware(launches, bits):
    assert all(any(name in launch.asm for launch in launches) for name in INSTRUCTIONS[bits])
    assert not [launch.name for launch in launches if launch.spills]


@every_tile((8, 16), quick=("64x64-8-bfloat16", "64x64-16-bfloat16"))
def test_every_tile_of_a_dense_call(tile, bits, dtype):
    m, n, k = tile.block_m + 3, 296, 2880
    a, bias = random_matrix(m, k, 0, dtype=dtype), random_matrix(1, 320, 2, dtype=dtype)[0, :n]
    b, scales, values = random_weight(n, k, 1)
    plan = any_bits_plan(Problem(m, n, k, MI355X, dtype, activation_bits=bits), tile)
    with emulate() as launches:
        output = gemm(Operands(a, b, scales, bias), n, bits, plan)
    assert_rounded_from(output, rounded(a, bits) @ values.T + bias)
    assert_on_the_hardware(launches, bits)


@every_tile((4, 8, 16))
def test_every_tile_of_a_grouped_call(force_plan, tile, bits, dtype):
    force_plan(lambda _, problem: any_bits_plan(problem, tile))
    layer, tokens = Layer(2, 1568, 160, (7, 1.702, 1), dtype), tile.block_m // 2 + 3
    x = random_matrix(tokens, 1568, 0, dtype=dtype)
    call = x, torch.tensor([1, 0, 1]).repeat(tokens, 1), torch.full((tokens, 3), 0.3)
    with emulate() as launches:
        output = gemm.experts(layer.operands(*call, "cpu"), layer.intermediate, layer.gate, bits)
    assert_rows_close(output, layer.expected(*call, bits), 0.004 if bits == 16 else 0.03)
    assert_on_the_hardware(launches, bits)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(("hidden", "intermediate", "experts", "top_k"), [(2880, 2880, 32, 4), (7168, 256, 384, 6)])
def test_a_layer_of_experts_has_few_plans_and_one_sort(bits, hidden, intermediate, experts, top_k):
    plans = set()
    for tokens in (*range(1, 300), *range(300, 20000, 61)):
        down = Problem(tokens * top_k, hidden, intermediate, MI355X, activation_bits=bits, experts=experts)
        first, second = choose(down._replace(n=2 * intermediate, k=hidden, top_k=top_k)), choose(down)
        assert first.block_m == second.block_m and first.split_k == second.split_k == 1
        plans |= {(1, first), (2, second)}
    assert len(plans) <= 18


@pytest.mark.parametrize("bits", [8, 16])
def test_the_tuner_is_offered_no_4_bit_kernel(bits):
    for m in (1, 64, 4096):
        plans = backend_for("gfx950").contenders(Problem(m, 4096, 8192, MI355X, activation_bits=bits))
        assert len(plans) > 3 and all(type(plan) is DotScaledPlan for plan in plans)


def test_options_that_cannot_serve_a_problem_are_named():
    problem = Problem(8, 64, 1024, MI355X, activation_bits=16, experts=4)
    with pytest.raises(ValueError, match="'quantize_once'"):
        replace(choose(problem), quantize_once=True).prepare(problem)
    with pytest.raises(ValueError, match="'split_k'"):
        replace(choose(problem), split_k=2).prepare(problem)
