"""The parts that each activation mode plugs into the shared_rows kernel."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon

from mxfp4_mm.backends.gfx950.convert import quantize_tile
from mxfp4_mm.backends.gfx950.fence import asm_fence, memory_fence
from mxfp4_mm.backends.gfx950.mxfp8 import quantize_tile_8
from mxfp4_mm.backends.gfx950.rotation import rotate_tile
from mxfp4_mm.backends.gfx950.scaled import MXFP4
from mxfp4_mm.backends.gfx950.widened import WIDENED


@gluon.jit
def round_to_mxfp8(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    return quantize_tile_8(asm_fence(loaded[0]), "f32", PLAN.warps)


@gluon.jit
def already_rounded(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    memory_fence("")
    return loaded


@gluon.jit
def rotate_then_round(loaded: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    """The rotation's terms follow A's floats."""
    return PLAN.round_rotated((rotate_tile(asm_fence(loaded[0]), loaded[1:]),), PLAN)


MODES = {4: MXFP4, 8: MXFP4 | {"round": round_to_mxfp8}, 16: WIDENED}
QUANTIZED = MXFP4 | {"round": already_rounded}  # for an A that an earlier launch has quantized
QUANTIZERS = {4: quantize_tile, 8: quantize_tile_8}


def rows_mode(bits: int, is_quantized: bool, rotation: int) -> dict[str, Any]:
    """For an A that is quantized, or else is still to be multiplied by a rotation of this size, or of none."""
    parts = QUANTIZED if is_quantized else MODES[bits]
    if rotation and not is_quantized:
        return parts | {"round": rotate_then_round, "round_rotated": parts["round"], "rotation": rotation}
    return parts | {"rotation": 0}
