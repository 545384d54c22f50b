"""The console's page of one journal."""

from typing import Any

from newsreel.broker.context import Context
from newsreel.client.journals import JournalClient
from newsreel.gateway.console.heads import Heads
from newsreel.gateway.console.overview import journal_row, may_see_offsets
from newsreel.model.values import Journal
from newsreel.wire.auth.tokens import Capability, Claims
from newsreel.wire.messages import FRAGMENTS_PER_PAGE


def details(context: Context, heads: Heads, claims: Claims, journal: Journal) -> dict[str, Any]:
    spec, fragment = journal.spec, journal.spec.fragment
    return {
        "row": journal_row(context, spec, heads, may_see_offsets(claims)),
        "readable": claims.allows(Capability.READ),
        "created": journal.created_revision,
        "table": journal.table and journal.table.name,
        "gaps": journal.gaps,
        "stores": journal.stores,
        "schema": list((spec.schema or {}).items()),
        "settings": {
            "replication": spec.replication,
            "sync": spec.sync,
            "length": fragment.length,
            "flush_interval": fragment.flush_interval,
            "codec": fragment.compression_codec,
            "retention": fragment.retention,
        },
    }


async def fragments(client: JournalClient, name: str, offset: int) -> dict[str, Any]:
    """One page. Each is its offsets and, once stored, its file's size and time."""
    found = await client.fragments(name, offset, limit=FRAGMENTS_PER_PAGE)
    return {
        "fragments": [
            (one.begin, one.end, one.stored_size, int(one.mod_time))
            if one.stored
            else (one.begin, one.end)
            for one in found
        ],
        "more": len(found) == FRAGMENTS_PER_PAGE,
    }
