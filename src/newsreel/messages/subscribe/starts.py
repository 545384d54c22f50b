"""From a start as users give it to a position in each journal."""

import asyncio
import datetime
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

from msgspec.structs import replace

from newsreel.client.journals import JournalClient
from newsreel.messages.options import Last, Numbers, Start
from newsreel.messages.position import JournalPosition, Position
from newsreel.messages.subscribe.newest import newest
from newsreel.messages.subscribe.places import (
    at_beginning,
    at_mark,
    at_number,
    at_offset,
    at_time,
    counted,
    require_numbers,
    unplaced,
)
from newsreel.messages.subscribe.resuming import resumed
from newsreel.messages.subscribe.whole import acknowledged, decided, whole_heads
from newsreel.model.errors import (
    InvalidInputError,
    suggestion,
)
from newsreel.model.units import Time, unix_micros
from newsreel.model.values import Journal
from newsreel.records.marks import Mark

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
            require_numbers(name, head)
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
