"""State in PostgreSQL: the checkpoint and the fence are a row in the application's transaction."""

import contextlib
import hashlib
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row

from newsreel.consumer.recovery.errors import BrokenStoreError, FencedError, StateError
from newsreel.consumer.state.base import ShardStore, StoreContext, finished
from newsreel.consumer.state.hosting import HostedContext
from newsreel.consumer.state.timers import postgres as timers
from newsreel.consumer.state.timers.table import NAME as TIMERS
from newsreel.consumer.state.waiting import Waiter
from newsreel.model.formats import POSTGRES_CHECKPOINT

TABLE = "newsreel_checkpoints"
_REMEDY = "The shard goes on from its last commit once the database works."
_IN_TRANSACTION = (psycopg.pq.TransactionStatus.INTRANS, psycopg.pq.TransactionStatus.INERROR)

# A server that vanishes is noticed within half a minute. Keepalives probe only an idle connection:
# with bytes under way, the kernel would go on sending them for 15 minutes.
_DEFAULTS = {
    "connect_timeout": "10",
    "tcp_user_timeout": "25000",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "fallback_application_name": "newsreel",
}

# `unfinished` names no shard while a transaction is open, so nobody but the shard can commit it.
_CREATE = """
CREATE TABLE {table} (
    shard text PRIMARY KEY,
    version integer NOT NULL,
    fence bigint NOT NULL,
    checkpoint bytea,
    unfinished text CONSTRAINT only_the_shard_may_commit
        REFERENCES {table} DEFERRABLE INITIALLY DEFERRED
)"""
_FIND = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(%s)"
# A paused primary would hold its locks for as long as it is paused.
_EVICT = """
SELECT pg_terminate_backend(pid) FROM pg_locks
WHERE locktype = 'advisory' AND classid = %s::oid AND objid = %s::oid AND objsubid = 2 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_FENCE = """
INSERT INTO {table} AS old (shard, version, fence) VALUES (%s, %s, 1)
ON CONFLICT (shard) DO UPDATE SET fence = old.fence + 1
RETURNING version, fence, checkpoint"""
_LOCK = "SELECT pg_advisory_xact_lock(%s::integer, %s::integer)"
_BEGIN = """
UPDATE {table} SET unfinished = '' WHERE shard = %s AND fence = %s
RETURNING pg_advisory_xact_lock(%s::integer, %s::integer)"""
_FINISH = """
UPDATE {table} SET checkpoint = %b, unfinished = NULL
WHERE shard = %s AND fence = %s AND unfinished IS NOT NULL"""


class PostgresShard(ShardStore):
    db: psycopg.Connection[Any]

    def __init__(self, context: StoreContext, dsn: str) -> None:
        self._dsn = dsn
        self._shard = context.shard
        self._waiter = Waiter()
        self._table: sql.Composable = sql.Identifier(TABLE)
        self._timers = TIMERS
        self._fence = 0
        self._connection: psycopg.Connection[Any] | None = None
        self._socket: socket.socket | None = None
        self._socket_lock = threading.Lock()
        self._transaction: contextlib.AbstractContextManager[object] | None = None
        if isinstance(context, HostedContext):
            context.timers = timers.PostgresTimers(self._shard, self._on_timers, self._make_timers)

    def promote(self) -> bytes | None:
        with self._reported("start"):
            self._connect()
            self._evict()
            self._find_table()
            self._fence, checkpoint = self._take_over()
            self.db.autocommit = False
            self.begin()
            # Shards open in turn, since CREATE TABLE IF NOT EXISTS fails in a race with itself.
            self._run(_LOCK, *_lock_of(""))
        return None if checkpoint is None else bytes(checkpoint)

    def begin(self) -> None:
        if self._transaction is not None:
            return
        with self._reported("begin"):
            self._enter()
            if not self._run(_BEGIN, self._shard, self._fence, *_lock_of(self._shard)).rowcount:
                raise FencedError(
                    f"another process has taken over the shard {self._shard!r} in PostgreSQL, so "
                    "this one commits nothing more."
                )

    def commit(self, checkpoint: bytes, after: Future[Any]) -> Future[None]:
        with self._reported("commit"):
            if not self._run(_FINISH, checkpoint, self._shard, self._fence).rowcount:
                raise StateError(
                    "the application ended the shard's transaction. For a part that may be "
                    "undone, use `with shard.db.transaction():`."
                )
            self._waiter.result(after)
            self._leave(None)
        return finished()

    def rollback(self) -> None:
        with self._reported("roll back"):
            self._leave(psycopg.Rollback())
            # The application's `close` may have begun one of its own.
            self.db.rollback()
        self.begin()

    @contextlib.contextmanager
    def read(self) -> Iterator[psycopg.Connection[Any]]:
        try:
            self._enter()
            self._run("SET TRANSACTION READ ONLY")
            yield self.db
        except psycopg.errors.ReadOnlySqlTransaction as error:
            raise StateError("a query tried to write to the database. Only read.") from error
        finally:
            self._leave(psycopg.Rollback())
            # An idle shard would otherwise not notice until its next message.
            if self.db.closed:
                raise BrokenStoreError(f"the connection to PostgreSQL is lost. {_REMEDY}")

    def interrupt(self) -> None:
        self._waiter.interrupt()
        with self._socket_lock, contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._leave(psycopg.Rollback())
        with self._socket_lock:
            if self._socket is not None:
                self._socket.close()

    def _connect(self) -> None:
        try:
            given = conninfo_to_dict(self._dsn)
        except psycopg.ProgrammingError:
            # libpq's message quotes the text, which may hold a password.
            raise StateError(
                "the state's DSN is neither a postgresql:// URL nor `key=value` settings. Fix it."
            ) from None
        settings: dict[str, Any] = _DEFAULTS | given
        if "PGCONNECT_TIMEOUT" in os.environ and "connect_timeout" not in given:
            del settings["connect_timeout"]
        self.db = self._connection = psycopg.connect(autocommit=True, **settings)
        with self._socket_lock:
            self._socket = socket.socket(fileno=os.dup(self.db.fileno()))
        self._waiter.check()

    def _find_table(self) -> None:
        """Make the table if it is missing, and name it so that no `search_path` can hide it."""
        while (found := self._run(_FIND, TABLE).fetchone()) is None:
            races = psycopg.errors.UniqueViolation, psycopg.errors.DuplicateTable
            with contextlib.suppress(*races, psycopg.errors.DuplicateObject):
                self._run(_CREATE)
        # The server has quoted the schema's name.
        self._table = sql.SQL(f"{found[0].replace('%', '%%')}.{TABLE}")
        self._timers = f"{found[0]}.{TIMERS}"

    def _make_timers(self) -> None:
        # Even IF NOT EXISTS needs the right to create, and fails in a race with itself.
        if self._on_timers(_FIND, self._timers).fetchone() is None:
            self._on_timers(_LOCK, *_lock_of(""))
            self._on_timers(timers.CREATE)

    def _on_timers(self, statement: str, *values: object) -> psycopg.Cursor[tuple[Any, ...]]:
        table = sql.SQL(self._timers.replace("%", "%%"))
        with self._reported("keep timers"):
            cursor = psycopg.Cursor(self.db, row_factory=tuple_row)
            # A plan that was made while the table was small would go on scanning it.
            return cursor.execute(sql.SQL(statement).format(timers=table), values, prepare=False)

    def _evict(self) -> None:
        self._run(_EVICT, *_lock_of(self._shard))

    def _take_over(self) -> tuple[int, bytes | None]:
        while True:
            with contextlib.suppress(psycopg.errors.LockNotAvailable), self.db.transaction():
                self._run("SET LOCAL lock_timeout = '500ms'")
                self._run(_LOCK, *_lock_of(self._shard))
                [row] = self._run(_FENCE, self._shard, POSTGRES_CHECKPOINT.version)
                version, fence, checkpoint = row
                # Within the transaction, so that a refusal leaves the fence as it was.
                POSTGRES_CHECKPOINT.check(version, f"the row of {self._shard!r} in {TABLE}")
                return fence, checkpoint
            self._evict()

    def _enter(self) -> None:
        if self.db.info.transaction_status in _IN_TRANSACTION:
            raise BrokenStoreError(
                "the shard's connection was used outside a transaction, perhaps by another "
                "thread. Use it only in the application's hooks."
            )
        # Within this block psycopg refuses `commit()`, and makes inner blocks savepoints.
        transaction = self.db.transaction()
        transaction.__enter__()
        self._transaction = transaction

    def _leave(self, error: Exception | None) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.__exit__(type(error) if error else None, error, None)
        if transaction is not None and error is None and self.db.closed:
            raise psycopg.OperationalError("the connection is lost")

    def _run(self, statement: str, *values: object) -> psycopg.Cursor[tuple[Any, ...]]:
        # A cursor of our own, whatever factories the application has given the connection.
        cursor = psycopg.Cursor(self.db, row_factory=tuple_row)
        return cursor.execute(sql.SQL(statement).format(table=self._table), values)

    @contextlib.contextmanager
    def _reported(self, action: str) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.InFailedSqlTransaction as error:
            raise StateError(
                "a statement failed, which aborts a PostgreSQL transaction, and the application "
                "went on. Put a statement that may fail in `with shard.db.transaction():`."
            ) from error
        except psycopg.Error as error:
            self._waiter.check()
            raise StateError(
                f"cannot {action} in PostgreSQL: {' '.join(str(error).split())}. {_REMEDY}"
            ) from error


def _lock_of(name: str) -> tuple[int, int]:
    digest = hashlib.sha256(f"newsreel:{name}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1, int.from_bytes(digest[4:8]) >> 1
