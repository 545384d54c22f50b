"""A shard for each source journal that no spec reads, also for those that come later.

A shard that has all of a table's keys gets the table's new partitions instead.
"""

import asyncio
import contextlib
import logging

from msgspec.structs import replace

from newsreel.client.journals import JournalClient
from newsreel.client.tables import Table, matching
from newsreel.client.watcher import REFRESH_SECONDS, Watcher
from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Membership
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.catalog import ShardNotFoundError
from newsreel.consumer.coordination.layout import whole_readers
from newsreel.consumer.definition import Definition
from newsreel.consumer.recovery.log import LABEL as RECOVERY_LOG_LABEL
from newsreel.consumer.spec import ShardSpec, Source, default_id
from newsreel.formats.keys.label import mapping_for
from newsreel.formats.keys.mapping import partition_of
from newsreel.messages.publish.partitions import Rule, rule_of
from newsreel.model import envelope
from newsreel.model.errors import InvalidInputError, NewsreelError, TableNotFoundError
from newsreel.model.spec import Flags
from newsreel.model.table import TableRecord
from newsreel.model.values import Journal

log = logging.getLogger(__name__)

_WAITING_REFRESH_SECONDS = 0.25


class DefaultShards:
    """Every member lists the sources, to route queries by key. The oldest makes the shards."""

    def __init__(
        self, definition: Definition, client: JournalClient, mirror: Mirror, membership: Membership
    ) -> None:
        self._selector = definition.record.sources
        self._routes_by_key = definition.record.routes_by_key
        self._mapping = definition.cls.mapping
        self._client = client
        self._mirror = mirror
        self._membership = membership
        self._specs = mirror.key_range(records.SPECS, ShardSpec)
        self._journals: list[Journal] = []
        # If the sources are partitions of one keyed table.
        self._key: Rule | None = None
        self._writable: list[Journal] = []
        self._readers: dict[str, list[str]] | None = None
        self._complaint = ""
        self._making = asyncio.Lock()
        self._specs.on_change(self._forget_readers)

    async def run(self) -> None:
        if not self._selector and not self._specs:
            log.warning(
                "The application has no `sources`, so it waits for `newsreel shards apply`."
            )
        if self._selector:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_sources())
                tasks.create_task(self._mend())

    async def _watch_sources(self) -> None:
        watcher = Watcher(self._client)
        while True:
            await self._refresh_or_complain()
            with contextlib.suppress(NewsreelError):
                await watcher.wait(REFRESH_SECONDS if self._journals else _WAITING_REFRESH_SECONDS)

    async def _mend(self) -> None:
        """A source may lack its shard with no change to journals, as when the oldest has died."""
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            if self._membership.oldest and not self._all_are_read():
                await self._refresh_or_complain()

    async def _refresh_or_complain(self) -> None:
        try:
            await self.refresh()
            self._complaint = ""
        except NewsreelError as error:
            if str(error) != self._complaint:
                log.warning("Waiting for the sources %r: %s", self._selector, error)
            self._complaint = str(error)

    async def refresh(self) -> None:
        if not self._selector:
            return
        journals = await self._sources()
        self._journals, record = journals, Table(self._selector, journals, self._selector).record
        self._key = rule_of(record)
        self._writable = [one for one in journals if one.spec.flags != Flags.O_RDONLY]
        async with self._making:
            while (
                self._membership.oldest and not self._specs.unreadable and await self._make_some()
            ):
                pass

    async def complete(self) -> None:
        """Wait until every journal that is a source by now has its shard."""
        while True:
            with contextlib.suppress(TableNotFoundError):
                await self.refresh()
            if self._all_are_read():
                return
            await asyncio.sleep(_WAITING_REFRESH_SECONDS)

    async def shard_of(self, key: object) -> str:
        """The shard that reads the journal which a publisher would choose for this key."""
        if not self._writable:
            await self.refresh()
        journal = self._journal_of(key)
        if journal not in self._by_journal():
            await self.complete()
        readers = self._by_journal().get(journal, [])
        if not readers:
            raise ShardNotFoundError(f"this key is in {journal!r}, which no shard reads yet.")
        if len(readers) > 1:
            raise InvalidInputError(
                f"this key is in {journal!r}, which {len(readers)} shards read. "
                f"Name one, as in ?shard={readers[0]}"
            )
        return readers[0]

    def _journal_of(self, key: object) -> str:
        if self._key is not None:
            return self._key.partitions[self._key.partition_for(key)]
        writable = self._writable
        journals = [one.name for one in writable] if self._selector else sorted(self._by_journal())
        if not journals:
            raise TableNotFoundError("the application has no source to publish to, so no keys.")
        return journals[partition_of(key, journals, mapping_for(writable, self._mapping))]

    async def _sources(self) -> list[Journal]:
        matched = await matching(self._client, self._selector)
        # A broad selector must not make shards that read the logs of shards, and so on for ever.
        if journals := [one for one in matched if RECOVERY_LOG_LABEL not in one.spec.labels]:
            return journals
        raise TableNotFoundError(
            f"only recovery logs match the selector {self._selector!r}, and they are no sources. "
            "See the labels with `newsreel journals list`."
        )

    def _forget_readers(self, _: str) -> None:
        self._readers = None

    def _by_journal(self) -> dict[str, list[str]]:
        """Each source's shards. Disabled ones count only where there is no other."""
        if self._readers is None:
            enabled: dict[str, list[str]] = {}
            disabled: dict[str, list[str]] = {}
            for id, row in sorted(self._specs.items()):
                for journal in row.value.journals:
                    (disabled if row.value.disable else enabled).setdefault(journal, []).append(id)
            self._readers = disabled | enabled
        return self._readers

    def _all_are_read(self) -> bool:
        return all(one.name in self._by_journal() for one in self._journals)

    async def _make_some(self) -> bool:
        if self._all_are_read():
            return False
        # Specs that were applied a moment ago may read these.
        await self._mirror.catch_up()
        unread = [one for one in self._journals if one.name not in self._by_journal()]
        tables = {one.table.name: one.table for one in unread if one.table}
        heirs = {name: self._heirs(record) for name, record in tables.items()}
        taken, specs = set(self._specs), dict[str, ShardSpec]()
        for journal in unread:
            source, record = Source(journal.name), journal.table
            if record and record.next_cut:
                continue
            for id in heirs[record.name] if record else ():
                spec = specs.get(id) or self._specs[id].value
                specs[id] = replace(spec, sources=(*spec.sources, source))
            if not (record and heirs[record.name]):
                id = default_id(journal.name, taken)
                specs[id] = ShardSpec(id, (source,), {records.DEFAULT_LABEL: ""})
                taken.add(id)
        some = list(specs.values())[:MAX_TRANSACTION_OPERATIONS]
        puts = [Put(self._specs.key(spec.id), envelope.encode(spec)) for spec in some]
        expect = {self._specs.key(spec.id): self._specs.revision(spec.id) for spec in some}
        if puts:
            await self._mirror.reach(await self._mirror.keyspace.transact(expect, puts) or 0)
        return bool(puts)

    def _heirs(self, record: TableRecord) -> list[str]:
        """The shards that are to read the table's new partitions, in place of new shards."""
        if not record.cuts or not (record.had_keys_before_layout or self._routes_by_key):
            return []
        return whole_readers(record, [row.value for row in self._specs.values()])
