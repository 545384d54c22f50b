"""What applying journals' specs does to the tables that they are, were or become partitions of."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from newsreel.broker.catalog import departures
from newsreel.broker.context import Context
from newsreel.model import envelope
from newsreel.model.errors import InvalidInputError, InvalidSpecError, LimitExceededError
from newsreel.model.gaps import may_have_bytes
from newsreel.model.schema import merge_schemas
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table import MAX_RECORD_BYTES, TRANSACTIONAL_LABEL, TableRecord, tables_named
from newsreel.model.table_changes import (
    check_key,
    check_not_reserved,
    depends_on_rows,
    from_specs,
    repartitioned,
    respecified,
    rounded,
)
from newsreel.store.bookkeeping import why_kept

# By the table's name. None is for one that is to have no record.
Records = dict[str, TableRecord | None]


def records_after(context: Context, changes: Sequence[Change]) -> Records:
    """The next record of each table that these touch."""
    applied: dict[str, list[JournalSpec]] = {}
    removed: dict[str, list[str]] = {}
    for change in changes:
        before, after = tables_named(context.spec(change.name)), tables_named(change.spec)
        if len(after) > 1 and after != before:
            raise InvalidSpecError(
                f"journal {change.name!r}: labels: a journal is a partition of one table. "
                "Give it one label `table`, and another label to select it by.",
                field="labels",
            )
        if after and after != before and (reason := why_kept(change.name)):
            raise InvalidSpecError(
                f"{reason} So it cannot be in a table. Choose another name.", field="name"
            )
        for table in after:
            assert change.spec is not None
            applied.setdefault(table, []).append(change.spec)
        for table in set(before) - set(after):
            removed.setdefault(table, []).append(change.name)
    departures.check_moves(context, changes)
    return {
        table: _record_after(context, table, applied.get(table, []), removed.get(table, []))
        for table in sorted({*applied, *removed})
    }


def current_record(context: Context, table: str) -> TableRecord | None:
    """Its record, with what brokers that keep none have done to its journals.

    A table of release 0.1.0 or Gazette gets its first record here, unless its journals
    contradict each other. Then it has none until they are mended.
    """
    if (error := context.tables.records.unreadable.get(table)) is not None:
        raise error.with_traceback(None)
    record, members = context.tables.get(table), context.tables.members.get(table, set())
    for name in record.partitions if record else ():
        context.require_readable(name)
    specs = [context.specs[name].value for name in sorted(members)]
    if specs and record is not None and record.source:
        return record
    if record is not None and members.isdisjoint(record.partitions):
        record = None
    with contextlib.suppress(InvalidInputError):
        if specs and all(len(tables_named(spec)) == 1 for spec in specs):
            if record is None:
                return within_limit(_migrated(context, table, specs))
            later = _caught_up(context, record, specs)
            if later is not record:
                later = departures.with_departures(context, record, later)
            later = departures.without_spent(context, later)
            return record if later is record else within_limit(later)
    # Specs can stand in for a record that has no history, and are then judged by each reader.
    return record if record and record.has_history else None


def _migrated(context: Context, table: str, specs: list[JournalSpec]) -> TableRecord:
    """Latest rows with no key column get a cut, since publishers used to choose their partition.

    Spark has always dealt them as all writers now do.
    """
    record = replace(from_specs(table, specs, _new_id(context)), inherited=True)
    is_dealt_anew = record.latest_per is not None and record.key is None and len(specs) > 1
    if is_dealt_anew and TRANSACTIONAL_LABEL not in specs[0].labels and has_rows(context, record):
        return repartitioned(record, record)
    return record


def _caught_up(context: Context, record: TableRecord, specs: list[JournalSpec]) -> TableRecord:
    """A broker of release 0.1.0 judges a spec by the stored one, which may lack later columns."""
    since, known = context.tables.records.revision(record.name), set(record.partitions)
    added = [spec for spec in specs if spec.name not in known]
    edited = [
        one for one in specs if one.name in known and context.specs.revision(one.name) > since
    ]
    gone = sorted(known - {spec.name for spec in specs})
    if not (added or edited or gone):
        return record
    schema, rows = record.schema, has_rows(context, record)
    with contextlib.suppress(InvalidInputError):
        merged = [
            replace(one, schema=merge_schemas(schema, one.schema)) if schema and one.schema else one
            for one in edited
        ]
        return respecified(record, [*merged, *added], gone, rows)
    # The table decides for a partition that contradicts it, until all of them are edited alike.
    return respecified(record, added, gone, rows)


def has_rows(context: Context, record: TableRecord) -> bool:
    """Whether it may have any. The files of a journal that was never opened are not looked for."""
    return any(may_have_bytes(context.record(name)) for name in record.partitions)


def not_ours(record: TableRecord) -> InvalidSpecError:
    return InvalidSpecError(
        f"table {record.name!r} is a copy of the one in {record.source}, and cannot be changed "
        "here. If it is mounted, change it in its own cluster. Otherwise restore the rest of its "
        "partitions first, with `newsreel journals restore`.",
        field="labels",
    )


def check_members_know(context: Context, old: TableRecord, new: TableRecord) -> None:
    """A broker of release 0.1.0 takes appends through a pause, and ignores their versions."""
    renames = any(
        (before.name, before.dropped_at) != (after.name, after.dropped_at)
        for before, after in zip(old.columns, new.columns, strict=False)
    )
    pauses = new.paused and (not old.paused or new.layout != old.layout)
    if new.source or not (renames or pauses):
        return
    older = sorted(name for name, row in context.members.items() if not row.value.knows_tables)
    if older and has_rows(context, old):
        raise InvalidSpecError(
            f"table {old.name!r} has rows, and broker {older[0]!r} is of release 0.1.0. Until "
            "every broker is upgraded, it can only have columns added or widened without loss."
        )


def within_limit(record: TableRecord, limit: int = MAX_RECORD_BYTES) -> TableRecord:
    if len(envelope.encode(record)) > limit:
        raise LimitExceededError(
            f"the record of table {record.name!r} would pass {limit} bytes, with its "
            "partitions, its columns and their history. Use fewer, or a new table."
        )
    return record


def _record_after(
    context: Context, table: str, applied: list[JournalSpec], removed: list[str]
) -> TableRecord | None:
    record = current_record(context, table)
    staying = context.tables.members.get(table, set()) - set(removed)
    if not staying:
        record = None
    for spec in applied:
        _check_not_left_over(context, table, spec.name, record)
    if record is not None and record.source:
        if respecified(record, applied, (), True) != record:
            raise not_ours(record)
        return record
    if record is not None:
        # Those that are away have only this record to say what their framing is.
        keeps_framing = has_rows(context, record) or bool(record.left)
        changed = respecified(record, applied, removed, keeps_framing)
        if depends_on_rows(record, changed) and has_rows(context, record):
            raise _needs_scan(record, changed)
        joining = sorted(set(changed.partitions) - set(record.partitions))
        departures.check_rows_fit(record, changed, joining)
        return departures.with_departures(context, record, changed)
    specs = {name: context.specs[name].value for name in staying}
    specs |= {spec.name: spec for spec in applied}
    if not specs or any(len(tables_named(spec)) > 1 for spec in specs.values()):
        return None
    id = _new_id(context)
    if not staying and (again := departures.taken_up(context, table, applied, id)):
        return within_limit(again)
    try:
        made = within_limit(from_specs(table, list(specs.values()), id))
    except (InvalidSpecError, LimitExceededError):
        # It had no record before either, and may take several steps to mend.
        if staying:
            return None
        raise
    check_key(made)
    if not (inherited := has_rows(context, made)):
        check_not_reserved(made.schema or ())
    return replace(made, inherited=inherited)


def _needs_scan(old: TableRecord, new: TableRecord) -> InvalidSpecError:
    risk, flag = "its rows may not fit a first schema", "--add"
    if columns := rounded(old, new):
        risk, flag = f"a double would round integers beyond 2^53 in {columns[0]!r}", "--widen"
    return InvalidSpecError(
        f"table {old.name!r}: {risk}. Use `newsreel tables alter {old.name} {flag}`, which reads "
        "the rows first.",
        field="schema",
    )


def _check_not_left_over(
    context: Context, table: str, journal: str, record: TableRecord | None
) -> None:
    """A deleted journal's bytes come back with its name."""
    returns = journal not in context.specs and may_have_bytes(context.record(journal))
    holder = context.tables.left_by(journal)
    is_own = record and journal in record.former and (holder or record).id == record.id
    if returns and not (is_own or (record and record.source)):
        raise InvalidSpecError(
            f"journal {journal!r} was deleted with its rows still stored, and they would show up "
            f"in a new table {table!r}. `newsreel tables create {table}` starts afresh under "
            "other names. To have those rows back, apply the spec without the label `table`, and "
            "then with it.",
            field="labels",
        )


def _new_id(context: Context) -> str:
    return context.env.token_hex(12)
