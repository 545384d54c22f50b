"""One client's appends to one journal: batched, pipelined, and retried without duplicates.

Appends made in one loop turn travel as one. Each batch has a sequence number and names the
batch before it, so the broker can recognise a repeat and refuse to reorder. If a table
refuses a batch, its appends go again one by one, so that each gets an answer of its own.
"""

import asyncio
import collections
import functools
import io
from collections.abc import Coroutine
from typing import Any

import msgspec

from newsreel.client.content import FileRange
from newsreel.client.router import Attempts, Router
from newsreel.formats.errors import RecordError
from newsreel.model.errors import (
    LimitExceededError,
    NewsreelError,
    OutcomeUnknownError,
    ProtocolError,
    RegisterMismatchError,
    TableChangedError,
    WrongOffsetError,
)
from newsreel.model.registers import Conditions
from newsreel.model.table import TableRecord
from newsreel.model.units import format_size
from newsreel.model.values import Commit
from newsreel.wire import messages as wire
from newsreel.wire.errors import (
    ForgottenError,
    InDoubtError,
    JoinedError,
    OutOfOrderError,
    UncheckedError,
    for_caller,
)
from newsreel.wire.link import Link

# These fail their own append, and leave those behind it alone.
_REFUSALS = (
    WrongOffsetError,
    RegisterMismatchError,
    LimitExceededError,
    TableChangedError,
    RecordError,
)
_STAGE_WINDOW = 4
_RECENT_SECONDS = 5.0
# While the window has room, larger batches would only fall out of the processor's cache.
_BRISK_BATCH_BYTES = 256 << 10
# A broker copies a staged append to its replicas before it answers; allow for a slow disk.
_SLOWEST_COPY_BYTES_PER_SECOND = 5 << 20
_SLOWEST_CHECK_BYTES_PER_SECOND = 100 << 10


class _Batch:
    __slots__ = (
        "conditions",
        "file",
        "futures",
        "in_doubt",
        "parts",
        "room",
        "sequence",
        "settled",
        "size",
        "verdict",
    )

    def __init__(self, sequence: int, conditions: Conditions | None, room: int) -> None:
        self.sequence = sequence
        self.room = room
        self.conditions = conditions
        self.parts: list[bytes] = []
        self.futures: list[asyncio.Future[Commit]] = []
        self.size = 0
        self.file: FileRange | None = None
        # An earlier try went unanswered, so the journal may hold it already.
        self.in_doubt = False
        self.settled = False
        self.verdict: wire.Verdict | None = None

    @property
    def is_raw(self) -> bool:
        return self.size > 0 and not (self.conditions and self.conditions.table)

    def apart(self) -> list["_Batch"]:
        """A batch for each of its appends, to be numbered."""
        batches = [_Batch(0, self.conditions, 0) for _ in self.parts]
        for batch, part, future in zip(batches, self.parts, self.futures, strict=True):
            batch.parts, batch.futures, batch.size = [part], [future], len(part)
        return batches

    def commit(self, begin: int) -> None:
        self.settled = True
        sizes = map(len, self.parts) if self.file is None else (self.size,)
        for future, size in zip(self.futures, sizes, strict=True):
            if not future.done():
                future.set_result(Commit(begin, begin + size))
            begin += size

    def drop_cancelled(self) -> bool:
        """Forget appends that no caller wants and the journal cannot have. True if that was all."""
        if self.in_doubt or not any(map(asyncio.Future.cancelled, self.futures)):
            return False
        if self.file is None:
            self.parts = [p for p, f in zip(self.parts, self.futures, strict=True) if not f.done()]
            self.size, self.verdict = sum(map(len, self.parts)), None
        self.futures = [future for future in self.futures if not future.done()]
        return not self.futures

    def fail(self, error: Exception) -> None:
        self.settled = True
        for future in self.futures:
            if not future.done():
                future.set_exception(error)


class Writer:
    def __init__(self, router: Router, journal: str) -> None:
        self._router = router
        self._env = router.env
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        self._id = self._env.random.getrandbits(63)
        self._sequence = 0
        self._since = 0
        self._last_answer: wire.Appended | None = None
        self._batch_bytes = 1 << 10
        self._max_append = wire.MAX_APPEND_BYTES
        self._in_table = False
        # The journal's table, if its primary lacks the framing and leaves the check to this client.
        self._table: TableRecord | None = None
        # A batch whose appends must be sent one by one.
        self._misfit: _Batch | None = None
        self._queue: collections.deque[_Batch] = collections.deque()
        # The last batch, for as long as more appends may join it.
        self._growing: _Batch | None = None
        self._link: Link | None = None
        # How many batches at the front of the queue were sent on this link, and their calls.
        self._sent = 0
        self._calls: dict[_Batch, int] = {}
        self._error: NewsreelError | None = None
        self._attempts: Attempts | None = None
        self._task: asyncio.Task[None] | None = None
        self._scheduled = False
        self._progress_time = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    def submit(
        self, data: bytes | FileRange, conditions: Conditions | None
    ) -> asyncio.Future[Commit]:
        # A table's stamp is judged alike for every append that states it, so those can be joined.
        may_join = conditions is None or conditions == Conditions(
            table=conditions.table, keyed=conditions.keyed
        )
        if conditions and not may_join and (excess := conditions.excess(self._journal)):
            refused: asyncio.Future[Commit] = self._loop.create_future()
            refused.set_exception(excess)
            return refused
        if isinstance(data, FileRange):
            return self._submit_staged(data, conditions)
        size = len(data)
        batch = self._growing
        if batch is None or conditions != batch.conditions or batch.size + size > batch.room:
            if size > wire.MAX_INLINE_BYTES:
                return self._submit_staged(FileRange(io.BytesIO(data), 0, size), conditions)
            batch = self._new_batch(conditions)
            self._growing = batch if may_join else None
        future: asyncio.Future[Commit] = self._loop.create_future()
        batch.parts.append(data)
        batch.futures.append(future)
        batch.size += size
        return future

    def _submit_staged(
        self, file: FileRange, conditions: Conditions | None
    ) -> asyncio.Future[Commit]:
        batch = self._new_batch(conditions)
        self._growing = None
        batch.file, batch.size = file, file.size
        batch.futures.append(self._loop.create_future())
        return batch.futures[0]

    @property
    def is_unused(self) -> bool:
        return not self._queue and self._link is None

    async def reached(self) -> tuple[int, int]:
        """A recent position of the journal's append state, and a recent end of the journal."""
        if not self._last_answer or self._env.monotonic() - self._progress_time > _RECENT_SECONDS:
            await self.submit(b"", None)
        assert self._last_answer is not None
        return self._last_answer.position, self._last_answer.end

    async def close(self) -> None:
        """Wait until every append has its outcome."""
        try:
            while waiting := [f for batch in self._queue for f in batch.futures if not f.done()]:
                await asyncio.wait(waiting)
        finally:
            self._fail_all(InDoubtError("the client was closed"))
            if self._watchdog is not None:
                self._watchdog.cancel()

    def _new_batch(self, conditions: Conditions | None) -> _Batch:
        if not self._queue:
            self._progress_time = self._env.monotonic()
            if self._watchdog is None:
                self._watchdog = self._loop.call_later(self._router.timeout, self._check_progress)
        self._sequence += 1
        room = self._batch_bytes
        if room > _BRISK_BATCH_BYTES and len(self._queue) < wire.WRITER_WINDOW:
            room = _BRISK_BATCH_BYTES
        batch = _Batch(self._sequence, conditions, room)
        self._queue.append(batch)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._advance)
        return batch

    def _advance(self) -> None:
        self._scheduled = False
        if self._task is not None or not self._queue:
            return
        if self._link is None or self._error is not None:
            # Answers still to come may settle batches that a retry would leave in doubt.
            if not self._calls:
                self._run(self._open())
            return
        while self._sent < len(self._queue) and self._sent < wire.WRITER_WINDOW:
            batch = self._queue[self._sent]
            if batch.settled:
                self._sent += 1
            elif batch.drop_cancelled():
                self._discard(batch)
            elif self._table and batch.is_raw and batch.verdict is None:
                self._run(self._check(self._table, batch))
                return
            elif batch.file is None:
                self._send(self._link, batch, b"".join(batch.parts), 0)
            elif batch.size > self._max_append and not batch.in_doubt:
                # Those ahead of it must get their own answers first.
                if not self._calls:
                    self._refuse(batch)
                return
            else:
                self._run(self._stage(self._link, batch, batch.file))
                return

    def _refuse(self, batch: _Batch) -> None:
        limit = f"one append holds at most {format_size(self._max_append)}"
        batch.fail(LimitExceededError(f"{limit}. Split this one."))
        self._fail_all(
            LimitExceededError(
                f"this append to {self._journal!r} was not made, since one ahead of it was too "
                f"large: {limit}. Send this one again."
            )
        )

    def _discard(self, batch: _Batch) -> None:
        self._queue.remove(batch)
        if batch is self._growing:
            self._growing = None

    def _send(self, link: Link, batch: _Batch, data: bytes, stage: int) -> None:
        if batch is self._growing:
            self._growing = None
        after = self._queue[self._sent - 1].sequence if self._sent else 0
        call = wire.Append(
            0,
            self._journal,
            self._id,
            batch.sequence,
            after,
            self._since,
            data,
            batch.conditions,
            stage,
            wire.pack_sizes(batch.parts) if len(batch.parts) > 1 and batch.is_raw else b"",
            batch.verdict,
        )
        link.start(call, functools.partial(self._answered, batch))
        self._calls[batch] = call.id
        self._sent += 1

    def _answered(self, batch: _Batch, answer: wire.Appended | NewsreelError) -> None:
        if self._calls.pop(batch, None) is None:
            return
        if isinstance(answer, wire.Appended):
            batch.commit(answer.begin)
            self._last_answer = answer
            if batch is self._queue[0] and not batch.in_doubt:
                self._since = answer.position
        elif isinstance(answer, _REFUSALS):
            batch.fail(answer)
        else:
            if isinstance(answer, JoinedError):
                self._misfit = batch
            elif isinstance(answer, UncheckedError):
                self._table = msgspec.msgpack.decode(answer.table, type=TableRecord)
            batch.in_doubt |= isinstance(answer, InDoubtError | ProtocolError)
            if isinstance(answer, ForgottenError) and batch.in_doubt:
                answer = NewsreelError(str(answer))
            if self._error is None or isinstance(self._error, OutOfOrderError):
                self._error = answer
        while self._queue and self._queue[0].settled:
            self._queue.popleft()
            self._sent -= 1
            self._progress_time = self._env.monotonic()
            self._attempts = None
        if self._queue:
            self._advance()

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if task is self._task:
                self._task = None
                if error is not None:
                    self._fail_all(error)
                elif not task.cancelled():
                    self._advance()

        self._task = self._loop.create_task(step)
        self._task.add_done_callback(finished)

    async def _open(self) -> None:
        error, self._error, self._link, self._sent = self._error, None, None, 0
        if self._misfit is not None:
            self._take_apart(self._misfit)
        if isinstance(error, JoinedError):
            error = None
        elif isinstance(error, UncheckedError):
            for batch in self._queue:
                batch.verdict = None
        attempts = self._attempts = self._attempts or Attempts(self._router, self._journal)
        while True:
            if error is not None:
                await attempts.failed(error)
            try:
                link = await attempts.link()
                opened = await link.call(wire.Open(0, self._journal), wire.Opened)
                break
            except NewsreelError as failure:
                error = failure
        if not any(batch.in_doubt for batch in self._queue):
            self._since = opened.position
        self._link, self._max_append, self._in_table = link, opened.max_append, opened.in_table
        self._batch_bytes = min(opened.batch_bytes, wire.MAX_INLINE_BYTES)

    def _take_apart(self, misfit: _Batch) -> None:
        """Neither it nor those behind it can land as they were sent, so all get new numbers."""
        batches = list(self._queue)
        at = batches.index(misfit)
        batches[at : at + 1] = misfit.apart()
        for batch in batches[at:]:
            self._sequence += 1
            batch.sequence, batch.in_doubt = self._sequence, False
        self._queue, self._misfit = collections.deque(batches), None
        self._progress_time = self._env.monotonic()

    async def _check(self, table: TableRecord, batch: _Batch) -> None:
        from newsreel.formats.checking import bytes_reader, verdict_on

        if batch is self._growing:
            self._growing = None
        if batch.file is None:
            read, sizes = bytes_reader(b"".join(batch.parts)), list(map(len, batch.parts))
        else:
            read, sizes = batch.file.read, [batch.size]
        batch.verdict = await asyncio.to_thread(verdict_on, table, self._journal, read, sizes)

    async def _stage(self, link: Link, batch: _Batch, file: FileRange) -> None:
        await link.stages.acquire()
        stage = link.new_id()
        calls: collections.deque[asyncio.Task[None]] = collections.deque()
        try:
            for done in range(0, batch.size, wire.MAX_INLINE_BYTES):
                if batch.drop_cancelled():
                    # Its caller may have closed the file, and that must not fail the others.
                    self._discard(batch)
                    return
                size = min(wire.MAX_INLINE_BYTES, batch.size - done)
                piece = file.read(done, size)
                calls.append(
                    asyncio.create_task(link.call(wire.Stage(0, stage, piece), type(None)))
                )
                last = done + size == batch.size
                while len(calls) >= (1 if last else _STAGE_WINDOW):
                    await calls.popleft()
                    self._progress_time = self._env.monotonic()
            if self._error is None:
                self._send(link, batch, b"", stage)
                stage = 0
        except NewsreelError as error:
            self._error = self._error or error
        finally:
            for call in calls:
                call.cancel()
            if stage:
                link.send(wire.Cancel(stage))
            link.stages.release()
            await asyncio.gather(*calls, return_exceptions=True)

    def _check_progress(self) -> None:
        self._watchdog = None
        if not self._queue:
            return
        first = self._queue[0]
        is_checked = self._in_table and first.is_raw
        rate = _SLOWEST_CHECK_BYTES_PER_SECOND if is_checked else _SLOWEST_COPY_BYTES_PER_SECOND
        allowed = self._router.timeout + first.size / rate
        left = self._progress_time + allowed - self._env.monotonic()
        if left > 0:
            self._watchdog = self._loop.call_later(left, self._check_progress)
        else:
            self._fail_all((self._attempts or Attempts(self._router, self._journal)).give_up())

    def _fail_all(self, error: BaseException) -> None:
        """Later appends fail too: applied after a hole, they would be out of order."""
        cause = for_caller(error) if isinstance(error, NewsreelError) else NewsreelError(str(error))
        unknown = OutcomeUnknownError(
            f"an append to {self._journal!r} was sent but never confirmed, so the journal holds "
            f"it once or not at all. To find out, append b'' with this client, after which it "
            f"can no longer land, and read the journal's end. The cause: {cause}",
            journal=self._journal,
        )
        for batch in self._queue:
            batch.fail(unknown if batch.in_doubt or batch in self._calls else cause)
        if self._link is not None:
            for call_id in self._calls.values():
                self._link.cancel(call_id)
        if self._task is not None:
            self._task.cancel()
        self._queue.clear()
        self._calls.clear()
        self._sent = 0
        self._growing = self._link = self._error = self._attempts = self._task = self._misfit = None
