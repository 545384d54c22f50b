"""From a start as users give it to a position in each journal."""

import asyncio
import contextlib
import datetime
import logging
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, seek
from newsreel.formats.uuids import CONTINUE_TXN
from newsreel.messages.options import Last, Numbers, Start
from newsreel.messages.position import JournalPosition, Position, Reread
from newsreel.messages.subscribe.frames import stamps_of
from newsreel.messages.subscribe.newest import newest
from newsreel.messages.subscribe.whole import acknowledged, decided, whole_heads
from newsreel.model.epoch import LOST, PRUNED
from newsreel.model.errors import (
    GapError,
    InvalidInputError,
    OffsetNotAvailableError,
    StoreError,
    UnavailableError,
    suggestion,
)
from newsreel.model.units import Time, unix_micros
from newsreel.model.values import Journal
from newsreel.records.marks import Mark
from newsreel.records.sequencer import Replay, Sequencer

T = TypeVar("T")

log = logging.getLogger(__name__)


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
        saved = start._journals
        since = start._since
        return await _each(
            journals,
            (
                resumed(client, one, saved[one.name])
                if one.name in saved
                else (at_time(client, one, since) if since else at_beginning(client, one))
                for one in journals
            ),
        )
    if isinstance(start, Numbers):
        numbers = _numbers_of(start, journals)
        places = (
            at_number(client, one, numbers.get(one.name), follow, skip_gaps) for one in journals
        )
        return await _each(journals, places)
    if isinstance(start, Last):
        heads = heads or await whole_heads(client, journals)
        for name, head in heads.items():
            _require_numbers(name, head)
        firsts = await newest(client, heads, start.count)
        return {
            one.name: replace(at_mark(one, firsts[one.name][0]), first_number=firsts[one.name][1])
            for one in journals
        }
    if isinstance(start, Mapping):
        _check_names(start, journals)
        offsets = (at_offset(client, one, start.get(one.name, one.first)) for one in journals)
        return _whole(await _each(journals, offsets))
    if start == "beginning":
        return await _each(journals, (at_beginning(client, one) for one in journals))
    if start == "head":
        heads = heads or await counted(whole_heads(client, journals, wait=False))
        if heads is None:
            found = await _each(journals, (client.head(one.name) for one in journals))
            return {name: unplaced(head.offset) for name, head in found.items()}
        return _whole({one.name: at_mark(one, heads[one.name]) for one in journals})
    time = time_of(start)
    return _whole(await _each(journals, (at_time(client, one, time) for one in journals)))


def time_of(start: Start) -> int:
    """In microseconds, or 0 for a start that is not a time."""
    is_time = isinstance(start, str | datetime.datetime) and start not in ("beginning", "head")
    return unix_micros("start", cast(Time, start)) if is_time else 0


def at_mark(journal: Journal, mark: Mark) -> JournalPosition:
    """Transactions whose beginning was pruned are left out."""
    hidden = [(one.producer, one.begin) for one in mark.producers if 0 <= one.begin < journal.first]
    return JournalPosition(mark.offset, mark.producers, number=mark.number, hidden=hidden)


def unplaced(offset: int) -> JournalPosition:
    """Its reader seeks it once it has bytes from there."""
    return JournalPosition(offset, number=None if offset else 0)


async def at_beginning(client: JournalClient, journal: Journal) -> JournalPosition:
    return await at_offset(client, journal, journal.first)


async def at_offset(client: JournalClient, journal: Journal, offset: int) -> JournalPosition:
    """An offset that is gone or beyond the head stays as it is, for the read to say so."""
    mark = await counted(seek(client, journal.name, offset=offset)) if offset else None
    if mark is None or not (mark.offset == offset or (mark.offset < offset and mark.time)):
        return unplaced(offset)
    return at_mark(journal, mark)


async def at_number(
    client: JournalClient, journal: Journal, number: int | None, follow: bool, skip_gaps: bool
) -> JournalPosition:
    """None is the beginning."""
    if number is None:
        return await at_beginning(client, journal)
    if not (number or journal.first):
        return unplaced(0)
    name = journal.name
    mark = await seek(client, name, number=number)
    reached = _require_numbers(name, mark)
    if reached > number:
        gap = next((one for one in journal.gaps if one.end == mark.offset), None)
        reason = gap.reason if gap else PRUNED if mark.offset <= journal.first else LOST
        error = GapError(
            f"record {number} of {name!r} was {reason}, as were all before {reached}. "
            "Start from that one, or ask to skip gaps.",
            journal=name,
            begin=gap.begin if gap else 0,
            end=mark.offset,
            reason=reason,
        )
        if not skip_gaps:
            raise error
        log.warning("skipping a gap: %s", error)
    elif reached < number and not (follow or mark.time):
        raise OffsetNotAvailableError(
            f"cannot start {name!r} at record {number}: its next record will be {reached}. "
            "Start from an earlier one, or follow the journal to wait for this one.",
            journal=name,
            head=mark.offset,
        )
    return JournalPosition(mark.offset, mark.producers, number=reached, first_number=number)


async def resumed(
    client: JournalClient, journal: Journal, saved: JournalPosition
) -> JournalPosition:
    """The same place with its number, which release 0.1.0 did not save."""
    if saved.number is not None:
        return saved
    if not saved.offset:
        return replace(saved, number=0)
    mark = await counted(seek(client, journal.name, offset=saved.offset))
    if mark is None or mark.number is None or mark.offset != saved.offset:
        return saved
    # The read of a transaction whose beginning is gone must say so, even if no index knows of it.
    states = {one.producer: one for one in mark.producers}
    states |= {one.producer: one for one in saved.producers if 0 <= one.begin < journal.first}
    drained = replace(saved, producers=list(states.values()), number=mark.number, owed=[], times=[])
    if not saved.owed:
        return drained
    with contextlib.suppress(GapError):
        if (number := await _first_owed(client, journal, saved)) is None:
            return drained
        return await at_number(client, journal, number, True, False)
    return saved


async def counted(seeking: Awaitable[T]) -> T | None:
    """None if the records cannot be counted now, as when a new primary finds its store down."""
    try:
        return await seeking
    except (StoreError, UnavailableError) as error:
        log.warning("Going on without the brokers' count of records: %s", error)
        return None


async def at_time(client: JournalClient, journal: Journal, time: int) -> JournalPosition:
    mark = await seek(client, journal.name, time=time)
    return replace(at_mark(journal, mark), since=0 if mark.time >= time else time)


async def _first_owed(
    client: JournalClient, journal: Journal, saved: JournalPosition
) -> int | None:
    """The number of the first message that a position owes, if it owes any."""
    for due in saved.owed:
        span = (due.offsets[0], saved.offset) if isinstance(due, Reread) else (due.begin, due.end)
        async with contextlib.aclosing(stamps_of(client, journal, *span)) as blocks:
            async for stamps in blocks:
                places = range(len(stamps.offsets))
                if (
                    picked := replace(due).pick(stamps, places)
                    if isinstance(due, Replay)
                    else places
                ):
                    is_held = stamps.flags[picked[0]] == CONTINUE_TXN
                    producer = stamps.producers[picked[0]] if is_held else None
                    return await _number_of(client, journal, stamps.offsets[picked[0]], producer)
    return None


async def _number_of(
    client: JournalClient, journal: Journal, offset: int, producer: int | None
) -> int | None:
    """Of the record at this offset, which may be in a transaction of `producer`."""
    mark = await seek(client, journal.name, offset=offset)
    for state in mark.producers:
        if state.producer == producer and state.begin >= 0:
            mark = await seek(client, journal.name, offset=state.begin)
    number, sequencer = mark.number or 0, Sequencer(mark.producers)
    async with contextlib.aclosing(stamps_of(client, journal, mark.offset, None)) as blocks:
        async for stamps in blocks:
            for due in sequencer.feed(stamps, stamps.offsets):
                if isinstance(due, Replay):
                    number += await _count(client, journal, due)
                elif offset in due:
                    return number + due.index(offset)
                else:
                    number += len(due)
    raise GapError(f"a message that {journal.name!r} had at offset {offset} is gone.")


async def _count(client: JournalClient, journal: Journal, replay: Replay) -> int:
    if replay.count >= 0:
        return replay.count
    blocks = stamps_of(client, journal, replay.begin, replay.end)
    return sum([len(replay.pick(stamps, stamps.offsets)) async for stamps in blocks])


def _whole(starts: dict[str, JournalPosition]) -> dict[str, JournalPosition]:
    """Leave out what is left of the transactions that any journal has committed before them."""
    clocks = acknowledged(start.producers for start in starts.values())
    for start in starts.values():
        torn = ((one.producer, one.begin) for one in decided(start.producers, clocks))
        start.hidden = sorted({*start.hidden, *torn})
    return starts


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


def _require_numbers(name: str, mark: Mark) -> int:
    if mark.number is None:
        raise InvalidInputError(
            f"the records of {name!r} have no numbers, since the brokers lack its framing. Install "
            "it there, or start by time."
        )
    return mark.number
