"""Numbers a journal's committed records. No I/O and no clock: the numbers follow from the bytes.

Whatever changes what it counts is a new version of the index (`model/formats.py`).
"""

import operator
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from newsreel.formats import uuids
from newsreel.formats.framing import JSON_LINES, Framing
from newsreel.formats.undecoded import MAX_FRAME_BYTES
from newsreel.records.sequencer import ProducerState, Replay, Run, Sequencer, Stamps
from newsreel.records.skimming import Skimmed, skim

# Of a longer frame that has not ended, only its UUID is kept.
_MAX_REST_BYTES = 64 << 10
# A shorter run of a transaction's rows is cheaper in the sequencer's plain loop.
_LEAST_RUN = 32
_LONG_RUN = re.compile(b"%s+" % (bytes([uuids.CONTINUE_TXN]) * _LEAST_RUN))
# UUIDs that differ only in the low word of their time.
_ALIKE = re.compile(rb".{4}(.{12})(?:.{4}\1)*+", re.DOTALL)


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """The count of all whole frames before `end`. The last of them ends at `offset`.

    `rest` is the frame that has begun since or, if `uuid` is set, the framing's stand-in for it.
    """

    end: int = 0
    offset: int = 0
    number: int = 0
    count: int = 0
    producers: list[ProducerState] = []
    rest: bytes = b""
    uuid: bytes | None = None

    def rewound(self) -> Self:
        """The same count, to go on from `offset`."""
        return replace(self, end=self.offset, rest=b"", uuid=None)

    def after_gap(self, end: int) -> "Tally":
        """An offset exceeds every number given out. Transactions that were open are broken."""
        return Tally(end, end, end, self.count)


class Block(NamedTuple):
    """Whole frames. `uuids` has 16 bytes for each, and `offsets` their edges; or both are empty."""

    frames: int
    blanks: int
    uuids: bytes = b""
    offsets: Sequence[int] = ()

    def stamps(self, first: int, stop: int) -> Stamps:
        offsets = self.offsets[first : stop + 1]
        sizes = list(map(operator.sub, offsets[1:], offsets))
        return Stamps(*uuids.parse_all(self.uuids[16 * first : 16 * stop]), offsets[:-1], sizes)


class Frames:
    """Cuts bytes into frames, and holds little of one that is long."""

    def __init__(self, framing: Framing, at: Tally) -> None:
        self.end, self.offset, self.rest, self.uuid = at.end, at.offset, at.rest, at.uuid
        self._framing = framing

    def add(self, data: bytes) -> Block:
        """The frames that now end."""
        begin, self.end = self.end - len(self.rest), self.end + len(data)
        if self._framing.content_type == JSON_LINES and b"\n" not in data:
            frames, self.rest, found, blanks = Skimmed([], self.rest + data, b"", 0)
        else:
            frames, self.rest, found, blanks = skim(self._framing, self.rest + data)
        block = Block(len(frames), blanks)
        if frames:
            if self.uuid is not None and (found or self.uuid != uuids.NIL):
                found = self.uuid + (found[16:] or uuids.NIL * (len(frames) - 1))
            if found:
                offsets = list(accumulate(map(len, frames), initial=begin))
                offsets[0] = self.offset
                block = Block(len(frames), blanks, found, offsets)
            self.offset, self.uuid = self.end - len(self.rest), None
        if len(self.rest) > (MAX_FRAME_BYTES if self._must_see_all() else _MAX_REST_BYTES):
            self._abridge()
        return block

    def _must_see_all(self) -> bool:
        """Others than our writers may put a JSON record's UUID anywhere in it."""
        framing = self._framing
        is_json = framing.content_type == JSON_LINES and self.uuid is None
        return is_json and self.rest.lstrip()[:1] in b"{" and not framing.uuid_of(self.rest)

    def _abridge(self) -> None:
        if (stand_in := self._framing.abridge(self.rest)) is not None:
            self.uuid = self.uuid or self._framing.uuid_of(self.rest) or uuids.NIL
            self.rest = stand_in


class Counter:
    """With no framing it counts nothing."""

    def __init__(self, framing: Framing | None, start: Tally) -> None:
        self._start = start
        self._frames = None if framing is None else Frames(framing, start)
        self._sequencer = Sequencer(start.producers)
        self._end = start.end
        self._counted = 0

    def add(self, data: bytes) -> list[Replay]:
        """Returns the transactions of which an ACK commits only a part.

        Only their bytes can say how large that part is, so `Recount` each and tell `add_records`.
        """
        self._end += len(data)
        if self._frames is None:
            return []
        block = self._frames.add(data)
        self._counted -= block.blanks
        if not block.uuids:
            self._counted += block.frames
            return []
        partial, done = [], 0
        for first, stop in _long_runs(block.uuids):
            partial += self._feed(block, done, first)
            producer, clock, _ = uuids.parse(block.uuids[16 * first : 16 * first + 16])
            last = uuids.parse(block.uuids[16 * stop - 16 : 16 * stop])[1]
            begin, end = block.offsets[first], block.offsets[stop]
            run = Run(producer, clock, last, begin, end, stop - first)
            done = stop if self._sequencer.count_run(run) else first
        partial += self._feed(block, done, block.frames)
        self._sequencer.spill(0)
        return partial

    def _feed(self, block: Block, first: int, stop: int) -> list[Replay]:
        partial = []
        if first < stop:
            for committed in self._sequencer.feed(block.stamps(first, stop), range(first, stop)):
                if isinstance(committed, list):
                    self._counted += len(committed)
                elif committed.count >= 0:
                    self._counted += committed.count
                else:
                    partial.append(committed)
        return partial

    def add_records(self, count: int) -> None:
        self._counted += count

    def tally(self) -> Tally:
        start, frames = self._start, self._frames
        if frames is None:
            return Tally(self._end, self._end, start.number, start.count)
        numbers = start.number + self._counted, start.count + self._counted
        states = self._sequencer.states()
        return Tally(frames.end, frames.offset, *numbers, states, frames.rest, frames.uuid)


class Recount:
    """Counts a replay's records, given the bytes from its `begin`."""

    def __init__(self, framing: Framing, replay: Replay) -> None:
        self.count = 0
        self._replay = replace(replay)
        self._frames = Frames(framing, Tally(replay.begin, replay.begin))

    def add(self, data: bytes) -> None:
        if (block := self._frames.add(data)).uuids:
            self.count += len(self._replay.pick(block.stamps(0, block.frames), range(block.frames)))


def _long_runs(found: bytes) -> Iterator[tuple[int, int]]:
    """Ranges of one producer's uncommitted messages, with rising clocks."""
    flags = found[9::16]
    words = array("I", found)
    words.byteswap()
    for match in _LONG_RUN.finditer(flags):
        first, end = match.span()
        while alike := _ALIKE.match(found, 16 * first, 16 * end):
            stop = alike.end() // 16
            lows = words[4 * first : 4 * stop : 4]
            _, clock, flag = uuids.parse(found[16 * first : 16 * first + 16])
            is_long = stop - first >= _LEAST_RUN and clock and flag == uuids.CONTINUE_TXN
            if is_long and all(map(operator.lt, lows, lows[1:])):
                yield first, stop
            first = stop
