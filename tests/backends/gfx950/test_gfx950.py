"""Every gfx950 kernel's numbers, on the emulator, where a stray address, a race or a hazard also fails the test."""

from dataclasses import replace

import pytest
import torch
import triton
from cases import MI355X, assert_right, random_matrix, run_plan
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import reference
from mxfp4_mm.backends.gfx950.dot_scaled import DotScaledPlan
from mxfp4_mm.backends.gfx950.pipelined import PipelinedPlan
from mxfp4_mm.backends.gfx950.quantize_once import quantize_schedule
from mxfp4_mm.backends.gfx950.shared_rows_plan import SharedRowsPlan
from mxfp4_mm.backends.portable.plans import PortablePlan
from mxfp4_mm.emulator import emulate
from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.runtime.problem import Problem


def tiled(kind, block_m, block_n, block_k, **options):
    return kind(block_m=block_m, block_n=block_n, block_k=block_k, **options)


# The first of each is the one that the tests of special values use.
TILES = {
    "shared_rows": [
        tiled(SharedRowsPlan, 16, 112, 1024, warps=8, group_lanes=2, interleave=True),
        tiled(SharedRowsPlan, 16, 16, 512, k_warps=4, group_lanes=4),
        tiled(SharedRowsPlan, 32, 96, 1536, warps=8, k_warps=2, group_lanes=2),
        tiled(SharedRowsPlan, 32, 64, 512, warps=2, mfma=32),
    ],
    "dot_scaled": [
        tiled(DotScaledPlan, 16, 32, 256),
        tiled(DotScaledPlan, 4, 128, 256),
        tiled(DotScaledPlan, 32, 64, 512, mfma=32),
    ],
    "quantize_once": [tiled(DotScaledPlan, 32, 64, 256, quantize_once=True)],
    "pipelined": [tiled(PipelinedPlan, 64, 64, 256, stages=4), tiled(PipelinedPlan, 128, 128, 256, warps=8)],
    "portable": [tiled(PortablePlan, 16, 32, 256), tiled(PortablePlan, 32, 64, 256)],
}
FIRSTS = [tiles[0] for tiles in TILES.values()]
each_quantizer = pytest.mark.parametrize(
    "plan", FIRSTS + [replace(plan, convert="bf16") for plan in FIRSTS[:2]], ids=lambda plan: str(plan)
)

# The emulator counts the gaps in a view as out of bounds.
VIEWS = {
    "contiguous": lambda a: a,
    "sliced": lambda a: a.new_empty(2 * len(a), a.shape[1] + 64)[::2, 32:-32].copy_(a),
    "unaligned": lambda a: a.new_empty(len(a), a.shape[1] + 3)[:, 1:-2].copy_(a),
    "spaced": lambda a: a.new_empty(len(a), 2 * a.shape[1])[:, ::2].copy_(a),
    "transposed": lambda a: a.T.contiguous().T,
    "repeated": lambda a: a[:1].expand_as(a),
}


def multiply(plan, a, b, bias=None):
    """The kernel's answer and the right one. The scales' padding is NaN."""
    codes, scales = reference.quantize(b)
    with emulate():
        output = run_plan(a, shuffle_codes(codes), shuffle_scales(scales), len(b), bias, plan)
    expected = reference.dequantize(*reference.quantize(a)) @ reference.dequantize(codes, scales).T
    return output, (expected if bias is None else expected + bias).to(a.dtype)


def draw_options(random, plan):
    options = {"split_k": random.choice([1, 1, 2, 5]), "group_m": random.choice([1, 3])}
    if type(plan) is not PortablePlan:
        options |= {"convert": random.choice(["f32", "bf16"]), "xcds": random.choice([1, 8])}
    return replace(plan, **options)


def check_a_ragged_problem(random, plan, most):
    m, n, groups = (random.randint(1, limit) for limit in most)
    dtype = random.choice([torch.bfloat16, torch.float16])
    a = VIEWS[random.choice(list(VIEWS))](random_matrix(m, 32 * groups, 0, dtype=dtype))
    bias = random.choice([None, torch.linspace(-9, 9, n, dtype=dtype)])
    assert_right(*multiply(plan, a, random_matrix(n, 32 * groups, 1), bias))


# Every example is a compile: they are few, evenly drawn, and not shrunk.
@pytest.mark.parametrize("plan", [plan for tiles in TILES.values() for plan in tiles], ids=str)
@settings(max_examples=2, phases=[Phase.generate])
@given(random=st.randoms(use_true_random=True))
def test_ragged_shapes_and_strides(plan, random):
    random.seed(f"{plan}{random.random()}")
    check_a_ragged_problem(random, draw_options(random, plan), (70, 300, 80))


@settings(max_examples=8, phases=[Phase.generate])
@given(random=st.randoms(use_true_random=True))
def test_ragged_shapes_through_the_heuristic(random):
    most = random.choice([(20, 300, 40), (20, 300, 400), (130, 4000, 40), (256, 4000, 24), (600, 600, 24)])
    check_a_ragged_problem(random, None, most)


@pytest.mark.parametrize("m", [250, 326])
def test_rows_past_the_large_tiles_take_a_launch_of_their_own(m):
    plan = tiled(PipelinedPlan, 64, 64, 256, large_rows=256)
    assert len(plan.prepare(Problem(m, 72, 288, MI355X)).steps) == 2 + (m > 256)
    bias = torch.linspace(-9, 9, 72, dtype=torch.bfloat16)
    assert_right(*multiply(plan, random_matrix(m, 288, 0), random_matrix(72, 288, 1), bias))


@pytest.mark.parametrize("convert", ["f32", "bf16"])
def test_the_hardware_convert_gives_the_golden_bytes(golden, convert):
    a = golden["blocks"]
    codes, scales = torch.empty_like(golden["blocks_codes"]), torch.empty_like(golden["blocks_scales"])
    (launch,) = quantize_schedule(Problem(len(a), 1, 32, MI355X, a.dtype, a.stride()), convert).steps
    with emulate() as launches:
        launch.kernel[launch.grid](a, codes, scales, **launch.arguments)
    assert f"v_cvt_scalef32_pk_fp4_{convert}" in launches[0].asm
    assert torch.equal(codes, golden["blocks_codes"]) and torch.equal(scales, golden["blocks_scales"])


@each_quantizer
def test_golden_groups_through_each_fused_quantizer(golden, plan):
    output, _ = multiply(plan, golden["blocks"].view(-1, 64), torch.eye(64))
    expected = reference.dequantize(golden["blocks_codes"], golden["blocks_scales"]).view(-1, 64)
    assert torch.equal(output.double(), expected)


@each_quantizer
def test_nan_and_inf_spoil_their_own_row_and_no_other(plan):
    a = random_matrix(21, 64, 0)
    a[0, 0], a[5, 33], a[6, 62], a[20, 63] = torch.nan, torch.inf, -torch.inf, torch.nan
    a.view(torch.int16)[9, 7], a.view(torch.int16)[10, 8] = -1, 0x7F81  # NaNs with the most and the fewest bits set
    output, expected = multiply(plan, a, torch.eye(64))
    assert expected.isnan().all(dim=1).sum() == 6
    assert_right(output, expected)


@each_quantizer
def test_zero_tiny_and_huge_groups_are_exact(plan):
    sizes = torch.tensor([0.0, -0.0, 2.0**-132, 2.0**-128, 2.0**-126, 2.0**-124, 2.0**124])
    a = (random_matrix(len(sizes), 64, 0) * sizes[:, None]).bfloat16()
    output, expected = multiply(plan, a, torch.eye(64))
    assert expected[3:].any(dim=1).all() and torch.equal(output, expected)


@pytest.mark.parametrize("plan", FIRSTS, ids=str)
def test_the_least_scale_of_b_is_not_zero_and_the_greatest_is_nan(plan):
    b = torch.eye(64) * 2.0**-126
    b[9, 40] = torch.nan
    output, expected = multiply(plan, random_matrix(5, 64, 0) * 2.0**120, b)
    assert expected.isnan().sum() == 5 and expected[:, 10:].any()
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


def test_a_store_behind_a_branch_leaves_the_product_whole(monkeypatch):
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    assert_right(*multiply(tiled(DotScaledPlan, 16, 128, 256), random_matrix(5, 512, 0), random_matrix(256, 512, 1)))


def test_no_convert_writes_a_register_that_an_mfma_has_in_flight():
    plan = tiled(
        SharedRowsPlan, 16, 64, 3584, warps=16, k_warps=4
    )  # So short of registers that each is reused at once.
    assert_right(*multiply(plan, random_matrix(16, 7168, 0), random_matrix(16, 7168, 1)))


@pytest.mark.parametrize("plan", FIRSTS, ids=str)
def test_a_new_m_needs_no_new_kernel(plan, monkeypatch):
    b = torch.eye(64)
    multiply(plan, random_matrix(5, 64, 0), b)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **facts: pytest.fail(facts["repr"]))
    for m in (1, 16, 37):
        assert_right(*multiply(plan, random_matrix(m, 64, 0), b))


@pytest.mark.parametrize(
    ("plan", "change"),
    [
        (TILES["shared_rows"][0], {"block_k": 256}),
        (TILES["shared_rows"][0], {"block_m": 8}),
        (TILES["shared_rows"][0], {"mfma": 32}),
        (TILES["shared_rows"][0], {"convert": "fp8"}),
        (TILES["shared_rows"][0], {"split_k": 0}),
        (TILES["shared_rows"][0], {"block_n": 32.0}),
        (TILES["shared_rows"][0], {"block_n": 72}),
        (TILES["shared_rows"][0], {"k_warps": 3}),
        (TILES["shared_rows"][0], {"block_k": 768}),
        (TILES["pipelined"][0], {"warps": 8}),
        (TILES["pipelined"][0], {"block_k": 512}),
        (TILES["pipelined"][1], {"stages": 5}),
        (TILES["shared_rows"][0], {"block_n": 512}),
        (TILES["shared_rows"][0], {"group_lanes": 8}),
        (TILES["dot_scaled"][0], {"warps": 1}),
        (TILES["dot_scaled"][0], {"block_k": 64}),
        (TILES["dot_scaled"][0], {"b_cache": ".wt"}),
        (TILES["portable"][0], {"stages": "2"}),
    ],
    ids=str,
)
def test_a_plan_names_the_field_that_it_cannot_take(plan, change):
    with pytest.raises(ValueError, match=f"'{next(iter(change))}' of the {plan.kernel} kernel must be"):
        replace(plan, **change)
