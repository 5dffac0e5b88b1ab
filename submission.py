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
import importlib.util
import math
import torch
import triton
import triton.language as tl
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from operator import itemgetter
from torch.nn.functional import pad
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait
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

# True keeps gfx950 on the plain tl.dot_scaled GEMM for every shape, with GFX950_PLAIN in place of GFX950_GLUON.
GFX950_USE_PLAIN = False

# fmt: off
# Chosen by instruction counts. Not timed on an MI355X.
GFX950_GLUON: dict[Shape, Entry] = {
    (4, 2880, 512):    {"kernel": "wave_split", "block_m": 16, "block_n": 32, "block_k": 512},
    (16, 2112, 7168):  {"kernel": "wave_split", "block_m": 16, "block_n": 64, "block_k": 1024,
                        "split_k": 7, "b_cache": ".cg"},
    (32, 4096, 512):   {"kernel": "wave_split", "block_m": 16, "block_n": 32, "block_k": 512, "b_cache": ".cg"},
    (32, 2880, 512):   {"kernel": "wave_split", "block_m": 16, "block_n": 32, "block_k": 512},
    (64, 7168, 2048):  {"kernel": "shared_rows", "block_m": 16, "block_n": 128, "block_k": 2048,
                        "warps": 8, "b_cache": ".cg"},
    (256, 3072, 1536): {"kernel": "shared_rows", "block_m": 16, "block_n": 256, "block_k": 1536,
                        "warps": 8, "group_lanes": 2},
}

# The tiles of a public entry that ranked on an MI355X (ihamzazam/amd-mi355x-kernels).
GFX950_PLAIN: dict[Shape, Entry] = {
    (4, 2880, 512):    {"kernel": "dot_scaled", "block_m": 4, "block_n": 128, "block_k": 256, "waves_per_eu": 1},
    (16, 2112, 7168):  {"kernel": "dot_scaled", "block_m": 16, "block_n": 128, "block_k": 512,
                        "split_k": 14, "b_cache": ".cg", "waves_per_eu": 3},
    (32, 4096, 512):   {"kernel": "dot_scaled", "block_m": 16, "block_n": 32, "block_k": 256,
                        "stages": 3, "b_cache": ".cg", "waves_per_eu": 3},
    (32, 2880, 512):   {"kernel": "dot_scaled", "block_m": 8, "block_n": 128, "block_k": 256, "waves_per_eu": 2},
    (64, 7168, 2048):  {"kernel": "dot_scaled", "block_m": 16, "block_n": 128, "block_k": 256,
                        "b_cache": ".cg", "waves_per_eu": 2},
    (256, 3072, 1536): {"kernel": "dot_scaled", "block_m": 16, "block_n": 256, "block_k": 512,
                        "warps": 8, "waves_per_eu": 2},
}
# fmt: on

GFX950 = GFX950_PLAIN if GFX950_USE_PLAIN else GFX950_GLUON

# The winners of `mxfp4-mm tune` on an H100.
# fmt: off
SM90: dict[Shape, Entry] = {
    (4, 2880, 512):    {"kernel": "hopper_lanes", "block_m": 8, "block_n": 32, "warps": 8, "share": 2},
    (16, 2112, 7168):  {"kernel": "hopper_lanes", "block_m": 16, "block_n": 16, "warps": 16, "image": True},
    (32, 4096, 512):   {"kernel": "hopper_lanes", "block_m": 16, "block_n": 64, "warps": 16, "share": 4},
    (32, 2880, 512):   {"kernel": "hopper_lanes", "block_m": 16, "block_n": 64, "warps": 16, "share": 4},
    (64, 7168, 2048):  {"kernel": "hopper_wgmma", "block_m": 64},
    (256, 3072, 1536): {"kernel": "hopper_wgmma", "block_m": 128, "teams": 1},
}
# fmt: on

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

    def require(self, name: str, allowed: Container[int | str]) -> None:
        value = getattr(self, name)
        if isinstance(value, float) or value not in allowed:
            raise ValueError(f"'{name}' of the {self.kernel} kernel must be in {allowed}, not {value!r}")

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
# mxfp4_mm/kernels/groups.py
# The steps of quantizing that gfx950's convert and the portable kernel share.
# ======================================================================================================================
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


# ======================================================================================================================
# mxfp4_mm/kernels/gfx950_convert.py
# Quantizes a tile of A in registers, with gfx950's convert. Triton and Gluon kernels share this code.
# ======================================================================================================================
@triton.constexpr_function
def convert_asm(operands: int, words: int) -> str:
    """Assembly that fills `words` registers with codes. Its inputs are `operands` values a byte, then the divisors.

    A convert's result needs one wait state before the next convert into that word, so the words take turns.
    An MFMA needs two, and the compiler cannot see into the string: hence the closing s_nop.
    """
    opcode = "v_cvt_scalef32_pk_fp4_f32" if operands == 2 else "v_cvt_scalef32_pk_fp4_bf16"
    lines = []
    for byte in range(4):
        for word in range(words):
            places = [0, *range(1 + byte * operands, 1 + (byte + 1) * operands), 1 + 4 * operands]
            registers = ", ".join([f"${place * words + word}" for place in places])
            lines.append(f"{opcode} {registers} op_sel:[0,0,{byte & 1},{byte >> 1}]")
    return ("\n" if words > 1 else "\ns_nop 0\n").join(lines) + "\ns_nop 1"


@triton.constexpr_function
def convert_constraints(inputs: int, words: int) -> str:
    """Each word overwrites its first input. Any other register might be one that an MFMA in flight has yet to write."""
    return ",".join(["=&v"] * words + [f"{word}" for word in range(words)] + ["v"] * ((inputs - 1) * words))


@triton.constexpr_function
def narrow_shape(shape: list[int], factor: int) -> list[int]:
    return [*shape[:-1], shape[-1] // factor]


@triton.jit
def split_fours(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Elements 0, 1, 2 and 3 of every four in [groups, n]."""
    even, odd = split_pairs(x)
    x0, x2 = split_pairs(even)
    x1, x3 = split_pairs(odd)
    return x0, x1, x2, x3


@triton.jit
def quantize_tile(tile: tl.tensor, CONVERT: tl.constexpr, WAVES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The uint8 codes [..., k / 2] and scales [..., k / 32] of a tile [..., k] that WAVES waves hold."""
    WORDS: tl.constexpr = 4 if tile.numel >= 2048 * WAVES else 2 if tile.numel >= 1024 * WAVES else 1  # in a lane
    x = tile.reshape(tile.numel // 32, 32)
    if CONVERT == "bf16" and x.dtype == tl.bfloat16:
        low, high = split_pairs(x.to(tl.uint16, bitcast=True).to(tl.uint32))
        pairs = low | (high << 16)
        # Read as a float32, a pair is its high half with extra bits too low to change the scale.
        exponents = scale_exponents(tl.join(pairs << 16, pairs).to(tl.float32, bitcast=True).reshape(x.shape))
        inputs = split_fours(pairs)
    else:
        exponents = scale_exponents(x)
        low, high = split_pairs(x.to(tl.float32))
        l0, l1, l2, l3 = split_fours(low)
        h0, h1, h2, h3 = split_fours(high)
        inputs = (l0, h0, l1, h1, l2, h2, l3, h3)
    # Splitting the divisors as x is split gives them the same layout.
    inputs += (split_fours(split_pairs(tl.broadcast(exponents[:, None] << 23, x)[0])[0])[0],)
    ASM: tl.constexpr = convert_asm(len(inputs) // 4, WORDS)
    words = tl.inline_asm_elementwise(ASM, convert_constraints(len(inputs), WORDS), inputs, tl.uint32, True, WORDS)
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    codes = tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))
    return codes.reshape(narrow_shape(tile.shape, 2)), exponents.to(tl.uint8).reshape(narrow_shape(tile.shape, 32))


# ======================================================================================================================
# mxfp4_mm/kernels/gfx950_fence.py
# Holds LLVM's code motion back on gfx950, at the cost of no instruction.
# ======================================================================================================================
@triton.jit
def asm_fence(x: tl.tensor) -> tl.tensor:
    """x, through an empty asm. Earlier loads and the work that makes x stay before it, and the uses of x after it.

    Left alone, LLVM sinks each load to its first use, and the wave then waits for memory once per load.
    """
    return tl.inline_asm_elementwise("", "=v,0", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)


# ======================================================================================================================
# mxfp4_mm/kernels/gfx950_quantize_once.py
# gfx950: quantizes all of A into memory. With many tiles across N, that beats quantizing it again in each.
# ======================================================================================================================
@gluon.jit(do_not_specialize=["m"])
def quantize_groups(
    a: tl.tensor,
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    K: tl.constexpr,
    CONVERT: tl.constexpr,
    SHUFFLE: tl.constexpr,
) -> None:
    """Each of 256 lanes takes one group. SHUFFLE lays the scales out as B's are."""
    FLOATS: tl.constexpr = gl.BlockedLayout([1, 32], [64, 1], [4, 1], [1, 0])
    CODES: tl.constexpr = gl.BlockedLayout([1, 16], [64, 1], [4, 1], [1, 0])
    place = gl.program_id(0) * 256 + gl.arange(0, 256, gl.SliceLayout(1, FLOATS))[:, None]
    row, group = place // (K // 32), place % (K // 32)
    k = group * 32 + gl.arange(0, 32, gl.SliceLayout(0, FLOATS))[None, :]
    x = gl.amd.cdna4.buffer_load(a, gl.minimum(row, m - 1) * row_stride + k * column_stride)
    codes, exponents = quantize_tile(asm_fence(x), CONVERT, 4)

    byte = gl.program_id(0) * 4096 + gl.arange(0, 256, gl.SliceLayout(1, CODES))[:, None] * 16
    offsets = byte + gl.arange(0, 16, gl.SliceLayout(0, CODES))[None, :]
    gl.amd.cdna4.buffer_store(gl.convert_layout(codes, CODES), a_codes, offsets, byte < m * (K // 2))
    if SHUFFLE:
        place = row // 32 * ((K + 255) // 256 * 256) + row % 16 * 4 + row // 16 % 2
        place += group // 8 * 256 + group % 4 * 64 + group // 4 % 2 * 2
    gl.amd.cdna4.buffer_store(gl.convert_layout(exponents, FLOATS), a_scales, place, row < m)


def quantize_launch(problem: Problem, convert: str, shuffle: bool) -> Launch:
    row_stride, column_stride = problem.a_strides
    arguments = {"m": problem.m, "row_stride": row_stride, "column_stride": column_stride, "K": problem.k}
    return Launch(
        quantize_groups,
        (triton.cdiv(problem.m * problem.k // 32, 256),),
        ("a", "a_codes", "a_scales"),
        {**arguments, "CONVERT": convert, "SHUFFLE": shuffle, "num_warps": 4},
    )


def quantize_first(problem: Problem, convert: str, then: Schedule) -> Schedule:
    """`then`, after a launch that fills the scratch "a_codes" [M, K / 2] and "a_scales" [M, K / 32]."""
    m, k = problem.m, problem.k
    scratch = {"a_codes": ((m, k // 2), torch.uint8), "a_scales": ((m, k // 32), torch.uint8)}
    return Schedule((quantize_launch(problem, convert, False), *then.launches), {**scratch, **then.scratch})


# ======================================================================================================================
# mxfp4_mm/kernels/portable_dot.py
# Quantizes and multiplies with no FP4 hardware. MXFP4 values are exact in bfloat16, so the product is a bf16 dot.
#
# Triton's own emulation of tl.dot_scaled will not do: it reads scale byte 0 as zero, and lacks FP4 x FP4 on gfx942.
# ======================================================================================================================
@triton.jit
def scale_values(exponents: tl.tensor) -> tl.tensor:
    """E8M0 to float32. The top bit of the mantissa makes byte 0 the subnormal 2^-127, and byte 255 a NaN."""
    bits = exponents.to(tl.uint32) << 23
    return tl.where((exponents == 0) | (exponents == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)


@triton.jit
def round_tile(tile: tl.tensor) -> tl.tensor:
    """The values that a tile has in MXFP4."""
    x = tile.reshape(tile.numel // 32, 32)
    exponents = scale_exponents(x)[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    # A sum with 1.5 x 2^22 binades has E2M1's spacing, so float32 does the rounding. Nothing reaches 7 to saturate.
    shift = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    return (((scaled + shift) - shift) * scale_values(exponents)).to(tl.bfloat16).reshape(tile.shape)


@triton.jit
def decode_nibbles(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values of the low four bits. Spread over a float16's fields, a code reads as 2^-14 times its value."""
    bits = codes.to(tl.uint16)
    small = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True)
    return ((small * 16384.0).to(tl.float32) * scales).to(tl.bfloat16)


@triton.jit
def software_dot(x: tl.tensor, codes: tl.tensor, exponents: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + quantize(x) @ B, for B's codes [k / 2, n] and scales [n, k / 32]."""
    scales = scale_values(exponents).trans()[:, None, :]
    scales = scales.broadcast_to(scales.shape[0], 16, scales.shape[2]).reshape(codes.shape)
    even, odd = split_pairs(round_tile(x))
    acc = tl.dot(even, decode_nibbles(codes, scales), acc)
    return tl.dot(odd, decode_nibbles(codes >> 4, scales), acc)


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
    OVERLAP: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    total = tl.load(partials + index, inside)
    for split in tl.static_range(1, SPLITS):  # Unrolled, so that every load is in flight before the first sum.
        total += tl.load(partials + (split * size + index), inside)
    if bias is not None:
        total += tl.load(bias + index % N).to(tl.float32)
    tl.store(out + index, total.to(out.dtype.element_ty), inside, cache_modifier="" if OVERLAP else ".wt")


def reduce_launch(problem: Problem, splits: int, overlap: bool = False) -> Launch:
    """The launch that sums the float32 scratch "partials" [splits, M, N] and the bias into "out".

    With `overlap`, for Hopper, it starts while the GEMM still runs, and waits for it on the GPU.
    """
    size, block = problem.m * problem.n, 512 if overlap else 256
    arguments = {"size": size, "N": problem.n, "SPLITS": splits, "BLOCK": block, "OVERLAP": overlap}
    options = {"num_warps": 4, "launch_pdl": True} if overlap else {"num_warps": 1}
    return Launch(reduce_partials, (triton.cdiv(size, block),), ("partials", "bias", "out"), arguments | options)


# ======================================================================================================================
# mxfp4_mm/kernels/tiles.py
# What the gfx950 and portable GEMMs share: their options, which tile a workgroup takes, and where its result goes.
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
def load_bias(bias: tl.tensor, columns: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.load(bias + tl.minimum(columns, N - 1))[None, :]


@triton.jit
def result_offsets(
    out: tl.tensor, rows: tl.tensor, columns: tl.tensor, m: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile goes in the result, or in the float32 partials [splits, M, N], and what of it lies inside."""
    inside = (rows < m)[:, None]
    if N % columns.shape[0] != 0:
        inside &= (columns < N)[None, :]
    if out.dtype.element_ty == tl.float32:
        rows += tl.program_id(1) * m
    return rows[:, None] * N + columns[None, :], inside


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

    def tiles(self, m: int, n: int) -> int:
        return int(triton.cdiv(m, self.block_m) * triton.cdiv(n, self.block_n))

    def steps(self, k: int) -> int:
        """How many steps of block_k a workgroup takes."""
        return int(triton.cdiv(triton.cdiv(k, self.block_k), self.split_k))

    def options(self) -> dict[str, Any]:
        """The kernel's arguments that depend on the kind of GPU. These suit any."""
        return {"CONVERT": "software", "XCDS": 1, "B_CACHE": "", "OUT_CACHE": ""}

    def schedule(self, kernel: Any, problem: Problem, inputs: tuple[str, ...], **extra: Any) -> Schedule:
        """Launch `kernel(out, *inputs, bias, ...)` over the tiles, and the reduce kernel if K is split."""
        m, n, k = problem[:3]
        splits = triton.cdiv(k, self.steps(k) * self.block_k)
        grid = (self.tiles(m, n), splits)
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
            "WAVES": self.warps,
            "num_warps": self.warps,
            **self.options(),
            **extra,
        }
        if splits == 1:
            return Schedule((Launch(kernel, grid, ("out", *inputs, "bias"), arguments),))
        launches = (
            Launch(kernel, grid, ("partials", *inputs), {"bias": None, **arguments}),
            reduce_launch(problem, splits),
        )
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
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    a_scales: tl.tensor,
    bias: tl.tensor,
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
    WAVES: tl.constexpr,
    CONVERT: tl.constexpr,
    XCDS: tl.constexpr,
    B_CACHE: tl.constexpr,
    OUT_CACHE: tl.constexpr,
) -> None:
    """`a` holds floats, or their codes and then `a_scales` their scales. For floats, `a_scales` goes unread."""
    FUSED: tl.constexpr = a.dtype.element_ty != tl.uint8
    RAGGED: tl.constexpr = K % (STEPS * BLOCK_K) != 0
    m0, n0 = tile_origin(m, N, BLOCK_M, BLOCK_N, GROUP_M, XCDS)
    rows = tl.minimum(m0 + tl.arange(0, BLOCK_M), m - 1)  # Rows past the end repeat the last, and are not stored.
    first = tl.program_id(1) * (STEPS * BLOCK_K) if STEPS * BLOCK_K < K else 0
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        k0 = first + step * BLOCK_K
        if FUSED:
            x = load_span(a + rows * row_stride, k0, column_stride, BLOCK_K, K, RAGGED, "")
        else:
            a_codes = load_span(a + rows * (K // 2), k0 // 2, 1, BLOCK_K // 2, K // 2, RAGGED, "")
            a_exponents = load_span(a_scales + rows * (K // 32), k0 // 32, 1, BLOCK_K // 32, K // 32, RAGGED, "")
        b_codes, b_exponents = load_weight_tile(b, scales, n0, k0, N, K, BLOCK_N, BLOCK_K, RAGGED, B_CACHE)
        if CONVERT == "software":
            acc = software_dot(x, b_codes, b_exponents, acc)
        else:
            if FUSED:
                a_codes, a_exponents = quantize_tile(x, CONVERT, WAVES)
            acc = tl.dot_scaled(a_codes, a_exponents, "e2m1", b_codes, b_exponents, "e2m1", acc)
    if CONVERT != "software":
        # LLVM would sink the last MFMAs into a masked store's branch, where they read the lanes that it turns off.
        acc = asm_fence(acc)
    columns = n0 + tl.arange(0, BLOCK_N)
    if bias is not None:
        acc += load_bias(bias, columns, N)
    offsets, inside = result_offsets(out, m0 + tl.arange(0, BLOCK_M), columns, m, N)
    tl.store(out + offsets, acc.to(out.dtype.element_ty), inside, cache_modifier=OUT_CACHE)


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
        return self.schedule(dot_scaled_gemm, problem, ("a", "b", "scales", "scales"), num_stages=self.stages)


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


def quantize_once_plan(m: int, n: int) -> DotScaledPlan:
    """The largest tile that still gives most of gfx950's 256 CUs one."""
    shapes = ((128, 128, 256), (64, 128, 256), (32, 128, 512), (32, 64, 512))
    # With two waves to a SIMD, the compiler leaves the sums in place instead of copying them to and from AGPRs.
    plans = [DotScaledPlan(*shape, waves_per_eu=2, quantize_once=True) for shape in shapes]
    return next((plan for plan in plans if plan.tiles(m, n) >= 192 and plan.block_m < 2 * m), plans[-1])


# ======================================================================================================================
# mxfp4_mm/fallback.py
# AMD's assembly GEMM from aiter, for large shapes on gfx950. aiter is optional, and imported only when needed.
# ======================================================================================================================
@functools.cache
def aiter_gemm() -> Callable[..., torch.Tensor] | None:
    """aiter.gemm_a4w4, or None. PyPI has an unrelated package of the same name, which lacks it."""
    if importlib.util.find_spec("aiter") is None:
        return None
    try:
        import aiter
    except Exception as error:  # Importing it runs a compiler, which can fail in any way.
        warnings.warn(f"aiter failed to import, so large shapes will run in Triton: {error!r}", stacklevel=2)
        return None
    return getattr(aiter, "gemm_a4w4", None)


def aiter_is_safe(m: int, n: int, k: int) -> bool:
    """It multiplies by the scales' padding, and is reported wrong for a narrow N with few rows."""
    return k % 256 == 0 and n % 16 == 0 and not (n <= 128 and 2 <= m <= 64)


def launches_reach_a_gpu() -> bool:
    """False where a stand-in for Triton's driver serves CPU tensors, which aiter cannot."""
    active = driver._active
    return active is not None and active.get_active_torch_device().type == "cuda"


def aiter_can_run(m: int, n: int, k: int) -> bool:
    return aiter_is_safe(m, n, k) and launches_reach_a_gpu() and aiter_gemm() is not None


@dataclass(frozen=True)
class AiterPlan(Plan):
    """Our quantizer, as aiter's turns NaN into a number, then aiter's GEMM. A bias or fp16 takes our GEMM."""

    kernel = "aiter"

    def prepare(self, problem: Problem) -> Schedule | Runner:
        m, n, k = problem[:3]
        if not aiter_is_safe(m, n, k):
            raise ValueError(
                f"aiter's GEMM is not safe for M, N, K = {m}, {n}, {k}: "
                "it needs K % 256 == 0, N % 16 == 0, and N > 128 if 2 <= M <= 64"
            )
        if problem.has_bias or problem.dtype != torch.bfloat16:  # It writes only bf16, and takes no [N] bias.
            return quantize_once_plan(m, n).prepare(problem)
        multiply = aiter_gemm()
        if multiply is None:
            raise RuntimeError("the aiter plan needs AMD's aiter (github.com/ROCm/aiter), which is not installed")
        launch = quantize_launch(problem, "f32", shuffle=True)
        fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

        def run(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            a_codes = torch.empty(m, k // 2, dtype=torch.uint8, device=a.device)
            a_scales = torch.empty(shuffled_scales_shape(m, k), dtype=torch.uint8, device=a.device)
            launch.kernel[launch.grid](a, a_codes, a_scales, **launch.arguments)
            # aiter reads N and the strides from the shapes.
            b, scales = b.view(fp4).view(n, k // 2), scales.view(e8m0).view(-1, k // 32)
            return multiply(a_codes.view(fp4), b, a_scales.view(e8m0), scales, dtype=torch.bfloat16, bpreshuffle=True)

        return run


# ======================================================================================================================
# mxfp4_mm/kernels/gfx950_lanes.py
# What the Gluon kernels for gfx950 share: operands in the lanes where the scaled MFMA wants them.
#
# A lane holds one scale group of one row or column: 16 bytes of codes, and their scale. Tensors have a leading
# dimension, `parts`, for the waves that split K: A is [parts, rows, k] and B is [parts, k, columns].
# ======================================================================================================================
@gluon.constexpr_function
def mfma_layout(size: int, parts: int, across: int, block_n: int) -> Any:
    """Waves as `parts` of K by `across` N. A word of B's scales spans 32 columns, so those stay in one wave."""
    tiles = 2 if size == 16 and block_n >= 32 * across else 1
    return gl.amd.AMDMFMALayout(4, [size, size, 2048 // size], True, [parts, 1, across], tiles_per_warp=[1, 1, tiles])


@gluon.constexpr_function
def scale_layout(codes: Any, operand: int) -> Any:
    """The layout [parts, rows or columns, groups] that puts each scale in the lane that has its codes."""
    side, k = (1, 2) if operand == 0 else (2, 1)
    registers, lanes, waves, shape = [
        [[basis[0], basis[side], basis[k] // 16] for basis in bases]
        for bases in (codes.reg_bases[4:], codes.lane_bases, codes.warp_bases, [codes.shape])
    ]
    return gl.DistributedLinearLayout(registers, lanes, waves, [], shape[0])


@gluon.jit
def axis_index(SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """0 to SIZE along one axis of a three-dimensional layout."""
    LOW: tl.constexpr = 1 if AXIS == 0 else 0
    HIGH: tl.constexpr = 1 if AXIS == 2 else 2
    return gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT))).expand_dims(LOW).expand_dims(HIGH)


@gluon.jit
def k_index(
    k0: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    return k0 + axis_index(PARTS, 0, LAYOUT) * SIZE + axis_index(SIZE, AXIS, LAYOUT)


@gluon.jit
def load_rows(
    a: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    m0: tl.tensor,
    k0: tl.tensor,
    K: tl.constexpr,
    SHAPE: tl.constexpr,
    LAYOUT: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """A tile of A. Rows past the end repeat the last, and columns past the end are zero."""
    rows = gl.minimum(m0 + axis_index(SHAPE[1], 1, LAYOUT), m - 1)
    k = k_index(k0, SHAPE[0], SHAPE[2], 2, LAYOUT)
    return gl.amd.cdna4.buffer_load(a, rows * row_stride + k * column_stride, k < K if RAGGED else None)


@gluon.jit
def load_columns(
    b: tl.tensor,
    scales: tl.tensor,
    n0: tl.tensor,
    k0: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SHAPE: tl.constexpr,
    MFMA: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of B's codes and scales. The shuffle is the MFMA's lane order: a wave's load is 1 KB without a gap."""
    PARTS: tl.constexpr = SHAPE[0]
    BYTES: tl.constexpr = SHAPE[1] // 2
    COLUMNS: tl.constexpr = SHAPE[2]
    CODES: tl.constexpr = gl.DotOperandLayout(1, MFMA, 16)
    SCALES: tl.constexpr = scale_layout(gl.to_linear_layout(CODES, [PARTS, BYTES, COLUMNS]), 1)

    # Each scale is cut from the word that holds it, and the compiler merges the loads of one word.
    n, group = axis_index(COLUMNS, 1, SCALES), k_index(0, PARTS, BYTES // 16, 2, SCALES)
    if COLUMNS < 32:  # A tile smaller than the shuffle's blocks of 32 x 256 may start inside one.
        n += n0 % 32
    if PARTS * BYTES < 128:
        group += k0 // 32 % 8
    block = k0 // 256 + group // 8
    word = (n0 // 32 + n // 32) * ((K + 255) // 256 * 64) + block * 64 + group % 4 * 16 + n % 16
    inside = block < (K + 255) // 256 if RAGGED else None
    words = gl.amd.cdna4.buffer_load(scales.to(gl.pointer_type(gl.uint32)), word, inside, cache=CACHE)
    exponents = (words >> (group // 4 % 2 * 16 + n // 16 % 2 * 8)).to(gl.uint8)
    if K % 256 != 0:  # The padding may be NaN, which a zero code would not hide.
        exponents = gl.where(block * 8 + group % 8 < K // 32, exponents, 0)

    n, byte = axis_index(COLUMNS, 2, CODES), k_index(0, PARTS, BYTES, 1, CODES)
    panel = n0 // 16 + n // 16
    if (N + 15) // 16 * 16 % COLUMNS != 0:
        panel = gl.minimum(panel, (N - 1) // 16)
    offsets = panel * (8 * K) + n % 16 * 16 + (k0 * 8 + byte // 16 * 256 + byte % 16)
    codes = gl.amd.cdna4.buffer_load(b, offsets, k0 // 2 + byte < K // 2 if RAGGED else None, cache=CACHE)
    return codes, exponents


@tl.core.builtin
def scaled_mfma(
    a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor, acc: tl.tensor, _semantic: Any = None
) -> tl.tensor:
    """gl.amd.cdna4.mfma_scaled for FP4. In Triton 3.6 that wrapper refuses a leading dimension; the op takes one."""
    fp4 = ir.ScaleDotElemTypeTY.E2M1
    operands = a.handle, a_scales.handle, fp4, b.handle, b_scales.handle, fp4
    return gl.tensor(_semantic.builder.create_dot_scaled(*operands, False, True, True, acc.handle), acc.type)


@gluon.jit
def store_tile(
    out: tl.tensor,
    total: tl.tensor,
    m0: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    CACHE: tl.constexpr,
) -> None:
    """A buffer store masks by address, so there is no branch for LLVM to sink the MFMAs into."""
    rows = m0 + gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))
    offsets, inside = result_offsets(out, rows, columns, m, N)
    gl.amd.cdna4.buffer_store(total.to(out.dtype.element_ty), out, offsets, inside, CACHE)


@dataclass(frozen=True)
class LanePlan(Gfx950Plan):
    """A step issues all of its loads before it waits. Tensors are powers of two, so it takes block_k in slices."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_m", (16, 32, 64))
        self.require("block_k", range(128, 8193, 128))

    def slice_k(self) -> int:
        return self.block_k & -self.block_k

    def options(self) -> dict[str, Any]:
        return super().options() | {"SLICE_K": self.slice_k(), "MFMA_SIZE": self.mfma}


def fitting_block_k(k: int, unit: int, unit_registers: int, sum_registers: int) -> int:
    """The multiple of `unit` that covers k in the fewest and fullest steps whose loads fit in a lane's registers."""
    most = max(1, (176 - sum_registers) // unit_registers)  # Of 256. Quantizing and addresses take the rest.
    return unit * min(range(1, most + 1), key=lambda units: triton.cdiv(k, unit * units) * (units + 1))


# ======================================================================================================================
# mxfp4_mm/kernels/gfx950_shared_rows.py
# gfx950, more rows: a workgroup quantizes its rows of A once into LDS, and its waves split N.
# ======================================================================================================================
@gluon.constexpr_function
def quantizing_layout(waves: int, k: int, group_lanes: int) -> Any:
    """Lanes run along a row of A, so that a wave reads whole cache lines."""
    width = 32 // group_lanes
    lanes = min(64, k // width)
    along = min(waves, k // width // lanes)
    return gl.BlockedLayout([1, 1, width], [1, 64 // lanes, lanes], [1, waves // along, along], [2, 1, 0])


@gluon.constexpr_function
def reading_order(layout: Any) -> Any:
    """An LDS layout in which each lane of `layout` finds up to 16 bytes together, next to its neighbour's."""
    return gl.SharedLinearLayout(layout.reg_bases[:4] + layout.lane_bases + layout.reg_bases[4:])


@gluon.jit(do_not_specialize=["m"])
def shared_rows_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICE_K: tl.constexpr,
    STEPS: tl.constexpr,
    GROUP_M: tl.constexpr,
    WAVES: tl.constexpr,
    MFMA_SIZE: tl.constexpr,
    CONVERT: tl.constexpr,
    XCDS: tl.constexpr,
    B_CACHE: tl.constexpr,
    OUT_CACHE: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> None:
    MFMA: tl.constexpr = mfma_layout(MFMA_SIZE, 1, WAVES, BLOCK_N)
    FLOATS: tl.constexpr = quantizing_layout(WAVES, SLICE_K, GROUP_LANES)
    CODES: tl.constexpr = gl.DotOperandLayout(0, MFMA, 16)
    SCALES: tl.constexpr = scale_layout(gl.to_linear_layout(CODES, [1, BLOCK_M, SLICE_K // 2]), 0)
    CODES_LDS: tl.constexpr = gl.SwizzledSharedLayout(16, 1, 16, [2, 1, 0])
    SCALES_LDS: tl.constexpr = reading_order(SCALES)
    TOTAL: tl.constexpr = gl.SliceLayout(0, MFMA)
    A_SHAPE: tl.constexpr = (1, BLOCK_M, SLICE_K)
    B_SHAPE: tl.constexpr = (1, SLICE_K, BLOCK_N)
    RAGGED: tl.constexpr = K % (STEPS * BLOCK_K) != 0

    m0, n0 = tile_origin(m, N, BLOCK_M, BLOCK_N, GROUP_M, XCDS)
    first = gl.program_id(1) * (STEPS * BLOCK_K) if STEPS * BLOCK_K < K else 0
    across = n0 + gl.arange(0, BLOCK_N, gl.SliceLayout(0, TOTAL))
    if bias is not None:
        addend = load_bias(bias, across, N)
    acc = gl.zeros([1, BLOCK_M, BLOCK_N], gl.float32, MFMA)
    for step in range(STEPS):
        k0 = first + step * BLOCK_K
        rows: tl.tuple = ()
        columns: tl.tuple = ()
        lds: tl.tuple = ()
        shared: tl.tuple = ()
        # Loads return in order. With A's first, it is quantized while B is still on its way.
        for i in gl.static_range(0, BLOCK_K, SLICE_K):
            rows += (load_rows(a, m, row_stride, column_stride, m0, k0 + i, K, A_SHAPE, FLOATS, RAGGED),)
        for i in gl.static_range(0, BLOCK_K, SLICE_K):
            columns += (load_columns(b, scales, n0, k0 + i, N, K, B_SHAPE, MFMA, RAGGED, B_CACHE),)
        for i in gl.static_range(BLOCK_K // SLICE_K):
            codes, exponents = quantize_tile(asm_fence(rows[i]), CONVERT, WAVES)
            codes_lds = gl.allocate_shared_memory(gl.uint8, codes.shape, CODES_LDS, codes)
            lds += ((codes_lds, gl.allocate_shared_memory(gl.uint8, exponents.shape, SCALES_LDS, exponents)),)
        for i in gl.static_range(BLOCK_K // SLICE_K):
            shared += ((lds[i][0].load(CODES), lds[i][1].load(SCALES)),)
        acc = asm_fence(acc)  # Every read of LDS is issued before the first MFMA waits for one.
        for i in gl.static_range(BLOCK_K // SLICE_K):
            acc = scaled_mfma(shared[i][0], shared[i][1], columns[i][0], columns[i][1], acc)
    total = gl.convert_layout(acc.reshape(BLOCK_M, BLOCK_N), TOTAL, assert_trivial=True)
    if bias is not None:
        total += addend
    store_tile(out, total, m0, across, m, N, OUT_CACHE)


@dataclass(frozen=True)
class SharedRowsPlan(LanePlan):
    kernel = "shared_rows"
    group_lanes: int = 1  # More lanes to a group of A spread a small slice over all waves, for a cross-lane max.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_n", range(self.mfma * self.warps, 257))  # Whole MFMAs for every wave.
        self.require("group_lanes", (1, 2, 4))

    def prepare(self, problem: Problem) -> Schedule:
        return self.schedule(shared_rows_gemm, problem, ("a", "b", "scales"), GROUP_LANES=self.group_lanes)


def shared_rows_plan(block_m: int, block_n: int, warps: int, k: int, split_k: int = 1) -> SharedRowsPlan:
    registers = block_m + block_n // warps
    block_k = fitting_block_k(triton.cdiv(k, split_k), 512, registers, block_m * block_n // (64 * warps))
    plan = SharedRowsPlan(block_m, block_n, block_k, warps, split_k)
    return replace(plan, group_lanes=triton.cdiv(64 * warps, block_m * plan.slice_k() // 32))


# ======================================================================================================================
# mxfp4_mm/kernels/gfx950_wave_split.py
# gfx950, few rows: the waves of a workgroup split K, work in registers alone, and sum once through LDS.
# ======================================================================================================================
@gluon.constexpr_function
def summing_layout(waves: int, rows: int, columns: int) -> Any:
    """Spreads a tile over the workgroup, with every wave's part of an element in one lane."""
    width = max(1, min(4, rows * columns // (64 * waves)))
    lanes = min(64, columns // width)
    return gl.BlockedLayout([waves, 1, width], [1, 64 // lanes, lanes], [1, waves, 1], [2, 1, 0])


@gluon.jit(do_not_specialize=["m"])
def wave_split_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICE_K: tl.constexpr,
    STEPS: tl.constexpr,
    GROUP_M: tl.constexpr,
    WAVES: tl.constexpr,
    MFMA_SIZE: tl.constexpr,
    CONVERT: tl.constexpr,
    XCDS: tl.constexpr,
    B_CACHE: tl.constexpr,
    OUT_CACHE: tl.constexpr,
) -> None:
    MFMA: tl.constexpr = mfma_layout(MFMA_SIZE, WAVES, 1, BLOCK_N)
    FLOATS: tl.constexpr = gl.DotOperandLayout(0, MFMA, 32)
    CODES: tl.constexpr = gl.DotOperandLayout(0, MFMA, 16)
    SCALES: tl.constexpr = scale_layout(gl.to_linear_layout(CODES, [WAVES, BLOCK_M, SLICE_K // WAVES // 2]), 0)
    TOTAL: tl.constexpr = gl.SliceLayout(0, summing_layout(WAVES, BLOCK_M, BLOCK_N))
    A_SHAPE: tl.constexpr = (WAVES, BLOCK_M, SLICE_K // WAVES)
    B_SHAPE: tl.constexpr = (WAVES, SLICE_K // WAVES, BLOCK_N)
    RAGGED: tl.constexpr = K % (STEPS * BLOCK_K) != 0

    m0, n0 = tile_origin(m, N, BLOCK_M, BLOCK_N, GROUP_M, XCDS)
    first = gl.program_id(1) * (STEPS * BLOCK_K) if STEPS * BLOCK_K < K else 0
    across = n0 + gl.arange(0, BLOCK_N, gl.SliceLayout(0, TOTAL))
    if bias is not None:
        addend = load_bias(bias, across, N)
    acc = gl.zeros([WAVES, BLOCK_M, BLOCK_N], gl.float32, MFMA)
    for step in range(STEPS):
        rows: tl.tuple = ()
        columns: tl.tuple = ()
        for i in gl.static_range(BLOCK_K // SLICE_K):
            k0 = first + step * BLOCK_K + i * SLICE_K
            rows += (load_rows(a, m, row_stride, column_stride, m0, k0, K, A_SHAPE, FLOATS, RAGGED),)
            columns += (load_columns(b, scales, n0, k0, N, K, B_SHAPE, MFMA, RAGGED, B_CACHE),)
        for i in gl.static_range(BLOCK_K // SLICE_K):
            codes, exponents = quantize_tile(asm_fence(rows[i]), CONVERT, WAVES)
            codes = gl.convert_layout(codes, CODES, assert_trivial=True)
            exponents = gl.convert_layout(exponents, SCALES, assert_trivial=True)
            acc = scaled_mfma(codes, exponents, columns[i][0], columns[i][1], acc)
    lds = gl.allocate_shared_memory(gl.float32, acc.shape, gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0]), acc)
    total = gl.sum(lds.load(TOTAL.parent), 0)
    if bias is not None:
        total += addend
    store_tile(out, total, m0, across, m, N, OUT_CACHE)


@dataclass(frozen=True)
class WaveSplitPlan(LanePlan):
    kernel = "wave_split"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("block_k", range(128 * self.warps, 8193, 128 * self.warps))  # Whole MFMAs for every wave.

    def prepare(self, problem: Problem) -> Schedule:
        return self.schedule(wave_split_gemm, problem, ("a", "b", "scales"))


def wave_split_plan(block_m: int, block_n: int, k: int, split_k: int = 1) -> WaveSplitPlan:
    warps = 8 if k > 1536 and split_k == 1 else 4
    block_k = fitting_block_k(triton.cdiv(k, split_k), 128 * warps, block_m + block_n // 4, block_m * block_n // 64)
    return WaveSplitPlan(block_m, block_n, block_k, warps, split_k)


# ======================================================================================================================
# mxfp4_mm/gpus/gfx950.py
# gfx950 (MI350X, MI355X): which kernel and tile suit a shape. The rules come from counts, not from timings.
# ======================================================================================================================
GFX950_PLANS: tuple[type[Plan], ...] = (WaveSplitPlan, SharedRowsPlan, DotScaledPlan, AiterPlan)
GFX950_CUS = 256


def gfx950_splits(tiles: int, k: int, least_k: int) -> int:
    """As many parts of K as fill the CUs. Only a long K repays the second launch."""
    return max(1, min(GFX950_CUS // tiles, k // least_k, 16)) if k > 4096 else 1


def gfx950_plain_plan(m: int, n: int, k: int) -> Gfx950Plan:
    plan = DotScaledPlan(16, 128, 256, waves_per_eu=2)
    if m > 64 and plan.tiles(m, n) > 2 * GFX950_CUS:
        return quantize_once_plan(m, n)
    return replace(plan, split_k=gfx950_splits(plan.tiles(m, n), k, 512))


def gfx950_gluon_plan(m: int, n: int, k: int) -> Gfx950Plan:
    """The smallest tile that leaves no CU two workgroups, as a CU's time follows the bytes that it loads."""
    down = triton.cdiv(m, 16)
    if k <= 512 and down * triton.cdiv(n, 32) <= 2 * GFX950_CUS:
        return wave_split_plan(16, 32, k)
    tiles = down * triton.cdiv(n, 64)
    if (split_k := gfx950_splits(tiles, k, 1024)) > 2:
        return wave_split_plan(16, 64, k, split_k)
    plans = [
        *(wave_split_plan(16, block_n, k) for block_n in (16, 32, 64)),
        *(shared_rows_plan(16, block_n, 8, k) for block_n in (128, 256)),
        shared_rows_plan(32 if m > 16 else 16, 256, 8, k),
    ]
    # Every tile across N quantizes its rows again. With many rows and tiles, a launch that does it once costs less.
    beyond = quantize_once_plan(m, n) if m > 64 else plans[-1]
    return next((plan for plan in plans if plan.tiles(m, n) <= GFX950_CUS), beyond)


def gfx950_heuristic(m: int, n: int, k: int) -> Plan:
    if m > 256 and n > 256:
        return AiterPlan() if aiter_can_run(m, n, k) else quantize_once_plan(m, n)
    return gfx950_plain_plan(m, n, k) if GFX950_USE_PLAIN else gfx950_gluon_plan(m, n, k)


def gfx950_tiles(m: int, n: int, k: int) -> list[Gfx950Plan]:
    """The Gluon kernels' tiles that give a fair share of the CUs work, and none much more than the others."""
    plans: list[Gfx950Plan] = []
    for block_m in (16, 32) if m > 16 else (16,):
        for block_n in (16, 32, 64, 128, 256):
            split_k = gfx950_splits(triton.cdiv(m, block_m) * triton.cdiv(n, block_n), k, 512)
            if block_m * block_n <= 2048:
                plans.append(wave_split_plan(block_m, block_n, k))
                if split_k > 1:
                    plans.append(wave_split_plan(block_m, block_n, k, split_k))
            if block_n >= 64:
                plans.append(shared_rows_plan(block_m, block_n, min(8, block_n // 16), k, split_k))
    return [plan for plan in plans if GFX950_CUS // 6 <= plan.tiles(m, n) * plan.split_k <= 3 * GFX950_CUS // 2]


def gfx950_candidates(m: int, n: int, k: int) -> list[Plan]:
    """Every fair tile with both converts, then the choices that public entries disagree on, one at a time."""
    usual, plain, once = gfx950_gluon_plan(m, n, k), gfx950_plain_plan(m, n, k), quantize_once_plan(m, n)
    if entry := GFX950_PLAIN.get((m, n, k)):
        tile: dict[str, Any] = {key: value for key, value in entry.items() if key != "kernel"}
        plain = DotScaledPlan(**tile)
    tiles = [usual, plain, once, *gfx950_tiles(m, n, k)]
    plans: list[Plan] = [replace(plan, convert=convert) for plan in tiles for convert in ("f32", "bf16")]
    changes: list[dict[str, Any]] = [{"b_cache": ".cg"}, {"b_cache": ".cg", "convert": "bf16"}, {"out_cache": ""}]
    changes += [{"xcds": 8}, {"group_m": 4}] if m > usual.block_m else [{"xcds": 8}]
    if isinstance(usual, SharedRowsPlan):
        changes.append({"group_lanes": 4})
    plans += [replace(usual, **change) for change in changes]
    if m > 16:
        wide = wave_split_plan(32, 32, k) if k <= 512 else shared_rows_plan(32, 128, 4, k)
        plans += [replace(wide, mfma=32), replace(once, mfma=32)]
    if aiter_can_run(m, n, k):
        plans.append(AiterPlan())
    return list(dict.fromkeys(plans))


# ======================================================================================================================
# mxfp4_mm/kernels/hopper_values.py
# MXFP4 values as bf16 pairs, for Hopper's tensor cores, which have no FP4.
#
# Tiles are [rows, 4, x]: a step of 128 along K is four scale groups, one for each lane of a quad. Pair 4w + j of a
# group holds its elements 8w + j and 8w + j + 4. A and B permute K alike, so the product does not change.
#
# MXFP4 reaches beyond bf16's largest value, and bf16's subnormals reach below MXFP4's smallest. So A is held at 2^-1 of
# its value and B at 2^-5, where every value is exact, and sums are multiplied by SUM_SCALE.
# ======================================================================================================================
SUM_SCALE = gl.constexpr(64.0)
SHORT_DECODE_LIMIT = gl.constexpr(133)  # the largest scale byte whose factor, 2^(e - 6), is one bf16
BOTH_EXPONENTS = gl.constexpr(0x00800080)  # e times this is 2^(e - 127) in both halves of a register.

# Moves each nibble's sign to bit 15 and its magnitude to bits 8 to 6, two nibbles a shift. That is the bf16 for
# 2^-126 of its value: E2M1's subnormal lands on a subnormal.
SPREAD_NIBBLES = gl.constexpr(
    "{.reg .b32 x, y;"
    "shl.b32 x, $4, 2; shl.b32 y, $4, 8; lop3.b32 $1, x, y, 0x01dc01dc, 0xe4; shl.b32 $0, $1, 4;"
    "shr.u32 x, $4, 6; lop3.b32 $3, x, $4, 0x01dc01dc, 0xe4; shl.b32 $2, $3, 4;"
    + "".join(f"and.b32 ${pair}, ${pair}, 0x81c081c0;" for pair in range(4))
    + "}"
)

# Takes 8 elements in four registers. Its even results are their four pairs, and its odd results are unused.
PAIR_UP = gl.constexpr(
    "prmt.b32 $0, $8, $10, 0x5410; prmt.b32 $2, $8, $10, 0x7632;"
    "prmt.b32 $4, $9, $11, 0x5410; prmt.b32 $6, $9, $11, 0x7632;"
)

# Rounds half-scale values to half the E2M1 grid. With u = x, or 0.75 of its sign if that is larger, the bf16 step of
# x - 64u is the grid's step at x, and its ties go to the even code. Nothing needs a clamp: |x| < 3.5 rounds to <= 3.
ROUND_TO_GRID = gl.constexpr(
    "{.reg .b32 u, c, t;"
    "mov.b32 c, 0x3f403f40; max.xorsign.abs.bf16x2 u, $1, c;"
    "mov.b32 c, 0xc280c280; fma.rn.bf16x2 t, u, c, $1;"
    "mov.b32 c, 0x42804280; fma.rn.bf16x2 $0, u, c, t;}"
)


@gluon.jit
def pair_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [x, y], gl.int32, True, 1)


@gluon.jit
def pair_amax(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("max.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [x, y], gl.int32, True, 1)


@gluon.jit
def pair_of_scale(exponent: tl.tensor) -> tl.tensor:
    """2^(exponent - 127) twice. Exponent 0 is a subnormal, and 255 gives infinity."""
    return gl.maximum(exponent * BOTH_EXPONENTS, 0x00400040)


@gluon.jit
def as_bf16(x: tl.tensor) -> tl.tensor:
    if x.dtype == gl.float16:  # Rounding to odd keeps a value on its side of every threshold of the quantizer.
        wide = x.to(gl.float32).to(gl.int32, bitcast=True)
        x = ((wide | ((wide & 0xFFFF) + 0xFFFF)) >> 16).to(gl.int16).to(gl.bfloat16, bitcast=True)
    return x


@gluon.jit
def quantize_pairs(x: tl.tensor) -> tl.tensor:
    """[rows, 4, 32] of A to [rows, 4, 16] pairs of its MXFP4 values. NaN and Inf come out as NaN."""
    ROWS: tl.constexpr = x.shape[0]
    pairs = gl.inline_asm_elementwise(
        PAIR_UP, "=&r,=&r,=&r,=&r,=&r,=&r,=&r,=&r,r,r,r,r", [as_bf16(x)], gl.int32, True, 8
    )
    pairs = gl.split(pairs.reshape(ROWS, 4, 16, 2))[0]
    amax = gl.reduce(pairs, 2, pair_amax) & 0x7FFF7FFF
    exponent = gl.maximum(((gl.maximum(amax >> 16, amax & 0xFFFF) + 0x20) >> 7) - 2, 0)[:, :, None]
    halves = pair_product(pairs, pair_of_scale(253 - exponent))
    rounded = gl.inline_asm_elementwise(ROUND_TO_GRID, "=r,r", [halves], gl.int32, True, 1)
    return pair_product(rounded, pair_of_scale(exponent))


@gluon.jit
def decode_pairs(words: tl.tensor, exponent: tl.tensor, ANY_SCALE: tl.constexpr) -> tl.tensor:
    """[rows, 4, x] words of B's codes and their [rows, 4, 1] scale bytes to [rows, 4, 4x] pairs.

    Without ANY_SCALE, one multiply does the work of two, and a scale byte above SHORT_DECODE_LIMIT gives garbage.
    """
    p0, p1, p2, p3 = gl.inline_asm_elementwise(SPREAD_NIBBLES, "=&r,=&r,=&r,=&r,r", [words], (gl.int32,) * 4, True, 1)
    pairs = gl.join(gl.join(p0, p2), gl.join(p1, p3)).reshape(words.shape[0], 4, words.shape[2] * 4)
    if ANY_SCALE:
        pairs = pair_product(pairs, (127 + 121) * BOTH_EXPONENTS)
        scale = gl.inline_asm_elementwise(  # 0 x scale + scale turns byte 255's infinity into NaN.
            "fma.rn.bf16x2 $0, $1, $2, $1;", "=r,r,r", [pair_of_scale(exponent), 0], gl.int32, True, 1
        )
    else:
        scale = (exponent + 121) * BOTH_EXPONENTS
    scale = gl.convert_layout(scale.reshape(words.shape[0], 4), gl.SliceLayout(2, pairs.type.layout), True)
    return pair_product(pairs, scale[:, :, None])


@gluon.jit
def as_operand(pairs: tl.tensor) -> tl.tensor:
    """Relabel [rows, 4, x] pairs as the [rows, 8x] matrix that an MMA sees in those registers."""
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.bfloat16,) * 2, True, 1)
    return gl.join(low, high).permute(0, 2, 1, 3).reshape(pairs.shape[0], pairs.shape[2] * 8)


# ======================================================================================================================
# mxfp4_mm/kernels/hopper_tiles.py
# What the Hopper kernels share: which lane holds what, and how a tile of A is read and a tile of C written.
# ======================================================================================================================
@gluon.constexpr_function
def quad_layout(rows: int, width: int, slices: int, copies: int, parts: int) -> Any:
    """[slices x rows, 4, width] as an MMA wants it: a quad has a row, and each of its lanes one scale group.

    Warps go first along the `parts` of a slice, which take 16 rows in turn, then along its `copies`, then along slices.
    """

    def doublings(start: int, stop: int) -> list[int]:
        return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]

    own_rows = doublings(8, min(rows, 16)) + doublings(16 * parts, rows)
    warp_rows = doublings(16, 16 * parts) + [0] * len(doublings(1, copies)) + doublings(rows, rows * slices)
    registers = [[0, 0, x] for x in doublings(1, width)] + [[row, 0, 0] for row in own_rows]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(
        registers, lanes, [[row, 0, 0] for row in warp_rows], [], [slices * rows, 4, width]
    )


@gluon.constexpr_function
def run_layout(run: int, warps: int) -> Any:
    """[rows, 4, 32] of A with `run` consecutive elements a lane. With short runs, a load touches fewer lines."""
    return gl.BlockedLayout([1, 1, run], [run // 4, 4, 32 // run], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def quad_indices(ROWS: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row, the scale group and the place in it of each element of [ROWS, 4, WIDTH]."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    group = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    place = gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return row, group, place


@gluon.jit
def thread_indices() -> tl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def warp_index() -> tl.tensor:
    """The shuffle tells ptxas that all lanes agree, so that what follows can stay in uniform registers."""
    code: tl.constexpr = "{.reg .b32 x; mov.u32 x, %tid.x; shr.u32 x, x, 5; shfl.sync.idx.b32 $0, x, 0, 31, -1;}"
    return gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1)


@gluon.jit
def ptx(CODE: tl.constexpr) -> None:
    gl.inline_asm_elementwise(CODE, "=r", [], gl.int32, False, 1)


@gluon.jit
def keep_loads_above() -> None:
    """ptxas sinks loads to their uses, which chains their latencies. It moves nothing across this no-op."""
    ptx("pmevent 0;")


@gluon.jit
def let_next_kernel_start() -> None:
    ptx("griddepcontrol.launch_dependents;")


@gluon.jit
def await_kernel_before() -> None:
    ptx("griddepcontrol.wait;")


@gluon.jit
def tile_columns(tile: tl.tensor, n0: tl.tensor) -> tl.tensor:
    """The result's column for each row of a tile of sums, which the MMAs leave transposed."""
    return n0 + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def write_sums(
    out: tl.tensor,
    bias: tl.tensor,
    acc: tl.tensor,
    m0: tl.tensor,
    n0: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    COALESCE: tl.constexpr,
) -> None:
    """Write [columns, rows] sums to the result or, if `out` is float32, to this split's partial sum."""
    c = acc * SUM_SCALE
    if out.dtype.element_ty == gl.float32:
        out += gl.program_id(1) * m * N
    elif bias is not None:
        c += gl.load(bias + gl.minimum(tile_columns(c, n0), N - 1)).to(gl.float32)
    c = c.to(out.dtype.element_ty)
    if COALESCE:  # Through shared memory, for 16-byte stores.
        c = gl.convert_layout(c, gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1]))
    rows, columns = m0 + gl.arange(0, c.shape[1], gl.SliceLayout(0, c.type.layout))[None, :], tile_columns(c, n0)
    inside = rows < m
    if N % acc.shape[0] != 0:
        inside &= columns < N
    gl.store(out + (rows * N + columns), c, inside)


# ======================================================================================================================
# mxfp4_mm/kernels/hopper_image.py
# Quantizes A once, in a launch of its own, into an image that the GEMM reads in whole lines.
#
# For `wgmma`, the image of a tile of rows is a run of pages. A page holds 64 of K for every row, in the 128-byte swizzle.
# With two teams, a page has twice the rows: those of an even step of 128, then those of the odd step after it.
#
# For `mma.sync`, it is a run of fragments: 16 bytes for each lane of a warp.
# ======================================================================================================================
IMAGE_ROWS = gl.constexpr(16)  # of a block of the quantize kernel
WARM_STEPS = gl.constexpr(4)  # of 128, that it prefetches of each split's weights


@gluon.constexpr_function
def image_row_words(k: int) -> int:
    return (k + 255) // 256 * 128


@gluon.jit
def page_offsets(row: tl.tensor, group: tl.tensor, pair: tl.tensor, page_rows: tl.tensor) -> tl.tensor:
    """Where a step's pairs lie in their two pages, in words."""
    return ((pair // 8 * page_rows + row) * 8 + (pair ^ row) % 8) * 4 + group


@gluon.jit
def fragment_offsets(row: tl.tensor, group: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """Where the pairs of IMAGE_ROWS rows lie in their fragments, in words. Groups count from the start of K."""
    return group // 4 * (64 * IMAGE_ROWS) + row // 8 * 512 + row % 8 * 16 + group % 4 * 4 + pair // 4 * 128 + pair % 4


@gluon.jit
def prefetch_lines(address: tl.tensor, wanted: tl.tensor) -> None:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}"
    gl.inline_asm_elementwise(code, "=r,l,r", [address, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def warm_weights(
    b: tl.tensor, scales: tl.tensor, pieces: tl.tensor, split_steps: tl.tensor, N: tl.constexpr, K: tl.constexpr
) -> None:
    """Bring the GEMM's first weights into L2: DRAM is idle until it starts. A piece is a step of 32 rows."""
    BLOCKS: tl.constexpr = (N + 31) // 32
    AT_ONCE: tl.constexpr = 2 * gl.num_warps()
    thread = thread_indices()
    block = gl.program_id(1) * gl.num_programs(0) + gl.program_id(0)
    for first in range(block * AT_ONCE, pieces, gl.num_programs(0) * gl.num_programs(1) * AT_ONCE):
        piece = (first + thread // 16).to(gl.uint32)
        rows = piece // WARM_STEPS % BLOCKS
        step = (piece // (WARM_STEPS * BLOCKS)).to(gl.int32) * split_steps + (piece % WARM_STEPS).to(gl.int32)
        strip, offset = rows * 2 + thread // 8 % 2, step * 1024 + thread % 8 * 128
        wanted = (piece < pieces) & (offset < 8 * K) & (strip * 16 < N)
        prefetch_lines(b + (strip * (8 * K) + offset), wanted)
        prefetch_lines(scales + (rows * ((K + 255) // 256 * 256) + step * 128), wanted & (thread % 16 == 0))


@gluon.jit(do_not_specialize=["m", "team_bits", "pieces", "split_steps"])
def hopper_quantize(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    image: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    team_bits: tl.tensor,
    pieces: tl.tensor,
    split_steps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """One step of IMAGE_ROWS rows. The GEMM's tile comes as arguments, so that one variant serves them all."""
    let_next_kernel_start()
    STEPS: tl.constexpr = image_row_words(K) // 64
    block_m, tile, step = gl.num_programs(1) * IMAGE_ROWS, gl.program_id(0) // STEPS, gl.program_id(0) % STEPS
    row, group, place = quad_indices(IMAGE_ROWS, 32, run_layout(8, gl.num_warps()))
    row += tile * block_m + gl.program_id(1) * IMAGE_ROWS
    group += step * 4
    x = gl.load(a + (row * row_stride + (group * 32 + place) * column_stride), (row < m) & (group < K // 32), 0)
    keep_loads_above()
    warm_weights(b, scales, pieces, split_steps, N, K)

    whole_lines: tl.constexpr = gl.BlockedLayout([1, 4, 1], [2, 1, 16], [gl.num_warps(), 1, 1], [1, 2, 0])
    pairs = gl.convert_layout(quantize_pairs(x), whole_lines) if PAGES else quantize_pairs(x)
    LAYOUT: tl.constexpr = pairs.type.layout
    row, group, pair = quad_indices(IMAGE_ROWS, 16, LAYOUT)
    if PAGES:
        team = step & team_bits
        image += (gl.program_id(0) - team) * block_m * 64 + (team * block_m + gl.program_id(1) * IMAGE_ROWS) * 32
        gl.store(image + page_offsets(row, group, pair, block_m << team_bits), pairs)
    else:
        gl.store(image + gl.program_id(0) * (64 * IMAGE_ROWS) + fragment_offsets(row, group, pair), pairs)


def image_schedule(problem: Problem, block_m: int, teams: int | None, pieces: int, split_steps: int) -> Schedule:
    """The launch that writes the scratch "image": pages for `teams`, or without them, fragments.

    It also prefetches `pieces` of the weights: WARM_STEPS at every `split_steps` steps of 128.
    """
    m, n, k, _, (row_stride, column_stride), _ = problem
    count = triton.cdiv(m, block_m) * image_row_words(k) // 64
    arguments = {
        "m": m,
        "row_stride": row_stride,
        "column_stride": column_stride,
        "team_bits": int(teams == 2),
        "pieces": pieces,
        "split_steps": split_steps,
        "N": n,
        "K": k,
        "PAGES": teams is not None,
        "num_warps": 8 if teams is None else 4,
    }
    launch = Launch(hopper_quantize, (count, block_m // IMAGE_ROWS.value), ("a", "b", "scales", "image"), arguments)
    return Schedule((launch,), {"image": ((count, block_m, 64), torch.int32)})


# ======================================================================================================================
# mxfp4_mm/kernels/hopper_lanes.py
# Hopper, few rows: a lane owns a scale group, and the warps of a block split K into slices of 128.
#
# B goes from global memory to `mma.sync` in registers, as the 16-row operand. A comes one of three ways: each warp
# quantizes its own, the warps of a slice quantize a part each and share it, or a launch before has left its image.
# ======================================================================================================================
LANES_WARM_PIECES = 528  # of 2 KB, that the quantize launch prefetches. The GEMM soon asks for the rest itself.


@dataclass(frozen=True)
class Lanes:
    """A block's tile, and how its warps divide it: `share` of them side by side in each slice."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    slices: tl.constexpr
    share: tl.constexpr
    eviction: tl.constexpr


@gluon.constexpr_function
def lanes_geometry(*values: int | str) -> Lanes:
    return Lanes(*map(gl.constexpr, values))


@gluon.jit
def slice_indices(
    ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Indices of a [slices x ROWS, 4, WIDTH] tile in which every slice has the same rows and its own four groups."""
    row, group, place = quad_indices(TILE.slices * ROWS, WIDTH, LAYOUT)
    return row % ROWS, row // ROWS * 4 + group, place


@gluon.jit
def load_a(source: tl.tuple, g0: tl.tensor, K: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last, and groups past the end are zero."""
    a, m0, m, row_stride, column_stride = source
    OWN: tl.constexpr = quad_layout(TILE.block_m, 32, TILE.slices, 1, 1)
    LAYOUT: tl.constexpr = (
        OWN if TILE.share == 1 else run_layout(min(16, 4 * TILE.block_m // TILE.share), gl.num_warps())
    )
    row, group, place = slice_indices(TILE.block_m, 32, TILE, LAYOUT)
    inside = group < K // 32 - g0 if K % (128 * TILE.slices) else True
    a += gl.minimum(m0 + row, m - 1) * row_stride + group * 32 * column_stride
    return gl.load(a + g0 * 32 * column_stride + place * column_stride, inside, 0)


@gluon.constexpr_function
def line_layout(tile: Lanes) -> Any:
    """The MMA's layout of A's pairs, for the same tile cut into lines of 32 words."""
    quads = quad_layout(tile.block_m.value, 16, tile.slices.value, tile.share.value, 1)
    registers, lanes, warps = (
        [[2 * row + group // 2, group % 2 * 16 + pair] for row, group, pair in bases]
        for bases in (quads.reg_bases, quads.lane_bases, quads.warp_bases)
    )
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [2 * quads.shape[0], 32])


@gluon.jit
def share_pairs(pairs: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Give every warp of a slice all its pairs. `convert_layout` would take four rounds of barriers."""
    lines = pairs.reshape(2 * pairs.shape[0], 32)
    buffer = gl.allocate_shared_memory(gl.int32, lines.shape, gl.SwizzledSharedLayout(4, 1, 4, [1, 0]), lines)
    return buffer.load(line_layout(TILE)).reshape(pairs.shape)


@gluon.jit
def load_b(
    weights: tl.tuple, g0: tl.tensor, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, RAGGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Words of codes and scale bytes. With RAGGED, groups past the end get scale byte 0, never the padding."""
    b, scales, n0 = weights
    LAYOUT: tl.constexpr = quad_layout(TILE.block_n, 4, TILE.slices, 1, TILE.share)
    row, group, word = slice_indices(TILE.block_n, 4, TILE, LAYOUT)
    inside = group < K // 32 - g0 if RAGGED else True
    if N % TILE.block_n:  # Strips past the end repeat the last.
        row = gl.minimum(row // 16, (N - 1 - n0) // 16) * 16 + row % 16
    b = b.to(gl.pointer_type(gl.int32)) + (n0 * (K // 8) + g0 * 64)
    words = gl.load(b + (row // 16 * (2 * K) + group * 64 + row % 16 * 4) + word, inside, eviction_policy=TILE.eviction)

    PITCH: tl.constexpr = (K + 255) // 256 * 256
    scales += n0 // 32 * PITCH + n0 // 16 % 2 + g0 * 32
    of_row = row // 32 * PITCH + row % 16 * 4 + row // 16 % 2
    exponent = gl.load(scales + (of_row + group // 8 * 256 + group % 4 * 64 + group // 4 % 2 * 2), inside, 0)
    return words, exponent.to(gl.int32)


@gluon.jit
def no_sums(TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What `multiply` starts from."""
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [TILE.slices, TILE.share, 1], [1, 16, 8])
    SCALES: tl.constexpr = quad_layout(TILE.block_n, 1, TILE.slices, 1, TILE.share)
    acc = gl.zeros([TILE.slices, TILE.block_n, TILE.block_m], gl.float32, MMA)
    return acc, gl.zeros([TILE.slices * TILE.block_n, 4, 1], gl.int32, SCALES)


@gluon.jit
def multiply(
    sums: tl.tuple, pairs: tl.tensor, weights: tl.tuple, ANY_SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add a step to each slice's [columns, rows] sums, and keep the largest scale bytes seen."""
    acc, largest = sums
    words, exponent = weights
    MMA: tl.constexpr = acc.type.layout
    rows = as_operand(pairs).reshape(acc.shape[0], acc.shape[2], 128).permute(0, 2, 1)
    columns = as_operand(decode_pairs(words, exponent, ANY_SCALE)).reshape(acc.shape[0], acc.shape[1], 128)
    acc = gl.nvidia.ampere.mma_v2(
        gl.convert_layout(columns, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True),
        gl.convert_layout(rows, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True),
        acc,
    )
    return acc, gl.maximum(largest, gl.convert_layout(exponent, largest.type.layout, assert_trivial=True))


@gluon.jit
def sums_from_a(
    source: tl.tuple, weights: tl.tuple, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, ANY_SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    sums = no_sums(TILE)
    for g0 in range(0, K // 32, 4 * TILE.slices):
        x = load_a(source, g0, K, TILE)
        keep_loads_above()  # A goes first, to be quantized while B is on its way.
        step = load_b(weights, g0, N, K, TILE, K % (128 * TILE.slices))
        keep_loads_above()
        pairs = quantize_pairs(x)
        sums = multiply(sums, pairs if TILE.share == 1 else share_pairs(pairs, TILE), step, ANY_SCALE)
    return sums


@gluon.jit
def sums_from_image(
    source: tl.tuple, weights: tl.tuple, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, ANY_SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """B is loaded a step ahead, the first while A is still being quantized."""
    image, m0 = source[0], source[1]
    row, group, pair = slice_indices(TILE.block_m, 16, TILE, quad_layout(TILE.block_m, 16, TILE.slices, 1, 1))
    image += m0 // IMAGE_ROWS * IMAGE_ROWS * image_row_words(K) + fragment_offsets(m0 % IMAGE_ROWS, 0, 0)
    image += fragment_offsets(row, group, 0)
    sums, ahead = no_sums(TILE), load_b(weights, 0, N, K, TILE, True)
    keep_loads_above()
    await_kernel_before()
    for g0 in range(0, K // 32 - 4 * warp_index(), 4 * TILE.slices):
        pairs = gl.load(image + g0 * (16 * IMAGE_ROWS) + fragment_offsets(0, 0, pair))
        step, ahead = ahead, load_b(weights, g0 + 4 * TILE.slices, N, K, TILE, True)
        keep_loads_above()
        sums = multiply(sums, pairs, step, ANY_SCALE)
    return sums


@gluon.constexpr_function
def slice_sum_layout(tile: Lanes) -> Any:
    """[slices, columns, rows] with the first axis in registers, and lanes along the result's columns."""
    warps, lanes = tile.slices.value * tile.share.value, min(tile.block_n.value, 32)
    down = min(warps, tile.block_m.value * lanes // 32)
    return gl.BlockedLayout([tile.slices.value, 1, 1], [1, lanes, 32 // lanes], [1, warps // down, down], [1, 2, 0])


@gluon.constexpr_function
def exit_unless_any(count: int) -> tuple[str, str]:
    """Code and constraints that end a block unless one of its threads has one of `count` flags set."""
    flags = "".join(f"setp.ne.or.b32 p, ${count + flag}, 0, p;" for flag in range(count))
    code = "{.reg .pred p; mov.pred p, 0;" + flags + "bar.red.or.pred p, 0, p; @!p exit;}"
    return code, ",".join(["=r"] * count + ["r"] * count)


@gluon.jit(do_not_specialize=["m"])
def hopper_lanes_gemm(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SHARE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """`a` is A, or if it is int32, its image."""
    TILE: tl.constexpr = lanes_geometry(BLOCK_M, BLOCK_N, gl.num_warps() // SHARE, SHARE, EVICTION)
    n0, m0 = gl.program_id(0) * BLOCK_N, gl.program_id(1) * BLOCK_M
    source, weights = (a, m0, m, row_stride, column_stride), (b, scales, n0)
    # The short decode pays from two steps on. Only a scale beyond it takes a block to the second pass.
    for any_scale in gl.static_range(128 * TILE.slices >= K, 2):
        if a.dtype.element_ty == gl.int32:
            acc, largest = sums_from_image(source, weights, N, K, TILE, any_scale)
        else:
            acc, largest = sums_from_a(source, weights, N, K, TILE, any_scale)
        write_sums(out, bias, gl.sum(gl.convert_layout(acc, slice_sum_layout(TILE)), 0), m0, n0, m, N, False)
        if not any_scale:
            OWN: tl.constexpr = BLOCK_N // SHARE // 8
            again = (largest > SHORT_DECODE_LIMIT).to(gl.int32)
            gl.inline_asm_elementwise(exit_unless_any(OWN)[0], exit_unless_any(OWN)[1], [again], gl.int32, False, OWN)


@dataclass(frozen=True)
class HopperLanesPlan(Plan):
    """A block computes block_m x block_n of the result, and each slice of its warps takes 128 of K a step."""

    kernel = "hopper_lanes"

    block_m: int
    block_n: int
    warps: int = 4
    share: int = 1  # This many warps have one slice. They split its columns, and share its A.
    image: bool = False  # A launch before quantizes A once, not once a block.

    def __post_init__(self) -> None:
        self.require("block_m", (8, 16))
        self.require("block_n", (16, 32, 64))
        self.require("warps", (2, 4, 8, 16))
        self.require("image", (False, True))
        most = 1 if self.image else min(self.block_n // 16, self.warps // 2)
        self.require("share", [share for share in (1, 2, 4) if share <= most])

    def prepare(self, problem: Problem) -> Schedule:
        m, n, k, _, (row_stride, column_stride), _ = problem
        arguments = {
            "m": m,
            "row_stride": 1 if self.image else row_stride,
            "column_stride": 1 if self.image else column_stride,
            "N": n,
            "K": k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "SHARE": self.share,
            # Weights that are read once should replace each other in L2, not lines that need writing back.
            "EVICTION": "evict_first" if m <= self.block_m else "",
            "num_warps": self.warps,
            "maxnreg": 128,
            "launch_pdl": self.image,
        }
        grid = (triton.cdiv(n, self.block_n), triton.cdiv(m, self.block_m))
        launch = Launch(
            hopper_lanes_gemm, grid, ("image" if self.image else "a", "b", "scales", "bias", "out"), arguments
        )
        if not self.image:
            return Schedule((launch,))
        schedule = image_schedule(problem, IMAGE_ROWS.value, None, LANES_WARM_PIECES, WARM_STEPS.value)
        return Schedule((*schedule.launches, launch), schedule.scratch)


# ======================================================================================================================
# mxfp4_mm/kernels/hopper_ring.py
# The ring of shared-memory stages that feeds `wgmma`: its geometry, its barriers, and the warp that fills it.
#
# Weights arrive by plain bulk copies, since 16 rows of them are contiguous along K. A tensor map would cost host time on
# every call. Gluon has no such copy, so addresses here are raw, counted from the ring's one allocation:
#
#     A of every stage | codes and scales of every stage | an mbarrier for every stage
#
# The mbarrier says that a stage is full. A hardware barrier says that it is free again, so the filling warp sleeps on it.
# ======================================================================================================================
# A block has 16 hardware barriers. Triton takes the first three, `meet` the next, and each stage one of the rest.
MEETING_BARRIER = gl.constexpr(3)
MOST_STAGES = 12

BULK_COPY = gl.constexpr("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes")


@dataclass(frozen=True)
class Ring:
    """A tile's sizes, then sizes and offsets in bytes."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr
    teams: tl.constexpr
    stages: tl.constexpr
    threads: tl.constexpr  # that multiply or fill
    a_bytes: tl.constexpr  # of one stage
    strip_bytes: tl.constexpr  # of the codes of 16 rows in one stage
    weight_bytes: tl.constexpr  # of the codes and the scales of one stage
    weights: tl.constexpr
    barriers: tl.constexpr
    page_bytes: tl.constexpr  # A page is what one `wgmma` reads: 64 of K, for block_m rows and each team.
    pages: tl.constexpr


@gluon.constexpr_function
def ring_geometry(block_m: int, block_n: int, teams: int, stages: int) -> Ring:
    block_k, threads = 128 * teams, 2 * block_n * teams + 32
    a_bytes, weight_bytes = 2 * block_m * block_k, block_n * block_k // 2 + 8 * block_n
    barriers = stages * (a_bytes + weight_bytes)
    page_bytes = 128 * block_m * teams
    pages = -(-(barriers + 1024) // page_bytes)
    sizes = a_bytes, 8 * block_k, weight_bytes, stages * a_bytes, barriers, page_bytes, pages
    return Ring(*map(gl.constexpr, (block_m, block_n, block_k, teams, stages, threads, *sizes)))


def fitting_stages(block_m: int, block_n: int, teams: int, stages: int) -> int:
    """The most stages, up to `stages`, that fit in a block's 227 KB beside Triton's own few bytes."""
    ring = ring_geometry(block_m, block_n, teams, stages)
    return stages if ring.pages * ring.page_bytes <= 226 * 1024 else fitting_stages(block_m, block_n, teams, stages - 1)


@gluon.jit
def ring_address(offset: tl.tensor) -> tl.tensor:
    """Triton puts its largest allocation first, and a test holds it to that."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1) + offset


@gluon.jit
def open_ring(RING: tl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: tl.constexpr = [RING.pages, RING.block_m * RING.teams, 64]
    return gl.allocate_shared_memory(gl.bfloat16, SHAPE, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def full_barrier(stage: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    return ring_address(RING.barriers + 8 * stage)


@gluon.constexpr_function
def on_one_lane(instruction: str) -> str:
    return "{.reg .pred p; elect.sync _|p, -1; @p " + instruction + ";}"


@gluon.jit
def init_barriers(RING: tl.constexpr) -> None:
    """A stage is full after one arrival and its bytes."""
    code: tl.constexpr = on_one_lane("mbarrier.init.shared::cta.b64 [$1], 1")
    for first in gl.static_range(0, RING.stages, gl.num_warps()):
        gl.inline_asm_elementwise(code, "=r,r", [full_barrier(first + warp_index(), RING)], gl.int32, False, 1)
    fence_async_shared()


@gluon.jit
def await_full(stage: tl.tensor, phase: tl.tensor, RING: tl.constexpr) -> None:
    code: tl.constexpr = "{.reg .pred p; spin: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni spin;}"
    gl.inline_asm_elementwise(code, "=r,r,r", [full_barrier(stage, RING), phase], gl.int32, False, 1)


@gluon.jit
def release_stage(stage: tl.tensor, awaited: tl.tensor, RING: tl.constexpr) -> None:
    code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $3, 0; @p bar.arrive $1, $2;}"
    operands = [MEETING_BARRIER + 1 + stage, RING.threads, awaited.to(gl.int32)]
    gl.inline_asm_elementwise(code, "=r,r,r,r", operands, gl.int32, False, 1)


@gluon.jit
def await_release(stage: tl.tensor, RING: tl.constexpr) -> None:
    operands = [MEETING_BARRIER + 1 + stage, RING.threads]
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", operands, gl.int32, False, 1)


@gluon.jit
def meet(again: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """End a pass over K, and tell whether any thread wants another. The vote shows ptxas a uniform branch."""
    code: tl.constexpr = (
        "{.reg .pred p; setp.ne.b32 p, $1, 0; bar.red.or.pred p, $2, $3, p;"
        "vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;}"
    )
    return gl.inline_asm_elementwise(code, "=r,r,r,r", [again, MEETING_BARRIER, RING.threads], gl.int32, False, 1) != 0


@gluon.jit
def expect_bytes(full: tl.tensor, size: tl.tensor) -> None:
    code: tl.constexpr = on_one_lane("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2")
    gl.inline_asm_elementwise(code, "=r,r,r", [full, size], gl.int32, False, 1)


@gluon.jit
def bulk_copy(to: tl.tensor, source: tl.tensor, size: tl.tensor, full: tl.tensor, policy: tl.tensor | None) -> None:
    if policy is None:
        plain: tl.constexpr = on_one_lane(BULK_COPY + " [$1], [$2], $3, [$4]")
        gl.inline_asm_elementwise(plain, "=r,r,l,r,r", [to, source, size, full], gl.int32, False, 1)
    else:
        hinted: tl.constexpr = on_one_lane(BULK_COPY + ".L2::cache_hint [$1], [$2], $3, [$4], $5")
        gl.inline_asm_elementwise(hinted, "=r,r,l,r,r,l", [to, source, size, full, policy], gl.int32, False, 1)


@gluon.jit
def l2_policy(PRIORITY: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "createpolicy.fractional.L2::" + PRIORITY + ".b64 $0, 1.0;"
    return gl.inline_asm_elementwise(code, "=l", [], gl.int64, True, 1)


@gluon.jit
def next_stage(stage: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    return gl.where(stage == RING.stages - 1, 0, stage + 1)


@gluon.jit
def fill_stage(
    sources: tl.tuple, step: tl.tensor, stage: tl.tensor, N: tl.constexpr, K: tl.constexpr, RING: tl.constexpr
) -> None:
    image, b, scales, n0, policy = sources
    STRIP: tl.constexpr = RING.strip_bytes
    to, full = ring_address(RING.weights + stage * RING.weight_bytes), full_barrier(stage, RING)
    size = gl.minimum(STRIP, 8 * K - step * STRIP) if K % RING.block_k else STRIP
    expect_bytes(full, RING.a_bytes + RING.block_n // 16 * size + RING.block_n * 8)
    for i in gl.static_range(RING.block_n // 16):
        strip = gl.minimum(n0 // 16 + i, (N - 1) // 16) if N % RING.block_n else n0 // 16 + i
        bulk_copy(to + i * STRIP, b + strip * (8 * K) + step * STRIP, size, full, policy)
    for i in gl.static_range(RING.block_n // 32):
        source = scales + (n0 // 32 + i) * ((K + 255) // 256 * 256) + (step * RING.block_k & -256)
        bulk_copy(to + RING.block_n // 16 * STRIP + i * 256, source, 256, full, policy)
    await_kernel_before()
    # Every SM reads A. With a cache hint of evict_normal, those reads come at half the rate.
    bulk_copy(ring_address(stage * RING.a_bytes), image + step * (RING.a_bytes // 4), RING.a_bytes, full, None)


@gluon.jit
def fill_ring(
    image: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    n0: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Copy steps start to stop in the order of their use, for each pass. Of a warpgroup, one warp does the work."""
    if warp_index() % 4 == 0:
        # Weights that are read once should replace each other in L2, not lines that need writing back.
        policy = gl.where(m <= 2 * RING.block_m, l2_policy("evict_first"), l2_policy("evict_normal"))
        stage = 0
        for second in gl.static_range(2):
            if not second or meet(0, RING):
                for step in range(start, stop):
                    if step >= start + RING.stages:
                        await_release(stage, RING)
                    fill_stage((image, b, scales, n0, policy), step, stage, N, K, RING)
                    stage = next_stage(stage, RING)
    ptx("exit;")  # Triton would have these warps read a word of state again, which racecheck reports as a race.


# ======================================================================================================================
# mxfp4_mm/kernels/hopper_wgmma.py
# Hopper, many rows or long K: `wgmma` with B decoded in registers and quantized A in shared memory.
#
# One warp keeps a ring of stages full. The others multiply: four of them for every 64 columns, in one team or in two
# that take alternate steps of 128, so that one decodes while the other is in the tensor cores.
# ======================================================================================================================
WGMMA_WARM_PIECES = 1056  # of 2 KB. More than about 2 MB in flight delays the quantize kernel itself.


@gluon.jit
def own_place(RING: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This thread's first row, its scale group in a stage, and the addresses of its codes and scale in the first stage.

    To Gluon the teams hold copies of one operand. Only these differ.
    """
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.uint32, True, 1)
    team, strip = thread // (2 * RING.block_n), thread // 32 % (RING.block_n // 16)
    row, group = thread % 32 // 4, team * 4 + thread % 4
    codes = strip * RING.strip_bytes + group * 256 + row * 16
    scale = RING.block_n // 16 * RING.strip_bytes + strip // 2 * 256 + thread % 4 * 64 + row * 4 + team * 2 + strip % 2
    return (
        (strip * 16 + row).to(gl.int32),
        group.to(gl.int32),
        ring_address(RING.weights + codes.to(gl.int32)),
        ring_address(RING.weights + scale.to(gl.int32)),
    )


@gluon.jit
def both_rows(first: tl.tensor, second: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """Each thread's values for its two rows, which are 8 apart, as one [block_n, 4, 1] tile."""
    LAYOUT: tl.constexpr = quad_layout(RING.block_n, 1, 1, RING.teams, RING.block_n // 16)
    row, _, _ = quad_indices(RING.block_n, 1, LAYOUT)
    return gl.where((row & 8 == 0).broadcast_to(RING.block_n, 4, 1), first, second)


@gluon.jit
def read_weights(
    place: tl.tuple, stage: tl.tensor, step: tl.tensor, K: tl.constexpr, RING: tl.constexpr
) -> tuple[tuple[tl.tensor, tl.tensor], tl.tensor, tl.tensor]:
    """This team's 128 of a stage: two [block_n, 4, 2] halves of the codes, the scales, and this thread's largest."""
    _, group, codes, scale = place
    if RING.teams == 1:  # A stage has the scales of an even and an odd step.
        scale += (step & 1) * 2
    a0, a1, a2, a3, b0, b1, b2, b3, first, second = gl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$10]; ld.shared.v4.b32 {$4, $5, $6, $7}, [$10 + 128];"
        "ld.shared.u8 $8, [$11]; ld.shared.u8 $9, [$11 + 32];",
        "=&r,=&r,=&r,=&r,=&r,=&r,=&r,=&r,=&r,=&r,r,r",
        [codes + stage * RING.weight_bytes, scale + stage * RING.weight_bytes],
        (gl.int32,) * 10,
        False,
        1,
    )
    if K % RING.block_k:  # Past the end A is zero and the codes are stale, but the scale may be NaN.
        inside = group < (K - step * RING.block_k) // 32
        first, second = gl.where(inside, first, 0), gl.where(inside, second, 0)
    low = gl.join(both_rows(a0, b0, RING), both_rows(a1, b1, RING)).reshape(RING.block_n, 4, 2)
    high = gl.join(both_rows(a2, b2, RING), both_rows(a3, b3, RING)).reshape(RING.block_n, 4, 2)
    return (low, high), both_rows(first, second, RING), gl.maximum(first, second)


@gluon.jit
def multiply_steps(
    pages: gl.shared_memory_descriptor,
    place: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    position: tl.tuple,
    K: tl.constexpr,
    RING: tl.constexpr,
    ANY_SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tuple[tl.tensor, tl.tensor]]:
    """One pass from a position in the ring: its sums, this thread's largest scale byte, and the position after it."""
    MMA: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [RING.block_n // 16, RING.teams], [16, RING.block_m, 16])
    acc = warpgroup_mma_init(gl.zeros([RING.block_n, RING.teams * RING.block_m], gl.float32, MMA))
    stage, phase = position
    previous, largest = 0, 0
    gl.assume(stop > start)
    for step in range(start, stop):
        await_full(stage, phase, RING)
        halves, exponent, larger = read_weights(place, stage, step, K, RING)
        largest = gl.maximum(largest, larger)
        for half in gl.static_range(2):  # One half is decoded while the other is multiplied.
            columns = as_operand(decode_pairs(halves[half], exponent, ANY_SCALE))
            columns = gl.convert_layout(columns, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
            rows = pages.index(2 * stage + half).permute((1, 0))
            acc = warpgroup_mma(columns, rows, acc, is_async=True)
            ptx("wgmma.wait_group.sync.aligned 1;")  # From Triton 3.9 on, its own wait also lines the teams up.
            if half == 0:
                release_stage(previous, (step > start) & (step + RING.stages <= stop), RING)
        phase = gl.where(stage == RING.stages - 1, phase ^ 1, phase)
        previous, stage = stage, next_stage(stage, RING)
    return warpgroup_mma_wait(0, [acc]), largest, (stage, phase)


@gluon.jit
def multiply_ring(
    pages: gl.shared_memory_descriptor,
    n0: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RING: tl.constexpr,
) -> tuple[tl.tensor]:
    """The sums [block_n, teams x block_m] of steps start to stop. A scale beyond the short decode takes two passes."""
    place, zero = own_place(RING), gl.to_tensor(0)
    acc, largest, position = multiply_steps(pages, place, start, stop, (zero, zero), K, RING, False)
    if N % RING.block_n:
        largest = gl.where(n0 + place[0] < N, largest, 0)
    if meet((largest > SHORT_DECODE_LIMIT).to(gl.int32), RING):
        acc = multiply_steps(pages, place, start, stop, position, K, RING, True)[0]
    return (acc,)


@gluon.jit
def sum_teams(acc: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """[block_n, teams x block_m] to [block_n, block_m]."""
    if RING.teams == 2:
        LAYOUT: tl.constexpr = gl.BlockedLayout([8, 2, 1], [8, 1, 4], [1, 1, gl.num_warps()], [0, 2, 1])
        acc = gl.sum(gl.convert_layout(acc.reshape(RING.block_n, 2, RING.block_m), LAYOUT), 1)
    return acc


@gluon.jit(do_not_specialize=["m", "steps"])
def hopper_wgmma_gemm(
    image: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TEAMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    RING: tl.constexpr = ring_geometry(BLOCK_M, BLOCK_N, TEAMS, STAGES)
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    if out.dtype.element_ty == gl.float32:
        let_next_kernel_start()
    n0, m0 = gl.program_id(0) % ACROSS * BLOCK_N, gl.program_id(0) // ACROSS * BLOCK_M
    start = gl.program_id(1) * steps
    stop = gl.minimum(start + steps, (K + RING.block_k - 1) // RING.block_k)
    image += m0 * image_row_words(K)

    pages = open_ring(RING)
    init_barriers(RING)
    (acc,) = gl.warp_specialize(
        [
            (multiply_ring, (pages, n0, start, stop, N, K, RING)),
            (fill_ring, (image, b, scales, m, n0, start, stop, N, K, RING)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[24],  # With more, the others would wait for registers that the exited warps never give back.
    )
    write_sums(out, bias, sum_teams(acc, RING), m0, n0, m, N, TEAMS == 1)


@dataclass(frozen=True)
class HopperWgmmaPlan(Plan):
    """A block computes block_m x block_n of the result, after a launch that quantizes A."""

    kernel = "hopper_wgmma"

    block_m: int
    block_n: int = 64
    teams: int = 2
    split_k: int = 1  # At most this many blocks share a tile's K, and a further launch sums their parts.
    stages: int = 8  # At most: shared memory may hold fewer.

    def __post_init__(self) -> None:
        self.require("block_n", (64, 128))
        self.require("teams", (1, 2))
        self.require("split_k", range(1, 65))
        self.require("stages", range(2, MOST_STAGES + 1))
        # The sums must leave registers for the operands.
        widest = 256 if self.teams == 1 else 128 if self.block_n == 64 else 32
        self.require("block_m", [rows for rows in (16, 32, 64, 128, 256) if rows <= widest])

    def prepare(self, problem: Problem) -> Schedule:
        m, n, k, *_ = problem
        all_steps = triton.cdiv(k, 128 * self.teams)
        steps = triton.cdiv(all_steps, self.split_k)
        splits = triton.cdiv(all_steps, steps)
        warps = self.block_n // 16 * self.teams
        arguments = {
            "m": m,
            "steps": steps,
            "N": n,
            "K": k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "TEAMS": self.teams,
            "STAGES": fitting_stages(self.block_m, self.block_n, self.teams, min(self.stages, steps)),
            "num_warps": warps,
            "maxnreg": 96 if warps == 16 else 168 if self.block_m >= 128 else 128,
            "launch_pdl": True,
        }
        grid = (triton.cdiv(m, self.block_m) * triton.cdiv(n, self.block_n), splits)
        tensors = ("image", "b", "scales", "bias", "out" if splits == 1 else "partials")
        pieces = min(triton.cdiv(n, 32) * WARM_STEPS.value * splits, WGMMA_WARM_PIECES)
        schedule = image_schedule(problem, self.block_m, self.teams, pieces, steps * self.teams)
        launches = (*schedule.launches, Launch(hopper_wgmma_gemm, grid, tensors, arguments))
        if splits == 1:
            return Schedule(launches, schedule.scratch)
        scratch = schedule.scratch | {"partials": ((splits, m, n), torch.float32)}
        return Schedule((*launches, reduce_launch(problem, splits, overlap=True)), scratch)


# ======================================================================================================================
# mxfp4_mm/gpus/hopper.py
# Hopper (H100, H200): which kernel and tile suit a shape.
# ======================================================================================================================
HOPPER_PLANS: tuple[type[Plan], ...] = (HopperLanesPlan, HopperWgmmaPlan)
HOPPER_SMS = 132

# Estimates, in µs on an H100, of what a block takes to start and to write its tile, and for each 128 of K.
WGMMA_COSTS = {
    HopperWgmmaPlan(16): (1.3, 0.21),
    HopperWgmmaPlan(32): (1.4, 0.22),
    HopperWgmmaPlan(64): (1.5, 0.25),
    HopperWgmmaPlan(128): (1.9, 0.34),
    HopperWgmmaPlan(256, 128, teams=1): (3.0, 1.2),
}
REDUCE_COST = 1.3


def filling_split(n: int, k: int) -> int:
    """Into how many parts K goes, of 512 at least, for one row of tiles to fill the GPU."""
    return max(1, min(HOPPER_SMS // triton.cdiv(n, 64), k // 512, 16))


def wgmma_cost(plan: HopperWgmmaPlan, m: int, n: int, k: int) -> float:
    """An SM holds one block at a time, so blocks run in waves."""
    fixed, step = WGMMA_COSTS[replace(plan, split_k=1)]
    waves: int = triton.cdiv(triton.cdiv(m, plan.block_m) * triton.cdiv(n, plan.block_n) * plan.split_k, HOPPER_SMS)
    return waves * (fixed + step * k / 128 / plan.split_k) + REDUCE_COST * (plan.split_k > 1)


def hopper_heuristic(m: int, n: int, k: int) -> Plan:
    if m <= 32 and k <= 1024:
        return HopperLanesPlan(8, 32, 8, share=2) if m <= 8 else HopperLanesPlan(16, 64, 16, share=4)
    one_strip_an_sm = n <= 16 * HOPPER_SMS
    if m <= 8 and k <= 8192:
        if one_strip_an_sm:
            return HopperLanesPlan(8, 16, 16)
        return HopperLanesPlan(8, 32, 8) if n < 128 * HOPPER_SMS else HopperLanesPlan(8, 64)
    if m <= 16 and n <= 32 * HOPPER_SMS and k <= max(8192, 8 * n):  # A longer K is better split over the idle SMs.
        return HopperLanesPlan(16, 16, 16 if one_strip_an_sm else 8, image=True)
    split = filling_split(n, k)
    plans = [*WGMMA_COSTS, *(HopperWgmmaPlan(rows, split_k=split) for rows in (32, 64, 128))]
    return min(plans, key=lambda plan: wgmma_cost(plan, m, n, k))


def hopper_candidates(m: int, n: int, k: int) -> list[Plan]:
    plans: list[Plan] = []
    splits = sorted({1, filling_split(n, k)})
    if m <= 32:
        rows = 8 if m <= 8 else 16
        plans += [HopperLanesPlan(rows, *tile) for tile in ((16, 8), (16, 16), (32, 4), (32, 8), (64, 4))]
        plans += [HopperLanesPlan(rows, *tile) for tile in ((32, 8, 2), (64, 8, 2), (64, 16, 4))]
        plans += [HopperLanesPlan(rows, columns, warps, image=True) for columns in (16, 32) for warps in (8, 16)]
    for rows in (16, 32, 64, 128, 256):
        if min(m, 256) // 4 <= rows < max(2 * m, 32):
            tiles = [(64, 1), (128, 1)] + [(64, 2)] * (rows <= 128)
            plans += [HopperWgmmaPlan(rows, columns, teams, split) for columns, teams in tiles for split in splits]
    return plans


# ======================================================================================================================
# mxfp4_mm/gpus/portable.py
# Any GPU without a kernel of its own: which tile of the portable kernel suits a shape.
# ======================================================================================================================
PORTABLE_PLANS: tuple[type[Plan], ...] = (PortablePlan,)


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
# mxfp4_mm/plan.py
# Chooses the plan for a GPU and a shape: the entry pinned in configs.py, else that GPU's heuristic.
# ======================================================================================================================
class Gpu(NamedTuple):
    """The kernels that a kind of GPU can run, and what it chooses and races for (M, N, K)."""

    plans: tuple[type[Plan], ...]
    heuristic: Callable[[int, int, int], Plan]
    candidates: Callable[[int, int, int], list[Plan]]


GPUS = {
    "gfx950": Gpu(GFX950_PLANS + PORTABLE_PLANS, gfx950_heuristic, gfx950_candidates),
    "sm90": Gpu(HOPPER_PLANS + PORTABLE_PLANS, hopper_heuristic, hopper_candidates),
}
OTHER_GPU = Gpu(PORTABLE_PLANS, portable_heuristic, portable_candidates)
EVERY_PLAN = [plan for gpu in GPUS.values() for plan in gpu.plans]


def plan_from_entry(entry: Entry, plans: Sequence[type[Plan]] = EVERY_PLAN) -> Plan:
    """The plan that an entry of configs.py spells, which must be one of `plans`."""
    kernels = {plan.kernel: plan for plan in plans}
    try:
        if not isinstance(entry, dict) or str(entry.get("kernel")) not in kernels:
            raise ValueError(f"it must be a dict whose 'kernel' is one that this GPU runs: {', '.join(kernels)}")
        options = dict(entry)
        plan = kernels[str(options.pop("kernel"))]
        defaults = {option.name: option.default for option in fields(plan)}
        if unknown := [key for key in options if key not in defaults]:
            raise ValueError(f"the {plan.kernel} kernel has no {unknown[0]!r}, only {', '.join(defaults)}")
        if missing := [key for key, default in defaults.items() if default is MISSING and key not in options]:
            raise ValueError(f"the {plan.kernel} kernel needs {', '.join(missing)}")
        return plan(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"configs.py has the entry {entry!r}, but {error}") from None


def choose_plan(arch: str, m: int, n: int, k: int) -> Plan:
    """The plan for a shape on "cpu", "gfx950", "sm90" or any other GPU."""
    if arch == "cpu":
        return TorchPlan()
    gpu, entry = GPUS.get(arch, OTHER_GPU), PINNED.get(arch, {}).get((m, n, k))
    return gpu.heuristic(m, n, k) if entry is None else plan_from_entry(entry, gpu.plans)


def candidate_plans(arch: str, m: int, n: int, k: int) -> list[Plan]:
    """The plans worth racing on a GPU, today's choice first."""
    return list(dict.fromkeys([choose_plan(arch, m, n, k), *GPUS.get(arch, OTHER_GPU).candidates(m, n, k)]))


# ======================================================================================================================
# mxfp4_mm/program.py
# Runs a Schedule: allocates its tensors and launches its kernels.
# ======================================================================================================================
# A compiled kernel with its grid, what picks its tensors from the call's, and its other arguments.
BoundLaunch = tuple[Any, Callable[[list[Any]], Any], list[Any]]


class Program:
    """A Runner for one problem, device and alignment. It keeps compiled kernels, and no tensor."""

    def __init__(self, schedule: Schedule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        for name, (scratch_shape, scratch_dtype) in schedule.scratch.items():
            check_reach(f"the temporary '{name}'", math.prod(scratch_shape) * scratch_dtype.itemsize)
        self.launches, self.device = schedule.launches, device
        self.names = ("a", "b", "scales", "bias", "out", *schedule.scratch)
        self.buffers = ((shape, dtype), *schedule.scratch.values())
        self.bound: list[BoundLaunch] = []

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        tensors = self.allocate(a, b, scales, bias)
        if not self.bound:
            self.compile(tensors)
        for run, pick, constants in self.bound:
            run(*pick(tensors), *constants)
        out: torch.Tensor = tensors[4]
        return out

    def allocate(self, *inputs: torch.Tensor | None) -> list[Any]:
        """The call's tensors, in the order of `names`."""
        return [*inputs, *[torch.empty(*shape, dtype=dtype, device=self.device) for shape, dtype in self.buffers]]

    def compile(self, tensors: list[Any]) -> None:
        # Triton takes neither the FP4 nor the E8M0 dtype. Once compiled, it asks only for addresses.
        a, b, scales, *others = tensors
        typed = [a, b.view(torch.uint8), scales.view(torch.uint8), *others]
        self.bound = [self.bind(launch, typed) for launch in self.launches]

    def launcher(self, compiled: Any, grid: tuple[int, ...]) -> Any:
        return compiled[grid]

    def bind(self, launch: Launch, tensors: list[Any]) -> BoundLaunch:
        """Compile a launch and fix its arguments: Triton's lookup of a variant costs more than the launch itself."""
        pick = itemgetter(*map(self.names.index, launch.tensors))
        grid = (*launch.grid, 1, 1)[:3]
        compiled = launch.kernel.run(*pick(tensors), grid=grid, warmup=True, **launch.arguments)
        constants = [launch.arguments[name] for name in launch.kernel.arg_names[len(launch.tensors) :]]
        return self.launcher(compiled, grid), pick, constants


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


def sum_of_nothing(shape: tuple[int, ...]) -> Runner:
    return lambda a, b, scales, bias: a.new_zeros(shape) if bias is None else a.new_zeros(shape) + bias


def with_leading_dimensions(run: Runner, shape: tuple[int, ...]) -> Runner:
    return lambda a, b, scales, bias: run(a.view(-1, a.shape[-1]), b, scales, bias).view(shape)


def on_device(run: Runner, device: torch.device) -> Runner:
    """Triton launches on the current device."""

    def guarded(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if device.index == torch.cuda.current_device():
            return run(a, b, scales, bias)
        with torch.cuda.device(device):
            return run(a, b, scales, bias)

    return guarded


@functools.lru_cache(maxsize=4096)
def prepare_runner(
    a_shape: tuple[int, ...],
    a_strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    n: int,
    has_bias: bool,
    plan: Plan | None,
    gpu_program: Callable[..., Program],
    *variant: object,
) -> Runner:
    """Plan a call. `variant` holds what else Triton compiles for: the driver and the tensors' alignment."""
    arch, shape = device_arch(device), (*a_shape[:-1], n)
    m, k = math.prod(a_shape[:-1]), a_shape[-1]
    if not (m and n and k):
        return sum_of_nothing(shape)
    row_stride, column_stride = a_strides if len(a_shape) == 2 else (k, 1)
    check_reach("A", ((m - 1) * row_stride + (k - 1) * column_stride + 1) * dtype.itemsize)
    check_reach("the packed weight", (n + 15) // 16 * 8 * k)
    check_reach("the result", m * n * dtype.itemsize)
    problem = Problem(m, n, k, dtype, (row_stride, column_stride), has_bias)
    work = (plan or choose_plan(arch, m, n, k)).prepare(problem)
    if isinstance(work, Schedule):
        run: Runner = (gpu_program if device.type == "cuda" else Program)(work, shape, dtype, device)
    else:
        run = work if len(shape) == 2 else with_leading_dimensions(work, shape)
    return on_device(run, device) if device.type == "cuda" and torch.cuda.device_count() > 1 else run


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor,
    n: int,
    bias: torch.Tensor | None = None,
    plan: Plan | None = None,
    gpu_program: Callable[..., Program] = Program,
) -> torch.Tensor:
    """quantize(a) @ B.T + bias, for arguments that the caller has validated.

    `a` is bfloat16 or float16: [M, K] with any strides, or [..., K] and contiguous. `b` and `scales` are the shuffled
    weights, contiguous and 16-byte aligned, with N padded to 16 and to 256 rows. `bias` is [N], contiguous, of
    a's dtype.
    """
    aligned = a.data_ptr() % 16 == 0, bias is None or bias.data_ptr() % 16 == 0
    run = prepare_runner(
        a.shape, a.stride(), a.dtype, a.device, n, bias is not None, plan, gpu_program, driver._active, aligned
    )
    return run(a, b, scales, bias)
