"""Joins a journal's pieces for decoding, and passes over a record that is too large to hold."""

import logging
from typing import NamedTuple, Self

from newsreel.formats import uuids
from newsreel.formats.envelope import NO_ENVELOPE
from newsreel.formats.errors import BadRecordError, bad_record
from newsreel.formats.framing import (
    MAX_RECORD_BYTES,
    NOTHING,
    Decoded,
    Framing,
    Unreadable,
    record_too_large,
)
from newsreel.formats.json.rows import mark_misfits

log = logging.getLogger(__name__)

# With room for what a framing puts around a record.
MAX_FRAME_BYTES = MAX_RECORD_BYTES + 32
KEPT_BYTES = 1 << 20


class Oversized(NamedTuple):
    """A bad record from `offset` to `end`, of which only the `start` is kept."""

    offset: int
    end: int
    start: bytes
    uuid: bytes | None = None

    @property
    def reason(self) -> str:
        return str(record_too_large(self.end - self.offset))


def unfinished_error(journal: str, offset: int, start: bytes, remark: str = "") -> BadRecordError:
    """For a record that is too large already, wherever it may end."""
    reason = f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB{remark}"
    return bad_record(journal, offset, reason, start)


class Undecoded(NamedTuple):
    """The bytes `data` at `offset`, where a frame begins. An `oversized` record ends just there.

    While `passing` over one whose end has not come yet, `data` is the framing's stand-in for it.
    Before that, the further pieces of a long record are `held`, and only its `stand_in` is searched
    for an end, since to search all of it again for each piece would take minutes.
    """

    journal: str
    offset: int
    data: bytes = b""
    oversized: Oversized | None = None
    passing: Oversized | None = None
    held: tuple[bytes, ...] = ()
    stand_in: bytes | None = None

    @property
    def end(self) -> int:
        return self.offset + len(self.data) + sum(map(len, self.held))

    @property
    def may_have_records(self) -> bool:
        return self.passing is None and not self.held

    def plus(self, framing: Framing, more: bytes) -> Self:
        """Call it only when what can be decoded has been."""
        if self.passing is not None:
            return self._joined(more)._pass_over(framing, self.passing)
        if len(self.data) > KEPT_BYTES and self.end + len(more) - self.offset <= MAX_FRAME_BYTES:
            stand_in = self.stand_in or framing.abridge(self.data)
            if stand_in is not None and not len(framing.split(longer := stand_in + more)):
                return self._replace(held=(*self.held, more), stand_in=framing.abridge(longer))
        joined = self._joined(more)
        # By its first bytes alone, so that the verdict is the same however the pieces were cut.
        if len(joined.data) <= MAX_FRAME_BYTES or len(framing.split(joined.data[:MAX_FRAME_BYTES])):
            return joined
        record = Oversized(self.offset, joined.end, joined.data[:KEPT_BYTES])
        log.warning("The record at offset %d of %r is too large.", self.offset, self.journal)
        return joined._pass_over(framing, record)

    def finished(self) -> Self:
        """At the end of the input, which also ends a record that is being passed over."""
        if self.passing is None:
            return self._joined(b"")
        record = self.passing._replace(end=self.end)
        return self._replace(offset=self.end, data=b"", oversized=record, passing=None)

    def after(self, end: int) -> Self:
        """What is left once all before `end` is decoded."""
        return self._replace(offset=end, data=self.data[end - self.offset :], oversized=None)

    def _joined(self, more: bytes) -> Self:
        data = b"".join([self.data, *self.held, more]) if self.held else self.data + more
        return self._replace(data=data, held=(), stand_in=None)

    def _pass_over(self, framing: Framing, record: Oversized) -> Self:
        if len(ends := framing.split(self.data)):
            end = self.offset + int(ends[0])
            record = record._replace(end=end, uuid=framing.uuid_of(record.start))
            return self.after(end)._replace(oversized=record, passing=None)
        if (stand_in := framing.abridge(self.data)) is None:
            remark = f", and {type(framing).__name__} has no `abridge` by which to pass over it"
            raise unfinished_error(self.journal, record.offset, record.start, remark)
        return self._replace(offset=self.end - len(stand_in), data=stand_in, passing=record)


def decode_frames(framing: Framing, data: bytes, final: bool, check_types: bool) -> Decoded:
    """If it is `final`, the bytes after the last whole frame count as one more."""
    sizes, values, found, clean, envelopes = framing._decode_all(data)
    if check_types and mark_misfits(framing._row, values, sizes, data):
        clean = False
    if final and (tail := data[sum(sizes) :]):
        reason = framing._unfinished(tail)
        values.append(Unreadable(reason, tail) if reason else NOTHING)
        sizes, found, clean = [*sizes, len(tail)], found and found + uuids.NIL, False
        envelopes = envelopes and [*envelopes, NO_ENVELOPE]
    return Decoded(sizes, values, found, clean, envelopes)
