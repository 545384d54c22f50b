"""Timers as a table of a SQLite database, through either APSW or the standard library."""

from collections.abc import Callable
from typing import Any

from newsreel.consumer.state.timers.table import NAME, Changes, Timer, TimerTable, Turn

_CREATE = (
    f"CREATE TABLE IF NOT EXISTS main.{NAME} (name TEXT PRIMARY KEY, clock, at) WITHOUT ROWID",
    f"CREATE INDEX IF NOT EXISTS main.{NAME}_in_order ON {NAME} (clock, at, name)",
    f"DELETE FROM main.{NAME}",
)
_GET = f"SELECT clock, at FROM main.{NAME} WHERE name = ?"
_PAGE = f"""SELECT at, name FROM main.{NAME} WHERE clock = ? AND (at, name) >= (?, ?)
ORDER BY at, name LIMIT ?"""
_DELETE = f"DELETE FROM main.{NAME} WHERE name = ?"
_INSERT = f"INSERT INTO main.{NAME} VALUES (?, ?, ?)"
_COUNT_CHANGES = "SELECT total_changes()"


class SQLiteTimers(TimerTable):
    def __init__(self, cursor: Callable[[], Any]) -> None:
        self._cursor = cursor

    def get(self, name: str) -> Timer | None:
        return next(iter(self._rows(_GET, name)), None)

    def page(self, clock: int, first: Turn, size: int) -> list[Turn]:
        return self._rows(_PAGE, clock, *first, size)

    def clear(self) -> None:
        for statement in _CREATE:
            self._rows(statement)

    def change(self, changes: Changes) -> int:
        names = sorted(changes)
        [(before,)] = self._rows(_COUNT_CHANGES)
        self._cursor().executemany(_DELETE, zip(names))
        [(after,)] = self._rows(_COUNT_CHANGES)
        rows = [(name, *timer) for name in names if (timer := changes[name])]
        self._cursor().executemany(_INSERT, rows)
        return len(rows) - int(after - before)

    def _rows(self, statement: str, *values: object) -> list[Any]:
        return list(self._cursor().execute(statement, values))
