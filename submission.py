#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""C = quantize(A) @ B.T in MXFP4, with the quantizer fused into the GEMM."""

from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    """Run the plan that configs.py pins for this GPU and shape, or else the one that the GPU's heuristic picks."""
    check_task_input(data)
    a, b, _, b_shuffle, b_scale_sh = data
    return gemm(a, b_shuffle, b_scale_sh, b.shape[0])


# Everything below is written by tools/bundle.py. Edit the files that it names, then run it again.
import functools
import math
import torch
import triton
import triton.language as tl
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import asdict, dataclass, field, fields, replace
from torch.nn.functional import pad
from triton.runtime import driver
from typing import Any, ClassVar, NamedTuple


# ======================================================================================================================
# configs.py
# The leaderboard's shapes, and the kernel and tile pinned for each on each GPU.
#
# `mxfp4-mm tune` prints entries for these tables. After an edit, run `python tools/bundle.py`.
# ======================================================================================================================
Shape = tuple[int, int, int]
Entry = dict[str, str | int]

# (M, N, K): seed
TEST_SHAPES: dict[Shape, int] = {
    (8, 2112, 7168): 124,
    (16, 3072, 1536): 6635,
    (64, 3072, 1536): 45,
    (256, 2880, 512): 78,
}
RANKED_SHAPES: dict[Shape, int] = {
    (4, 2880, 512): 4565,
    (16, 2112, 7168): 15,
    (32, 4096, 512): 457,
    (32, 2880, 512): 54,
    (64, 7168, 2048): 687,
    (256, 3072, 1536): 7856,
}

GFX950: dict[Shape, Entry] = {}

SM90: dict[Shape, Entry] = {}

PINNED: dict[str, dict[Shape, Entry]] = {"gfx950": GFX950, "sm90": SM90}


# ======================================================================================================================
# mxfp4_mm/formats.py
# MXFP4 in torch: E2M1 elements, two to a byte, and one E8M0 scale for every 32 of them.
# ======================================================================================================================
GROUP_SIZE = 32
NAN_SCALE = 255
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def to_mxfp4(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Floats [..., K] to uint8 codes [..., K/2] and scales [..., K/32]. A NaN or Inf gives its group a NaN scale."""
    groups = x.float().unflatten(-1, (x.shape[-1] // GROUP_SIZE, GROUP_SIZE))
    size = groups.abs()
    amax = size.amax(-1, keepdim=True)
    # The added bit carries into the exponent from 1.75 up; the largest element, 6, has exponent 2.
    scales = (((amax.view(torch.int32) + 0x200000) >> 23) - 2).clamp_(0, 253)
    size *= ((254 - scales) << 23).view(torch.float32)
    # Codes are 0.5 apart up to 2, 1 apart up to 4 and 2 apart beyond. round() takes a tie to the even code.
    codes = (size * 2).round_().clamp_(max=size.round().add_(2)).clamp_(max=(size / 2).round_().add_(4))
    codes = codes.nan_to_num_(7).clamp_(max=7).to(torch.uint8).add_(groups.signbit(), alpha=8).flatten(-2)
    scales = scales.masked_fill_(~amax.isfinite(), NAN_SCALE).to(torch.uint8).squeeze(-1)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous(), scales.contiguous()


def from_mxfp4(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """uint8 codes [..., K/2] and scales [..., K/32] to [..., K]. The dtype must have at least 8 exponent bits."""
    values = torch.tensor(E2M1_VALUES, dtype=dtype, device=codes.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    groups = pairs.index_select(0, codes.flatten().int()).view(*scales.shape, GROUP_SIZE)
    groups *= scales.view(torch.float8_e8m0fnu).float().to(dtype).unsqueeze(-1)
    return groups.flatten(-2)


# ======================================================================================================================
# mxfp4_mm/layouts.py
# The shuffled layouts that the kernels read (aiter's), and their inverses. All tensors are uint8.
# ======================================================================================================================
def shuffled_codes_shape(n: int, k: int) -> tuple[int, int]:
    return -(-n // 16) * 16, k // 2


def shuffled_scales_shape(n: int, k: int) -> tuple[int, int]:
    return -(-n // 256) * 256, -(-k // (8 * GROUP_SIZE)) * 8


def shuffle_codes(codes: torch.Tensor) -> torch.Tensor:
    """[N, K/2], padded with zeros. Byte j of row n goes to n//16 * 8K + j//16 * 256 + n%16 * 16 + j%16."""
    n, width = codes.shape
    rows, _ = shuffled_codes_shape(n, 2 * width)
    tiles = pad(codes, (0, 0, 0, rows - n)).reshape(rows // 16, 16, width // 16, 16)
    return tiles.transpose(1, 2).contiguous().view(rows, width)


def unshuffle_codes(shuffled: torch.Tensor, n: int) -> torch.Tensor:
    rows, width = shuffled.shape
    return shuffled.reshape(rows // 16, width // 16, 16, 16).transpose(1, 2).reshape(rows, width)[:n].contiguous()


def shuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """[N, K/32], padded to G columns with NaN, so that a kernel that uses the padding cannot go unnoticed.

    Group g of row n goes to n//32 * 32G + g//8 * 256 + g%4 * 64 + n%16 * 4 + g//4%2 * 2 + n//16%2.
    """
    n, groups = scales.shape
    rows, width = shuffled_scales_shape(n, groups * GROUP_SIZE)
    tiles = pad(scales, (0, width - groups, 0, rows - n), value=NAN_SCALE).reshape(rows // 32, 2, 16, width // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).contiguous().view(rows, width)


def unshuffle_scales(shuffled: torch.Tensor, n: int, k: int) -> torch.Tensor:
    rows, width = shuffled.shape
    tiles = shuffled.reshape(rows // 32, width // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    return tiles.reshape(rows, width)[:n, : k // GROUP_SIZE].contiguous()


# ======================================================================================================================
# mxfp4_mm/validate.py
# Checks of a call's arguments. They read no tensor's values, and build a message only to raise it.
# ======================================================================================================================
CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def check_dtype(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def check_tensor(
    name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], device: torch.device
) -> None:
    check_dtype(name, tensor, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the same device as the other tensors, {device}, but is on {tensor.device}")


def check_shuffled(
    names: tuple[str, str], codes: torch.Tensor, scales: torch.Tensor, n: int, k: int, device: torch.device
) -> None:
    """The kernels read shuffled weights in place, so a view that would need a copy on every call is refused."""
    check_tensor(names[0], codes, CODE_DTYPES, shuffled_codes_shape(n, k), device)
    check_tensor(names[1], scales, SCALE_DTYPES, shuffled_scales_shape(n, k), device)
    for name, tensor in ((names[0], codes), (names[1], scales)):
        if not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise ValueError(f"{name} must be contiguous and 16-byte aligned: copy it once, outside the call")


def check_task_input(data: Any) -> None:
    """The leaderboard's tuple. B gives the shape and is never read, so it may be on any device."""
    if not isinstance(data, tuple | list):
        raise TypeError(f"data must be the tuple (A, B, B_q, B_shuffle, B_scale_sh), got {type(data).__name__}")
    if len(data) != 5:
        raise ValueError(f"data must be a tuple of length 5, (A, B, B_q, B_shuffle, B_scale_sh), got {len(data)} items")
    a, b, b_q, b_shuffle, b_scale_sh = data
    check_dtype("A", a, (torch.bfloat16,))
    check_dtype("B", b, (torch.bfloat16,))
    if a.ndim != 2:
        raise ValueError(f"A must have 2 dimensions, [M, K], got shape {list(a.shape)}")
    if b.ndim != 2:
        raise ValueError(f"B must have 2 dimensions, [N, K], got shape {list(b.shape)}")
    n, k = b.shape
    if a.shape[1] != k:
        raise ValueError(f"A and B must have the same K, got shapes {list(a.shape)} and {list(b.shape)}")
    if n % 16 or k % 64:
        raise ValueError(f"N must be a multiple of 16 and K of 64, got B of shape [N, K] = [{n}, {k}]")
    device = a.device
    check_shuffled(("B_shuffle", "B_scale_sh"), b_shuffle, b_scale_sh, n, k, device)
    check_tensor("B_q", b_q, CODE_DTYPES, (n, k // 2), device)


# ======================================================================================================================
# mxfp4_mm/schedule.py
# What a kernel is told (Problem), and how it describes its work (Plan, Schedule, Launch).
# ======================================================================================================================
# Kernels address a tensor with signed 32-bit byte offsets.
MAX_BYTES = 2**31 - 1


class Problem(NamedTuple):
    """Everything about a call but the values in its tensors. M >= 1, N >= 1 and K % 32 == 0."""

    m: int
    n: int
    k: int
    dtype: torch.dtype  # of A, the bias and the result: bfloat16 or float16
    a_strides: tuple[int, ...]  # of A's rows and columns, in elements
    has_bias: bool = False


# Takes (a, b, scales, bias) and returns a new [M, N] tensor.
Runner = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Launch:
    """One kernel launch.

    `tensors` names the kernel's leading parameters, in order: "a", "b", "scales", "bias" (None if there is none),
    "out", or a scratch tensor. `arguments` holds its other parameters and Triton's options, such as num_warps.
    """

    kernel: Any
    grid: tuple[int, ...]
    tensors: tuple[str, ...]
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Schedule:
    """The launches of one call, and the uninitialised scratch tensors they share: name -> (shape, dtype)."""

    launches: tuple[Launch, ...]
    scratch: dict[str, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan(ABC):
    """An algorithm with its tile. A subclass's fields are the keys of its entries in configs.py."""

    kernel: ClassVar[str]

    @abstractmethod
    def prepare(self, problem: Problem) -> Schedule | Runner:
        """Describe the Triton launches that solve the problem, or return a function that solves it."""

    def entry(self) -> dict[str, str | int]:
        """This plan as configs.py spells it, with defaults left out."""
        defaults = {option.name: option.default for option in fields(self)}
        return {"kernel": self.kernel} | {key: value for key, value in asdict(self).items() if value != defaults[key]}

    def __str__(self) -> str:
        return " ".join(str(value) if key == "kernel" else f"{key}={value}" for key, value in self.entry().items())


def check_reach(name: str, size: int) -> None:
    """Refuse a tensor whose last byte lies beyond a 32-bit offset."""
    if size > MAX_BYTES:
        raise ValueError(f"{name} spans {size} bytes, and the limit is 2^31 - 1: split the call into smaller ones")


# ======================================================================================================================
# mxfp4_mm/cpu.py
# The path of CPU tensors: plain torch.
# ======================================================================================================================
SLAB_ELEMENTS = 2**20


@dataclass(frozen=True)
class TorchPlan(Plan):
    """Dequantize B a slab of rows at a time and multiply in float64, which holds every MXFP4 value."""

    kernel: ClassVar[str] = "torch"

    def prepare(self, problem: Problem) -> Runner:
        m, n, k = problem[:3]
        slab = max(SLAB_ELEMENTS // k // 16, 1) * 16

        def run(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            left = from_mxfp4(*to_mxfp4(a.detach()), torch.float64)
            b, scales = b.view(torch.uint8), unshuffle_scales(scales.view(torch.uint8), n, k)
            out = a.new_empty(m, n)
            for start in range(0, n, slab):
                rows = slice(start, start + slab)
                product = left @ from_mxfp4(unshuffle_codes(b[rows], n - start), scales[rows], torch.float64).T
                out[:, rows] = product if bias is None else product + bias.detach()[rows]
            return out

        return run


# ======================================================================================================================
# mxfp4_mm/kernels/convert.py
# Quantizes a tile of A that is in registers. Triton and Gluon kernels share this code.
# ======================================================================================================================
def convert_asm(source: str, operands: int) -> str:
    """Assembly that fills four words with codes. Its inputs are `operands` values a byte, then the divisors.

    A convert's result needs one wait state before the next convert into that word, so the four words take turns.
    An MFMA needs two, and the compiler cannot see into the string: hence the closing s_nop.
    """
    lines = []
    for byte in range(4):
        for word in range(4):
            inputs = [4 * (1 + byte * operands + operand) + word for operand in range(operands)]
            registers = ", ".join(f"${index}" for index in (word, *inputs, 4 * (1 + 4 * operands) + word))
            lines.append(f"v_cvt_scalef32_pk_fp4_{source} {registers} op_sel:[0,0,{byte & 1},{byte >> 1}]")
    return "\n".join([*lines, "s_nop 1"])


CONVERT_F32_ASM = tl.constexpr(convert_asm("f32", 2))
CONVERT_BF16_ASM = tl.constexpr(convert_asm("bf16", 1))


@triton.constexpr_function
def narrow_shape(shape: list[int], factor: int) -> list[int]:
    return [*shape[:-1], shape[-1] // factor]


@triton.jit
def max_with_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def scale_exponents(groups: tl.tensor) -> tl.tensor:
    """The E8M0 scale of each row of [groups, 32]. Inf and NaN give 255, which makes the product NaN."""
    amax = tl.reduce(tl.abs(groups.to(tl.float32)), 1, max_with_nan).to(tl.uint32, bitcast=True)
    exponent = tl.maximum((amax + 0x200000) >> 23, 2) - 2
    return tl.where(amax >= 0x7F800000, 255, exponent)


@triton.jit
def split_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd elements of [groups, n]."""
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def split_fours(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Elements 0, 1, 2 and 3 of every four in [groups, n]."""
    even, odd = split_pairs(x)
    x0, x2 = split_pairs(even)
    x1, x3 = split_pairs(odd)
    return x0, x1, x2, x3


@triton.jit
def quantize_tile(tile: tl.tensor, CONVERT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The uint8 codes [..., k / 2] and scales [..., k / 32] of a tile [..., k], by gfx950's convert."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = scale_exponents(x)
    # Splitting the divisors as x is split gives them the same layout.
    divisors = split_fours(split_pairs(tl.broadcast(exponents[:, None] << 23, x)[0])[0])[0]
    if CONVERT == "bf16" and x.dtype == tl.bfloat16:
        low, high = split_pairs(x.to(tl.uint16, bitcast=True).to(tl.uint32))
        p0, p1, p2, p3 = split_fours(low | (high << 16))
        inputs = [p0, p1, p2, p3, divisors]
        words = tl.inline_asm_elementwise(CONVERT_BF16_ASM, "=&v," * 4 + "v," * 19 + "v", inputs, tl.uint32, True, 4)
    else:
        low, high = split_pairs(x.to(tl.float32))
        l0, l1, l2, l3 = split_fours(low)
        h0, h1, h2, h3 = split_fours(high)
        inputs = [l0, h0, l1, h1, l2, h2, l3, h3, divisors]
        words = tl.inline_asm_elementwise(CONVERT_F32_ASM, "=&v," * 4 + "v," * 35 + "v", inputs, tl.uint32, True, 4)
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    codes = tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))
    return codes.reshape(narrow_shape(tile.shape, 2)), exponents.to(tl.uint8).reshape(narrow_shape(tile.shape, 32))


@triton.jit
def round_tile(tile: tl.tensor) -> tl.tensor:
    """The values that a tile has in MXFP4, as bfloat16, which holds them exactly. This needs no FP4 hardware."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = scale_exponents(x)[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    # A sum with 1.5 x 2^22 binades has E2M1's spacing, so float32 does the rounding. Nothing reaches 7 to saturate.
    shift = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    scales = tl.maximum(exponents << 23, 0x400000).to(tl.float32, bitcast=True)  # 2^-127 is subnormal.
    return (((scaled + shift) - shift) * scales).to(tl.bfloat16).reshape(tile.shape)


# ======================================================================================================================
# mxfp4_mm/kernels/quantize_once.py
# Quantizes all of A into memory. With many tiles across N, that beats quantizing it again in each of them.
# ======================================================================================================================
@triton.jit(do_not_specialize=["m"])
def quantize_rows(
    a: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    CONVERT: tl.constexpr,
) -> None:
    groups = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]  # Counted over the whole of A.
    rows, columns = groups // (K // 32), groups % (K // 32) * 32 + tl.arange(0, 32)[None, :]
    inside = rows < m
    codes, scales = quantize_tile(tl.load(a + (rows * row_stride + columns * column_stride), inside), CONVERT)
    tl.store(a_codes + (groups * 16 + tl.arange(0, 16)[None, :]), codes, inside)
    tl.store(a_scales + groups, scales, inside)


def quantize_first(problem: Problem, convert: str, then: Schedule) -> Schedule:
    """`then`, after a launch that fills the scratch "a_codes" [M, K / 2] and "a_scales" [M, K / 32]."""
    m, k, block = problem.m, problem.k, 256
    row_stride, column_stride = problem.a_strides
    arguments = {"m": m, "row_stride": row_stride, "column_stride": column_stride}
    launch = Launch(
        quantize_rows,
        (triton.cdiv(m * k // 32, block),),
        ("a", "a_codes", "a_scales"),
        {**arguments, "K": k, "BLOCK": block, "CONVERT": convert, "num_warps": 4},
    )
    scratch = {"a_codes": ((m, k // 2), torch.uint8), "a_scales": ((m, k // 32), torch.uint8)}
    return Schedule((launch, *then.launches), {**scratch, **then.scratch})


# ======================================================================================================================
# mxfp4_mm/kernels/reduce.py
# Sums split-K partials in a fixed order, so that the same input gives the same bits.
# ======================================================================================================================
@triton.jit
def reduce_partials(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    total = tl.load(partials + index, inside)
    for split in tl.static_range(1, SPLITS):  # Unrolled, so that every load is in flight before the first sum.
        total += tl.load(partials + (split * size + index), inside)
    if bias is not None:
        total += tl.load(bias + index % N).to(tl.float32)
    tl.store(out + index, total.to(out.dtype.element_ty), inside)


def reduce_launch(problem: Problem, splits: int) -> Launch:
    """The launch that sums the float32 scratch "partials" [splits, M, N] and the bias into "out"."""
    size, block = problem.m * problem.n, 256
    arguments = {"size": size, "N": problem.n, "SPLITS": splits, "BLOCK": block, "num_warps": 1}
    return Launch(reduce_partials, (triton.cdiv(size, block),), ("partials", "bias", "out"), arguments)


# ======================================================================================================================
# mxfp4_mm/kernels/tiles.py
# What the tiled GEMMs share: their options, which tile a workgroup takes, and how it writes that tile.
# ======================================================================================================================
@triton.jit
def tile_origin(
    m: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
    XCDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of this workgroup's tile."""
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    down = (m.to(tl.uint32) + BLOCK_M - 1) // BLOCK_M
    tile = tl.program_id(0).to(tl.uint32)  # Unsigned division is shorter.
    if XCDS > 1:  # Workgroups go to the XCDs in turn. This gives each XCD, and so each L2, a run of tiles.
        xcd, tiles = tile % XCDS, down * ACROSS
        tile = xcd * (tiles // XCDS) + tl.minimum(xcd, tiles % XCDS) + tile // XCDS
    if GROUP_M > 1:
        top, place = tile // (GROUP_M * ACROSS) * GROUP_M, tile % (GROUP_M * ACROSS)
        height = tl.minimum(down - top, GROUP_M)
        row, column = top + place % height, place // height
    else:
        row, column = tile // ACROSS, tile % ACROSS
    return row.to(tl.int32) * BLOCK_M, column.to(tl.int32) * BLOCK_N


@triton.jit
def store_tile(
    out: tl.tensor,
    bias: tl.tensor,
    acc: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    CACHE: tl.constexpr,
) -> None:
    """Write a tile of the result or, if `out` is float32, of this split's partial sum."""
    if out.dtype.element_ty == tl.float32:
        out += tl.program_id(1) * m * N
    elif bias is not None:
        acc += tl.load(bias + tl.minimum(columns, N - 1)).to(tl.float32)[None, :]
    inside = (rows < m)[:, None]
    if N % acc.shape[1] != 0:
        inside &= (columns < N)[None, :]
    tl.store(out + (rows[:, None] * N + columns[None, :]), acc.to(out.dtype.element_ty), inside, cache_modifier=CACHE)


@dataclass(frozen=True)
class TiledPlan(Plan):
    """A workgroup of `warps` computes block_m x block_n of the result, in steps of block_k."""

    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    split_k: int = 1  # At most this many workgroups share a tile's K, and a second launch sums their parts.
    group_m: int = 1  # Tiles are ordered down this many rows of tiles before moving right.

    def __post_init__(self) -> None:
        self.require("block_m", (4, 8, 16, 32, 64, 128, 256))
        self.require("block_n", (16, 32, 64, 128, 256))  # The scales are padded to 256 rows, and no further.
        self.require("warps", (1, 2, 4, 8, 16))
        self.require("split_k", range(1, 65))
        self.require("group_m", range(1, 65))

    def require(self, name: str, allowed: Container[int | str]) -> None:
        value = getattr(self, name)
        if isinstance(value, float) or value not in allowed:
            raise ValueError(f"'{name}' of the {self.kernel} kernel must be in {allowed}, not {value!r}")

    def steps(self, k: int) -> int:
        """How many steps of block_k a workgroup takes."""
        return int(triton.cdiv(triton.cdiv(k, self.block_k), self.split_k))

    def options(self) -> dict[str, Any]:
        """The kernel's arguments that depend on the kind of GPU. These suit any."""
        return {"CONVERT": "software", "XCDS": 1, "B_CACHE": "", "OUT_CACHE": ""}

    def schedule(self, kernel: Any, problem: Problem, inputs: tuple[str, ...], **extra: Any) -> Schedule:
        """Launch `kernel(out, bias, *inputs, ...)` over the tiles, and the reduce kernel if K is split."""
        m, n, k = problem[:3]
        splits = triton.cdiv(k, self.steps(k) * self.block_k)
        grid = (triton.cdiv(m, self.block_m) * triton.cdiv(n, self.block_n), splits)
        arguments = {
            "m": m,
            "row_stride": problem.a_strides[0],
            "column_stride": problem.a_strides[1],
            "N": n,
            "K": k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "STEPS": self.steps(k),
            "GROUP_M": self.group_m,
            "num_warps": self.warps,
            **self.options(),
            **extra,
        }
        if splits == 1:
            return Schedule((Launch(kernel, grid, ("out", "bias", *inputs), arguments),))
        launches = Launch(kernel, grid, ("partials", "bias", *inputs), arguments), reduce_launch(problem, splits)
        return Schedule(launches, {"partials": ((splits, m, n), torch.float32)})


@dataclass(frozen=True)
class Gfx950Plan(TiledPlan):
    """A tile with the choices that only gfx950 has."""

    convert: str = "f32"  # "bf16" converts bf16 pairs without widening them. fp16 is always widened.
    mfma: int = 16  # 16x16x128 or 32x32x64
    xcds: int = 1  # 8 remaps workgroups over the XCDs.
    b_cache: str = ""  # ".cg" marks B's loads as not worth keeping in the caches.
    out_cache: str = ".wt"  # Write-through leaves no dirty lines to flush when the kernel ends.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("convert", ("f32", "bf16"))
        self.require("mfma", (16, 32) if min(self.block_m, self.block_n) >= 32 else (16,))
        self.require("xcds", (1, 8))
        self.require("b_cache", ("", ".cg"))
        self.require("out_cache", ("", ".wt"))

    def options(self) -> dict[str, Any]:
        return {"CONVERT": self.convert, "XCDS": self.xcds, "B_CACHE": self.b_cache, "OUT_CACHE": self.out_cache}


# ======================================================================================================================
# mxfp4_mm/kernels/dot_scaled.py
# The plain Triton GEMM: tl.dot_scaled in a loop over K, with layouts left to the compiler. It runs on any GPU.
# ======================================================================================================================
@triton.jit
def load_span(
    starts: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    END: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """WIDTH elements from `first` on, in each of the rows that begin at `starts`. Those from END on are zero."""
    index = (first + tl.arange(0, WIDTH))[None, :]
    if RAGGED:
        span = tl.load(starts[:, None] + index * stride, index < END, 0, cache_modifier=CACHE)
    else:
        span = tl.load(starts[:, None] + index * stride, cache_modifier=CACHE)
    return span


@triton.jit
def load_weight_tile(
    b: tl.tensor,
    scales: tl.tensor,
    n0: tl.tensor,
    k0: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """B's codes [BLOCK_K / 2, BLOCK_N] and scales [BLOCK_N, BLOCK_K / 32]: whole runs are read, then unshuffled."""
    PADDED_K: tl.constexpr = (K + 255) // 256 * 256
    panels = tl.minimum(n0 // 16 + tl.arange(0, BLOCK_N // 16), (N - 1) // 16)
    codes = load_span(b + panels * (8 * K), 8 * k0, 1, 8 * BLOCK_K, 8 * K, RAGGED, CACHE)
    codes = codes.reshape(BLOCK_N // 16, BLOCK_K // 32, 16, 16).permute(1, 3, 0, 2).reshape(BLOCK_K // 2, BLOCK_N)
    panels = n0 // 32 + tl.arange(0, BLOCK_N // 32)
    exponents = load_span(scales + panels * PADDED_K, k0, 1, BLOCK_K, PADDED_K, RAGGED, CACHE)
    exponents = exponents.reshape(BLOCK_N // 32, BLOCK_K // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    exponents = exponents.reshape(BLOCK_N, BLOCK_K // 32)
    if K % 256 != 0:  # The padding may be NaN, which a zero code would not hide.
        exponents = tl.where((k0 // 32 + tl.arange(0, BLOCK_K // 32) < K // 32)[None, :], exponents, 0)
    return codes, exponents


@triton.jit(do_not_specialize=["m"])
def dot_scaled_gemm(
    out: tl.tensor,
    bias: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STEPS: tl.constexpr,
    GROUP_M: tl.constexpr,
    CONVERT: tl.constexpr,
    XCDS: tl.constexpr,
    B_CACHE: tl.constexpr,
    OUT_CACHE: tl.constexpr,
) -> None:
    """`a` holds floats if `a_scales` is None, and their codes otherwise."""
    RAGGED: tl.constexpr = K % (STEPS * BLOCK_K) != 0
    m0, n0 = tile_origin(m, N, BLOCK_M, BLOCK_N, GROUP_M, XCDS)
    rows = tl.minimum(m0 + tl.arange(0, BLOCK_M), m - 1)  # Rows past the end repeat the last, and are not stored.
    first = tl.program_id(1) * (STEPS * BLOCK_K) if STEPS * BLOCK_K < K else 0
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        k0 = first + step * BLOCK_K
        if a_scales is None:
            x = load_span(a + rows * row_stride, k0, column_stride, BLOCK_K, K, RAGGED, "")
        else:
            a_codes = load_span(a + rows * (K // 2), k0 // 2, 1, BLOCK_K // 2, K // 2, RAGGED, "")
            a_exponents = load_span(a_scales + rows * (K // 32), k0 // 32, 1, BLOCK_K // 32, K // 32, RAGGED, "")
        b_codes, b_exponents = load_weight_tile(b, scales, n0, k0, N, K, BLOCK_N, BLOCK_K, RAGGED, B_CACHE)
        if CONVERT == "software":  # Without FP4 hardware the product is in bf16, so A need never be packed.
            acc = tl.dot_scaled(round_tile(x), None, "bf16", b_codes, b_exponents, "e2m1", acc)
        else:
            if a_scales is None:
                a_codes, a_exponents = quantize_tile(x, CONVERT)
            acc = tl.dot_scaled(a_codes, a_exponents, "e2m1", b_codes, b_exponents, "e2m1", acc)
    store_tile(out, bias, acc, m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N), m, N, OUT_CACHE)


@dataclass(frozen=True)
class PortablePlan(TiledPlan):
    """The plain kernel with a software convert, for any GPU."""

    kernel = "portable"
    stages: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_n", (32, 64, 128, 256))  # The scales are shuffled in blocks of 32 x 256.
        self.require("block_k", (256, 512, 1024))
        self.require("warps", (2, 4, 8, 16))  # With one, Triton falls back to bf16 MFMA on gfx950.
        self.require("stages", range(1, 5))

    def prepare(self, problem: Problem) -> Schedule:
        inputs = ("a", "b", "scales")
        return self.schedule(dot_scaled_gemm, problem, inputs, a_scales=None, num_stages=self.stages)


@dataclass(frozen=True)
class DotScaledPlan(Gfx950Plan, PortablePlan):
    """The plain kernel with gfx950's convert."""

    kernel = "dot_scaled"
    waves_per_eu: int = 0
    quantize_once: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("waves_per_eu", range(9))
        self.require("quantize_once", (False, True))

    def options(self) -> dict[str, Any]:
        return super().options() | {"matrix_instr_nonkdim": self.mfma, "waves_per_eu": self.waves_per_eu}

    def prepare(self, problem: Problem) -> Schedule:
        if not self.quantize_once:
            return super().prepare(problem)
        inputs = ("a_codes", "b", "scales", "a_scales")
        gemm = self.schedule(dot_scaled_gemm, problem, inputs, num_stages=self.stages)
        return quantize_first(problem, self.convert, gemm)


# ======================================================================================================================
# mxfp4_mm/gpus/gfx950.py
# gfx950 (MI350X, MI355X): which kernel and tile suit a shape.
# ======================================================================================================================
GFX950_PLANS: tuple[type[Plan], ...] = (DotScaledPlan, PortablePlan)


def gfx950_heuristic(m: int, n: int, k: int) -> Plan:
    if m > 256:
        return DotScaledPlan(128, 128, 256, quantize_once=True)
    tiles = triton.cdiv(m, 16) * triton.cdiv(n, 128)
    return DotScaledPlan(16, 128, 256, split_k=max(1, min(256 // tiles, 16)) if k > 2048 else 1)


def gfx950_candidates(m: int, n: int, k: int) -> list[Plan]:
    return [gfx950_heuristic(m, n, k)]


# ======================================================================================================================
# mxfp4_mm/gpus/portable.py
# Any GPU without a kernel of its own: which tile of the portable kernel suits a shape.
# ======================================================================================================================
def portable_heuristic(m: int, n: int, k: int) -> PortablePlan:
    if m > 32:
        return PortablePlan(64, 128, 256, warps=8)
    block_m = 16 if m <= 16 else 32
    # Split K until there are workgroups for a hundred or so processors, but leave each two steps to overlap.
    split_k = max(1, min(256 // triton.cdiv(n, 64), k // 512, 8))
    return PortablePlan(block_m, 64, 256, split_k=split_k)


def portable_candidates(m: int, n: int, k: int) -> list[Plan]:
    usual = portable_heuristic(m, n, k)
    return [
        replace(usual, block_n=block_n, warps=warps, split_k=split_k, stages=stages)
        for block_n, warps in ((32, 4), (64, 4), (128, 8))
        for split_k in sorted({1, usual.split_k})
        for stages in (1, 2)
    ]


# ======================================================================================================================
# mxfp4_mm/gpus/hopper.py
# Hopper (H100, H200): which kernel and tile suit a shape.
# ======================================================================================================================
HOPPER_PLANS: tuple[type[Plan], ...] = ()


def hopper_heuristic(m: int, n: int, k: int) -> Plan:
    return portable_heuristic(m, n, k)


def hopper_candidates(m: int, n: int, k: int) -> list[Plan]:
    return portable_candidates(m, n, k)


# ======================================================================================================================
# mxfp4_mm/plan.py
# Chooses the plan for a GPU and a shape: the entry pinned in configs.py, else that GPU's heuristic.
# ======================================================================================================================
PLANS = {plan.kernel: plan for plan in (*GFX950_PLANS, *HOPPER_PLANS)}
HEURISTICS = {"gfx950": gfx950_heuristic, "sm90": hopper_heuristic}
CANDIDATES = {"gfx950": gfx950_candidates, "sm90": hopper_candidates}


def plan_from_entry(entry: Entry) -> Plan:
    """The plan that an entry of configs.py spells."""
    options = dict(entry)
    kernel = str(options.pop("kernel", None))
    if kernel not in PLANS:
        raise ValueError(f"configs.py: 'kernel' must be one of {', '.join(PLANS)} in {entry}")
    try:
        return PLANS[kernel](**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"configs.py: {error} in {entry}") from None


def choose_plan(arch: str, m: int, n: int, k: int) -> Plan:
    """The plan for a shape on "cpu", "gfx950", "sm90" or any other GPU."""
    if arch == "cpu":
        return TorchPlan()
    if entry := PINNED.get(arch, {}).get((m, n, k)):
        return plan_from_entry(entry)
    return HEURISTICS.get(arch, portable_heuristic)(m, n, k)


def candidate_plans(arch: str, m: int, n: int, k: int) -> list[Plan]:
    """The plans worth racing on a GPU, today's choice first."""
    return list(dict.fromkeys([choose_plan(arch, m, n, k), *CANDIDATES.get(arch, portable_candidates)(m, n, k)]))


# ======================================================================================================================
# mxfp4_mm/program.py
# Runs a Schedule: allocates its tensors and launches its kernels.
# ======================================================================================================================
class Program:
    """A Runner for one problem, device and alignment. It keeps compiled kernels, and no tensor."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.launches = schedule.launches
        self.buffers = {"out": ((problem.m, problem.n), problem.dtype), **schedule.scratch}
        for name, (shape, dtype) in schedule.scratch.items():
            check_reach(f"the temporary '{name}'", math.prod(shape) * dtype.itemsize)
        self.names = ("a", "b", "scales", "bias", *self.buffers)
        self.steps: list[tuple[Callable[..., None], list[int], list[Any]]] = []

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        device = a.device
        buffers = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.buffers.values()]
        if not self.steps:
            # Triton takes neither the FP4 nor the E8M0 dtype. Once compiled, it asks only for addresses.
            typed = [a, b.view(torch.uint8), scales.view(torch.uint8), bias, *buffers]
            self.steps = [self.bind(launch, typed) for launch in self.launches]
        tensors = [a, b, scales, bias, *buffers]
        for run, places, constants in self.steps:
            run(*[tensors[place] for place in places], *constants)
        return buffers[0]

    def bind(self, launch: Launch, tensors: list[Any]) -> tuple[Callable[..., None], list[int], list[Any]]:
        """Compile a launch and fix its arguments: Triton's lookup of a variant costs more than the launch itself."""
        places = [self.names.index(name) for name in launch.tensors]
        grid = (*launch.grid, 1, 1)[:3]
        compiled = launch.kernel.run(*[tensors[place] for place in places], grid=grid, warmup=True, **launch.arguments)
        return compiled[grid], places, [launch.arguments[name] for name in launch.kernel.arg_names[len(places) :]]


# ======================================================================================================================
# mxfp4_mm/gemm.py
# The path of every call: find the GPU, plan, allocate, launch.
# ======================================================================================================================
def serving_driver(device: torch.device) -> Any:
    """The Triton driver that serves a device, or None for a CPU that has none."""
    if device.type == "cuda":
        return driver.active
    if device.type != "cpu":
        raise ValueError(f"the tensors must be on a CUDA or ROCm GPU or on the CPU, not on '{device}'")
    active: Any = driver._active  # Reading driver.active would start a GPU's driver, or fail for want of one.
    return active if active is not None and active.get_active_torch_device().type == "cpu" else None


def device_arch(device: torch.device) -> str:
    """The name that plans are chosen by: "cpu", or a GPU's, such as "gfx950" or "sm90"."""
    server = serving_driver(device)
    if server is None:
        return "cpu"
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = server.get_current_target()
    return f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)


@functools.lru_cache(maxsize=4096)
def prepare_runner(facts: tuple[Any, ...], device: torch.device, plan: Plan | None, *variant: object) -> Runner:
    """Plan a problem. `variant` holds what else Triton compiles for: the driver and the tensors' alignment."""
    problem = Problem(*facts)
    m, n, k, dtype, (row_stride, column_stride), _ = problem
    check_reach("A", ((m - 1) * row_stride + (k - 1) * column_stride + 1) * dtype.itemsize)
    check_reach("the packed weight", (n + 15) // 16 * 8 * k)
    check_reach("the result", m * n * dtype.itemsize)
    work = (plan or choose_plan(device_arch(device), m, n, k)).prepare(problem)
    return Program(problem, work) if isinstance(work, Schedule) else work


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor,
    n: int,
    bias: torch.Tensor | None = None,
    plan: Plan | None = None,
) -> torch.Tensor:
    """quantize(a) @ B.T + bias, for arguments that the caller has validated.

    `a` is [M, K], bfloat16 or float16, with any strides. `b` and `scales` are the shuffled weights, contiguous and
    16-byte aligned, with N padded to 16 and to 256 rows. `bias` is [N], contiguous, of a's dtype.
    """
    m, k = a.shape
    device = a.device
    server = serving_driver(device)
    if not (m and n and k):
        zeros = a.new_zeros(m, n)
        return zeros if bias is None else zeros + bias
    facts = (m, n, k, a.dtype, a.stride(), bias is not None)
    bias_aligned = bias is None or bias.data_ptr() % 16 == 0
    run = prepare_runner(facts, device, plan, server, a.data_ptr() % 16 == 0, bias_aligned)
    if a.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device.
            return run(a, b, scales, bias)
    return run(a, b, scales, bias)
