"""What a reader decodes its journals by, as their tables' columns change."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from newsreel import extras
from newsreel.client.tables import Table, framing_of
from newsreel.formats.errors import OnBad
from newsreel.formats.framing import Framing, exact_reader
from newsreel.formats.keys.row_keys import RowKeys, key_spans
from newsreel.formats.values import is_protobuf
from newsreel.messages.inference import InferredSchema
from newsreel.messages.subscribe.blocks import Blocks, MessageBlocks
from newsreel.model.errors import TableChangedError
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.table import KEY_COLUMN, UUID_KEY_LABEL, TableRecord
from newsreel.model.values import Chunk, Journal


class Decoder(abc.ABC):
    """`wanted` has the columns that `asker` names, each with whether it cannot do without."""

    def __init__(self, on_bad: OnBad, wanted: Mapping[str, bool], asker: str) -> None:
        self._on_bad = on_bad
        self._wanted = wanted
        self._asker = asker
        # One journal for each table, and each that is in none.
        self._described: dict[tuple[bool, str], Journal] = {}
        self._first_schemas: dict[str, dict[str, int]] = {}

    def note(self, journal: Journal) -> None:
        """Take the newest description of a journal. Raises if a wanted column has gone."""
        group = group_of(journal)
        known = self._described.get(group)
        if known is None or _form(known) != _form(journal):
            if journal.table is not None:
                self._check_columns(journal.table, journal.name)
                self._described.pop((False, journal.name), None)
            self._described[group] = journal
            self._changed(journal)

    def scan(self, name: str, chunk: Chunk) -> bool:
        """Look at bytes before they are decoded, and say whether they change the framing."""
        return False

    @abc.abstractmethod
    def framing(self, journal: Journal) -> Framing:
        """The same object for as long as nothing changes."""

    @abc.abstractmethod
    def blocks(self, journal: Journal) -> Blocks: ...

    @abc.abstractmethod
    def _changed(self, journal: Journal) -> None: ...

    def _check_columns(self, record: TableRecord, journal: str) -> None:
        today = {column.name: column.id for column in record.columns if not column.dropped_at}
        first = self._first_schemas.setdefault(record.id, today)
        for column in reversed(record.columns):
            for name in sorted(self._wanted.keys() & {one.name for one in column.versions}):
                # To a reader that began after a name passed to another column, it means that one.
                had_it = first.get(name) == column.id != today.get(name)
                if name in today and not had_it:
                    continue
                is_missed = self._wanted[name] and name not in today
                if column.dropped_at and is_missed:
                    what = "was dropped. Take it out of"
                elif not column.dropped_at and (is_missed or column.name not in self._wanted):
                    what = f"is now named {column.name!r}. Use that name in"
                else:
                    continue
                raise TableChangedError(
                    f"the column {name!r} of table {record.name!r} {what} {self._asker}, and "
                    "start again. A saved position or state stays good.",
                    journal=journal,
                )


class RowDecoder(Decoder):
    def __init__(self, on_bad: OnBad, type: Any = None, exact: bool = False) -> None:
        super().__init__(on_bad, _fields_of(type), f"the class {getattr(type, '__name__', type)}")
        self._type = type
        self._exact = exact
        self._framings: dict[tuple[bool, str], Framing] = {}

    def framing(self, journal: Journal) -> Framing:
        return self._framings[group_of(journal)]

    def blocks(self, journal: Journal) -> Blocks:
        blocks = MessageBlocks(journal.name, self.framing(journal), self._on_bad)
        if spans := key_spans(journal):
            blocks.row_keys = RowKeys(spans, framing_of(journal) if self._type else blocks.framing)
        return blocks

    def _changed(self, journal: Journal) -> None:
        framing = framing_of(journal, self._type)
        self._framings[group_of(journal)] = exact_reader(framing) if self._exact else framing


class ArrowDecoder(Decoder):
    """All its journals get one schema. `inferred` stands in while none of them has any."""

    def __init__(
        self,
        on_bad: OnBad,
        columns: Sequence[str] | None,
        name: str,
        inferred: InferredSchema | None,
    ) -> None:
        extras.ARROW.require()
        super().__init__(on_bad, dict.fromkeys(columns or (), True), "`columns`")
        self._columns = columns
        self._name = name
        self._inferred = inferred
        self._framing: Framing | None = None

    def scan(self, name: str, chunk: Chunk) -> bool:
        if self._inferred is None or not self._inferred.add(name, chunk):
            return False
        self._framing = None
        return True

    def framing(self, journal: Journal) -> Framing:
        if self._framing is None:
            table = Table(self._name, list(self._described.values()), self._name)
            self._framing = table.framing(self._inferred.schema if self._inferred else None)
        return self._framing

    def blocks(self, journal: Journal) -> Blocks:
        from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks

        return ArrowBlocks(journal.name, self.framing(journal), self._on_bad, self._columns)

    def _changed(self, journal: Journal) -> None:
        self._framing = None
        if journal.spec.schema:
            self._inferred = None


def group_of(journal: Journal) -> tuple[bool, str]:
    return (True, journal.table.name) if journal.table else (False, journal.name)


def _form(journal: Journal) -> tuple[object, ...]:
    """All that its framing and its rows' keys depend on."""
    spec, columns = journal.spec, journal.table.columns if journal.table else ()
    record, cuts = journal.table, None
    if record and (record.key or any(cut.key for cut in record.cuts)):
        cuts = record.layout, record.next_cut is None
    labels = (spec.label(name) for name in (CONTENT_TYPE, UUID_KEY_LABEL, KEY_COLUMN))
    return columns or spec.schema, cuts, *labels


def _fields_of(type: Any) -> dict[str, bool]:
    """The names that a class reads from a row, each with whether it is required."""
    if type is None:
        return {}
    if is_protobuf(type):
        return dict.fromkeys(type.DESCRIPTOR.fields_by_name, False)
    try:
        fields = getattr(msgspec.inspect.type_info(type), "fields", ())
    except (TypeError, NameError):
        return {}  # The framing says what is wrong with it.
    return {field.encode_name: field.required for field in fields}
