"""Finds the place in a journal of an offset, a record's number or a time."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator

import msgspec
from msgspec.structs import replace

from newsreel.model.errors import NewerFormatError, StoreError, UnavailableError
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import first_unpruned, gap_error
from newsreel.model.times import Times
from newsreel.records.counter import Tally
from newsreel.records.index import TIMES_PER_PAGE, Step
from newsreel.records.indexer import Indexer
from newsreel.records.marks import Mark
from newsreel.records.segments import (
    Read,
    Segment,
    Source,
    blocks_of,
    page_at,
    read_file,
    reading_of,
)
from newsreel.store.base import Pieces
from newsreel.store.codecs import BLOCK_BYTES
from newsreel.store.seekable import LEAST_SEEKABLE_BYTES
from newsreel.wire import messages as wire

Query = wire.Seek | wire.ListMarks | wire.ReadTimes

_FILES_AT_ONCE = 16
_PATIENCE_SECONDS = 2.0


class Seeker:
    def __init__(self, source: Source) -> None:
        self.indexer = Indexer(source)
        self._source = source
        self._slow: dict[bytes, asyncio.Task[object]] = {}

    async def answer(self, call: Query, find_head: Callable[[], Awaitable[int]]) -> object:
        """None while history is being counted. That goes on, and the caller is to ask again."""
        key = msgspec.msgpack.encode(replace(call, id=0))
        earlier = self._slow.get(key)
        task = earlier or asyncio.create_task(self._answer(call, find_head))
        task.add_done_callback(functools.partial(self._finished, key))
        while True:
            before = self.indexer.progress
            if (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
                answer = task.result()
                # An earlier call's head may be out of date, but no place before it can be.
                is_final = isinstance(answer, Mark) and answer.time > 0
                return answer if is_final or not earlier else None
            if self.indexer.progress > before:
                self._slow[key] = task
                return None

    async def _answer(self, call: Query, find_head: Callable[[], Awaitable[int]]) -> object:
        if isinstance(call, wire.ReadTimes):
            return await self.times(call.offset, call.end)
        reading, head = reading_of(self.indexer.framing), await find_head()
        answer: object
        if isinstance(call, wire.ListMarks):
            answer = await self.marks(head, call.offset, call.end)
        else:
            answer = await self.seek(head, call.offset, call.number, call.time)
        return answer if reading == reading_of(self.indexer.framing) else None

    def _finished(self, key: bytes, task: asyncio.Task[object]) -> None:
        if self._slow.get(key) is task:
            del self._slow[key]
        if not task.cancelled():
            task.exception()  # Nobody may be left to look at it.

    async def seek(
        self,
        head: int,
        offset: int | None = None,
        number: int | None = None,
        time: int | None = None,
    ) -> Mark:
        """With no target, the head. It is never before the first offset that is not pruned."""
        first = first_unpruned(self._source.gaps)
        if offset is not None:
            offset = max(first, offset)

        def is_beyond(step: Step) -> bool:
            if step.end <= first or (number is not None and step.number <= number):
                return False
            return (offset is None or step.end > offset) and (time is None or step.time >= time)

        has_target = (offset, number, time) != (None, None, None)
        if has_target and (segment := await self._search(head, is_beyond)):
            if time is not None and not segment.is_gap:
                offset = segment.offset_at(time)
            return self._mark(segment, await self._tally_in(segment, offset, number))
        reached = await self.indexer.reached(head)
        return self._mark_of(reached.tally, 0, reached.time)

    async def first_since(self, head: int, time: int) -> Segment | None:
        """The first segment that is not pruned and has bytes of this time or later."""
        first = first_unpruned(self._source.gaps)
        return await self._search(head, lambda step: step.end > first and step.time >= time)

    async def marks(self, head: int, begin: int, end: int) -> tuple[list[Mark], int]:
        """Those of the segment that has `begin`, and where the next segment begins."""
        begin = max(begin, first_unpruned(self._source.gaps))
        if not (segment := await self._search(head, lambda step: step.end > begin)):
            return [], end
        tallies = (tally for tally in segment.tallies if begin <= tally.end < end)
        return [self._mark(segment, tally) for tally in tallies], segment.end

    async def times(self, offset: int, end: int) -> tuple[bytes, int]:
        """Packed Times from an offset, and how far they hold, which may be short of `end`."""
        source = self._source
        if held := source.held(offset):
            return _at_most_a_page(held.times, offset, min(end, held.end))
        file = await self.indexer.file_at(offset)
        if file is None:
            raise gap_error(source.name, source.gaps, offset, end)
        files = [file]
        for later in source.listing.index.page(file.end, _FILES_AT_ONCE - 1, end):
            if not later.begin == files[-1].end < offset + BLOCK_BYTES:
                break
            files.append(later)
        times, reached = Times(), offset
        indexes = await asyncio.gather(*(self.indexer.load(one.end) for one in files))
        for one, found in zip(files, indexes, strict=True):
            if found and found[0].begin <= reached and found[1].times:
                pages, stop = found[1].times, one.end
            else:
                segment = await self.indexer.segment(one.end)
                # Where files overlap, the times are those of the earlier one.
                while reached < segment.begin and not segment.is_gap:
                    segment = await self.indexer.segment(segment.begin)
                if isinstance(segment.times, Times) or segment.is_gap:
                    break
                pages, stop = segment.times, segment.end
            page, limit = page_at(pages, reached)
            times.extend(page.between(reached, reached := min(limit, stop)))
            if reached < one.end or len(times) >= TIMES_PER_PAGE:
                break
        if not times:
            raise UnavailableError(f"the file {file.path!r} cannot be indexed now.")
        return times.pack(), reached

    async def read_part(self, file: Fragment, offset: int, end: int) -> Pieces | None:
        """A part of a large file, without the rest. None if the whole file is to be read."""
        is_part = offset > file.begin or end < file.end
        if is_part and file.end - file.begin >= LEAST_SEEKABLE_BYTES:
            try:
                found = await self.indexer.load(file.end)
            except (NewerFormatError, StoreError) as error:
                # The bytes do not need their index.
                if isinstance(error, StoreError) and error.temporary:
                    raise
                return None
            if found and (blocks := blocks_of(file, found[0], found[1].blocks)):
                return read_file(file, blocks, offset, min(end, file.end))
        return None

    async def _search(self, head: int, is_beyond: Callable[[Step], bool]) -> Segment | None:
        """The first segment that goes beyond the target."""
        segment, end = None, LAST_OFFSET
        steps = await self._steps_beyond(head, is_beyond)
        while (step := next(filter(is_beyond, steps), None)) and step.end < end:
            end, place = step.end, steps.index(step)
            is_next = step.ordinal == (steps[place - 1].ordinal if place else 0) + 1
            # Even then it looks at the segment's own steps: a spool may be stored as two files.
            segment = await self.indexer.segment(end) if is_next else None
            steps = (segment.reached if segment else await self.indexer.reached(end)).steps
        return None if end == LAST_OFFSET else segment or await self.indexer.segment(end)

    async def _steps_beyond(self, head: int, is_beyond: Callable[[Step], bool]) -> list[Step]:
        """Those of the head. A history is counted only until it is beyond the target."""
        if reached := await self.indexer.reached_soon(head):
            return reached.steps
        offset = first_unpruned(self._source.gaps)
        begin = None
        while offset < head and (file := await self._stored_from(offset)):
            steps = (await self.indexer.reached(file.end)).steps
            if steps and is_beyond(steps[-1]):
                return steps
            begin = file.begin if begin is None else begin
            offset = file.end + (file.end - begin) // 4
        return (await self.indexer.reached(head)).steps

    async def _stored_from(self, offset: int) -> Fragment | None:
        with contextlib.suppress(UnavailableError):
            return await self.indexer.file_at(offset) or self._source.listing.index.after(offset)
        return None

    async def _tally_in(self, segment: Segment, offset: int | None, number: int | None) -> Tally:
        def is_past(tally: Tally) -> bool:
            if number is not None:
                return tally.number > number
            return offset is not None and tally.end > offset

        tallies = [*segment.tallies, segment.reached.tally]
        place = next((place for place, one in enumerate(tallies) if is_past(one)), len(tallies))
        if place in (0, len(tallies)) or offset == tallies[place - 1].end:
            return tallies[max(0, place - 1)]
        low, high = tallies[place - 1], tallies[place].end
        if (read := await self.indexer.reader(segment, low.end)) is None:
            return segment.reached.tally
        if number is None:
            assert offset is not None
            return (await self.indexer.count(segment.job, low, offset, read))[-1]
        if high - low.end <= 4 * BLOCK_BYTES:
            data = await self._source.run(
                segment.job, functools.partial(b"".join, read(low.end, high))
            )
            read = _from_memory(low.end, data)
        # Up to the last byte before the one that commits that record.
        while high - low.end > 1:
            middle = (await self.indexer.count(segment.job, low, (low.end + high) // 2, read))[-1]
            low, high = (low, middle.end) if is_past(middle) else (middle, high)
        return low

    def _mark(self, segment: Segment, tally: Tally) -> Mark:
        if segment.is_gap:
            return self._mark_of(tally, 0, segment.time_before)
        is_within = tally.offset > segment.begin
        last_time = segment.time_at(tally.offset - 1) if is_within else segment.time_before
        return self._mark_of(tally, segment.time_at(tally.end), last_time)

    def _mark_of(self, tally: Tally, time: int, last_time: int) -> Mark:
        first = first_unpruned(self._source.gaps)
        offset, sought = max(tally.offset, first), max(tally.end, first)
        number = None if self.indexer.framing is None else tally.number
        return Mark(offset, number, tally.count, time, last_time, tally.producers, sought)


def _from_memory(offset: int, data: bytes) -> Read:
    def read(begin: int, end: int) -> Iterator[bytes]:
        yield data[begin - offset : end - offset]

    return read


def _at_most_a_page(times: Times, begin: int, end: int) -> tuple[bytes, int]:
    if len(part := times.between(begin, end)) > TIMES_PER_PAGE:
        part = part.between(begin, end := part.offsets[TIMES_PER_PAGE])
    return part.pack(), end
