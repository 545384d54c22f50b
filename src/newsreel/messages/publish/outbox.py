"""Frames on their way to journals. Any thread adds them; the client's loop appends them.

A frame added to an empty outbox asks the loop for a turn, and whatever has gathered by then goes in
one append for each journal. Only after appends to many journals at once does it gather for longer,
and then a journal's frames also wait for its last append's answer. Without that, slow brokers would
get ever smaller appends, as the buffer frees a little room at a time.
"""

import asyncio
import bisect
import collections
import functools
import threading
import time
from collections.abc import Callable, Iterator
from itertools import accumulate

from newsreel.client.journals import JournalClient
from newsreel.model.errors import ClosedError
from newsreel.model.values import Commit
from newsreel.wire.messages import MAX_INLINE_BYTES

_FEW_JOURNALS = 32
# About what an append costs its brokers, however small. Sent sooner, the next would only queue.
_SECONDS_PER_JOURNAL = 0.0002
_LONGEST_GATHERING_SECONDS = 0.1


class Outbox:
    def __init__(
        self, client: JournalClient, call_soon: Callable[[Callable[[], object]], object]
    ) -> None:
        # Hold it to `add`.
        self.lock = threading.Lock()
        # The first failure. Nothing more goes to its journal: it would follow a hole.
        self.error: BaseException | None = None
        # Each counter is written by one thread at a time.
        self.added_bytes = 0
        self.settled_bytes = 0
        self.awaits_turn = False
        self._client = client
        self._call_soon = call_soon
        self._frames: dict[str, list[bytes]] = collections.defaultdict(list)
        self._under_way: dict[str, collections.deque[asyncio.Future[Commit]]] = {}
        self._failed: set[str] = set()
        self._progress = asyncio.Event()
        self._due_at = 0.0
        self._gathering: asyncio.Task[None] | None = None

    @property
    def has_gathered(self) -> bool:
        return bool(self._frames)

    def add(self, journal: str, frames: bytes) -> None:
        if not self.awaits_turn:
            self._call_soon(self._take_turn)
            self.awaits_turn = True
        self._frames[journal].append(frames)
        self.added_bytes += len(frames)

    async def room(self, max_bytes: int) -> None:
        while self.added_bytes - self.settled_bytes > max_bytes and self.error is None:
            if self._gathering is not None and not any(self._under_way.values()):
                self._send()
                continue
            self._progress.clear()
            await self._progress.wait()

    async def settle(self) -> None:
        """Wait for the outcome of everything added so far."""
        self._send(everything=True)
        if last := [appends[-1] for appends in self._under_way.values() if appends]:
            await asyncio.wait(last)

    def send_if_due(self) -> None:
        """Append what has gathered without waiting for the turn. Call it on the loop."""
        if self._due_at <= time.monotonic():
            self._send()

    def _take_turn(self) -> None:
        if self._due_at > time.monotonic():
            self._gather()
            return
        with self.lock:
            self.awaits_turn = False
        if self._frames:
            self._send()

    def _gather(self) -> None:
        # A loop that closes cancels a task, but would drop a timer and its frames unnoticed.
        self._gathering = asyncio.create_task(asyncio.sleep(self._due_at - time.monotonic()))
        self._gathering.add_done_callback(self._end_gathering)

    def _end_gathering(self, gathering: asyncio.Task[None]) -> None:
        if gathering is self._gathering:
            self._send(everything=gathering.cancelled())

    def _send(self, everything: bool = False) -> None:
        with self.lock:
            gathered, self._frames = self._frames, collections.defaultdict(list)
            if self._gathering is not None:
                self._gathering.cancel()
                self._gathering, self.awaits_turn = None, False
            if len(gathered) > _FEW_JOURNALS:
                seconds = min(len(gathered) * _SECONDS_PER_JOURNAL, _LONGEST_GATHERING_SECONDS)
                self._due_at = time.monotonic() + seconds
                busy = () if everything else [j for j in gathered if self._under_way.get(j)]
                self._frames.update((journal, gathered.pop(journal)) for journal in busy)
                # A turn that was asked for already will see to them.
                if busy and not self.awaits_turn:
                    self.awaits_turn = True
                    self._gather()
        for journal, frames in gathered.items():
            appends = self._under_way.setdefault(journal, collections.deque())
            # A failure may be known before its callback has had its turn.
            if any(append.done() and append.exception() for append in appends):
                self._failed.add(journal)
            for data in _appends(frames):
                if journal in self._failed:
                    self.settled_bytes += len(data)
                    continue
                try:
                    appends.append(self._client.submit(journal, data))
                except ClosedError as error:
                    self._fail(journal, error)
                else:
                    appends[-1].add_done_callback(functools.partial(self._done, journal, len(data)))

    def _done(self, journal: str, size: int, append: asyncio.Future[Commit]) -> None:
        self._under_way[journal].remove(append)
        self.settled_bytes += size
        if error := append.exception():
            self._fail(journal, error)
        self._progress.set()

    def _fail(self, journal: str, error: BaseException) -> None:
        self._failed.add(journal)
        self._progress.set()
        if self.error is None:
            error.add_note(
                f"Records published to {journal!r} since the last flush may be missing, and "
                "this publisher takes no more. Make a new one to go on."
            )
            self.error = error


def _appends(frames: list[bytes]) -> Iterator[bytes]:
    """Whole frames, joined into pieces that travel in one message where they can."""
    # Adding up the sizes of small frames costs more than joining them, which mostly fits.
    may_fit = len(frames[0]) * len(frames) <= MAX_INLINE_BYTES
    if may_fit and len(joined := b"".join(frames)) <= MAX_INLINE_BYTES:
        yield joined
        return
    ends = list(accumulate(map(len, frames)))
    first = 0
    while first < len(frames):
        limit = (ends[first - 1] if first else 0) + MAX_INLINE_BYTES
        stop = max(first + 1, bisect.bisect_right(ends, limit))
        yield b"".join(frames[first:stop])
        first = stop
