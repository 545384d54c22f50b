"""Several journals' bytes in the order of their records' times, live as in a replay."""

import asyncio
import collections
import heapq
import time
from collections.abc import Collection, Generator
from typing import Any

from newsreel.client.journals import settled_head
from newsreel.messages.subscribe.feed import Feed, Interruption, Ports
from newsreel.model.table import Stamp
from newsreel.model.times import MICROS
from newsreel.model.values import Chunk, Journal
from newsreel.records.marks import TimedChunk

_LANE_BYTES = 256 << 10
# Brokers' clocks are taken to agree within this long.
_SETTLE_SECONDS = 0.05
# And this process's clock to be no further ahead of the brokers'.
_SKEW_SECONDS = 1.0

_NEVER = 1 << 62

_Heads = tuple[int, dict[str, int]]


class _Lane:
    """One journal. Its bytes from `end` on have no time before `earliest`, nor those from the
    offset `promise[0]` on before `promise[1]`."""

    def __init__(self, name: str, offset: int, feed: Feed) -> None:
        self.name = name
        self.feed = feed
        self.chunks: collections.deque[TimedChunk] = collections.deque()
        self.end = offset
        self.earliest = 0
        self.promise: tuple[int, int] | None = None
        # What ends the read, which waits for the chunks before it.
        self.last: Any = None

    @property
    def turn(self) -> tuple[int, str]:
        """Its next byte comes no earlier."""
        return self.chunks[0].times.micros[0] if self.chunks else self.earliest, self.name

    def fill(self) -> None:
        while self.last is None and (
            not self.chunks or self.end - self.chunks[0].offset < _LANE_BYTES
        ):
            try:
                event = self.feed.take()
            except Exception as error:
                self.last = error
                break
            if not (isinstance(event, tuple) and isinstance(chunk := event[1], TimedChunk)):
                self.last = event
                break
            self.chunks.append(_part(chunk, chunk.offset, chunk.end))
            self.end, self.earliest = chunk.end, max(self.earliest, chunk.times.at(chunk.end - 1))
        if self.promise is not None and self.end >= self.promise[0]:
            self.earliest, self.promise = max(self.earliest, self.promise[1]), None

    def take_before(self, turn: tuple[int, str]) -> TimedChunk:
        chunk = self.chunks.popleft()
        stop = chunk.times.first_from(turn[0] + (self.name < turn[1]))
        if stop is None:
            return chunk
        self.chunks.appendleft(_part(chunk, stop, chunk.end))
        return _part(chunk, chunk.offset, stop)


class MergedFeed(Feed):
    """Before it passes a journal that has sent nothing, it asks for that one's head.

    When `take` gave nothing, it had handed out all records before the time `through`.
    """

    def __init__(self, ports: Ports) -> None:
        super().__init__(ports)
        self.through: int | None = None
        self._lanes: dict[str, _Lane] = {}
        self._feeds: dict[str, Feed] = {}
        self._lookout = Feed(ports)
        self._looking: Generator[None, None, _Heads] | None = None

    @property
    def journals(self) -> Collection[str]:
        return self._lanes.keys()

    def follow(self, name: str, offset: int, end: int | None, stamp: Stamp) -> None:
        # The same feed, since it remembers which stamp was refused.
        feed = self._feeds.get(name) or Feed(self._ports, max_queued_bytes=_LANE_BYTES)
        self._feeds[name], self._lanes[name] = feed, _Lane(name, offset, feed)
        feed.follow(name, offset, end, stamp)

    def stop(self, name: str) -> None:
        self._lanes.pop(name, None)
        self._feeds.pop(name).close()

    def close(self) -> None:
        for feed in (*self._feeds.values(), self._lookout):
            feed.close()

    def take(self) -> tuple[str, Chunk | None] | Interruption | list[Journal] | None:
        self._hear_of_heads()
        for lane in self._lanes.values():
            lane.fill()
            if lane.last is not None and not lane.chunks:
                del self._lanes[lane.name]
                if isinstance(lane.last, Exception):
                    raise lane.last
                last: tuple[str, None] | Interruption = lane.last
                return last
        if not self._lanes:
            return None
        first, *others = heapq.nsmallest(2, (lane.turn for lane in self._lanes.values()))
        if (lane := self._lanes[first[1]]).chunks:
            return lane.name, lane.take_before(others[0] if others else (_NEVER, ""))
        self.through = first[0]
        if any(lane.chunks for lane in self._lanes.values()):
            self.look()
        return None

    def look(self) -> None:
        """Find out, in a while, that journals at their heads have nothing up to some time."""
        lanes = self._lanes.values()
        quiet = [lane.name for lane in lanes if not lane.chunks and lane.promise is None]
        if self._looking is None and quiet:
            seen = max((one.chunks[-1].times.micros[-1] for one in lanes if one.chunks), default=0)
            self._looking = self._lookout.wait_for(self._heads(quiet, seen))
            self._hear_of_heads()

    def _hear_of_heads(self) -> None:
        try:
            if self._looking is not None:
                next(self._looking)
        except StopIteration as done:
            self._looking, (through, heads) = None, done.value
            for name in heads.keys() & self._lanes.keys():
                self._lanes[name].promise = heads[name], through + 1
            self._ports.wake()

    async def _heads(self, names: list[str], seen: int) -> _Heads:
        past = int((time.time() - _SKEW_SECONDS) * MICROS)
        if seen > past:
            await asyncio.sleep(_SETTLE_SECONDS)
        heads = await asyncio.gather(*(settled_head(self._ports.client, name) for name in names))
        return max(seen, past), dict(zip(names, heads, strict=True))


def _part(chunk: TimedChunk, begin: int, end: int) -> TimedChunk:
    data = chunk.data[begin - chunk.offset : end - chunk.offset]
    return TimedChunk(begin, data, chunk.times.between(begin, end))
