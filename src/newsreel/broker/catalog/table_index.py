"""The tables in a broker's copy of the keyspace, and journals' specs as their tables have them."""

from collections.abc import Callable

from newsreel.cluster.keyspace.mirror import KeyRange, Mirror
from newsreel.model.errors import NewsreelError
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.spec import JournalSpec
from newsreel.model.table import UUID_KEY_LABEL, Stamp, TableRecord, tables_named
from newsreel.model.table_changes import first_columns


class TableIndex:
    """Make it before anything else watches `specs`, so that those find it current."""

    def __init__(self, mirror: Mirror, specs: KeyRange[JournalSpec]) -> None:
        self.records = mirror.key_range("tables/", TableRecord)
        # By id: the last records of tables whose journals' rows still need them.
        self.ended = mirror.key_range("ended-tables/", TableRecord)
        # The journals that carry each table's label, whether or not it has a record.
        self.members: dict[str, set[str]] = {}
        self.on_respecified: Callable[[str], object] = lambda _: None
        # Given a table and the stamp of an append that `awaits_keys`.
        self.on_keyed_append: Callable[[str, Stamp], object] = lambda *_: None
        self._specs = specs
        self._labelled: dict[str, tuple[str, ...]] = {}
        # For each partition: its stored spec, the record, and the one applied to the other.
        self._derived: dict[str, tuple[JournalSpec, TableRecord, JournalSpec]] = {}
        self._stand_ins: dict[str, TableRecord] = {}
        # For each journal that a record waits for. None until it is next needed.
        self._awaited: dict[str, TableRecord] | None = None
        self._waiting: set[str] = set()
        specs.on_change(self._on_spec_change)
        self.ended.on_change(self._on_ended_change)
        self.records.on_change(self._on_record_change)

    def get(self, table: str) -> TableRecord | None:
        row = self.records.get(table)
        return row.value if row else None

    def of(self, journal: str) -> TableRecord | None:
        """The record of the table that this journal is a partition of."""
        tables = self._labelled.get(journal)
        return self.get(tables[0]) if tables else None

    def left_by(self, journal: str) -> TableRecord | None:
        """The record that waits for this journal, which is in no table, to return."""
        return None if journal in self._labelled else self.awaiting(journal)

    def awaiting(self, journal: str) -> TableRecord | None:
        if self._awaited is None:
            records = [row.value for row in self.ended.values()]
            records += filter(None, map(self.get, sorted(self._waiting)))
            self._awaited = {name: one for one in records for name in one.left}
        return self._awaited.get(journal)

    def checked_by(self, journal: str) -> TableRecord | None:
        """What appends to it must fit. While its table has no record, that is its own spec."""
        if not (tables := self._labelled.get(journal)):
            return None
        if (record := self.get(tables[0]) or self._stand_ins.get(journal)) is None:
            if (row := self._specs.get(journal)) is None:
                return None
            id = f"{journal}@{self._specs.revision(journal)}"
            # A key means nothing until it is known which journals share it.
            record = self._stand_ins[journal] = TableRecord(
                name=tables[0],
                id=id,
                columns=first_columns(row.value.schema),
                content_type=row.value.label(CONTENT_TYPE) or None,
                uuid_key=row.value.label(UUID_KEY_LABEL) or None,
            )
        return record

    def revision_of(self, journal: str) -> int:
        tables = self._labelled.get(journal)
        return self.records.revision(tables[0]) if tables else 0

    def why_unreadable(self, journal: str) -> NewsreelError | None:
        tables = self._labelled.get(journal)
        return self.records.unreadable.get(tables[0]) if tables else None

    def spec(self, journal: str) -> JournalSpec | None:
        row = self._specs.get(journal)
        if row is None or (record := self.of(journal)) is None:
            return row.value if row else None
        return self.derive(row.value, record)

    def derive(self, spec: JournalSpec, record: TableRecord) -> JournalSpec:
        known = self._derived.get(spec.name)
        if known is None or known[0] is not spec or known[1] is not record:
            known = self._derived[spec.name] = (spec, record, record.applied_to(spec))
        return known[2]

    def _on_spec_change(self, journal: str) -> None:
        if journal in self._specs.unreadable:
            return
        self._derived.pop(journal, None)
        self._stand_ins.pop(journal, None)
        for table in self._labelled.pop(journal, ()):
            self.members[table].discard(journal)
            self.on_respecified(table)
            if not self.members[table]:
                del self.members[table]
        row = self._specs.get(journal)
        if tables := tables_named(row.value if row else None):
            self._labelled[journal] = tables
            for table in tables:
                self.members.setdefault(table, set()).add(journal)
                self.on_respecified(table)

    def _on_ended_change(self, _: str) -> None:
        self._awaited = None

    def _on_record_change(self, table: str) -> None:
        record = self.get(table)
        waits = record is not None and record.left and not record.source
        if waits or table in self._waiting:
            (self._waiting.add if waits else self._waiting.discard)(table)
            self._awaited = None
        for journal in sorted(self.members.get(table, ())):
            self._specs.notify(journal)
