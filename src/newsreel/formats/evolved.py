"""A table's framing, which takes and gives rows by today's names however they are stored."""

import copy
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple, Self

import msgspec

from newsreel.formats import uuids
from newsreel.formats.envelope import Envelope
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import (
    CSV,
    JSON_LINES,
    NOTHING,
    PARSE_ERRORS,
    Decoded,
    Framing,
    Unreadable,
    framing_class,
)
from newsreel.formats.json.repeats import repeated_key
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.values import as_fields
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import Schema, parse_type
from newsreel.model.table import ENVELOPE_KEY, UUID_KEY, TableRecord

_COLUMN_IN_REASON = re.compile(r"(?<=column ')[^'.]+")
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Slot(NamedTuple):
    """How rows hold one column. A dropped one has no `name`. New rows use `stored[0]`."""

    name: str | None
    type: str
    stored: tuple[str, ...]


def slots_of(record: TableRecord) -> tuple[Slot, ...]:
    return tuple(
        Slot(
            None if column.dropped_at else column.name,
            column.type,
            tuple(dict.fromkeys(one.stored for one in reversed(column.versions))),
        )
        for column in record.columns
    )


def schema_by_place(slots: Sequence[Slot]) -> Schema:
    """For other programs, of a framing that goes by position: dropped columns keep theirs."""
    taken = {slot.name.lower() for slot in slots if slot.name}
    spare = (name for number in count(1) if (name := f"dropped_{number}") not in taken)
    return {slot.name or next(spare): slot.type for slot in slots}


def table_framing(record: TableRecord, type: Any = None) -> Framing:
    """`type` is the class that the reader asked for."""
    try:
        kind = framing_class(record.content_type or JSON_LINES)
        if record.is_stored_as_named:
            return kind(record.schema, record.uuid_key or UUID_KEY, type)
        return EvolvedFraming(kind, slots_of(record), record.uuid_key or UUID_KEY, type)
    except InvalidInputError as error:
        raise InvalidInputError(f"table {record.name!r}: {error}") from None


class EvolvedFraming(Framing):
    """Wraps a framing, for a table some of whose columns were renamed or dropped.

    `reader` knows every name and position that stored rows may have, and `writer` those that new
    rows get. Code that parses frames itself must go by those, and not by `schema`.
    """

    def __init__(
        self,
        kind: type[Framing],
        slots: tuple[Slot, ...],
        uuid_key: str = UUID_KEY,
        type: Any = None,
    ) -> None:
        self.slots = slots
        self.live = {slot.name: slot for slot in slots if slot.name is not None}
        super().__init__({name: slot.type for name, slot in self.live.items()}, uuid_key, type)
        self.content_type = kind.content_type  # type: ignore[misc]
        self._named = kind(self.schema, uuid_key, type)
        # JSON lines name their fields. In the others a dropped column keeps its place.
        is_json = kind.content_type == JSON_LINES
        kept = list(self.live.values()) if is_json else slots
        every = [*kept, *(slot for slot in slots if slot not in kept)]
        self.writer = kind({slot.stored[0]: self._type_of(slot) for slot in kept}, uuid_key)
        self.reader = kind({n: self._type_of(one) for one in every for n in one.stored}, uuid_key)
        self.exact = self.reader.exact = self._named.exact
        self._blanks = dict.fromkeys(slot.stored[0] for slot in kept if slot.name is None)
        self._to_stored = {name: slot.stored[0] for name, slot in self.live.items()}
        if is_json:
            # The framing says when these are allowed.
            self._to_stored = {ENVELOPE_KEY: ENVELOPE_KEY, **self._to_stored, uuid_key: uuid_key}
        # Where a name was used again, what rows hold under the bare name is not that column's.
        self._to_name: dict[str, str | None] = dict.fromkeys(self.live)
        self._to_name |= {stored: slot.name for slot in slots for stored in slot.stored}
        self._unchanged = {stored for stored, name in self._to_name.items() if stored == name}

    def _type_of(self, slot: Slot) -> str:
        """What a dropped column holds no longer matters, wherever it can be passed over unread."""
        if slot.name is None and self.content_type == CSV:
            return "string"
        if slot.name is None and self.content_type == JSON_LINES:
            return "json" if parse_type(slot.type).holds("decimal") else slot.type
        return slot.type

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, (self._named.__class__, self.slots, self.uuid_key, self.type)

    def _exactly(self) -> Self:
        twin = copy.copy(self)
        twin.exact, twin.reader = True, self.reader._exactly()
        return twin

    def _strictly(self) -> Self:
        twin = self._exactly()
        twin.reader = self.reader._strictly()
        return twin

    def encode(self, value: Any, uuid: bytes | None = None) -> bytes:
        return self.encode_with(self.writer.encode, value, uuid)

    def encode_with(self, encode: Callable[..., bytes], value: Any, *arguments: Any) -> bytes:
        """Call a method of `writer` with a row by today's names."""
        fields = value if value.__class__ is dict else as_fields(value)
        try:
            if fields is not None and fields.keys() <= self._to_stored.keys():
                stored = {self._to_stored[name]: field for name, field in fields.items()}
                return encode(self._blanks | stored, *arguments)
        except RecordError as error:
            raise RecordError(self.reworded(str(error))) from None
        self._fit_to_write(value)
        raise AssertionError("a row with an unknown column passed the check")

    def reworded(self, reason: str) -> str:
        """An error of `reader` or `writer`, with the column's name of today."""
        return _COLUMN_IN_REASON.sub(lambda m: self._to_name.get(m[0]) or m[0], reason, count=1)

    def acknowledgement(self, uuid: bytes) -> bytes:
        return self.writer.acknowledgement(uuid)

    def split(self, data: bytes) -> Sequence[int]:
        return self.reader.split(data)

    def abridge(self, data: bytes) -> bytes | None:
        return self.reader.abridge(data)

    def uuid_of(self, frame: bytes) -> bytes | None:
        return self.reader.uuid_of(frame)

    def _unfinished(self, tail: bytes) -> str:
        return self.reader._unfinished(tail)

    def _typed(self, value: Any) -> Any:
        return self._named._typed(value)

    def _seal(self, envelope: bytes) -> bytes:
        return self.writer._seal(envelope)

    def _enclose(self, frame: bytes, sealed: bytes) -> bytes | None:
        return self.writer._enclose(frame, sealed)

    def _bare(self, frame: bytes) -> bytes:
        return self.reader._bare(frame)

    def decode(self, frame: bytes) -> tuple[Any, bytes | None]:
        return self._open(frame)[:2]

    def _open(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        try:
            value, uuid, envelope = self.reader._open(frame)
        except RecordError as error:
            raise RecordError(self.reworded(str(error))) from None
        return self._renamed(value), uuid, envelope

    def _renamed(self, value: Any) -> Any:
        fields = value if value.__class__ is dict else as_fields(value)
        if fields is None or fields.keys() <= self._unchanged:
            return value
        row: dict[str, Any] = {}
        for stored, field in fields.items():
            name = self._to_name.get(stored, stored)
            if name is not None and (name not in row or self._is_preferred(name, stored, fields)):
                row[name] = field
        return row

    def _is_preferred(self, name: str, stored: str, fields: Any) -> bool:
        """Of a row with a column under several names, the newest that is not null counts."""
        held = (one for one in self.live[name].stored if fields.get(one) is not None)
        return stored == next(held, None)

    def _decode_all(self, data: bytes) -> Decoded:
        sizes, values, found, clean, envelopes = self.reader._decode_all(data)
        if clean and not self.type:
            return Decoded(sizes, list(map(self._renamed, values)), found, True, envelopes)
        for index, (value, end) in enumerate(zip(values, accumulate(sizes), strict=True)):
            if isinstance(value, Unreadable):
                values[index] = value._replace(reason=self.reworded(value.reason))
            elif value is not NOTHING:
                values[index] = row = self._renamed(value)
                uuid = found[16 * index : 16 * index + 16] or None
                if self.type and not uuids.is_acknowledgement(uuid):
                    try:
                        values[index] = self._typed(row)
                    except PARSE_ERRORS as error:
                        frame = data[end - sizes[index] : end]
                        values[index], clean = Unreadable(str(error), frame), False
        return Decoded(sizes, values, found, clean, envelopes)


def stored_lines(record: TableRecord, data: bytes) -> bytes:
    """Checked JSON lines by today's names, as the table must store them.

    That is `data` itself, unless a line has a column whose name another column once had.
    """
    live = (column for column in record.columns if not column.dropped_at)
    moved = {column.name: column.stored for column in live if column.name != column.stored}
    if not moved or record.content_type not in (None, JSON_LINES):
        return data
    lines = data.split(b"\n")
    changed = [_stored_line(line, moved) if line.strip() else line for line in lines]
    return data if changed == lines else b"\n".join(changed)


def _stored_line(line: bytes, moved: dict[str, str]) -> bytes:
    members: Any
    try:
        members = _decode_members(line)
    except PARSE_ERRORS:
        members = loads(line, exact=True)  # It takes a bare NaN, and a byte order mark.
    if moved.keys().isdisjoint(members):
        return line
    stored = {moved.get(name, name): field for name, field in members.items()}
    # One that would lose a value is left for the table to refuse.
    return dumps(stored) if len(stored) == len(members) and repeated_key(line) is None else line
