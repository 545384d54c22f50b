"""The position in one journal of an offset, a number or a time."""

import logging
from collections.abc import Awaitable
from typing import TypeVar

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, seek
from newsreel.messages.position import JournalPosition
from newsreel.model.epoch import LOST, PRUNED
from newsreel.model.errors import (
    GapError,
    InvalidInputError,
    OffsetNotAvailableError,
    StoreError,
    UnavailableError,
)
from newsreel.model.values import Journal
from newsreel.records.marks import Mark

T = TypeVar("T")

log = logging.getLogger(__name__)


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
    reached = require_numbers(name, mark)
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


def require_numbers(name: str, mark: Mark) -> int:
    if mark.number is None:
        raise InvalidInputError(
            f"the records of {name!r} have no numbers, since the brokers lack its framing. Install "
            "it there, or start by time."
        )
    return mark.number
