"""The file behind the SQLite keyspace. Every call blocks."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from newsreel.cluster.keyspace.base import Entry
from newsreel.model.errors import DamagedDataError, DiskError, InvalidInputError, NewsreelError
from newsreel.model.formats import KEYSPACE_FILE

_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    key TEXT PRIMARY KEY,
    value BLOB NOT NULL,
    revision INTEGER NOT NULL,
    create_revision INTEGER NOT NULL
);
CREATE TABLE clock (revision INTEGER NOT NULL);
INSERT INTO clock VALUES (1);
PRAGMA user_version = {KEYSPACE_FILE.version};
COMMIT;
"""


class KeyspaceFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._typed_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(0o600)  # SQLite gives its other files the mode of this one.
            self._database = sqlite3.connect(path, timeout=0)

    def load(self) -> tuple[int, list[Entry]]:
        """The revision and all entries, after making the tables if the file is new."""
        execute = self._database.execute
        with self._typed_errors():
            # With one owner, SQLite needs no shared-memory file, which a full disk would refuse.
            execute("PRAGMA locking_mode = EXCLUSIVE")
            [(version,)] = execute("PRAGMA user_version")
            KEYSPACE_FILE.check(version, str(self._path))
            execute("PRAGMA journal_mode = WAL")
            execute("PRAGMA synchronous = FULL")
            execute("PRAGMA fullfsync = ON")
            if version == 0:
                self._database.executescript(_SCHEMA)
            [(revision,)] = execute("SELECT revision FROM clock")
            rows = execute("SELECT key, value, revision, create_revision FROM entries")
            return revision, [Entry(*row) for row in rows]

    def commit(self, revision: int, states: Mapping[str, Entry | None]) -> None:
        """Durably store all of these states, where None is deleted, or none of them."""
        with self._typed_errors(), self._database as database:
            for key, entry in states.items():
                if entry is None:
                    database.execute("DELETE FROM entries WHERE key = ?", (key,))
                else:
                    row = (key, entry.value, entry.revision, entry.create_revision)
                    database.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", row)
            database.execute("UPDATE clock SET revision = ?", (revision,))

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _typed_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> NewsreelError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return InvalidInputError(
                f"the keyspace {self._path} is open in another process. "
                "Stop that process, or use another data folder."
            )
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return DamagedDataError(
                f"the keyspace {self._path} is damaged, or is not newsreel's: {error}. "
                "Restore it from a backup, or move it away and apply the specs again."
            )
        return DiskError(
            f"cannot write the keyspace {self._path}: {error}. "
            "Free some space on its disk, or make its folder writable."
        )
