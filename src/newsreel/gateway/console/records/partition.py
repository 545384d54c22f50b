"""Reads some of one partition's committed records, bad ones too, off the broker's loop."""

import asyncio
import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from newsreel.broker.scheduling import Threads
from newsreel.client.journals import JournalClient, seek
from newsreel.gateway.console.records.cells import micros_of, row_of, whole_of
from newsreel.gateway.console.records.paging import Batch
from newsreel.gateway.console.records.search import Search
from newsreel.gateway.pacing import OPEN_TRANSACTION_BYTES, Paced
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.blocks import Blocks, Message, Owed
from newsreel.messages.subscribe.decoding import Decoder, RowDecoder
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.places import of_what_is_kept
from newsreel.messages.subscribe.reader import WAIT
from newsreel.model.errors import NewsreelError
from newsreel.model.values import Journal
from newsreel.records.marks import Mark


class RecordNotFoundError(NewsreelError, LookupError):
    """No committed record has this number or offset, or it is gone."""


def no_record(journal: str, number: int, head: Mark) -> RecordNotFoundError:
    if not head.number:
        why = "it has none yet"
    elif number >= head.number:
        why = f"its newest is {head.number - 1:,}"
    else:
        why = "it was pruned or lost"
    return RecordNotFoundError(f"{journal!r} has no record {number:,}: {why}.")


class PartitionReader:
    """It reads no further than `head`. With a `search`, only the records that match get rows."""

    def __init__(
        self,
        client: JournalClient,
        threads: Threads,
        journal: Journal,
        head: Mark,
        search: Search | None = None,
    ) -> None:
        self.name, self.head, self.search = journal.name, head, search
        self._client, self._threads, self._journal = client, threads, journal

    async def seek(self, *, number: int | None = None, time: int | None = None) -> Mark:
        return await seek(self._client, self.name, number=number, time=time)

    async def read(self, mark: Mark, first: int, stop: int) -> Batch:
        batch, search = Batch(self.name), self.search

        def take(message: Message) -> bool:
            assert message.number is not None
            if message.number < stop:
                is_wanted = search is None or search.matches(message)
                batch.add(
                    micros_of(message), message.number, row_of(message) if is_wanted else None
                )
            return message.number + 1 < stop

        await self._run(replace(of_what_is_kept(self._journal, mark), first_number=first), take)
        return batch

    async def numbered(self, number: int) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def take(message: Message) -> bool:
            if message.number == number:
                found.update(whole_of(message))
            return False

        start = of_what_is_kept(self._journal, await self.seek(number=number))
        await self._run(replace(start, first_number=number), take)
        if not found:
            raise no_record(self.name, number, self.head)
        return found

    async def at_offset(self, offset: int) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def take(message: Message) -> bool:
            if message.offset == offset:
                found.update(whole_of(message))
            return not found

        mark = await seek(self._client, self.name, offset=offset)
        await self._run(of_what_is_kept(self._journal, mark), take, until=offset)
        if not found:
            raise RecordNotFoundError(
                f"no committed record begins at offset {offset:,} of {self.name!r}. It may have "
                "been pruned or lost, or its transaction rolled back."
            )
        return found

    async def _run(
        self, start: JournalPosition, take: Callable[[Message], bool], until: int | None = None
    ) -> None:
        """Until `take` says no more, or all that begins up to the offset `until` is settled."""
        if start.offset >= self.head.offset:
            return
        arrived = asyncio.Event()
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        ports = Ports(self._client, call_soon, arrived.set, True)
        reader = _Reader(ports, self._journal, start, self.head.offset)
        with contextlib.closing(reader):
            while True:
                arrived.clear()
                await self._threads.run(reader.steps(take, until))
                if reader.is_done:
                    return
                await arrived.wait()


class _Reader(Paced):
    def __init__(self, ports: Ports, journal: Journal, start: JournalPosition, end: int) -> None:
        super().__init__(ports, OPEN_TRANSACTION_BYTES, follow=False)
        self.is_done = False
        self._journal, self._from, self._to = journal, start, end
        self._decoding = RowDecoder(lambda _: None, exact=True)
        self._batches = self._read([journal])

    def steps(self, take: Callable[[Message], bool], until: int | None) -> Iterator[bool]:
        """As far as the bytes that have come."""
        for batch in self._batches:
            if batch is WAIT:
                return
            if not batch and until is not None and self._has_settled(until):
                break
            for message in batch:
                if not take(message):
                    self.is_done = True
                    return
                yield False
            yield self.is_next_long
        self.is_done = True

    def close(self) -> None:
        self._stop_feeds()

    def _has_settled(self, offset: int) -> bool:
        cursor = self._cursors[self._journal.name]
        return min([cursor.drained_offset, *cursor.open_begins()]) > offset

    @property
    def _is_arrow(self) -> bool:
        return False

    def _start(self, journal: Journal) -> JournalPosition:
        return self._from

    def _end(self, name: str) -> int:
        return self._to

    def _skips_before(self, name: str) -> int:
        """To leave out a transaction that spans a gap, it would have to read all of each."""
        return 0

    def _decoder(self, journal: Journal) -> Decoder:
        return self._decoding

    def _list_again(self) -> Generator[None, None, Sequence[Journal]]:
        return self._wait_for(self._ports.client.journals(f"name={self._journal.name}"))

    def _deliver(self, blocks: Blocks, owed: Owed) -> tuple[Any, int]:
        """With the bad records, which a subscription leaves out."""
        _, used = super()._deliver(blocks, owed)
        return owed.items[:used], used
