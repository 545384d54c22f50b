"""Reads journals on the client's loop, into a bounded queue that any one thread can drain."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, marks, read_known, seek
from newsreel.client.watcher import listings
from newsreel.model.errors import ClosedError, JournalNotFoundError, TableChangedError
from newsreel.model.table import Stamp
from newsreel.model.values import Chunk, Journal
from newsreel.records.marks import Mark, TimedChunk

T = TypeVar("T")

MAX_QUEUED_BYTES = 2 << 20
# Each decoding to Arrow costs about a millisecond. Much more than this outgrows the cache.
JOINED_BYTES = 768 << 10
MAX_QUEUED_BYTES_TO_JOIN = 4 << 20
# Before a read states a version that was refused already, as one broker's listings may lag.
_STALE_SECONDS = 0.1


class Ports(NamedTuple):
    """`call_soon` runs a callback on the client's loop; `wake` tells the reader to look again."""

    client: JournalClient
    call_soon: Callable[[Callable[[], object]], object]
    wake: Callable[[], object]
    skip_gaps: bool


@dataclasses.dataclass(frozen=True)
class Interruption:
    """A journal that was followed `was_deleted`, or else its table is no longer at `stamp`."""

    journal: str
    stamp: Stamp
    was_deleted: bool


class Feed:
    """`events` holds a journal's name with its next chunk, or None at its end; or an interruption,
    a new listing or an error. With `join`, a chunk is taken with those of its journal that wait
    behind it."""

    def __init__(self, ports: Ports, join: bool = False, max_queued_bytes: int = 0) -> None:
        self._ports = ports
        self._join = join
        self._max_queued_bytes = max_queued_bytes or (
            MAX_QUEUED_BYTES_TO_JOIN if join else MAX_QUEUED_BYTES
        )
        self._events: collections.deque[Any] = collections.deque()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._refused: dict[str, Stamp] = {}
        self._room = asyncio.Event()
        # Each counter is written by one thread only, so they need no lock.
        self._queued_bytes = 0
        self._taken_bytes = 0
        self._full = False
        self._closed = False

    def read(self, name: str, offset: int, end: int | None) -> None:
        """Bytes that the journal has already."""
        client, _, _, skip_gaps = self._ports
        chunks = read_known(client, name, offset, None, end=end, skip_gaps=skip_gaps, timed=True)
        self._ports.call_soon(lambda: self._start(name, self._pump(name, chunks)))

    def read_again(self, name: str, offset: int, end: int) -> None:
        """These have no times, and a gap in them is never skipped."""
        chunks = self._ports.client.read(name, offset, end=end)
        self._ports.call_soon(lambda: self._start(name, self._pump(name, chunks)))

    def seek(self, name: str, offset: int) -> Generator[None, None, Mark]:
        return self.wait_for(seek(self._ports.client, name, offset=offset))

    def marks(self, name: str, begin: int, end: int) -> Generator[None, None, list[Mark]]:
        return self.wait_for(marks(self._ports.client, name, begin, end))

    def follow(self, name: str, offset: int, end: int | None, stamp: Stamp) -> None:
        """Bytes as they come, for as long as the journal's table is at `stamp`."""
        self._ports.call_soon(lambda: self._start(name, self._follow(name, offset, end, stamp)))

    def stop(self, name: str) -> None:
        """Some of its events may still come."""

        def stop() -> None:
            if task := self._tasks.pop(name, None):
                task.remove_done_callback(self._finished)
                task.cancel()

        self._ports.call_soon(stop)

    def watch(self, selector: str, seconds: float) -> None:
        self._ports.call_soon(lambda: self._start("", self._list(selector, seconds)))

    def plan_again(self) -> None:
        """A listing with nothing in it makes the reader look at what holds its journals back."""
        self._put([])

    def wait_for(self, work: Coroutine[Any, Any, T]) -> Generator[None, None, T]:
        """Run something on the client's loop, yielding until it is done. It needs an idle feed."""

        def put(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and task.exception() is None:
                self._put([task.result()])

        def start() -> None:
            self._start("", work)
            if not self._closed:
                self._tasks[""].add_done_callback(put)

        self._ports.call_soon(start)
        while not isinstance(result := self.take(), list):
            yield None
        return cast(T, result[0])

    def take(self) -> tuple[str, Chunk | None] | Interruption | list[Journal] | None:
        """The next event, if there is one yet. Raises a reader's error in its turn."""
        if not self._events:
            return None
        event = self._events.popleft()
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, tuple) and event[1] is not None:
            if self._join and self._events:
                event = event[0], self._joined(*event)
            self._taken_bytes += len(event[1].data)
            if self._full:
                self._full = False
                self._ports.call_soon(self._room.set)
        taken: tuple[str, Chunk | None] | Interruption | list[Journal] = event
        return taken

    def close(self) -> None:
        self._closed = True
        # A closed client or loop has ended the tasks already.
        with contextlib.suppress(ClosedError, RuntimeError):
            self._ports.call_soon(lambda: [task.cancel() for task in self._tasks.values()])

    def _joined(self, name: str, first: Chunk) -> Chunk:
        events, parts, end, passed = self._events, [first.data], first.end, []
        while events and isinstance(events[0], tuple) and end - first.offset < JOINED_BYTES:
            journal, chunk = events[0]
            if journal != name:
                passed.append(events.popleft())
            elif chunk is not None and chunk.offset == end:
                parts.append(events.popleft()[1].data)
                if isinstance(first, TimedChunk):
                    first.times.extend(chunk.times)
                end = chunk.end
            else:
                break
        events.extendleft(reversed(passed))
        return replace(first, data=b"".join(parts))

    def _start(self, name: str, work: Coroutine[Any, Any, Any]) -> None:
        if self._closed:
            work.close()
            return
        self._tasks[name] = asyncio.create_task(work)
        self._tasks[name].add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._put(ClosedError("the client was closed while this subscription was reading."))
        elif error := task.exception():
            self._put(error)

    def _put(self, event: Any) -> None:
        self._events.append(event)
        self._ports.wake()

    async def _follow(self, name: str, offset: int, end: int | None, stamp: Stamp) -> None:
        client, _, _, skip_gaps = self._ports
        if self._refused.get(name) == stamp:
            await asyncio.sleep(_STALE_SECONDS)
        chunks = read_known(
            client, name, offset, stamp, end=end, follow=True, skip_gaps=skip_gaps, timed=True
        )
        try:
            await self._pump(name, chunks)
        except (JournalNotFoundError, TableChangedError) as error:
            self._refused[name] = stamp
            self._put(Interruption(name, stamp, isinstance(error, JournalNotFoundError)))

    async def _pump(self, name: str, chunks: AsyncGenerator[Chunk]) -> None:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                self._queued_bytes += len(chunk.data)
                self._put((name, chunk))
                while self._is_full():
                    self._room.clear()
                    self._full = True
                    # The reader may have taken everything before it could see the flag.
                    if self._is_full():
                        await self._room.wait()
        self._put((name, None))

    def _is_full(self) -> bool:
        return self._queued_bytes - self._taken_bytes > self._max_queued_bytes

    async def _list(self, selector: str, seconds: float) -> None:
        async for journals in listings(self._ports.client, selector, seconds):
            self._put(journals)
