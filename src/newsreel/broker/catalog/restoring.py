"""Rebuilds the catalog from the notes in a store, or mounts another cluster's journals from it."""

import asyncio
import contextlib
import functools
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.broker.broker import Broker
from newsreel.broker.catalog.continuing import continuation, history, restore_log
from newsreel.broker.catalog.copied_tables import TableCopy, finish_restores
from newsreel.broker.catalog.mounts import as_a_mount, with_stores
from newsreel.broker.context import Context
from newsreel.broker.journal import new_epoch_id
from newsreel.broker.replication.core.takeover import reset
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import (
    ArchivedError,
    DamagedDataError,
    InvalidInputError,
    NewerFormatError,
    StoreError,
)
from newsreel.model.fragment import Fragment
from newsreel.model.gaps import with_pruned
from newsreel.model.labels import TABLE
from newsreel.model.selector import Selector
from newsreel.model.spec import Change, Flags, JournalSpec
from newsreel.model.table import TableRecord, outside_tables, tables_named
from newsreel.model.values import Restored
from newsreel.store import notes
from newsreel.store.base import Blob
from newsreel.store.fragments import list_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.notes import JournalNote
from newsreel.store.table_notes import TableNotes, read_ended_notes
from newsreel.store.urls import normalise
from newsreel.wire.messages import Restore

_NOTES_PER_PAGE = 100
_FAILURES = (StoreError, InvalidInputError, NewerFormatError, DamagedDataError)


async def restore(broker: Broker, request: Restore) -> tuple[list[Restored], str]:
    """One page of journals, and where the next begins; "" after the last."""
    context = broker.context
    store = normalise(request.store) if request.store else context.settings.store
    blobs = await context.in_store(Work.UPKEEP, [store], lambda: notes.list_journal_notes(store))
    lone = []
    if not request.read_only:
        lone = await context.in_store(Work.UPKEEP, [store], lambda: notes.list_lone_claims(store))
    if not blobs and not lone:
        raise InvalidInputError(
            f"{store} has no record of any journal. Name the store that the cluster was given "
            "with --store, not a folder inside it."
        )
    if not (request.read_only or request.dry_run):
        await context.begin_writing([store])
        if not request.after:
            await _remember_ended(broker, store)
    # Their paths sort before those of the notes.
    left = [blob for blob in lone if blob.path > request.after][:_NOTES_PER_PAGE]
    if left and not request.dry_run:
        await context.mirror.catch_up()
        await asyncio.gather(*(_remember_deleted(broker, request, store, one) for one in left))
        return [], left[-1].path if blobs or left[-1] != lone[-1] else ""
    page = [blob for blob in blobs if blob.path > request.after][:_NOTES_PER_PAGE]
    found = await context.in_store(
        Work.UPKEEP, [store], lambda: notes.read_journal_notes(store, page)
    )
    await context.mirror.catch_up()
    wanted = [note for note in found if note and request.selector.selects(note.spec)]
    outcomes = await _Page(broker, request, store).restore(wanted)
    after = page[-1].path if page and page[-1] != blobs[-1] else ""
    if not (after or request.read_only or request.dry_run):
        missing = await finish_restores(context, broker.catalog)
        outcomes += await _unnoted(context, request, store, missing)
        # Last, since a coordinator takes a journal that it cannot find for a deleted one.
        if store == context.settings.store or request.selector == Selector():
            logs = broker.coordinators.kinds
            await asyncio.gather(*(restore_log(broker.journal(name), store) for name in logs))
    return outcomes, after


async def refuse_to_reset(context: Context, name: str) -> None:
    """After the loss of a keyspace, specs that are applied again lack their table's history."""
    if context.record(name).number or context.is_mounted(name):
        return
    if not tables_named(context.spec(name)):
        return
    store = context.stores(name)[0]

    def read() -> JournalNote | None:
        with contextlib.suppress(ArchivedError, DamagedDataError):
            return notes.read_journal_note(store, name)
        return None

    note, own = await context.in_store(Work.LOOK, [store], read), context.tables.of(name)
    if note and note.needs_table and not (own and own.id == note.table_id):
        raise InvalidInputError(
            f"the table of {name!r} had columns renamed or dropped, or partitions added, which its "
            "specs do not say. Run `newsreel journals restore`, which brings its record back too."
        )


async def _unnoted(
    context: Context, request: Restore, store: str, missing: dict[str, TableRecord]
) -> list[Restored]:
    """Partitions that their table's note names, and that have none of their own."""
    names = [
        name
        for name, record in missing.items()
        if record.source == store
        and request.selector.selects(JournalSpec(name, {TABLE: record.name}))
    ]
    found = await context.in_store(
        Work.UPKEEP, [store], lambda: [notes.read_journal_note(store, name) for name in names]
    )
    problem = (
        f"{store} has no note of this partition, without which its table cannot be changed. "
        "Restore it from its own store, or apply a spec for it and restore again."
    )
    pairs = zip(names, found, strict=True)
    return [Restored(name, "failed", None, problem) for name, note in pairs if note is None]


async def _remember_ended(broker: Broker, store: str) -> None:
    context = broker.context
    records = await context.in_store(Work.UPKEEP, [store], lambda: read_ended_notes(store))
    await context.mirror.catch_up()
    for record in records:
        # Journals that this keyspace knows do not go by another's record.
        is_known = any(context.record(name).number for name in record.left)
        if not is_known and record.id not in context.tables.ended.entries:
            await broker.catalog.tables.store_ended(record.id, record)


async def _remember_deleted(broker: Broker, request: Restore, store: str, blob: Blob) -> None:
    """Give a deleted journal a record again, so that its name can be used and its files erased."""
    context = broker.context
    claim = await context.in_store(Work.UPKEEP, [store], lambda: notes.read_lone_claim(store, blob))
    if claim is None or not request.selector.selects(JournalSpec(name := claim.journal)):
        return
    if name in context.specs or context.record(name).number or not context.is_readable(name):
        return
    files = await context.in_store(Work.UPKEEP, [store], lambda: list_fragments([store], name))
    # Where it ended is not known, but nobody wanted what no file has.
    record = reset(
        EpochRecord(), new_epoch_id(context.env), max([claim.start, *(one.end for one in files)])
    )
    gaps = with_pruned((), FragmentIndex(files).missing(0, record.start))
    stores = () if store == context.settings.store else (context.policy.as_in_a_spec(store),)
    record = replace(record, gaps=gaps, stores=stores)
    await broker.journal(name).update_record(lambda latest: None if latest.number else record)


class _Plan(NamedTuple):
    """`change` is None if its spec is there already."""

    outcome: Restored
    spec: JournalSpec
    change: Change | None
    record: EpochRecord
    table: TableRecord | None


class _Page:
    """One journal's broken store or refused spec must not keep other tables from coming back."""

    def __init__(self, broker: Broker, request: Restore, store: str) -> None:
        self._broker = broker
        self._context = broker.context
        self._request = request
        self._store = store
        self._tables = TableNotes(store)
        self._reading_tables = asyncio.Lock()

    async def restore(self, found: list[JournalNote]) -> list[Restored]:
        plans = await asyncio.gather(*map(self._try_to_plan, found))
        outcomes = [one for one in plans if isinstance(one, Restored)]
        groups: dict[object, list[_Plan]] = {}
        for plan in (one for one in plans if isinstance(one, _Plan)):
            tables, id = tables_named(plan.spec), plan.table and plan.table.id
            key = (tables, id, plan.outcome.outcome == "mounted") if tables else plan.spec.name
            groups.setdefault(key, []).append(plan)
        for done in await asyncio.gather(*map(self._try_to_carry_out, groups.values())):
            outcomes += done
        return outcomes

    async def _try_to_plan(self, note: JournalNote) -> _Plan | Restored:
        try:
            return await self._plan(note)
        except _FAILURES as error:
            return Restored(note.spec.name, "failed", None, str(error))

    async def _try_to_carry_out(self, plans: list[_Plan]) -> list[Restored]:
        try:
            await self._carry_out(plans)
        except _FAILURES as error:
            return [Restored(one.spec.name, "failed", None, str(error)) for one in plans]
        return [one.outcome for one in plans]

    async def _plan(self, note: JournalNote) -> _Plan | Restored:
        context, request, store = self._context, self._request, self._store
        spec, name = note.spec, note.spec.name
        context.require_readable(name)
        exists, revision = name in context.specs, context.specs.revision(name)
        # A deleted journal's record would make the store's files count as ours, to write and prune.
        if context.record(name).number or (exists and request.read_only):
            return Restored(name, "exists" if exists else "deleted", None)
        stores = note.stores(store)
        files, claims = await history(context, stores, name)
        table = None
        if tables_named(spec):
            async with self._reading_tables:
                read = functools.partial(self._tables.record_of, note)
                table = await context.in_store(Work.UPKEEP, stores, read)
        if table is not None and name not in table.partitions:
            spec, table = (outside_tables(spec) if name in table.former else spec), None
        spec = table.applied_to(spec) if table else spec
        if request.read_only or _has_moved(context, spec, store, files):
            spec = with_stores(context, spec, stores)
        stored_end = max((file.end for file in files), default=0)
        # A journal that the old cluster only mounted is still another's.
        if request.read_only or (spec.flags == Flags.O_RDONLY and not note.number):
            spec, record, outcome = as_a_mount(spec), EpochRecord(gaps=note.gaps), "mounted"
        else:
            # New rows must lie after every cut, also one that only lost rows reached.
            cuts = (cut.offsets.get(name, 0) for cut in (table.cuts if table else ()))
            reached = max([stored_end, *cuts])
            record, outcome = continuation(context, note, claims, reached)
        # A mount that is taken over gets back its flags and retention.
        is_taken_over = context.is_mounted(name) and outcome != "mounted"
        if exists and not (record.number or is_taken_over):
            return Restored(name, "exists", None)
        change = Change(name, spec, revision) if not exists or is_taken_over else None
        head = record.start if record.number else stored_end
        return _Plan(Restored(name, outcome, head), spec, change, record, table)

    async def _carry_out(self, plans: list[_Plan]) -> None:
        broker, dry_run = self._broker, self._request.dry_run
        changes = [one.change for one in plans if one.change]
        if tables_named(plans[0].spec):
            noted = max((one.table for one in plans), key=lambda one: one.version if one else 0)
            mounting = plans[0].outcome.outcome == "mounted"
            specs = [one.spec for one in plans]
            copy = TableCopy(self._context, self._store, specs, noted, mounting=mounting)
            await copy.apply(broker.catalog, changes, dry_run=dry_run)
        elif changes and not dry_run:
            await broker.catalog.apply(changes, dry_run=False)
        # The spec goes first: a record with none is a deleted journal's, whose note is removed.
        await asyncio.gather(*(self._record(one) for one in plans if not dry_run))

    async def _record(self, plan: _Plan) -> None:
        journal = self._broker.journal(plan.spec.name)
        await journal.update_record(lambda latest: None if latest.number else plan.record)


def _has_moved(context: Context, spec: JournalSpec, store: str, files: list[Fragment]) -> bool:
    """Whether the spec as it stands would miss the files in `store`, as in a copied bucket."""
    if not spec.fragment.stores:
        return store != context.settings.store
    named = (normalise(context.policy.resolve(url)) for url in spec.fragment.stores)
    return store not in named and any(file.store == store for file in files)
