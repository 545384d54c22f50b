"""From a start as users give it to a position in each journal."""

import asyncio
import datetime
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, seek
from newsreel.messages.options import Last, Numbers, Start
from newsreel.messages.position import JournalPosition, Position
from newsreel.messages.subscribe.newest import newest
from newsreel.messages.subscribe.places import (
    at_beginning,
    at_mark,
    at_number,
    at_offset,
    at_time,
    check_not_gone,
    counted,
    from_time,
    has_passed_gap,
    require_numbers,
    unplaced,
    without_pruned,
)
from newsreel.messages.subscribe.resuming import resumed
from newsreel.messages.subscribe.whole import acknowledged, decided, ended_by, whole_heads
from newsreel.model.errors import (
    InvalidInputError,
    suggestion,
)
from newsreel.model.units import Time, unix_micros
from newsreel.model.values import Journal
from newsreel.records.marks import Mark
from newsreel.records.sequencer import ProducerState

T = TypeVar("T")


async def resolve(
    client: JournalClient,
    journals: Sequence[Journal],
    start: Start,
    *,
    follow: bool = True,
    skip_gaps: bool = False,
    heads: Mapping[str, Mark] | None = None,
) -> dict[str, JournalPosition]:
    """Where each journal starts. "head" and `Last` go by `heads`, if the caller has those."""
    if isinstance(start, Position):
        return await _from_position(client, journals, start, skip_gaps)
    if isinstance(start, Numbers):
        numbers = _numbers_of(start, journals)
        places = (
            at_number(client, one, numbers.get(one.name), follow, skip_gaps) for one in journals
        )
        return await _each(journals, places)
    if isinstance(start, Last):
        heads = heads or await whole_heads(client, journals)
        return await _from_newest(client, journals, heads, start.count, skip_gaps)
    if isinstance(start, Mapping):
        return await _from_offsets(client, journals, start)
    if start == "beginning":
        return await _each(journals, (at_beginning(client, one) for one in journals))
    if start == "head":
        heads = heads or await counted(whole_heads(client, journals, wait=False))
        if heads is None:
            found = await _each(journals, (client.head(one.name) for one in journals))
            return {name: unplaced(head.offset) for name, head in found.items()}
        return _whole({one.name: at_mark(heads[one.name]) for one in journals}, heads.values())
    return await _from_time(client, journals, time_of(start), skip_gaps, {})


def time_of(start: Start) -> int:
    """In microseconds, or 0 for a start that is not a time."""
    is_time = isinstance(start, str | datetime.datetime) and start not in ("beginning", "head")
    return unix_micros("start", cast(Time, start)) if is_time else 0


async def _from_position(
    client: JournalClient, journals: Sequence[Journal], position: Position, skip_gaps: bool
) -> dict[str, JournalPosition]:
    saved, since = position._journals, position._since

    def place(journal: Journal) -> Awaitable[JournalPosition]:
        if journal.name in saved:
            return resumed(client, journal, saved[journal.name])
        return at_time(client, journal, since) if since else at_beginning(client, journal)

    if since and all(one.since for one in saved.values()):
        # It was saved before its time came, so only now can that be found.
        return await _from_time(client, journals, since, skip_gaps, saved)
    return await _each(journals, map(place, journals))


async def _from_newest(
    client: JournalClient,
    journals: Sequence[Journal],
    heads: Mapping[str, Mark],
    count: int,
    skip_gaps: bool,
) -> dict[str, JournalPosition]:
    for name, head in heads.items():
        require_numbers(name, head)
    firsts = await newest(client, heads, count)

    async def place(journal: Journal) -> JournalPosition:
        mark, number = firsts[journal.name]
        if mark.offset > journal.first:
            check_not_gone(journal, mark, number, skip_gaps)
        return replace(await without_pruned(client, journal, mark), first_number=number)

    return await _each(journals, map(place, journals))


async def _from_time(
    client: JournalClient,
    journals: Sequence[Journal],
    time: int,
    skip_gaps: bool,
    saved: Mapping[str, JournalPosition],
) -> dict[str, JournalPosition]:
    """A `saved` place stays if records of this time may be gone, to meet any gap after it."""
    marks = await _each(journals, (seek(client, one.name, time=time) for one in journals))
    late = {one.name for one in journals if has_passed_gap(marks[one.name], time, one.gaps)}
    places = (from_time(client, one, marks[one.name], time, skip_gaps) for one in journals)
    starts = await _each(journals, places)
    starts |= {name: replace(saved[name]) for name in late & saved.keys()}
    # A mark beyond the time says nothing of what had committed by then.
    return _whole(starts, (mark for name, mark in marks.items() if name not in late))


async def _from_offsets(
    client: JournalClient, journals: Sequence[Journal], offsets: Mapping[str, int]
) -> dict[str, JournalPosition]:
    """They need not be of one moment, so another journal's ACK may be a later transaction's."""
    _check_names(offsets, journals)
    places = (at_offset(client, one, offsets.get(one.name, one.first)) for one in journals)
    starts = await _each(journals, places)
    clocks = acknowledged(start.producers for start in starts.values())
    for journal in journals:
        start = starts[journal.name]
        doubtful = decided(start.producers, clocks)
        _hide(start, await ended_by(client, journal, start.offset, doubtful, clocks))
    return starts


def _whole(starts: dict[str, JournalPosition], marks: Iterable[Mark]) -> dict[str, JournalPosition]:
    """Leave out what is left of the transactions that were committed before any of the marks."""
    clocks = acknowledged(mark.producers for mark in marks)
    for start in starts.values():
        _hide(start, decided(start.producers, clocks))
    return starts


def _hide(start: JournalPosition, transactions: Iterable[ProducerState]) -> None:
    start.hidden = sorted({*start.hidden, *((one.producer, one.begin) for one in transactions)})


async def _each(journals: Sequence[Journal], work: Iterable[Awaitable[T]]) -> dict[str, T]:
    found = await asyncio.gather(*work)
    return {journal.name: one for journal, one in zip(journals, found, strict=True)}


def _numbers_of(start: Numbers, journals: Sequence[Journal]) -> Mapping[str, int]:
    if isinstance(start.numbers, Mapping):
        _check_names(start.numbers, journals)
        return start.numbers
    if len(journals) > 1:
        raise InvalidInputError(
            f"each of these {len(journals)} partitions numbers its own records. Name the one that "
            f"{start.numbers} is of, such as {journals[0].name!r}."
        )
    return {journal.name: start.numbers for journal in journals}


def _check_names(given: Mapping[str, int], journals: Sequence[Journal]) -> None:
    names = [journal.name for journal in journals]
    for name in given.keys() - names:
        raise InvalidInputError(
            f"the start names {name!r}, which is not among the journals that are read."
            + suggestion(name, names)
        )
