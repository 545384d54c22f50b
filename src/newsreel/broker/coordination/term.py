"""One broker's time as a log's coordinator, which lasts no longer than one epoch of that log."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import msgspec

from newsreel.broker.coordination.log import Log
from newsreel.broker.coordination.machine import (
    TERM_LINE,
    Machine,
    Replay,
    entry_line,
    snapshot_lines,
)
from newsreel.broker.hosted_journal import HostedJournal
from newsreel.broker.replication.primary import Primary
from newsreel.broker.scheduling import Signal, in_turns, unexpected
from newsreel.broker.storage.pruning import prune
from newsreel.client.journals import JournalClient
from newsreel.model.errors import DamagedDataError, GapError, NewsreelError
from newsreel.model.gaps import pruned_ranges
from newsreel.wire import messages as wire
from newsreel.wire.errors import InDoubtError

M = TypeVar("M", bound=Machine)

log = logging.getLogger(__name__)

# A snapshot is due once the log has grown by this much, and by as much as the last snapshot.
SNAPSHOT_BYTES = 1 << 20


class Term(Generic[M]):
    """`machine` runs ahead of the log. Tell nobody what it says before `commit` has returned.

    If an append fails, the term ends and its machine is dropped. `client` has a broker's rights.
    `changed` is for its coordinator to fire, and fires when the term ends.
    """

    def __init__(
        self, journal: HostedJournal, primary: Primary, client: JournalClient, machine: M
    ) -> None:
        self.machine = machine
        self.client = client
        self.context = journal.context
        self.env = journal.context.env
        self.name = journal.name
        self.changed = Signal()
        self.error: NewsreelError | None = None
        self._journal = journal
        self._primary = primary
        self._is_replayed = False
        self._log = Log(self.env, journal.name, primary, self._has_duties, self.end)
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._snapshot_at = SNAPSHOT_BYTES
        self._is_compacting = False

    def record(self, entry: object) -> Any:
        """Apply an entry now, and return what that gives. The next commit or tick appends it."""
        self.check()
        line = entry_line(entry)
        outcome = self.machine.apply(entry)
        self._log.add(line)
        return outcome

    async def commit(self) -> None:
        """Return once all that was recorded will reach every successor. Callers share appends."""
        await self._log.commit()

    async def confirm(self) -> None:
        """As `commit`, and also make sure that no successor had taken over when it was called."""
        await self.commit()
        await self._primary.head()
        self.check()

    async def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Look at each `changed`. False if the time runs out first; raises if the term ends."""
        deadline = self.env.monotonic() + seconds
        while True:
            self.check()
            if condition():
                return True
            if (left := deadline - self.env.monotonic()) <= 0:
                return False
            await self.changed.wait(left)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """It is cancelled when the term ends, and ends the term if it raises."""
        if self.error is not None:
            work.close()
            return
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._on_task_end)

    def check(self) -> None:
        if self.error is not None:
            raise self.error.with_traceback(None)

    def end(self, cause: NewsreelError) -> None:
        """Its callers are told to ask again, and that what they asked may have been done."""
        if self.error is None:
            self.error = InDoubtError(f"its coordinator is changing: {cause}")
            self._log.close(self.error)
            for task in self._tasks:
                task.cancel()
            self.changed.fire()
            self._journal.changed.fire()

    # The rest is for `Coordinators`.

    @property
    def uncommitted_bytes(self) -> int:
        return self._log.uncommitted_bytes

    @property
    def is_current(self) -> bool:
        return self.error is None and self._journal.primary is self._primary

    def keep_open(self) -> None:
        self._primary.last_append_at = self.env.monotonic()

    async def replay(self, entry_type: Any) -> None:
        # Once this commits, so has all that an earlier term appended and ever will.
        self._log.add(TERM_LINE)
        await self.commit()
        replay, rest = Replay(self.name), b""
        pruned = pruned_ranges(self._journal.record.gaps)
        first = at = next((end for begin, end in pruned if begin == 0), 0)
        while at < self._log.begin:
            try:
                chunks = self.client.read(self.name, at, end=self._log.begin)
                async with contextlib.aclosing(chunks):
                    async for chunk in chunks:
                        self.check()
                        *lines, rest = (rest + chunk.data).split(b"\n")
                        async for line in in_turns(lines):
                            replay.add(line)
                        at = chunk.end
            except GapError as gap:
                log.warning("A coordinator goes on without part of its log: %s", gap)
                at, rest = gap.end, b""
                replay.skip_gap()
            except DamagedDataError as error:
                raise DamagedDataError(
                    f"a coordinator cannot read its log: {error} With no good copy, delete that "
                    "file, and it goes on without the decisions in it."
                ) from None
        decoder = msgspec.json.Decoder(entry_type)
        async for entry in in_turns(replay.entries):
            try:
                self.machine.apply(decoder.decode(entry))
            except msgspec.DecodeError as error:
                raise DamagedDataError(f"{self.name} has an invalid entry: {error}.") from None
        self._snapshot_at = first + SNAPSHOT_BYTES
        self._is_replayed = True
        # So that the register says what the machine does.
        self._log.add(TERM_LINE)

    def tick(self) -> None:
        self._log.flush()
        if self.machine.has_duties:
            self.keep_open()
        if self._log.end >= self._snapshot_at and not self._is_compacting:
            self._is_compacting = True
            self.spawn(self._compact())

    async def _compact(self) -> None:
        begin, size = self._log.end, 0
        for line in snapshot_lines(self.machine):
            self._log.add(line)
            size += len(line)
        await self.commit()
        self._snapshot_at = self._log.end + max(SNAPSHOT_BYTES, size)
        try:
            # The store must be enough for a restore at every moment.
            await self._journal.flush(self._log.end)
            await prune(self._journal, wire.Prune(0, self.name, 0, begin, None, False, 0))
        except NewsreelError as error:
            self.context.warn(f"prune {self.name}", error)
        self._is_compacting = False

    def _has_duties(self) -> bool:
        return not self._is_replayed or self.machine.has_duties

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.end(error if isinstance(error, NewsreelError) else unexpected(error))
