"""The warpgroups that multiply: for each tile, the main loop and then an epilogue."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.epilogue import write_tile
from mxfp4_mm.backends.hopper.mainloop import multiply_tile
from mxfp4_mm.backends.hopper.pipeline import Reader
from mxfp4_mm.backends.hopper.prepare import prepare_resident
from mxfp4_mm.backends.hopper.results import load_bias
from mxfp4_mm.backends.hopper.scheduler import (
    Tile,
    advance,
    current_tile,
    has_tile,
    next_turn,
    own_share,
    start_scheduler,
)
from mxfp4_mm.backends.hopper.split_epilogue import write_split_tile
from mxfp4_mm.backends.hopper.stream_k import add_partials, leave_partials
from mxfp4_mm.backends.hopper.work import Place, Work, rows_in_tile
from mxfp4_mm.backends.nvidia.ptx import opaque, special_register


@gluon.jit
def own_place(tile: Tile, rows: tl.tensor, warp: tl.tensor, lane: tl.tensor, config: tl.constexpr) -> Place:
    if config.interleave > 1:
        place = Place(tile.row, rows, tile.n0, tile.expert, warp >> 2, warp, lane)
    else:
        place = Place(tile.row, rows, tile.n0 + (warp >> 2) * 64, tile.expert, gl.to_tensor(0), warp, lane)
    return place


@gluon.jit
def consume(shared: tl.tensor, warp: tl.tensor, work: Work, config: tl.constexpr) -> None:
    lane = special_register("%laneid")
    reader, resident_row = Reader(gl.to_tensor(0), gl.to_tensor(0)), gl.to_tensor(-1)
    scheduler = start_scheduler(work, config)
    while has_tile(scheduler):
        tile, steps = current_tile(scheduler, work, config)
        rows = rows_in_tile(work, tile.row, lane, config)
        if config.source == "resident" and tile.row != resident_row:
            prepare_resident(shared, tile.row, rows, warp, work, config)
            resident_row = tile.row
        place = own_place(tile, rows, warp, lane, config)
        bias = load_bias(place, work, config)
        product, reader = multiply_tile(shared, reader, steps, place, work, config)
        if config.splits:
            write_split_tile(shared, product, bias, place, work, config)
        else:
            # The compilers would work out every address ahead of the loop over tiles, and then spill them.
            place = Place(tile.row, rows, place.n0, tile.expert, place.part, warp, opaque(lane, scheduler.turn))
            if config.scheduling == "stream_k" and steps.stop * config.stage_k < work.k:
                leave_partials(product, place, work, config)
            else:
                if config.scheduling == "stream_k" and steps.first > 0:
                    share = own_share(scheduler.tiles, work, config)
                    product = add_partials(shared, product, reader, share, place, work, config)
                write_tile(shared, product, bias, place, work, config)
        scheduler = advance(scheduler, next_turn(scheduler, shared, True, config))
