"""How far a stream is behind, as its progress reports show it."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.counts import Lag, lag_at
from newsreel.client.journals import JournalClient
from newsreel.client.tables import Table
from newsreel.model.errors import InvalidInputError
from newsreel.spark.source.block_index import JournalSpan

# By unit, the keys that a source's latest offset has.
LAG_KEYS = {unit: f"lag{unit.title()}" for unit in Lag._fields}
# The batch waits for the count, which takes longer only for history that has no index yet.
_COUNT_SECONDS = 1.0


def lag_of(client: BlockingJournalClient, table: Table, unread: Sequence[JournalSpan]) -> Lag:
    journals = {journal.name: journal for journal in table.journals}

    async def count(aio: JournalClient) -> Lag:
        async with asyncio.timeout(_COUNT_SECONDS):
            lags = (lag_at(aio, journals[name], begin, end) for name, begin, end in unread)
            return Lag.of_all(await asyncio.gather(*lags))

    try:
        return inner(client).call(count)
    except TimeoutError:
        return Lag(sum(end - begin for _, begin, end in unread), None, None)


def reported(behind: Lag) -> dict[str, float | None]:
    return {key: getattr(behind, unit) for unit, key in LAG_KEYS.items()}


def lag(progress: Any, unit: Literal["bytes", "records", "seconds"] = "bytes") -> float | None:
    """What a batch left unread, of what there was when it began.

    Give it `query.lastProgress`, or the progress of a listener's event. In "seconds" it is the age
    that the oldest of those records had then. It is None before the first report, for a query
    that reads no journal, and for records that have yet to be counted.
    """
    if unit not in LAG_KEYS:
        raise InvalidInputError(f"a lag is in bytes, records or seconds, not in {unit!r}.")
    if progress is None:
        return None
    latest = (source["latestOffset"] for source in json.loads(progress.json)["sources"])
    lags = [
        Lag(*map(each.get, LAG_KEYS.values()))  # type: ignore[arg-type]
        for each in latest
        if isinstance(each, Mapping) and LAG_KEYS["bytes"] in each
    ]
    return getattr(Lag.of_all(lags), unit) if lags else None
