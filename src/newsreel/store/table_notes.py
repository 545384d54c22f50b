"""Tables' records as a store keeps them, beside the notes of their partitions. Every call blocks.

Several brokers write a table's note, and stores have no compare-and-set. So each version is a file
of its own: one that lands late cannot replace a later one.
"""

import contextlib
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from newsreel.model.errors import (
    ArchivedError,
    BlobNotFoundError,
    DamagedDataError,
    NewerFormatError,
    StoreError,
)
from newsreel.model.names import RESERVED_FOLDER
from newsreel.model.table import TableRecord, tables_named
from newsreel.store import notes
from newsreel.store.notes import JournalNote

_TABLES = f"{RESERVED_FOLDER}/tables/"
_PATH = re.compile(rf"({re.escape(_TABLES)}[0-9a-f]{{40}}/)([0-9a-f]+)-([0-9]{{1,19}})\.json")
# Each try fails only if a later version replaces the listed one before it is read.
_TRIES = 8


class _File(NamedTuple):
    version: int
    mod_time: float
    id: str
    store: str
    path: str


def write_table_note(store: str, record: TableRecord, *, renew: bool = False) -> int:
    """Returns the version that the store then has: this or a later one. If it had this, one GET."""
    path = _path(record, record.version)
    with contextlib.suppress(ArchivedError, DamagedDataError):
        if notes.read_note(store, path, TableRecord) == record and not renew:
            return record.version
    notes.write_note(store, path, record, was_read=True)
    own = sorted(file for file in _files(store, record.name) if file.id == record.id)
    for file in own[:-1]:
        notes.delete_note(store, file.path)
    return max([record.version, *(file.version for file in own)])


def read_version(store: str, record: TableRecord, version: int) -> TableRecord | None:
    return notes.read_note(store, _path(record, version), TableRecord)


def delete_table_notes(store: str, table: str, ids: Container[str]) -> None:
    for file in sorted(_files(store, table)):
        if file.id in ids:
            notes.delete_note(store, file.path)


def read_ended_notes(store: str) -> list[TableRecord]:
    """The last records of tables that have ended, which their journals' rows still need."""
    newest = {file.id: file for file in sorted(_files(store, ""))}
    records = []
    for file in newest.values():
        # If a table needs this note, the restore of its partitions says so.
        with contextlib.suppress(ArchivedError, DamagedDataError, NewerFormatError):
            records.append(notes.read_note(store, file.path, TableRecord))
    return [one for one in records if one and one.left and not one.partitions]


def read_table_note(note: JournalNote, found_in: str) -> TableRecord | None:
    """The record of this journal's table: see `TableNotes.record_of`."""
    return TableNotes(found_in, only=next(iter(tables_named(note.spec)), "")).record_of(note)


class TableNotes:
    """One look at the notes of tables, or `only` of one, for journals that were `found_in` a store.

    `earlier` spares it the files that another look has read.
    """

    def __init__(self, found_in: str, earlier: "TableNotes | None" = None, only: str = "") -> None:
        self._found_in = found_in
        self._only = only
        self._listed: dict[str, dict[str, list[_File]]] = {}
        self._earlier = earlier._records if earlier else {}
        self._records: dict[_File, TableRecord] = {}

    def record_of(self, note: JournalNote) -> TableRecord | None:
        """A version that explains every row which the journal's stores had before this look.

        None if it is in no table, or its spec is all that is known, as in a store of release 0.1.0.
        """
        if len(tables := tables_named(note.spec)) != 1:
            return None
        for _ in range(_TRIES):
            with contextlib.suppress(BlobNotFoundError):
                return self._choose(note, tables[0])
            self._listed.clear()
        raise StoreError(f"the note of table {tables[0]!r} keeps changing.", transient=True)

    def written_at(self, record: TableRecord) -> float:
        return max(file.mod_time for file in self._records if file.id == record.id)

    def _choose(self, note: JournalNote, table: str) -> TableRecord | None:
        stores = dict.fromkeys([note.stores(self._found_in)[0], self._found_in])
        files = sorted(file for store in stores for file in self._list(store, table))
        # A name has several ids after the loss of a keyspace, or while the table is made again.
        newest = {file.id: file for file in files}
        if note.table_id in newest:
            return self._read(newest[note.table_id])
        for file in sorted(newest.values(), key=lambda one: -one.mod_time):
            if note.spec.name in (record := self._read(file)).partitions:
                return record
        if note.needs_table:
            raise StoreError(
                f"store {self._found_in} has lost the note of table {table!r}, without which its "
                f"rows would be misread. Put {_folder(table)} back from a backup, or start its "
                "cluster, which writes it again."
            )
        return None

    def _list(self, store: str, table: str) -> list[_File]:
        if store not in self._listed:
            folders: dict[str, list[_File]] = {}
            for file in _files(store, self._only):
                folders.setdefault(file.path.rpartition("/")[0] + "/", []).append(file)
            self._listed[store] = folders
        return self._listed[store].get(_folder(table), [])

    def _read(self, file: _File) -> TableRecord:
        record = self._records.get(file) or self._earlier.get(file)
        record = record or notes.read_note(file.store, file.path, TableRecord)
        if record is None:
            raise BlobNotFoundError(f"store {file.store} has no file {file.path!r}.")
        self._records[file] = record
        return record


def _folder(table: str) -> str:
    return f"{_TABLES}{notes.file_name(table)}/"


def _path(record: TableRecord, version: int) -> str:
    return f"{_folder(record.name)}{record.id}-{version}.json"


def _files(store: str, table: str) -> Iterable[_File]:
    for blob in notes.list_notes(store, _folder(table) if table else _TABLES):
        if found := _PATH.fullmatch(blob.path):
            yield _File(int(found[3]), blob.mod_time, found[2], store, blob.path)
