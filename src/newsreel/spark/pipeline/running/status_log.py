"""The log of a run that follows: each table's status as it changes, at a bounded rate."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.journals import JournalClient
from newsreel.model.errors import NewsreelError
from newsreel.model.text import printable
from newsreel.model.units import format_time
from newsreel.tables.pipeline_status import PipelineStatus, Totals, pipeline_status

LINE_SECONDS = 10.0
WAITING_SECONDS = 60.0
_LOOK_SECONDS = 1.0
_TIMEOUT_SECONDS = 5.0


class TableLines:
    """Decides when a table gets a line. A line has its totals, and their rise since the last."""

    def __init__(self, letters: str, told: Totals, now: float) -> None:
        self._letters = letters
        self._told = told
        self._told_at = self._alarmed_at = -math.inf
        self._quiet_since = now

    def line(self, status: PipelineStatus, now: float, *, at_once: bool = False) -> str | None:
        totals, told = status.totals, self._told
        has_letters = _set_aside(totals) > _set_aside(told)
        is_alarm = has_letters or sum(totals.broken.values()) > sum(told.broken.values())
        if totals.batches == told.batches:
            if not status.lag_bytes:
                self._quiet_since = now
            if now - self._quiet_since < WAITING_SECONDS:
                return None
        elif not at_once and now - (self._alarmed_at if is_alarm else self._told_at) < LINE_SECONDS:
            return None
        self._told, self._told_at, self._quiet_since = totals, now, now
        if is_alarm:
            self._alarmed_at = now
        return _describe(status, told) + (f"; set aside in {self._letters}" if has_letters else "")


class StatusLog:
    """It reads what `tables list` does, so the two cannot disagree."""

    def __init__(self, client: BlockingJournalClient, write: Callable[[str], None]) -> None:
        self._client = client
        self._write = write
        self._tables: dict[str, TableLines] = {}
        self._looked_at = -math.inf

    def watch(self, tables: Mapping[str, str]) -> None:
        """Call this before their first batch, with the table of each one's dead letters."""
        for table, letters in tables.items():
            status = inner(self._client).call(pipeline_status, table)
            told = status.totals if status else Totals()
            self._tables[table] = TableLines(letters, told, time.monotonic())

    def say(self, text: str) -> None:
        self._write(f"{format_time(time.time())} {printable(text)}")

    def update(self, *, at_once: bool = False) -> None:
        """Call this often. With `at_once`, no batch is left for a later line."""
        if not at_once and time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        # The run itself reports an outage, and the next line makes up for this one.
        with contextlib.suppress(NewsreelError, TimeoutError):
            for status in inner(self._client).call(self._statuses):
                lines = self._tables[status.table]
                if line := lines.line(status, time.monotonic(), at_once=at_once):
                    self.say(line)
        self._looked_at = time.monotonic()

    async def _statuses(self, client: JournalClient) -> list[PipelineStatus]:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            found = await asyncio.gather(*(pipeline_status(client, each) for each in self._tables))
        return list(filter(None, found))


def _set_aside(totals: Totals) -> int:
    return totals.late + totals.future + totals.bad


def _describe(status: PipelineStatus, told: Totals) -> str:
    def count(label: str, now: int, before: int) -> str:
        return f"{label} {now:,}" + (f" (+{now - before:,})" if now > before else "")

    totals = status.totals
    parts = [
        count("batches", totals.batches, told.batches),
        count("rows in", totals.rows_in, told.rows_in),
        count("rows out", totals.rows_out, told.rows_out),
        count("late", totals.late, told.late),
        *([count("future", totals.future, told.future)] if totals.future else []),
        count("bad", totals.bad, told.bad),
        *(
            count(f"broke {name}", rows, told.broken.get(name, 0))
            for name, rows in totals.broken.items()
            if rows
        ),
        *([f"watermark {format_time(status.watermark)}"] if status.watermark else []),
        f"lag {status.lag}",
    ]
    return f"{status.table}: {', '.join(parts)}"
