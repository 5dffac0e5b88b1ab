"""The parts that each activation mode plugs into the shared_rows kernel."""

import triton.language as tl
from triton.experimental import gluon

from mxfp4_mm.backends.gfx950.convert import quantize_tile
from mxfp4_mm.backends.gfx950.fence import asm_fence, memory_fence
from mxfp4_mm.backends.gfx950.mxfp8 import quantize_tile_8
from mxfp4_mm.backends.gfx950.scaled import MXFP4
from mxfp4_mm.backends.gfx950.widened import WIDENED


@gluon.jit
def round_to_mxfp8(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    return quantize_tile_8(asm_fence(loaded[0]), "f32", PLAN.warps)


@gluon.jit
def already_rounded(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    memory_fence("")
    return loaded


MODES = {4: MXFP4, 8: MXFP4 | {"round": round_to_mxfp8}, 16: WIDENED}
QUANTIZED = MXFP4 | {"round": already_rounded}  # for an A that an earlier launch has quantized
QUANTIZERS = {4: quantize_tile, 8: quantize_tile_8}
