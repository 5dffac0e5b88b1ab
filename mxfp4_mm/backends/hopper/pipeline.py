"""The ring of stages between the producer and the consumers.

An mbarrier says that a stage is full, and a hardware barrier that it is free again.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import BLOCK_BARRIER, RESIDENT_MBARRIER, STAGE_BARRIER, WARPGROUP_BARRIER
from mxfp4_mm.backends.hopper.ptx import fence_async_proxy, mbarrier_init, mbarrier_wait
from mxfp4_mm.backends.hopper.scheduler import block_steps
from mxfp4_mm.backends.hopper.work import Place, Work
from mxfp4_mm.backends.nvidia.ptx import await_copies, barrier_arrive, barrier_sync, in_any_thread


class Writer(NamedTuple):
    """The producer's place in the ring."""

    stage: tl.tensor
    filled: tl.tensor  # stages so far


class Reader(NamedTuple):
    """A consumer's place in the ring."""

    stage: tl.tensor
    phase: tl.tensor  # flips on each lap


@gluon.jit
def mbarrier(shared: tl.tensor, index: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return shared + config.smem.mbarriers + 8 * index


@gluon.jit
def stage_of_a(shared: tl.tensor, stage: tl.tensor, step: tl.tensor, work: Work, config: tl.constexpr) -> tl.tensor:
    """Where the rows of A for a step start."""
    if config.source == "resident":
        stage = step - block_steps(work, config).first
    return shared + config.smem.a + stage * config.smem.a_pitch


@gluon.jit
def sharers_barrier(place: Place, config: tl.constexpr) -> tl.tensor:
    """For the 2 x block_n consumers that read the same stages."""
    return WARPGROUP_BARRIER + place.part if config.interleave > 1 else BLOCK_BARRIER


@gluon.jit
def in_any_of_warpgroup(condition: tl.tensor, place: Place) -> tl.tensor:
    return in_any_thread(condition, WARPGROUP_BARRIER + (place.warp >> 2), 128)


@gluon.jit
def set_up_mbarriers(shared: tl.tensor, thread: tl.tensor, config: tl.constexpr) -> None:
    """A stage is full once each of the producer's threads has arrived, and the bulk copy if there is one."""
    if thread == 0:
        for stage in gl.static_range(config.smem.stages):
            mbarrier_init(mbarrier(shared, stage, config), 128 + 1 if config.source == "prepared" else 128)
        if config.source == "resident":
            mbarrier_init(mbarrier(shared, RESIDENT_MBARRIER, config), config.consumers)
    fence_async_proxy()


@gluon.jit
def advance_reader(reader: Reader, STRIDE: tl.constexpr, config: tl.constexpr) -> Reader:
    stage, phase = reader
    wraps = stage >= config.smem.stages - STRIDE
    return Reader(stage + gl.where(wraps, STRIDE - config.smem.stages, STRIDE), gl.where(wraps, phase ^ 1, phase))


@gluon.jit
def advance_writer(writer: Writer, config: tl.constexpr) -> Writer:
    stage, filled = writer
    return Writer(stage + gl.where(stage >= config.smem.stages - 1, 1 - config.smem.stages, 1), filled + 1)


@gluon.jit
def await_free(writer: Writer, config: tl.constexpr) -> None:
    if writer.filled >= config.smem.stages:
        barrier_sync(STAGE_BARRIER + writer.stage, 2 * config.block_n + 128)


@gluon.jit
def await_full(shared: tl.tensor, reader: Reader, config: tl.constexpr) -> None:
    mbarrier_wait(mbarrier(shared, reader.stage, config), reader.phase)
    if config.source == "gathered":
        fence_async_proxy()


@gluon.jit
def release(stage: tl.tensor, step: tl.tensor, stop: tl.tensor, config: tl.constexpr) -> None:
    """Hand back the stage of `step`, or none if it is negative. With K split, only those that are filled again."""
    awaited = stage >= 0
    if config.splits:
        awaited &= step + config.smem.stages // config.interleave < stop
    barrier_arrive(gl.where(awaited, STAGE_BARRIER + stage, -1), 2 * config.block_n + 128)


@gluon.jit
def drain(writer: Writer, config: tl.constexpr) -> None:
    """The producer must not exit before the consumers' last releases, or before its own copies."""
    if not config.splits:
        stage = writer.stage
        for _ in range(config.smem.stages):
            if stage < writer.filled:
                barrier_sync(STAGE_BARRIER + stage, 2 * config.block_n + 128)
            stage = advance_writer(Writer(stage, writer.filled), config).stage
    await_copies()
