"""What a seek answers, and what a timed read gives."""

import msgspec

from newsreel.model.times import Times
from newsreel.model.values import Chunk
from newsreel.records.sequencer import ProducerState


class Mark(msgspec.Struct, frozen=True):
    """A place between frames, with all that a reader needs to start there.

    `number` is that of the next record to commit, or None if the journal's framing is unknown to
    whoever counted. `count` is how many committed before, which lost bytes do not make jump.
    `time` is that of the byte at `offset`, and `last_time` of the one before; 0 if there is none.
    `sought` is the byte that was found, which may lie within the frame at `offset`.
    """

    offset: int
    number: int | None
    count: int
    time: int
    last_time: int
    producers: list[ProducerState]
    sought: int = 0


class TimedChunk(Chunk, frozen=True, gc=False):
    times: Times
