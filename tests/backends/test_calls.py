"""What a call of custom_kernel promises besides its numbers, on every backend."""

import pytest
import torch
from cases import (
    A100,
    GFX950_KINDS,
    H100,
    MI355X,
    SHAPES,
    assert_right,
    every_kernel,
    every_unsplit_kernel,
    kernel_for,
    on_gpu,
    random_input,
    shapes,
)
from torch.utils._python_dispatch import TorchDispatchMode

import reference
from mxfp4_mm.backends import backend_for
from mxfp4_mm.backends.gfx950.aiter import AiterPlan
from mxfp4_mm.cli.entry import poisoned_allocations
from mxfp4_mm.cli.options import SHAPE_SETS
from mxfp4_mm.runtime.problem import Problem
from submission import custom_kernel


def as_bytes(data):
    return [tensor.view(torch.uint8) for tensor in data]


def overwrite(data, new):
    for target, source in zip(as_bytes(data), as_bytes(new), strict=True):
        target.copy_(source)


def test_these_tests_reach_every_gfx950_plan_for_4_bit_calls():
    backend = backend_for("gfx950")
    problems = [Problem(*shape, MI355X) for shapes in SHAPE_SETS.values() for shape in shapes]
    reached = {type(plan) for plan, _ in GFX950_KINDS.values()}
    assert {type(plan) for problem in problems for plan in backend.contenders(problem)} == reached
    assert set(backend.plans) - reached == {AiterPlan}


VIEWS = {
    "sliced": lambda pool, m, k: pool.view(2 * m, 2 * k)[::2, 64 : 64 + k],
    "transposed": lambda pool, m, k: pool[: m * k].view(k, m).T,
    "unaligned": lambda pool, m, k: pool[1 : 1 + m * (k + 3)].view(m, k + 3)[:, :k],
}


@every_unsplit_kernel
@pytest.mark.parametrize("view", VIEWS)
def test_a_may_be_any_view(backend, shape, view):
    m, _, k = shape
    data = random_input(shape, backend.device)
    a = VIEWS[view](data[0].new_full((4 * m * k,), torch.nan), m, k).copy_(data[0])
    assert_right(custom_kernel((a, *data[1:])), reference.ref_kernel(data))


def test_an_unaligned_call_does_not_reuse_the_aligned_kernel(backend):
    data = random_input(SHAPES[0], backend.device)
    aligned = custom_kernel(data)
    shifted = data[0].new_empty(data[0].numel() + 1)[1:].view_as(data[0]).copy_(data[0])
    assert torch.equal(custom_kernel((shifted, *data[1:])), aligned)


def test_a_may_repeat_one_row(backend):
    a, *weights = random_input(SHAPES[0], backend.device)
    data = (a[:1].expand_as(a), *weights)
    assert_right(custom_kernel(data), reference.ref_kernel(data))


def test_m_may_be_zero(backend):
    output = custom_kernel(random_input((0, 48, 192), backend.device))
    assert (output.shape, output.dtype, output.device.type) == ((0, 48), torch.bfloat16, backend.device)


def test_weights_may_be_uint8(backend):
    data = random_input(SHAPES[0], backend.device)
    assert torch.equal(custom_kernel((*data[:2], *as_bytes(data[2:]))), custom_kernel(data))


@every_kernel
def test_calls_leave_their_inputs_alone_and_give_the_same_bits_in_a_new_tensor(backend, shape):
    data = random_input(shape, backend.device)
    outputs = [custom_kernel(data) for _ in range(3)]
    assert len({output.untyped_storage().data_ptr() for output in outputs}) == 3
    assert all(output.is_contiguous() and torch.equal(output, outputs[0]) for output in outputs)
    assert all(map(torch.equal, as_bytes(data), as_bytes(random_input(shape, backend.device))))


@every_kernel
def test_nothing_is_remembered_by_address(backend, shape):
    data = random_input(shape, backend.device)
    first, expected = custom_kernel(data), reference.ref_kernel(data)
    overwrite(data, random_input(shape, backend.device, seed=1))
    assert_right(custom_kernel(data), reference.ref_kernel(data))
    assert_right(first, expected)


@every_kernel
def test_uninitialised_memory_never_reaches_the_result(backend, shape):
    data = random_input(shape, backend.device)
    with poisoned_allocations():
        assert torch.empty(1, device=backend.device).isnan().all()
        output = custom_kernel(data)
    assert_right(output, reference.ref_kernel(data))


def test_a_may_span_up_to_2_gib_and_beyond(backend):
    m, _, k = SHAPES[0]
    data = random_input(SHAPES[0], backend.device)
    stride = (2**30 - k) // (m - 1) - 16
    pool = data[0].new_empty(2**30 + 2**10)
    near = pool.as_strided((m, k), (stride, 1)).copy_(data[0])
    assert_right(custom_kernel((near, *data[1:])), reference.ref_kernel(data))
    beyond = pool.as_strided((m, k), (stride + 32, 1)).copy_(data[0])
    assert_right(custom_kernel((beyond, *data[1:])), reference.ref_kernel(data))


@pytest.mark.parametrize("gpu", [MI355X, H100, A100], ids=lambda gpu: gpu.arch)
def test_up_to_256_rows_the_only_temporaries_are_quantized_a_and_partial_sums(gpu):
    for m, n, k in [*SHAPE_SETS["tests"], *SHAPE_SETS["ranked"], *SHAPE_SETS["models"], (256, 8192, 8192)]:
        problem = Problem(m, n, k, gpu)
        schedule = backend_for(gpu.arch).choose(problem).prepare(problem)
        scratch = list(schedule.scratch)
        if start := getattr(schedule.steps[-1], "arguments", {}).get("partials_start"):  # Stream-K has both in one.
            name, (size,), dtype = scratch.pop()
            scratch += [(name, (start,), dtype), ("partials", ((size - start) // 4,), torch.float32)]
        for name, shape, dtype in scratch:
            size = torch.Size(shape).numel()
            like_a = size * dtype.itemsize <= 2 * (m + 128) * (k + 512)
            partial_sums = dtype == torch.float32 and size <= 32 * (m + 16) * (n + 256)
            assert like_a or partial_sums, (m, n, k, name)


@on_gpu
@shapes
def test_a_call_never_synchronizes_and_asks_torch_only_for_memory(backend, shape):
    operators = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    data = random_input(shape, backend.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Record():
            outputs = [custom_kernel(data) for _ in range(2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(outputs[1], reference.ref_kernel(data))
    matmul = {"mm", "slice", "permute"} if kernel_for(shape, backend.device) == "expanded" else set()
    assert operators <= {"empty", "new_empty", "empty_strided", "view", "detach"} | matmul


@on_gpu
@shapes
def test_graph_replays_follow_new_inputs(backend, shape):
    data = random_input(shape, backend.device)
    custom_kernel(data)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = custom_kernel(data)
    for seed in (1, 2, 3):
        overwrite(data, random_input(shape, backend.device, seed))
        graph.replay()
        assert torch.equal(output, custom_kernel(data))
        assert_right(output, reference.ref_kernel(data))


def unaligned(tensor):
    return torch.empty(tensor.numel() + 1, dtype=torch.uint8)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("place", "spoil", "error", "message"),
    [
        (0, lambda a: a.float(), TypeError, "A must have dtype torch.bfloat16, got torch.float32"),
        (0, lambda a: a.tolist(), TypeError, "A must be a torch.Tensor, got list"),
        (0, lambda a: a[None], ValueError, "A must have 2 dimensions"),
        (0, lambda a: a[:, :128], ValueError, "A and B must have the same K"),
        (0, lambda a: a.to("meta"), ValueError, "B_shuffle must be on the same device"),
        (1, lambda b: None, TypeError, "B must be a torch.Tensor, got NoneType"),
        (1, lambda b: b[0], ValueError, "B must have 2 dimensions"),
        (1, lambda b: b[:40], ValueError, "N must be a multiple of 16"),
        (2, lambda codes: codes.view(torch.int8), TypeError, "B_q must have dtype"),
        (2, lambda codes: codes[:32], ValueError, r"B_q must have shape \[48, 96\], got \[32, 96\]"),
        (3, lambda codes: codes.view(torch.float8_e8m0fnu), TypeError, "B_shuffle must have dtype"),
        (3, lambda codes: codes.flatten(), ValueError, "B_shuffle must have shape"),
        (3, lambda codes: codes.view(96, 48).T, ValueError, "B_shuffle must be contiguous"),
        (3, unaligned, ValueError, "B_shuffle must be contiguous and 16-byte aligned"),
        (4, lambda scales: scales.view(torch.float8_e4m3fn), TypeError, "B_scale_sh must have dtype"),
        (4, lambda scales: scales[:48, :6], ValueError, r"B_scale_sh must have shape \[256, 8\], got \[48, 6\]"),
        (4, lambda scales: scales.view(torch.uint8).to("meta"), ValueError, "B_scale_sh must be on the same device"),
        (4, unaligned, ValueError, "B_scale_sh must be contiguous and 16-byte aligned"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(monkeypatch, place, spoil, error, message):
    monkeypatch.setattr("submission.run_schedule", lambda *args: pytest.fail("launched"))
    data = list(random_input(SHAPES[0], "cpu"))
    data[place] = spoil(data[place])
    with pytest.raises(error, match=message):
        custom_kernel(tuple(data))


def test_a_bad_tuple_is_named():
    data = random_input(SHAPES[0], "cpu")
    with pytest.raises(ValueError, match=r"tuple of length 5.* got 4"):
        custom_kernel(data[:4])
    with pytest.raises(TypeError, match=r"data must be the tuple.* got Tensor"):
        custom_kernel(data[0])
    with pytest.raises(ValueError, match="K of 64"):
        custom_kernel((data[0][:, :96], data[1][:, :96], *data[2:]))
    with pytest.raises(ValueError, match="not on 'meta'"):
        custom_kernel(tuple(tensor.to("meta") for tensor in (*data[:2], *as_bytes(data[2:]))))
