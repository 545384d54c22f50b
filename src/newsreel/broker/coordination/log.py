"""Appends a coordinator's lines through one epoch's primary, which is what fences them."""

import asyncio
import collections
from collections.abc import Callable

from newsreel.broker.replication.primary import Primary
from newsreel.model.environment import Environment
from newsreel.model.errors import NewsreelError
from newsreel.model.registers import Conditions
from newsreel.wire import messages as wire

# It says whether a closed log must be opened though nobody asks.
DUTIES = "duties"
_BATCH_BYTES = 256 << 10


class Log:
    """Lines that are added in one turn of the loop share an append.

    `added` and `committed` count lines. After any failure it appends no more.
    """

    def __init__(
        self,
        env: Environment,
        journal: str,
        primary: Primary,
        has_duties: Callable[[], bool],
        on_failure: Callable[[NewsreelError], None],
    ) -> None:
        self.added = self.committed = 0
        self.uncommitted_bytes = 0
        # Of the last append that committed.
        self.begin = self.end = 0
        self._journal = journal
        self._primary = primary
        self._has_duties = has_duties
        self._on_failure = on_failure
        self._writer = env.random.getrandbits(63)
        self._sequence = 0
        self._duties: bool | None = None
        self._lines: collections.deque[bytes] = collections.deque()
        # The lines and bytes of each append that awaits its answer.
        self._sent: collections.deque[tuple[int, int]] = collections.deque()
        self._waiters: collections.deque[tuple[int, asyncio.Future[None]]] = collections.deque()
        self._due = 0
        self._scheduled = False
        self._error: NewsreelError | None = None

    def add(self, line: bytes) -> None:
        self._lines.append(line)
        self.added += 1
        self.uncommitted_bytes += len(line)

    def flush(self) -> None:
        self._due = self.added
        self._schedule()

    async def commit(self) -> None:
        """Return once every replica has all the lines added so far."""
        if self._error is None and self.committed < self.added:
            self.flush()
            waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._waiters.append((self.added, waiter))
            await waiter
        if self._error is not None:
            raise self._error.with_traceback(None)

    def close(self, error: NewsreelError) -> None:
        self._error = self._error or error
        self._wake(self.added)

    def send(self, message: wire.Message) -> None:
        assert isinstance(message, wire.Appended)
        if self._error is None:
            lines, size = self._sent.popleft()
            self.committed += lines
            self.uncommitted_bytes -= size
            self.begin, self.end = message.begin, message.end
            self._wake(self.committed)
            self._schedule()

    def fail(self, call_id: int, error: NewsreelError) -> None:
        self._on_failure(error)

    def _wake(self, count: int) -> None:
        while self._waiters and self._waiters[0][0] <= count:
            if not (waiter := self._waiters.popleft()[1]).done():
                waiter.set_result(None)

    @property
    def _may_append(self) -> bool:
        is_due = self.added - len(self._lines) < self._due
        return is_due and self._error is None and len(self._sent) < wire.WRITER_WINDOW

    def _schedule(self) -> None:
        if self._may_append and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._append)

    def _append(self) -> None:
        self._scheduled = False
        while self._may_append:
            lines, size = [], 0
            while self._lines and size < _BATCH_BYTES:
                lines.append(self._lines.popleft())
                size += len(lines[-1])
            # The machine may be ahead of this append by the lines that are left.
            duties, conditions = bool(self._lines) or self._has_duties(), None
            if duties != self._duties:
                self._duties = duties
                conditions = Conditions(set={DUTIES: "yes" if duties else "no"})
            self._sent.append((len(lines), size))
            after, self._sequence = self._sequence, self._sequence + 1
            request = wire.Append(
                *(self._sequence, self._journal, self._writer, self._sequence, after),
                *(self._primary.state.position, b"".join(lines), conditions),
            )
            self._primary.submit(self, request, None)
