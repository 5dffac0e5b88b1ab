"""Faults of polls that are made only once, so that a stale answer is final."""

from collections import defaultdict
from itertools import product

from .dataflow import Uses
from .overlaps import History, race, race_between
from .signals import Signals
from .visibility import Event, Visibility


def polls_among(histories: list[History], uses: Uses, signals: Signals) -> set[Event]:
    """Atomics that return a value, and coherent loads whose value is tested and never stored."""

    def is_poll(event: Event) -> bool:
        access = event.access
        if access.kind == "read":
            return access.coherent and not uses.is_stored(access.instruction, event.group)
        return access.instruction in signals.returning

    return set(filter(is_poll, {event for history in histories for event in history.events}))


def check_flags(histories: list[History], single_polls: set[Event], visibility: Visibility, uses: Uses) -> None:
    polls: dict[int, list[tuple[History, int]]] = defaultdict(list)
    writes: dict[int, list[tuple[History, int]]] = defaultdict(list)
    for history in histories:
        once = [i for i, event in enumerate(history.events) if event in single_polls]
        for i in once:
            polls[history.events[i].group].append((history, i))
        for i in _writes(history) if once else ():
            writes[history.events[i].group].append((history, i))
        steering = [i for i in once if uses.steers_one_wave(history.events[i].access.instruction)]
        _check_waves_agree(history, steering, visibility)
    for group in polls:
        raises = {history.events[i] for history, i in writes[group]}
        reads = {history.events[j] for history, j in polls[group]}
        if early := {pair for pair in product(raises, reads) if _may_overtake(*pair, raises, visibility)}:
            for (mine, i), (theirs, j) in product(writes[group], polls[group]):
                if mine is not theirs and (mine.events[i], theirs.events[j]) in early:
                    _check_crossing(mine, i, theirs, j, visibility)


def _writes(history: History) -> list[int]:
    return [i for i, event in enumerate(history.events) if event.access.kind != "read"]


def _check_waves_agree(history: History, polls: list[int], visibility: Visibility) -> None:
    """A flag that is raised and then cleared can be up for one wave and down for the next, for good."""
    events, writes = history.events, _writes(history)
    first: dict[object, Event] = {}
    for j in polls if len(writes) > 1 else ():
        poll = events[j]
        if (other := first.setdefault((poll.access.instruction, poll.group), poll).wave) == poll.wave:
            continue
        for k in writes:
            if events[k].group != poll.group and visibility.why_unordered(events[min(j, k)], events[max(j, k)]):
                reason = (
                    f"wave {other} polls it too and each acts on its own answer, so the two can disagree. "
                    "Let one wave poll, or combine the answers through LDS"
                )
                raise race(history.touch(k), history.touch(j), reason)


def _may_overtake(write: Event, poll: Event, raises: set[Event], visibility: Visibility) -> bool:
    """Whether a poll can be answered before its workgroup's store to a flag has reached memory."""
    if visibility.precedes(poll.issued, write.issued):
        return False
    if any(visibility.precedes(done, poll.issued) for done in visibility.in_memory(write)):
        return False
    # A wave that has raised a flag of its own has no stake in that of a wave which it does not wait for.
    own = any(each.wave == poll.wave and each.access.time < poll.access.time for each in raises)
    return not own or visibility.precedes(write.issued, poll.issued)


def _check_crossing(mine: History, i: int, theirs: History, j: int, visibility: Visibility) -> None:
    """If two workgroups each raise a flag and poll the other's, one sees both only if each waits for its store."""
    write = mine.events[i]
    for rival in (theirs.events[k] for k in _writes(theirs) if theirs.events[k].group != write.group):
        reads = (each for each in mine.events if each.group == rival.group and each.access.kind != "write")
        if not all(visibility.precedes(each.issued, rival.issued) for each in reads):
            first, second = mine.touch(i), theirs.touch(j)
            problem = (
                f"{second.element} is polled while the store to {first.element} may still be in flight, so two "
                "workgroups can each miss the other's flag: no s_waitcnt vmcnt covers the store before the poll"
            )
            raise race_between(first, second, problem)
