"""Listing groups with their lag, and rewinding them."""

import asyncio
from collections.abc import Mapping, Sequence

import msgspec

from newsreel.client import groups
from newsreel.client.counts import Lag, lag_at_number
from newsreel.client.journals import JournalClient
from newsreel.messages.groups.starts import progress_at, table_of
from newsreel.messages.options import Numbers, Start, check_start
from newsreel.model.errors import NewsreelError, TableNotFoundError
from newsreel.model.groups import MAX_PARTITIONS, Outline
from newsreel.model.values import Journal

_PARTITIONS_AT_ONCE = 32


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
    return await _with_lags(client, await groups.outlines(client))


async def describe_group(client: JournalClient, name: str) -> Group:
    return (await _with_lags(client, [await groups.outline(client, name)]))[0]


async def rewind_group(client: JournalClient, name: str, to: Start) -> dict[str, int]:
    check_start(to)
    journals = list((await _existing(client, [await groups.outline(client, name)])).values())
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


def _names(outline: Outline) -> list[str]:
    return sorted([*outline.progress, *outline.new])


async def _existing(client: JournalClient, outlines: Sequence[Outline]) -> dict[str, Journal]:
    """Their journals. One listing serves all, since each makes a broker look at every spec."""
    names = sorted({name for outline in outlines for name in _names(outline)})
    found: dict[str, Journal] = {}
    for at in range(0, len(names), MAX_PARTITIONS):
        listed = await client.journals(f"name in ({','.join(names[at : at + MAX_PARTITIONS])})")
        found |= {journal.name: journal for journal in listed}
    return found


async def _with_lags(client: JournalClient, outlines: Sequence[Outline]) -> list[Group]:
    journals, room = await _existing(client, outlines), asyncio.Semaphore(_PARTITIONS_AT_ONCE)

    async def partition(outline: Outline, name: str) -> GroupPartition:
        async with room:
            return await _partition(client, outline, journals[name])

    async def group(outline: Outline) -> Group:
        names = filter(journals.__contains__, _names(outline))
        partitions = await asyncio.gather(*(partition(outline, name) for name in names))
        lag = Lag.of_all(Lag(0, one.lag_records, one.lag_seconds) for one in partitions)
        return Group(outline.name, outline.members, partitions, lag.records, lag.seconds)

    return await asyncio.gather(*map(group, outlines))


async def _partition(client: JournalClient, outline: Outline, journal: Journal) -> GroupPartition:
    name = journal.name
    progress, member = outline.progress.get(name), outline.owners.get(name)
    number = progress.number if progress else 0
    try:
        first, lag = await lag_at_number(client, journal, number)
    except NewsreelError as error:
        return GroupPartition(name, member, number if progress else None, None, None, str(error))
    problem = ""
    if not (progress and progress.table == table_of(journal)):
        number = first
    elif first > number:
        problem = f"records {number} to {first - 1} are gone, and were not done."
    return GroupPartition(name, member, number, lag.records, round(lag.seconds or 0, 3), problem)
