"""Gives a journal's segments counted: from their indexes, or by counting what has none yet."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.formats.framing import Framing
from newsreel.model.epoch import LOST
from newsreel.model.errors import (
    ArchivedError,
    BlobNotFoundError,
    DamagedDataError,
    NewsreelError,
    StoreError,
    UnavailableError,
)
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import first_unpruned, pruned_ranges
from newsreel.model.times import MICROS, Times
from newsreel.records import index
from newsreel.records.counter import Counter, Recount, Tally
from newsreel.records.index import Body, Header, Reached
from newsreel.records.segments import (
    Held,
    Job,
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
from newsreel.store.fragments import downloader
from newsreel.store.layout import folder_in_journal, in_folder
from newsreel.store.seekable import LEAST_SEEKABLE_BYTES, find_blocks

log = logging.getLogger(__name__)

# So many files are counted in passing, as after a failover. More are a history, which takes long.
_FEW_FILES = 8
_REMEMBERED_INDEXES = 2


class _Missing(NamedTuple):
    begin: int
    end: int


class _Uncounted(NamedTuple):
    """What lies between a known state and an offset, in order."""

    start: Reached
    parts: list[Held | Fragment | _Missing]


class Indexer:
    def __init__(self, source: Source) -> None:
        self.source = source
        # It rises while history is being counted.
        self.progress = 0
        # By where each begins.
        self._held: dict[int, Segment] = {}
        # By where each ends. Those that it made and could not write stay here, packed.
        self._recent: dict[int, tuple[Header, Body]] = {}
        self._unwritten: dict[int, bytes] = {}
        self._counting_held = asyncio.Lock()
        self._counting_file = asyncio.Lock()
        self._counting_history = asyncio.Lock()
        self._spec: object = None
        self._framing: Framing | None = None

    @property
    def framing(self) -> Framing | None:
        self._follow_spec()
        return self._framing

    async def reached(self, end: int) -> Reached:
        """The state at the end of a segment, or at the head."""
        return await self._known(end) or await self._catch_up(end)

    async def reached_soon(self, end: int, *, only_ours: bool = False) -> Reached | None:
        """None if that needs a history counted or, with `only_ours`, any file with no index."""
        if reached := await self._known(end):
            return reached
        uncounted = await self._trace_back(end, _FEW_FILES, only_ours)
        return uncounted and await self._count_on(uncounted)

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
            reached = await self._catch_up(end)
            end = reached.tally.end
            if not (self.source.held(end - 1) or await self.load(end)):
                return Segment(end, reached, reached.time, [reached.tally], [])
        raise UnavailableError(f"the index of {self.source.name!r} is being written.")

    async def for_upload(self, begin: int, end: int) -> Segment | None:
        """None if the count before it would take long, or cannot be had now."""
        with contextlib.suppress(NewsreelError):
            if self.source.held(end - 1):
                await self.reached_soon(end, only_ours=True)
        segment = self._in_spool(begin)
        return segment if segment and (segment.begin, segment.end) == (begin, end) else None

    def stored(self, header: Header, body: Body) -> None:
        """Take note of an index that was written with its file."""
        self._remember(header, body)

    async def preserve(self, end: int) -> None:
        """See that the count at this offset will outlast the files before it, and old stores."""
        source, segment = self.source, await self.segment(end)
        if segment.is_gap:
            time = segment.time_before
            header = Header(end, end, "", "", 0, time, time, segment.reached)
            return await self._write(header, Body([], None, segment.tallies))
        if isinstance(segment.place, Header) and segment.tallies[0].end < end < segment.end:
            return await self._preserve_within(segment, segment.place, end)
        read = functools.partial(index.read_header, source.stores[:1], source.name, segment.end)
        if (stored := await source.run(Job.LOOK, read)) and self._is_counted(stored):
            return None
        if (found := await self.load(segment.end)) is None:
            raise UnavailableError(f"the index of {source.name!r} is being written.")
        header = replace(found[0], time_before=segment.time_before, reached=segment.reached)
        return await self._write(header, replace(found[1], tallies=segment.tallies))

    async def _preserve_within(self, segment: Segment, header: Header, offset: int) -> None:
        """A file that overlaps this segment's begins there, and will be read from its beginning."""
        start = [one for one in segment.tallies if one.end <= offset][-1]
        if (read := await self.reader(segment, start.end)) and (file := await self.file_at(offset)):
            await self.reached(file.end)
            first = (await self.count(Job.HISTORY, start, offset, read))[-1]
            tallies = [first, *(one for one in segment.tallies if one.end > offset)]
            assert not isinstance(segment.times, Times)
            await self._write(header, Body(segment.times, segment.blocks, tallies))

    async def load(self, end: int) -> tuple[Header, Body] | None:
        if found := self._remembered(end):
            return found
        source = self.source
        read = functools.partial(index.read_index, source.stores, source.name, end)
        if found := await source.run(Job.LOOK, read):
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

    async def reader(self, segment: Segment, offset: int) -> Read | None:
        """For its bytes from this offset on. None if they are gone."""
        place = segment.place
        if not isinstance(place, Header):
            return place and place.read
        file = await self.file_at(offset, place)
        if file is None:
            return None
        return functools.partial(read_file, file, blocks_of(file, place, segment.blocks))

    async def count(self, job: Job, start: Tally, end: int, read: Read) -> list[Tally]:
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

        while partial := await self.source.run(job, work):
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

        async for job, pieces in self._read(replay.begin, replay.end):
            await self.source.run(job, functools.partial(work, pieces))
        return recount.count

    async def _read(self, offset: int, end: int) -> AsyncIterator[tuple[Job, Iterator[Buffer]]]:
        """It ends at a gap."""
        while offset < end:
            if held := self.source.held(offset):
                yield Job.SPOOL, held.read(offset, offset := min(end, held.end))
            elif file := await self.file_at(offset):
                yield Job.HISTORY, read_file(file, None, offset, offset := min(end, file.end))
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
            header = await source.run(Job.LOOK, read)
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

    async def _catch_up(self, end: int) -> Reached:
        """Histories are counted one at a time. Whoever needs only a few files does not wait."""
        if uncounted := await self._trace_back(end, _FEW_FILES):
            return await self._count_on(uncounted)
        async with self._counting_history:
            uncounted = await self._trace_back(end, math.inf)
            assert uncounted is not None
            return await self._count_on(uncounted)

    async def _trace_back(
        self, end: int, most: float, only_ours: bool = False
    ) -> _Uncounted | None:
        """From `end` to the last known state before it. None beyond `most` stored parts."""
        parts: list[Held | Fragment | _Missing] = []
        start = None
        while start is None:
            if held := self.source.held(end - 1):
                parts.append(held._replace(end=end))
                begun = self._in_spool(end - 1)
                start = begun.reached if begun else await self._known(held.begin)
            elif (most := most - 1) < 0 or (only_ours and not await self._is_ours(end)):
                return None
            else:
                part = await self._stored_before(end, is_last=not parts)
                # A file ends further on if the next overlaps it, or if it was a spool's just now.
                # What is missing may have been counted and pruned since the last look.
                may_be_known = part.end > end or isinstance(part, _Missing)
                if may_be_known and (start := await self._known(part.end)):
                    break
                parts.append(part)
                start = await self._known(part.begin)
            end = parts[-1].begin
            self.progress += 1
        return _Uncounted(start, parts[::-1])

    async def _count_on(self, uncounted: _Uncounted) -> Reached:
        reached, ceiling = uncounted.start, _Ceiling(self.source)
        for part in uncounted.parts:
            if isinstance(part, Held):
                reached = await self._count_held(part, reached)
            elif isinstance(part, Fragment):
                async with self._counting_file:
                    reached = await self._count_file(part, reached, ceiling)
            else:
                reached = self._skip(part, reached)
        return reached

    async def _is_ours(self, end: int) -> bool:
        """Whether a gap ends here, or a file that was stored with an index."""
        return any(gap.end == end for gap in self.source.gaps) or bool(await self.load(end))

    async def _stored_before(self, end: int, *, is_last: bool) -> Fragment | _Missing:
        """Of files that overlap there, the last part is the shortest. None is left out before."""
        if file := await self.file_at(end - 1):
            return self.source.listing.index.page(end - 1, 1)[0] if is_last else file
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
            *marks, last = await self.count(Job.SPOOL, old.reached.tally, held.end, held.read)
            reached = replace(old.reached, reading=reading).grown(last, held.times.at(last.end - 1))
            tallies = _spaced(old.tallies, marks)
            self._held[held.begin] = dataclasses.replace(old, reached=reached, tallies=tallies)
            return reached

    async def _count_file(self, file: Fragment, before: Reached, ceiling: "_Ceiling") -> Reached:
        begin, found = before.tally.end, await self.load(file.end)
        if found and found[0].reached and self._is_counted(found[0]):
            return found[0].reached
        blocks = found and blocks_of(file, found[0], found[1].blocks)
        reading = self._reading_after(before)
        try:
            if blocks is None and file.end - file.begin >= LEAST_SEEKABLE_BYTES:
                find = functools.partial(find_blocks, file, downloader(file))
                blocks = await self.source.run(Job.HISTORY, find)
            read = functools.partial(read_file, file, blocks)
            *marks, last = await self.count(Job.HISTORY, before.tally, file.end, read)
        except BlobNotFoundError as error:
            await self.source.listing.refresh()
            raise UnavailableError(f"a file went while it was counted: {error}") from error
        except (ArchivedError, DamagedDataError) as error:
            log.warning("Numbering the records of %r past a file: %s", self.source.name, error)
            return replace(before, tally=before.tally.after_gap(file.end))
        if found and found[1].times:
            pages = found[1].times
        else:
            time = max(before.time, min(int(file.mod_time * MICROS), await ceiling.of(file)), 1)
            pages = index.times_pages(Times([file.begin], [time]))
        reached = replace(before, reading=reading).then(last, pages[-1].times().micros[-1])
        described = folder_in_journal(file), file.sha1, file.stored_size, pages[0].time
        header = Header(begin, file.end, *described, before.time, reached)
        await self._keep(header, Body(pages, blocks, _spaced([before.tally], marks)))
        return reached

    def _reading_after(self, before: Reached) -> str:
        """Counts are of a framing only if all before them are. A spec can change at any time."""
        return before.reading if before.reading == reading_of(self.framing) else ""

    async def _keep(self, header: Header, body: Body) -> None:
        """Reading must not depend on a store that is full, or may only be read."""
        if self.source.may_write:
            try:
                return await self._write(header, body)
            except StoreError as error:
                log.warning("Keeping an index of %r in memory: %s", self.source.name, error)
        packing = functools.partial(index.pack, header, body)
        self._unwritten[header.end] = await self.source.run(Job.HISTORY, packing)
        return self._remember(header, body)

    async def _write(self, header: Header, body: Body) -> None:
        source = self.source
        write = functools.partial(index.write_index, source.stores[0], source.name, header, body)
        await source.run(Job.WRITE, write)
        self._unwritten.pop(header.end, None)
        self._remember(header, body)

    def _follow_spec(self) -> None:
        if (spec := self.source.spec) is not self._spec:
            # A deleted journal's last bytes are still counted, as they were.
            self._spec, self._framing = spec, counting_framing(spec) if spec else self._framing
            # It may have been erased and made again, and then counts from 0.
            self._recent = {}
            first = first_unpruned(self.source.gaps)
            if next(iter(self._unwritten), first) < first:
                self._unwritten = {end: one for end, one in self._unwritten.items() if end >= first}

    def _remembered(self, end: int) -> tuple[Header, Body] | None:
        self._follow_spec()
        if end not in self._recent and end in self._unwritten:
            return index.unpack([self._unwritten[end]], "an index")
        return self._recent.get(end)

    def _remember(self, header: Header, body: Body) -> None:
        # One that is not counted yet may be replaced at any time.
        if self._is_counted(header):
            newest = itertools.islice(reversed(self._recent.items()), _REMEMBERED_INDEXES - 1)
            self._recent = {**dict(newest), header.end: (header, body)}


class _Ceiling:
    """A copy makes an old file young, but it cannot be younger than what follows it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        # Of the next file that has an index.
        self._end = self._time = 0

    async def of(self, file: Fragment) -> int:
        """Files must be given in order."""
        source = self._source
        # First, since a spool's file may be stored during the search.
        unstored = source.first_unstored_time()
        if self._end <= file.end:
            find = functools.partial(index.next_header, source.stores, source.name, file.end)
            header = await source.run(Job.LOOK, find)
            self._end, self._time = (
                (header.end, header.first_time) if header else (LAST_OFFSET,) * 2
            )
        self._time = min(self._time, unstored)
        return self._time


def _spaced(tallies: list[Tally], more: list[Tally]) -> list[Tally]:
    """With those of `more` that are far enough apart. They hold none of the journal's bytes."""
    spaced = list(tallies)
    for tally in more:
        if tally.offset - spaced[-1].end >= BLOCK_BYTES // 2:
            spaced.append(tally.rewound())
    return spaced
