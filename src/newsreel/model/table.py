"""A table's record: its columns, framing, key and partitions, and how those have changed."""

import urllib.parse
from collections.abc import Mapping
from typing import ClassVar, TypeAlias

import msgspec
from msgspec.structs import replace

from newsreel.model.errors import TableChangedError, UnavailableError
from newsreel.model.formats import TABLE_RECORD
from newsreel.model.labels import CONTENT_TYPE, TABLE, Labels, escape_value, values_of
from newsreel.model.schema import AVRO, Schema
from newsreel.model.spec import JournalSpec

MAX_RECORD_BYTES = 448 << 10

UUID_KEY = "_uuid"
# The member of a JSON line that holds its key and headers.
ENVELOPE_KEY = "_newsreel"
UUID_KEY_LABEL = "uuid-key"
KEY_COLUMN = "key-column"
# Its values are columns. With an empty value, the table is its one latest row.
LATEST_PER = "latest-per"
# On a table of Avro, to say that a spec's schema no longer gives the layout of its records.
DROPPED_COLUMNS = "dropped-columns"
# Warns those who would read a table's files directly that these hold more than its rows.
TRANSACTIONAL_LABEL = "transactional"
# Every partition shows these labels as its table's record has them.
TABLE_LABELS = (CONTENT_TYPE, UUID_KEY_LABEL, KEY_COLUMN, LATEST_PER, DROPPED_COLUMNS)

# A table's id, and the version of its record by which rows were checked or are read.
Stamp: TypeAlias = tuple[str, int]
# The version to state for frames that hold no rows, such as ACKs. It is never too old.
ANY_VERSION = 0


class ColumnVersion(msgspec.Struct, frozen=True, array_like=True):
    """`stored` is the name that rows hold it under. No other column ever gets that one."""

    since: int
    name: str
    type: str
    stored: str


class Column(msgspec.Struct, frozen=True, array_like=True):
    """A dropped column stays in the record, since stored rows hold it and may go by position."""

    id: int
    versions: tuple[ColumnVersion, ...]
    dropped_at: int = 0

    @property
    def name(self) -> str:
        return self.versions[-1].name

    @property
    def type(self) -> str:
        return self.versions[-1].type

    @property
    def stored(self) -> str:
        """The name that new rows hold it under."""
        return self.versions[-1].stored

    @property
    def stored_names(self) -> tuple[str, ...]:
        """Every name that rows may hold it under, oldest first."""
        return tuple(dict.fromkeys(one.stored for one in self.versions))


class Cut(msgspec.Struct, frozen=True):
    """Where the partitions ended when keys were dealt anew. One that is not named was empty.

    Every row before these offsets was appended before every row after them. `partitions` and
    `key` are as they were before.
    """

    version: int
    partitions: int
    key: str | None
    offsets: dict[str, int]


class TableRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`partitions` are journals, in the order in which keys choose them, which is that of name.

    Every change raises `version`. Rows that were checked by a version below `fence` are refused.
    `layout` is the version at which a key's partition last changed. A `paused` table takes no
    appends; if it has a `next_cut`, that gets its offsets before the table resumes.
    `former` has the journals that have left it, and `left` those of them that may return with rows,
    each with the version of the cut that it left at. One with no partitions has ended, and is kept
    for those. The `id` is empty if no keyspace has the record.
    With a `source`, it is a copy of that store's note, and nothing else changes it: the table is
    mounted, or not all its partitions are restored yet.
    `keyed_since` is the version from which writers may have dealt its rows by keys of their own,
    or 0 if none has said so. An `inherited` table was written before writers could say.
    """

    _format: ClassVar = TABLE_RECORD

    name: str
    id: str
    version: int = 1
    fence: int = 1
    layout: int = 1
    columns: tuple[Column, ...] = ()
    content_type: str | None = None
    uuid_key: str | None = None
    key: str | None = None
    latest_per: tuple[str, ...] | None = None
    partitions: tuple[str, ...] = ()
    former: tuple[str, ...] = ()
    left: dict[str, int] = {}
    cuts: tuple[Cut, ...] = ()
    paused: bool = False
    next_cut: Cut | None = None
    source: str = ""
    keyed_since: int = 0
    inherited: bool = False

    @property
    def _record_version(self) -> int:
        return TABLE_RECORD.version

    @property
    def stamp(self) -> Stamp | None:
        return (self.id, self.version) if self.id else None

    @property
    def schema(self) -> Schema | None:
        return {one.name: one.type for one in self.columns if not one.dropped_at} or None

    @property
    def partitioned_by(self) -> tuple[str, ...] | None:
        """The columns that choose a row's partition, or None if its writer does."""
        return self.latest_per if self.key is None else (self.key,)

    @property
    def has_keys(self) -> bool:
        """Whether rows with equal keys are known to share a partition, whoever chose it."""
        return self.partitioned_by is not None or self.keyed_since > 0

    @property
    def had_keys_before_layout(self) -> bool:
        """Whether the last change of partitions may have parted the rows of a key."""
        return self.partitioned_by is not None or 0 < self.keyed_since < self.layout

    @property
    def is_stored_as_named(self) -> bool:
        """Whether the schema alone says how to read its rows, as nothing was renamed or dropped."""
        return all(not one.dropped_at and one.stored_names == (one.name,) for one in self.columns)

    @property
    def is_taking_back(self) -> bool:
        """Whether a partition has returned, and the cuts do not yet say where its rows belong."""
        return self.paused and not self.left.keys().isdisjoint(self.partitions)

    @property
    def has_history(self) -> bool:
        """Whether its rows would be misread by its partitions' specs alone."""
        return bool(self.cuts) or not self.is_stored_as_named

    @property
    def labels(self) -> Labels:
        latest = self.latest_per
        has_holes = self.content_type == AVRO and any(one.dropped_at for one in self.columns)
        stated = {
            CONTENT_TYPE: self.content_type,
            UUID_KEY_LABEL: self.uuid_key,
            KEY_COLUMN: None if self.key is None else escape_value(self.key),
            LATEST_PER: None if latest is None else tuple(map(escape_value, latest)) or "",
            DROPPED_COLUMNS: "true" if has_holes else None,
        }
        return {name: value for name, value in stated.items() if value is not None}

    def schema_at(self, version: int) -> Schema | None:
        schema = {}
        for column in self.columns:
            past = [one for one in column.versions if one.since <= version]
            if past and not 0 < column.dropped_at <= version:
                schema[past[-1].name] = past[-1].type
        return schema or None

    def accepts(self, stamp: Stamp) -> bool:
        return stamp[0] == self.id and (stamp[1] == ANY_VERSION or stamp[1] >= self.fence)

    def applied_to(self, spec: JournalSpec) -> JournalSpec:
        """A partition's spec, with what the table decides for it."""
        own = {name: value for name, value in spec.labels.items() if name not in TABLE_LABELS}
        labels, schema = own | self.labels, self.schema
        if labels == spec.labels and [*(schema or {}).items()] == [*(spec.schema or {}).items()]:
            return spec
        return replace(spec, labels=labels, schema=schema)


def tables_named(spec: JournalSpec | None) -> tuple[str, ...]:
    """The tables that a spec's labels put it in. Only release 0.1.0 allowed more than one."""
    return tuple(filter(None, values_of(spec.labels, TABLE))) if spec else ()


def record_for(
    spec: JournalSpec | None, records: Mapping[str, TableRecord | None]
) -> TableRecord | None:
    """Among these, by name, that of the table which the spec's labels put it in."""
    return next(filter(None, map(records.get, tables_named(spec))), None)


def outside_tables(spec: JournalSpec) -> JournalSpec:
    return replace(spec, labels={name: one for name, one in spec.labels.items() if name != TABLE})


def table_changed(journal: str) -> TableChangedError:
    return TableChangedError(
        f"the table of {journal!r} has changed since this client last looked. Try again.",
        journal=journal,
    )


def taking_back(table: str) -> UnavailableError:
    return UnavailableError(
        f"table {table!r} is taking a partition back, and cannot yet order its rows. Try again."
    )


def columns_in_label(values: str | tuple[str, ...]) -> tuple[str, ...]:
    listed = (values,) if isinstance(values, str) else values
    return tuple(urllib.parse.unquote(value) for value in listed if value)
