"""What a query must know of a table that has changed since it last looked."""

import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

from newsreel.client.tables import Table
from newsreel.model.errors import TableChangedError
from newsreel.model.table import Stamp, TableRecord

T = TypeVar("T")

ATTEMPTS = 10
# What stands for the stamp in a checkpoint of release 0.1.0, before which no column could move.
UNKNOWN: Stamp = ("", 1)


def despite_changes(plan: Callable[[], T]) -> T:
    """Call it again if a table changes meanwhile. It must look its tables up each time."""
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(TableChangedError):
            return plan()
    return plan()


def records_of(table: Table) -> dict[str, TableRecord]:
    """By name. A selector may reach into several tables, and a journal may be in none."""
    return {one.table.name: one.table for one in table.journals if one.table and one.table.id}


def stamps_of(table: Table) -> dict[str, Stamp]:
    return {name: (one.id, one.version) for name, one in records_of(table).items()}


def is_remade(record: TableRecord, stamp: Stamp) -> bool:
    return stamp[0] not in ("", record.id)


def moved_names(record: TableRecord, version: int) -> dict[str, str]:
    """The names that no longer mean the column that they did at `version`, with what happened."""
    moved = {}
    for column in record.columns:
        past = [one.name for one in column.versions if one.since <= version]
        if not past or 0 < column.dropped_at <= version:
            continue
        if column.dropped_at:
            moved[past[-1]] = "was dropped"
        elif column.name.casefold() != past[-1].casefold():
            moved[past[-1]] = f"was renamed to {column.name!r}"
    return moved


def among(moved: dict[str, str], names: Collection[str]) -> dict[str, str]:
    """Spark ignores the case of names."""
    folded = set(map(str.casefold, names))
    return {name: fate for name, fate in moved.items() if name.casefold() in folded}


def describe(record: TableRecord, moved: dict[str, str]) -> str:
    """A clause about the first of these."""
    name, fate = next(iter(moved.items()))
    is_reused = among(moved, record.schema or ()).get(name)
    rest = ", and another column has its name now" if is_reused else ""
    return f"the column {name!r} of {record.name!r} {fate}{rest}"


def displacement(loaded: Table, now: Table, names: Collection[str]) -> str:
    """Why these names do not mean the columns of `loaded` any more; or ""."""
    earlier = stamps_of(loaded)
    for name, record in records_of(now).items():
        stamp = earlier.get(name, UNKNOWN)
        if is_remade(record, stamp):
            return f"the table {name!r} was deleted and made again"
        if name in earlier and (moved := among(moved_names(record, stamp[1]), names)):
            return describe(record, moved)
    return ""


def difference(loaded: Table, now: Table, names: Collection[str]) -> str:
    """Why a DataFrame with these columns of `loaded` cannot hold the table's rows; or ""."""
    if cause := displacement(loaded, now, names):
        return cause
    before, after = loaded.schema or {}, now.schema or {}
    if after and not before:
        return f"the table {now.name!r} was given a schema"
    for name in names:
        if name in before and (kind := after.get(name, before[name])) != before[name]:
            return f"the column {name!r} of {now.name!r} was widened to {kind}"
    return ""
