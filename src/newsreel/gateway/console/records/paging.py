"""A page of the records of several partitions, in one order: by time, partition and number.

Each partition is read in batches, away from a place. The one that has got least far goes next, so
all records between the place and that one's frontier are known, and a walk can stop at any moment.
"""

import abc
import asyncio
import bisect
import heapq
import operator
import time
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from newsreel.records.marks import Mark

# A batch of each partition comes to about this much.
ROUND_BYTES = 2 << 20
_GROWTH = 4
_AT_ONCE = 8
_OVERTIME = 2.5
_FRONTIER, _PLACE = operator.attrgetter("frontier"), operator.attrgetter("place")


class Place(NamedTuple):
    """That of a record, or between records: those that compare less are older."""

    time: int
    partition: str
    number: int

    def following(self) -> "Place":
        return self._replace(number=self.number + 1)


class Found(NamedTuple):
    place: Place
    row: Any


class Batch:
    """Consecutive records of a partition, and the rows of those that are wanted."""

    def __init__(self, partition: str) -> None:
        self.found: list[Found] = []
        self._partition = partition
        self._times = array("q")
        self._numbers = array("q")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Place:
        return Place(self._times[index], self._partition, self._numbers[index])

    def add(self, time: int, number: int, row: Any = None) -> None:
        self._times.append(time)
        self._numbers.append(number)
        if row is not None:
            self.found.append(Found(self[-1], row))


class Partition(Protocol):
    name: str
    head: Mark

    async def seek(self, *, number: int | None = None, time: int | None = None) -> Mark: ...

    async def read(self, mark: Mark, first: int, stop: int) -> Batch:
        """The records from one number to another. `mark` is what a seek of the first gave."""


class Page(NamedTuple):
    """`found` is in the order of the walk, which can go on from `onward` if that is set.

    `has_behind` says whether any record lies on the other side of where it began.
    """

    found: list[Found]
    examined: int
    onward: Place | None
    has_behind: bool


async def walk(
    partitions: Sequence[Partition],
    start: Place | None,
    *,
    back: bool,
    rows: int,
    seconds: float,
    is_search: bool = False,
) -> Page:
    """From `start` or the heads, until it has so many rows or the time is up.

    It gets nowhere until each partition has had a turn, so for that it may take longer.
    """
    began, share = time.monotonic(), ROUND_BYTES // len(partitions)
    size = share if is_search else min(rows + 1, max(8, 2 * rows // len(partitions)))
    walkers: list[_Walker] = [(_Back if back else _Forth)(one, size, share) for one in partitions]
    has_behind = any(await asyncio.gather(*(walker.begin(start) for walker in walkers)))
    least_far, nearest = (max, heapq.nlargest) if back else (min, heapq.nsmallest)

    def is_passed(place: Place, frontier: Place | None) -> bool:
        return frontier is None or (place >= frontier if back else place < frontier)

    found: list[Found] = []
    batches: list[Batch] = []
    frontier = None
    while walkers := [walker for walker in walkers if not walker.is_done]:
        walker = least_far(walkers, key=_FRONTIER)
        is_full = len(found) >= rows and is_passed(found[rows - 1].place, walker.frontier)
        is_late = time.monotonic() - began > seconds * (1 if walker.has_read else _OVERTIME)
        if is_full or (batches and is_late):
            frontier = walker.frontier
            break
        unread = [one for one in walkers if not one.has_read]
        due = [walker] if walker.has_read else nearest(_AT_ONCE, unread, key=_FRONTIER)
        for one, batch in zip(due, await asyncio.gather(*(w.step() for w in due)), strict=True):
            found = nearest(rows + 1, found + batch.found, key=_PLACE)
            one.has_read, batch.found = True, []
            batches.append(batch)
    found = [one for one in found if is_passed(one.place, frontier)]
    if len(found) > rows or (len(found) == rows and frontier):
        del found[rows:]
        frontier = found[-1].place if back else found[-1].place.following()
    examined = sum(map(len, batches))
    if frontier:
        older = sum(bisect.bisect_left(batch, frontier) for batch in batches)
        examined = examined - older if back else older
    return Page(found, examined, frontier, has_behind)


class _Walker(abc.ABC):
    """It has read all of its partition between the start and its `frontier`."""

    frontier: Place

    def __init__(self, partition: Partition, size: int, most_bytes: int) -> None:
        self.is_done = self.has_read = False
        self._most_bytes = most_bytes
        self._partition = partition
        self._end = partition.head.number or 0
        self._size = size

    @abc.abstractmethod
    async def begin(self, start: Place | None) -> bool:
        """Whether the partition has records on the other side of the start."""

    @abc.abstractmethod
    async def step(self) -> Batch: ...

    async def _around(self, start: Place | None) -> tuple[int, int, int]:
        """The number at the start, and times that no record before it passes, or after it lacks."""
        partition = self._partition
        mark, since = partition.head, partition.head.last_time
        if start is not None:
            if partition.name == start.partition:
                return min(start.number, self._end), start.time, start.time
            since = start.time + (partition.name < start.partition)
            if since <= mark.last_time:
                mark = await partition.seek(time=since)
        return mark.number or 0, min(mark.last_time, since - bool(start)), max(mark.time, since)

    def _next_size(self) -> int:
        head = self._partition.head
        most = max(1, self._most_bytes * head.count // max(1, head.offset))
        size, self._size = min(self._size, most), min(_GROWTH * self._size, most)
        return size


class _Back(_Walker):
    async def begin(self, start: Place | None) -> bool:
        number, time, _ = await self._around(start)
        self._reach(time, number)
        self._offset = None if start else self._partition.head.offset
        return number < self._end

    async def step(self) -> Batch:
        partition, (time, _, stop) = self._partition, self.frontier
        size = self._next_size()
        while True:
            mark = await partition.seek(number=(first := max(0, stop - size)))
            # These may be far larger than the average.
            if size == 1 or (self._offset or 0) - mark.offset <= 2 * ROUND_BYTES:
                break
            size = self._size = max(1, min(size, stop) // _GROWTH)
        self._offset = mark.offset
        has_gap = (mark.number or 0) > first
        first = max(first, mark.number or 0)
        batch = await partition.read(mark, first, stop) if first < stop else Batch(partition.name)
        time = batch[0].time if len(batch) else time
        self._reach(time, min(stop - 1, await self._before_gap(mark)) if has_gap else first)
        return batch

    async def _before_gap(self, after: Mark) -> int:
        """Where the numbers ended before they jumped, which `count` does not. 0 if all is gone."""
        before = await self._partition.seek(time=after.last_time)
        if before.offset >= after.offset:
            return 0
        return (before.number or 0) + after.count - before.count

    def _reach(self, time: int, number: int) -> None:
        self.frontier = Place(time, self._partition.name, number)
        self.is_done = number <= 0 or time < 0


class _Forth(_Walker):
    async def begin(self, start: Place | None) -> bool:
        number, _, time = await self._around(start)
        self._reach(time, number)
        return number > 0

    async def step(self) -> Batch:
        partition, (time, _, first) = self._partition, self.frontier
        mark = await partition.seek(number=first)
        first = max(first, mark.number or 0)
        stop = min(first + self._next_size(), self._end)
        batch = await partition.read(mark, first, stop) if first < stop else Batch(partition.name)
        self._reach(batch[-1].time if len(batch) else time, stop)
        return batch

    def _reach(self, time: int, number: int) -> None:
        self.frontier = Place(time, self._partition.name, number)
        self.is_done = number >= self._end
