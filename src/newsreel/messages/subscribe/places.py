"""The position in one journal of an offset, a number or a time."""

import logging
from collections.abc import Awaitable, Sequence
from time import time_ns
from typing import TypeVar

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, seek
from newsreel.messages.position import JournalPosition
from newsreel.model.epoch import LOST, PRUNED, Gap
from newsreel.model.errors import (
    GapError,
    InvalidInputError,
    OffsetNotAvailableError,
    StoreError,
    UnavailableError,
)
from newsreel.model.gaps import gap_error
from newsreel.model.values import Journal
from newsreel.records.marks import Mark

T = TypeVar("T")

log = logging.getLogger(__name__)


def at_mark(mark: Mark) -> JournalPosition:
    """A transaction whose beginning is gone is a gap, which its reader meets if it commits."""
    return JournalPosition(mark.offset, mark.producers, number=mark.number)


def of_what_is_kept(journal: Journal, mark: Mark) -> JournalPosition:
    """Without the transactions whose beginning was pruned."""
    hidden = [(one.producer, one.begin) for one in mark.producers if 0 <= one.begin < journal.first]
    return replace(at_mark(mark), hidden=hidden)


async def without_pruned(client: JournalClient, journal: Journal, mark: Mark) -> JournalPosition:
    """Without the transactions that pruning has taken. One that is still open may yet be news."""
    start = of_what_is_kept(journal, mark)
    if start.hidden and (head := await counted(seek(client, journal.name))):
        still_open = {(one.producer, one.begin) for one in head.producers}
        start.hidden = [one for one in start.hidden if one not in still_open]
    return start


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
    return await _entering(client, journal, mark)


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
    if mark.number is None and not journal.gaps:
        # Its reader can count it, though brokers cannot.
        return replace(unplaced(0), first_number=number)
    reached = require_numbers(name, mark)
    check_not_gone(journal, mark, number, skip_gaps)
    if reached < number and not (follow or mark.time):
        raise OffsetNotAvailableError(
            f"cannot start {name!r} at record {number}: its next record will be {reached}. "
            "Start from an earlier one, or follow the journal to wait for this one.",
            journal=name,
            head=mark.offset,
        )
    return replace(at_mark(mark), first_number=number)


def check_not_gone(journal: Journal, mark: Mark, number: int, skip_gaps: bool) -> None:
    """`mark` is what a seek of that number found."""
    name, reached = journal.name, mark.number or 0
    if reached > number:
        gap = next((one for one in journal.gaps if one.end == mark.offset), None)
        reason = gap.reason if gap else PRUNED if mark.offset <= journal.first else LOST
        error = GapError(
            f"record {number} of {name!r} was {reason}, and the next that is left is {reached}. "
            "Start from that one, or ask to skip gaps.",
            journal=name,
            begin=gap.begin if gap else 0,
            end=mark.offset,
            reason=reason,
        )
        if not skip_gaps:
            raise error
        log.warning("skipping a gap: %s", error)


async def counted(seeking: Awaitable[T]) -> T | None:
    """None if the records cannot be counted now, as when a new primary finds its store down."""
    try:
        return await seeking
    except (StoreError, UnavailableError) as error:
        log.warning("Going on without the brokers' count of records: %s", error)
        return None


async def at_time(client: JournalClient, journal: Journal, time: int) -> JournalPosition:
    return await from_time(client, journal, await seek(client, journal.name, time=time), time)


async def from_time(
    client: JournalClient, journal: Journal, mark: Mark, time: int, skip_gaps: bool = False
) -> JournalPosition:
    """`mark` is what a seek of that time found. If that passed a gap, the read is to say so."""
    if (begin := gap_before(journal, mark, time)) is not None:
        if not skip_gaps:
            return replace(unplaced(begin), since=time)
        log.warning("skipping a gap: %s", gap_error(journal.name, journal.gaps, begin, mark.offset))
    start = await _entering(client, journal, mark)
    return replace(start, since=0 if mark.time >= time else time)


def gap_before(journal: Journal, mark: Mark, time: int) -> int | None:
    """An offset in the gap that a seek of this time passed, unless that is all before `first`."""
    if mark.offset > journal.first and has_passed_gap(mark, time, journal.gaps):
        return next((one.begin for one in journal.gaps if one.end == mark.offset), mark.offset - 1)
    return None


def has_passed_gap(mark: Mark, time: int, gaps: Sequence[Gap] = ()) -> bool:
    """Whether bytes of this time or later may be gone before its mark. Lost ones have no times."""
    is_listed = any(gap.end == mark.offset and gap.reason == LOST for gap in gaps)
    follows_loss = is_listed or mark.number == mark.offset != mark.count
    return time <= (now_micros() if follows_loss else mark.last_time)


def now_micros() -> int:
    return time_ns() // 1000


async def _entering(client: JournalClient, journal: Journal, mark: Mark) -> JournalPosition:
    """Only a start at the first offset that is left asks for no more than what is kept."""
    if mark.offset > journal.first:
        return at_mark(mark)
    return await without_pruned(client, journal, mark)


def require_numbers(name: str, mark: Mark) -> int:
    if mark.number is None:
        raise InvalidInputError(
            f"the records of {name!r} have no numbers, since the brokers lack its framing. Install "
            "it there, or start by time."
        )
    return mark.number
