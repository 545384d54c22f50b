"""Frames on their way to journals. Any thread adds them; the client's loop appends them.

A frame added to an empty outbox asks the loop for a turn, and whatever has gathered by then goes in
one append for each journal. Only after appends to many journals at once does it gather for longer,
and then a journal's frames also wait for its last append's answer. Without that, slow brokers would
get ever smaller appends, as the buffer frees a little room at a time.

Frames are added with the listing by which they were checked and dealt, and their appends state its
tables' versions. Only one listing's appends are under way at a time, so none can overtake a frame
that is refused for a change of its table. Those are routed anew, and go before all that waits.
"""

import asyncio
import bisect
import collections
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from newsreel.client.journals import JournalClient, submit_content
from newsreel.model.errors import ClosedError, JournalNotFoundError, TableChangedError
from newsreel.model.registers import Conditions
from newsreel.model.values import Commit, Journal
from newsreel.wire.messages import MAX_INLINE_BYTES

_FEW_JOURNALS = 32
# About what an append costs its brokers, however small. Sent sooner, the next would only queue.
_SECONDS_PER_JOURNAL = 0.0002
_LONGEST_GATHERING_SECONDS = 0.1
_RELISTING_PAUSES = (0, 0.05, 0.2, 1, 2, 4, 8, 15)

# Journals by name. Listings are told apart by identity.
Listing: TypeAlias = Mapping[str, Journal]
# Whole frames for a journal, and a note for whoever may have to route them anew.
Piece: TypeAlias = tuple[str, bytes, Any]
# Frames and notes in turn, which costs less than a tuple for each.
_Entries: TypeAlias = list[Any]


class Refused(NamedTuple):
    """Nothing of `pieces` was appended. Each journal's are in order."""

    listing: Listing
    pieces: list[Piece]
    cause: BaseException

    async def newer(self, list_journals: Callable[[], Awaitable[list[Journal]]]) -> list[Journal]:
        """A listing that shows the change. One broker may hear of that after another."""
        records = (self.listing[journal].table for journal, _, _ in self.pieces)
        stamps = {record.name: record.stamp for record in records if record}
        for pause in _RELISTING_PAUSES:
            await asyncio.sleep(pause)
            if not (journals := await list_journals()):
                break
            now = {one.table.name: one.table.stamp for one in journals if one.table}
            if not stamps or not stamps.items() <= now.items():
                return journals
        raise self.cause


Reroute: TypeAlias = Callable[[Refused], Awaitable[tuple[Listing, Iterable[Piece]]]]


class _Shipment(NamedTuple):
    number: int
    listing: Listing
    entries: dict[str, _Entries]


class _Append(NamedTuple):
    answer: asyncio.Future[Commit]
    entries: _Entries
    size: int


class Outbox:
    def __init__(
        self,
        client: JournalClient,
        call_soon: Callable[[Callable[[], object]], object],
        reroute: Reroute,
        keyed: Container[str] = (),
    ) -> None:
        """`keyed` has the tables whose frames were dealt by their writer's keys."""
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
        self._reroute = reroute
        self._keyed = keyed
        self._waiting: collections.deque[_Shipment] = collections.deque()
        self._shipments = 0
        # Those of the last waiting shipment, which `add` extends.
        self._listing: Listing | None = None
        self._entries: dict[str, _Entries] = {}
        self._sending: Listing = {}
        self._under_way: dict[str, collections.deque[_Append]] = {}
        self._refused: Refused | None = None
        self._refusals = 0
        self._resending: asyncio.Task[None] | None = None
        self._is_held = False
        self._commits: set[asyncio.Future[Any]] = set()
        self._failed: set[str] = set()
        self._is_stopped = False
        self._progress = asyncio.Event()
        self._due_at = 0.0
        self._gathering: asyncio.Task[None] | None = None

    @property
    def has_gathered(self) -> bool:
        return bool(self._waiting or self._refused)

    def add(self, listing: Listing, journal: str, frames: bytes, note: Any = None) -> None:
        if not self.awaits_turn:
            self._call_soon(self._take_turn)
            self.awaits_turn = True
        if listing is not self._listing:
            self._shipments += 1
            self._listing, self._entries = listing, collections.defaultdict(list)
            self._waiting.append(_Shipment(self._shipments, listing, self._entries))
        entries = self._entries[journal]
        entries.append(frames)
        entries.append(note)
        self.added_bytes += len(frames)

    def wait_behind(self, commit: asyncio.Future[Any]) -> None:
        """Send nothing until a commit is done: an ACK discards its producer's rows before it."""
        self._commits.add(commit)
        commit.add_done_callback(self._on_commit_end)

    def stop(self, error: BaseException) -> None:
        """Fail all that waits, and all that is added later."""
        self._is_stopped = True
        self.error = self.error or error
        self._progress.set()

    async def room(self, max_bytes: int) -> None:
        while self.added_bytes - self.settled_bytes > max_bytes and self.error is None:
            if self._gathering is not None and not self._under_way:
                self._send()
            else:
                await self._next_progress()

    async def settle(self) -> None:
        """Wait for the outcome of everything added so far."""
        with self.lock:
            last = self._shipments
        while True:
            self._send(everything=True)
            is_waiting = self._waiting and self._waiting[0].number <= last
            if self._refused or self._commits or is_waiting:
                await self._next_progress()
                continue
            refusals = self._refusals
            if answers := [one.answer for some in self._under_way.values() for one in some]:
                await asyncio.wait(answers)
            if refusals == self._refusals:
                return

    def send_if_due(self) -> None:
        """Append what has gathered without waiting for the turn. Call it on the loop."""
        if self._due_at <= time.monotonic():
            self._send()

    def _on_commit_end(self, commit: asyncio.Future[Any]) -> None:
        self._commits.remove(commit)
        self._progress.set()
        self._send()

    async def _next_progress(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    def _take_turn(self) -> None:
        if self._due_at > time.monotonic():
            self._gather()
            return
        with self.lock:
            self.awaits_turn = False
        if self._waiting:
            self._send()

    def _gather(self) -> None:
        # A loop that closes cancels a task, but would drop a timer and its frames unnoticed.
        self._gathering = asyncio.create_task(asyncio.sleep(self._due_at - time.monotonic()))
        self._gathering.add_done_callback(self._end_gathering)

    def _end_gathering(self, gathering: asyncio.Task[None]) -> None:
        if gathering is self._gathering:
            self._send(everything=gathering.cancelled())

    def _send(self, everything: bool = False) -> None:
        more = True
        while more:
            with self.lock:
                gathered = self._take(everything)
                more = bool(gathered) and self._is_held
            for journal, entries in gathered.items():
                self._append(journal, entries)

    def _take(self, everything: bool) -> dict[str, _Entries]:
        """What may leave now. `_is_held` says whether more waits for the last answer to come."""
        if self._gathering is not None:
            self._gathering.cancel()
            self._gathering, self.awaits_turn = None, False
        self._is_held = bool(self._waiting)
        if not self._waiting or self._refused or self._commits:
            return {}
        if self._under_way and self._waiting[0].listing is not self._sending:
            return {}
        number, self._sending, gathered = self._waiting.popleft()
        self._is_held = bool(self._waiting)
        if self._is_held:
            return gathered
        self._listing = None
        if len(gathered) > _FEW_JOURNALS:
            seconds = min(len(gathered) * _SECONDS_PER_JOURNAL, _LONGEST_GATHERING_SECONDS)
            self._due_at = time.monotonic() + seconds
            if busy := () if everything else [one for one in gathered if one in self._under_way]:
                kept = ((journal, gathered.pop(journal)) for journal in busy)
                self._listing, self._entries = self._sending, collections.defaultdict(list, kept)
                self._waiting.append(_Shipment(number, self._sending, self._entries))
                # A turn that was asked for already will see to them.
                if not self.awaits_turn:
                    self.awaits_turn = True
                    self._gather()
        return gathered

    def _append(self, journal: str, entries: _Entries) -> None:
        # A failure may be known before its callback has had its turn.
        for earlier in self._under_way.get(journal, ()):
            error = earlier.answer.exception() if earlier.answer.done() else None
            if error and not self._is_refusal(journal, error):
                self._failed.add(journal)
        table = self._sending[journal].table
        conditions = None
        if table is not None:
            conditions = Conditions(table=table.stamp, keyed=table.name in self._keyed)
        for data, some in _appends(entries):
            if journal in self._failed or self._is_stopped:
                self.settled_bytes += len(data)
                continue
            try:
                answer = submit_content(self._client, journal, data, conditions)
            except ClosedError as error:
                self._fail(journal, error)
            else:
                appends = self._under_way.setdefault(journal, collections.deque())
                appends.append(_Append(answer, some, len(data)))
                answer.add_done_callback(functools.partial(self._done, journal))

    def _is_refusal(self, journal: str, error: BaseException) -> bool:
        """A partition that is gone may have left a table that goes on."""
        is_gone = isinstance(error, JournalNotFoundError) and self._sending[journal].table
        return bool(is_gone) or isinstance(error, TableChangedError)

    def _done(self, journal: str, _: object) -> None:
        appends = self._under_way.get(journal)
        while appends and appends[0].answer.done():
            answer, entries, size = appends.popleft()
            error = answer.exception()
            if error and journal not in self._failed and self._is_refusal(journal, error):
                self._refusals += 1
                self._refused = self._refused or Refused(self._sending, [], error)
                pairs = zip(entries[::2], entries[1::2], strict=True)
                self._refused.pieces.extend((journal, *pair) for pair in pairs)
                continue
            self.settled_bytes += size
            if error:
                self._fail(journal, error)
        if not appends:
            self._under_way.pop(journal, None)
        self._progress.set()
        if self._under_way or self._resending:
            return
        if self._refused:
            self._resending = asyncio.create_task(self._resend(self._refused))
        elif self._is_held:
            self._send()

    async def _resend(self, refused: Refused) -> None:
        entries: dict[str, _Entries] = collections.defaultdict(list)
        size = sum(len(frames) for _, frames, _ in refused.pieces)
        try:
            if self._failed:
                # A key that moves would follow the hole in its old journal.
                raise refused.cause
            listing, pieces = await self._reroute(refused)
            for journal, frames, note in pieces:
                entries[journal] += (frames, note)
                size -= len(frames)
            if entries:
                with self.lock:
                    self._waiting.appendleft(_Shipment(0, listing, entries))
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                error = ClosedError("the client was closed while records were being sent again.")
            self._fail(refused.pieces[0][0], error)
            assert self.error is not None
            self.error.add_note("Records for its other journals may be missing too.")
            with self.lock:
                self._failed.update(refused.listing, *(one.listing for one in self._waiting))
        self.settled_bytes += size
        self._refused = self._resending = None
        self._progress.set()
        self._send()

    def _fail(self, journal: str, error: BaseException) -> None:
        self._failed.add(journal)
        self._progress.set()
        if self.error is None:
            error.add_note(
                f"Records published to {journal!r} since the last flush may be missing, and "
                "this publisher takes no more. Make a new one to go on."
            )
            self.error = error


def _appends(entries: _Entries) -> Iterator[tuple[bytes, _Entries]]:
    """Whole frames, joined into pieces that travel in one message where they can."""
    frames = entries[::2]
    # Adding up the sizes of small frames costs more than joining them, which mostly fits.
    may_fit = len(frames[0]) * len(frames) <= MAX_INLINE_BYTES
    if may_fit and len(joined := b"".join(frames)) <= MAX_INLINE_BYTES:
        yield joined, entries
        return
    ends = list(accumulate(map(len, frames)))
    first = 0
    while first < len(frames):
        limit = (ends[first - 1] if first else 0) + MAX_INLINE_BYTES
        stop = max(first + 1, bisect.bisect_right(ends, limit))
        yield b"".join(frames[first:stop]), entries[2 * first : 2 * stop]
        first = stop
