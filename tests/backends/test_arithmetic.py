"""custom_kernel's numbers, on every backend: aiter's answers, and the inputs that MXFP4 kernels get wrong."""

import pytest
import torch
from cases import assert_right, every_kernel, kernel_for, random_input, random_matrix

import reference
from submission import custom_kernel


def quantized_by_the_kernel(groups, shape, device):
    """What the kernel makes of [rows, 32]: they are A's last group, and B copies that group to the output."""
    m, n, k = shape
    picker = torch.zeros(n, k, dtype=torch.bfloat16, device=device)
    picker[:32, -32:] = torch.eye(32)
    weights = reference.make_input(picker, picker)[1:]
    results = []
    for rows in groups.split(m):
        a = torch.zeros(m, k, dtype=torch.bfloat16, device=device)
        a[: len(rows), -32:] = rows
        results.append(custom_kernel((a, *weights))[: len(rows), :32].cpu())
    return torch.cat(results)


def input_with_scales(shape, a_scales, b_scales, device):
    """Random codes under the given scale bytes, which repeat along K."""
    m, n, k = shape
    generator = torch.Generator().manual_seed(0)
    a_bytes, b_bytes = (torch.tensor(scales * k, dtype=torch.uint8)[: k // 32] for scales in (a_scales, b_scales))
    a_codes, b_codes = (torch.randint(256, (rows, k // 2), dtype=torch.uint8, generator=generator) for rows in (m, n))
    a_codes[:, ::16] = b_codes[:, ::16] = 0x07  # A 6 in every group, so that quantizing gives the same codes again.
    a = reference.dequantize(a_codes, a_bytes.expand(m, -1)).to(device, torch.bfloat16)
    b = reference.dequantize(b_codes, torch.full((n, k // 32), 127)).to(device, torch.bfloat16)
    data = reference.make_input(a, b)
    offsets = reference.scale_offsets(n, k, a.device)
    data[4].view(torch.uint8).view(-1)[offsets] = b_bytes.to(device).expand(n, -1)
    return data


@pytest.mark.parametrize("problem", ["m5_n48_k192", "m16_n64_k512"])
def test_golden_products(backend, golden, problem):
    data = tuple(
        golden[f"{problem}_{name}"].to(backend.device) for name in ("a", "b", "b_q", "b_shuffle", "b_scale_sh")
    )
    assert torch.equal(custom_kernel(data).cpu(), golden[f"{problem}_c"])


@every_kernel
def test_golden_groups_through_the_fused_quantizer(backend, golden, shape):
    expected = reference.dequantize(golden["blocks_codes"], golden["blocks_scales"]).to(torch.bfloat16)
    if backend.name == "gfx950":  # Its plan is forced, so one call may take them all.
        shape = len(expected), *shape[1:]
    assert torch.equal(quantized_by_the_kernel(golden["blocks"], shape, backend.device), expected)


@every_kernel
def test_ties_round_to_the_even_code(backend, shape):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0] * 4)
    even = torch.tensor([0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0] * 4)
    result = quantized_by_the_kernel(torch.stack([ties, -ties]).bfloat16(), shape, backend.device)
    assert torch.equal(result.float(), torch.stack([even, -even]))


@every_kernel
def test_the_tail_of_k_counts(backend, shape):
    data = random_input(shape, backend.device)
    data[0][:, :-64] = 0
    expected = reference.ref_kernel(data)
    assert expected.abs().max() > 1
    assert_right(custom_kernel(data), expected)


@every_kernel
@pytest.mark.parametrize("padding", [0, 254, 255])
def test_scales_are_read_with_the_padded_stride_and_the_padding_is_not_used(backend, shape, padding):
    data = random_input(shape, backend.device)
    scales = data[4].view(torch.uint8)
    scales[scales == 255] = padding
    assert_right(custom_kernel(data), reference.ref_kernel(data))


@every_kernel
def test_zero_and_tiny_groups_give_no_nan(backend, shape):
    m, n, k = shape
    a, b = random_matrix(m, k, 0, backend.device), random_matrix(n, k, 1, backend.device)
    for matrix in (a, b):
        matrix[0], matrix[1, :32], matrix[2, :64], matrix[3, 32:96], matrix[4] = 0.0, -0.0, 2.0**-133, 2.0**-126, 1e-38
    data = reference.make_input(a, b)
    output = custom_kernel(data)
    assert_right(output, reference.ref_kernel(data))
    assert not output[0].any() and not output[:, 0].any()


@every_kernel
def test_nan_and_inf_spoil_their_own_row_and_no_other(backend, shape):
    data = random_input(shape, backend.device)
    clean = custom_kernel(data)
    assert clean.isfinite().all()
    a = data[0]
    a[0, 0], a[2, 77], a[-1, -1] = torch.nan, -torch.inf, torch.inf
    spoiled = ~a.isfinite().all(dim=1)
    output = custom_kernel(data)
    assert not output[spoiled].isfinite().any()
    assert torch.equal(output[~spoiled], clean[~spoiled])


@every_kernel
def test_a_nan_scale_spoils_its_own_column_and_no_other(backend, shape):
    data = random_input(shape, backend.device)
    data[4].view(torch.uint8).view(-1)[reference.scale_offsets(*shape[1:], backend.device)[35, 3]] = 255
    expected = reference.ref_kernel(data)
    assert expected.isnan().all(dim=0).nonzero().tolist() == [[35]]
    assert_right(custom_kernel(data), expected)


# 252 is the largest scale under which every code is a finite bfloat16.
@every_kernel
@pytest.mark.parametrize(
    ("a_scales", "b_scales"),
    [([0], [252]), ([252], [0]), ([1], [252]), ([252], [1]), ([3, 250], [250, 3]), ([80], [80]), ([175], [175])],
    ids=str,
)
def test_the_ends_of_the_scale_range_are_exact(backend, shape, a_scales, b_scales):
    data = input_with_scales(shape, a_scales, b_scales, backend.device)
    expected = reference.ref_kernel(data)
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(custom_kernel(data), expected)


@every_kernel
@pytest.mark.parametrize("scale", [253, 254])
def test_weights_beyond_bfloat16_are_exact_except_where_they_become_bfloat16(backend, shape, scale):
    data = input_with_scales(shape, [3], [scale], backend.device)
    output, expected = custom_kernel(data), reference.ref_kernel(data)
    assert expected.isfinite().all() and expected.any()
    if kernel_for(shape, backend.device) in ("portable", "expanded"):  # In bfloat16 these weights are infinite.
        assert not output.isfinite().any()
        in_range = input_with_scales(shape, [3], [252], backend.device)
        assert torch.equal(custom_kernel(in_range), reference.ref_kernel(in_range))
    else:
        assert torch.equal(output, expected)
