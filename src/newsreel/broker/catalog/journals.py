"""Checks changes to journals' specs, and writes them to the keyspace."""

import asyncio
import bisect
import collections
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.broker.catalog import departures
from newsreel.broker.catalog.table_specs import (
    Records,
    check_members_know,
    records_after,
    within_limit,
)
from newsreel.broker.catalog.tables import Tables
from newsreel.broker.context import Context
from newsreel.broker.scheduling import in_turns
from newsreel.broker.storage.calls import Work
from newsreel.cluster.keyspace.base import (
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_OPERATIONS,
    Delete,
    Put,
)
from newsreel.model import envelope
from newsreel.model.errors import (
    ConflictError,
    InvalidInputError,
    InvalidSpecError,
    NewerFormatError,
    StoreError,
    UnavailableError,
)
from newsreel.model.fragment import Codec
from newsreel.model.gaps import may_have_bytes
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.names import is_internal, reserved_name
from newsreel.model.schema import Schema, check_evolution, may_round
from newsreel.model.spec import MAX_SPEC_BYTES, Change, Flags, JournalSpec, spec_too_large
from newsreel.model.table import TableRecord, record_for, tables_named
from newsreel.model.table_changes import moves_keys
from newsreel.model.values import Applied
from newsreel.records.index import left_behind
from newsreel.store.fragments import list_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.tenancy import POLL_SECONDS, holder_of
from newsreel.store.urls import local_folder

# Every creation rewrites this key, so that two brokers cannot make nested names at once.
_CREATION_KEY = "journal-names"
# How long a change waits for a store's notes, and then for the answer of the cluster they name.
_LOOK_SECONDS = 1.0
_ANSWER_SECONDS = 2 * POLL_SECONDS


Decide = Callable[[Context, Sequence[Change]], Records]


class _Write(NamedTuple):
    change: Change
    outcome: str
    revision: int
    size: int
    tables: frozenset[str]


class Catalog:
    def __init__(self, context: Context, tables: Tables) -> None:
        self._context = context
        self.tables = tables
        # Each raises if a table must not deal its keys anew, as from one record to the other.
        self.layout_checks: list[Callable[[TableRecord, TableRecord], Awaitable[None]]] = []
        self._creations = context.mirror.key_range(_CREATION_KEY, str)
        self.on_deleted: list[Callable[[str], None]] = []
        # Each raises if a store has lost something of the journals that are written to it.
        self.store_checks: list[Callable[[str, list[str]], Awaitable[None]]] = []
        self._applying = asyncio.Lock()
        # Of every journal that has a spec or has had bytes, in order.
        self.names: list[str] = []
        context.specs.on_change(self._track_name)
        context.epochs.on_change(self._track_name)

    async def apply(
        self,
        changes: Sequence[Change],
        dry_run: bool,
        check: Callable[[Change], None] = lambda _: None,
        decide: Decide = records_after,
    ) -> list[Applied]:
        """All is checked first. Changes that fit one transaction then apply all or none.

        `decide` says what they do to tables.
        """
        context = self._context
        await _check_request(changes)
        outcomes: dict[str, Applied] = {}
        touched: set[str] = set()
        async with self._applying:
            while len(outcomes) < len(changes):
                await context.mirror.catch_up()
                left = [change for change in changes if change.name not in outcomes]
                # Before judging, so that a name made meanwhile fails the write.
                creation = self._creations.revision("")
                async for change in in_turns(left):
                    check(change)
                    self._check_revision(change)
                records = decide(context, changes)
                touched.update(records)
                await self._check_tables(records, check)
                writes = []
                new_stores: dict[str, str] = {}
                async for given in in_turns(left):
                    change = _as_its_table_has_it(given, records)
                    outcome = self._judge(change)
                    revision, current = (
                        context.specs.revision(change.name),
                        context.spec(change.name),
                    )
                    store = self._written_store(change.spec)
                    if store and store != self._written_store(current):
                        new_stores.setdefault(store, change.name)
                    if outcome == "updated" and change.spec is not None:
                        await self._check_history_stays(change.spec)
                    if dry_run or outcome == "unchanged":
                        outcomes[change.name] = Applied(change.name, outcome, revision)
                    else:
                        size = len(envelope.encode(change.spec))
                        tables = frozenset((*tables_named(current), *tables_named(change.spec)))
                        writes.append(_Write(given, outcome, revision, size, tables))
                await asyncio.gather(*(self._check_vacant(*one) for one in new_stores.items()))
                batches = _transactions(writes, self._sizes(records))
                await self._write(batches, changes, decide, creation, outcomes)
        for table in () if dry_run else sorted(touched):
            # Or else the oldest broker resumes it, once its partitions answer.
            with contextlib.suppress(UnavailableError):
                await self.tables.finish_cut(table)
        return [outcomes[change.name] for change in changes]

    async def _check_tables(self, records: Records, check: Callable[[Change], None]) -> None:
        context = self._context
        for table, new in records.items():
            old = context.tables.get(table)
            if old is None or new is None or old.id != new.id:
                continue
            if new != old:
                # Only of the outcome, so that a table at its limit can be deleted piece by piece.
                within_limit(new)
            check_members_know(context, old, new)
            staying = sorted(set(old.partitions) & set(new.partitions))
            moves = moves_keys(old, new)
            # A new partition of a keyed table gets rows that were meant for the others.
            takes_keys = moves and new.partitioned_by is not None
            if takes_keys or (old.columns, old.labels) != (new.columns, new.labels):
                async for name in in_turns(staying):
                    check(Change(name, context.spec(name)))
            if moves:
                for layout_check in self.layout_checks:
                    await layout_check(old, new)
                await self.tables.check_can_resume(staying)

    def _check_revision(self, change: Change) -> None:
        """Before its table judges it, since a spec that was listed long ago may contradict that."""
        context, name = self._context, change.name
        context.require_readable(name)
        # A journal that is deleted already may be this very change's doing, whose answer was lost.
        if change.spec is None and not context.record(name).number:
            context.require_spec(name, suggest=True)
        current, revision = context.spec(name), context.specs.revision(name)
        if change.revision not in (None, revision) and not _same(change.spec, current):
            found = f"is at revision {revision}" if current else "does not exist"
            raise ConflictError(
                f"{name!r} {found}, where revision {change.revision} was expected. "
                "List it again and redo the change, or leave the revision out."
            )

    def _judge(self, change: Change) -> str:
        context, name, spec = self._context, change.name, change.spec
        current = context.spec(name)
        if _same(spec, current):
            return "unchanged"
        self._check_revision(change)
        if spec is None:
            return "deleted"
        try:
            _check_storable(spec, context)
            if current is None:
                if isinstance(newer := self._creations.unreadable.get(""), NewerFormatError):
                    raise newer.with_traceback(None)
                _check_not_nested(name, self.names)
                return "created"
            table, has_bytes = tables_named(current), may_have_bytes(context.record(name))
            holder = departures.holder_of(context, name)
            returns = holder and (
                holder.name in tables_named(spec) or (tables_named(spec) and not holder.partitions)
            )
            # A table judges only what stays in it, or returns to it.
            is_outside = not table or (has_bytes and set(table).isdisjoint(tables_named(spec)))
            if is_outside and not returns:
                check_evolution(current.schema, spec.schema, spec.label(CONTENT_TYPE))
                if has_bytes:
                    _check_not_rounded(current.schema or {}, spec.schema or {})
        except InvalidSpecError as error:
            raise InvalidSpecError(f"journal {name!r}: {error}", field=error.field) from None
        return "updated"

    def _written_store(self, spec: JournalSpec | None) -> str | None:
        """Where the spec would have files written, unless that is the cluster's own store."""
        if spec is None or spec.flags == Flags.O_RDONLY:
            return None
        # A stored spec may be older than the operator's rules.
        with contextlib.suppress(InvalidInputError, StoreError):
            store = self._context.resolve(spec.fragment.stores)[0]
            return None if store == self._context.settings.store else store
        return None

    async def _check_vacant(self, store: str, name: str) -> None:
        """A store that gives no answer passes, since every write to it is checked again."""
        context = self._context
        try:
            with contextlib.suppress(StoreError, NewerFormatError, TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    holder = await context.in_store(Work.CHECK, [store], lambda: holder_of(store))
                if holder is not None:
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        await context.require_vacant(store)
        except InvalidInputError as error:
            message = f"journal {name!r}: fragment.stores: {error}"
            raise InvalidSpecError(message, field="fragment.stores") from None

    async def _check_history_stays(self, spec: JournalSpec) -> None:
        context, name = self._context, spec.name
        kept = context.resolve(spec.fragment.stores)
        dropped = set(context.stores(name)) - set(kept)
        if not dropped or not context.record(name).number:
            return
        try:
            left = await context.in_store(Work.LIST, dropped, lambda: list_fragments(dropped, name))
        except StoreError as error:
            if error.temporary:
                raise
            # It may be the very mistake that is being corrected.
            return
        index = FragmentIndex()
        if left:
            index = await context.in_store(
                Work.LIST, kept, lambda: FragmentIndex(list_fragments(kept, name))
            )
        for file in left:
            if index.missing(file.begin, file.end):
                raise InvalidSpecError(
                    f"journal {name!r}: fragment.stores: {file.store} has files that the new "
                    "stores lack. Keep it in the list after them, or copy its files first.",
                    field="fragment.stores",
                )
        both = [*kept, *dropped]
        if folder := await context.in_store(
            Work.LIST, both, lambda: left_behind(dropped, kept, name)
        ):
            raise InvalidSpecError(
                f"journal {name!r}: fragment.stores: the new stores lack its records' numbers and "
                f"times. Copy the folder {folder} to the same path there, or keep that store in "
                "the list after them.",
                field="fragment.stores",
            )

    async def _write(
        self,
        batches: Iterable[list[_Write]],
        changes: Sequence[Change],
        decide: Decide,
        creation: int,
        outcomes: dict[str, Applied],
    ) -> None:
        """Stops at a transaction that lost a race, for the caller to judge the rest again."""
        context = self._context
        specs, mirror, tables = context.specs, context.mirror, context.tables
        of_table: dict[str, list[Change]] = {}
        for change in changes:
            for table in tables_named(change.spec):
                of_table.setdefault(table, []).append(change)
        for batch in batches:
            expect = {specs.key(one.change.name): one.revision for one in batch}
            records = self._records_with(batch, of_table, decide)
            stored = (_as_its_table_has_it(one.change, records).spec for one in batch)
            operations: list[Put | Delete] = [
                Delete(key) if spec is None else Put(key, envelope.encode(spec))
                for key, spec in zip(expect, stored, strict=True)
            ]
            for table, record in records.items():
                key = tables.records.key(table)
                expect[key] = tables.records.revision(table)
                if record != tables.get(table):
                    operations.append(
                        Delete(key) if record is None else Put(key, envelope.encode(record))
                    )
                for id, ended in departures.ended_with(context, table, record).items():
                    key = tables.ended.key(id)
                    expect[key] = tables.ended.revision(id)
                    operations.append(
                        Delete(key) if ended is None else Put(key, envelope.encode(ended))
                    )
            creates = any(one.outcome == "created" for one in batch)
            if creates:
                expect[_CREATION_KEY] = creation
                operations.append(Put(_CREATION_KEY, envelope.encode("")))
            revision = await mirror.keyspace.transact(expect, operations)
            if revision is None:
                return
            creation = revision if creates else creation
            for change, outcome, *_ in batch:
                outcomes[change.name] = Applied(change.name, outcome, revision)
            await mirror.reach(revision)
            for change, *_ in batch:
                for callback in self.on_deleted if change.spec is None else ():
                    callback(change.name)

    def _sizes(self, records: Records) -> dict[str, list[int]]:
        """Of each record that a transaction may write for each table."""
        return {
            table: [
                len(envelope.encode(one)) if one else 0
                for one in (record, *departures.ended_with(self._context, table, record).values())
            ]
            for table, record in records.items()
        }

    def _records_with(
        self, batch: list[_Write], of_table: dict[str, list[Change]], decide: Decide
    ) -> Records:
        """Partitions come and go with their own transaction. All else changes with the first."""
        tables = frozenset().union(*(one.tables for one in batch))
        if not tables:
            return {}
        counted = {
            change.name: change
            for table in sorted(tables)
            for change in of_table.get(table, ())
            if tables_named(change.spec) == tables_named(self._context.spec(change.name))
        }
        counted |= {one.change.name: one.change for one in batch}
        return decide(self._context, list(counted.values()))

    def _track_name(self, name: str) -> None:
        if is_internal(name):
            return
        context, names = self._context, self.names
        at = bisect.bisect_left(names, name)
        listed = names[at : at + 1] == [name]
        if name in context.specs or context.record(name).number or not context.is_readable(name):
            if not listed:
                names.insert(at, name)
        elif listed:
            del names[at]


def _same(one: JournalSpec | None, other: JournalSpec | None) -> bool:
    """Dicts are equal whatever their order, and schemas are not."""
    return one == other and (
        not (one and other) or [*(one.schema or ())] == [*(other.schema or ())]
    )


def _as_its_table_has_it(change: Change, records: Records) -> Change:
    record = record_for(change.spec, records)
    if record is None or change.spec is None:
        return change
    return replace(change, spec=record.applied_to(change.spec))


def _check_not_rounded(old: Schema, new: Schema) -> None:
    for column, kind in old.items():
        if may_round(kind, new[column]):
            raise InvalidSpecError(
                f"schema: a double would round integers beyond 2^53 in {column!r}. Widen it to a "
                "decimal, or add a column.",
                field="schema",
            )


def _transactions(writes: Sequence[_Write], sizes: dict[str, list[int]]) -> Iterator[list[_Write]]:
    """Deletions go first, so that a table which is replaced never has partitions of both."""
    batch: list[_Write] = []
    tables: frozenset[str] = frozenset()
    size = 0
    for write in sorted(writes, key=lambda one: one.change.spec is not None):
        own = write.size + 2 * len(write.change.name.encode())
        wider = tables | write.tables
        records = [one for table in wider for one in sizes.get(table, [0])]
        total = size + own + sum(records)
        if batch and (
            len(batch) + len(records) >= MAX_TRANSACTION_OPERATIONS - 1
            or total > MAX_TRANSACTION_BYTES * 3 // 4
        ):
            yield batch
            batch, wider, size = [], write.tables, 0
        batch.append(write)
        tables, size = wider, size + own
    if batch:
        yield batch


async def _check_request(changes: Sequence[Change]) -> None:
    for name, count in collections.Counter(change.name for change in changes).items():
        if is_internal(name):
            raise reserved_name(name)
        if count > 1:
            raise InvalidInputError(f"{name!r} is given {count} times. Give each journal once.")
    kept = sorted(change.name for change in changes if change.spec is not None)
    async for change in in_turns(changes):
        if change.spec is not None:
            if change.spec.name != change.name:
                raise InvalidInputError(f"a change of {change.name!r} has another journal's spec.")
            _check_not_nested(change.name, kept)


def _check_not_nested(name: str, ordered_names: Sequence[str]) -> None:
    def first_from(start: str) -> str:
        at = bisect.bisect_left(ordered_names, start)
        return ordered_names[at] if at < len(ordered_names) else ""

    folders = [name[:at] for at, character in enumerate(name) if character == "/"]
    clashes = [folder for folder in folders if first_from(folder) == folder]
    if (below := first_from(f"{name}/")).startswith(f"{name}/"):
        clashes.append(below)
    if clashes:
        raise InvalidSpecError(
            f"name: {name!r} and {clashes[0]!r} would keep their files one inside the other's "
            "folder, where each would read the other's; a deleted journal's files count too. "
            "Choose a name beside it instead.",
            field="name",
        )


def _check_storable(spec: JournalSpec, context: Context) -> None:
    if len(envelope.encode(spec)) > MAX_SPEC_BYTES:
        raise spec_too_large()
    try:
        stores = context.resolve(spec.fragment.stores)
        folders = [local_folder(url) for url in stores]
        for url in stores:
            context.policy.check(url)
    except (InvalidInputError, StoreError) as error:
        raise InvalidSpecError(f"fragment.stores: {error}", field="fragment.stores") from None
    if folders[0] and spec.fragment.compression_codec == Codec.GZIP_OFFLOAD_DECOMPRESSION:
        raise InvalidSpecError(
            "fragment.compression_codec: a folder cannot decompress for its readers. Use GZIP.",
            field="fragment.compression_codec",
        )
