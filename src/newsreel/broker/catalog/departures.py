"""Journals that leave a table with their rows, and the record that waits for them to return.

While the table lasts, that is its own record. After that, it is kept among the ended ones.
"""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from msgspec.structs import replace

from newsreel.broker.context import Context
from newsreel.model.errors import InvalidSpecError
from newsreel.model.gaps import may_have_bytes
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.schema import may_round
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table import UUID_KEY_LABEL, TableRecord, tables_named
from newsreel.model.table_changes import repartitioned, respecified


def holder_of(context: Context, journal: str) -> TableRecord | None:
    """The record that the stored rows of a journal in no table go by."""
    return context.tables.left_by(journal) if may_have_bytes(context.record(journal)) else None


def _ended_for(context: Context, table: str, names: Sequence[str]) -> TableRecord | None:
    """The record that a new table of these journals takes up. An empty one may return first."""
    holders = (holder_of(context, name) for name in names)
    if ended := next((one for one in holders if one and not one.partitions), None):
        return ended
    outside = {name for name in names if name in context.specs and not context.tables.of(name)}
    for row in context.tables.ended.values() if outside else ():
        ended = row.value
        has_rows = any(holder_of(context, name) is ended for name in ended.left)
        if ended.name == table and has_rows and not outside.isdisjoint(ended.former):
            return ended
    return None


def with_departures(context: Context, old: TableRecord, new: TableRecord) -> TableRecord:
    """`new`, noting who leaves with rows, and with a cut that will measure those who return."""
    if (cut := new.next_cut) is None:
        return new
    gone = sorted(set(old.partitions) - set(new.partitions))
    left = {name: cut.version for name in gone if may_have_bytes(context.record(name))} | new.left
    back = {name: 0 for name in new.partitions if name in left}
    return replace(new, left=left, next_cut=replace(cut, offsets=cut.offsets | back))


def without_spent(context: Context, record: TableRecord) -> TableRecord:
    """It stops waiting for journals that have lost their rows, or joined another table."""

    def is_awaited(name: str) -> bool:
        if not context.is_readable(name) or name in record.partitions:
            return True
        # A restore may not have come to it yet.
        is_unknown = not context.record(name).number
        return is_unknown or (may_have_bytes(context.record(name)) and not context.tables.of(name))

    left = {name: version for name, version in record.left.items() if is_awaited(name)}
    if left == record.left:
        return record
    return replace(record, left=left, version=record.version + 1)


def ended_with(
    context: Context, table: str, new: TableRecord | None
) -> dict[str, TableRecord | None]:
    """By id, the ended records that come and go when the table gets this record."""
    old = context.tables.get(table)
    if old and new and old.id == new.id:
        return {}
    changes: dict[str, TableRecord | None] = {}
    if new and new.source:
        return changes
    if new and (taken := _ended_for(context, table, new.partitions)):
        changes[taken.id] = None
    if old and old.has_history and not old.source:
        last = with_departures(context, old, replace(repartitioned(old, old), partitions=()))
        if last.left:
            changes[old.id] = replace(last, former=tuple(sorted(old.former + old.partitions)))
    return changes


def taken_up(
    context: Context, table: str, specs: Sequence[JournalSpec], id: str
) -> TableRecord | None:
    """The first record of a table whose journals are those of an ended one, if they are."""
    if (ended := _ended_for(context, table, [spec.name for spec in specs])) is None:
        return None
    ended = replace(ended, name=table, id=id)
    if ended.is_stored_as_named:
        # This is how a wrong framing is put right.
        ended = replace(
            ended,
            content_type=specs[0].label(CONTENT_TYPE) or ended.content_type,
            uuid_key=specs[0].label(UUID_KEY_LABEL) or ended.uuid_key,
        )
    specs = [replace(spec, labels=ended.labels | spec.labels) for spec in specs]
    record = with_departures(context, ended, respecified(ended, specs, (), True))
    check_rows_fit(ended, record, record.partitions)
    cut = ended.next_cut
    assert cut is not None
    is_whole = {*record.partitions} == cut.offsets.keys() and len(specs) == cut.partitions
    is_dealt_alike = (cut.key, ended.partitioned_by) == (record.key, record.partitioned_by)
    left_as_one = all(ended.left.get(one.name, cut.version) == cut.version for one in specs)
    if is_whole and is_dealt_alike and left_as_one:
        left = {name: at for name, at in record.left.items() if name not in cut.offsets}
        return replace(record, left=left, paused=False, next_cut=None)
    return record


def check_rows_fit(old: TableRecord, new: TableRecord, joining: Iterable[str]) -> None:
    """Nobody has read a journal's rows for the changes that were made while it was away."""
    for name in joining:
        if (version := old.left.get(name)) is None:
            continue
        if new.columns and old.schema_at(version) is None:
            _refuse(
                name,
                f"its rows were never checked by the schema of table {new.name!r}. Bring it back "
                "to a table with no schema, or copy its rows.",
            )
        for column in new.columns:
            had = [one.type for one in column.versions if one.since <= version]
            if had and not column.dropped_at and may_round(had[-1], column.type):
                _refuse(
                    name,
                    f"{column.name!r} would now be a double in table {new.name!r}, which might "
                    "round its integers. Copy its rows.",
                )


def check_moves(context: Context, changes: Sequence[Change]) -> None:
    """Only a table's record says which column a stored name or position is, and which row first."""
    index = context.tables
    leaving = {one.name for one in changes if _moves(context, one)}
    joining: dict[str, list[str]] = {}
    for change in changes:
        if change.name in leaving and change.name in context.specs:
            for table in tables_named(change.spec):
                joining.setdefault(table, []).append(change.name)
    for table, names in joining.items():
        lasts = index.members.get(table, set()) - leaving
        target = index.get(table) if lasts else _ended_for(context, table, names)
        for name in names:
            holder = holder_of(context, name)
            if not (holder or may_have_bytes(context.record(name))):
                continue
            source = holder or index.of(name)
            if source is not None and source is target:
                continue
            for record in filter(None, (source, target)):
                if not record.is_stored_as_named:
                    _refuse(
                        name,
                        f"table {record.name!r} has had columns renamed or dropped, so rows would "
                        f"be misread if they moved between it and other journals. {_REMEDY}",
                    )
            if source and source.cuts and leaving.issuperset(source.partitions):
                _refuse(
                    name,
                    f"only the cuts of table {source.name!r} keep its rows in order, and they "
                    f"would be lost. {_REMEDY}",
                )


_REMEDY = (
    "Copy the rows. Or, to move a whole table, leave all its journals without the label `table`, "
    "and then give them that of a table which does not exist."
)


def _moves(context: Context, change: Change) -> bool:
    return tables_named(context.spec(change.name)) != tables_named(change.spec)


def _refuse(journal: str, reason: str) -> NoReturn:
    raise InvalidSpecError(f"journal {journal!r}: labels: {reason}", field="labels")
