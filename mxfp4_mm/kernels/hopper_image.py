"""Quantizes A into the image that `wgmma` reads from shared memory: in place, or through a kernel of its own.

The image of a tile of rows is a run of pages. A page holds 64 of K for every row, in the 128-byte swizzle. With two
teams, a page has twice the rows: those of an even step of 128, then those of the odd step after it.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from mxfp4_mm.kernels.hopper_ring import ring_address
from mxfp4_mm.kernels.hopper_tiles import keep_loads_above, let_next_kernel_start, quad_indices, thread_indices
from mxfp4_mm.kernels.hopper_values import quantize_pairs
from mxfp4_mm.schedule import Launch, Problem, Schedule

IMAGE_ROWS = gl.constexpr(16)  # of a block of the quantize kernel
WARM_STEPS = gl.constexpr(4)  # of 128, that it prefetches of each split's weights
WARM_PIECES = 1056  # of 2 KB. More than about 2 MB in flight delays the quantize kernel itself.


@gluon.jit
def word_indices(ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Indices of [ROWS, 4, 32] with 16 consecutive bytes a lane."""
    return quad_indices(ROWS, 32, gl.BlockedLayout([1, 1, 8], [2, 4, 4], [gl.num_warps(), 1, 1], [2, 1, 0]))


@gluon.jit
def image_offsets(pairs: tl.tensor, first_row: tl.tensor, page_rows: tl.tensor) -> tl.tensor:
    """Where [rows, 4, 16] pairs go in their two pages, in words. `first_row` is a multiple of 8."""
    LAYOUT: tl.constexpr = pairs.type.layout
    row, group, pair = quad_indices(pairs.shape[0], 16, LAYOUT)
    return ((pair // 8 * page_rows + first_row + row) * 8 + (pair ^ row) % 8) * 4 + group


@gluon.jit
def quantize_into_ring(
    a: tl.tensor,
    rows_left: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Fill every stage's A, for two teams and steps of 256. What lies outside A is zero."""
    ROWS: tl.constexpr = 2 * RING.block_m
    row, group, place = word_indices(ROWS)
    group += start * 8 + row // RING.block_m * 4
    row %= RING.block_m
    a += row * row_stride + (group * 32 + place) * column_stride
    tiles = ()
    for stage in gl.static_range(RING.stages):
        inside = (row < rows_left) & (group < K // 32 - 8 * stage)
        tiles = tiles + (gl.load(a + stage * 256 * column_stride, inside, 0),)  # type: ignore[assignment]  # noqa: RUF005
    keep_loads_above()
    for stage in gl.static_range(RING.stages):
        pairs = quantize_pairs(tiles[stage])
        to = ring_address(stage * RING.a_bytes + 4 * image_offsets(pairs, 0, ROWS))
        gl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [to, pairs], gl.int32, False, 1)
    fence_async_shared()
    gl.inline_asm_elementwise("bar.sync 15, $1;", "=r,r", [32 * gl.num_warps()], gl.int32, False, 1)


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
) -> None:
    """One step of IMAGE_ROWS rows. The GEMM's tile comes as arguments, so that one variant serves them all."""
    let_next_kernel_start()
    STEPS: tl.constexpr = (K + 255) // 256 * 2
    block_m, tile, step = gl.num_programs(1) * IMAGE_ROWS, gl.program_id(0) // STEPS, gl.program_id(0) % STEPS
    row, group, place = word_indices(IMAGE_ROWS)
    row += tile * block_m + gl.program_id(1) * IMAGE_ROWS
    group += step * 4
    x = gl.load(a + (row * row_stride + (group * 32 + place) * column_stride), (row < m) & (group < K // 32), 0)
    keep_loads_above()
    warm_weights(b, scales, pieces, split_steps, N, K)

    whole_lines: tl.constexpr = gl.BlockedLayout([1, 4, 1], [2, 1, 16], [gl.num_warps(), 1, 1], [1, 2, 0])
    pairs = gl.convert_layout(quantize_pairs(x), whole_lines)
    team = step & team_bits
    offsets = image_offsets(pairs, team * block_m + gl.program_id(1) * IMAGE_ROWS, block_m << team_bits)
    gl.store(image + (gl.program_id(0) - team) * block_m * 64 + offsets, pairs)


def image_schedule(problem: Problem, block_m: int, teams: int, splits: int, steps: int) -> Schedule:
    """The launch that writes the scratch "image", for a GEMM in `splits` parts of `steps` steps."""
    m, n, k, _, (row_stride, column_stride), _ = problem
    count = triton.cdiv(m, block_m) * triton.cdiv(k, 256) * 2
    arguments = {
        "m": m,
        "row_stride": row_stride,
        "column_stride": column_stride,
        "team_bits": teams - 1,
        "pieces": min(triton.cdiv(n, 32) * WARM_STEPS.value * splits, WARM_PIECES),
        "split_steps": steps * teams,
        "N": n,
        "K": k,
    }
    launch = Launch(hopper_quantize, (count, block_m // IMAGE_ROWS.value), ("a", "b", "scales", "image"), arguments)
    return Schedule((launch,), {"image": ((count, block_m, 64), torch.int32)})
