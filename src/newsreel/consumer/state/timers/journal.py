"""Timers for a store that has no table for them: a journal of changes, and a local index of it.

Changes are appended before the commit, and count only as far as the checkpoint's `Extent` says.
Each primary begins an extent of its own with all the timers, so a deposed one's lines do no harm.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from newsreel.consumer.recovery.errors import RecoveryError
from newsreel.consumer.recovery.log import REBUILD, RecoveryLog
from newsreel.consumer.state.timers.sqlite import SQLiteTimers
from newsreel.consumer.state.timers.table import CLOCKS, Changes, Extent, Stored, Timer, turns
from newsreel.consumer.state.waiting import Waiter
from newsreel.model import envelope
from newsreel.model.errors import (
    ConflictError,
    GapError,
    JournalNotFoundError,
    NewsreelError,
    OffsetNotAvailableError,
)
from newsreel.model.spec import Change

logger = logging.getLogger(__name__)

# An extent is begun anew once it has this many changes beyond twice the timers.
SLACK_CHANGES = 50_000
_LINE_CHANGES = 10_000
_READ_BYTES = 8 << 20


class _Line(msgspec.Struct):
    author: str
    timers: dict[str, Timer | None]


class JournalTimers(SQLiteTimers):
    """`log` belongs to `loop`. The index is a scratch `file`, which is made when it is needed."""

    def __init__(self, log: RecoveryLog, loop: asyncio.AbstractEventLoop, file: Path) -> None:
        super().__init__(self._index_cursor)
        self._log = log
        self._name = log.timers_name
        self._loop = loop
        self._file = file
        self._index: sqlite3.Connection | None = None
        self._waiter = Waiter()
        self._author = secrets.token_hex(8)
        self._pruned = 0

    def open(self, stored: Stored) -> None:
        if not stored.count:
            return
        count = 0
        if stored.extent is not None:
            self.clear()
            with contextlib.suppress(GapError, JournalNotFoundError, OffsetNotAvailableError):
                count = sum(map(self.change, self._read(stored.extent)))
        if count != stored.count:
            raise RecoveryError(
                f"the shard has {stored.count} timers, but {self._name!r} does not hold them. "
                f"Put its files back, or the store that the application had; or {REBUILD}.",
                journal=self._name,
            )

    def write(self, stored: Stored, changes: Changes) -> Stored:
        count, extent = super().write(stored, changes).count, stored.extent
        if extent is not None and extent.begin > self._pruned:
            # The commit that began it is durable by now.
            self._pruned = extent.begin
            asyncio.run_coroutine_threadsafe(self._prune(extent.begin), self._loop)
        if not count:
            return Stored()
        lines = _in_lines(iter(changes.items()))
        if not extent or extent.author != self._author or extent.changes > _most(count):
            self._waiter.run(self._create(), self._loop)
            every = ((name, (clock, at)) for clock in CLOCKS for at, name in turns(self, clock))
            lines, extent = _in_lines(every), None
        for timers in lines:
            data = envelope.encode(_Line(self._author, timers)) + b"\n"
            at = self._waiter.run(self._log.client.append(self._name, data), self._loop)
            extent = extent or Extent(self._author, at.begin, at.begin, 0)
            extent = replace(extent, end=at.end, changes=extent.changes + len(timers))
        return Stored(count, extent)

    def interrupt(self) -> None:
        self._waiter.interrupt()

    def close(self) -> None:
        if self._index is not None:
            self._index.close()
            self._file.unlink(missing_ok=True)

    def _index_cursor(self) -> sqlite3.Cursor:
        if self._index is None:
            self._index = sqlite3.connect(self._file, isolation_level=None)
            # Its one transaction never ends, so pages go to the file only when the cache is full.
            self._index.executescript("PRAGMA journal_mode=OFF; PRAGMA cache_size=-16384; BEGIN")
        return self._index.cursor()

    def _read(self, extent: Extent) -> Iterator[Changes]:
        async def read(begin: int) -> bytes:
            end = min(begin + _READ_BYTES, extent.end)
            chunks = self._log.client.read(self._name, begin, end=end)
            return b"".join([chunk.data async for chunk in chunks])

        rest = b""
        for begin in range(extent.begin, extent.end, _READ_BYTES):
            *lines, rest = (rest + self._waiter.run(read(begin), self._loop)).split(b"\n")
            for data in lines:
                line = envelope.decode(data, _Line, f"a line of {self._name!r}")
                if line.author == extent.author:
                    yield line.timers

    async def _create(self) -> None:
        """With the log's spec, since the state needs both to last."""
        client = self._log.client
        spec = replace((await client.journal(self._log.name)).spec, name=self._name)
        with contextlib.suppress(ConflictError):
            await client.apply(Change(self._name, spec, 0))

    async def _prune(self, end: int) -> None:
        try:
            # Until the store has the new copy, the old one is all that outlasts the brokers' disks.
            await self._log.client.flush(self._name)
            await self._log.client.prune(self._name, end=end)
        except NewsreelError as error:
            logger.warning("cannot prune the timers in %s: %s", self._name, error)


def _most(count: int) -> int:
    return 2 * count + SLACK_CHANGES


def _in_lines(changes: Iterator[tuple[str, Timer | None]]) -> Iterator[dict[str, Timer | None]]:
    while line := dict(itertools.islice(changes, _LINE_CHANGES)):
        yield line
