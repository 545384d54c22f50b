"""State in a SQLite database, whose changed pages go to the recovery log."""

import contextlib
from collections.abc import Iterator, Mapping

import apsw

from newsreel.consumer.recovery.errors import StateError
from newsreel.consumer.recovery.records import Change
from newsreel.consumer.state.base import StoreContext
from newsreel.consumer.state.logged import LoggedState
from newsreel.consumer.state.sqlite_wal import WalReader
from newsreel.consumer.state.timers.sqlite import SQLiteTimers

FILE = "state.db"
_CACHE_KIB = 32 << 10
_CHECKPOINT_BYTES = 8 << 20
_REQUIRED = {"journal_mode": "wal", "locking_mode": "normal"}
# The comments keep an application's own BEGIN and COMMIT from finding these in the statement
# cache, where they are past the authorizer.
_COMMIT, _ROLLBACK = "COMMIT -- shard", "ROLLBACK -- shard"
# APSW makes `with db:` a savepoint only in a transaction that has read or written.
_BEGIN, _BEGIN_READING = "BEGIN IMMEDIATE -- shard", "BEGIN /* shard */; PRAGMA schema_version"


class SQLiteShard(LoggedState):
    kind = "SQLite"
    db: apsw.Connection

    def __init__(self, context: StoreContext) -> None:
        super().__init__(context)
        self._files = contextlib.ExitStack()
        self._opening: apsw.Connection | None = None
        self._is_guarded = False
        self._was_rolled_back = False
        self._frames: int | None = None
        self._context.timers = SQLiteTimers(self._own_cursor)

    def open_files(self) -> None:
        path = self.folder / FILE
        self.db = apsw.Connection(str(path))
        try:
            self.db.execute(
                # The file is what the log held, so anyone may have made its triggers and views.
                "PRAGMA trusted_schema=OFF; PRAGMA cell_size_check=ON;"
                "PRAGMA synchronous=OFF; PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=0;"
                f"PRAGMA journal_size_limit={2 * _CHECKPOINT_BYTES};"
                f"PRAGMA cache_size=-{_CACHE_KIB}; SELECT count(*) FROM sqlite_schema"
            ).fetchall()
            self._wal = WalReader(path)
            self._files.callback(self._wal.close)
        finally:
            self._files.callback(self.db.close, True)
        self.db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        self.db.authorizer = self._authorize
        self._let_open()

    def begin(self) -> None:
        if self._opening is not None:
            if self.db.in_transaction:
                raise StateError("`open` began a transaction and did not end it. Use `with db:`.")
            # It expires the statements that were authorized while BEGIN was allowed.
            self.db.authorizer = self.db.authorizer
        elif self._wal.wal_bytes >= _CHECKPOINT_BYTES:
            # A cursor that the application left half read makes this wait for another time.
            with contextlib.suppress(apsw.LockedError, apsw.BusyError):
                self.db.wal_checkpoint("main")
        self._control(_BEGIN)
        if self._opening is not None:
            # This makes the commit report the log's length, and logs a new database's only page.
            self.db.pragma("user_version", self.db.pragma("user_version"))

    def changes(self) -> Iterator[Change]:
        if self._was_rolled_back or not self.db.in_transaction:
            raise StateError(
                "SQLite rolled the shard's transaction back, and the application went on. Let that "
                "error through, or use ABORT rather than ROLLBACK to resolve conflicts."
            )
        self._frames = None
        self.db.set_wal_hook(self._committed)
        try:
            self._control(_COMMIT)
        except apsw.Error as error:
            raise StateError(
                f"SQLite cannot commit the shard's transaction: {error}. Check deferred "
                "constraints, read every RETURNING to its end, and see that the disk has room."
            ) from error
        if self._opening is not None:
            self._opening.close()
            self._opening = None
        if self._frames is not None:
            yield from self._wal.changes(self._frames)

    def sizes(self) -> Mapping[str, int]:
        return {FILE: self._wal.size}

    def content(self, file: str, offset: int, size: int) -> bytes:
        return self._wal.content(offset, size)

    def rollback(self) -> None:
        self._undo()
        if self._opening is None:
            self._let_open()

    @contextlib.contextmanager
    def read(self) -> Iterator[apsw.Connection]:
        self._control(_BEGIN_READING)
        try:
            yield self.db
            if self.db.txn_state("main") == apsw.SQLITE_TXN_WRITE:
                raise StateError("a query wrote to the database, which was undone. Only read.")
        finally:
            self._undo()

    def close_files(self) -> None:
        if self._opening is not None:
            self._opening.close(True)
        self._files.close()

    def _own_cursor(self) -> apsw.Cursor:
        """Its rows are plain, whatever the application has set on the connection."""
        cursor = apsw.Cursor(self.db)
        cursor.row_trace = lambda _, row: row
        return cursor

    def _let_open(self) -> None:
        """In `open` the application commits by itself. A reader keeps all of that in the WAL."""
        self._is_guarded = False
        self._opening = apsw.Connection(str(self.folder / FILE), flags=apsw.SQLITE_OPEN_READONLY)
        self._opening.execute(_BEGIN_READING).fetchall()

    def _undo(self) -> None:
        if self.db.in_transaction:
            self._control(_ROLLBACK)

    def _control(self, statement: str) -> None:
        self._is_guarded = False
        try:
            self.db.execute(statement).fetchall()
        finally:
            self._is_guarded = True
        if statement is _BEGIN:
            self._was_rolled_back = False
            # These hold even if the application has replaced the authorizer.
            self.db.set_commit_hook(self._refuses_commit, id=self)
            self.db.set_rollback_hook(self._rolled_back, id=self)

    def _committed(self, _db: apsw.Connection, name: str, frames: int) -> int:
        if name == "main":
            self._frames = frames
        return apsw.SQLITE_OK

    def _refuses_commit(self) -> bool:
        return self._is_guarded

    def _rolled_back(self) -> None:
        self._was_rolled_back = True

    def _authorize(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        if action == apsw.SQLITE_TRANSACTION and self._is_guarded:
            raise StateError(
                f"{first} cannot be used here: the shard commits, together with its checkpoint. "
                "For a part that may be undone, use `with db:` or a SAVEPOINT."
            )
        if action == apsw.SQLITE_ATTACH and first not in ("", ":memory:"):
            raise StateError(
                "an attached database would not be recovered with the shard. Keep the tables in "
                "the shard's own, or open the file with a connection of its own."
            )
        if action == apsw.SQLITE_PRAGMA and second is not None:
            name = str(first).lower()
            if _REQUIRED.get(name, second.lower()) != second.lower():
                raise StateError(
                    f"the shard's database must keep {name}={_REQUIRED[name]}. Drop that PRAGMA."
                )
        return apsw.SQLITE_OK
