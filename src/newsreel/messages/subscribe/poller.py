"""What the asyncio and the blocking subscription share. It never waits: it asks to be polled."""

import asyncio
import datetime
import logging
import operator
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from newsreel import extras
from newsreel.client.tables import Table, framing_of, matching
from newsreel.formats.bad_records import Skipper, skips
from newsreel.formats.framing import Framing
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import JournalPosition, Position
from newsreel.messages.subscribe.blocks import Blocks, Message, MessageBlocks
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.reader import CommittedReader
from newsreel.model.errors import ClosedError, InvalidInputError, suggestion
from newsreel.model.schema import merge_schemas
from newsreel.model.values import Journal

log = logging.getLogger(__name__)

# What `poll` returns when there will be no more batches.
END: Any = object()


class Poller(CommittedReader):
    def __init__(self, ports: Ports, selector: str, options: SubscribeOptions) -> None:
        super().__init__(ports, options.buffer_bytes)
        self.journals: list[Journal] = []
        # The messages of the last batch that one-by-one iteration has not reached.
        self.unseen: Iterator[Message] = iter(())
        self._selector = selector
        self._options = options
        is_skipping = skips(options.bad_records, on_bad=options.on_bad)
        self._skipper = Skipper(options.on_bad) if is_skipping else None
        self._starts: dict[str, JournalPosition] = {}
        self._ends: dict[str, int] = {}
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
            framing_of(journal, self._options.type)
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

    @property
    def skipped(self) -> int:
        return self._skipper.count if self._skipper else 0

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
        if self._steps is None:
            watch = (self._selector, self._options.refresh_seconds)
            self._steps = self._read(self.journals, watch if self._options.follow else None)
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

    @property
    def _is_arrow(self) -> bool:
        return self._arrow is not None

    def _start(self, journal: Journal) -> JournalPosition:
        return self._starts.get(journal.name, JournalPosition(journal.first))

    def _end(self, name: str) -> int | None:
        return self._ends.get(name)

    def _framing(self, journal: Journal) -> Framing:
        return self._blocks(journal).framing

    def _deliver(self, blocks: Blocks, owed: list[Any]) -> tuple[Any, int]:
        batch, used = super()._deliver(blocks, owed)
        if len(batch):
            self._last = (blocks.journal, batch)
        return batch, used

    def _blocks(self, journal: Journal) -> Blocks:
        options = self._options
        if self._arrow is None:
            framing = framing_of(journal, options.type)
            framing = framing._exactly() if options.exact else framing
            return MessageBlocks(journal.name, framing, self._skipper)
        extras.ARROW.require()
        from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks

        framing, columns = self._arrow
        first, own = framing.schema or {}, framing_of(journal)
        own = own._with_schema(merge_schemas(first, own.schema or first))
        # Every batch has the columns that the table had when the subscription began.
        columns = list(first) if columns is None else columns
        return ArrowBlocks(journal.name, own, self._skipper, columns)
