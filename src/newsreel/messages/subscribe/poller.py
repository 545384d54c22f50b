"""What the asyncio and the blocking subscription share. It never waits: it asks to be polled."""

import asyncio
import datetime
import logging
import operator
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from newsreel import extras
from newsreel.client.tables import Table, matching
from newsreel.formats.framing import Framing, framing_for
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import JournalPosition, Position
from newsreel.messages.subscribe.blocks import Blocks, Message, MessageBlocks
from newsreel.messages.subscribe.cursor import Cursor
from newsreel.messages.subscribe.feed import Feed, Ports
from newsreel.model.errors import ClosedError, InvalidInputError, suggestion
from newsreel.model.schema import merge_schemas
from newsreel.model.values import Chunk, Journal

log = logging.getLogger(__name__)

# What `poll` returns when there is no batch yet, and when there will be no more.
WAIT: Any = None
END: Any = object()


class Poller:
    def __init__(self, ports: Ports, selector: str, options: SubscribeOptions) -> None:
        self.journals: list[Journal] = []
        # The messages of the last batch that one-by-one iteration has not reached.
        self.unseen: Iterator[Message] = iter(())
        self._ports = ports
        self._selector = selector
        self._options = options
        self._starts: dict[str, JournalPosition] = {}
        self._ends: dict[str, int] = {}
        self._cursors: dict[str, Cursor] = {}
        self._running: set[str] = set()
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._steps: Generator[Any] | None = None
        self._error: BaseException | None = None
        self._closed = False
        self._last: tuple[str, Any] = ("", ())
        self._arrow: tuple[Framing, Sequence[str] | None] | None = None

    async def open(self) -> None:
        """Find the journals, and fix where reading starts and stops."""
        client, start = self._ports.client, self._options.start
        journals = await matching(client, self._selector)
        names = [journal.name for journal in journals]
        for journal in journals:
            framing_for(journal.spec, self._options.type)
        heads = {}
        if start == "head" or not self._options.follow:
            found = await asyncio.gather(*map(client.head, names))
            heads = {name: head.offset for name, head in zip(names, found, strict=True)}
        if isinstance(start, Position):
            self._starts = dict(start._journals)
            if start._journals and start._journals.keys().isdisjoint(names):
                log.warning(
                    "The saved position has none of the journals of %r, so all are read from "
                    "their beginning.",
                    self._selector,
                )
        elif isinstance(start, datetime.datetime | str) and start not in ("beginning", "head"):
            since = await asyncio.gather(*(client.offset_at(name, start) for name in names))
            self._starts = dict(zip(names, map(JournalPosition, since), strict=True))
        elif start != "beginning":
            offsets = start if isinstance(start, Mapping) else heads
            for name in offsets.keys() - names:
                raise InvalidInputError(
                    f"`start` names {name!r}, which {self._selector!r} does not select."
                    + suggestion(name, names)
                )
            self._starts = {name: JournalPosition(offset) for name, offset in offsets.items()}
        self._ends = {} if self._options.follow else heads
        self.journals = journals

    @property
    def table(self) -> Table:
        return Table(self._selector, self.journals, self._selector)

    def use_arrow(self, framing: Framing, columns: Sequence[str] | None) -> None:
        if self._steps is not None and self._arrow is None:
            raise InvalidInputError("this subscription yields messages. Make another for Arrow.")
        self._arrow = self._arrow or (framing, columns)

    def poll(self, arrow: bool = False) -> Any:
        """The next batch, WAIT or END. After an error it raises that error again."""
        if self._arrow and not arrow:
            raise InvalidInputError("this subscription yields Arrow. Make another for messages.")
        if self._closed:
            return END
        if self._error is not None:
            raise self._error
        if rest := list(self.unseen):
            self._last = (self._last[0], rest)
            return rest
        self._steps = self._steps or self._run()
        try:
            return next(self._steps, END)
        except BaseException as error:
            interrupted = ClosedError("the subscription was interrupted. Subscribe again.")
            self._error = error if isinstance(error, Exception) else interrupted
            self._stop_feeds()
            raise

    def position(self) -> Position:
        last_name, batch = self._last
        left = operator.length_hint(self.unseen)
        journals = {one.name: JournalPosition(one.first) for one in self.journals} | self._starts
        for name, cursor in self._cursors.items():
            journals[name] = cursor.position(batch[-left:] if left and name == last_name else ())
        return Position(journals)

    def close(self) -> None:
        self._closed = True
        self._stop_feeds()
        self._ports.wake()

    def _stop_feeds(self) -> None:
        for feed in list(self._feeds):
            feed.close()

    def _new_feed(self) -> Feed:
        feed = Feed(self._ports, join=self._arrow is not None)
        self._feeds.add(feed)
        return feed

    def _run(self) -> Generator[Any]:
        feed, follow = self._new_feed(), self._options.follow
        if follow:
            feed.watch(self._selector, self._options.refresh_seconds)
        yield from self._join(feed, self.journals)
        while follow or self._running:
            event = feed.take()
            if event is None:
                yield WAIT
            elif isinstance(event, list):
                yield from self._join(feed, event)
            else:
                name, chunk = event
                for piece in (
                    self._cursors[name].pieces(chunk) if chunk and not self._arrow else [chunk]
                ):
                    yield from self._add(name, piece)

    def _add(self, name: str, chunk: Chunk | None) -> Generator[Any]:
        cursor = self._cursors[name]
        if chunk is None:
            self._running.discard(name)
        if not cursor.add(chunk, only_if_readable=bool(chunk and cursor.blocks.framing.schema)):
            # The record may follow a change of schema that no listing has shown yet.
            lookup = self._new_feed()
            lookup.describe(name)
            while not isinstance(described := lookup.take(), list):
                yield WAIT
            cursor.blocks.framing = self._blocks(described[0]).framing
            cursor.add(chunk)
        yield from self._drain(name)

    def _join(self, feed: Feed, journals: list[Journal]) -> Generator[Any]:
        for journal in journals:
            name, blocks = journal.name, self._blocks(journal)
            if name in self._cursors:
                self._cursors[name].blocks.framing = blocks.framing
            else:
                start = self._starts.get(name, JournalPosition(journal.first))
                size = self._options.buffer_bytes
                self._cursors[name] = Cursor(blocks, start, size, self._new_feed)
            if name not in self._running:
                self._running.add(name)
                offset, end = self._cursors[name].offset, self._ends.get(name)
                # Past the head, the read itself says what is wrong.
                feed.read(name, offset, end if end is None or end >= offset else offset + 1)
                yield from self._drain(name)

    def _drain(self, name: str) -> Generator[Any]:
        for batch in self._cursors[name].drain():
            if batch is not WAIT:
                self._last = (name, batch)
            yield batch

    def _blocks(self, journal: Journal) -> Blocks:
        options = self._options
        if self._arrow is None:
            framing = framing_for(journal.spec, options.type)
            framing = framing._exactly() if options.exact else framing
            return MessageBlocks(journal.name, framing, options.on_bad)
        extras.ARROW.require()
        from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks

        framing, columns = self._arrow
        first, own = framing.schema or {}, framing_for(journal.spec)
        own = own._with_schema(merge_schemas(first, own.schema or first))
        # Every batch has the columns that the table had when the subscription began.
        columns = list(first) if columns is None else columns
        return ArrowBlocks(journal.name, own, options.on_bad, columns)
