"""Places in several journals that no transaction straddles.

A transaction's ACKs land in its journals a moment apart. It counts as being on that side of a
start or an end where its first ACK fell, so a read that ends somewhere and one that starts there
together give it once.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from newsreel.client.journals import JournalClient, seek
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.messages.subscribe.frames import stamps_of
from newsreel.model.errors import GapError
from newsreel.model.times import MICROS
from newsreel.model.values import Journal
from newsreel.records.marks import Mark
from newsreel.records.sequencer import ProducerState

# An ACK that is later than this after the first is not waited for: it may never come.
LATEST_ACK_SECONDS = 10.0


def acknowledged(journals: Iterable[Iterable[ProducerState]]) -> dict[int, int]:
    """For each producer, the highest clock that any of these journals has an ACK for."""
    clocks: dict[int, int] = {}
    for states in journals:
        for state in states:
            if state.acked > clocks.get(state.producer, 0) and not _has_no_ack(state):
                clocks[state.producer] = state.acked
    return clocks


def decided(states: Iterable[ProducerState], clocks: Mapping[int, int]) -> list[ProducerState]:
    """The transactions that are open in one journal, and were ended in another journal."""
    return [one for one in states if one.begin >= 0 and one.high <= clocks.get(one.producer, 0)]


async def ended_by(
    client: JournalClient,
    journal: Journal,
    offset: int,
    states: Sequence[ProducerState],
    clocks: Mapping[int, int],
) -> list[ProducerState]:
    """Of transactions that are open at an offset, those that no ACK older than `clocks` ends."""
    awaited, older = {one.producer for one in states}, set()
    with contextlib.suppress(GapError):
        async with contextlib.aclosing(stamps_of(client, journal, offset, None)) as blocks:
            while awaited and (stamps := await anext(blocks, None)):
                for producer, clock, flag in zip(*stamps[:3], strict=True):
                    if flag == ACK_TXN and producer in awaited:
                        awaited.remove(producer)
                        if clock < clocks[producer]:
                            older.add(producer)
    return [one for one in states if one.producer not in older]


async def whole_heads(
    client: JournalClient, journals: Sequence[Journal], wait: bool = True, until: int | None = None
) -> dict[str, Mark]:
    """The heads, each moved on just past the ACKs of transactions that another has committed.

    With `wait`, it waits for those that may be on their way. `until` is a time to end at instead.
    """
    names = [journal.name for journal in journals]
    marks = await asyncio.gather(*(seek(client, name, time=until) for name in names))
    deadline = time.monotonic() + LATEST_ACK_SECONDS
    overdue = functools.cache(lambda: asyncio.create_task(_overdue(client, names)))
    clocks: dict[int, int] = {}
    # To pass one ACK may be to pass another transaction's first.
    while len(marks) > 1 and clocks != (clocks := acknowledged(m.producers for m in marks)):
        if (left := deadline - time.monotonic()) <= 0:
            break
        pairs = zip(journals, marks, strict=True)
        marks = await asyncio.gather(
            *(
                _past_acks(client, one, mark, clocks, left if wait else 0, overdue, until)
                for one, mark in pairs
            )
        )
    return dict(zip(names, marks, strict=True))


def overdue_time() -> int:
    """By when an ACK landed. Its clock may be much older, as those of Spark's tasks are."""
    return round((time.time() - LATEST_ACK_SECONDS) * MICROS)


async def _overdue(client: JournalClient, names: Sequence[str]) -> dict[int, int]:
    marks = await asyncio.gather(*(seek(client, name, time=overdue_time()) for name in names))
    return acknowledged(mark.producers for mark in marks)


async def _past_acks(
    client: JournalClient,
    journal: Journal,
    mark: Mark,
    clocks: Mapping[int, int],
    seconds: float,
    overdue: Callable[[], Awaitable[Mapping[int, int]]],
    until: int | None,
) -> Mark:
    if mark.number is None:
        return mark
    ends = Ends(mark.offset, mark.producers, clocks)
    with contextlib.suppress(GapError):
        # The mark may be older than even the first row of a transaction that another saw end.
        async with contextlib.aclosing(stamps_of(client, journal, mark.offset, None)) as rest:
            async for stamps in rest:
                ends.add(*stamps)
                if until is not None and not ends.awaited:
                    break
        if ends.awaited and seconds > 0 and ends.expects(old := await overdue()):
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(seconds),
                    contextlib.aclosing(stamps_of(client, journal, ends.read, None, True)) as more,
                ):
                    async for stamps in more:
                        ends.add(*stamps)
                        if not ends.expects(old):
                            break
    return mark if ends.end == mark.offset else await seek(client, journal.name, offset=ends.end)


class Ends:
    """Finds the `end` of the last ACK, after an offset, of the transactions up to some clocks."""

    def __init__(
        self, offset: int, states: Sequence[ProducerState], clocks: Mapping[int, int]
    ) -> None:
        self.end = self.read = offset
        # With the clock of a row of each.
        self.awaited = {state.producer: state.high for state in decided(states, clocks)}
        self._clocks = clocks
        self._acked = {state.producer: state.acked for state in states}

    def add(self, *fields: Sequence[int]) -> None:
        for producer, clock, flag, offset, size in zip(*fields, strict=True):
            if not clock:
                self.read = offset
                continue
            self.read = offset + size
            if flag == CONTINUE_TXN:
                if self._acked.get(producer, 0) < clock <= self._clocks.get(producer, 0):
                    self.awaited[producer] = clock
            else:
                self._acked[producer] = clock
                if self.awaited.pop(producer, None):
                    self.end = self.read

    def expects(self, overdue: Mapping[int, int]) -> bool:
        """Whether it awaits the ACK of a transaction that is later than these clocks."""
        return any(clock > overdue.get(producer, 0) for producer, clock in self.awaited.items())


def _has_no_ack(state: ProducerState) -> bool:
    """Until its first ACK, a producer's `acked` is one below its first row's clock."""
    return state.begin >= 0 and state.acked & 0xF == 0xF
