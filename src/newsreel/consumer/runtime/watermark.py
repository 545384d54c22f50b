"""A shard's watermark. It follows from records and their times alone, so a replay has the same."""

import math
from collections.abc import Collection, Sequence

import msgspec

from newsreel.consumer.event_time import EventTime, micros_of


class Heard(msgspec.Struct, frozen=True, array_like=True):
    """A source's newest event time, and the time of its last record."""

    newest: int | None
    last: int


class WatermarkState(msgspec.Struct, frozen=True, omit_defaults=True):
    reached: int | None = None
    goal: int | None = None
    sources: dict[str, Heard] = {}


class Watermark:
    """All times are in microseconds. While it has a `goal`, timers ring and no message is consumed.

    `reached` follows those timers, and then takes the goal's place.
    """

    def __init__(self, settings: EventTime, state: WatermarkState) -> None:
        self.reached, self.goal = state.reached, state.goal
        self._sources = dict(state.sources)
        self._lateness = micros_of(settings.lateness)
        self._step = micros_of(settings.step) or 1
        self._idle = math.inf if settings.idle is None else micros_of(settings.idle)
        # Records come in the order of their own times, so no source can bring an earlier one.
        self._waits_for_others = settings.of is not None
        # The source of the batch, and how far the others let the watermark go.
        self._journal, self._ceiling = "", math.inf

    def state(self) -> WatermarkState:
        return WatermarkState(self.reached, self.goal, dict(self._sources))

    def raise_to(self, time: int) -> bool:
        if is_beyond := self._is_beyond(time):
            self.goal = time
        return is_beyond

    def reach(self, time: int) -> None:
        if self.reached is None or time > self.reached:
            self.reached = time

    def pass_time(self, now: int) -> None:
        """Every record before `now`, by the records' own times, has been consumed."""
        heard = self._sources.values()
        if self._idle == math.inf or not heard:
            return
        if active := [_newest(one) for one in heard if now - one.last < self._idle]:
            newest = min(active)
        else:
            newest = max(map(_newest, heard)) + now - max(one.last for one in heard)
        if math.isfinite(newest):
            self.raise_to(self._behind(newest))

    def arrive(self, journal: str, now: int, read: Collection[str], open: Collection[str]) -> None:
        """Records of the time `now` come. Of the sources that are `read`, a cut holds back all
        that are not `open`, and one of those counts only if it was open before."""
        known = self._sources
        self._sources = {
            name: known.get(name) or Heard(None, now)
            for name in read
            if name in known or name in open or name == journal
        }
        self.pass_time(now)
        self._sources[journal] = Heard(self._sources[journal].newest, now)
        others = (
            _newest(one)
            for name, one in self._sources.items()
            if self._waits_for_others and name != journal and now - one.last < self._idle
        )
        self._journal, self._ceiling = journal, min(others, default=math.inf)

    def admit(self, times: Sequence[int | None], first: int) -> int:
        """Where the messages stop that may be consumed from `first` on, with no timer between.

        If that is `first` itself, its time has set a goal.
        """
        heard, stop = self._sources[self._journal], len(times)
        newest = heard.newest
        for place in range(first, stop):
            time = times[place]
            if time is None or (newest is not None and time <= newest):
                continue
            least = min(time, self._ceiling)
            if least > -math.inf and self._is_beyond(goal := self._behind(least)):
                stop = place
                if place == first:
                    self.goal, newest = goal, time
                break
            newest = time
        self._sources[self._journal] = Heard(newest, heard.last)
        return stop

    def _behind(self, newest: float) -> int:
        time = int(newest) - self._lateness
        return time - time % self._step

    def _is_beyond(self, time: int) -> bool:
        highest = self.reached if self.goal is None else self.goal
        return highest is None or time > highest


def _newest(heard: Heard) -> float:
    return -math.inf if heard.newest is None else heard.newest
