"""gfx950's kernels for 8- and 16-bit activations and for stacks of experts, on the emulator."""

import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch
import triton
from cases import MI355X, random_matrix
from float64 import Layer, assert_rounded_from, assert_rows_close, operand, random_weight

import mxfp4_mm
from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.gfx950.costs import PIPELINED_COSTS_8
from mxfp4_mm.backends.gfx950.dot_scaled import gfx950_plain_plan
from mxfp4_mm.backends.gfx950.shared_rows_plan import shared_rows_plan
from mxfp4_mm.backends.gfx950.tiles import float_plan, grouped_tile, lds_bytes_an_element
from mxfp4_mm.cli.inspect_experts import LAYERS, Case
from mxfp4_mm.emulator import emulate, estimate_call
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands, Problem
from mxfp4_mm.runtime.schedule import ceil_div

choose = backend_for("gfx950").choose
GATE = 7, 1.702, 1
MODES = {"4": (4, torch.bfloat16), "8": (8, torch.bfloat16), "16": (16, torch.bfloat16), "half": (16, torch.float16)}
INSTRUCTIONS = {
    4: ["v_cvt_scalef32_pk_fp4_f32", "v_mfma_scale_f32"],
    8: ["v_cvt_scalef32_pk_fp8_f32", "v_mfma_scale_f32"],
    16: ["v_cvt_scalef32_pk_bf16_fp4"],
}


def slow_but(quick, names, cases):
    cases = {"-".join(map(str, case)): case for case in cases}
    assert set(quick) <= set(cases)
    marks = {name: () if name in quick else pytest.mark.slow for name in cases}
    return pytest.mark.parametrize(names, [pytest.param(*cases[name], id=name, marks=marks[name]) for name in cases])


def assert_on_the_hardware(launches, bits):
    """A kernel that asked for more LDS than a CU has would not have been launched."""
    assert all(any(name in launch.asm for launch in launches) for name in INSTRUCTIONS[bits])
    assert not [launch.name for launch in launches if launch.spills]


def check_a_dense_call(plan, bits, dtype, k, view=lambda a: a, rotation=None):
    m, n = plan.block_m + 3, 296
    a, bias = random_matrix(m, k, 0, dtype=dtype), random_matrix(1, 320, 2, dtype=dtype)[0, :n]
    b, scales, values = random_weight(n, k, 1)
    with emulate() as launches:
        output = gemm(Operands(view(a), b, scales, bias, rotation), n, bits, plan)
    assert_rounded_from(output, operand(a, rotation, bits) @ values.T + bias)
    assert_on_the_hardware(launches, bits)
    return launches


DENSE_TILES = [
    (mode, block_m, block_n)
    for mode in MODES
    for block_m in (16, 32, 64, 128)[: 3 + (mode == "16")]
    for block_n in (32, 48, 112, 256)[2 * (block_m >= 64) :]
]


@slow_but(("8-32-112", "16-128-256", "half-16-32"), ("mode", "block_m", "block_n"), DENSE_TILES)
def test_every_tile_of_a_dense_call(mode, block_m, block_n):
    (bits, dtype), k = MODES[mode], 12256 if block_m < 64 else 2016  # Full steps, but for the last.
    in_lds = lds_bytes_an_element(Problem(1, 1, k, MI355X, dtype, activation_bits=bits))
    plan = shared_rows_plan(block_m, block_n, k) if bits == 4 else float_plan(block_m, block_n, 1, k, bits, in_lds)
    (launch,) = check_a_dense_call(plan, bits, dtype, k)
    assert launch.same_step_waits == 0


@slow_but(("0",), ("index",), [(index,) for index in range(len(PIPELINED_COSTS_8))])
def test_every_pipelined_tile_with_8_bits(index):
    launches = check_a_dense_call(PIPELINED_COSTS_8[index][0], 8, torch.bfloat16, 2336)
    assert launches[1].same_step_waits == 0


def signed_shuffle(size):
    """A rotation that is not symmetric, and whose products are exact."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return torch.eye(size)[order] * torch.tensor([1.0, -2.0]).repeat(size // 2)


ROTATED_TILES = [(*tile, place) for tile in DENSE_TILES for place in ("once", "gemm")[: 1 + (tile[1] == 16)]]


@slow_but(("4-32-48-once",), ("mode", "block_m", "block_n", "place"), ROTATED_TILES)
def test_every_tile_takes_a_rotation(mode, block_m, block_n, place):
    (bits, dtype), k = MODES[mode], 4064  # Two parts, the second of them ragged.
    in_lds = lds_bytes_an_element(Problem(1, 1, k, MI355X, dtype, activation_bits=bits))
    plan = shared_rows_plan(block_m, block_n, k, 2) if bits == 4 else float_plan(block_m, block_n, 2, k, bits, in_lds)
    plan = replace(plan, rotate_once=place == "once")
    assert len(check_a_dense_call(plan, bits, dtype, k, rotation=signed_shuffle(32))) == 2 + plan.rotate_once


@slow_but((), ("kernel",), [("dot_scaled",), ("pipelined",)])
def test_the_other_kernels_take_a_rotation(monkeypatch, request, kernel):
    """On a GPU of 2 CUs, where a workgroup of the quantizer takes four tiles."""
    site = gemm.site
    monkeypatch.setattr(gemm, "site", lambda *where: site(*where)._replace(gpu=MI355X._replace(processors=2)))
    gemm.forget()
    request.addfinalizer(gemm.forget)
    plan = gfx950_plain_plan(Problem(8, 296, 3520, MI355X)) if kernel == "dot_scaled" else PIPELINED_COSTS_8[3][0]
    first, _ = check_a_dense_call(plan, 4, torch.bfloat16, 3520, rotation=signed_shuffle(64))
    assert first.name == "rotate_and_quantize" and first.workgroups == 4 * ceil_div(plan.block_m + 3, 32)


def test_many_rows_of_a_transposed_a_are_copied():
    plan = choose(Problem(512, 4096, 512, MI355X, activation_bits=16))
    (launch,) = check_a_dense_call(plan, 16, torch.bfloat16, 512, lambda a: a.T.contiguous().T)
    assert plan.block_m >= 64 and launch.l1_accesses <= 1.5 * launch.l1_accesses_needed


GROUPED_TILES = [
    (mode, tokens, block_m, width)
    for mode in MODES
    for tokens, heights in ((1, (16,)), (30, (16, 32, 64)), (90, (16, 32, 64, 128)))
    for block_m in heights
    for width in (64, 128, 256)[block_m >= 64 :]
    if (block_m, mode) != (128, "half")
]


@slow_but(("4-90-128-256", "8-30-32-64", "half-90-64-128"), ("mode", "tokens", "block_m", "width"), GROUPED_TILES)
def test_every_tile_of_a_grouped_call(force_plan, mode, tokens, block_m, width):
    force_plan(lambda _, problem: grouped_tile(problem, block_m, width))
    (bits, dtype), hidden = MODES[mode], 6112 if block_m == 16 else 2016
    layer, x = Layer(2, hidden, 160, GATE, dtype), random_matrix(tokens, hidden, 0, dtype=dtype)
    call = x, torch.tensor([1, 0, 1]).repeat(tokens, 1), torch.full((tokens, 3), 0.3)
    with emulate() as launches:
        output = gemm.experts(layer.operands(*call, "cpu"), layer.intermediate, layer.gate, bits)
    assert_rows_close(output, layer.expected(*call, bits), 0.004 if bits == 16 else 0.03)
    assert_on_the_hardware(launches, bits)


@slow_but(
    (), ("mode", "tokens", "block_m", "width"), [tile for tile in GROUPED_TILES if tile[:2] in (("4", 90), ("8", 90))]
)
def test_the_sort_and_every_tile_after_it_rotate(force_plan, mode, tokens, block_m, width):
    force_plan(lambda _, problem: grouped_tile(problem, block_m, width))
    (bits, dtype), hidden = MODES[mode], 6112 if block_m <= 32 else 2016
    layer = Layer(2, hidden, 160, GATE, dtype, rotations=(signed_shuffle(32), signed_shuffle(16)))
    call = random_matrix(tokens, hidden, 0), torch.tensor([1, 0, 1]).repeat(tokens, 1), torch.full((tokens, 3), 0.3)
    with emulate() as launches:
        output = gemm.experts(layer.operands(*call, "cpu"), layer.intermediate, layer.gate, bits)
    assert_rows_close(output, layer.expected(*call, bits), 0.03)
    assert_on_the_hardware(launches, bits)
    assert len(launches) == 4  # as without a rotation


@pytest.mark.parametrize(("bits", "dtype"), [(4, torch.bfloat16), (8, torch.float16)])
def test_many_rows_of_wide_experts_take_the_pipelined_kernel(bits, dtype):
    layer, generator = Layer(3, 352, 1056, GATE, dtype), torch.Generator().manual_seed(0)
    ids = torch.tensor([-1, 0, 2, 2, 2])[torch.randint(5, (140, 2), generator=generator)]
    call = random_matrix(140, 352, 0, dtype=dtype), ids, torch.rand(140, 2, generator=generator)
    with emulate() as launches:
        output = gemm.experts(layer.operands(*call, "cpu"), layer.intermediate, layer.gate, bits)
    assert [launch.name for launch in launches].count("grouped_pipelined_gemm") == 2
    assert_rows_close(output, layer.expected(*call, bits), 0.03)
    assert_on_the_hardware(launches, bits)


@pytest.mark.parametrize(("tokens", "bits"), [(80, 16), (900, 4)])
def test_workgroups_take_many_tiles_under_skewed_routing(monkeypatch, request, tokens, bits):
    """On a GPU of 8 CUs. 900 tokens are more pairs than the sort takes at once."""
    site = gemm.site
    monkeypatch.setattr(gemm, "site", lambda *where: site(*where)._replace(gpu=MI355X._replace(processors=8)))
    request.addfinalizer(gemm.forget)
    layer, generator = Layer(70, 352, 96, GATE), torch.Generator().manual_seed(0)
    ids = (torch.rand(tokens, 3, generator=generator) ** 5 * 71).long() - 1
    ids[:, 2] = 69
    call = random_matrix(tokens, 352, 0), ids, torch.rand(tokens, 3, generator=generator)
    with emulate() as launches:
        output = gemm.experts(layer.operands(*call, "cpu"), layer.intermediate, layer.gate, bits)
    assert launches[-2].workgroups <= 16
    assert_rows_close(output, layer.expected(*call, bits), 0.004 if bits == 16 else 0.03)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(("hidden", "intermediate", "experts", "top_k"), [(2880, 2880, 32, 4), (7168, 256, 384, 6)])
def test_a_layer_of_experts_has_few_plans(bits, hidden, intermediate, experts, top_k):
    plans = set()
    for tokens in (*range(1, 300), *range(300, 20000, 61)):
        down = Problem(tokens * top_k, hidden, intermediate, MI355X, activation_bits=bits, experts=experts)
        plans |= {(1, choose(down._replace(n=2 * intermediate, k=hidden, top_k=top_k))), (2, choose(down))}
    assert len(plans) <= 14


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2880, 2880), (512, 16384), (28672, 8192), (151936, 896)])
def test_a_dense_layer_has_few_plans(bits, n, k):
    rows = [*range(1, 257), *range(264, 8193, 8)]
    assert len({choose(Problem(m, n, k, MI355X, activation_bits=bits)) for m in rows}) <= 16


@pytest.mark.parametrize("bits", [8, 16])
def test_the_tuners_plans_all_serve_the_mode(bits):
    for m in (1, 64, 4096):
        plans = backend_for("gfx950").contenders(problem := Problem(m, 4096, 8192, MI355X, activation_bits=bits))
        assert len(plans) > 3 and all(plan.prepare(problem).steps for plan in plans)


def test_a_plan_that_cannot_serve_a_mode_says_so():
    problem, pipelined = Problem(8, 64, 1024, MI355X, activation_bits=16), PIPELINED_COSTS_8[0][0]
    with pytest.raises(ValueError, match="takes 4-bit activations, not 16"):
        gfx950_plain_plan(problem).prepare(problem)
    with pytest.raises(ValueError, match="takes 4- or 8-bit activations"):
        pipelined.prepare(problem)
    with pytest.raises(ValueError, match="'stages'"):
        replace(pipelined, stages=3).prepare(problem._replace(activation_bits=8))


# The estimates that the docs give. Zeros take the same instructions as other values, and emulate far faster.
as_documented = pytest.mark.skipif(triton.__version__ != "3.6.0", reason="the docs' estimates are for Triton 3.6.0")


def estimate(call):
    with emulate() as launches, torch.no_grad():
        call()
    assert not any(launch.spills for launch in launches)
    return estimate_call(launches)


def dense_estimate(m, n, k, bits, rotation=None):
    layer = mxfp4_mm.MXFP4Linear(k, n, bias=False, activation_bits=bits, rotation=rotation)
    return estimate(functools.partial(layer, torch.zeros(m, k, dtype=torch.bfloat16)))


@pytest.mark.slow
@as_documented
@pytest.mark.parametrize(
    ("layer", "tokens", "bits", "most"),
    [
        ("moe-mxfp4-257", 16, 4, 1.45),
        ("moe-mxfp4-257", 128, 4, 1.45),
        ("moe-mxfp4-33", 16, 4, 1.45),
        ("moe-mxfp4-33", 128, 4, 1.75),
        ("gpt-oss-120b", 1, 16, 1.7),
        ("gpt-oss-120b", 16, 16, 1.45),
        ("gpt-oss-120b", 128, 16, 1.45),
    ],
)
def test_experts_are_estimated_near_their_floor(layer, tokens, bits, most):
    case = Case(LAYERS[layer], tokens, "even", bits)
    assert estimate(case.call()) <= most * case.description()["floor_us"]


@pytest.mark.slow
@as_documented
@pytest.mark.parametrize(("experts", "intermediate"), [(33, 512), (257, 256)])
def test_one_more_expert_is_no_cliff(experts, intermediate):
    layer = mxfp4_mm.MXFP4Experts(experts, 7168, intermediate, activation_bits=4)
    x, weights = torch.zeros(16, 7168, dtype=torch.bfloat16), torch.ones(16, 9)
    steps = [(16, 17), (21, 22), (25, 26), (32, 33), (42, 43), (51, 52), (64, 65), (85, 86), (128, 129)]
    for counts in itertools.takewhile(lambda counts: counts[1] <= experts, steps):
        routings = [torch.arange(144, dtype=torch.int32).view(16, 9) % count for count in counts]
        before, after = (estimate(functools.partial(layer, x, ids, weights)) for ids in routings)
        assert after <= 1.1 * before, counts


@pytest.mark.slow
@as_documented
@pytest.mark.parametrize("shape", [(1, 8192, 8192), (16, 4096, 4096), (8, 28672, 4096), (1, 151936, 896)], ids=str)
def test_few_rows_cost_about_the_same_in_every_mode(shape):
    four, *others = (dense_estimate(*shape, bits) for bits in (4, 8, 16))
    assert max(others) <= 1.1 * four


@pytest.mark.slow
@as_documented
@pytest.mark.parametrize(("bits", "petaflops"), [(8, 1.5), (16, 1.0)])
def test_many_rows_keep_the_matrix_units_busy(bits, petaflops):
    shape = 2048, 4096, 4096
    assert 2 * math.prod(shape) / dense_estimate(*shape, bits) / 1e9 >= petaflops


@pytest.mark.slow
@as_documented
@pytest.mark.parametrize(
    ("shape", "most"), [((4, 2880, 512), 0.5), ((1, 8192, 8192), 2.7), ((16, 4096, 4096), 1), ((2048, 4096, 4096), 1)]
)
def test_a_rotation_of_32_adds_few_microseconds(shape, most):
    assert dense_estimate(*shape, 4, torch.zeros(32, 32)) <= dense_estimate(*shape, 4) + most
