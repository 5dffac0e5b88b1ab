"""The options and tiles of the shared_rows kernel."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from mxfp4_mm.backends.common.rounding import rotated_first
from mxfp4_mm.backends.common.rows import copy_rows
from mxfp4_mm.backends.gfx950.lanes import mfma_layout
from mxfp4_mm.backends.gfx950.modes import MODES, rows_mode
from mxfp4_mm.backends.gfx950.options import NO_AGPRS, Gfx950Plan
from mxfp4_mm.backends.gfx950.quantize_once import quantize_schedule
from mxfp4_mm.backends.gfx950.rotated_rows import rotated_rows_gemm
from mxfp4_mm.backends.gfx950.rotation import LARGEST_IN_GEMM
from mxfp4_mm.backends.gfx950.scaled import MXFP4
from mxfp4_mm.backends.gfx950.shared_rows import shared_rows_gemm
from mxfp4_mm.runtime.problem import Problem
from mxfp4_mm.runtime.schedule import PlanText, Schedule, Scratch, TorchCall, as_constexpr, ceil_div


def padded_width(block_n: int) -> int:
    """The columns computed for a tile: a power of two, from a multiple of 32 on, as the scales are shuffled by 32."""
    return max(32, 1 << (block_n - 1).bit_length())


@dataclass(frozen=True)
class SharedRowsPlan(Gfx950Plan):
    """Tensors are powers of two. So a step takes block_k in slices, and a tile lies inside a wider one."""

    kernel = "shared_rows"
    widths = range(16, 257, 16)
    slice_k: int = 512  # The K of one tensor.
    paced: bool = False  # Load and read A a slice at a time between the MFMAs, where a step of it is a lot to hold.
    group_lanes: int = 1  # Lanes to a group of A while it is quantized. With 2 or 4, its loads are coalesced.
    k_warps: int = 1  # Waves along K. The rest split N.
    interleave: bool = False  # Issue B's loads between the slices of A's quantizing, not all before it.
    rotate_once: bool = False  # A first launch applies any rotation, which each workgroup would otherwise do.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_m", (16, 32, 64, 128))
        self.require("group_lanes", (1, 2, 4))
        self.require("interleave", (False, True))
        self.require("rotate_once", (False, True))
        self.require("paced", (False, True))
        most_across = self.width // self.mfma  # Whole MFMAs for every wave.
        self.require("k_warps", [parts for parts in (1, 2, 4, 8) if parts <= self.warps <= parts * most_across])
        self.require("slice_k", [size for size in (128, 256, 512, 1024) if size >= 128 * self.k_warps])
        self.require("block_k", range(step := max(256, self.slice_k), 8193, step))

    @property
    def width(self) -> int:
        return padded_width(self.block_n)

    def options(self, problem: Problem) -> dict[str, Any]:
        mode = MXFP4
        if problem.activation_bits != 4:
            mode = MODES[problem.activation_bits]
        # With one wave to a SIMD, the sums go to AGPRs and are copied out.
        options = {"TRANSPOSED": problem.a_strides[0] < problem.a_strides[1], "waves_per_eu": max(2, self.warps // 4)}
        return options | NO_AGPRS | {"PLAN": with_parts(self, problem.activation_bits, **mode)}

    def prepare(self, problem: Problem) -> Schedule:
        row_stride, column_stride = problem.a_strides
        vectors = column_stride == 1 and row_stride % 16 == 0 and problem.aligned
        if problem.rotation:
            return rotated_schedule(self, problem, vectors and rotates_in_gemm(self, problem))
        if (
            problem.activation_bits != 4 and self.block_m >= 64 and not vectors
        ):  # A copy costs less than every tile's slow loads.
            rows = Scratch("a_rows", (problem.m, problem.k), problem.dtype)
            gemm = self.schedule(shared_rows_gemm, problem._replace(strides=None), ("a_rows", "b", "scales"))
            return Schedule((TorchCall(copy_rows, ("a", "a_rows")),), (rows,)).then(gemm)
        return (self if vectors else with_least_a(self)).schedule(shared_rows_gemm, problem, ("a", "b", "scales"))


def rotates_in_gemm(plan: SharedRowsPlan, problem: Problem) -> bool:
    """Whether any rotation is left to the GEMM."""
    return not problem.rotation or (problem.rotation <= LARGEST_IN_GEMM and not plan.rotate_once)


def rotated_schedule(plan: SharedRowsPlan, problem: Problem, in_gemm: bool) -> Schedule:
    """If not in the GEMM, A is rotated by a first launch, which also quantizes it."""
    bits, before, inputs = problem.activation_bits, Schedule(()), ("a", "b", "scales", "scales", "rotation")
    if not in_gemm:
        if bits == 16:
            return rotated_first(plan.prepare, problem)
        before, inputs = quantize_schedule(problem, plan.convert), ("a_codes", "b", "scales", "a_scales", "rotation")
    constants = with_parts(plan, bits, **rows_mode(bits, not in_gemm, problem.rotation))
    return before.then(plan.schedule(rotated_rows_gemm, problem, inputs, PLAN=constants))


@functools.lru_cache(maxsize=1024)
def with_parts(plan: SharedRowsPlan, bits: int, **parts: Any) -> PlanText:
    sums = mfma_layout(plan.mfma, plan.k_warps, plan.warps // plan.k_warps, plan.width, bits)
    return as_constexpr(plan, bits=bits, sums=sums, **parts)


@functools.cache
def with_least_a(plan: SharedRowsPlan) -> SharedRowsPlan:
    """For an A that is read an element to a register, with which a larger step would spill."""
    return replace(plan, block_m=min(plan.block_m, 32), block_k=max(256, plan.slice_k))


@functools.cache
def shared_rows_plan(block_m: int, block_n: int, k: int, split_k: int = 1) -> SharedRowsPlan:
    """The plan for a tile: 32 columns a wave, and the fewest and fullest steps that fit in a lane's registers."""
    width, slices = padded_width(block_n), ceil_div(k, 512 * split_k)
    warps = 8 if block_m * width * slices > 1024 else 4
    k_warps = min(4, max(1, 32 * warps // width))
    sums = block_m * width * k_warps // (64 * warps)
    each = (4 * block_m + width) // warps + block_m // k_warps  # A slice's floats, B's codes, and A's from LDS.
    most = max(1, min(8, (180 - sums) // each))  # Of 256. Quantizing and addresses take the rest.
    step = ceil_div(slices, ceil_div(slices, most))
    return SharedRowsPlan(
        block_m=block_m,
        block_n=block_n,
        block_k=512 * step,
        warps=warps,
        split_k=split_k,
        group_lanes=2,
        k_warps=k_warps,
        interleave=2 < step == slices,
    )
