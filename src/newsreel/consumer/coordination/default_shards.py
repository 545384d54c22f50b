"""A shard for each source journal that no spec reads, also for those that come later."""

import asyncio
import contextlib
import logging

from newsreel.client.journals import JournalClient
from newsreel.client.tables import matching
from newsreel.client.watcher import REFRESH_SECONDS, Watcher
from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Membership
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.catalog import ShardNotFoundError
from newsreel.consumer.definition import Definition
from newsreel.consumer.recovery.log import LABEL as RECOVERY_LOG_LABEL
from newsreel.consumer.spec import ShardSpec, Source, default_id
from newsreel.formats.key_column import key_parser, mapping_for
from newsreel.formats.mapping import partition_of
from newsreel.model import envelope
from newsreel.model.errors import InvalidInputError, NewsreelError, TableNotFoundError
from newsreel.model.spec import Flags
from newsreel.model.values import Journal

log = logging.getLogger(__name__)

_WAITING_REFRESH_SECONDS = 0.25


class DefaultShards:
    """Every member lists the sources, to route queries by key. The oldest makes the shards."""

    def __init__(
        self, definition: Definition, client: JournalClient, mirror: Mirror, membership: Membership
    ) -> None:
        self._selector = definition.record.sources
        self._mapping = definition.cls.mapping
        self._client = client
        self._mirror = mirror
        self._membership = membership
        self._specs = mirror.key_range(records.SPECS, ShardSpec)
        self._journals: list[str] = []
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
        self._journals = [one.name for one in journals]
        self._writable = [one for one in journals if one.spec.flags != Flags.O_RDONLY]
        async with self._making:
            while (
                self._membership.oldest and not self._specs.unreadable and await self._make_some()
            ):
                pass

    async def complete(self) -> None:
        """Wait until every journal that is a source by now has its shard."""
        with contextlib.suppress(TableNotFoundError):
            await self.refresh()
        while not self._all_are_read():
            await asyncio.sleep(_WAITING_REFRESH_SECONDS)

    async def shard_of(self, key: object) -> str:
        """The shard that reads the journal which a publisher would choose for this key."""
        if not self._writable:
            await self.refresh()
        writable = self._writable
        journals = [one.name for one in writable] if self._selector else sorted(self._by_journal())
        if not journals:
            raise TableNotFoundError("the application has no source to publish to, so no keys.")
        if parse := key_parser([one.spec for one in writable]):
            key = parse(key)
        journal = journals[partition_of(key, journals, mapping_for(writable, self._mapping))]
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
        return all(name in self._by_journal() for name in self._journals)

    async def _make_some(self) -> bool:
        if self._all_are_read():
            return False
        # Specs that were applied a moment ago may read these.
        await self._mirror.catch_up()
        unread = [name for name in self._journals if name not in self._by_journal()]
        taken, puts = set(self._specs), []
        for name in unread[:MAX_TRANSACTION_OPERATIONS]:
            spec = ShardSpec(default_id(name, taken), (Source(name),), {records.DEFAULT_LABEL: ""})
            taken.add(spec.id)
            puts.append(Put(self._specs.key(spec.id), envelope.encode(spec)))
        revision = await self._mirror.keyspace.transact({put.key: 0 for put in puts}, puts)
        await self._mirror.reach(revision or 0)
        return bool(puts)
