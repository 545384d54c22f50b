"""`GET /~tables/NAME`: a subscription that is stepped off the loop, and sent as it goes."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

from newsreel.broker.scheduling import Threads
from newsreel.client.tables import Table, require_table
from newsreel.formats.json.values import printed
from newsreel.gateway.client import DoorClient
from newsreel.gateway.http.tables.parameters import Read
from newsreel.gateway.http.tables.positions import TablePosition, as_time
from newsreel.gateway.http.tables.streams import Stream
from newsreel.gateway.pacing import OPEN_TRANSACTION_BYTES, Paced
from newsreel.messages.options import Last, Numbers, Start, SubscribeOptions
from newsreel.messages.subscribe.blocks import Message, with_metadata
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import END, Poller
from newsreel.messages.subscribe.reader import WAIT
from newsreel.messages.subscribe.starts import time_of
from newsreel.model.errors import (
    NewsreelError,
    TableChangedError,
    TableNotFoundError,
    UnavailableError,
)

HEARTBEAT_SECONDS = 15.0
MAX_READERS = 1024
# Of all readers together. Each takes a call on a connection that writers share.
MAX_PARTITIONS_READ = 16_384
# The last N rows are put in order of time, so many bytes of them at once.
_SORTED_BYTES = 8 << 20
_SORTED_ROWS = 20_000
_SEND_BYTES = 256 << 10

# Its time, partition, number and text.
_Row: TypeAlias = tuple[Any, str, int, bytes]


class Readers:
    """Counts the reads that are under way."""

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self._readers = self._partitions = 0

    def reading(self, table: str, read: Read, stream: Stream) -> "Reading":
        return Reading(self, table, read, stream)

    @contextlib.contextmanager
    def place(self, partitions: int) -> Iterator[None]:
        if self._readers >= MAX_READERS or self._partitions + partitions > MAX_PARTITIONS_READ:
            raise UnavailableError(
                f"this broker is sending {self._partitions:,} partitions to {self._readers:,} "
                "readers, and takes no more. Try again soon, or ask another broker."
            )
        self._readers, self._partitions = self._readers + 1, self._partitions + partitions
        try:
            yield
        finally:
            self._readers, self._partitions = self._readers - 1, self._partitions - partitions


class _Paced(Paced, Poller):
    """Unlike a subscription, it does not wait for a deleted table to come back."""

    def _deleted(self, name: str) -> Generator[Any]:
        yield from self._finish(name)
        if not self._running:
            raise TableNotFoundError(f"table {self._tracks[name].table!r} was deleted.")


class Reading:
    """`sent` is the position after the last row that was written."""

    def __init__(self, readers: Readers, table: str, read: Read, stream: Stream) -> None:
        self.sent = b""
        self._readers = readers
        self._name = table
        self._read = read
        self._stream = stream
        self._has_places = read.metadata or read.as_events
        self._arrived = asyncio.Event()
        self._ready = bytearray()
        self._unsorted: list[_Row] = []
        self._unsorted_bytes = 0
        # They get their positions only as they are sent, since those may be far longer than rows.
        self._sorted: collections.deque[_Row] = collections.deque()
        self._batch: Any = WAIT
        self._written_at = time.monotonic()

    async def run(self, client: DoorClient) -> None:
        read, table = self._read, await require_table(client, self._name)
        with self._readers.place(len(table.journals)):
            if isinstance(read.start, TablePosition):
                self._position = read.start
                await self._send(client, table, None, read.follow)
            else:
                self._position = TablePosition(_id_of(table))
                # A read that ends finds heads that part no transaction.
                ends_first = isinstance(read.start, Last) or read.start == "head"
                await self._send(client, table, read.start, read.follow and not ends_first)
                if ends_first and read.follow:
                    # The position may name partitions that the first listing lacks.
                    table = await require_table(client, self._name)
                    await self._send(client, table, None, follow=True)
            await self._stream.end(self._position)

    async def _send(
        self, client: DoorClient, table: Table, start: Start | None, follow: bool
    ) -> None:
        """With no `start`, from its position."""
        read, position = self._read, self._position
        self._check_same(table)
        options = SubscribeOptions(
            follow=follow,
            start=start or Numbers(position.numbers(table.journal_names)),
            exact=True,
            bad_records="skip" if read.skip_bad_records else None,
            skip_gaps=read.skip_gaps,
            buffer_bytes=OPEN_TRANSACTION_BYTES,
        )
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        ports = Ports(client, call_soon, self._arrived.set, read.skip_gaps)
        with contextlib.closing(_Paced(ports, table.selector, options)) as poller:
            await poller.open()
            self._check_same(poller.table)
            if start is None and position.since:
                await poller.leave_out_before(as_time(position.since))
            elif start is not None and poller.leaves_out_rows:
                position.since = time_of(start)
            position.move_all(poller.numbers())
            self._start = TablePosition.parse(bytes(position).decode())
            self.sent = bytes(position)
            # Otherwise, whatever stops a read at its start decides the status.
            if read.follow:
                await self._begin()
            await self._pump(poller, is_sorted=isinstance(start, Last))

    async def _pump(self, poller: _Paced, is_sorted: bool) -> None:
        while True:
            self._arrived.clear()
            try:
                await self._readers.threads.run(self._steps(poller, is_sorted))
            except NewsreelError:
                await self._flush()
                raise
            await self._flush()
            if self._batch is END and not self._sorted:
                self._position.move_all(poller.numbers())
                await self._begin()
                return
            quiet = self._written_at + HEARTBEAT_SECONDS - time.monotonic()
            if quiet <= 0:
                await self._write(self._stream.heartbeat)
            elif self._batch is WAIT:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(quiet):
                        await self._arrived.wait()

    def _steps(self, poller: _Paced, is_sorted: bool) -> Iterator[bool]:
        """Encodes rows until there are no more for now, or enough to send."""
        until = time.monotonic() + HEARTBEAT_SECONDS
        while len(self._ready) < _SEND_BYTES and time.monotonic() < until:
            if self._sorted:
                self._add(*self._sorted.popleft()[1:])
                yield False
                continue
            if (message := next(poller.unseen, None)) is not None:
                self._take(message, is_sorted)
                yield False
                continue
            if self._batch and self._has_places and not self._unsorted:
                # Records that were left out count too.
                self._position.move_all(poller.numbers())
            self._batch = batch = poller.poll()
            if batch is END:
                self._sort()
            if batch is END or batch is WAIT:
                return
            poller.unseen = iter(batch)
            yield poller.is_next_long

    def _take(self, message: Message, is_sorted: bool) -> None:
        text = printed(with_metadata(message) if self._read.metadata else message.value)
        assert message.number is not None
        if is_sorted:
            self._unsorted.append((message.time, message.journal, message.number, text))
            self._unsorted_bytes += len(text)
            if self._unsorted_bytes > _SORTED_BYTES or len(self._unsorted) >= _SORTED_ROWS:
                self._sort()
        else:
            self._add(message.journal, message.number, text)

    def _sort(self) -> None:
        self._sorted += sorted(self._unsorted)
        self._unsorted, self._unsorted_bytes = [], 0

    def _add(self, journal: str, number: int, text: bytes) -> None:
        self._position.move(journal, number + 1)
        self._ready += self._stream.row(text, self._position)

    async def _flush(self) -> None:
        if self._ready:
            ready, self._ready = self._ready, bytearray()
            await self._write(ready)
            self.sent = bytes(self._position)

    async def _write(self, data: bytes | bytearray) -> None:
        await self._begin()
        await self._stream.write(data)
        self._written_at = time.monotonic()

    async def _begin(self) -> None:
        if not self._stream.response.prepared:
            await self._stream.begin(self._start)

    def _check_same(self, table: Table) -> None:
        if _id_of(table) != self._position.table_id:
            raise TableChangedError(
                f"this position is not of table {self._name!r} as it is now: it is of another, or "
                "the table was deleted and made again. Start over, with no position."
            )


def _id_of(table: Table) -> str:
    return table.record.id if table.record else ""
