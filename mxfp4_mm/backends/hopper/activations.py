"""Turns A into what wgmma reads. A warp takes PROMOTION_K elements of a row, and a thread 16 of them, in pairs.

| Bits | Elements | Under one factor for each span of a row between promotions |
| 4    | E5M2     | the MXFP4 values, exactly. The factor is NaN if their scales span more than E5M2 holds. |
| 8    | E4M3     | rounded, with the least factor that does not saturate |
| 16   | as given | |

The order within a group is the one in which the weights are decoded.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.common.shuffle import code_offset, scale_offset
from mxfp4_mm.backends.hopper.geometry import COUNTERS_BYTES, PROMOTION_K
from mxfp4_mm.backends.hopper.ptx import (
    as_bits,
    as_float,
    await_kernel_before,
    barrier_sync,
    compute,
    divide,
    from_lane,
    from_lane_xor,
    let_next_kernel_start,
    load_global,
    load_shared,
    permute_bytes,
    prefetch_line,
    reduce_warp,
    reserve_shared,
    special_register,
    store_words,
    warp_index,
)
from mxfp4_mm.backends.hopper.schedule import parts_of
from mxfp4_mm.backends.hopper.values import (
    BOTH_EXPONENTS,
    halves_on_grid,
    pair_amax,
    pair_product,
    paired_as_spread,
    round_to_odd,
    scale_exponent,
    widen_pair,
)

NAN_BITS = gl.constexpr(0x7FC00000)
INFINITE_BF16 = gl.constexpr(0x7F80)
# An E2M1 value times 2^s is exact in E5M2 for s from -15 to 13.
LEAST_SHIFT, GREATEST_SHIFT = gl.constexpr(-15), gl.constexpr(13)
# Between these exponent fields, a factor times an FP8 sum neither loses a bit nor overflows in float32.
LEAST_FACTOR, GREATEST_FACTOR = gl.constexpr(10), gl.constexpr(200)
QUANTIZE_WARPS = gl.constexpr(16)  # The GEMM may start only after every block has, so they are few.
# Mostly unused. An SM that is set up for little shared memory takes no block of the GEMM until it is idle.
QUANTIZE_SHARED_BYTES = gl.constexpr(20 * 1024)


@gluon.jit
def load_pairs(source: tl.tuple, row: tl.tensor, start: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Zeros where not `inside`. A column stride of None stands for contiguous rows that are 16-byte aligned."""
    a, row_stride, column_stride = source
    pairs: tl.tuple = ()
    if column_stride is None:
        for i in gl.static_range(0, 2 * COUNT, 8):
            pairs += load_global(a + (row * row_stride + start) + i, inside, 4)
    else:
        a = a.to(gl.pointer_type(gl.uint16)) + (row * row_stride + start * column_stride)
        for i in gl.static_range(0, 2 * COUNT, 2):
            low, high = gl.load(a + i * column_stride, inside, 0), gl.load(a + (i + 1) * column_stride, inside, 0)
            pairs += (low.to(gl.int32) | high.to(gl.int32) << 16,)
    return pairs


@gluon.jit
def as_bf16_pair(pair: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    if IS_HALF:
        low, high = widen_pair(pair, True)
        pair = permute_bytes(round_to_odd(low), round_to_odd(high), 0x7632)
    return pair


@gluon.jit
def amax_of(pairs: tl.tuple) -> tl.tensor:
    """The bits of the largest magnitude among bf16 pairs, or of a NaN."""
    for _ in gl.static_range(3 if len(pairs) == 8 else 4):
        larger: tl.tuple = ()
        for i in gl.static_range(0, len(pairs), 2):
            larger += (pair_amax(pairs[i], pairs[i + 1]),)
        pairs = larger
    return gl.maximum(pairs[0] >> 16 & 0x7FFF, pairs[0] & 0x7FFF)


@gluon.jit
def e4m3_pair(pair: tl.tensor, exponent: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    low, high = widen_pair(pair, IS_HALF)
    inverse = as_float(254 - exponent << 23)
    code: tl.constexpr = "{.reg .b16 x; cvt.rn.satfinite.e4m3x2.f32 x, $2, $1; cvt.u32.u16 $0, x;}"
    return compute(code, (as_bits(low * inverse), as_bits(high * inverse)))


@gluon.jit
def e5m2_pair(pair: tl.tensor, exponent: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The MXFP4 elements times 2^shift, in bytes 1 and 3. The product has E5M2's exponent field, subnormals too."""
    small = pair_product(halves_on_grid(pair, exponent), (shift + 16) * BOTH_EXPONENTS)
    return small << 3 | small & -0x7FFF8000


@gluon.jit
def largest_of_warpgroup(largest: tl.tensor, shared: tl.tensor) -> tl.tensor:
    warp = special_register("%tid.x") >> 5
    if special_register("%laneid") == 0:
        store_words(shared + 4 * warp, (largest,))
    barrier_sync(0, 32 * QUANTIZE_WARPS)
    four = load_shared(shared + 4 * (warp & -4), 4)
    return gl.maximum(gl.maximum(four[0], four[1]), gl.maximum(four[2], four[3]))


@gluon.jit
def fp8_words(
    pairs: tl.tuple, shared: tl.tensor, BITS: tl.constexpr, IS_HALF: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Four words of four elements, and the bits of the factor: the warp's or, given shared memory, four warps'."""
    narrow = [as_bf16_pair(pair, IS_HALF) for pair in pairs]
    amax = amax_of(narrow)
    largest = reduce_warp(amax, "max.s32")
    if shared is not None:
        largest = largest_of_warpgroup(largest, shared)
    factor = scale_exponent(largest, BITS) - (GREATEST_SHIFT if BITS == 4 else 0)
    fits = (factor >= LEAST_FACTOR) & (factor <= GREATEST_FACTOR)
    if BITS == 4:
        amax = gl.maximum(amax, from_lane_xor(amax, 4))
        exponent = scale_exponent(amax, 4)
        least = reduce_warp(gl.where(amax == 0, 255, exponent), "min.s32")
        fits &= least - factor >= LEAST_SHIFT
        # Factors of 1 are quicker to apply. They are for values that stay clear of E5M2's subnormals.
        plain = (factor <= 127) & (least - 127 >= LEAST_SHIFT + 2)
        factor, fits = gl.where(plain, 127, factor), fits | plain
        shift = gl.maximum(exponent - factor, LEAST_SHIFT)
        converted = [e5m2_pair(pair, exponent, shift) for pair in narrow]
    else:
        converted = [e4m3_pair(pair, factor, IS_HALF) for pair in pairs]
    words: tl.tuple = ()
    for i in gl.static_range(0, 8, 2):
        words += (permute_bytes(converted[i], converted[i + 1], 0x7531 if BITS == 4 else 0x5410),)
    return words, gl.where(fits, factor << 23, gl.where(largest == 0, 0, NAN_BITS))


@gluon.jit
def lane_start(lane: tl.tensor, stage_k: tl.tensor) -> tl.tensor:
    """Where a lane's 16 elements start. A quad has the same part of the runs that a quad of the GEMM decodes."""
    return 16 * gl.where(stage_k == 64, lane, (lane & -8) + (lane & 3) * 2 + (lane >> 2 & 1))


@gluon.jit
def transpose_in_quad(words: tl.tuple) -> tl.tuple:
    """Word j of lane q becomes word q of lane j."""
    for mask in gl.static_range(1, 3):
        upper = special_register("%laneid") & mask != 0
        other = [from_lane_xor(gl.where(upper, words[i], words[i + 1]), mask) for i in (0, 2)]
        words = (
            gl.where(upper, other[0], words[0]),
            gl.where(upper, other[1], words[2]),
            gl.where(upper, words[1], other[0]),
            gl.where(upper, words[3], other[1]),
        )
    return words


@gluon.jit
def prepare_pairs(pairs: tl.tuple, shared: tl.tensor, BITS: tl.constexpr, IS_HALF: tl.constexpr) -> tl.tuple:
    """The chunks of 16 bytes that this lane stores, and the factor. A chunk has a word of each lane of a quad."""
    if BITS != 16:
        words, factor = fp8_words(pairs, shared, BITS, IS_HALF)
        chunks: tl.tuple = (transpose_in_quad(words),)
    else:
        words, factor = pairs if IS_HALF else paired_as_spread(pairs), gl.to_tensor(0)
        chunks = [transpose_in_quad((words[c], words[c + 2], words[c + 4], words[c + 6])) for c in (0, 1)]
    return chunks, factor


@gluon.jit
def store_prepared(
    prepared: tl.tuple, first: tl.tensor, row: tl.tensor, start: tl.tensor, stages: tl.tuple, promotes: tl.tensor
) -> None:
    """Write the elements from `start` on. The rows of stage 0 are at `first`, in global or in shared memory."""
    chunks, factor = prepared
    row_shift, factor_bytes, stage_pitch = stages  # A stage has 2^row_shift bytes of a row.
    byte = start * len(chunks)
    first += (byte >> row_shift) * stage_pitch
    byte -= byte >> row_shift << row_shift
    line = ((row & -8) << row_shift) + (byte & -128) * 8 + (row & 7) * 128
    for c in gl.static_range(len(chunks)):
        store_words(first + (line + (((byte >> 4) + c ^ row) & 7) * 16), chunks[c])
    if len(chunks) == 1 and (byte == 0) & promotes:
        store_words(first + (4 * row - factor_bytes), (factor,))


@gluon.jit
def prefetch_weights(weights: tl.tuple, line: tl.tensor, n: tl.tensor, k: tl.tensor, splitting: tl.tuple) -> None:
    """One of the GEMM's first lines, into L2. 256 of K of 32 rows are 32 lines, and each part of K starts anew."""
    b, scales = weights
    splits, part = splitting
    rest, split = divide(line >> 5, splits)
    step, rows = divide(rest, parts_of(n, 32))
    row, start = rows * 32 + (line & 16), split * part + step * 256 & -256
    if (row < n) & (start + (line & 15) * 16 < k):
        prefetch_line(b + code_offset(row, start >> 1, k) + (line & 15) * 128)
        if line & 30 == 0:
            prefetch_line(scales + scale_offset(row, start >> 5, k) + (line & 1) * 128)


@gluon.jit
def sorted_places(pair_places: tl.tensor, row: tl.tensor, m: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Lane i gets the row's ith place among the experts' tiles, or -1."""
    await_kernel_before()
    lane = special_register("%laneid")
    return gl.load(pair_places + (row * top_k + lane), (row < m) & (lane < top_k), -1)


SIZES = ["m", "n", "k", "top_k", "block_m", "row_shift", "splits", "part", "run", "row_stride", "column_stride"]


@gluon.jit(do_not_specialize=SIZES)
def hopper_quantize(
    a: tl.tensor,
    a_tiles: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    pair_places: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    top_k: tl.tensor,
    block_m: tl.tensor,
    row_shift: tl.tensor,
    splits: tl.tensor,
    part: tl.tensor,
    run: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BITS: tl.constexpr,
    SHARERS: tl.constexpr,
    FOLLOWS_SORT: tl.constexpr,
) -> None:
    """Writes every stage of A for every tile of rows. SHARERS warps, 1 or 4, have one factor.

    For experts, a row goes to each of its `top_k` places. DRAM idles until the GEMM starts, so further blocks prefetch.
    """
    if not FOLLOWS_SORT:
        let_next_kernel_start()
    shared, lane = reserve_shared(QUANTIZE_SHARED_BYTES), special_register("%laneid")
    warp, spans = gl.program_id(0) * QUANTIZE_WARPS + warp_index(), parts_of(k, SHARERS * PROMOTION_K) * SHARERS
    first_spare = m * spans + QUANTIZE_WARPS - 1 & -QUANTIZE_WARPS
    if warp >= first_spare:
        prefetch_weights((b, scales), (warp - first_spare) * 32 + lane, n, k, (splits, part))
    else:
        row, span = divide(warp, spans)
        stage_shift, factor_bytes = (row_shift - 1, 0) if BITS == 16 else (row_shift, 4 * block_m + 127 & -128)
        start = span * PROMOTION_K + lane_start(lane, 1 << stage_shift if BITS == 16 else 128)
        if pair_places is not None and not FOLLOWS_SORT:
            places = sorted_places(pair_places, row, m, top_k)
        pairs = load_pairs((a, row_stride, column_stride), row, start, (row < m) & (start < k), 8)
        prepared = prepare_pairs(pairs, shared if SHARERS > 1 else None, BITS, a.dtype.element_ty == gl.float16)
        if FOLLOWS_SORT:
            places = sorted_places(pair_places, row, m, top_k)
        start = span * PROMOTION_K + 16 * lane
        steps, pitch = (k - 1 >> stage_shift) + 1, factor_bytes + (block_m << row_shift)
        # Each factor is a write to L2 of its own, so only the last stage of each run, and of K, gets the factor.
        promotes = ((start >> stage_shift) + 1 & run - 1 == 0) | (start >> stage_shift == steps - 1)
        for slot in range(1 if pair_places is None else top_k):
            place = gl.where(row < m, row, -1) if pair_places is None else from_lane(places, slot)
            if FOLLOWS_SORT:  # No sooner, as the GEMM takes the sort as done, and floods DRAM.
                let_next_kernel_start()
            if (place >= 0) & (start >> stage_shift < steps):
                tile, tile_row = divide(place, block_m)
                first = a_tiles + (COUNTERS_BYTES + tile * steps * pitch + factor_bytes)
                store_prepared(prepared, first, tile_row, start, (row_shift, factor_bytes, pitch), promotes)
        if warp == 0:
            for i in gl.static_range(0, COUNTERS_BYTES, 512):
                store_words(a_tiles + (i + 16 * lane), (gl.to_tensor(0),) * 4)
