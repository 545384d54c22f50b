"""Changes to tables' records that no journal's spec asks for: altering, pausing and migrating."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from newsreel.broker.catalog.departures import without_spent
from newsreel.broker.catalog.table_specs import (
    check_members_know,
    current_record,
    has_rows,
    not_ours,
    within_limit,
)
from newsreel.broker.context import Context
from newsreel.broker.hosted_journal import HostedJournal
from newsreel.broker.scheduling import Chore, in_turns
from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.cluster.keyspace.mirror import KeyRange
from newsreel.model import envelope
from newsreel.model.errors import (
    ConflictError,
    NewsreelError,
    StoreError,
    UnavailableError,
)
from newsreel.model.table import MAX_RECORD_BYTES, Stamp, TableRecord
from newsreel.model.table_changes import (
    Alteration,
    altered,
    awaits_keys,
    check_keys_stay,
    depends_on_rows,
    repartitioned,
    resumed,
    with_keys,
)
from newsreel.model.values import Head
from newsreel.wire import messages as wire

# Whoever paused a table has this long to finish, before the oldest broker resumes it.
PAUSE_SECONDS = 5.0
_HEADS_SECONDS = 4.0
_HEADS_AT_ONCE = 32
# Any writer may ask for a cut, and must leave the table's owner room to change it.
_MAX_BYTES_AFTER_CUT = MAX_RECORD_BYTES * 3 // 4


class Tables:
    def __init__(self, context: Context, journal: Callable[[str], HostedJournal]) -> None:
        self._context = context
        self._journal = journal
        self._index = index = context.tables
        # Tables whose record may lag behind their journals' specs.
        self._unreviewed: set[str] = set()
        self._unreviewed_ended: set[str] = set()
        self._is_oldest = False
        # Tables that are to record that their writers go by keys.
        self._keyed: dict[str, Stamp] = {}
        # When this broker first saw each paused table at its present version.
        self._paused_at: dict[str, float] = {}
        warn = functools.partial(context.warn, "bring a table's record up to date")
        self.chore = Chore(context.env, warn, self._review, lambda: None, PAUSE_SECONDS)
        index.on_respecified = lambda table: self._unreviewed.add(table)
        index.on_keyed_append = self._on_keyed_append
        index.records.on_change(self._on_record_change)
        index.ended.on_change(self._unreviewed_ended.add)
        context.epochs.on_change(self._on_journal_change)
        context.specs.on_change(self._on_journal_change)

    def tick(self) -> None:
        context = self._context
        # Brokers of release 0.1.0 do not count, since they review nothing.
        able = (row for row in context.members.values() if row.value.knows_tables)
        oldest = min(able, key=lambda row: row.create_revision, default=None)
        was_oldest = self._is_oldest
        self._is_oldest = bool(
            oldest and oldest.value.id == context.id and context.membership.joined
        )
        if not self._is_oldest:
            self._unreviewed.clear()
            self._unreviewed_ended.clear()
        elif not was_oldest:
            self._unreviewed.update(self._index.members, self._index.records)
            self._unreviewed_ended.update(self._index.ended)
        if self._unreviewed or self._unreviewed_ended or self._paused_at:
            self.chore.wake()

    async def answer(self, call: wire.ChangeTable) -> tuple[TableRecord | None, dict[str, int]]:
        table, stamp = call.table, call.stamp
        match call.step:
            case "describe":
                return await self.record(table), {}
            case "pause":
                record = await self._change(table, stamp, _paused)
                return record, await self.heads(record.partitions)
            case "resume":
                await self._change(table, stamp, lambda record: record)
            case "cut":
                await self.check_can_resume(sorted(self._index.members.get(table, ())))
                await self._change(table, stamp, _cut)
            case change:
                return await self._change(table, stamp, lambda one: self._alter(one, change)), {}
        return await self.resume(table), {}

    async def record(self, table: str) -> TableRecord | None:
        """Its record as the keyspace has it, which is brought up to date first."""
        while True:
            await self._context.catch_up()
            record = current_record(self._context, table)
            if record == self._index.get(table) or await self.store(table, record):
                return record

    async def finish_cut(self, table: str) -> None:
        if (record := self._index.get(table)) is not None and record.next_cut is not None:
            await self.resume(table)

    async def resume(self, table: str) -> TableRecord | None:
        while (
            (record := self._index.get(table)) is not None and record.paused and not record.source
        ):
            cut = record.next_cut
            names = [name for name in record.partitions if cut and name in cut.offsets]
            heads = await self.heads(names)
            if self._index.get(table) is record and not await self.store(
                table, resumed(record, heads)
            ):
                await self._context.catch_up()
        return record

    async def check_can_resume(self, partitions: Sequence[str]) -> None:
        """Before a cut, or one partition with no primary would keep all the others paused."""
        await self.heads([one for one in partitions if self._context.record(one).members])

    async def heads(self, names: Sequence[str]) -> dict[str, int]:
        """Where these end, once their primaries know all that this broker knows."""
        revision, places = self._context.mirror.revision, asyncio.Semaphore(_HEADS_AT_ONCE)

        async def head(name: str) -> int:
            async with places:
                try:
                    async with asyncio.timeout(_HEADS_SECONDS):
                        return await self._head(name, revision)
                except (TimeoutError, UnavailableError):
                    raise UnavailableError(
                        f"the table cannot change until {name!r} has a working primary broker."
                    ) from None

        tasks = [asyncio.create_task(head(name)) for name in names]
        try:
            return dict(zip(names, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

    def _alter(self, record: TableRecord, change: Alteration) -> TableRecord:
        changed = altered(record, change)
        if has_rows(self._context, record):
            check_keys_stay(record, changed)
        if not depends_on_rows(record, changed):
            return changed
        # Its caller has checked the rows, which cannot have grown since.
        if has_rows(self._context, record) and not record.paused:
            raise ConflictError(f"{record.name!r} must be paused while its rows are checked.")
        return replace(changed, paused=record.next_cut is not None)

    async def _head(self, name: str, revision: int) -> int:
        context, record = self._context, self._context.record(name)
        if not record.number:
            journal = self._journal(name)
            # Its files, if it has any, are Gazette's or another cluster's.
            with contextlib.suppress(StoreError):
                await journal.listing.follow(journal.fragment_spec.refresh_interval)
            return journal.listed_head
        if not record.members:
            return record.start
        primary = next(iter(context.route(name)), context.id)
        if primary == context.id:
            return (await self._journal(name).settled_head(revision)).offset
        link = await context.peers.link_to(primary)
        return (await link.call(wire.Stat(0, name, revision), Head)).offset

    async def _change(
        self, table: str, stamp: Stamp, change: Callable[[TableRecord], TableRecord]
    ) -> TableRecord:
        record = await self.record(table)
        if record is not None and record.stamp == stamp:
            if record.source:
                raise not_ours(record)
            # Not checked when it resumes, since a cut's offsets must not keep it paused.
            changed = within_limit(change(record))
            check_members_know(self._context, record, changed)
            if changed == record or await self.store(table, changed):
                return changed
        raise ConflictError(f"table {table!r} was changed meanwhile. Look at it, and try again.")

    async def store(self, table: str, record: TableRecord | None) -> bool:
        """Compare-and-set, against the record that this broker has now."""
        return await self._store(self._index.records, table, record)

    async def store_ended(self, id: str, record: TableRecord | None) -> bool:
        return await self._store(self._index.ended, id, record)

    async def _store(
        self, records: KeyRange[TableRecord], name: str, record: TableRecord | None
    ) -> bool:
        key, mirror = records.key(name), self._context.mirror
        write = Delete(key) if record is None else Put(key, envelope.encode(record))
        revision = await mirror.keyspace.transact({key: records.revision(name)}, [write])
        if revision is not None:
            await mirror.reach(revision)
        return revision is not None

    async def _review(self) -> None:
        """One table's trouble does not keep the others waiting."""
        await self._record_keys()
        now, failure = self._context.env.monotonic(), None
        # The oldest may be the one that cannot reach a partition's primary.
        limit = PAUSE_SECONDS if self._is_oldest else 2 * PAUSE_SECONDS
        overdue = {table for table, at in self._paused_at.items() if now - at > limit}
        due, self._unreviewed = self._unreviewed | overdue, set()
        async for table in in_turns(sorted(due - self._index.records.unreadable.keys())):
            try:
                if current_record(self._context, table) != self._index.get(table):
                    await self.record(table)
                    await self.finish_cut(table)
                if table in overdue:
                    await self.resume(table)
            except NewsreelError as error:
                self._unreviewed.add(table)
                failure = error
                # Nobody else is finishing this cut, and appends wait for it.
                if (record := self._index.get(table)) and record.next_cut is not None:
                    self._paused_at[table] = float("-inf")
        async for id in in_turns(sorted(self._unreviewed_ended)):
            await self._review_ended(id)
        if failure is not None:
            raise failure

    async def _record_keys(self) -> None:
        """One try each, since a writer that still waits asks again."""
        while self._keyed:
            table, stamp = self._keyed.popitem()
            if (record := await self.record(table)) is not None and awaits_keys(record, stamp):
                await self.store(table, with_keys(record))

    def _on_keyed_append(self, table: str, stamp: Stamp) -> None:
        self._keyed[table] = stamp
        self.chore.wake()

    async def _review_ended(self, id: str) -> None:
        """It goes with the last of its rows."""
        while (row := self._index.ended.get(id)) is not None:
            if (kept := without_spent(self._context, row.value)) is row.value:
                break
            if not await self.store_ended(id, kept if kept.left else None):
                await self._context.catch_up()
        self._unreviewed_ended.discard(id)

    def _on_journal_change(self, name: str) -> None:
        if (record := self._index.awaiting(name)) is not None:
            if record.partitions:
                self._unreviewed.add(record.name)
            else:
                self._unreviewed_ended.add(record.id)

    def _on_record_change(self, table: str) -> None:
        record = self._index.get(table)
        if record is not None and record.paused and not record.source:
            self._paused_at[table] = self._context.env.monotonic()
        else:
            self._paused_at.pop(table, None)


def _cut(record: TableRecord) -> TableRecord:
    return within_limit(repartitioned(record, record), _MAX_BYTES_AFTER_CUT)


def _paused(record: TableRecord) -> TableRecord:
    return replace(record, version=record.version + 1, paused=True)
