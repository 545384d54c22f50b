"""What the pages of a table and of a record ask for."""

import asyncio
import datetime
import re
from collections.abc import Mapping
from typing import Any

from newsreel.broker.scheduling import Threads
from newsreel.client.journals import JournalClient, seek
from newsreel.client.tables import require_table
from newsreel.gateway.console.records.paging import Found, Page, Place, walk
from newsreel.gateway.console.records.partition import PartitionReader, no_record
from newsreel.gateway.console.records.search import Search
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.units import unix_micros

ROWS_PER_PAGE = 50
# A page that was jumped to has so many rows from that place on, and the rest from before it.
ROWS_AHEAD = 10
WALK_SECONDS = 2.0

_PLACE = re.compile(r"([0-9]{1,18}):([0-9]{1,18}):(.*)", re.DOTALL)
_NUMBER = re.compile(r"#?([0-9][0-9,]{0,23})")
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:[0-9]{2}.*")


async def page_of_records(
    client: JournalClient, threads: Threads, query: Mapping[str, str]
) -> dict[str, Any]:
    table = await require_table(client, query.get("name", ""))
    chosen = query.get("partition", "")
    if not (journals := [one for one in table.journals if chosen in ("", one.name)]):
        raise InvalidInputError(
            f"table {table.name!r} has no partition {chosen[:200]!r}."
            + suggestion(chosen, table.journal_names)
        )
    search = None
    if value := query.get("value"):
        contains = query.get("test") == "contains"
        search = Search(query.get("field", ""), value, contains, table.schema)
    heads = await asyncio.gather(*(seek(client, one.name) for one in journals))
    partitions = [
        PartitionReader(client, threads, one, head, search)
        for one, head in zip(journals, heads, strict=True)
    ]
    if to := query.get("to"):
        start = await _place_to_jump_to(to, partitions)
        if search is None:
            return await _around(partitions, start)
        return await _beside(partitions, start.following(), back=True)
    if after := query.get("after"):
        return await _beside(partitions, _parse(after), back=False)
    before = _parse(query["before"]) if query.get("before") else None
    return await _beside(partitions, before, back=True)


async def one_record(
    client: JournalClient, threads: Threads, name: str, number: int | None, offset: int | None
) -> dict[str, Any]:
    reader = PartitionReader(client, threads, await client.journal(name), await seek(client, name))
    if number is not None:
        return await reader.numbered(number)
    if offset is None:
        raise InvalidInputError("the link names no record. Give it a number or an offset.")
    return await reader.at_offset(offset)


async def _beside(
    partitions: list[PartitionReader], start: Place | None, *, back: bool
) -> dict[str, Any]:
    is_search = partitions[0].search is not None
    page = await walk(
        partitions, start, back=back, rows=ROWS_PER_PAGE, seconds=WALK_SECONDS, is_search=is_search
    )
    behind = start if page.has_behind and start and start.time else None
    if back:
        return _answer(page.found, page.onward, behind, page)
    return _answer(page.found[::-1], behind, page.onward, page)


async def _around(partitions: list[PartitionReader], start: Place) -> dict[str, Any]:
    ahead = await walk(partitions, start, back=False, rows=ROWS_AHEAD, seconds=WALK_SECONDS)
    rest = ROWS_PER_PAGE - len(ahead.found)
    behind = await walk(partitions, start, back=True, rows=rest, seconds=WALK_SECONDS)
    answer = _answer(ahead.found[::-1] + behind.found, behind.onward, ahead.onward, behind)
    if ahead.found:
        answer["target"] = ahead.found[0].place[1:]
    elif not ahead.onward and behind.found:
        answer["note"] = "No record is as late as that. These are the newest."
    return answer


def _answer(
    found: list[Found], older: Place | None, newer: Place | None, page: Page
) -> dict[str, Any]:
    return {
        "rows": [one.row for one in found],
        "older": older and _spell(older),
        "newer": newer and _spell(newer),
        "examined": page.examined,
        "reached": page.onward and page.onward.time,
    }


async def _place_to_jump_to(text: str, partitions: list[PartitionReader]) -> Place:
    """A number is looked for in the first partition that has it."""
    if match := _NUMBER.fullmatch(text):
        number = int(match[1].replace(",", ""))
        for partition in partitions:
            if number < (partition.head.number or 0):
                mark = await partition.seek(number=number)
                if (mark.number or 0) <= number:
                    return Place(mark.time, partition.name, number)
        longest = max(partitions, key=lambda one: one.head.number or 0)
        raise no_record(longest.name, number, longest.head)
    if _TIME_OF_DAY.fullmatch(text):
        hour, _, rest = text.partition(":")
        text = f"{datetime.datetime.now(datetime.UTC).date()}T{hour:0>2}:{rest}"
    return Place(unix_micros("the time", text), "", 0)


def _spell(place: Place) -> str:
    return f"{place.time}:{place.number}:{place.partition}"


def _parse(text: str) -> Place:
    if not (match := _PLACE.fullmatch(text)):
        raise InvalidInputError(f"{text[:200]!r} is no place in a table. Start from the newest.")
    return Place(int(match[1]), match[3], int(match[2]))
