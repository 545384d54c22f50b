"""Timers as rows of one PostgreSQL table, which all shards share."""

from collections.abc import Callable
from typing import Any

from newsreel.consumer.state.timers.table import Changes, Timer, TimerTable, Turn

# Names are bytes, which may hold NUL and sort as Python's text does. `shard` leads no index,
# or a planner with no statistics for it would go through all of its timers to find a few.
CREATE = """
CREATE TABLE IF NOT EXISTS {timers} (
    shard text, name bytea, clock smallint NOT NULL, at bigint NOT NULL,
    PRIMARY KEY (name, shard), UNIQUE (clock, shard, at, name)
)"""
_GET = "SELECT clock, at FROM {timers} WHERE shard = %s AND name = %b"
_PAGE = """
SELECT at, name FROM {timers} WHERE shard = %s AND clock = %s AND (at, name) >= (%s, %b)
ORDER BY at, name LIMIT %s"""
_CLEAR = "DELETE FROM {timers} WHERE clock IN (0, 1) AND shard = %s"
_DELETE = "DELETE FROM {timers} WHERE shard = %s AND name = ANY(%b)"
_INSERT = """
INSERT INTO {timers} SELECT %s, * FROM unnest(%b::bytea[], %b::smallint[], %b::bigint[])"""


class PostgresTimers(TimerTable):
    """`run` executes a statement in the shard's transaction, and `make` makes the table."""

    def __init__(self, shard: str, run: Callable[..., Any], make: Callable[[], None]) -> None:
        self._shard = shard
        self._run = run
        self._make = make

    def get(self, name: str) -> Timer | None:
        timer: Timer | None = self._run(_GET, self._shard, name.encode()).fetchone()
        return timer

    def page(self, clock: int, first: Turn, size: int) -> list[Turn]:
        rows = self._run(_PAGE, self._shard, clock, first[0], first[1].encode(), size)
        return [(at, name.decode()) for at, name in rows]

    def clear(self) -> None:
        self._make()
        self._run(_CLEAR, self._shard)

    def change(self, changes: Changes) -> int:
        gone: int = self._run(_DELETE, self._shard, [name.encode() for name in changes]).rowcount
        if rows := [(name.encode(), *timer) for name, timer in changes.items() if timer]:
            self._run(_INSERT, self._shard, *map(list, zip(*rows, strict=True)))
        return len(rows) - gone
