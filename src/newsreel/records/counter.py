"""Numbers a journal's committed records. No I/O and no clock: the numbers follow from the bytes.

Whatever changes what it counts is a new version of the index (`model/formats.py`).
"""

from itertools import accumulate
from typing import Self

import msgspec
from msgspec.structs import replace

from newsreel.formats import uuids
from newsreel.formats.framing import JSON_LINES, Framing
from newsreel.formats.undecoded import MAX_FRAME_BYTES
from newsreel.records.sequencer import ProducerState, Replay, Sequencer, Stamps
from newsreel.records.skimming import Skimmed, skim

# Of a longer frame that has not ended, only its UUID is kept.
_MAX_REST_BYTES = 64 << 10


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


class Frames:
    """Cuts bytes into frames, and holds little of one that is long."""

    def __init__(self, framing: Framing, at: Tally) -> None:
        self.end, self.offset, self.rest, self.uuid = at.end, at.offset, at.rest, at.uuid
        self._framing = framing

    def add(self, data: bytes) -> tuple[Stamps | None, int, int]:
        """The frames that now end: their stamps if any has one, how many, and how many blank."""
        joined, self.end = self.rest + data, self.end + len(data)
        skimmed = skim(self._framing, joined)
        self.rest = joined[sum(skimmed.sizes) :]
        if skimmed.sizes and self.uuid is not None:
            skimmed = self._with_long_frame(skimmed, joined)
        sizes, found, blanks = skimmed
        stamps = None
        if found:
            offsets = list(accumulate(sizes[:-1], initial=self.offset))
            stamps = Stamps(*uuids.parse_all(found), offsets, sizes)
        if sizes:
            self.offset, self.uuid = self.end - len(self.rest), None
        if len(self.rest) > (MAX_FRAME_BYTES if self._must_see_all() else _MAX_REST_BYTES):
            self._abridge()
        return stamps, len(sizes), blanks

    def _must_see_all(self) -> bool:
        """Others than our writers may put a JSON record's UUID anywhere in it."""
        framing = self._framing
        is_json = framing.content_type == JSON_LINES and self.uuid is None
        return is_json and self.rest.lstrip()[:1] in b"{" and not framing.uuid_of(self.rest)

    def _abridge(self) -> None:
        if (stand_in := self._framing.abridge(self.rest)) is not None:
            self.uuid = self.uuid or self._framing.uuid_of(self.rest) or uuids.NIL
            self.rest = stand_in

    def _with_long_frame(self, skimmed: Skimmed, joined: bytes) -> Skimmed:
        assert self.uuid is not None
        sizes, found, blanks = skimmed
        sizes[0] += self.end - len(joined) - self.offset
        if found or self.uuid != uuids.NIL:
            found = self.uuid + (found[16:] or uuids.NIL * (len(sizes) - 1))
        return Skimmed(sizes, found, blanks)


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
        stamps, frames, blanks = self._frames.add(data)
        self._counted -= blanks
        if stamps is None:
            self._counted += frames
            return []
        partial = []
        for committed in self._sequencer.feed(stamps, stamps.offsets):
            if isinstance(committed, list):
                self._counted += len(committed)
            elif committed.count >= 0:
                self._counted += committed.count
            else:
                partial.append(committed)
        self._sequencer.spill(0)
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
        if (stamps := self._frames.add(data)[0]) is not None:
            self.count += len(self._replay.pick(stamps, stamps.offsets))
