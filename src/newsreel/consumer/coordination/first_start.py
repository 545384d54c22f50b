"""An application's `start`, fixed once, so that every shard and every rebuild goes by the same."""

import contextlib

import msgspec
from msgspec.structs import replace

from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Keyspace, Put
from newsreel.consumer.coordination import records
from newsreel.consumer.definition import Definition
from newsreel.consumer.spec import ShardSpec
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.starts import resolve, time_of
from newsreel.model import envelope
from newsreel.model.errors import JournalNotFoundError
from newsreel.model.values import Journal


class FirstStart(msgspec.Struct, frozen=True):
    """Where the `asked` start lay in the journals of that time, each known by its revision.

    The positions lack their producers, which a seek finds again. `since` holds for other journals.
    """

    asked: str
    journals: dict[str, tuple[int, JournalPosition]]
    since: int


async def fix_start(definition: Definition, client: JournalClient, keys: Keyspace) -> None:
    """`keys` are the application's own."""
    start, asked = definition.cls.start, repr(definition.cls.start)
    while True:
        entry = await keys.get(records.START)
        if asked == (records.decode(entry, FirstStart).asked if entry else repr("beginning")):
            return
        journals = [] if start == "beginning" else await _sources(definition, client, keys)
        found = await resolve(client, journals, start) if journals else {}
        places = {
            one.name: (one.created_revision, replace(found[one.name], producers=[]))
            for one in journals
        }
        first = FirstStart(asked, places, time_of(start))
        put = Put(records.START, envelope.encode(first))
        if await keys.transact({records.START: entry.revision if entry else 0}, [put]):
            return


async def _sources(definition: Definition, client: JournalClient, keys: Keyspace) -> list[Journal]:
    selector = definition.record.sources
    journals = {one.name: one for one in await client.journals(selector)} if selector else {}
    for entry in (await keys.range(records.SPECS)).changed:
        for name in records.decode(entry, ShardSpec).journals:
            with contextlib.suppress(JournalNotFoundError):
                journals[name] = journals.get(name) or await client.journal(name)
    return list(journals.values())
