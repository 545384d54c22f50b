"""Puts a table's record in a store before any file whose rows need it, and removes it after."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from newsreel.broker.catalog.table_index import TableIndex
from newsreel.broker.storage.calls import Work
from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.model import envelope
from newsreel.model.errors import InvalidInputError, StoreError, UnavailableError
from newsreel.model.table import TableRecord
from newsreel.store.table_notes import delete_table_notes, read_version, write_table_note

InStore = Callable[[Work, Iterable[str], Callable[[], Any]], Awaitable[Any]]


@dataclass
class _Copy:
    """What this broker has seen to in one store. `gone` has the ids of the name's past tables."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    record: TableRecord | None = None
    is_renewed: bool = False
    gone: set[str] = field(default_factory=set)
    # The ids of those that have ended, and whose last records are yet to be noted.
    ended: set[str] = field(default_factory=set)


class NotedTables:
    def __init__(
        self,
        mirror: Mirror,
        tables: TableIndex,
        in_store: InStore,
        stores_of: Callable[[str], Iterable[str]],
    ) -> None:
        self._stores_of = stores_of
        self._mirror = mirror
        self._tables = tables
        self._in_store = in_store
        # By table, and then by store.
        self._copies: dict[str, dict[str, _Copy]] = {}
        # Each table's last record, and the history of the keyspace that it is from.
        self._last: dict[str, tuple[TableRecord, str]] = {}
        self._last_ended: dict[str, tuple[TableRecord, str]] = {}
        # Tables whose past selves have notes to be removed, or to be written a last time.
        self.to_remove: dict[str, None] = {}
        self.on_removal: Callable[[], None] = lambda: None
        tables.records.on_change(self._on_change)
        tables.ended.on_change(self._on_ended_change)

    async def ensure(self, store: str, journal: str, work: Work, *, renew: bool = False) -> None:
        """Return once the store has the record of the journal's table, as this broker knows it.

        That covers every byte that this broker may upload: it either took the append itself, or
        learned of it from an epoch record that was written after the table's.
        """
        if (record := self._tables.of(journal)) is None:
            return
        copy = self._copies.setdefault(record.name, {}).setdefault(store, _Copy())
        async with copy.lock:
            await self._remove(store, record.name, copy, work)
            if (record := self._tables.get(record.name)) is None:
                return
            renew = renew and not copy.is_renewed
            if copy.record is not record or renew:
                noted = replace(record, source="")
                write = functools.partial(write_table_note, store, noted, renew=renew)
                if (version := await self._in_store(work, [store], write)) > record.version:
                    await self._recover(store, record, version, work)
                copy.record, copy.is_renewed = record, copy.is_renewed or renew

    def doubt(self) -> None:
        """Look again at each note when it is next needed, since a lifecycle rule may take it."""
        for copies in self._copies.values():
            for copy in copies.values():
                copy.record, copy.is_renewed = None, False

    async def remove_gone(self) -> None:
        """One store's failure does not keep the others' notes."""
        removals = [self._remove_everywhere(table) for table in self.to_remove]
        for outcome in await asyncio.gather(*removals, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _recover(self, store: str, ours: TableRecord, version: int, work: Work) -> None:
        """A keyspace that was put back from a backup lacks versions that stored rows may need."""
        records = self._tables.records
        with contextlib.suppress(UnavailableError):
            await self._mirror.catch_up()
            revision, own = records.revision(ours.name), self._tables.get(ours.name)
            if own is None or own.id != ours.id or own.version >= version:
                return
            read = functools.partial(read_version, store, own, version)
            if (later := await self._in_store(work, [store], read)) is not None:
                key, value = (
                    records.key(own.name),
                    envelope.encode(replace(later, source=own.source)),
                )
                await self._mirror.keyspace.transact({key: revision}, [Put(key, value)])

    async def _remove_everywhere(self, table: str) -> None:
        copies = self._copies.get(table, {})
        while store := next(
            (store for store, copy in copies.items() if copy.gone or copy.ended), None
        ):
            async with copies[store].lock:
                await self._remove(store, table, copies[store], Work.NOTE)
        self.to_remove.pop(table, None)
        if self._tables.get(table) is None and not any(
            one.name == table for one, _ in self._last_ended.values()
        ):
            self._copies.pop(table, None)

    async def _remove(self, store: str, table: str, copy: _Copy, work: Work) -> None:
        for id in sorted(copy.ended):
            if (row := self._tables.ended.get(id)) is not None:
                write = functools.partial(write_table_note, store, row.value)
                await self._in_store(work, [store], write)
            copy.ended.discard(id)
        copy.gone = {id for id in copy.gone if id not in self._tables.ended.entries}
        if gone := set(copy.gone):
            await self._in_store(work, [store], lambda: delete_table_notes(store, table, gone))
            copy.gone -= gone

    def _on_ended_change(self, id: str) -> None:
        if id in self._tables.ended.unreadable:
            return
        row, history = self._tables.ended.get(id), self._mirror.history
        record, seen_in = (row.value, history) if row else self._last_ended.pop(id, (None, ""))
        if record is None or seen_in != history:
            return
        if row is not None:
            self._last_ended[id] = (record, history)
        copies = self._copies.setdefault(record.name, {})
        for journal in record.former:
            with contextlib.suppress(InvalidInputError, StoreError):
                for store in self._stores_of(journal):
                    copies.setdefault(store, _Copy())
        for copy in copies.values():
            (copy.ended if row else copy.gone).add(id)
        self.to_remove[record.name] = None
        self.on_removal()

    def _on_change(self, table: str) -> None:
        if table in self._tables.records.unreadable:
            return
        record, history = self._tables.get(table), self._mirror.history
        last, seen_in = self._last.pop(table, (None, ""))
        if record is not None:
            self._last[table] = (record, history)
            for copy in self._copies.get(table, {}).values():
                copy.gone.discard(record.id)
        # One that was lost with the keyspace, or only copied here, leaves its note for a restore.
        if (
            last
            and not last.source
            and seen_in == history
            and not (record and record.id == last.id)
        ):
            for copy in self._copies.get(table, {}).values():
                copy.gone.add(last.id)
            self.to_remove[table] = None
            self.on_removal()
