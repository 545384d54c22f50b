"""What the asyncio and the blocking subscription share. It never waits: it asks to be polled."""

import asyncio
import collections
import contextlib
import datetime
import logging
import operator
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from newsreel.client.tables import Table, matching
from newsreel.formats.bad_records import Skipper, skips
from newsreel.messages.inference import InferredSchema
from newsreel.messages.options import Last, Start, SubscribeOptions
from newsreel.messages.position import (
    JournalPosition,
    Position,
    holds_rows_read,
    is_of_earlier_build,
)
from newsreel.messages.subscribe.blocks import Blocks, Message, Owed
from newsreel.messages.subscribe.decoding import ArrowDecoder, Decoder, RowDecoder
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.order import check_ends
from newsreel.messages.subscribe.places import at_number, counted, now_micros, unplaced
from newsreel.messages.subscribe.reader import CommittedReader
from newsreel.messages.subscribe.starts import resolve, time_of
from newsreel.messages.subscribe.whole import whole_heads
from newsreel.model.errors import (
    ClosedError,
    InvalidInputError,
    JournalNotFoundError,
    TableChangedError,
)
from newsreel.model.times import MICROS
from newsreel.model.values import Journal
from newsreel.records.marks import Mark

log = logging.getLogger(__name__)

# What `poll` returns when there will be no more batches.
END: Any = object()
# The clock may be set meanwhile.
_LONGEST_SLEEP_SECONDS = 60.0
# For brokers that have already taken a whole timeout not to count.
_SECOND_TRY_SECONDS = 1.0


class Poller(CommittedReader):
    """With `assigned` it reads only those journals, and those of a later `assign`."""

    def __init__(
        self,
        ports: Ports,
        selector: str,
        options: SubscribeOptions,
        assigned: Mapping[str, int | None] | None = None,
    ) -> None:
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
        self._last: Any = ()
        self._decoding: Decoder = RowDecoder(self._skipper, options.type, options.exact)
        # The id of each table that it has met, by name.
        self._tables: dict[str, str] = {}
        # The journals of a saved position that is too old to have those.
        self._unidentified: Collection[str] = ()
        self._assigned = assigned
        self._assignments: collections.deque[Mapping[str, int | None]] = collections.deque()
        # The time of the start. If that was still to come, positions keep it too, as `_since`.
        self._start_time = time_of(options.start) if assigned is None else 0
        self._since = 0
        self._uncounted: Collection[str] = ()

    async def open(self) -> None:
        """Find the journals, and fix where reading starts and stops."""
        client, options = self._ports.client, self._options
        start = options.start if self._assigned is None else None
        journals = await matching(client, self._selector)
        marks: dict[str, Mark] | None = None
        if isinstance(start, Last) or start == "head" or not options.follow:
            journals, heads, marks = await self._with_heads(journals, start)
            self._ends = {} if options.follow else heads
            if start == "head" and marks is None:
                self._starts, start = {name: unplaced(head) for name, head in heads.items()}, None
                self._uncounted = set(heads)
        if isinstance(start, Position):
            self._tables, self._since = dict(start._tables), start._since
            self._unidentified = start._journals if start._version == 1 else ()
            self._starts = dict(start._journals)
            self._admit(journals)
            if start._journals and start._journals.keys().isdisjoint(one.name for one in journals):
                log.warning(
                    "The saved position has none of the journals of %r, so all are read from "
                    "their beginning.",
                    self._selector,
                )
        if start is not None:
            self._starts |= await resolve(
                client,
                journals,
                start,
                follow=options.follow,
                skip_gaps=options.skip_gaps,
                heads=marks,
            )
            if (since := min(one.since for one in self._starts.values())) > now_micros():
                self._since = since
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

    @property
    def leaves_out_rows(self) -> bool:
        """Whether its start passes over more than `numbers` says."""
        starts = self._starts.values()
        return any(one.hidden for one in starts) or all(one.since for one in starts)

    async def leave_out_before(self, since: datetime.datetime) -> None:
        """Once it is open: also pass over all that a start at this time would."""
        self._since = time_of(since)
        timed = await resolve(self._ports.client, self.journals, since)
        for name, start in self._starts.items():
            if (start.next_number or 0) <= (timed[name].next_number or 0):
                start = timed[name]
            hidden = sorted({*start.hidden, *timed[name].hidden})
            self._starts[name] = replace(start, since=self._since, hidden=hidden)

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
        while self._assignments:
            self._reassign(self._assignments.popleft())
        if rest := list(self.unseen):
            self._last = rest
            return rest
        if self._steps is None:
            self._steps = self._run()
        try:
            return next(self._steps, END)
        except BaseException as error:
            interrupted = ClosedError("the subscription was interrupted. Subscribe again.")
            self._error = error if isinstance(error, Exception) else interrupted
            self._stop_feeds()
            raise

    def assign(self, numbers: Mapping[str, int | None]) -> None:
        """From the next poll on, read just these. Any thread may call it.

        Each starts at its number, or at its beginning for None, unless it is being read already.
        """
        self._assignments.append(dict(numbers))
        self._ports.wake()

    def numbers(self) -> dict[str, int]:
        """The next number of each journal whose start is known, after all that was handed over."""
        found = {name: start.next_number for name, start in self._starts.items()}
        found |= {name: cursor.next_number for name, cursor in self._cursors.items()}
        if (unseen := self._first_unseen()) is not None:
            found[unseen.journal] = unseen.number
        return {name: number for name, number in found.items() if number is not None}

    def position(self) -> Position:
        journals, unseen = dict(self._starts), self._first_unseen()
        for name, cursor in self._cursors.items():
            journals[name] = cursor.position(unseen if unseen and unseen.journal == name else None)
        return Position(journals, _tables=dict(self._tables), _since=self._since)

    def close(self) -> None:
        self._closed = True
        self._stop_feeds()
        self._ports.wake()

    @property
    def _is_arrow(self) -> bool:
        return type(self._decoding) is ArrowDecoder

    @property
    def _awaits_its_time(self) -> bool:
        return all(one.since for one in self._starts.values())

    def _start(self, journal: Journal) -> JournalPosition:
        if (known := self._starts.get(journal.name)) is not None:
            return known
        number = (self._assigned or {}).get(journal.name)
        since = self._since or self._start_time
        return replace(unplaced(journal.first), first_number=number or 0, since=since)

    async def _place(self, journal: Journal, offset: int) -> JournalPosition:
        seconds = _SECOND_TRY_SECONDS if journal.name in self._uncounted else None
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(super()._place(journal, offset), seconds)
        return unplaced(offset)

    def _end(self, name: str) -> int | None:
        return self._ends.get(name)

    def _decoder(self, journal: Journal) -> Decoder:
        return self._decoding

    def _first_unseen(self) -> Message | None:
        left = operator.length_hint(self.unseen)
        return self._last[-left] if left else None

    def _run(self) -> Generator[Any]:
        options, journals = self._options, self.journals
        if self._assigned is not None:
            journals, placed = yield from self._wait_for(self._place_assigned(self._assigned))
            self._starts = self._starts | placed
        elif options.follow and self._since > now_micros() and self._awaits_its_time:
            self._starts = yield from self._wait_for(self._place_when_due())
        watch = (self._selector, options.refresh_seconds)
        yield from self._read(journals, watch if options.follow else None)

    async def _place_when_due(self) -> dict[str, JournalPosition]:
        """Only then can it be seen which transactions the start falls within."""
        while (micros := self._since - now_micros()) > 0:
            await asyncio.sleep(min(micros / MICROS, _LONGEST_SLEEP_SECONDS))
        client, early = self._ports.client, Position(self._starts, _since=self._since)
        listed = await client.journals(self._selector)
        return self._starts | await resolve(client, listed, early, skip_gaps=self._ports.skip_gaps)

    async def _place_assigned(
        self, assigned: Mapping[str, int | None]
    ) -> tuple[list[Journal], dict[str, JournalPosition]]:
        client, options, starts = self._ports.client, self._options, self._starts
        journals = await client.journals(self._selector) if options.follow else self.journals
        new = [one for one in journals if one.name in assigned and one.name not in starts]
        found = await asyncio.gather(
            *(
                at_number(client, one, assigned[one.name], options.follow, options.skip_gaps)
                for one in new
            )
        )
        return journals, {one.name: start for one, start in zip(new, found, strict=True)}

    def _reassign(self, numbers: Mapping[str, int | None]) -> None:
        if self._assigned is not None and self._assigned.keys() == numbers.keys():
            return
        reached = self.position()._journals
        collections.deque(self.unseen, 0)
        if self._steps is not None:
            self._steps.close()
        self._forget_journals()
        self._steps, self._assigned = None, numbers
        self._starts = {name: at for name, at in reached.items() if name in numbers}

    def _deliver(self, blocks: Blocks, owed: Owed) -> tuple[Any, int]:
        batch, used = super()._deliver(blocks, owed)
        if len(batch):
            self._last = batch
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

    async def _with_heads(
        self, journals: list[Journal], start: Start | None
    ) -> tuple[list[Journal], dict[str, int], dict[str, Mark] | None]:
        """Heads that all lie between the same two cuts, and a listing that is no older.

        Their marks come too, if the start or a transaction across journals may need those.
        """
        client, follow = self._ports.client, self._options.follow
        while True:
            found = await asyncio.gather(*(client.head(journal.name) for journal in journals))
            heads = {one.name: head.offset for one, head in zip(journals, found, strict=True)}
            marks: dict[str, Mark] | None = None
            if isinstance(start, Last):
                marks = await whole_heads(client, journals)
            elif start == "head" or (len(journals) > 1 and self._has_brokers):
                marks = await counted(whole_heads(client, journals, wait=not follow))
            # A head is beyond its mark only within a frame that has not ended.
            heads |= {name: max(heads[name], mark.offset) for name, mark in (marks or {}).items()}
            before, journals = journals, await matching(client, self._selector)
            if _layouts(before) == _layouts(journals):
                kept = [journal for journal in journals if journal.name in heads] or before
                marks = marks and {one.name: marks[one.name] for one in kept}
                return kept, {one.name: heads[one.name] for one in kept}, marks

    def _learn(self, listed: Sequence[Journal]) -> None:
        if self._assigned is not None:
            listed = [journal for journal in listed if journal.name in self._assigned]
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
