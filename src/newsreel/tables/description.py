"""A table as users see it."""

import msgspec

from newsreel.client import tables as listed
from newsreel.formats.framing import short_name_of
from newsreel.model.errors import InvalidInputError
from newsreel.model.table import Column, Cut, TableRecord


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """A table, as it was when the client looked.

    `id` is never used again, not even by a later table of this name. `version` rises with every
    change. A store that release 0.1.0 wrote has neither: they are "" and 0.
    `schema` maps columns to types, in order, and is None if any JSON object fits.
    Rows with one value in the column `key` go to one of the `journals`.
    `retention` is in seconds, and 0 keeps rows forever; if partitions differ, it is the shortest.
    A table that cannot be used has a `problem`, which names the remedy, and no schema or framing.
    """

    name: str
    id: str = ""
    version: int = 0
    schema: dict[str, str] | None = None
    key: str | None = None
    framing: str = ""
    retention: float = 0.0
    journals: tuple[str, ...] = ()
    problem: str = ""

    @property
    def partitions(self) -> int:
        """The number of its journals."""
        return len(self.journals)


class Field(msgspec.Struct, frozen=True):
    id: int
    name: str
    type: str


class Event(msgspec.Struct, frozen=True):
    version: int
    change: str


class Past(msgspec.Struct, frozen=True):
    """What only its record knows of a table."""

    columns: list[Field]
    cuts: tuple[Cut, ...] = ()
    history: list[Event] = []


def describe(table: listed.Table) -> Table:
    known = Table(name=table.name, journals=tuple(table.journal_names), problem=table.problem)
    if known.problem:
        return known
    kept = (journal.spec.fragment.retention for journal in table.journals)
    try:
        return msgspec.structs.replace(
            known,
            id=table.record.id if table.record else "",
            version=table.record.version if table.record else 0,
            schema=table.schema,
            key=table.key,
            framing=short_name_of(table.content_type),
            retention=min(filter(None, kept), default=0.0),
        )
    except InvalidInputError as error:
        return msgspec.structs.replace(known, problem=str(error))


def past_of(table: listed.Table) -> Past:
    record = table.record
    if record is None:
        schema = describe(table).schema or {}
        return Past([Field(id, *column) for id, column in enumerate(schema.items(), 1)])
    columns = [Field(one.id, one.name, one.type) for one in record.columns if not one.dropped_at]
    events = [event for column in record.columns for event in _events_of(column)]
    events += _cut_events(record)
    return Past(columns, record.cuts, sorted(events, key=lambda event: event.version))


def _events_of(column: Column) -> list[Event]:
    first = column.versions[0]
    events = [Event(first.since, f"added {first.name} ({first.type})")] if first.since > 1 else []
    for old, new in zip(column.versions, column.versions[1:], strict=False):
        if old.name != new.name:
            events.append(Event(new.since, f"renamed {old.name} to {new.name}"))
        if old.type != new.type:
            events.append(Event(new.since, f"widened {new.name} from {old.type} to {new.type}"))
    if column.dropped_at:
        events.append(Event(column.dropped_at, f"dropped {column.name}"))
    return events


def _cut_events(record: TableRecord) -> list[Event]:
    events = []
    counts = [*(cut.partitions for cut in record.cuts[1:]), len(record.partitions)]
    for cut, count in zip(record.cuts, counts, strict=False):
        grown = f" from {cut.partitions} to {count} partitions," if count != cut.partitions else ""
        offsets = ", ".join(f"{offset} of {name}" for name, offset in cut.offsets.items())
        events.append(Event(cut.version, f"cut{grown} at offset {offsets}"))
    return events
