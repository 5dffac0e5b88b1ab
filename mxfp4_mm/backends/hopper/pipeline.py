"""The ring of stages between the producer and the consumers: mbarriers say when one is full, and when free."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_mm.backends.hopper.config import BLOCK_BARRIER, FREE_MBARRIER, SUMS_MBARRIER, WARPGROUP_BARRIER
from mxfp4_mm.backends.hopper.ptx import fence_async_proxy, mbarrier_arrive, mbarrier_init, mbarrier_wait
from mxfp4_mm.backends.hopper.scheduler import block_steps
from mxfp4_mm.backends.hopper.work import Place, Work
from mxfp4_mm.backends.nvidia.ptx import in_any_thread


class Writer(NamedTuple):
    """The producer's place in the ring."""

    stage: tl.tensor
    phase: tl.tensor  # flips on each lap. On the first it is 1, for which no mbarrier waits.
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
    """A stage is full once each of the producer's threads has arrived, and the bulk copy if there is one.

    It is free once each thread that reads it has. racecheck would not take one lane's word for its warp.
    """
    if thread == 0:
        for stage in gl.static_range(config.smem.stages):
            mbarrier_init(mbarrier(shared, stage, config), 128 + 1 if config.source == "prepared" else 128)
            mbarrier_init(mbarrier(shared, FREE_MBARRIER + stage, config), 2 * config.block_n)
        if config.interleave > 1 and config.split_k == 1:
            mbarrier_init(mbarrier(shared, SUMS_MBARRIER, config), config.consumers)
    fence_async_proxy()


@gluon.jit
def advance_reader(reader: Reader, STRIDE: tl.constexpr, config: tl.constexpr) -> Reader:
    stage, phase = reader
    wraps = stage >= config.smem.stages - STRIDE
    return Reader(stage + gl.where(wraps, STRIDE - config.smem.stages, STRIDE), gl.where(wraps, phase ^ 1, phase))


@gluon.jit
def advance_writer(writer: Writer, config: tl.constexpr) -> Writer:
    stage, phase = advance_reader(Reader(writer.stage, writer.phase), 1, config)
    return Writer(stage, phase, writer.filled + 1)


@gluon.jit
def await_free(shared: tl.tensor, writer: Writer, config: tl.constexpr) -> None:
    mbarrier_wait(mbarrier(shared, FREE_MBARRIER + writer.stage, config), writer.phase)


@gluon.jit
def await_full(shared: tl.tensor, reader: Reader, config: tl.constexpr) -> None:
    mbarrier_wait(mbarrier(shared, reader.stage, config), reader.phase)
    if config.source == "gathered":
        fence_async_proxy()


@gluon.jit
def release(shared: tl.tensor, stage: tl.tensor, config: tl.constexpr) -> None:
    """Hand back a stage, or none if it is negative."""
    mbarrier_arrive(mbarrier(shared, FREE_MBARRIER + stage, config), stage >= 0)
