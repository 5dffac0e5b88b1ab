"""The sort by expert writes exactly what a stable sort does, in each of its variants."""

import pytest
import torch
from cases import H100

from mxfp4_mm.backends.common.experts_sort import TILE_TENSORS, most_tiles, sort_schedule
from mxfp4_mm.nn.gemm import gemm
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.problem import Problem

with_kernels = pytest.mark.parametrize("backend", ["gfx950", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
UNWRITTEN = -7


def sorted_tiles(ids, experts, block_m, device):
    gpu = gemm.site(ids.to(device).device, active_driver()).gpu
    schedule = sort_schedule(Problem(len(ids), 32, 32, gpu, experts=experts), {block_m: ""})
    tensors = {
        name: torch.full(shape, UNWRITTEN, dtype=dtype, device=device) for name, shape, dtype in schedule.scratch
    }
    tensors["ids"] = ids.to(device)
    for kernel, grid, names, arguments in schedule.steps:
        kernel[grid](*(tensors[name] for name in names), **arguments)
    return [tensors[name].tolist() for name in TILE_TENSORS]


def expected_tiles(ids, experts, block_m):
    tile_experts, rows = [], []
    for expert in range(experts):
        pairs = (ids == expert).nonzero().flatten().tolist()
        rows += pairs + [-1] * (-len(pairs) % block_m)
        tile_experts += [expert] * (len(rows) // block_m - len(tile_experts))
    unused = most_tiles(len(ids), experts, block_m) - len(tile_experts)
    assert unused >= 0
    places = {pair: place for place, pair in enumerate(rows)}
    pair_places = [places.get(pair, -1) for pair in range(len(ids))]
    return [[len(tile_experts)], tile_experts + [-1] * unused, rows + [UNWRITTEN] * (unused * block_m), pair_places]


def routings(m, experts):
    generator = torch.Generator().manual_seed(m)
    yield torch.randint(-2, experts + 2, (m,), generator=generator)
    yield (torch.rand(m, generator=generator) ** 6 * experts).long()
    yield torch.arange(m) % experts + (torch.arange(m) % 5 == 4) * 2**32  # Which would wrap to an expert.
    yield torch.full((m,), experts - 1)
    yield torch.full((m,), -1)


@with_kernels
@pytest.mark.parametrize(
    ("m", "experts", "block_m"),
    [
        *((m, 40, block_m) for m, block_m in ((1, 16), (16, 8), (17, 256), (64, 8), (65, 24), (1024, 8), (1025, 64))),
        (300, 1024, 16),
        (17000, 40, 136),
        pytest.param(49152, 256, 128, marks=pytest.mark.slow),
        pytest.param(70000, 1024, 256, marks=pytest.mark.slow),
    ],
)
def test_the_tiles_are_those_of_a_stable_sort(backend, m, experts, block_m):
    for ids in list(routings(m, experts))[: 2 if m > 2000 else None]:
        assert sorted_tiles(ids, experts, block_m, backend.device) == expected_tiles(ids, experts, block_m)


def test_few_pairs_take_one_launch_and_any_number_two():
    for m, launches in ((1, 1), (1024, 1), (1025, 2), (2**22, 2)):
        steps = sort_schedule(Problem(m, 32, 32, H100, experts=256), {16: ""}).steps
        assert [step.arguments["launch_pdl"] for step in steps] == [False, True][:launches]
