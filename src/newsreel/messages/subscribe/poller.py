"""What the asyncio and the blocking subscription share. It never waits: it asks to be polled."""

import asyncio
import contextlib
import datetime
import logging
import operator
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

from newsreel.client.tables import Table, matching
from newsreel.formats.bad_records import Skipper, skips
from newsreel.messages.inference import InferredSchema
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import (
    JournalPosition,
    Position,
    holds_rows_read,
    is_of_earlier_build,
)
from newsreel.messages.subscribe.blocks import Blocks, Message
from newsreel.messages.subscribe.decoding import ArrowDecoder, Decoder, RowDecoder
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.order import check_ends
from newsreel.messages.subscribe.reader import CommittedReader
from newsreel.model.errors import (
    ClosedError,
    InvalidInputError,
    JournalNotFoundError,
    TableChangedError,
    suggestion,
)
from newsreel.model.values import Journal

log = logging.getLogger(__name__)

# What `poll` returns when there will be no more batches.
END: Any = object()


class Poller(CommittedReader):
    def __init__(self, ports: Ports, selector: str, options: SubscribeOptions) -> None:
        super().__init__(ports, options.buffer_bytes, options.follow)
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
        self._decoding: Decoder = RowDecoder(self._skipper, options.type, options.exact)
        # The id of each table that it has met, by name.
        self._tables: dict[str, str] = {}
        # The journals of a saved position that is too old to have those.
        self._unidentified: Collection[str] = ()

    async def open(self) -> None:
        """Find the journals, and fix where reading starts and stops."""
        client, start = self._ports.client, self._options.start
        journals = await matching(client, self._selector)
        heads: dict[str, int] = {}
        if start == "head" or not self._options.follow:
            journals, heads = await self._with_heads(journals)
        names = [journal.name for journal in journals]
        if isinstance(start, Position):
            self._tables = dict(start._tables)
            self._unidentified = start._journals if start._version == 1 else ()
            self._starts = dict(start._journals)
            self._admit(journals)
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
        check_ends(journals, self._ends)
        self._admit(journals)
        for journal in journals:
            self._decoding.note(journal)
        self.journals = journals

    @property
    def table(self) -> Table:
        return Table(self._selector, self.journals, self._selector)

    @property
    def skipped(self) -> int:
        return self._skipper.count if self._skipper else 0

    def use_arrow(self, inferred: InferredSchema | None, columns: Sequence[str] | None) -> None:
        if self._is_arrow:
            return
        if self._steps is not None:
            raise InvalidInputError("this subscription yields messages. Make another for Arrow.")
        self._decoding = ArrowDecoder(self._skipper, columns, self._selector, inferred)

    def poll(self, arrow: bool = False) -> Any:
        """The next batch, WAIT or END. After an error it raises that error again."""
        if self._is_arrow and not arrow:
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
        return Position(journals, _tables=dict(self._tables))

    def close(self) -> None:
        self._closed = True
        self._stop_feeds()
        self._ports.wake()

    @property
    def _is_arrow(self) -> bool:
        return type(self._decoding) is ArrowDecoder

    def _start(self, journal: Journal) -> JournalPosition:
        return self._starts.get(journal.name, JournalPosition(journal.first))

    def _end(self, name: str) -> int | None:
        return self._ends.get(name)

    def _decoder(self, journal: Journal) -> Decoder:
        return self._decoding

    def _deliver(self, blocks: Blocks, owed: list[Any]) -> tuple[Any, int]:
        batch, used = super()._deliver(blocks, owed)
        if len(batch):
            self._last = (blocks.journal, batch)
        return batch, used

    def _list_again(self) -> Generator[None, None, Sequence[Journal]]:
        return self._wait_for(self._list(set(self._running)))

    async def _list(self, followed: set[str]) -> list[Journal]:
        client = self._ports.client
        journals = await client.journals(self._selector)
        for name in sorted(followed - {journal.name for journal in journals}):
            with contextlib.suppress(JournalNotFoundError):
                journals.append(await client.journal(name))
        return journals

    async def _with_heads(self, journals: list[Journal]) -> tuple[list[Journal], dict[str, int]]:
        """Heads that all lie between the same two cuts, and a listing that is no older."""
        client = self._ports.client
        while True:
            found = await asyncio.gather(*(client.head(journal.name) for journal in journals))
            heads = {one.name: head.offset for one, head in zip(journals, found, strict=True)}
            before, journals = journals, await matching(client, self._selector)
            if _layouts(before) == _layouts(journals):
                kept = [journal for journal in journals if journal.name in heads]
                return kept or before, {one.name: heads[one.name] for one in kept or before}

    def _learn(self, listed: Sequence[Journal]) -> None:
        self._admit(listed)
        super()._learn(listed)

    def _admit(self, journals: Sequence[Journal]) -> None:
        """Refuse a table that has only its name in common with one that was read."""
        records = {one.table.name: one.table for one in journals if one.table and one.table.id}
        for name, record in records.items():
            if self._tables.get(name) == record.id:
                continue
            if name in self._tables:
                own = (one for one in journals if one.table and one.table.name == name)
                is_remade = not holds_rows_read(own, self.position().offsets)
            else:
                is_remade = is_of_earlier_build(record, self._unidentified)
            if is_remade:
                raise TableChangedError(
                    f"table {name!r} was deleted and made again, or rebuilt, so its rows do not "
                    "follow those that were read. To start over, discard what was made of the old "
                    "rows and any saved position, and subscribe again.",
                    journal=record.partitions[0],
                )
            self._tables[name] = record.id


def _layouts(journals: Sequence[Journal]) -> set[tuple[str, int, int]]:
    return {(one.table.id, one.table.layout, len(one.table.cuts)) for one in journals if one.table}
