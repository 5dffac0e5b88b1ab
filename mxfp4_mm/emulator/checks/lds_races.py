"""Finds LDS accesses whose outcome depends on timing, among those made between two barriers."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..errors import LdsRaceError, MissingWaitError, Thread
from ..lds import Access, Lds
from ..registers import LANES, Array


def check_lds_races(lds: Lds, ids: Array) -> None:
    if any(access.written is not None for access in lds.log):
        for groups in _alike(lds):
            _check(lds, groups, ids)


def _alike(lds: Lds) -> Iterable[Array]:
    """Sorts workgroups into classes that touched the same bytes in the same order. Most launches have one."""
    # Accesses whose workgroups agree on the bytes tell them apart only by which workgroups they are.
    uniform = {id(access.groups): access for access in lds.log if len(access.offsets) == 1}
    telling = [access for access in uniform.values() if len(access.groups) < len(lds.groups)]
    telling += [access for access in lds.log if len(access.offsets) > 1]
    if not telling:
        return [lds.groups]
    histories: dict[int, list[tuple[int, bytes]]] = {group: [] for group in lds.groups.tolist()}
    for index, access in enumerate(telling):
        for row, group in enumerate(access.groups.tolist()):
            histories[group].append((index, access.offsets[row].tobytes() if len(access.offsets) > 1 else b""))
    classes = defaultdict(list)
    for group, history in histories.items():
        classes[tuple(history)].append(group)
    return map(np.array, classes.values())


class _Footprint:
    """The bytes that an access touches in one workgroup, and the wave that touches each, as a one-hot mask."""

    def __init__(self, access: Access, group: int):
        row = np.searchsorted(access.groups, group) if len(access.offsets) > 1 else 0
        offsets = np.broadcast_to(access.offsets[row], (len(access.waves), LANES))
        self.access = access
        self.active = offsets >= 0
        self.bytes = (offsets[self.active][:, None] + np.arange(access.size)).ravel()
        self.waves = np.repeat(1 << access.waves, self.active.sum(1) * access.size)

    def thread(self, group: int, chosen: Array) -> Thread:
        """The thread that touches the first of the chosen bytes."""
        column, lane = np.argwhere(self.active)[chosen.argmax() // self.access.size]
        return Thread(int(group), int(self.access.waves[column]), int(lane))

    def values(self, groups: Array) -> Array:
        access = self.access
        assert access.written is not None
        written = np.broadcast_to(access.written, (len(access.groups), *self.active.shape, access.size))
        return written[np.searchsorted(access.groups, groups)][:, self.active].reshape(len(groups), -1)


def _waves_by_byte(lds: Lds, footprints: Iterable[_Footprint]) -> Array:
    waves = np.zeros(lds.size, np.int64)
    for each in footprints:
        np.bitwise_or.at(waves, each.bytes, each.waves)
    return waves


def _check(lds: Lds, groups: Array, ids: Array) -> None:
    footprint_of = functools.cache(lambda access: _Footprint(access, groups[0]))
    footprints = [footprint_of(access) for access in lds.log if groups[0] in access.groups]
    writes = [each for each in footprints if each.access.written is not None]
    writers = _waves_by_byte(lds, writes)

    stores = [each for each in writes if not each.access.atomic]
    atomics = [each for each in writes if each.access.atomic]
    if atomics:  # They race with nothing but another wave's plain access.
        updaters = _waves_by_byte(lds, atomics)
        for each in footprints:
            if not each.access.atomic and (racing := updaters[each.bytes] & ~each.waves != 0).any():
                raise _race(each, racing, atomics, ids[groups[0]])

    # Waves that hold copies of a tensor all store it. That is harmless so long as the copies agree.
    rows = lds.rows(groups)
    for write in stores:
        if (shared := writers[write.bytes] != write.waves).any():
            racing = shared & (write.values(groups[: len(rows)]) != lds.data[rows[:, None], write.bytes])
            if racing.any():
                row = racing.any(1).argmax()
                raise _race(write, racing[row], writes, ids[groups[row]])

    @functools.lru_cache(maxsize=2)
    def arriving(loads: tuple[Access, ...]) -> Array:
        return _waves_by_byte(lds, map(footprint_of, loads))

    written_so_far = np.zeros(lds.size, np.int64)
    for each in footprints:
        if each.access.unwaited and (early := arriving(each.access.unwaited)[each.bytes] & each.waves != 0).any():
            byte, wave = each.bytes[early][0], each.waves[early][0]
            load = next(load for load in each.access.unwaited if arriving((load,))[byte] & wave)
            problem = f"LDS byte {byte} is used before an s_waitcnt vmcnt covers the load into it"
            error = MissingWaitError(problem, each.access.instruction, load.instruction)
            error.thread = each.thread(ids[groups[0]], early)
            raise error
        if each.access.written is not None:
            np.bitwise_or.at(written_so_far, each.bytes, each.waves)
        else:
            racing = (writers[each.bytes] & ~each.waves != 0) & (written_so_far[each.bytes] & each.waves == 0)
            if racing.any():
                raise _race(each, racing, writes, ids[groups[0]])


def _race(one: _Footprint, racing: Array, writes: list[_Footprint], group: int) -> LdsRaceError:
    byte, wave = one.bytes[racing][0], one.waves[racing][0]
    rivals = ((write, (write.bytes == byte) & (write.waves != wave)) for write in writes)
    other, chosen = next(rival for rival in rivals if rival[1].any())
    mine, theirs = one.thread(group, racing), other.thread(group, chosen)
    verb = "reads" if one.access.written is None else "writes"
    error = LdsRaceError(
        f"wave {mine.wave} {verb} LDS byte {byte} and wave {theirs.wave} writes it, with no s_waitcnt and s_barrier "
        "between the two"
    )
    places = (one.access.instruction, mine), (other.access.instruction, theirs)
    (error.earlier, error.earlier_thread), (error.instruction, error.thread) = sorted(
        places, key=lambda place: place[0].asm_line
    )
    return error
