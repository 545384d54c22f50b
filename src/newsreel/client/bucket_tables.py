"""Journals as their tables have them, for a client that has only a store. Calls block."""

from collections.abc import Sequence

from msgspec.structs import replace

from newsreel.model.errors import DamagedDataError, NewerFormatError, NewsreelError, StoreError
from newsreel.model.labels import TABLE
from newsreel.model.selector import Selector, Term
from newsreel.model.table import (
    TABLE_LABELS,
    Stamp,
    TableRecord,
    outside_tables,
    table_changed,
    tables_named,
)
from newsreel.model.values import Journal
from newsreel.store.notes import JournalNote
from newsreel.store.table_notes import TableNotes, read_table_note


class BucketTables:
    def __init__(self, url: str) -> None:
        self._url = url
        self._last = TableNotes(url)
        # Tables that were listed with no record, since it could not be read.
        self._unreadable: dict[str, NewsreelError] = {}

    def listing(self, catalog: Sequence[JournalNote], selector: Selector) -> list[Journal]:
        """A table whose note cannot be read fails only a listing that names it, and its readers."""
        # What a table decides, a partition's own note may still have as it once was.
        loose = Selector(_own_terms(selector.include), _own_terms(selector.exclude))
        wanted = [note for note in catalog if loose.selects(note.spec)]
        members: dict[str, list[JournalNote]] = {}
        for note in wanted:
            if len(tables := tables_named(note.spec)) == 1:
                members.setdefault(tables[0], []).append(note)
        look = TableNotes(self._url, self._last)
        records: dict[tuple[str, ...], TableRecord | None] = {}
        problems: dict[tuple[str, ...], str] = {}
        for table, partitions in members.items():
            try:
                records[table,] = _latest(look, partitions)
                self._unreadable.pop(table, None)
            except (StoreError, DamagedDataError, NewerFormatError) as error:
                if Term(TABLE, table) in selector.include:
                    raise
                self._unreadable[table], problems[table,] = error, str(error)
        self._last = look
        journals = (
            self._journal(note, records.get(key := tables_named(note.spec)), problems.get(key, ""))
            for note in wanted
        )
        return [one for one in journals if selector.selects(one.spec)]

    def describe(self, note: JournalNote) -> Journal:
        return self._journal(note, read_table_note(note, self._url), "")

    def require_readable(self, note: JournalNote) -> None:
        """By its spec alone, whoever listed this journal would misread it."""
        for table in tables_named(note.spec):
            if (error := self._unreadable.get(table)) is not None:
                raise error.with_traceback(None)

    def check(self, note: JournalNote, stamp: Stamp) -> None:
        """Raise unless this version explains every file that the journal had before the call."""
        record = read_table_note(replace(note, table_id=stamp[0]), self._url)
        if record is None or record.id != stamp[0] or record.version > stamp[1]:
            raise table_changed(note.spec.name)

    def _journal(self, note: JournalNote, record: TableRecord | None, problem: str) -> Journal:
        spec = note.spec
        if record and spec.name not in record.partitions and note.table_id:
            # It has left, or is of an earlier table of that name, and its note has yet to say so.
            spec, record = outside_tables(spec), None
        return Journal(
            record.applied_to(spec) if record else spec,
            0,
            stores=note.stores(self._url),
            gaps=note.gaps,
            problem=problem,
            table=record,
        )


def _own_terms(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    return tuple(term for term in terms if term.name not in TABLE_LABELS)


def _latest(look: TableNotes, partitions: list[JournalNote]) -> TableRecord | None:
    """Specs applied again after the loss of a keyspace do not hide the table that has rows."""
    found = [(note, record) for note in partitions if (record := look.record_of(note))]
    written = {record.id for note, record in found if note.number}
    return max(
        {record.stamp: record for _, record in found}.values(),
        key=lambda one: (one.id in written, look.written_at(one), one.version),
        default=None,
    )
