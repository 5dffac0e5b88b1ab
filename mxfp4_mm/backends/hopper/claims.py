"""The experts' blocks claim their tiles from a counter, as tiles differ in height and SMs in their share of DRAM.

A claim is a tile's index, less the number of blocks: each block's first tile is the one of its own index.
"""

import triton.language as tl
from triton.experimental import gluon

from mxfp4_mm.backends.hopper.geometry import CLAIM_SLOTS, PRODUCER_BARRIER
from mxfp4_mm.backends.hopper.ptx import barrier_sync, count_up, from_lane, load_shared, special_register, store_words


@gluon.jit
def claim_slot(shared: tl.tensor, done: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return shared + TILE.claimed + 4 * (done & CLAIM_SLOTS - 1)


@gluon.jit
def claim_tile(counter: tl.tensor) -> tl.tensor:
    return count_up(counter, special_register("%tid.x") & 127)


@gluon.jit
def share_claim(shared: tl.tensor, claim: tl.tensor, done: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From the producer's first thread to the others, before the last stage of the present tile is filled."""
    if special_register("%tid.x") & 127 == 0:
        store_words(claim_slot(shared, done, TILE), (claim,))
    barrier_sync(PRODUCER_BARRIER, 128)
    return load_shared(claim_slot(shared, done, TILE), 1)[0]


@gluon.jit
def read_claim(shared: tl.tensor, done: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """For a consumer that has seen that stage. The shuffle tells ptxas that all lanes agree."""
    return from_lane(load_shared(claim_slot(shared, done, TILE), 1)[0], 0)
