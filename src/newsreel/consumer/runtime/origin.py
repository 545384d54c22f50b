"""Where a shard begins to read each of its sources."""

import asyncio
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.first_start import FirstStart
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.places import at_beginning, at_offset, at_time
from newsreel.messages.subscribe.resuming import resumed
from newsreel.model.values import Journal


class Origin:
    """It belongs to the loop."""

    def __init__(self, process: ProcessContext) -> None:
        self._client = process.client
        self._keys = process.keys

    async def starts(
        self,
        journals: Sequence[Journal],
        floors: Mapping[str, int],
        saved: Mapping[str, JournalPosition],
    ) -> dict[str, JournalPosition]:
        first = FirstStart("", {}, 0)
        is_new = any(journal.name not in saved for journal in journals)
        if is_new and (entry := await self._keys.get(records.START)):
            first = records.decode(entry, FirstStart)
        found = await asyncio.gather(
            *(self._start(one, floors[one.name], saved.get(one.name), first) for one in journals)
        )
        return {journal.name: start for journal, start in zip(journals, found, strict=True)}

    async def _start(
        self, journal: Journal, floor: int, saved: JournalPosition | None, first: FirstStart
    ) -> JournalPosition:
        """A floor that is raised passes over just the records below it. A shard that begins at
        one leaves out the transactions that it cuts."""
        if saved is not None and saved.offset >= floor:
            return await resumed(self._client, journal, saved)
        if saved is None:
            start = await self._first_start(journal, first)
            if start.offset >= floor:
                return start
        raised = await at_offset(self._client, journal, floor)
        if saved is None:
            raised.hidden = [
                (one.producer, one.begin) for one in raised.producers if one.begin >= 0
            ]
        return _leaving_out(raised, saved or start)

    async def _first_start(self, journal: Journal, first: FirstStart) -> JournalPosition:
        revision, place = first.journals.get(journal.name, (None, None))
        if place is not None and revision == journal.created_revision:
            offset = max(place.offset, journal.first)
            return _leaving_out(await at_offset(self._client, journal, offset), place)
        if first.since:
            return await at_time(self._client, journal, first.since)
        return await at_beginning(self._client, journal)


def _leaving_out(start: JournalPosition, other: JournalPosition) -> JournalPosition:
    """Without the records that `other` leaves out either."""
    hidden = sorted({*start.hidden, *other.hidden})
    return replace(start, first_number=other.first_number, since=other.since, hidden=hidden)
