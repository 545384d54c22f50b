"""The one loop that reads committed messages, for subscriptions and for consumers' shards."""

import abc
import weakref
from collections.abc import Generator, Sequence
from typing import Any

from newsreel.formats.framing import Framing
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.blocks import Blocks
from newsreel.messages.subscribe.cursor import Cursor
from newsreel.messages.subscribe.feed import Feed, Ports
from newsreel.model.values import Chunk, Journal

# What the loop yields when there is no batch yet.
WAIT: Any = None

_MAX_BATCH = 1 << 16


class CommittedReader(abc.ABC):
    """Decodes on the thread that steps it, and never waits: `ports.wake` says to step again.

    A subclass says where each journal starts and what its records are decoded to.
    """

    def __init__(self, ports: Ports, buffer_bytes: int) -> None:
        self._ports = ports
        self._buffer_bytes = buffer_bytes
        self._cursors: dict[str, Cursor] = {}
        self._running: set[str] = set()
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    @property
    @abc.abstractmethod
    def _is_arrow(self) -> bool: ...

    @abc.abstractmethod
    def _start(self, journal: Journal) -> JournalPosition: ...

    def _end(self, name: str) -> int | None:
        """Where to stop reading a journal. None follows it for ever."""
        return None

    @abc.abstractmethod
    def _blocks(self, journal: Journal) -> Blocks: ...

    @abc.abstractmethod
    def _framing(self, journal: Journal) -> Framing:
        """How to go on decoding a journal that is being read, given a newer description of it."""

    def _deliver(self, blocks: Blocks, owed: list[Any]) -> tuple[Any, int]:
        """The next batch, and how many of the `owed` items it used."""
        return blocks.deliver(owed[:_MAX_BATCH])

    def _ended(self, name: str) -> None:
        """The journal was read up to its `_end`, or was deleted."""
        self._running.discard(name)

    def _read(
        self, journals: Sequence[Journal], watch: tuple[str, float] | None = None
    ) -> Generator[Any]:
        """Batches, each of one journal, and WAIT. It ends when no more can come.

        `watch` is a selector whose later journals are read too, and the seconds between listings.
        """
        feed = self._new_feed()
        if watch:
            feed.watch(*watch)
        yield from self._take_up(feed, journals)
        while watch or self._running:
            event = feed.take()
            if event is None:
                yield WAIT
            elif isinstance(event, list):
                yield from self._take_up(feed, event)
            elif (chunk := event[1]) is None:
                self._ended(event[0])
                yield from self._add(self._cursors[event[0]], None)
            else:
                cursor = self._cursors[event[0]]
                for piece in [chunk] if self._is_arrow else cursor.pieces(chunk):
                    yield from self._add(cursor, piece)

    def _take_up(self, feed: Feed, journals: Sequence[Journal]) -> Generator[Any]:
        """Begin the journals of a listing that are not being read, and update the others."""
        begun = []
        for journal in journals:
            name = journal.name
            if cursor := self._cursors.get(name):
                cursor.blocks.framing = self._framing(journal)
            else:
                blocks, start = self._blocks(journal), self._start(journal)
                cursor = self._cursors[name] = Cursor(
                    blocks, start, self._buffer_bytes, self._new_feed, self._deliver
                )
            if name not in self._running:
                self._running.add(name)
                offset, end = cursor.offset, self._end(name)
                # Past the head, the read itself says what is wrong.
                feed.read(name, offset, end if end is None or end >= offset else offset + 1)
                begun.append(cursor)
        for cursor in begun:
            yield from cursor.drain()

    def _add(self, cursor: Cursor, chunk: Chunk | None) -> Generator[Any]:
        blocks = cursor.blocks
        if not cursor.add(chunk, only_if_readable=bool(chunk and blocks.framing.schema)):
            # The record may follow a change of schema that no listing has shown yet.
            blocks.framing = self._framing((yield from self._describe(blocks.journal)))
            cursor.add(chunk)
        yield from cursor.drain()

    def _describe(self, name: str) -> Generator[None, None, Journal]:
        lookup = self._new_feed()
        lookup.describe(name)
        while not isinstance(described := lookup.take(), list):
            yield WAIT
        return described[0]

    def _new_feed(self) -> Feed:
        feed = Feed(self._ports, join=self._is_arrow)
        self._feeds.add(feed)
        return feed

    def _stop_feeds(self) -> None:
        for feed in list(self._feeds):
            feed.close()
