"""The figures of a table's page, and the row counts of the first page."""

import asyncio
import hashlib
from collections.abc import Iterable
from typing import Any

from newsreel.broker.context import Context
from newsreel.client.counts import count_records
from newsreel.client.tables import require_table, tables_of
from newsreel.formats.framing import short_name_of
from newsreel.gateway.console.heads import Heads
from newsreel.gateway.console.overview import Totals, journal_row, may_see_offsets
from newsreel.gateway.doors import Caller
from newsreel.model.epoch import LOST
from newsreel.model.labels import CONTENT_TYPE, TABLE
from newsreel.model.schema import JSON_LINES
from newsreel.model.values import Journal
from newsreel.wire.auth.tokens import Capability

_MAX_KEPT_COUNTS = 100_000


class RowCounts:
    """A partition is counted again only when it has changed, so an idle table costs no calls."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kept: dict[str, tuple[object, int]] = {}

    async def of(self, caller: Caller, heads: Heads, journals: Iterable[Journal]) -> int | None:
        counts = await asyncio.gather(*(self._of_one(caller, heads, one) for one in journals))
        return None if None in counts else sum(filter(None, counts))

    async def _of_one(self, caller: Caller, heads: Heads, journal: Journal) -> int | None:
        if not caller.claims.allows(Capability.READ):
            return None
        state, kept = _state_of(self._context, heads, journal), self._kept.get(journal.name)
        if state and kept and kept[0] == state:
            return kept[1]
        if (count := await count_records(caller.client, [journal])) is not None:
            if len(self._kept) >= _MAX_KEPT_COUNTS:
                self._kept.clear()
            self._kept[journal.name] = state, count
        return count


def _state_of(context: Context, heads: Heads, journal: Journal) -> object:
    """It changes whenever a partition's records may have. None if its head is not known."""
    head = journal_row(context, journal.spec, heads, True).head
    version = journal.table and journal.table.version
    return None if head is None else (journal.revision, version, journal.gaps, head)


async def row_counts(
    counts: RowCounts, heads: Heads, caller: Caller, names: list[str]
) -> list[tuple[str, int | None]]:
    listed = await caller.client.journals(f"{TABLE} in ({','.join(names)})") if names else []
    tables = tables_of(listed)
    rows = await asyncio.gather(*(counts.of(caller, heads, table.journals) for table in tables))
    return [(table.name, count) for table, count in zip(tables, rows, strict=True)]


async def details(
    context: Context, counts: RowCounts, heads: Heads, caller: Caller, name: str
) -> dict[str, Any]:
    table = await require_table(caller.client, name)
    totals, offsets = Totals(name), may_see_offsets(caller.claims)
    for journal in table.journals:
        totals.add(journal_row(context, journal.spec, heads, offsets))
    lossy = (one for one in table.journals if any(gap.reason == LOST for gap in one.gaps))
    states = [_state_of(context, heads, journal) for journal in table.journals]
    is_known = offsets and all(states)
    return {
        "state": hashlib.sha256(repr(states).encode()).hexdigest() if is_known else None,
        "name": table.name,
        "id": table.record and table.record.id,
        "readable": caller.claims.allows(Capability.READ),
        "offsets": offsets,
        "framing": short_name_of(table.journals[0].spec.label(CONTENT_TYPE, JSON_LINES)),
        "key": table.record and table.record.key,
        "columns": list((table.schema or {}).items()),
        "partitions": table.journal_names,
        "lost": [journal.name for journal in lossy],
        "rows": await counts.of(caller, heads, table.journals),
        "totals": totals,
    }
