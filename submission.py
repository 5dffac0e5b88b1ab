#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""C = quantize(A) @ B.T in MXFP4, for AMD gfx950.

At these sizes the time is the launch and the trips to memory. So the GEMM quantizes A itself, in registers, with
v_cvt_scalef32_pk_fp4_f32, and loads the shuffled weights straight into the operands of the scaled MFMA. A long K is
split over workgroups, and a reduce kernel sums their parts. Large shapes go to aiter's ASM GEMM if it is installed.
If the Gluon kernel fails to compile, a plain tl.dot_scaled kernel takes its place, with a warning.

Nothing is kept between calls but plans and compiled kernels. CPU tensors run in plain torch. Any other GPU goes to
the mxfp4-mm package if that is installed, and otherwise to a portable kernel.
"""

from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    """Run the plan that the table below pins for this (M, N, K), or else the one that the heuristic picks."""
    check_task_input(data)
    a, b, _, b_shuffle, b_scale_sh = data
    gemm = gemm_for(a.device)
    return gemm(a, b_shuffle, b_scale_sh, b.shape[0])


# Everything below is written by tools/bundle.py. Edit the files that it names, then run it again.
import functools
import importlib
import importlib.util
import math
import pkgutil
import threading
import torch
import triton
import triton.language as tl
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from triton.backends.amd.compiler import HIPOptions
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime import driver
from typing import Any, ClassVar, NamedTuple


# ==================== The shapes ====================


# ---- configs.py
# The leaderboard's shapes, and the kernel and tile pinned for each on gfx950.
# `mxfp4-mm tune` prints entries for these tables. After an edit, run `python tools/bundle.py`.

# True keeps gfx950 on the plain tl.dot_scaled GEMM for every shape, with GFX950_PLAIN in place of GFX950_GLUON.
GFX950_USE_PLAIN = False

# Chosen by the emulator's estimate. Not timed on an MI355X.
COALESCED = {"kernel": "shared_rows", "group_lanes": 2}
GFX950_GLUON = {
    (4, 2880, 512):    {**COALESCED, "block_m": 16, "block_n": 32, "block_k": 512, "k_warps": 4},
    (16, 2112, 7168):  {**COALESCED, "block_m": 16, "block_n": 64, "block_k": 1024, "k_warps": 4, "split_k": 7},
    (32, 4096, 512):   {**COALESCED, "block_m": 16, "block_n": 64, "block_k": 512, "k_warps": 4},
    (32, 2880, 512):   {**COALESCED, "block_m": 16, "block_n": 32, "block_k": 512, "k_warps": 4},
    (64, 7168, 2048):  {**COALESCED, "block_m": 16, "block_n": 112, "block_k": 2048, "warps": 8, "interleave": True},
    (256, 3072, 1536): {**COALESCED, "block_m": 32, "block_n": 96, "block_k": 1536, "warps": 8, "k_warps": 2,
                        "interleave": True},
}

# The tiles of a public entry that ranked on an MI355X (ihamzazam/amd-mi355x-kernels).
GFX950_PLAIN = {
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

GFX950 = GFX950_PLAIN if GFX950_USE_PLAIN else GFX950_GLUON


# ==================== The kernels ====================


# ---- backends/gfx950/shared_rows.py
# gfx950's fused GEMM: a workgroup rounds its rows of A into LDS, and its waves split N and K.
# B goes from memory straight to the MFMA's registers. The activation mode plugs in as PLAN's `round`, `share`, `read`
# and `multiply`.

@gluon.jit(do_not_specialize=["m"])
def shared_rows_gemm(out, a, b, scales, bias, m, row_stride, column_stride, N: tl.constexpr, K: tl.constexpr,
        STEPS: tl.constexpr, TRANSPOSED: tl.constexpr, PARTIAL: tl.constexpr, PLAN: tl.constexpr):
    """If PARTIAL, the grid's second axis splits K, and `out` is [splits, M, N], for the reduce kernel to sum."""
    m0, n0 = tile_origin(m, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    span = n0, gl.minimum(n0 + PLAN.block_n, N)
    k0 = gl.program_id(1) * (STEPS * PLAN.block_k) if PARTIAL else 0
    LOADS: tl.constexpr = quantizing_layout(PLAN.warps, PLAN.slice_k, PLAN.group_lanes, TRANSPOSED)
    rows, k = tile_indices(PLAN.block_m, PLAN.slice_k, LOADS)
    floats = Slice(a, (m0 + rows) * row_stride + k * column_stride, m0 + rows < m, k // 32 * 32, 32 * column_stride)
    sources = sources_of((floats,), b, scales, span, K, PLAN)
    END: tl.constexpr = K if K % (STEPS * PLAN.block_k) else 0
    total, _ = multiply_rows(load_step(sources, k0, END, PLAN), sources, None, bias, span, k0, END, STEPS, PLAN)
    store_rows(total, out, m0, m, span, N, PARTIAL, PLAN)


@gluon.jit
def sources_of(a, b, scales, span, K: tl.constexpr, PLAN: tl.constexpr):
    """`span` bounds the tile's columns."""
    SHAPE: tl.constexpr = (PLAN.k_warps, PLAN.slice_k // PLAN.k_warps // 2, PLAN.width)
    codes = b_code_slice(b.to(gl.pointer_type(PLAN.b_type)), span, K, SHAPE, PLAN.sums)
    return Sources(a, b_scale_slice(scales, span, K, PLAN.width, PLAN.block_k), codes, ())


@gluon.jit
def b_scale_slice(scales, span, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr):
    """A step's scales of B as they lie in memory, 16 bytes to a lane. Lanes that are left over load nothing."""
    WAVES: tl.constexpr = gl.num_warps()
    RUN: tl.constexpr = max(triton.next_power_of_2(BLOCK_K), 1024 * WAVES * 32 // WIDTH)
    LANES: tl.constexpr = min(64, RUN // 16)
    ALONG: tl.constexpr = min(WAVES, RUN // 16 // LANES)
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 16], [64 // LANES, LANES], [WAVES // ALONG, ALONG], [1, 0])
    block, byte = tile_indices(WIDTH // 32, RUN, LAYOUT)
    n = span[0] // 32 * 32 + block * 32
    inside = (n < span[1]) & (byte < BLOCK_K)
    return Slice(scales, n // 32 * scale_offset(32, 0, K) + byte, inside, byte // 256 * 256, 32)


@gluon.jit
def multiply_rows(loaded, sources, following, bias, span, k0, END: tl.constexpr, STEPS: tl.constexpr,
        PLAN: tl.constexpr):
    """A tile's sums with the bias, from its first step's loads. Then those of the `following` tile, if there is one."""
    acc = gl.zeros([PLAN.k_warps, PLAN.block_m, PLAN.width], gl.float32, PLAN.sums)
    begun = begin_sums(acc, bias, span)
    for _ in range(STEPS - 1):
        acc, loaded = take_step(acc, loaded, sources, k0, sources, k0 + PLAN.block_k, END, PLAN)
        k0 += PLAN.block_k
    acc, loaded = take_step(acc, loaded, sources, k0, following, 0, END, PLAN)
    return finish_sums(acc, begun), loaded


@gluon.jit
def take_step(acc, loaded, sources, k0, following, k1, END: tl.constexpr, PLAN: tl.constexpr):
    """Adds the step that was loaded from k0. The registers that come free take the `following` step, from k1."""
    SLICE_K: tl.constexpr = PLAN.slice_k
    SLICES: tl.constexpr = PLAN.block_k // SLICE_K
    a, runs, codes = loaded
    EARLY: tl.constexpr = len(codes)
    shared = ()
    for i in gl.static_range(SLICES):
        shared += (PLAN.share(PLAN.round(a[i] + sources.rotation, PLAN)),)
        if i >= EARLY:
            codes += (load_slice(sources.codes, k0 + i * SLICE_K, END, PLAN.b_cache),)
    exponents = unshuffle_scale_tile(runs)
    b_lds = gl.allocate_shared_memory(gl.uint8, exponents.shape, in_lane_order(exponents.type.layout), exponents)
    a = ()
    if following is not None:
        for i in gl.static_range(0 if PLAN.paced else SLICES):
            a += (load_a(following, k1 + i * SLICE_K, END),)
        runs = load_slice(following.scales, k1, END, PLAN.b_cache)

    operands = ()
    for i in gl.static_range(SLICES):
        scales = read_b_scales(b_lds, i * SLICE_K, (END - k0) // 32 if END % 256 else None, PLAN)
        operands += ((scales,) if PLAN.paced else (scales, PLAN.read(shared[i], PLAN.k_warps, PLAN.sums)),)
    if SLICES > 1 and PLAN.bits == 4 and not PLAN.paced:
        acc = asm_fence(acc)  # Every read of LDS is issued before the first MFMA waits for one.
    next_codes = ()
    for i in gl.static_range(SLICES):
        if PLAN.paced and following is not None:
            a += (load_a(following, k1 + i * SLICE_K, END),)
            memory_fence("")
        rows = PLAN.read(shared[i], PLAN.k_warps, PLAN.sums) if PLAN.paced else operands[i][1]
        acc = PLAN.multiply(rows, codes[i], operands[i][0], acc)
        if following is not None and i < EARLY:
            if PLAN.bits < 16:
                acc = asm_fence(acc)  # A load ahead of this MFMA would need other registers, and then a copy.
            next_codes += (load_slice(following.codes, k1 + i * SLICE_K, END, PLAN.b_cache),)
    return acc, (a, runs, next_codes)


@gluon.constexpr_function
def in_lane_order(layout):
    """The LDS layout in which each lane of `layout` has 16 bytes together, next to its neighbour's."""
    return gl.SharedLinearLayout(layout.reg_bases[:4] + layout.lane_bases + layout.warp_bases + layout.reg_bases[4:])


@gluon.jit
def load_a(sources, k0, END: tl.constexpr):
    return [load_slice(each, k0, END, "") for each in sources.a]


@gluon.jit
def read_b_scales(lds, first: tl.constexpr, groups, PLAN: tl.constexpr):
    """The scales of the slice from `first` on. The step's from `groups` on, if given, are padding, and may be NaN."""
    SHAPE: tl.constexpr = (PLAN.k_warps, PLAN.slice_k // PLAN.k_warps // 2, PLAN.width)
    LAYOUT: tl.constexpr = scale_layout(gl.to_linear_layout(gl.DotOperandLayout(1, PLAN.sums, 16), SHAPE), 1)
    scales = read_parts(lds.slice(first // 32, PLAN.slice_k // 32, 1), PLAN.k_warps, LAYOUT)
    if groups is not None:
        scales = gl.where(first // 32 + k_index(PLAN.k_warps, scales.shape[2], 2, LAYOUT) < groups, scales, 0)
    return scales


@gluon.jit
def load_step(sources, k0, END: tl.constexpr, PLAN: tl.constexpr):
    """Loads return in order. With A's first, it is quantized while B is still on its way."""
    a = ()
    for i in gl.static_range(0, PLAN.block_k, PLAN.slice_k):
        a += (load_a(sources, k0 + i, END),)
    runs = load_slice(sources.scales, k0, END, PLAN.b_cache)
    codes = ()
    # A wave stalls at a load while L1 has its fill in flight. B's later slices can wait until A is being quantized.
    for i in gl.static_range(0, PLAN.slice_k if PLAN.interleave else PLAN.block_k, PLAN.slice_k):
        codes += (load_slice(sources.codes, k0 + i, END, PLAN.b_cache),)
    return a, runs, codes


@gluon.jit
def store_rows(total, out, m0, m, span, N: tl.constexpr, PARTIAL: tl.constexpr, PLAN: tl.constexpr):
    result = in_rows(total.to(out.dtype.element_ty), PLAN)
    rows, n = indices_of(result)
    rows, n = m0 + rows, span[0] // 32 * 32 + n
    offsets = (gl.program_id(1) * m + rows if PARTIAL else rows) * N + n
    # A buffer store masks by address, so there is no branch for LLVM to sink the MFMAs into.
    inside = (rows < m) & in_span(n, span)
    gl.amd.cdna4.buffer_store(result, out, offsets, inside, PLAN.out_cache)


# ---- backends/common/tiles.py
# What the gfx950 and portable GEMMs share: their options, which tile a workgroup takes, and where its result goes.

@triton.jit
def tile_origin(m, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
        XCDS: tl.constexpr):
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
def result_offsets(rows, columns, m, N: tl.constexpr, PARTIAL: tl.constexpr):
    """Where a tile goes in the result, or if PARTIAL in the partial sums [splits, M, N], and what lies inside."""
    inside = (rows < m)[:, None]
    if N % columns.shape[0] != 0:
        inside &= (columns < N)[None, :]
    if PARTIAL:
        rows += tl.program_id(1) * m
    return rows[:, None] * N + columns[None, :], inside


# ---- backends/gfx950/lanes.py
# What the Gluon kernels for gfx950 share: operands in the lanes where the scaled MFMA wants them.
# A lane holds one scale group of one row or column: 16 bytes of codes, and their scale. Tensors have a leading
# dimension, `parts`, for the waves that split K: A is [parts, rows, k] and B is [parts, k, columns].

@gluon.constexpr_function
def quantizing_layout(waves, k, group_lanes, transposed):
    """For [rows, k] of A. Lanes run the way that A lies in memory, so that a wave reads whole cache lines."""
    width = 32 // group_lanes
    lanes = 4 if transposed else min(64, k // width)
    along = min(waves, k // width // lanes)
    order = [0, 1] if transposed else [1, 0]
    return gl.BlockedLayout([1, width], [64 // lanes, lanes], [waves // along, along], order)


@gluon.jit
def tile_indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def b_code_slice(b, span, K: tl.constexpr, SHAPE: tl.constexpr, MFMA: tl.constexpr):
    """B's codes [parts, bytes, columns]. The shuffle is the MFMA's lane order: a wave's load is 1 KB without a gap."""
    SIZE: tl.constexpr = b.dtype.element_ty.primitive_bitwidth // 8
    CODES: tl.constexpr = gl.DotOperandLayout(1, MFMA, 16 // SIZE)
    left, n, place = span[0] // 32 * 32, axis_index(SHAPE[2], 2, CODES), k_index(SHAPE[0], SHAPE[1] // SIZE, 1, CODES)
    group = place // (16 // SIZE)
    offsets = (code_offset(left, 0, K) + code_offset(n, 16 * group, K)) // SIZE + place % (16 // SIZE)
    return Slice(b, offsets, in_span(left + n, span), group * 32, 256 // SIZE)


@gluon.jit
def axis_index(SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr):
    """0 to SIZE along one axis of a three-dimensional layout."""
    LOW: tl.constexpr = 1 if AXIS == 0 else 0
    HIGH: tl.constexpr = 1 if AXIS == 2 else 2
    return gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT))).expand_dims(LOW).expand_dims(HIGH)


@gluon.jit
def k_index(PARTS: tl.constexpr, SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr):
    return axis_index(PARTS, 0, LAYOUT) * SIZE + axis_index(SIZE, AXIS, LAYOUT)


@gluon.jit
def in_span(n, span):
    """Which columns are the tile's own. The others are neither loaded nor stored."""
    return (n >= span[0]) & (n < span[1])


@gluon.jit
def load_slice(first, k0, END: tl.constexpr, CACHE: tl.constexpr):
    """The slice that starts at k0. It is zero from END on, which is K if a step can overhang that, and else 0."""
    inside = first.inside & (first.k < END - k0) if END else first.inside
    return gl.amd.cdna4.buffer_load(first.base, first.offsets + k0 // 32 * first.stride, inside, cache=CACHE)


@gluon.constexpr_function
def scale_layout(codes, operand):
    """The layout [parts, rows or columns, groups] that puts each scale in the lane that has its codes."""
    side, k = (1, 2) if operand == 0 else (2, 1)
    registers, lanes, waves, shape = [
        [[basis[0], basis[side], basis[k] // 16] for basis in bases]
        for bases in (codes.reg_bases[4:], codes.lane_bases, codes.warp_bases, [codes.shape])
    ]
    return gl.DistributedLinearLayout(registers, lanes, waves, [], shape[0])


@gluon.jit
def read_parts(lds, PARTS: tl.constexpr, LAYOUT: tl.constexpr):
    """[rows, k] in LDS as [parts, rows, k / parts]."""
    ROWS: tl.constexpr = lds.shape[0]
    SIZE: tl.constexpr = lds.shape[1] // PARTS
    whole = gl.zeros([PARTS, ROWS, SIZE], lds.dtype, LAYOUT).permute(1, 0, 2).reshape(ROWS, PARTS * SIZE)
    parts = lds.load(whole.type.layout).reshape(ROWS, PARTS, SIZE).permute(1, 0, 2)
    return gl.convert_layout(parts, LAYOUT, assert_trivial=True)


@gluon.jit
def indices_of(tile):
    LAYOUT: tl.constexpr = tile.type.layout
    return tile_indices(tile.shape[0], tile.shape[1], LAYOUT)


# ---- backends/common/shuffle.py
# Where a kernel finds B's codes and scales: the shuffles of formats/layouts.py, as offsets. Gluon can call these too.
# Offsets are sums of a part for the row and a part for the place along K, so a kernel can take the two apart:
# offset(n0 + n, g0 + g) = offset(n0, g0) + offset(n, g) whenever n0 % 32 == 0 and g0 % 8 == 0.

@triton.jit
def code_offset(n, byte, K: tl.constexpr):
    """Byte `byte` of row n's K / 2. The 16 bytes of a group lie together, next to those of the 15 neighbouring rows."""
    return n // 16 * (8 * K) + n % 16 * 16 + (byte // 16 * 256 + byte % 16)


@triton.jit
def scale_offset(n, group, K: tl.constexpr):
    """The scale of row n's `group`, in bytes."""
    return scale_word(n, group, K) * 4 + scale_byte(n, group)


@triton.jit
def scale_word(n, group, K: tl.constexpr):
    """The 32-bit word that holds the scale of row n's `group`. A block of 32 rows by 8 groups is 64 words."""
    return n // 32 * ((K + 255) // 256 * 64) + n % 16 + (group // 8 * 64 + group % 4 * 16)


@triton.jit
def scale_byte(n, group):
    """Its byte in that word, which holds rows n and n + 16 of groups g and g + 4."""
    return group // 4 % 2 * 2 + n // 16 % 2


@triton.jit
def unshuffle_scale_tile(runs):
    """[rows / 32, k], each the run of bytes from scale_offset(32 * i, k0 / 32) on, as [rows, k / 32]."""
    ROWS: tl.constexpr = runs.shape[0] * 32
    GROUPS: tl.constexpr = runs.shape[1] // 32
    return runs.reshape((ROWS // 32, GROUPS // 8, 4, 16, 2, 2)).permute((0, 5, 3, 1, 4, 2)).reshape((ROWS, GROUPS))


@triton.jit
def unshuffle_code_tile(runs):
    """[rows / 16, 8 * k], each the run of bytes from code_offset(16 * i, k0 / 2) on, as [k / 2, rows]."""
    ROWS: tl.constexpr = runs.shape[0] * 16
    GROUPS: tl.constexpr = runs.shape[1] // 256
    return runs.reshape((ROWS // 16, GROUPS, 16, 16)).permute((1, 3, 0, 2)).reshape((GROUPS * 16, ROWS))


# ---- backends/gfx950/epilogue.py
# How a tile's sums leave the MFMA's lanes: through LDS, which sums the waves' parts of K and gives whole rows.

@gluon.jit
def begin_sums(acc, bias, span):
    """Taken early: the bias, and LDS that no operand shares, which would cost a barrier."""
    LAYOUT: tl.constexpr = acc.type.layout if acc.shape[0] == 1 else summing_layout(gl.num_warps(), acc.shape)
    n = span[0] // 32 * 32 + gl.arange(0, acc.shape[2], gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))
    biases = () if bias is None else (gl.amd.cdna4.buffer_load(bias, n, n < span[1]),)
    lds = ()
    if acc.shape[0] > 1:
        lds = (gl.allocate_shared_memory(gl.float32, acc.shape, gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0])),)
    return biases, lds


@gluon.constexpr_function
def summing_layout(waves, shape):
    """Spreads [parts, rows, columns] over the workgroup: an element's parts in one lane, and a row in one wave."""
    parts, rows, columns = shape
    width = max(1, min(4, rows * columns // (64 * waves)))
    lanes = min(64, columns // width)
    return gl.BlockedLayout([parts, 1, width], [1, 64 // lanes, lanes], [1, waves, 1], [2, 1, 0])


@gluon.jit
def finish_sums(acc, begun):
    biases, lds = begun
    if len(lds):
        lds[0].store(acc)
        acc = lds[0].load(summing_layout(gl.num_warps(), acc.shape))
    return gl.sum(acc, 0) + biases[0][None, :] if len(biases) else gl.sum(acc, 0)


@gluon.jit
def in_rows(tile, PLAN: tl.constexpr):
    """For its store. With no parts to sum, a tile passes through LDS only now, when it is narrower."""
    EACH: tl.constexpr = max(1, min(128 // tile.dtype.primitive_bitwidth, tile.numel // (64 * PLAN.warps)))
    return through_lds(tile, EACH) if PLAN.k_warps == 1 else tile


@gluon.jit
def through_lds(tile, EACH: tl.constexpr):
    """In whole rows, with EACH neighbours in a lane."""
    lds = gl.allocate_shared_memory(tile.dtype, tile.shape, gl.SwizzledSharedLayout(4, 1, 16, [1, 0]), tile)
    BANKS: tl.constexpr = 2048 // tile.dtype.primitive_bitwidth  # the elements that fill them once
    return lds.load(along_rows(gl.num_warps(), min(tile.shape[1], BANKS), EACH))


@gluon.constexpr_function
def along_rows(waves, columns, each):
    lanes = min(64, columns // each)
    return gl.BlockedLayout([1, each], [64 // lanes, lanes], [waves, 1], [1, 0])


# ---- backends/gfx950/sort.py
# The first launch of a layer of experts with many pairs: it sorts them by expert, and can quantize x beside that.

GROUPS = tl.constexpr(256)  # that a workgroup quantizes


# ---- backends/gfx950/fence.py
# Holds LLVM's code motion back on gfx950, at the cost of no instruction.

@triton.jit
def asm_fence(x):
    """x, through an empty asm. Earlier loads and the work that makes x stay before it, and the uses of x after it.

    Left alone, LLVM sinks each load to its first use, and the wave then waits for memory once per load.
    """
    return tl.inline_asm_elementwise("", "=v,0", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)


@triton.jit
def memory_fence(ASM: tl.constexpr):
    """An asm that LLVM moves no load or store across, of LDS or of global memory."""
    tl.inline_asm_elementwise(ASM, "=v,~{memory}", [], tl.int32, False, 1)


# ---- backends/common/reduce.py
# Sums split-K partials in a fixed order, so that the same input gives the same bits.

@triton.jit(do_not_specialize=["m"])
def reduce_partials(partials, bias, out, m, N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    size = m * N
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    total = tl.load(partials + index, inside)
    for split in tl.static_range(1, SPLITS):  # Unrolled, so that every load is in flight before the first sum.
        total += tl.load(partials + (split * size + index), inside)
    tl.store(out + index, total.to(out.dtype.element_ty), inside, cache_modifier=".wt")


# ---- backends/gfx950/quantize_once.py
# gfx950: quantizes all of A into memory. With many tiles across N, that beats quantizing it again in each.

@gluon.jit(do_not_specialize=["m"])
def quantize_groups(a, a_codes, a_scales, m, row_stride, column_stride, K: tl.constexpr, PLAN: tl.constexpr):
    """A workgroup takes 32 rows by 256 of K, which is one block of shuffled scales."""
    m0, k0 = tile_origin(m, K, 32, 256, 1, 1)
    row, k = tile_indices(32, 256, quantizing_layout(4, 256, 2, PLAN.transposed))
    row, k = m0 + row, k0 + k
    x = gl.amd.cdna4.buffer_load(a, row * row_stride + k * column_stride, (row < m) & (k < K))
    store_quantized(asm_fence(x), a_codes, a_scales, m0, m, k0, K, PLAN)


@gluon.jit
def store_quantized(x, a_codes, a_scales, m0, m, k0, K: tl.constexpr, PLAN: tl.constexpr):
    codes, exponents = PLAN.quantize(x, PLAN.convert, gl.num_warps())

    row, byte = indices_of(codes)
    ROW: tl.constexpr = K * PLAN.bits // 8
    row, byte = m0 + row, k0 // 8 * PLAN.bits + byte
    offsets = code_offset(row, byte, 2 * ROW) if PLAN.shuffle_codes else row * ROW + byte
    gl.amd.cdna4.buffer_store(codes, a_codes, offsets, (row < m) & (byte < ROW))
    row, group = indices_of(exponents)
    row, group = m0 + row, k0 // 32 + group
    offsets = scale_offset(row, group, K) if PLAN.shuffle_scales else row * (K // 32) + group
    gl.amd.cdna4.buffer_store(exponents, a_scales, offsets, (row < m) & (group < K // 32))


# ---- backends/common/plain_gemm.py
# The plain Triton GEMM: a loop over K with layouts left to the compiler. A backend supplies the multiplication.

@triton.jit(do_not_specialize=["m"])
def plain_gemm(out, a, b, scales, a_scales, bias, m, row_stride, column_stride, N: tl.constexpr, K: tl.constexpr,
        STEPS: tl.constexpr, PARTIAL: tl.constexpr, PLAN: tl.constexpr):
    m0, n0 = tile_origin(m, N, PLAN.block_m, PLAN.block_n, PLAN.group_m, PLAN.xcds)
    rows = m0 + tl.arange(0, PLAN.block_m)
    inputs, strides = (a, b, scales, a_scales), (row_stride, column_stride)
    acc = tile_product(inputs, strides, tl.where(rows < m, rows, -1), n0, N, K, STEPS, PLAN)
    columns = n0 + tl.arange(0, PLAN.block_n)
    offsets, inside = result_offsets(rows, columns, m, N, PARTIAL)
    tl.store(out + offsets, acc.to(out.dtype.element_ty), inside, cache_modifier=PLAN.out_cache)


@triton.jit
def tile_product(inputs, strides, rows, n0, N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr, PLAN: tl.constexpr):
    """A's `rows` times B's from n0 on. `a` holds floats if A_BITS is 16, else codes, and `a_scales` their scales.

    Spare rows are negative. If they repeated a row, one slice of L2 would have to serve them all.
    """
    a, b, scales, a_scales = inputs
    BLOCK_N: tl.constexpr = PLAN.block_n
    BLOCK_K: tl.constexpr = PLAN.block_k
    A_BITS: tl.constexpr = PLAN.a_bits
    RAGGED: tl.constexpr = K % (STEPS * BLOCK_K) != 0
    PADDED_K: tl.constexpr = (K + 255) // 256 * 256
    ROW: tl.constexpr = K * A_BITS // 8
    b += tl.minimum(n0 // 16 + tl.arange(0, BLOCK_N // 16), (N - 1) // 16) * (8 * K)
    scales += tl.minimum(n0 // 32 + tl.arange(0, BLOCK_N // 32), (N - 1) // 32) * PADDED_K
    first = tl.program_id(1) * (STEPS * BLOCK_K) if STEPS * BLOCK_K < K else 0
    acc, used = tl.zeros((rows.shape[0], BLOCK_N), tl.float32), rows[:, None] >= 0
    for step in range(STEPS):
        k0 = first + step * BLOCK_K
        if A_BITS == 16:
            x = load_span(a + rows * strides[0], k0, strides[1], BLOCK_K, K, RAGGED, "", used)
        else:
            x = (
                load_span(a + rows * ROW, k0 // 8 * A_BITS, 1, BLOCK_K // 8 * A_BITS, ROW, RAGGED, "", used),
                load_span(a_scales + rows * (K // 32), k0 // 32, 1, BLOCK_K // 32, K // 32, RAGGED, "", used),
            )
        codes = unshuffle_code_tile(load_span(b, 8 * k0, 1, 8 * BLOCK_K, 8 * K, RAGGED, PLAN.b_cache))
        if BLOCK_K == 128:  # Half of a block of scales.
            exponents = unshuffle_scale_tile(load_span(scales, k0 // 256 * 256, 1, 256, PADDED_K, RAGGED, ""))
            low, high = tl.split(exponents.reshape(BLOCK_N, 2, 4).permute(0, 2, 1))
            exponents = tl.where(k0 % 256 == 0, low, high)
        else:
            exponents = unshuffle_scale_tile(load_span(scales, k0, 1, BLOCK_K, PADDED_K, RAGGED, PLAN.b_cache))
        if K % 256 != 0:  # The padding may be NaN, which a zero code would not hide.
            exponents = tl.where((k0 // 32 + tl.arange(0, BLOCK_K // 32) < K // 32)[None, :], exponents, 0)
        acc = PLAN.multiply(x, codes, exponents, acc, PLAN)
    return acc if PLAN.fence is None else PLAN.fence(acc)


@triton.jit
def load_span(starts, first, stride, WIDTH: tl.constexpr, END: tl.constexpr, RAGGED: tl.constexpr, CACHE: tl.constexpr,
        wanted = True):
    """WIDTH elements from `first` on, in each of the rows that begin at `starts`. Those from END on are zero."""
    index = (first + tl.arange(0, WIDTH))[None, :]
    return tl.load(
        starts[:, None] + index * stride, (index < END) & wanted if RAGGED else wanted, 0, cache_modifier=CACHE
    )


# ==================== Their plans ====================


# ---- backends/common/groups.py

@triton.jit
def max_with_nan(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax_exponents(amax):
    ROUND_UP_LESS_TWO: tl.constexpr = (2 << 23) - (1 << 21)
    INFINITY: tl.constexpr = 255 << 23
    return tl.where(amax >= INFINITY, 255, (tl.maximum(amax, ROUND_UP_LESS_TWO) - ROUND_UP_LESS_TWO) >> 23)


@triton.jit
def amax_bits(groups):
    return tl.reduce(tl.abs(groups.to(tl.float32)), 1, max_with_nan).to(tl.uint32, bitcast=True)


@triton.jit
def split_pairs(x):
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


# ---- runtime/problem.py

GateConstants = tuple[float, float, float]


class Gpu(NamedTuple):
    arch: str
    processors: int
    has_aiter: bool = False
    shared_bytes: int = 0
    bytes_a_clock: float = 0


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    gpu: Gpu
    dtype: torch.dtype = torch.bfloat16
    strides: tuple[int, ...] | None = None
    has_bias: bool = False
    activation_bits: int = 4
    experts: int = 0
    top_k: int = 1
    gate: GateConstants | None = None
    aligned: bool = True
    follows_gemm: bool = False
    rotation: int = 0

    @property
    def shape(self):
        return self.m, self.n, self.k

    @property
    def a_strides(self):
        return self.strides or (self.k, 1)


# ---- runtime/schedule.py

class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    tensors: tuple[str, ...]
    arguments: dict[str, Any]


class TorchCall(NamedTuple):
    function: Callable[..., torch.Tensor | None]
    tensors: tuple[str, ...]


class Scratch(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Schedule(NamedTuple):
    steps: tuple[Launch | TorchCall, ...]
    scratch: tuple[Scratch, ...] = ()

    def then(self, later):
        return Schedule(self.steps + later.steps, self.scratch + later.scratch)


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    kernel: ClassVar[str]

    @abstractmethod
    def prepare(self, problem):
        """Describe the steps that solve the problem."""

    def entry(self):
        defaults = {option.name: option.default for option in fields(self)}
        return {"kernel": self.kernel} | {key: value for key, value in asdict(self).items() if value != defaults[key]}

    def __str__(self):
        return " ".join(str(value) if key == "kernel" else f"{key}={value}" for key, value in self.entry().items())


class PlanText(str):
    plan: Plan | None
    parts: dict[str, Any]

    def __getattr__(self, name):
        return tl.constexpr(self.parts[name] if name in self.parts else getattr(self.plan, name))


@functools.lru_cache(maxsize=1024)
def as_constexpr(plan, **parts):
    text = PlanText(repr([plan, {name: getattr(part, "cache_key", part) for name, part in parts.items()}]))
    text.plan, text.parts = plan, parts
    return text


def ceil_div(size, step):
    return -(-size // step)


# ---- formats/mxfp4.py

GROUP_SIZE = 32
NAN_SCALE = 255
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def to_mxfp4(x):
    groups = x.float().unflatten(-1, (x.shape[-1] // GROUP_SIZE, GROUP_SIZE))
    size = groups.abs()
    amax = size.amax(-1, keepdim=True)
    scales = (((amax.view(torch.int32) + 0x200000) >> 23) - 2).clamp_(0, 253)
    size *= ((254 - scales) << 23).view(torch.float32)
    codes = (size * 2).round_().clamp_(max=size.round().add_(2)).clamp_(max=(size / 2).round_().add_(4))
    codes = codes.nan_to_num_(7).clamp_(max=7).to(torch.uint8).add_(groups.signbit(), alpha=8).flatten(-2)
    scales = scales.masked_fill_(~amax.isfinite(), NAN_SCALE).to(torch.uint8).squeeze(-1)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous(), scales.contiguous()


def from_mxfp4(codes, scales, dtype = torch.float32):
    values = torch.tensor(E2M1_VALUES, dtype=dtype, device=codes.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    groups = pairs.index_select(0, codes.flatten().int()).view(*scales.shape, GROUP_SIZE)
    groups *= scales.view(torch.float8_e8m0fnu).float().to(dtype).unsqueeze(-1)
    return groups.flatten(-2)


# ---- formats/layouts.py

def shuffled_codes_shape(n, k):
    return -(-n // 16) * 16, k // 2


def shuffled_scales_shape(n, k):
    return -(-n // 256) * 256, -(-k // (8 * GROUP_SIZE)) * 8


def unshuffle_codes(shuffled, n):
    rows, width = shuffled.shape
    return shuffled.reshape(rows // 16, width // 16, 16, 16).transpose(1, 2).reshape(rows, width)[:n].contiguous()


def unshuffle_scales(shuffled, n, k):
    rows, width = shuffled.shape
    tiles = shuffled.reshape(rows // 32, width // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    return tiles.reshape(rows, width)[:n, : k // GROUP_SIZE].contiguous()


# ---- backends/cpu/gemm.py

SLAB_ELEMENTS = 2**20


def rounded_rows(problem, a):
    return from_mxfp4(*to_mxfp4(a), torch.float64)


def torch_gemm(problem, a, b, scales, bias, out):
    _, n, k = problem.shape
    left, slab = rounded_rows(problem, a.detach().view(-1, k)), max(SLAB_ELEMENTS // k // 16, 1) * 16
    b, scales = b.view(torch.uint8), unshuffle_scales(scales.view(torch.uint8), n, k)
    for start in range(0, n, slab):
        rows = slice(start, start + slab)
        product = left @ from_mxfp4(unshuffle_codes(b[rows], n - start), scales[rows], torch.float64).T
        out.view(-1, n)[:, rows] = product if bias is None else product + bias.detach()[rows]


# ---- backends/cpu/plans.py

@dataclass(frozen=True)
class TorchPlan(Plan):
    kernel = "torch"

    def prepare(self, problem):
        multiply, others = functools.partial(torch_gemm, problem), ("b", "scales", "bias", "out")
        return Schedule((TorchCall(multiply, ("a", *others)),))


# ---- backends/common/reduce.py

def reduce_launch(problem, splits):
    block = 256
    arguments = {"m": problem.m, "N": problem.n, "SPLITS": splits, "BLOCK": block, "num_warps": 1}
    return Launch(reduce_partials, (ceil_div(problem.m * problem.n, block),), ("partials", "bias", "out"), arguments)


# ---- backends/common/tiles.py

@dataclass(frozen=True)
class TiledPlan(Plan):
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    split_k: int = 1
    group_m: int = 1

    def tiles(self, m, n):
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def steps(self, k):
        return ceil_div(ceil_div(k, self.block_k), self.split_k)

    def options(self, problem):
        return {}

    def splits(self, k):
        return ceil_div(k, self.steps(k) * self.block_k)

    def arguments(self, problem):
        row_stride, column_stride = problem.a_strides
        return {
            "m": problem.m,
            "row_stride": row_stride,
            "column_stride": column_stride,
            "N": problem.n,
            "K": problem.k,
            "STEPS": self.steps(problem.k),
            "PARTIAL": False,
            "PLAN": as_constexpr(self),
            "num_warps": self.warps,
            **self.options(problem),
        }

    def schedule(self, kernel, problem, inputs, **extra):
        m, n, k = problem.shape
        splits, arguments = self.splits(k), self.arguments(problem) | extra
        grid = (self.tiles(m, n), splits)
        if splits == 1:
            return Schedule((Launch(kernel, grid, ("out", *inputs, "bias"), arguments),))
        gemm = Launch(kernel, grid, ("partials", *inputs), arguments | {"bias": None, "PARTIAL": True})
        return Schedule((gemm, reduce_launch(problem, splits)), (Scratch("partials", (splits, m, n), torch.float32),))


# ---- backends/common/plain_gemm.py

@dataclass(frozen=True)
class PlainPlan(TiledPlan):
    stages: int = 2

    def options(self, problem):
        return {"num_stages": self.stages}


# ---- backends/gfx950/convert.py

@triton.constexpr_function
def convert_asm(operands, words):
    opcode = "v_cvt_scalef32_pk_fp4_f32" if operands == 2 else "v_cvt_scalef32_pk_fp4_bf16"
    first = 1 if operands == 2 else 2
    lines = []
    for byte in range(4):
        for word in range(words):
            places = [0, *range(first + byte * operands, first + (byte + 1) * operands), first + 4 * operands]
            registers = ", ".join([f"${place * words + word}" for place in places])
            lines.append(f"{opcode} {registers} op_sel:[0,0,{byte & 1},{byte >> 1}]")
    return ("\n" if words > 1 else "\ns_nop 0\n").join(lines) + "\ns_nop 1"


@triton.constexpr_function
def convert_constraints(inputs, words):
    return ",".join(["=&v"] * words + [f"{word}" for word in range(words)] + ["v"] * ((inputs - 1) * words))


@triton.constexpr_function
def narrow_shape(shape, factor):
    return [*shape[:-1], shape[-1] // factor]


@triton.jit
def split_fours(x):
    even, odd = split_pairs(x)
    x0, x2 = split_pairs(even)
    x1, x3 = split_pairs(odd)
    return x0, x1, x2, x3


@triton.jit
def largest_magnitude(floats):
    largest = tl.abs(floats[0])
    for i in tl.static_range(1, len(floats)):
        largest = max_with_nan(largest, tl.abs(floats[i]))
    return largest.to(tl.uint32, bitcast=True)


@triton.jit
def word_bytes(words):
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    return tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))


@triton.jit
def quantize_tile(tile, CONVERT: tl.constexpr, WAVES: tl.constexpr):
    WORDS: tl.constexpr = 4 if tile.numel >= 2048 * WAVES else 2 if tile.numel >= 1024 * WAVES else 1
    x = tile.reshape(tile.numel // 32, 32)
    low, high = split_pairs(x)
    if CONVERT == "bf16" and x.dtype == tl.bfloat16:
        pairs = low.to(tl.uint16, bitcast=True).to(tl.uint32) | high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        floats = split_fours(pairs.to(tl.float32, bitcast=True)) + split_fours(low.to(tl.float32))
        inputs = floats[4:5] + split_fours(pairs)
    else:
        l0, l1, l2, l3 = split_fours(low.to(tl.float32))
        h0, h1, h2, h3 = split_fours(high.to(tl.float32))
        inputs = (l0, h0, l1, h1, l2, h2, l3, h3)
        floats = inputs
    SPREAD: tl.constexpr = tile.numel < 512 * WAVES
    exponents = amax_exponents(amax_bits(x) if SPREAD else tl.max(largest_magnitude(floats), 1))
    inputs += (exponents[:, None] << 23,)
    ASM: tl.constexpr = convert_asm(len(inputs) // 4, WORDS)
    words = tl.inline_asm_elementwise(ASM, convert_constraints(len(inputs), WORDS), inputs, tl.uint32, True, WORDS)
    codes = word_bytes(words).reshape(narrow_shape(tile.shape, 2))
    return codes, exponents.to(tl.uint8).reshape(narrow_shape(tile.shape, 32))


# ---- backends/gfx950/options.py

NO_AGPRS = {"llvm_fn_attrs": "amdgpu-agpr-alloc=0"} if hasattr(HIPOptions, "llvm_fn_attrs") else {}


@dataclass(frozen=True)
class Gfx950Plan(TiledPlan):
    convert: str = "f32"
    mfma: int = 16
    xcds: int = 1
    b_cache: str = ""
    out_cache: str = ".wt"


# ---- backends/gfx950/lanes.py

def mfma_layout(size, parts, across, columns, bits):
    tiles = 2 if size == 16 and columns >= 32 * across else 1
    shape = [size, size, (512 if bits == 16 else 2048) // size]
    return gl.amd.AMDMFMALayout(4, shape, True, [parts, 1, across], tiles_per_warp=[1, 1, tiles])


class Slice(NamedTuple):
    base: tl.tensor
    offsets: tl.tensor
    inside: tl.tensor
    k: tl.tensor
    stride: tl.tensor


# ---- backends/gfx950/quantize_once.py

def quantize_schedule(problem, convert, shuffle = False, shuffle_codes = False):
    m, _, k = problem.shape
    row_stride, column_stride = problem.a_strides
    quantize, bits = quantize_tile, problem.activation_bits
    layout = {"transposed": row_stride < column_stride, "shuffle_codes": shuffle_codes, "shuffle_scales": shuffle}
    plan = as_constexpr(None, quantize=quantize, convert=convert, bits=bits, **layout)
    arguments = {"m": m, "row_stride": row_stride, "column_stride": column_stride, "K": k, "PLAN": plan, "num_warps": 4}
    launch = Launch(quantize_groups, (ceil_div(m, 32) * ceil_div(k, 256),), ("a", "a_codes", "a_scales"), arguments)
    codes = Scratch("a_codes", (ceil_div(m, 16) * 16 if shuffle_codes else m, k * bits // 8), torch.uint8)
    scales = Scratch("a_scales", shuffled_scales_shape(m, k) if shuffle else (m, k // 32), torch.uint8)
    return Schedule((launch,), (codes, scales))


# ---- backends/gfx950/dot_scaled.py

@triton.jit
def quantized_dot(x, codes, exponents, acc, PLAN: tl.constexpr):
    return tl.dot_scaled(x[0], x[1], "e2m1", codes, exponents, "e2m1", acc)


@triton.jit
def scaled_dot(x, codes, exponents, acc, PLAN: tl.constexpr):
    return quantized_dot(quantize_tile(x, PLAN.convert, PLAN.warps), codes, exponents, acc, PLAN)


@dataclass(frozen=True)
class DotScaledPlan(Gfx950Plan, PlainPlan):
    kernel = "dot_scaled"
    waves_per_eu: int = 0
    quantize_once: bool = False

    def options(self, problem):
        return super().options(problem) | {"matrix_instr_nonkdim": self.mfma, "waves_per_eu": self.waves_per_eu}

    def prepare(self, problem):
        if not self.quantize_once:
            plan = as_constexpr(self, a_bits=16, multiply=scaled_dot, fence=asm_fence)
            return self.schedule(plain_gemm, problem, ("a", "b", "scales", "scales"), PLAN=plan)
        plan = as_constexpr(self, a_bits=4, multiply=quantized_dot, fence=asm_fence)
        gemm = self.schedule(plain_gemm, problem, ("a_codes", "b", "scales", "a_scales"), PLAN=plan)
        return quantize_schedule(problem, self.convert).then(gemm)


def quantize_once_plan(m, n):
    shapes = ((128, 128, 256), (64, 128, 256), (32, 128, 512), (32, 64, 512))
    plans = [DotScaledPlan(block_m=m, block_n=n, block_k=k, waves_per_eu=2, quantize_once=True) for m, n, k in shapes]
    return next((plan for plan in plans if plan.tiles(m, n) >= 192 and plan.block_m < 2 * m), plans[-1])


def gfx950_plain_plan(problem):
    m, n, k = problem.shape
    plan, processors = DotScaledPlan(block_m=16, block_n=128, block_k=256, waves_per_eu=2), problem.gpu.processors
    if m > 64 and plan.tiles(m, n) > 2 * processors:
        return quantize_once_plan(m, n)
    return replace(plan, split_k=max(1, min(processors // plan.tiles(m, n), k // 512, 16)) if k > 4096 else 1)


# ---- backends/common/values.py

@triton.jit
def scale_values(exponents):
    bits = exponents.to(tl.uint32) << 23
    return tl.where((exponents == 0) | (exponents == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)


# ---- backends/common/rounding.py

@triton.jit
def round_tile(tile):
    x = tile.reshape(tile.numel // 32, 32)
    exponents = amax_exponents(amax_bits(x))[:, None]
    scaled = x.to(tl.float32) * ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) & 0x7F800000, 0x3F800000)
    shift = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    return (((scaled + shift) - shift) * scale_values(exponents)).to(tl.bfloat16).reshape(tile.shape)


@triton.jit(do_not_specialize=["rows"])
def round_rows(a, out, rows, row_stride, column_stride, K: tl.constexpr, PLAN: tl.constexpr):
    group, place = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    row, column = group // (K // 32), group % (K // 32) * 32 + place
    x = PLAN.round(tl.load(a + (row * row_stride + column * column_stride), row < rows))
    tl.store(out + (32 * group + place), x, row < rows)


def rounding_schedule(problem, dtype = torch.bfloat16):
    rows, k, rounding, terms = problem.m // problem.top_k, problem.k, round_tile, 1
    (row_stride, column_stride), plan = problem.a_strides, as_constexpr(None, round=rounding)
    arguments = {"rows": rows, "row_stride": row_stride, "column_stride": column_stride, "K": k, "PLAN": plan}
    launch = Launch(round_rows, (ceil_div(rows * k, 1024),), ("a", "a_rounded"), arguments)
    return Schedule((launch,), (Scratch("a_rounded", (terms, rows, k), dtype),))


# ---- runtime/compat.py

@functools.cache
def warn_once(name, public_route):
    warnings.warn(f"mxfp4-mm cannot find {name}, so {public_route}", stacklevel=2)


def active_driver():
    try:
        return driver._active
    except AttributeError:
        warn_once("triton.runtime:driver._active", "calls on the CPU look for a GPU's driver too")
    try:
        return driver.active
    except RuntimeError:
        return None


@tl.core.builtin
def batched_mfma_scaled(a, a_scales, A_FORMAT: tl.constexpr, b, b_scales, acc, _semantic = None):
    formats = pkgutil.resolve_name("triton._C.libtriton:ir.ScaleDotElemTypeTY")
    operands = a.handle, a_scales.handle, getattr(formats, A_FORMAT.value), b.handle, b_scales.handle, formats.E2M1
    return tl.tensor(_semantic.builder.create_dot_scaled(*operands, False, True, True, acc.handle), acc.type)


# ---- backends/gfx950/scaled.py

@gluon.constexpr_function
def a_codes_lds(row_bytes):
    return gl.SwizzledSharedLayout(16, max(1, 256 // row_bytes), min(16, row_bytes // 16), [1, 0])


@gluon.constexpr_function
def a_scales_lds(rows, groups):
    down, along = ([1 << bit for bit in range(size.bit_length() - 1)] for size in (rows, groups))
    low, high = [[0, group] for group in along[2:4] + along[:2]], [[0, group] for group in along[4:]]
    return gl.SharedLinearLayout(low + [[row, 0] for row in down] + high)


@gluon.jit
def round_to_mxfp4(loaded, PLAN: tl.constexpr):
    return quantize_tile(asm_fence(loaded[0]), PLAN.convert, PLAN.warps)


@gluon.jit
def share_scaled(rounded):
    codes, exponents = rounded
    SCALES: tl.constexpr = a_scales_lds(exponents.shape[0], exponents.shape[1])
    codes_lds = gl.allocate_shared_memory(gl.uint8, codes.shape, a_codes_lds(codes.shape[1]), codes)
    return codes_lds, gl.allocate_shared_memory(gl.uint8, exponents.shape, SCALES, exponents)


@gluon.jit
def read_scaled(shared, PARTS: tl.constexpr, MFMA: tl.constexpr):
    CODES: tl.constexpr = gl.DotOperandLayout(0, MFMA, 16)
    AS_FP4: tl.constexpr = gl.to_linear_layout(CODES, [PARTS, shared[1].shape[0], shared[1].shape[1] * 16 // PARTS])
    return read_parts(shared[0], PARTS, CODES), read_parts(shared[1], PARTS, scale_layout(AS_FP4, 0))


@gluon.jit
def multiply_scaled(a, codes, exponents, acc):
    FORMAT: tl.constexpr = "E2M1" if a[0].shape[2] == codes.shape[1] else "E4M3"
    return batched_mfma_scaled(a[0], a[1], FORMAT, codes, exponents, acc)


MXFP4 = {
    "b_type": gl.uint8,
    "round": round_to_mxfp4,
    "share": share_scaled,
    "read": read_scaled,
    "multiply": multiply_scaled,
}


# ---- backends/gfx950/shared_rows.py

class Sources(NamedTuple):
    a: tl.tuple
    scales: Slice
    codes: Slice
    rotation: tl.tuple


# ---- backends/gfx950/shared_rows_plan.py

def padded_width(block_n):
    return max(32, 1 << (block_n - 1).bit_length())


@dataclass(frozen=True)
class SharedRowsPlan(Gfx950Plan):
    kernel = "shared_rows"
    slice_k: int = 512
    paced: bool = False
    group_lanes: int = 1
    k_warps: int = 1
    interleave: bool = False
    rotate_once: bool = False

    @property
    def width(self):
        return padded_width(self.block_n)

    def options(self, problem):
        mode = MXFP4
        options = {"TRANSPOSED": problem.a_strides[0] < problem.a_strides[1], "waves_per_eu": max(2, self.warps // 4)}
        return options | NO_AGPRS | {"PLAN": with_parts(self, problem.activation_bits, **mode)}

    def prepare(self, problem):
        row_stride, column_stride = problem.a_strides
        vectors = column_stride == 1 and row_stride % 16 == 0 and problem.aligned
        return (self if vectors else with_least_a(self)).schedule(shared_rows_gemm, problem, ("a", "b", "scales"))


@functools.lru_cache(maxsize=1024)
def with_parts(plan, bits, **parts):
    sums = mfma_layout(plan.mfma, plan.k_warps, plan.warps // plan.k_warps, plan.width, bits)
    return as_constexpr(plan, bits=bits, sums=sums, **parts)


@functools.cache
def with_least_a(plan):
    return replace(plan, block_m=min(plan.block_m, 32), block_k=max(256, plan.slice_k))


@functools.cache
def shared_rows_plan(block_m, block_n, k, split_k = 1):
    width, slices = padded_width(block_n), ceil_div(k, 512 * split_k)
    warps = 8 if block_m * width * slices > 1024 else 4
    k_warps = min(4, max(1, 32 * warps // width))
    sums = block_m * width * k_warps // (64 * warps)
    each = (4 * block_m + width) // warps + block_m // k_warps
    most = max(1, min(8, (180 - sums) // each))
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


# ---- backends/gfx950/costs.py

CU_BYTES_PER_US = 46_000
DISPATCH_US = 0.0037
STORED_PER_US = 2.9e6
WEIGHT_BYTES = 17 / 32


def reduce_us(m, n, split_k):
    return 1.9 + split_k * m * n / 5e5 + DISPATCH_US * m * n / 256 if split_k > 1 else 0


@functools.lru_cache(maxsize=4096)
def best_fused_tile(m, n, k, processors):
    options = []
    for block_m in (16, 32, 64)[: 1 + (m > 16) + (m > 32)]:
        for split_k in (1, 2, 4, 8) if k > 2048 and block_m < 64 else (1,):
            down = ceil_div(m, block_m) * split_k
            rounds = ceil_div(down * ceil_div(n, 256), processors)
            block_n = 16 * ceil_div(n, 16 * (rounds * processors // down))
            loaded = (2 * min(m, block_m) + WEIGHT_BYTES * block_n) * ceil_div(k, 512 * split_k) * 512
            if block_m > 16 and k > split_k * (2048 if block_m == 32 else 512):
                loaded *= 1.3
            us = rounds * (0.7 + loaded / CU_BYTES_PER_US) + DISPATCH_US * min(down * n / block_n, processors)
            options.append((us + reduce_us(m, n, split_k), block_m, block_n, split_k))
    us, block_m, block_n, split_k = min(options)
    return us + m * n / STORED_PER_US, shared_rows_plan(block_m, block_n, k, split_k)


def fused_choice(problem):
    m, n, k = problem.shape
    return best_fused_tile(4 if m <= 4 else max(16, 1 << (m - 1).bit_length()), n, k, problem.gpu.processors)


# ---- backends/gfx950/plans.py

def leaderboard_heuristic(problem):
    m, n, _ = problem.shape
    if m > 256 and n > 256:
        return AiterPlan() if aiter_can_run(problem) else quantize_once_plan(m, n)
    return gfx950_plain_plan(problem) if GFX950_USE_PLAIN else fused_choice(problem)[1]


# ---- backends/portable/dot.py

@triton.jit
def weight_of(spread, scales):
    value = (spread & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126 * scales
    return (value.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode_tile(codes, exponents):
    N: tl.constexpr = exponents.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    even, odd = tl.split(codes.trans().reshape(N, GROUPS, 4, 2, 2).to(tl.uint32))
    low, high = tl.split(even | odd << 8)
    words = low | high << 16
    low = words << 2 & 0x01DC01DC | words << 8 & 0xFE23FE23
    high = words >> 6 & 0x01DC01DC | words & 0xFE23FE23
    pairs = tl.join(tl.join(low << 16, low), tl.join(high << 16, high))
    scales = scale_values(exponents)[:, :, None, None, None]
    return tl.join(weight_of(pairs << 4, scales), weight_of(pairs, scales)).reshape(N, 32 * GROUPS)


@triton.jit
def add_product(acc, x, weights, PLAN: tl.constexpr):
    return tl.dot(weights, x.trans(), acc.trans()).trans() if PLAN.weights_first else tl.dot(x, weights.trans(), acc)


@triton.jit
def decoded_dot(x, codes, exponents, acc, PLAN: tl.constexpr):
    weights = decode_tile(codes, exponents)
    return add_product(acc, x, weights, PLAN)


# ---- backends/portable/plans.py

@dataclass(frozen=True)
class PortablePlan(PlainPlan):
    kernel = "portable"
    xcds, b_cache, out_cache = 1, "", ""

    def prepare(self, problem):
        a, before = "a", Schedule(())
        if problem.activation_bits != 16:
            a, before, problem = "a_rounded", rounding_schedule(problem), problem._replace(strides=None)
        weights_first = self.block_m > 16 or problem.gpu.arch.startswith("gfx")
        plan = as_constexpr(self, a_bits=16, multiply=decoded_dot, fence=None, weights_first=weights_first)
        inputs = a, "b", "scales", "scales"
        return before.then(self.schedule(plain_gemm, problem, inputs, PLAN=plan))


def tallest_tile(problem):
    if problem.gpu.arch.startswith("sm7"):
        return 32
    has_terms = problem.dtype == torch.float16 and problem.activation_bits == 16
    return 128 >> problem.gpu.arch.startswith("gfx1") >> has_terms


def portable_heuristic(problem):
    m, n, k = problem.shape
    block_m = min(max(16, 1 << (m - 1).bit_length()), tallest_tile(problem))
    block_k = 256 if problem.gpu.arch.startswith("gfx9") and block_m <= 32 else 128
    warps = 8 if problem.gpu.arch.startswith("gfx1") and block_m > 16 else 4
    stages = 2 if problem.gpu.arch.startswith("gfx") else 3
    plan = PortablePlan(block_m=block_m, block_n=64, block_k=block_k, warps=warps, stages=stages)
    workgroups = (8 if block_m <= 32 else 2) * problem.gpu.processors
    return replace(plan, split_k=max(1, min(workgroups // plan.tiles(m, n), k // 512, 8)))


# ---- formats/validate.py

CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def check_dtype(name, tensor, dtypes):
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def check_tensor(name, tensor, dtypes, shape, device):
    check_dtype(name, tensor, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the same device as the other tensors, {device}, but is on {tensor.device}")


def check_shuffled(names, codes, scales, n, k, device):
    check_tensor(names[0], codes, CODE_DTYPES, shuffled_codes_shape(n, k), device)
    check_tensor(names[1], scales, SCALE_DTYPES, shuffled_scales_shape(n, k), device)
    for name, tensor in ((names[0], codes), (names[1], scales)):
        if not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise ValueError(f"{name} must be contiguous and 16-byte aligned: copy it once, outside the call")


# ---- runtime/device.py

def describe_gpu(device, active):
    on_gpu = device.type == "cuda"
    if not on_gpu and device.type != "cpu":
        raise ValueError(f"the tensors must be on a CUDA or ROCm GPU or on the CPU, not on '{device}'")
    if not on_gpu and (active is None or active.get_active_torch_device().type != "cpu"):
        return Gpu("cpu", 1)
    with torch.cuda.device(device if on_gpu else -1):
        target = driver.active.get_current_target()
        properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
    count = properties["multiprocessor_count"]
    if target.backend != "cuda":
        return Gpu(target.arch, count)
    rate = properties["mem_clock_rate"] * properties["mem_bus_width"] / 4 / properties["sm_clock_rate"]
    return Gpu(f"sm{target.arch}", count, False, properties["max_shared_mem"], rate / count)


# ---- runtime/limits.py

MAX_BYTES = 2**31 - 1


def check_weight_size(n, k):
    if (size := ceil_div(n, 16) * 8 * k) > MAX_BYTES:
        raise ValueError(f"the packed weight has {size} bytes, and the limit is 2^31 - 1: split it along N")


def rows_fit(problem):
    return 2 * problem.m * max(problem.n, problem.k) <= MAX_BYTES


def view_fits(problem):
    row_stride, column_stride = problem.a_strides
    return 2 * ((problem.m - 1) * row_stride + (problem.k - 1) * column_stride + 1) <= MAX_BYTES


def scratch_fits(schedule):
    return all([math.prod(shape) * dtype.itemsize <= MAX_BYTES for _, shape, dtype in schedule.scratch])


def first_half(m, n, k):
    if m <= 8:
        raise ValueError(f"with N = {n} and K = {k}, even 8 rows need a tensor of over 2 GiB")
    unit = 256 if m > 512 else 8
    return ceil_div(m, 2 * unit) * unit


# ==================== aiter's fallback ====================


# ---- backends/gfx950/aiter.py
# AMD's assembly GEMM from aiter, for large shapes on gfx950. aiter is optional.

@functools.cache
def aiter_gemm():
    """aiter.gemm_a4w4, or None. PyPI has an unrelated package of the same name, which lacks it."""
    if importlib.util.find_spec("aiter") is None:
        return None
    try:
        import aiter
    except Exception as error:  # Importing it runs a compiler, which can fail in any way.
        warnings.warn(f"aiter failed to import, so large shapes will run in Triton: {error!r}", stacklevel=2)
        return None
    return getattr(aiter, "gemm_a4w4", None)


def aiter_is_safe(m, n, k):
    """It multiplies by the scales' padding, and stores whole tiles, up to 512 wide, past the end of a row."""
    return k % 256 == 0 and n % 512 == 0


def aiter_can_run(problem):
    """It writes only bf16, and takes no [N] bias."""
    plain = problem.dtype == torch.bfloat16 and not problem.has_bias
    return problem.gpu.has_aiter and plain and aiter_is_safe(*problem.shape)


@dataclass(frozen=True)
class AiterPlan(Plan):
    """Our quantizer, as aiter's turns NaN into a number, then aiter's GEMM. A bias or fp16 takes our GEMM."""

    kernel = "aiter"

    def prepare(self, problem):
        m, n, k = problem.shape
        if not aiter_is_safe(m, n, k):
            raise ValueError(f"aiter's GEMM is not safe for N, K = {n}, {k}: it needs N % 512 == 0 and K % 256 == 0")
        multiply = aiter_gemm()
        if multiply is None:
            raise RuntimeError("the aiter plan needs AMD's aiter (github.com/ROCm/aiter), which is not installed")
        fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

        def run(a_codes, a_scales, b, scales):
            # aiter reads N and the strides from the shapes.
            b, scales = b.view(fp4).view(n, k // 2), scales.view(e8m0).view(-1, k // 32)
            return multiply(a_codes.view(fp4), b, a_scales.view(e8m0), scales, dtype=torch.bfloat16, bpreshuffle=True)

        call = TorchCall(run, ("a_codes", "a_scales", "b", "scales"))
        return quantize_schedule(problem, "f32", shuffle=True).then(Schedule((call,)))


# ==================== The launch ====================


# ---- upload.py
# How custom_kernel chooses a plan and launches it. The package's own dispatcher takes less host time.

PLANS = {plan.kernel: plan for plan in (SharedRowsPlan, DotScaledPlan, AiterPlan)}
BROKEN = set()  # Plans that failed to compile, which takes seconds to learn again.
LAUNCHING = threading.Lock()  # Triton marks a kernel as loaded before it is.


def check_task_input(data):
    """The leaderboard's tuple. B gives the shape and is never read, so it may be on any device."""
    if not isinstance(data, tuple | list):
        raise TypeError(f"data must be the tuple (A, B, B_q, B_shuffle, B_scale_sh), got {type(data).__name__}")
    if len(data) != 5:
        raise ValueError(f"data must be a tuple of length 5, (A, B, B_q, B_shuffle, B_scale_sh), got {len(data)} items")
    a, b, b_q, b_shuffle, b_scale_sh = data
    for name, matrix in (("A", a), ("B", b)):
        check_dtype(name, matrix, (torch.bfloat16,))
        if matrix.ndim != 2:
            raise ValueError(f"{name} must have 2 dimensions, got shape {list(matrix.shape)}")
    n, k = b.shape
    if a.shape[1] != k:
        raise ValueError(f"A and B must have the same K, got shapes {list(a.shape)} and {list(b.shape)}")
    if n % 16 or k % 64:
        raise ValueError(f"N must be a multiple of 16 and K of 64, got B of shape [N, K] = [{n}, {k}]")
    check_shuffled(("B_shuffle", "B_scale_sh"), b_shuffle, b_scale_sh, n, k, a.device)
    check_tensor("B_q", b_q, CODE_DTYPES, (n, k // 2), a.device)


def gemm_for(device):
    return gemm_on(device, active_driver())


@functools.cache
def gemm_on(device, active):
    """This file's GEMM on gfx950 and the CPU. Any other GPU is better served by the package, if it is installed."""
    gpu = describe_gpu(device, active)
    if gpu.arch == "gfx950" and device.type == "cuda":
        gpu = gpu._replace(has_aiter=aiter_gemm() is not None)
    if gpu.arch not in ("gfx950", "cpu"):
        try:
            return importlib.import_module("mxfp4_mm.handoff").shuffled_gemm
        except ImportError as error:
            advice = f"Install mxfp4-mm, which has tuned kernels for Hopper ({error})"
            message = f"this file has no tuned kernel for {gpu.arch}, so a portable one runs. {advice}"
            warnings.warn(message, stacklevel=2)
    return functools.partial(own_gemm, gpu)


def choose_plan(problem):
    if problem.gpu.arch != "gfx950":
        return TorchPlan() if problem.gpu.arch == "cpu" else portable_heuristic(problem)
    entry = dict(GFX950.get(problem.shape, {}))
    plan = PLANS[entry.pop("kernel")](**entry) if entry else leaderboard_heuristic(problem)
    return gfx950_plain_plan(problem) if plan in BROKEN else plan


@functools.lru_cache(maxsize=1024)
def planned(problem):
    check_weight_size(problem.n, problem.k)
    plan = choose_plan(problem)
    return plan, plan.prepare(problem)


def run_schedule(schedule, problem, tensors):
    a = tensors["a"]
    tensors["out"] = result = torch.empty(problem.m, problem.n, dtype=a.dtype, device=a.device)
    tensors |= {name: torch.empty(shape, dtype=dtype, device=a.device) for name, shape, dtype in schedule.scratch}
    with LAUNCHING, torch.cuda.device(a.get_device()):
        for step in schedule.steps:
            operands = [tensors[name] for name in step.tensors]
            if isinstance(step, Launch):
                step.kernel[step.grid](*operands, enable_fp_fusion=True, **step.arguments)
            elif (returned := step.function(*operands)) is not None:
                result = returned
    return result


def own_gemm(gpu, a, b, scales, n):
    m, k = a.shape
    if not (m and n and k):
        return a.new_zeros(m, n)
    strides = a.stride() if m > 1 else (k, a.stride(1))  # A lone row's stride may not fit in 32 bits.
    problem = Problem(m, n, k, gpu, strides=strides, aligned=a.data_ptr() % 16 == 0)
    plan, schedule = planned(problem)
    if not (rows_fit(problem) and scratch_fits(schedule)):
        return torch.cat([own_gemm(gpu, rows, b, scales, n) for rows in a.split(first_half(m, n, k))])
    if not view_fits(problem):
        return own_gemm(gpu, a.contiguous(), b, scales, n)
    tensors = {"a": a, "b": b.view(torch.uint8), "scales": scales.view(torch.uint8), "bias": None}
    try:
        return run_schedule(schedule, problem, tensors)
    except (OSError, torch.OutOfMemoryError):  # No other plan mends these.
        raise
    except Exception as error:
        if gpu.arch != "gfx950" or (plain := gfx950_plain_plan(problem)) == plan:
            raise
        result = run_schedule(plain.prepare(problem), problem, tensors)
        warnings.warn(f"the plan '{plan}' failed to compile, so '{plain}' runs: {error!r}", stacklevel=2)
        BROKEN.add(plan)
        planned.cache_clear()
        return result
