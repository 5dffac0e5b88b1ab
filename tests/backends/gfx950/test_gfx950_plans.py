"""What gfx950's plans compile to, execute and cost, and what its heuristic and tuner propose."""

import functools
import re
import statistics

import pytest
import triton
from cases import MI355X, assert_right, random_input, run_plan

import reference
from mxfp4_mm.backends.gfx950.plans import GFX950_BACKEND
from mxfp4_mm.emulator import emulate
from mxfp4_mm.emulator.timing.report import costs_of, estimate_call
from mxfp4_mm.leaderboard.configs import GFX950_GLUON, GFX950_PLAIN, RANKED_SHAPES, TEST_SHAPES
from mxfp4_mm.runtime.problem import Problem
from submission import custom_kernel

plan_from_entry = GFX950_BACKEND.plan_from_entry
ranked = pytest.mark.parametrize("shape", RANKED_SHAPES, ids=str)
S2, S5, S6, LARGE = (16, 2112, 7168), (64, 7168, 2048), (256, 3072, 1536), (4096, 4096, 2048)

# Instructions a wave in the main kernel of leaderboard entry 748314.
HIP_ENTRY = dict(zip(RANKED_SHAPES, [347, 545, 347, 347, 600, 603], strict=True))


def candidate_plans(*shape):
    return GFX950_BACKEND.contenders(Problem(*shape, MI355X))


def chosen_plan(*shape):
    return GFX950_BACKEND.choose(Problem(*shape, MI355X))


@functools.lru_cache(maxsize=1)
def ranked_case(shape):
    data = reference.generate_input(*shape, RANKED_SHAPES[shape], "cpu")
    return data, reference.ref_kernel(data)


@functools.cache
def checked_launches(shape, plan):
    (a, _, _, b, scales), expected = ranked_case(shape)
    with emulate() as launches:
        assert_right(run_plan(a, b, scales, shape[1], plan=plan), expected)
    return launches


def converts_in(launches):
    return set(
        re.findall(r"^\s*(v_cvt_scalef32_pk_fp4_\w+)", "\n".join(launch.asm for launch in launches), re.MULTILINE)
    )


def assert_native(launches):
    asm = "\n".join(launch.asm for launch in launches)
    multiplies = re.findall(r"^\s*v_mfma.*", asm, re.MULTILINE)
    assert multiplies and all("v_mfma_scale_f32" in line and "cbsz:4 blgp:4" in line for line in multiplies)
    assert converts_in(launches)
    assert not any(launch.spills for launch in launches)


def plain_launches(shape):
    return checked_launches(shape, plan_from_entry(GFX950_PLAIN[shape]))


@functools.cache
def upload_launches(shape):
    data = reference.generate_input(*shape, (TEST_SHAPES | RANKED_SHAPES)[shape], "cpu")
    with emulate() as launches:
        assert_right(custom_kernel(data), reference.ref_kernel(data))
    return launches


@pytest.mark.parametrize("shape", TEST_SHAPES | RANKED_SHAPES, ids=str)
def test_an_official_shape_converts_from_f32_and_reduces_a_long_k(shape):
    launches = upload_launches(shape)
    assert [launch.name for launch in launches] == ["shared_rows_gemm", *["reduce_partials"] * (shape[2] > 4096)]
    assert converts_in(launches) == {"v_cvt_scalef32_pk_fp4_f32"}
    assert_native(launches)
    assert not any(launch.lds_conflicts for launch in launches)


@ranked
def test_a_ranked_shapes_gemm_is_lean(shape):
    launch = upload_launches(shape)[0]
    assert launch.l1_accesses <= 1.15 * launch.l1_accesses_needed
    assert launch.instructions_per_wave <= HIP_ENTRY[shape]
    assert launch.workgroups == 256 or shape not in (S5, S6)


@ranked
def test_the_plain_plans_use_the_fp4_hardware_and_do_not_spill(shape):
    assert_native(plain_launches(shape))


def ranked_estimate(launches):
    return statistics.geometric_mean(estimate_call(launches(shape)) for shape in RANKED_SHAPES)


def test_the_estimate_puts_the_pinned_plans_ahead_of_the_plain_ones():
    assert ranked_estimate(upload_launches) <= 0.93 * ranked_estimate(plain_launches)


@pytest.mark.skipif(triton.__version__ != "3.6.0", reason="the leaderboard's runner has Triton 3.6.0")
def test_the_ranked_estimate():
    assert ranked_estimate(upload_launches) <= 7.75


def launches_of(shape, plan, view=lambda a: a):
    data = a, _, _, b, scales = random_input(shape, "cpu")
    with emulate() as launches:
        assert_right(run_plan(view(a), b, scales, shape[1], plan=plan), reference.ref_kernel(data))
    return launches


@pytest.mark.parametrize("shape", [S5, S6], ids=str)
def test_a_transposed_a_does_not_spill(shape):
    assert_native(launches_of((40, 224, shape[2]), chosen_plan(*shape), lambda a: a.T.contiguous().T))


# Every workgroup executes the same instructions.
@pytest.mark.parametrize("shape", [(256, 256, 2048), pytest.param(LARGE, marks=pytest.mark.slow)], ids=str)
def test_the_large_kernel_is_mostly_mfma_and_loads_a_step_ahead(shape):
    m, n, k = shape
    _, gemm = launches = launches_of(shape, chosen_plan(*LARGE))
    assert_native(launches)
    assert gemm.instructions <= 4 * (m // 16) * (n // 16) * (k // 128)
    assert gemm.lds_conflicts == 0
    waits = costs_of(gemm).loop_waits
    assert waits and all(wait.steps >= 1 for wait in waits)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2880, 2880), (512, 16384), (28672, 8192), (151936, 896)])
def test_every_m_to_8192_needs_few_kernels(n, k):
    variants = set()
    for m in [*range(1, 257), *range(264, 8193, 8)]:
        for kernel, _, _, arguments in chosen_plan(m, n, k).prepare(Problem(m, n, k, MI355X)).steps:
            variants.add((kernel, *(item for item in arguments.items() if item[0] not in kernel.do_not_specialize)))
    assert len(variants) <= 14


@pytest.mark.slow
@pytest.mark.parametrize("m", [4 << doubling for doubling in range(11)])
def test_one_more_row_is_no_cliff(m):
    """Past a power of two, the plan changes or the tiles need another round."""
    before, after = (estimate_call(launches_of((rows, 4096, 1024), None)) for rows in (m, m + 1))
    assert 0.9 * before <= after <= 1.35 * before


@pytest.mark.parametrize("shape", [(1, 4096, 14336), (16, 28672, 8192), (64, 2880, 2880), (4096, 4096, 4096)], ids=str)
def test_the_plain_setting_covers_unpinned_shapes(shape, monkeypatch):
    monkeypatch.setattr("mxfp4_mm.backends.gfx950.plans.GFX950_USE_PLAIN", True)
    assert chosen_plan(*shape).kernel == "dot_scaled"


@ranked
def test_the_tuner_has_both_tables_plans_and_spells_each_candidate_as_an_entry(shape):
    plans = candidate_plans(*shape)
    assert {plan_from_entry(table[shape]) for table in (GFX950_GLUON, GFX950_PLAIN)} <= set(plans)
    assert [plan_from_entry(plan.entry()) for plan in plans] == plans and len(plans) <= 40


def test_a_candidate_of_the_tuner_runs_the_bf16_convert():
    plan = next(plan for plan in candidate_plans(4, 2880, 512) if plan.convert == "bf16")
    assert converts_in(launches_of((4, 64, 512), plan)) == {"v_cvt_scalef32_pk_fp4_bf16"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "plan"),
    [(shape, plan) for shape in RANKED_SHAPES for plan in candidate_plans(*shape) if plan.kernel != "aiter"],
    ids=str,
)
def test_every_candidate_passes(shape, plan):
    assert_native(checked_launches(shape, plan))
