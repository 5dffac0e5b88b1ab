"""Each Hopper kernel on the GPU, whichever shapes the heuristic would give it."""

import pytest
import torch
from cases import assert_right, random_matrix, run_plan
from float64 import Layer, assert_rows_close

import mxfp4_mm
import reference
from mxfp4_mm.backends.hopper.lanes import HopperLanesPlan
from mxfp4_mm.backends.hopper.wgmma import HopperWgmmaPlan, dense_config
from mxfp4_mm.cli.machine import require_gpu
from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.leaderboard.configs import RANKED_SHAPES, TEST_SHAPES
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.problem import Operands

pytestmark = pytest.mark.gpu

WGMMA_PLANS = [
    HopperWgmmaPlan(block_m=176),
    HopperWgmmaPlan(block_m=16, stages=2),
    HopperWgmmaPlan(block_m=96, block_n=192),
    HopperWgmmaPlan(block_m=72, split_k=2),
    HopperWgmmaPlan(block_m=40, block_n=64, interleave=2),
    HopperWgmmaPlan(block_m=16, block_n=64, interleave=3, split_k=4, fused=True),
    HopperWgmmaPlan(block_m=8, split_k=8, fused=True),
    HopperWgmmaPlan(block_m=8, block_n=64, fused=True),
    HopperWgmmaPlan(block_m=136, stream_k=True),
]
# Also the tallest tiles and the shorter stages. With 16 bits, the fused ones gather A.
WIDER_PLANS = [
    *((plan, bits) for plan in WGMMA_PLANS for bits in (8, 16)),
    (HopperWgmmaPlan(block_m=256), 16),
    (HopperWgmmaPlan(block_m=192, stream_k=True), 8),
    (HopperWgmmaPlan(block_m=256, fused=True), 16),
    (HopperWgmmaPlan(block_m=136, block_n=192, fused=True), 16),
    (HopperWgmmaPlan(block_m=24, block_n=64, interleave=2, split_k=2, fused=True), 16),
]
PLANS = [
    HopperLanesPlan(block_m=8, block_n=16, warps=16),
    HopperLanesPlan(block_m=8, block_n=32, warps=8, share=2),
    HopperLanesPlan(block_m=16, block_n=64, warps=16, share=4),
    *WGMMA_PLANS,
]
plans = pytest.mark.parametrize("plan", PLANS, ids=str)
# Tails in M, N and K for every tile, and enough steps to use each stage twice.
M, N, K = 261, 139, 2592


@pytest.fixture(autouse=True)
def needs_hopper():
    if require_gpu() != "sm90":
        pytest.skip("needs a Hopper GPU")


def multiply(plan, a, codes, scales, bias=None):
    """The kernel's answer, and the float64 one rounded once."""
    expected = reference.dequantize(*reference.quantize(a)) @ reference.dequantize(codes, scales).T
    output = run_plan(a, shuffle_codes(codes), shuffle_scales(scales), len(codes), bias, plan)
    return output, (expected if bias is None else expected + bias).to(a.dtype)


@plans
def test_ragged_shapes(plan):
    assert_right(*multiply(plan, random_matrix(M, K, 0, "cuda"), *mxfp4_mm.quantize(random_matrix(N, K, 1, "cuda"))))


@plans
def test_transposed_float16_with_a_bias(plan):
    a = random_matrix(19, 160, 0, "cuda", torch.float16).T.contiguous().T
    bias = random_matrix(1, 96, 2, "cuda", torch.float16)[0, :72]
    assert_right(*multiply(plan, a, *mxfp4_mm.quantize(random_matrix(72, 160, 1, "cuda")), bias))


@plans
@pytest.mark.parametrize("a_exponent", [-127, -6, 0, 126])
def test_every_weight_scale_is_exact(plan, a_exponent):
    """One product an output. A reaches 2^128 and B 6 x 2^127, which bfloat16 cannot hold."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (2 * N, K // 2), dtype=torch.uint8, generator=generator).cuda()
    a = torch.zeros(M, K, dtype=torch.bfloat16, device="cuda")
    a[range(M), torch.randint(K, (M,), generator=generator)] = 3.75 * 2.0**a_exponent
    for rows, first in ((slice(N), 0), (slice(N, None), 255 - N)):
        scales = (first + torch.arange(N, device="cuda")).to(torch.uint8)[:, None].expand(N, K // 32)
        output, expected = multiply(plan, a, codes[rows], scales)
        assert expected[expected.isfinite()].any()
        assert torch.equal(output, expected)


@plans
@pytest.mark.parametrize(("row", "group"), [(0, 0), (25, 46), (110, 9), (N - 1, K // 32 - 1)])
@pytest.mark.parametrize("shift", [-125, -124, -40, -29, -28, 28, 29, 40, 110])
def test_a_weight_scale_far_from_its_rows_is_exact_wherever_it_lies(plan, row, group, shift):
    """A is zero outside that group, so that a small one is not lost in the sum."""
    codes, scales = mxfp4_mm.quantize(random_matrix(N, K, 1, "cuda"))
    scales[row], scales[row, group] = 125, 125 + shift
    a = torch.zeros(M, K, dtype=torch.bfloat16, device="cuda")
    a[:, 32 * group : 32 * group + 32] = random_matrix(M, 32, 0, "cuda") * 2.0 ** -(shift // 3)
    assert torch.equal(*multiply(plan, a, codes, scales))


@plans
@pytest.mark.parametrize("shift", [-100, -30, -29, -28, -27, -20])
def test_a_group_of_a_far_below_its_neighbour_is_exact(plan, shift):
    a, b = random_matrix(M, K, 0, "cuda"), torch.zeros(N, K, device="cuda")
    a[:, :32], b[:, 32:64] = 4.0, random_matrix(N, 32, 1, "cuda")
    a[3::7, 32:64] *= 2.0**shift
    output, expected = multiply(plan, a, *mxfp4_mm.quantize(b))
    assert expected[3].any() and torch.equal(output, expected)


@pytest.mark.parametrize(
    ("plan", "bits", "dtype"),
    [(*each, torch.bfloat16) for each in WIDER_PLANS] + [(*each, torch.float16) for each in WIDER_PLANS if 16 in each],
    ids=str,
)
def test_ragged_shapes_with_wider_activations(plan, bits, dtype):
    """Row 5 of the weights and row 9 of A are out of the usual loop's range."""
    a, (codes, scales) = random_matrix(M, K, 0, "cuda", dtype), mxfp4_mm.quantize(random_matrix(N, K, 1, "cuda"))
    scales[5, :-1] -= 40
    a[9] *= 1 if dtype == torch.float16 else 2.0**90
    output = gemm(Operands(a, shuffle_codes(codes), shuffle_scales(scales)), N, bits, plan)
    expected = a.double() @ reference.dequantize(codes, scales).T
    errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.04 if bits == 8 else torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("plan", [plan for plan, bits in WIDER_PLANS if bits == 16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_ragged_16_bit_weights_of_any_spread_are_exact(plan, dtype):
    """An output is one product. In float16, the last rows' sums overflow on their way to the faintest window."""
    generator, levels = torch.Generator().manual_seed(0), torch.tensor([140, 136, 125, 111, 104, 97, 92, 60, 3, 0])
    codes = torch.randint(256, (N, K // 2), dtype=torch.uint8, generator=generator).cuda()
    scales = levels[torch.randint(len(levels), (N, K // 32), generator=generator)].to(torch.uint8).cuda()
    scales[:32, :40], scales[32:64] = 100, scales[32:64].clamp(max=121)
    for largest in (2.0**-3, 2.0**15):
        a = torch.zeros(M, K, dtype=dtype, device="cuda")
        a[range(M), torch.randint(K, (M,), generator=generator)] = torch.where(torch.arange(M) < 200, 0.75, largest).to(
            a
        )
        a[:100] *= 2.0**14
        output = gemm(Operands(a, shuffle_codes(codes), shuffle_scales(scales)), N, 16, plan)
        assert torch.equal(output, (a.double() @ reference.dequantize(codes, scales).T).to(dtype))


@pytest.mark.parametrize("plan", [plan for plan, bits in WIDER_PLANS if bits == 16], ids=str)
@pytest.mark.parametrize(("largest", "least"), [(132, 0), (133, 1), (195, 63), (196, 64), (230, 97)])
def test_a_bfloat16_group_just_below_its_rows_reach_is_exact(plan, largest, least):
    """Its multiplier is 0, so only the scan of the scales can tell. Each row has it in another place."""
    codes = torch.randint(256, (N, K // 2), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).cuda()
    scales, a = torch.full((N, K // 32), largest, dtype=torch.uint8).cuda(), torch.zeros(8, K).cuda()
    for row, group in ((0, 0), (25, 46), (110, 13), (N - 1, K // 32 - 1)):
        faint = scales.clone()
        faint[row, group], a[:] = least, 0
        a[range(8), range(32 * group, 32 * group + 8)] = 2.0**20
        output = gemm(Operands(a.bfloat16(), shuffle_codes(codes), shuffle_scales(faint)), N, 16, plan)
        expected = (a.double() @ reference.dequantize(codes, faint).T).bfloat16()
        assert expected[:, row].any() and torch.equal(output, expected)


def test_16_bit_rows_that_cannot_be_gathered():
    a, (codes, scales) = random_matrix(M, K + 8, 0, "cuda"), mxfp4_mm.quantize(random_matrix(N, K, 1, "cuda"))
    plan, weights = HopperWgmmaPlan(block_m=256, fused=True), (shuffle_codes(codes), shuffle_scales(scales))
    for view in (a[:, 8:], a[:, 1:-7], a[:, :K].T.contiguous().T, a[:1, :K].expand(M, K)):
        outputs = [gemm(Operands(each, *weights), N, 16, plan) for each in (view, view.contiguous())]
        assert torch.equal(*outputs)


@pytest.mark.parametrize("plan", [WGMMA_PLANS[0], WGMMA_PLANS[2], WGMMA_PLANS[7]], ids=str)
def test_ragged_waves_of_tiles_keep_each_spans_factor(plan):
    """Large values get factors other than 1. The next copy into a stage must not overtake their loads."""
    m = 24 * plan.block_m + 5
    a, (codes, scales) = random_matrix(m, K, 0, "cuda"), mxfp4_mm.quantize(random_matrix(8 * N, K, 1, "cuda"))
    a[m // 2 :] *= 2.0**20
    output, expected = multiply(plan, a, codes, scales)
    assert ((output - expected).abs() <= expected.abs().amax(1, keepdim=True) / 128).all()


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("m", [130, 270, 700, 1500, 3300], ids=lambda m: f"ragged {m}" if m == 1500 else str(m))
def test_stream_k_shares_any_number_of_tiles(m, bits):
    """From many blocks a tile to whole waves first. Each span of A has a factor of its own."""
    a, (codes, scales) = random_matrix(m, K, 0, "cuda"), mxfp4_mm.quantize(random_matrix(24 * N, K, 1, "cuda"))
    a *= 2.0 ** (20 + torch.arange(K, device="cuda") // 512 % 3)
    output = gemm(Operands(a, shuffle_codes(codes), shuffle_scales(scales)), 24 * N, bits, WGMMA_PLANS[8])
    rounded = reference.dequantize(*reference.quantize(a)) if bits == 4 else a.double()
    assert_rows_close(output, (rounded @ reference.dequantize(codes, scales).T).cpu(), 0.04 if bits == 8 else 0.003)


def test_stream_k_in_graphs_that_compete_for_the_sms():
    """A replay must not trust the flags or the partial sums of the one before."""
    codes, scales = mxfp4_mm.quantize(random_matrix(24 * N, K, 1, "cuda"))
    weights, streams = (shuffle_codes(codes), shuffle_scales(scales)), [torch.cuda.Stream(-i) for i in range(2)]
    inputs = [random_matrix(M, K, seed, "cuda") for seed in range(3)]
    expected = [gemm(Operands(a, *weights), 24 * N, 4, WGMMA_PLANS[8]) for a in inputs]
    replays, outputs = [], []
    for stream in streams:
        a, graph = inputs[0].clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replays.append((stream, graph, a, gemm(Operands(a, *weights), 24 * N, 4, WGMMA_PLANS[8])))
    torch.cuda.synchronize()
    for i in range(60):
        stream, graph, a, output = replays[i % 2]
        with torch.cuda.stream(stream):
            a.copy_(inputs[i % 3])
            graph.replay()
            outputs.append(output.clone())
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected[i % 3]) for i, output in enumerate(outputs))


def awkward_data(kind, k):
    """Of one sign, under weights that add up or that cancel, or with huge channels whose weights are zero."""
    generator = torch.Generator("cuda").manual_seed(0)
    a, b = (torch.randn(rows, k, device="cuda", generator=generator) for rows in (M, 8 * N))
    if kind == "outliers":
        a[:, 700::2048], b[:, 700::2048] = 2e4, 0
    else:
        a, b = a.relu(), b.abs()
    if kind == "cancelling":
        b[:, k // 2 :] *= -1
    return a.bfloat16(), *mxfp4_mm.quantize(b)


@pytest.mark.parametrize("kind", ["positive", "cancelling", "outliers"])
@pytest.mark.parametrize("plan", WGMMA_PLANS, ids=str)
def test_an_8_bit_row_is_the_same_under_every_plan(plan, kind):
    """Only the order of the float32 additions may differ, which seldom changes the rounded result."""
    a, codes, scales = awkward_data(kind, K)
    weights = shuffle_codes(codes), shuffle_scales(scales)
    alone = torch.cat([gemm(Operands(row, *weights), 8 * N, 8) for row in a.split(1)])
    assert_rows_close(gemm(Operands(a, *weights), 8 * N, 8, plan), alone.cpu().double(), 0.002)


@pytest.mark.parametrize("plan", [WGMMA_PLANS[0], WGMMA_PLANS[4], WGMMA_PLANS[8]], ids=str)
def test_8_bit_sums_of_positive_data_stay_within_half_a_percent(plan):
    a, codes, scales = awkward_data("positive", 28672)
    output = gemm(Operands(a, shuffle_codes(codes), shuffle_scales(scales)), 8 * N, 8, plan)
    assert_rows_close(output, (a.double() @ reference.dequantize(codes, scales).T).cpu(), 0.005)


@pytest.mark.parametrize("plan", [*WGMMA_PLANS[:5], WGMMA_PLANS[8]], ids=str)
@pytest.mark.parametrize(("bits", "dtype"), [(4, torch.bfloat16), (16, torch.float16)], ids=str)
def test_ragged_scales_that_fill_more_stages_than_there_are(plan, bits, dtype):
    """A row's largest scale may lie in any of them."""
    smem = dense_config(plan, N, K, bits).smem
    k = 256 * (smem.stages * smem.scale_blocks + 5) * plan.split_k + 96
    a, (codes, scales) = random_matrix(20, k, 0, "cuda", dtype), mxfp4_mm.quantize(random_matrix(N, k, 1, "cuda"))
    scales -= 20
    scales[range(N), torch.linspace(0, k // 32 - 1, N).long()] += 20
    output = gemm(Operands(a, shuffle_codes(codes), shuffle_scales(scales)), N, bits, plan)
    rounded = reference.dequantize(*reference.quantize(a)) if bits == 4 else a.double()
    assert_rows_close(output, (rounded @ reference.dequantize(codes, scales).T).cpu(), 0.003)


@pytest.mark.parametrize("plan", WGMMA_PLANS[:3], ids=str)
def test_a_long_k_takes_the_usual_loop_whether_or_not_it_fills_its_blocks(plan):
    """Its scales fill several stages. Any other loop would round these sums differently."""
    a, codes, scales = awkward_data("positive", 28672 + 32)
    a[:, -32:] = 0
    whole = (
        a[:, :-32].contiguous(),
        shuffle_codes(codes[:, :-16].contiguous()),
        shuffle_scales(scales[:, :-1].contiguous()),
    )
    ragged = a, shuffle_codes(codes), shuffle_scales(scales)
    assert torch.equal(*(gemm(Operands(*each), 8 * N, 8, plan) for each in (whole, ragged)))


def test_ragged_resident_a_serves_the_tile_after_one_with_faint_weights():
    """The groupwise loop reorders A in place, and a block takes several tiles."""
    a, b = random_matrix(7, 544, 0, "cuda"), random_matrix(300 * 128, 544, 1, "cuda").float()
    b[::1000, 64:96] *= 2.0**-50
    assert_right(*multiply(HopperWgmmaPlan(block_m=8, fused=True), a, *mxfp4_mm.quantize(b)))


@plans
@pytest.mark.parametrize("sharpness", [12, 40, 200])
def test_no_element_of_a_softmax_is_lost(plan, sharpness):
    """Each output is one element of A, however faint. The rows of some tiles turn wide only late in K."""
    a = (sharpness * random_matrix(M, K, 0, "cuda").float()).softmax(1).bfloat16()
    a[100:, :1536] = random_matrix(M - 100, 1536, 1, "cuda")
    picks = torch.eye(K, device="cuda")[torch.arange(N) * 18 + 91]
    output, expected = multiply(plan, a, *mxfp4_mm.quantize(picks))
    assert expected[:100].any() and torch.equal(output, expected)


@pytest.mark.parametrize("faint", [0, 2.0**-20, 2.0**-60, 2.0**-126], ids="{:.0e}".format)
@pytest.mark.parametrize(("plan", "bits"), [*((plan, 4) for plan in WGMMA_PLANS), *WIDER_PLANS], ids=str)
def test_nan_rows_and_a_dead_head_change_nothing_else(plan, bits, faint):
    a, b = random_matrix(M, K, 0, "cuda"), random_matrix(N, K, 1, "cuda").float()
    b[:, :384] *= faint
    b[7] *= 2.0**12  # In bf16, its base then leaves the scales of zeros out of reach.
    codes, scales = mxfp4_mm.quantize(b)
    weights, padded = (shuffle_codes(codes), shuffle_scales(scales)), a.clone()
    padded[::3], padded[200:], padded[1, 2000] = torch.nan, torch.nan, torch.inf
    clean, output = (gemm(Operands(each, *weights), N, bits, plan) for each in (a, padded))
    finite = padded.isfinite().all(1)
    assert torch.equal(output[finite], clean[finite]) and not output[~finite].isfinite().any()
    rounded = reference.dequantize(*reference.quantize(a)) if bits == 4 else a.double()
    expected = rounded @ reference.dequantize(codes, scales).T
    clean[:, 7] /= 2.0**12
    expected[:, 7] /= 2.0**12
    assert_rows_close(clean, expected.cpu(), 0.04 if bits == 8 else 0.003)


@pytest.mark.parametrize(
    ("plan", "bits"),
    [
        (HopperWgmmaPlan(block_m=128), 4),
        (HopperWgmmaPlan(block_m=160), 8),
        (HopperWgmmaPlan(block_m=192, block_n=192), 16),
        (HopperWgmmaPlan(block_m=16, stages=6), 16),
        (HopperWgmmaPlan(block_m=8, stream_k=True, stages=6), 8),
        (HopperWgmmaPlan(block_m=64, stream_k=True), 4),
        (HopperWgmmaPlan(block_m=32, fused=True), 16),
        (HopperWgmmaPlan(block_m=8, fused=True), 8),
        (HopperWgmmaPlan(block_m=8, block_n=192, split_k=2, fused=True), 16),
    ],
    ids=str,
)
def test_ragged_experts_of_every_height(force_plan, plan, bits):
    """Expert i gets 13i rows. Token 3 has a wide span, if it is quantized to 4 bits."""
    layer = Layer(17, 1312, 544, (1.5, 1.702, 1.0))
    ids = torch.arange(17).repeat_interleave(13 * torch.arange(17)).view(2, -1).T.contiguous()
    x, weights = random_matrix(len(ids), 1312, 0), torch.ones(ids.shape)
    x[3, 32:64] *= 2.0**-40
    force_plan(lambda backend, problem: plan)
    output = gemm.experts(layer.operands(x, ids, weights, "cuda"), layer.intermediate, layer.gate, bits)
    assert_rows_close(
        output, layer.expected(x, ids, weights, 4 if bits == 4 else 16), {4: 0.04, 8: 0.1, 16: 0.004}[bits]
    )


def test_ragged_experts_whose_claims_run_many_tiles_ahead(force_plan):
    """A tile is one stage, and each block takes more tiles than the ring of claims has places."""
    layer, ids = Layer(5, 160, 96, (1.5, 1.702, 1.0)), torch.arange(20000).view(-1, 2) % 5
    x, weights = random_matrix(len(ids), 160, 0), torch.ones(ids.shape)
    force_plan(lambda backend, problem: HopperWgmmaPlan(block_m=8, stages=10))
    output = gemm.experts(layer.operands(x, ids, weights, "cuda"), layer.intermediate, layer.gate, 16)
    assert_rows_close(output, layer.expected(x, ids, weights, 16), 0.008)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("plan", [WGMMA_PLANS[5], WGMMA_PLANS[7]], ids=str)
def test_one_tokens_ragged_experts_are_taken_from_its_ids(force_plan, plan, dtype):
    layer, x = Layer(5, 1312, 544, (1.5, 1.702, 1.0)), random_matrix(1, 1312, 0)
    force_plan(lambda backend, problem: plan)

    def run(*ids):
        ids, weights = torch.tensor([ids], dtype=dtype), torch.linspace(1, 2, len(ids))[None]
        output = gemm.experts(layer.operands(x, ids, weights, "cuda"), layer.intermediate, layer.gate, 16)
        return output, layer.expected(x, ids, weights, 16)

    for ids in ((3,), (4, 0, 2, 1), (2, -1, 2, 4), (-1, -1), (0, 1, 2, 3) * 4):
        assert_rows_close(*run(*ids), 0.004)
    for unknown in (5, -2, torch.iinfo(dtype).max // 2 + 2):
        assert run(1, unknown)[0].isnan().all()


@pytest.mark.parametrize("k", [512, 2048, 28672])
@pytest.mark.parametrize("data", ["normal", "outliers", "positive"])
@pytest.mark.parametrize("plan", [WGMMA_PLANS[0], WGMMA_PLANS[4]], ids=str)
def test_the_fp8_sums_are_within_their_bound(plan, data, k):
    """The bias takes away the leading bits of row 0, so that its float16 result shows the error before rounding."""
    generator = torch.Generator("cuda").manual_seed(0)
    a, b = (torch.randn(rows, k, device="cuda", generator=generator) for rows in (8, 4096))
    if data == "outliers":
        a[:, ::97] *= 100
    if data == "positive":
        a, b = a.abs(), b.abs()
    codes, scales = mxfp4_mm.quantize(b / 16)
    for row in a.half().split(1):
        exact = (reference.dequantize(*reference.quantize(row)) @ reference.dequantize(codes, scales).T)[0]
        output, _ = multiply(plan, row, codes, scales, -exact.half())
        assert (output[0].double() + exact.half().double() - exact).abs().max() < 2**-10 * exact.abs().max()


@pytest.mark.parametrize("shape", [*TEST_SHAPES, *RANKED_SHAPES], ids=str)
def test_the_official_shapes_pass_for_a_hundred_seeds(shape):
    for seed in range(100):
        data = reference.generate_input(*shape, seed)
        assert_right(run_plan(data[0], data[3], data[4], shape[1]), reference.ref_kernel(data))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("plan", [WGMMA_PLANS[0], PLANS[1]], ids=str)
def test_every_finite_activation_is_quantized_exactly(plan, dtype):
    """Neighbouring values share a group, then random ones do, so that each is seen under several scales."""
    values = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    values = torch.where(values.float().abs() < min(2.0**127, torch.finfo(dtype).max / 2), values, 0)
    blurred = (torch.arange(2**16) + 2048 * torch.rand(2**16, generator=torch.Generator().manual_seed(0))).argsort()
    a = torch.cat([values, values[blurred]]).view(-1, 32)
    assert torch.equal(*multiply(plan, a, *mxfp4_mm.quantize(torch.eye(32, device="cuda"))))
