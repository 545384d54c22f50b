"""The console's page of one journal."""

import contextlib
from typing import Any

from newsreel.broker.context import Context
from newsreel.client.journals import JournalClient
from newsreel.gateway.console.heads import Heads
from newsreel.gateway.console.overview import journal_row, may_see_offsets
from newsreel.model.errors import GapError
from newsreel.model.values import Journal
from newsreel.wire.auth.tokens import Capability, Claims
from newsreel.wire.messages import FRAGMENTS_PER_PAGE

TAIL_BYTES = 32 << 10
# A stored file is checked whole before any of it is read, which a glance is not worth.
MAX_TAILED_FILE_BYTES = 64 << 20


def details(context: Context, heads: Heads, claims: Claims, journal: Journal) -> dict[str, Any]:
    spec, fragment = journal.spec, journal.spec.fragment
    return {
        "row": journal_row(context, spec, heads, may_see_offsets(claims)),
        "readable": claims.allows(Capability.READ),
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


async def tail(client: JournalClient, name: str, offset: int | None) -> dict[str, Any]:
    """What follows `offset`, or just the newest bytes of that. `torn` ones may begin mid-line."""
    head = (await client.head(name)).offset
    begin = min(head, max(offset or 0, head - TAIL_BYTES))
    torn = begin > (offset or 0)
    if begin < head and (torn or offset is None):
        for file in await client.fragments(name, begin, limit=1):
            if file.stored and file.end - file.begin > MAX_TAILED_FILE_BYTES:
                begin, torn = min(head, file.end), False
    data = bytearray()
    while begin + len(data) < head:
        try:
            async with contextlib.aclosing(client.read(name, begin, end=head)) as chunks:
                async for chunk in chunks:
                    data += chunk.data
            break
        except GapError as gap:
            begin, torn, data = min(head, gap.end), False, bytearray()
    return {"begin": begin, "torn": torn, "data": data}
