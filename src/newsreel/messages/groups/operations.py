"""Listing groups with their lag, and rewinding them."""

import asyncio
from collections.abc import Mapping

import msgspec

from newsreel.client import groups
from newsreel.client.counts import lag_at
from newsreel.client.journals import JournalClient, seek
from newsreel.messages.groups.starts import progress_at, table_of
from newsreel.messages.options import Numbers, Start, check_start
from newsreel.model.errors import NewsreelError, TableNotFoundError, UnavailableError
from newsreel.model.groups import Outline
from newsreel.model.values import Journal
from newsreel.records.marks import Mark

_SEEKS_AT_ONCE = 32


class GroupPartition(msgspec.Struct, frozen=True):
    """A group's place in a `journal`: the `number` of the next record, and the `member` at it.

    `lag_records` counts those that are not done, and `lag_seconds` is the age of the oldest. Both
    are None if they cannot be had, and `problem` says why. It also tells of records that are gone.
    """

    journal: str
    member: str | None
    number: int | None
    lag_records: int | None
    lag_seconds: float | None
    problem: str = ""


class Group(msgspec.Struct, frozen=True):
    """A group, with the names of its live `members`, and its `partitions`.

    `lag_records` is the sum of theirs and `lag_seconds` the greatest, or None if one is not known.
    """

    name: str
    members: list[str]
    partitions: list[GroupPartition]
    lag_records: int | None
    lag_seconds: float | None


async def list_groups(client: JournalClient) -> list[Group]:
    outlines = await groups.outlines(client)
    gauge = _Gauge(client)
    return list(await asyncio.gather(*map(gauge.group, outlines)))


async def describe_group(client: JournalClient, name: str) -> Group:
    return await _Gauge(client).group(await groups.outline(client, name))


async def rewind_group(client: JournalClient, name: str, to: Start) -> dict[str, int]:
    check_start(to)
    journals = await _journals_of(client, await groups.outline(client, name))
    if not journals:
        raise TableNotFoundError(
            f"all that group {name!r} has read is deleted. `newsreel groups delete` removes it."
        )
    places = await progress_at(client, journals, to)
    named = to.numbers if isinstance(to, Numbers) else to
    if isinstance(named, Mapping):
        places = {journal: places[journal] for journal in named}
    await groups.rewind(client, name, places)
    return {journal: place.number for journal, place in places.items()}


async def _journals_of(client: JournalClient, outline: Outline) -> list[Journal]:
    """Those that still exist."""
    return await client.journals(f"name in ({','.join([*outline.progress, *outline.new])})")


class _Gauge:
    """It asks once for the head of a journal that several groups read."""

    def __init__(self, client: JournalClient) -> None:
        self._client = client
        self._heads: dict[str, asyncio.Task[Mark]] = {}
        self._room = asyncio.Semaphore(_SEEKS_AT_ONCE)

    async def group(self, outline: Outline) -> Group:
        async with self._room:
            journals = await _journals_of(self._client, outline)
        partitions = await asyncio.gather(*(self._partition(outline, one) for one in journals))
        if any(one.lag_records is None for one in partitions):
            return Group(outline.name, outline.members, partitions, None, None)
        records = sum(one.lag_records or 0 for one in partitions)
        seconds = max((one.lag_seconds or 0.0 for one in partitions), default=0.0)
        return Group(outline.name, outline.members, partitions, records, seconds)

    async def _partition(self, outline: Outline, journal: Journal) -> GroupPartition:
        name, client = journal.name, self._client
        progress, member = outline.progress.get(name), outline.owners.get(name)
        number = progress.number if progress else 0
        try:
            async with self._room:
                if name not in self._heads:
                    self._heads[name] = asyncio.create_task(seek(client, name))
                head = await self._heads[name]
                if head.number is not None and number >= head.number:
                    return GroupPartition(name, member, number, 0, 0.0)
                mark = await seek(client, name, number=number)
                if mark.number is None:
                    raise UnavailableError("the brokers lack its framing.")
                lag = await lag_at(client, journal, mark.offset, head.offset)
                if lag.records is None or lag.seconds is None:
                    raise UnavailableError("its records cannot be counted yet.")
        except NewsreelError as error:
            known = number if progress else None
            return GroupPartition(name, member, known, None, None, str(error))
        problem = ""
        if mark.number > number:
            if progress and progress.table == table_of(journal):
                problem = f"records {number} to {mark.number - 1} are gone, and were not done."
            else:
                number = mark.number
        # Inside a transaction, the mark lies before all of it.
        records = max(0, lag.records - max(0, number - mark.number))
        return GroupPartition(name, member, number, records, round(lag.seconds, 3), problem)
