"""A table may change while a load is under way, or before an interrupted one is finished."""

import time

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table, table_named
from newsreel.ingest.load.entries import Load
from newsreel.model.errors import ConflictError, UnavailableError

_CUT_SECONDS = 30.0
_POLL_SECONDS = 0.05


def table_now(client: BlockingJournalClient, known: Table) -> Table:
    """The same table, once no append by an earlier layout of it can land any more."""
    deadline = time.monotonic() + _CUT_SECONDS
    while True:
        table = table_named(client, known.name)
        if table is None or not _is_same(known, table):
            raise ConflictError(
                f"the table {known.name!r} was deleted while this ran. Run it again to add all "
                "the rows to a new table of that name."
            )
        if table.record is None or table.record.next_cut is None:
            return table
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"the partitions of {known.name!r} are changing, and one of them has no working "
                "broker. Run this again once it has."
            )
        time.sleep(_POLL_SECONDS)


def check_columns_kept(planned: Table, table: Table) -> None:
    """Files are matched with a table's columns by name, so those names must mean the same still."""
    if planned.record is None or table.record is None:
        return
    for old, new in zip(planned.record.columns, table.record.columns, strict=False):
        if (old.name, old.dropped_at) != (new.name, new.dropped_at):
            raise ConflictError(
                f"the column {old.name!r} of {table.name!r} was renamed or dropped while the files "
                "were read. Nothing was added. Run this again."
            )


def is_outdated(load: Load, table: Table) -> bool:
    """Whether its file might no longer be matched with the table as it was for this load."""
    return table.record is not None and table.record.fence > load.versions_in(table)[0]


def names_today(load: Load, table: Table) -> dict[str, str]:
    """What the table now calls each column of the load. Those that were dropped are left out."""
    names = {column.name: column.name for column in load.columns}
    version = load.versions_in(table)[0]
    for column in reversed(table.record.columns) if table.record else ():
        past = [one.name for one in column.versions if one.since <= version]
        if past and past[-1] in names and not 0 < column.dropped_at <= version:
            names[past[-1]] = "" if column.dropped_at else column.name
    return {old: new for old, new in names.items() if new}


def former_names(table: Table) -> dict[str, str]:
    """Today's name for each one, in lower case, that a column gave up and none has had since."""
    columns = table.record.columns if table.record else ()
    held = sorted(
        (one.since, one.name.lower(), "" if column.dropped_at else column.name)
        for column in columns
        for one in column.versions
    )
    last = {name: today for _, name, today in held}
    return {name: today for name, today in last.items() if today and today.lower() != name}


def sources_today(load: Load, table: Table) -> dict[str, str]:
    """The column that each one of the load's file went to, by the name that it has today."""
    names = names_today(load, table)
    return {column.source: names[column.name] for column in load.columns if column.name in names}


def key_today(load: Load, table: Table) -> str | None:
    """The load's name for the column that is to choose partitions; "" if it has no such column."""
    if table.key is None:
        return load.key
    return next((old for old, new in names_today(load, table).items() if new == table.key), "")


def is_dealt_as(load: Load, table: Table) -> bool:
    layout = table.record.layout if table.record else 1
    now = (table.journal_names, key_today(load, table))
    return (load.journals, load.key) == now and load.versions_in(table)[1] >= layout


def _is_same(known: Table, table: Table) -> bool:
    if known.record and table.record:
        return known.record.id == table.record.id
    return not set(known.journal_names).isdisjoint(table.journal_names)
