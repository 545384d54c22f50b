"""Frames that one version of a table refused, as rows and frames of a later one."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from newsreel.client.tables import framing_of
from newsreel.formats.enclosing import Encloser
from newsreel.formats.envelope import NO_ENVELOPE, Envelope
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import (
    MAX_RECORD_BYTES,
    PARSE_ERRORS,
    Framing,
    exact_reader,
    record_too_large,
)
from newsreel.model.table import TableRecord
from newsreel.model.values import Journal

_NO_TABLE = TableRecord(name="", id="")


class Reencoder:
    """`old` and `new` are partitions of one table, each with the record of its time."""

    def __init__(self, old: Journal, new: Journal) -> None:
        before, after = (one.table or _NO_TABLE for one in (old, new))
        is_framed_alike = len({(one.content_type, one.uuid_key) for one in (before, after)}) == 1
        self.changes_nothing = is_framed_alike and before.columns == after.columns
        self._framing = framing_of(new)
        # Only a first schema says what the fields of some framings are.
        is_first = is_framed_alike and not before.columns
        self._reader = exact_reader(self._framing if is_first else framing_of(old))
        self._schema = after.schema or {}
        self._fates = {
            was.name: None if now.dropped_at else now.name
            for was, now in zip(before.columns, after.columns, strict=False)
            if not was.dropped_at
        }

    def split(self, frames: bytes) -> Iterator[bytes]:
        return (frames[begin:end] for begin, end in pairwise([0, *self._reader.split(frames)]))

    def published(self, frame: bytes) -> Any:
        """Its value under the old names, or else its bytes."""
        try:
            return self._reader.decode(frame)[0]
        except PARSE_ERRORS:
            return frame

    def row(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        """Its value under the new names, its UUID and its envelope. Raises RecordError."""
        try:
            value, uuid, envelope = self._reader._open(frame)
        except PARSE_ERRORS as error:
            raise RecordError(str(error)) from None
        return self._renamed(value), uuid, envelope

    def _renamed(self, value: Any) -> Any:
        """It may have been published after the change, so it goes by its names if the table has
        them all. Otherwise they are the old ones, and it follows their columns."""
        if not self._fates or value.keys() <= self._schema.keys():
            return value
        given = {name: field for name, field in value.items() if field is not None}
        if given.keys() <= self._schema.keys():
            return {name: field for name, field in value.items() if name in self._schema}
        if dropped := [name for name in given if self._fates[name] is None]:
            raise RecordError(f"the column {dropped[0]!r} was dropped.")
        fates = self._fates
        return {fates[name]: field for name, field in value.items() if fates[name]}

    def frames(self, frames: bytes) -> bytes:
        """For rows that stay in their journal. Raises RecordError."""
        if self.changes_nothing:
            return frames
        return b"".join(checked(self._framing, *self.row(one)) for one in self.split(frames))


def checked(framing: Framing, row: Any, uuid: bytes | None, envelope: Envelope) -> bytes:
    frame = framing.encode(row, uuid)
    if envelope is not NO_ENVELOPE:
        frame = Encloser(framing).enclose(frame, *envelope)
    if len(frame) > MAX_RECORD_BYTES:
        raise record_too_large(len(frame))
    return frame
