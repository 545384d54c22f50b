"""A shard's timers: its latest changes in the checkpoint, over a table that has all the others."""

import heapq
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import TypeGuard

from newsreel.consumer.state.timers.table import (
    CLOCKS,
    FIRST_TURN,
    Stored,
    Timer,
    TimerTable,
    Turn,
    after,
    turns,
)

# A checkpoint holds up to so many changes. One more, and all go to the table.
MAX_RECENT = 100
PAGE = 256
MAX_NAME = 256
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Queue:
    """What rings next on one clock. The table's timers from `unread` on are not in `heap` yet.

    A timer that is moved or cancelled leaves its turn in the heap.
    """

    def __init__(self, unread: Turn | None) -> None:
        self.unread = unread
        self.heap: list[Turn] = []
        self.loaded: dict[str, Timer] = {}


class Timers(Mapping[str, float]):
    """As a mapping, it has each timer's time in unix seconds. Its methods take microseconds."""

    def __init__(self, table: TimerTable, stored: Stored, recent: dict[str, Timer | None]) -> None:
        self.stored = stored
        self.recent = recent
        self._table = table
        self._queues = [_Queue(FIRST_TURN if stored.count else None) for _ in CLOCKS]
        # How many of the first so many recent names the table has.
        self._hidden, self._looked_up = 0, 0
        for clock in CLOCKS:
            self._rebuild(clock)

    def __getitem__(self, name: str) -> float:
        timer = self.recent[name] if name in self.recent else self._in_table(name)
        if timer is None:
            raise KeyError(name)
        return timer[1] / 1e6

    def __iter__(self) -> Iterator[str]:
        return (name for _, name in self._all())

    def __len__(self) -> int:
        if not self.stored.count:
            return len(self.recent)
        for name in itertools.islice(self.recent, self._looked_up, None):
            self._hidden += self._in_table(name) is not None
            self._looked_up += 1
        return self.stored.count - self._hidden + sum(map(bool, self.recent.values()))

    def __bool__(self) -> bool:
        return self.stored.count > len(self.recent) or len(self) > 0

    def __repr__(self) -> str:
        return f"<{len(self)} timers>" if self.stored.count else repr(dict(self))

    def copy(self) -> dict[str, float]:
        return {name: at / 1e6 for at, name in self._all()}

    def set(self, name: str, clock: int, at: int) -> None:
        queue, timer = self._queues[clock], (clock, at)
        if self.recent.get(name) != timer:
            self.recent[name] = timer
            heapq.heappush(queue.heap, (at, name))
            if len(queue.heap) > 2 * (len(self.recent) + len(queue.loaded)) + PAGE:
                self._rebuild(clock)

    def cancel(self, name: str) -> None:
        if self.stored.count:
            self.recent[name] = None
        else:
            self.recent.pop(name, None)

    def earliest(self, clock: int) -> int | None:
        """No timer rings before this. It reads nothing, so it may be early."""
        turn = self._next(clock)
        return turn and turn[0]

    def due(self, clock: int, now: int) -> Turn | None:
        """The next to ring, if its time has come. It stays set until it is cancelled."""
        queue = self._queues[clock]
        while (turn := self._next(clock)) and turn[0] <= now:
            if turn is not queue.unread:
                return turn
            page = self._table.page(clock, turn, PAGE)
            queue.unread = after(page[-1]) if len(page) == PAGE else None
            queue.loaded = {name: (clock, at) for at, name in page}
            for one in page:
                heapq.heappush(queue.heap, one)
        return None

    def prepare_commit(self) -> None:
        """Afterwards `recent` is short, and the checkpoint must hold it and `stored`."""
        if len(self.recent) <= MAX_RECENT:
            return
        self.stored = self._table.write(self.stored, self.recent)
        self._queues = [_Queue(self._next(one) if self.stored.count else None) for one in CLOCKS]
        self.recent, self._hidden, self._looked_up = {}, 0, 0

    def _all(self) -> Iterator[Turn]:
        recent = dict(self.recent)
        yield from ((timer[1], name) for name, timer in recent.items() if timer)
        for clock in CLOCKS if self.stored.count else ():
            yield from (turn for turn in turns(self._table, clock) if turn[1] not in recent)

    def _in_table(self, name: object) -> Timer | None:
        return self._table.get(name) if self.stored.count and is_name(name) else None

    def _next(self, clock: int) -> Turn | None:
        """The first in the heap that is still set, or `unread` itself if that comes no later."""
        queue = self._queues[clock]
        heap, unread = queue.heap, queue.unread
        while heap:
            at, name = turn = heap[0]
            if self.recent.get(name, queue.loaded.get(name)) == (clock, at):
                return turn if unread is None or turn < unread else unread
            heapq.heappop(heap)
        return unread

    def _rebuild(self, clock: int) -> None:
        queue = self._queues[clock]
        known = (queue.loaded | self.recent).items()
        queue.heap = sorted((one[1], name) for name, one in known if one and one[0] == clock)


def is_name(name: object) -> TypeGuard[str]:
    return (
        isinstance(name, str)
        and len(name) <= MAX_NAME
        and (name.isascii() or not _SURROGATE.search(name))
    )
