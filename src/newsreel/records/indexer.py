"""Gives a journal's segments counted: from their indexes, or by counting what has none yet."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.formats.framing import Framing
from newsreel.model.epoch import LOST
from newsreel.model.errors import ArchivedError, DamagedDataError, NewsreelError, UnavailableError
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import pruned_ranges
from newsreel.model.times import MICROS, Times
from newsreel.records import index
from newsreel.records.counter import Counter, Recount, Tally
from newsreel.records.index import Body, Header, Reached
from newsreel.records.segments import (
    Held,
    Read,
    Segment,
    Source,
    blocks_of,
    counting_framing,
    read_file,
    reading_of,
)
from newsreel.records.sequencer import Replay
from newsreel.store.base import Buffer, in_blocks
from newsreel.store.codecs import BLOCK_BYTES
from newsreel.store.layout import folder_in_journal, in_folder

log = logging.getLogger(__name__)

# An upload counts so many files before its own, as after a failover, but never a long history.
_FILES_BEFORE_AN_UPLOAD = 8
_REMEMBERED_INDEXES = 2


class _Missing(NamedTuple):
    begin: int
    end: int


class Indexer:
    def __init__(self, source: Source) -> None:
        self.source = source
        # It rises while history is being counted.
        self.progress = 0
        # By where each begins.
        self._held: dict[int, Segment] = {}
        # By where each ends. Without the right to write, those that it made stay in `_unwritten`.
        self._recent: dict[int, tuple[Header, Body]] = {}
        self._unwritten: dict[int, tuple[Header, Body]] = {}
        self._counting_held = asyncio.Lock()
        self._counting_stored = asyncio.Lock()
        # The end and first time of the next file with an index, beyond those being counted.
        self._next_indexed = 0, 0
        self._spec: object = None
        self._framing: Framing | None = None

    @property
    def framing(self) -> Framing | None:
        self._follow_spec()
        return self._framing

    @property
    def is_counting_history(self) -> bool:
        return self._counting_stored.locked()

    async def reached(self, end: int) -> Reached:
        """The state at the end of a segment, or at the head."""
        return await self._known(end) or await self._catch_up(end, None)

    async def segment(self, end: int) -> Segment:
        """The one that ends there. In a spool it may go further."""
        for _ in range(3):
            if self.source.held(end - 1):
                await self.reached(end)
                if segment := self._in_spool(end - 1):
                    return segment
            found = await self.load(end)
            if found and self._is_counted(found[0]):
                return Segment.stored(*found)
            reached = await self._catch_up(end, None, recounts=True)
            end = reached.tally.end
            if not (self.source.held(end - 1) or await self.load(end)):
                return Segment(end, reached, reached.time, [reached.tally], [])
        raise UnavailableError(f"the index of {self.source.name!r} is being written.")

    async def for_upload(self, begin: int, end: int) -> Segment | None:
        """None if the count before it would take long, or cannot be had now."""
        with contextlib.suppress(NewsreelError):
            if self.source.held(end - 1) and not await self._known(end):
                await self._catch_up(end, _FILES_BEFORE_AN_UPLOAD)
        segment = self._in_spool(begin)
        return segment if segment and (segment.begin, segment.end) == (begin, end) else None

    def stored(self, header: Header, body: Body) -> None:
        """Take note of an index that was written with its file."""
        self._remember(header, body)

    async def preserve(self, end: int) -> None:
        """See that the count at this offset will outlast the files before it."""
        if (segment := await self.segment(end)).is_gap:
            time = segment.time_before
            header = Header(end, end, "", "", 0, time, time, segment.reached)
            await self._keep(header, Body([], None, segment.tallies))

    async def load(self, end: int) -> tuple[Header, Body] | None:
        if found := self._remembered(end):
            return found
        source = self.source
        read = functools.partial(index.read_index, source.stores, source.name, end)
        if found := await source.run(read):
            self._remember(*found)
        return found

    async def file_at(self, offset: int, header: Header | None = None) -> Fragment | None:
        """None if it is gone. Its `header` spares a search of the store."""
        source, listing = self.source, self.source.listing
        if any(begin <= offset < end for begin, end in pruned_ranges(source.gaps)):
            return None
        if header is not None and listing.index.find(offset) is None:
            await listing.look(in_folder(header.folder, header.begin, header.end))
        if listing.index.find(offset) is None:
            await listing.find([(offset, offset + 1)], thorough=False)
        if listing.index.find(offset) is None:
            source.require_settled(offset)
            await listing.find([(offset, offset + 1)])
        return listing.index.find(offset)

    async def reader(self, segment: Segment) -> Read | None:
        """None if its bytes are gone."""
        place = segment.place
        if not isinstance(place, Header):
            return place and place.read
        file = await self.file_at(place.end - 1, place)
        if file is None:
            return None
        return functools.partial(read_file, file, blocks_of(file, place, segment.blocks))

    async def count(self, start: Tally, end: int, read: Read) -> list[Tally]:
        """The tallies from `start` on, about a block apart. The last is at `end`."""
        framing = self.framing
        counter, tallies = Counter(framing, start), [start]
        blocks = in_blocks(read(start.end, end) if start.end < end else (), BLOCK_BYTES)

        def work() -> list[Replay] | None:
            for block in blocks:
                if partial := counter.add(block):
                    return partial
                tally = counter.tally()
                # Each tally within a long frame holds all of it so far.
                if len(tallies) > 1 and tallies[-1].offset == tally.offset:
                    tallies.pop()
                tallies.append(tally)
                self.progress += 1
            return None

        while partial := await self.source.run(work):
            assert framing is not None
            for replay in partial:
                counter.add_records(await self._recount(framing, replay))
            tallies.append(counter.tally())
        return tallies

    async def _recount(self, framing: Framing, replay: Replay) -> int:
        recount = Recount(framing, replay)

        def work(pieces: Iterator[Buffer]) -> None:
            for block in in_blocks(pieces, BLOCK_BYTES):
                recount.add(block)

        async for pieces in self._read(replay.begin, replay.end):
            await self.source.run(functools.partial(work, pieces))
        return recount.count

    async def _read(self, offset: int, end: int) -> AsyncIterator[Iterator[Buffer]]:
        """It ends at a gap."""
        while offset < end:
            if held := self.source.held(offset):
                yield held.read(offset, offset := min(end, held.end))
            elif file := await self.file_at(offset):
                yield read_file(file, None, offset, offset := min(end, file.end))
            else:
                return

    async def _known(self, end: int) -> Reached | None:
        """The state there, if it needs no counting."""
        source = self.source
        if not end:
            return Reached(reading_of(self.framing))
        if source.held(end - 1):
            segment = self._in_spool(end - 1)
            return segment.reached if segment and segment.end >= end else None
        if found := self._remembered(end):
            header: Header | None = found[0]
        else:
            read = functools.partial(index.read_header, source.stores, source.name, end)
            header = await source.run(read)
        return header.reached if header and self._is_counted(header) else None

    def _in_spool(self, offset: int) -> Segment | None:
        """What is counted of the spool file with this offset. A takeover may have cut it short."""
        held = self.source.held(offset)
        segment = held and self._held.get(held.begin)
        if held and segment and segment.end <= held.end and self._counts_alike(segment.reached):
            return dataclasses.replace(segment, times=held.times, place=held)
        return None

    def _is_counted(self, header: Header) -> bool:
        return header.reached is not None and self._counts_alike(header.reached)

    def _counts_alike(self, reached: Reached) -> bool:
        # Whoever lacks the framing must not replace the counts of one who has it.
        return self.framing is None or reached.reading == reading_of(self.framing)

    async def _catch_up(self, end: int, most_files: int | None, recounts: bool = False) -> Reached:
        """Go back to a known state, and count on from there.

        With `recounts`, the index at `end` is not whole, whatever its header says.
        """
        parts: list[Held | Fragment | _Missing] = []
        reached = None
        async with contextlib.AsyncExitStack() as locks:
            is_locked = False
            while reached is None:
                if held := self.source.held(end - 1):
                    parts.append(held._replace(end=end))
                    if begun := self._in_spool(end - 1):
                        reached = begun.reached
                        break
                elif not is_locked:
                    if most_files is not None and self.is_counting_history:
                        raise UnavailableError("its history is being counted")
                    await locks.enter_async_context(self._counting_stored)
                    is_locked = True
                    # Another call may have counted it meanwhile.
                    reached = None if recounts and not parts else await self._known(end)
                    continue
                else:
                    parts.append(await self._stored_before(end, most_files, len(parts)))
                    # Gazette's files may overlap, and then the one before ends further on.
                    if parts[-1].end > end and (reached := await self._known(parts[-1].end)):
                        parts.pop()
                        break
                end = parts[-1].begin
                self.progress += 1
                reached = await self._known(end)
            if is_locked:
                self._next_indexed = 0, 0
            for part in reversed(parts):
                if isinstance(part, Held):
                    reached = await self._count_held(part, reached)
                elif isinstance(part, Fragment):
                    reached = await self._count_file(part, reached)
                else:
                    reached = self._skip(part, reached)
        return reached

    async def _stored_before(self, end: int, most: int | None, found: int) -> Fragment | _Missing:
        if most is not None:
            follows_gap = any(gap.end == end for gap in self.source.gaps)
            if found >= most or not (follows_gap or await self.load(end)):
                raise UnavailableError("its history is not counted")
        if file := await self.file_at(end - 1):
            return file
        for begin, stop in pruned_ranges(self.source.gaps):
            if begin < end <= stop:
                return _Missing(begin, end)
        ends = (gap.end for gap in self.source.gaps if gap.end < end)
        return _Missing(max([self.source.listing.index.end_before(end), *ends]), end)

    def _skip(self, gap: _Missing, reached: Reached) -> Reached:
        if gap.begin or any(one.reason == LOST and one.begin < gap.end for one in self.source.gaps):
            return replace(reached, tally=reached.tally.after_gap(gap.end))
        # It was pruned before it was counted, or it was another table's.
        return Reached(reached.reading, Tally(gap.end, gap.end))

    async def _latest_time(self, file: Fragment) -> int:
        """A copy makes an old file young, but it cannot be younger than what follows it."""
        source = self.source
        if self._next_indexed[0] <= file.end:
            find = functools.partial(index.next_header, source.stores[0], source.name, file.end)
            header = await source.run(find)
            self._next_indexed = (header.end, header.first_time) if header else (LAST_OFFSET,) * 2
        return min(self._next_indexed[1], source.first_unstored_time())

    async def _count_held(self, held: Held, before: Reached) -> Reached:
        async with self._counting_held:
            self._held = {at: one for at, one in self._held.items() if self.source.held(at)}
            if (old := self._in_spool(held.end - 1)) is None:
                if before.tally.end != held.begin:
                    raise UnavailableError(f"{self.source.name!r} is changing brokers.")
                reached = before.then(before.tally, 0)
                old = Segment(held.begin, reached, before.time, [before.tally], held.times)
            if old.end >= held.end:
                return old.reached
            reading = self._reading_after(old.reached)
            *marks, last = await self.count(old.reached.tally, held.end, held.read)
            reached = replace(old.reached, reading=reading).grown(last, held.times.at(last.end - 1))
            tallies = _spaced(old.tallies, marks)
            self._held[held.begin] = dataclasses.replace(old, reached=reached, tallies=tallies)
            return reached

    async def _count_file(self, file: Fragment, before: Reached) -> Reached:
        begin, found = before.tally.end, await self.load(file.end)
        blocks, reading = found and found[1].blocks, self._reading_after(before)
        try:
            read = functools.partial(read_file, file, found and blocks_of(file, found[0], blocks))
            *marks, last = await self.count(before.tally, file.end, read)
        except (ArchivedError, DamagedDataError) as error:
            log.warning("Numbering the records of %r past a file: %s", self.source.name, error)
            return replace(before, tally=before.tally.after_gap(file.end))
        if found and found[1].times:
            pages, size = found[1].times, found[0].stored_size
        else:
            time = max(
                before.time, min(int(file.mod_time * MICROS), await self._latest_time(file)), 1
            )
            pages, size = index.times_pages(Times([file.begin], [time])), file.stored_size
        reached = replace(before, reading=reading).then(last, pages[-1].times().micros[-1])
        described = folder_in_journal(file), file.sha1, size, pages[0].time
        header = Header(begin, file.end, *described, before.time, reached)
        await self._keep(header, Body(pages, blocks, _spaced([before.tally], marks)))
        return reached

    def _reading_after(self, before: Reached) -> str:
        """Counts are of a framing only if all before them are. A spec can change at any time."""
        return before.reading if before.reading == reading_of(self.framing) else ""

    async def _keep(self, header: Header, body: Body) -> None:
        source = self.source
        if source.may_write:
            write = functools.partial(
                index.write_index, source.stores[0], source.name, header, body
            )
            await source.run(write, writes=True)
            self._remember(header, body)
        else:
            self._unwritten[header.end] = header, body

    def _follow_spec(self) -> None:
        if (spec := self.source.spec) is not self._spec:
            # A deleted journal's last bytes are still counted, as they were.
            self._spec, self._framing = spec, counting_framing(spec) if spec else self._framing
            # It may have been erased and made again, and then counts from 0.
            self._recent = {}

    def _remembered(self, end: int) -> tuple[Header, Body] | None:
        self._follow_spec()
        return self._unwritten.get(end) or self._recent.get(end)

    def _remember(self, header: Header, body: Body) -> None:
        # One that is not counted yet may be replaced at any time.
        if self._is_counted(header):
            newest = itertools.islice(reversed(self._recent.items()), _REMEMBERED_INDEXES - 1)
            self._recent = {**dict(newest), header.end: (header, body)}


def _spaced(tallies: list[Tally], more: list[Tally]) -> list[Tally]:
    """With those of `more` that are far enough apart. They hold none of the journal's bytes."""
    spaced = list(tallies)
    for tally in more:
        if tally.offset - spaced[-1].end >= BLOCK_BYTES // 2:
            spaced.append(tally.rewound())
    return spaced
