"""Weights for the tests of every kind of activations, and what the results should be, in float64."""

import math

import torch
from cases import random_matrix

import mxfp4_mm
from mxfp4_mm.formats.layouts import shuffle_codes, shuffle_scales
from mxfp4_mm.runtime.problem import ExpertOperands


def rounded(x, bits):
    """The values that activations have in each mode. MXFP8 follows its definition, with no bit tricks."""
    if bits == 4:
        return mxfp4_mm.dequantize(*mxfp4_mm.quantize(x)).double()
    if bits == 16:
        return x.double()
    groups = x.double().unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127).exp2()
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(-2)


def rotated(x, rotation):
    return (x.cpu().double().unflatten(-1, (-1, len(rotation))) @ rotation.double()).flatten(-2)


def operand(x, rotation, bits):
    """What a GEMM multiplies."""
    return rounded(x if rotation is None else rotated(x, rotation).to(x.dtype), bits)


def random_weight(n, k, seed):
    """Shuffled codes and scales, and their values."""
    codes, scales = mxfp4_mm.quantize(random_matrix(n, k, seed) * (2 / math.sqrt(k)))
    return shuffle_codes(codes), shuffle_scales(scales), mxfp4_mm.dequantize(codes, scales).double()


def random_stack(experts, n, k, seed, dtype):
    """A stack's codes, scales and bias, and its values."""
    codes, scales, values = map(torch.stack, zip(*(random_weight(n, k, seed + e) for e in range(experts)), strict=True))
    return (codes, scales[:, :n].contiguous(), random_matrix(experts, n, seed - 1, dtype=dtype)), values


class Layer:
    """A mixture of experts with random weights."""

    def __init__(self, experts, hidden, intermediate, gate, dtype=torch.bfloat16, biases=True, rotations=(None, None)):
        self.intermediate, self.gate, self.rotations = intermediate, gate, rotations
        gate_up, self.gate_up = random_stack(experts, 2 * intermediate, hidden, 1000, dtype)
        down, self.down = random_stack(experts, hidden, intermediate, 3000, dtype)
        self.stacks = (*gate_up, *down) if biases else (*gate_up[:2], None, *down[:2], None)

    def operands(self, x, ids, weights, device):
        tensors = x, ids, weights, *self.stacks, *self.rotations
        return ExpertOperands(*(None if each is None else each.to(device) for each in tensors))

    def expected(self, x, ids, weights, bits):
        """With each GEMM's result rounded to x's dtype."""
        (limit, alpha, offset), total = self.gate, torch.zeros(x.shape, dtype=torch.float64)
        gate_up_bias, down_bias = self.stacks[2::3]
        for expert in range(len(self.down)):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            both = operand(x, self.rotations[0], bits)[tokens] @ self.gate_up[expert].T + (
                0 if gate_up_bias is None else gate_up_bias[expert]
            )
            g, u = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
            gated = operand(((u + offset) * g * torch.sigmoid(alpha * g)).to(x.dtype), self.rotations[1], bits)
            result = gated @ self.down[expert].T + (0 if down_bias is None else down_bias[expert])
            total.index_add_(0, tokens, result.to(x.dtype).double() * weights[tokens, slots, None].double())
        return total


def assert_rounded_from(output, expected):
    """Half a unit in the last place, and what float32 sums lose beside a row's largest."""
    error = (output.cpu().double() - expected).abs()
    allowed = expected.abs() * (torch.finfo(output.dtype).eps / 2) + expected.abs().amax(-1, keepdim=True) * 3e-5
    assert output.shape == expected.shape and (error <= allowed).all(), (error - allowed).max()


def assert_rows_close(output, expected, tolerance):
    errors = (output.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-300)
    assert output.shape == expected.shape and errors.max() <= tolerance, errors
