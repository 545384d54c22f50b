"""Keeps a mounted table as its own cluster has it, by the notes in its store."""

import functools

from msgspec.structs import replace

from newsreel.broker.catalog.copied_tables import TableCopy
from newsreel.broker.catalog.journals import Catalog
from newsreel.broker.context import Context
from newsreel.broker.storage.calls import Work
from newsreel.model.errors import InvalidInputError, StoreError, UnavailableError
from newsreel.model.schema import merge_schemas
from newsreel.model.spec import Change, Flags, JournalSpec
from newsreel.model.table import TableRecord, tables_named
from newsreel.store import notes
from newsreel.store.notes import JournalNote
from newsreel.store.table_notes import read_table_note


def with_stores(context: Context, spec: JournalSpec, stores: tuple[str, ...]) -> JournalSpec:
    named = tuple(map(context.policy.as_in_a_spec, stores))
    return replace(spec, fragment=replace(spec.fragment, stores=named))


def as_a_mount(spec: JournalSpec) -> JournalSpec:
    fragment = replace(spec.fragment, retention=0)
    return replace(spec, flags=Flags.O_RDONLY, fragment=fragment, replication=None, home=())


async def follow_table(context: Context, catalog: Catalog, journal: str) -> None:
    """Take up the record that explains every file which this mount's store had before the call."""
    spec, stores = context.spec(journal), context.stores(journal)
    if spec is None or not tables_named(spec) or not spec.fragment.stores:
        return
    noted = await context.in_store(Work.LOOK, stores, lambda: _noted_table(stores[0], journal))
    own = context.tables.of(journal)
    if noted is None or tables_named(spec) != (noted.name,):
        return
    is_copy = own is not None and own.id == noted.id
    if own is not None and is_copy and (own.version >= noted.version or not own.source):
        return
    source = own.source if own and own.source else stores[0]
    try:
        copy = TableCopy(context, source, [spec], noted, mounting=True)
        record = (copy.records() or {}).get(noted.name)
        if record is not None and record.id == noted.id:
            changes = await _new_partitions(context, stores, own if is_copy else None, noted)
            await copy.apply(catalog, changes, dry_run=False)
        elif changes := _new_columns(spec, own, noted):
            await catalog.apply(changes, dry_run=False)
    except InvalidInputError as error:
        raise StoreError(
            f"{journal!r} is mounted from {stores[0]}, where its table has changed in a way that "
            f"this cluster cannot follow: {error}"
        ) from None


def _noted_table(store: str, journal: str) -> TableRecord | None:
    note = notes.read_journal_note(store, journal)
    if note is None:
        return None
    # Its cluster may have moved on to another store, or to one that this broker may not use.
    return read_table_note(replace(note, elsewhere=False), store)


async def _new_partitions(
    context: Context, stores: tuple[str, ...], own: TableRecord | None, noted: TableRecord
) -> list[Change]:
    """A table that was mounted whole stays whole."""
    members = context.tables.members.get(noted.name, set())
    if own is None or not members.issuperset(own.partitions):
        return []
    changes = []
    for name in sorted(set(noted.partitions) - members):
        if name in context.specs or context.record(name).number:
            raise InvalidInputError(f"its new partition {name!r} has a name that is taken here.")
        found = await context.in_store(Work.LOOK, stores, functools.partial(_find, stores, name))
        if found is None:
            raise UnavailableError(
                f"table {noted.name!r} has a new partition {name!r}, of which {stores[0]} has no "
                "note yet. If that lasts, mount the table again from its cluster's own store."
            )
        store, note = found
        changes.append(
            Change(name, as_a_mount(with_stores(context, note.spec, note.stores(store))))
        )
    return changes


def _find(stores: tuple[str, ...], name: str) -> tuple[str, JournalNote] | None:
    found = ((store, notes.read_journal_note(store, name)) for store in stores)
    return next(((store, note) for store, note in found if note), None)


def _new_columns(spec: JournalSpec, own: TableRecord | None, noted: TableRecord) -> list[Change]:
    """For a mount in a table that has other journals too, and may have renamed columns here."""
    today = {
        stored: "" if column.dropped_at else column.name
        for column in (own.columns if own else ())
        for stored in column.stored_names
    }
    theirs = {today.get(name, name): kind for name, kind in (noted.schema or {}).items()}
    theirs.pop("", None)
    schema = merge_schemas(spec.schema, theirs) if spec.schema and theirs else spec.schema or theirs
    return (
        [] if schema == (spec.schema or {}) else [Change(spec.name, replace(spec, schema=schema))]
    )
