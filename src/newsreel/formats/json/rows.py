"""JSON lines: one value a line, with an object's UUID first and its envelope next."""

import contextlib
import dataclasses
import datetime
import decimal
import functools
import io
import operator
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, repeat
from typing import Annotated, Any

import msgspec

from newsreel.formats import uuids
from newsreel.formats.digits import EXACT_INTEGERS
from newsreel.formats.envelope import (
    ABSENT,
    NO_ENVELOPE,
    Envelope,
    KeyOnly,
    from_json,
    from_object,
    from_objects,
)
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import (
    JSON_LINES,
    NOTHING,
    PARSE_ERRORS,
    Decoded,
    Framing,
    Unreadable,
    register_framing,
)
from newsreel.formats.json.doubts import watches
from newsreel.formats.json.repeats import may_repeat_keys
from newsreel.formats.json.spelling import check_keys
from newsreel.formats.json.values import (
    decode_any,
    decode_exactly,
    dumps,
    encode_finite,
    loads,
    may_hold,
)
from newsreel.formats.values import (
    INTEGER_BITS,
    NOT_FINITE,
    as_fields,
    fitter,
    is_protobuf,
)
from newsreel.model.schema import DataType, Schema
from newsreel.model.table import ENVELOPE_KEY, UUID_KEY

# In place of a UUID's key, for lines that no journal gets. They may have any member.
NOT_STORED = "\0"
ENVELOPE_NAME = dumps(ENVELOPE_KEY)

_NEWLINE, _OPENING, _CLOSING, _QUOTE = b'\n{}"'
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_key_only = msgspec.json.Decoder(
    msgspec.defstruct(
        "Line", [("envelope", KeyOnly, NO_ENVELOPE)], rename={"envelope": ENVELOPE_KEY}
    )
).decode
_NIL_TEXT = uuids.to_text(uuids.NIL)
_CHECKED_AS: dict[str, Any] = {
    "boolean": bool,
    "string": str,
    "binary": bytes,
    "date": datetime.date,
    "timestamp": Annotated[datetime.datetime, msgspec.Meta(tz=True)],
    "timestamp_ntz": Annotated[datetime.datetime, msgspec.Meta(tz=False)],
    # msgspec would round a larger integer.
    **{k: Annotated[float, msgspec.Meta(gt=-top, lt=top)] for k, top in EXACT_INTEGERS.items()},
    **{
        kind: Annotated[int, msgspec.Meta(ge=-(1 << bits - 1), le=(1 << bits - 1) - 1)]
        for kind, bits in INTEGER_BITS.items()
    },
}


@register_framing
class JsonFraming(Framing):
    content_type = JSON_LINES

    def __init__(
        self, schema: Schema | None = None, uuid_key: str = UUID_KEY, type: Any = None
    ) -> None:
        super().__init__(schema, uuid_key, type)
        self._key = dumps(uuid_key)
        self._stamp_opening = b'{%s:"' % self._key
        self._stamp = re.compile(rb'\s*\{\s*%s\s*:\s*"([0-9a-fA-F-]{36})"' % re.escape(self._key))
        self._checked = struct_of(self._row) if self.schema else None
        # Release 0.1.0 allowed a column of that name. The slow check refuses to write it.
        if ENVELOPE_KEY in (self.schema or ()):
            self._checked = None
        self._watched = watches(self._row)
        self._decimals = {name: kind for name, kind in self._row.fields if kind.holds("decimal")}
        wanted = Any if is_protobuf(type) else type or Any
        self._decode = msgspec.json.Decoder(wanted).decode
        self._skips_unknown = _is_record_class(wanted)
        # A record with a UUID is decoded before it is typed, and a float between would drop digits.
        self.exact = _holds_decimal(wanted)

    def encode(self, value: Any, uuid: bytes | None = None) -> bytes:
        if uuid is None:
            is_plain = type(value) is dict and not self.schema
            if is_plain and self.uuid_key not in value and ENVELOPE_KEY not in value:
                line = dumps(value)
                if _NEWLINE not in line:
                    return line + b"\n"
            return (self._encode_row(value) if self.schema else self._encode_any(value)) + b"\n"
        line = self.encode_object(value)
        separator = b"," if len(line) > 2 else b""
        return b'{%s:"%s"%s%s\n' % (self._key, uuids.to_text(uuid).encode(), separator, line[1:])

    def encode_object(self, value: Any) -> bytes:
        """A value that can take a UUID, without one and without its line's end."""
        line = self._encode_row(value) if self.schema else self._encode_any(value)
        if line[0] != ord("{"):
            raise RecordError(
                f"a transaction needs JSON objects to hold its UUIDs, and {line[:40]!r} is not "
                'one. Wrap the value, as in {"value": ...}.'
            )
        return line

    def _encode_row(self, value: Any) -> bytes:
        if self._checked is not None:
            try:
                fields: Any = value if value.__class__ is dict else as_fields(value)
                line = encode_finite(msgspec.convert(fields, self._checked))
            except (ValueError, TypeError, msgspec.ValidationError):
                pass  # The slow check accepts more, and words the refusal.
            else:
                for name, safe, doubt in self._watched:
                    one = fields.get(name)
                    if one.__class__ is not safe and one is not None and doubt(one):
                        break
                else:
                    return line
        return dumps(self._fit_to_write(self._without_reserved(value)))

    def _encode_any(self, value: Any) -> bytes:
        line = dumps(value)
        if type(value) is dict:
            if self.uuid_key in value or ENVELOPE_KEY in value:
                line = dumps(self._without_reserved(value))
        elif may_hold(line, self._key) or may_hold(line, ENVELOPE_NAME):
            # Raw JSON has no fields to look at.
            self.check_no_envelope(loads(line))
            line = dumps(self._without_reserved(value))
        # Only msgspec.Raw can bring a line break, and there it is white space.
        return line.replace(b"\n", b" ") if _NEWLINE in line else line

    def check_no_envelope(self, fields: Any) -> None:
        is_stored = self.uuid_key not in (NOT_STORED, ENVELOPE_KEY)
        if is_stored and isinstance(fields, Mapping) and ENVELOPE_KEY in fields:
            raise RecordError(
                f"the name {ENVELOPE_KEY!r} is kept for a record's key and headers. Rename it."
            )

    def _without_reserved(self, value: Any) -> Any:
        fields = as_fields(value)
        self.check_no_envelope(fields)
        if fields is None or self.uuid_key not in fields:
            return value
        if fields[self.uuid_key]:
            # Readers would take it for a transaction's, and might never show the record.
            raise RecordError(f"the key {self.uuid_key!r} belongs to transactions. Rename it.")
        return {name: field for name, field in fields.items() if name != self.uuid_key}

    def acknowledgement(self, uuid: bytes) -> bytes:
        return b'{%s:"%s"}\n' % (self._key, uuids.to_text(uuid).encode())

    def split(self, data: bytes) -> Sequence[int]:
        return [match.end() for match in re.finditer(b"\n", data)]

    def abridge(self, data: bytes) -> bytes:
        return b"x"

    def _seal(self, envelope: bytes) -> bytes:
        return b"%s:%s" % (ENVELOPE_NAME, envelope)

    def _enclose(self, frame: bytes, sealed: bytes) -> bytes | None:
        if frame[0] != _OPENING or self.uuid_key == ENVELOPE_KEY:
            return None
        if frame[1] == _QUOTE and frame[2] != self._key[1]:  # Most are, and it is quick to see.
            return b"{%s,%s" % (sealed, frame[1:])
        if frame.startswith(self._stamp_opening):
            at = len(self._stamp_opening) + len(_NIL_TEXT) + 1
            return b"%s,%s%s" % (frame[:at], sealed, frame[at:])
        rest = frame[1:].lstrip()
        return (b"{%s%s" if rest[0] == _CLOSING else b"{%s,%s") % (sealed, rest)

    def _bare(self, frame: bytes) -> bytes:
        if ENVELOPE_NAME not in frame or not (found := _decode_members(frame).get(ENVELOPE_KEY)):
            return frame
        from_json(text := bytes(found))
        before, _, after = frame.partition(self._seal(text))
        if after.startswith(b","):
            return before + after[1:]
        return before.removesuffix(b",") + after

    def decode(self, frame: bytes) -> tuple[Any, bytes | None]:
        return self._open(frame)[:2]

    def _open(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        if frame.isspace():
            return NOTHING, None, NO_ENVELOPE
        value = loads(frame, self.exact)
        if self._is_strict:
            check_keys(frame, value)
        if not isinstance(value, dict):
            return value, None, NO_ENVELOPE
        if self._decimals and not self.exact:
            precise = loads(frame, exact=True)
            for name in self._decimals.keys() & value.keys():
                value[name] = _with_decimals(self._decimals[name], value[name], precise[name])
        text = value.pop(self.uuid_key, None)
        uuid = None if text in (None, "") else uuids.from_text(text)
        return value, uuid, self._take_envelope(value) if ENVELOPE_KEY in value else NO_ENVELOPE

    def _take_envelope(self, row: dict[str, Any]) -> Envelope:
        """A member of that name that is no envelope was stored as data by release 0.1.0."""
        try:
            envelope = from_object(row[ENVELOPE_KEY])
        except ValueError as error:
            if self._is_strict:
                raise ValueError(
                    f"the name {ENVELOPE_KEY!r} is kept for a record's key and headers, so rename "
                    f"a field of your own. Otherwise, {error}"
                ) from None
            return NO_ENVELOPE
        del row[ENVELOPE_KEY]
        return envelope

    def _typed(self, value: Any) -> Any:
        try:
            return super()._typed(value)
        except msgspec.ValidationError as error:
            with contextlib.suppress(msgspec.ValidationError):
                return super()._typed(_with_not_finite(value))
            # Rows from before a widening spell a time as a date.
            if self._row.holds("timestamp_ntz"):
                with contextlib.suppress(msgspec.ValidationError):
                    return super()._typed(_with_not_finite(_with_midnights(self._row, value)))
            raise error from None

    def uuid_of(self, frame: bytes) -> bytes | None:
        match = self._stamp.match(frame)
        with contextlib.suppress(ValueError):
            return uuids.from_text(match[1].decode()) if match else None
        return None

    def _unfinished(self, tail: bytes) -> str:
        return "" if tail.isspace() else "its line does not end with a newline"

    def _decode_all(self, data: bytes) -> Decoded:
        if self._is_strict and may_repeat_keys(b"[%s]" % b",".join(_lines(data)[0])):
            return super()._decode_all(data)
        with contextlib.suppress(TypeError, ArithmeticError, *PARSE_ERRORS):
            if not (self.type or self._decimals):
                return self._decode_plain(data)
            if self.type and not is_protobuf(self.type):
                return self._decode_typed(data)
        return super()._decode_all(data)

    def _decode_plain(self, data: bytes) -> Decoded:
        """Every loop here runs in C. Raises at anything unusual."""
        lines, sizes = _lines(data)
        values = list(map(decode_exactly if self.exact else decode_any, lines))
        found, envelopes = b"", list[Any]()
        if _any_has(values, self.uuid_key, data):
            texts = list(map(dict.pop, values, repeat(self.uuid_key), repeat(_NIL_TEXT)))
            found = uuids.from_texts(texts)
        if _any_has(values, ENVELOPE_KEY, data):
            members = list(map(dict.pop, values, repeat(ENVELOPE_KEY), repeat(ABSENT)))
            envelopes = from_objects(members)
        return Decoded(sizes, values, found, True, envelopes)

    def _decode_typed(self, data: bytes) -> Decoded:
        if not may_hold(data, self._key):
            lines, sizes = _lines(data)
            if not may_hold(data, ENVELOPE_NAME):
                return Decoded(sizes, list(map(self._decode, lines)), b"", True)
            if self._skips_unknown:
                with contextlib.suppress(msgspec.ValidationError):
                    keys = list(map(operator.attrgetter("envelope"), map(_decode_key_only, lines)))
                    return Decoded(sizes, list(map(self._decode, lines)), b"", True, keys)
        if self._decimals:
            return super()._decode_all(data)
        sizes, values, found, _, envelopes = self._decode_plain(data)
        for index, value in enumerate(values):
            if value or not uuids.is_acknowledgement(found[16 * index : 16 * index + 16] or None):
                values[index] = self._typed(value)
        return Decoded(sizes, values, found, True, envelopes)


def _any_has(values: list[Any], key: str, data: bytes) -> bool:
    try:
        return any(map(dict.__contains__, values, repeat(key)))
    except TypeError:
        return may_hold(data, dumps(key))


def _is_record_class(kind: Any) -> bool:
    """Whether it names the members that it reads, and an envelope is none of them."""
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return ENVELOPE_KEY not in kind.__struct_encode_fields__
    return dataclasses.is_dataclass(kind) and ENVELOPE_KEY not in kind.__dataclass_fields__


def mark_misfits(row: DataType, values: list[Any], sizes: list[int], data: bytes) -> bool:
    """Put an Unreadable in the place of each value that does not fit. Whether there was one."""
    if (checked := _list_of(row)) is not None:
        with contextlib.suppress(TypeError, *PARSE_ERRORS):
            msgspec.convert(values, checked)
            return False
    fit, found = fitter(row, writing=False), False
    for index, (value, end) in enumerate(zip(values, accumulate(sizes), strict=True)):
        try:
            if value is not NOTHING and type(value) is not Unreadable:
                fit(value)
        except RecordError as error:
            values[index], found = Unreadable(str(error), data[end - sizes[index] : end]), True
    return found


@functools.lru_cache(maxsize=256)
def _list_of(row: DataType) -> Any:
    checked = struct_of(row)
    return checked and list[checked]  # type: ignore[valid-type]


def _lines(data: bytes) -> tuple[list[bytes], list[int]]:
    lines = io.BytesIO(data).readlines()
    if lines and not lines[-1].endswith(b"\n"):
        lines.pop()
    return lines, list(map(len, lines))


def _holds_decimal(type: Any) -> bool:
    with contextlib.suppress(TypeError):
        return b'"format":"decimal"' in msgspec.json.encode(msgspec.json.schema(type))
    return False


def _with_not_finite(value: Any) -> Any:
    """`value`, with floats for the words that JSON spells them by."""
    if isinstance(value, dict):
        return {name: _with_not_finite(field) for name, field in value.items()}
    if isinstance(value, list):
        return list(map(_with_not_finite, value))
    return float(value) if isinstance(value, str) and value in NOT_FINITE else value


def struct_of(row: DataType) -> Any:
    """A msgspec type that checks a row in C, or None if some column is beyond it."""
    if row.holds("json", "decimal"):
        return None
    try:
        return _checked_as(row)
    except ValueError:
        return None  # msgspec refuses field names that JSON must escape.


def _checked_as(kind: DataType) -> Any:
    if kind.kind == "struct":
        return msgspec.defstruct(
            "Row",
            [
                (f"f{index}", _checked_as(field) | None, msgspec.UNSET)
                for index, (_, field) in enumerate(kind.fields)
            ],
            rename={f"f{index}": name for index, (name, _) in enumerate(kind.fields)},
            forbid_unknown_fields=True,
            gc=False,
        )
    if kind.element:
        item = _checked_as(kind.element) | None
        return list[item] if kind.kind == "array" else dict[str, item]  # type: ignore[valid-type]
    return _CHECKED_AS[kind.kind]


def _with_decimals(kind: DataType, value: Any, precise: Any) -> Any:
    """`value`, with the numbers that are decimals taken from `precise`."""
    if kind.kind == "decimal" and type(value) in (int, float):
        return decimal.Decimal(precise)
    if kind.kind == "array" and isinstance(value, list):
        return [_with_decimals(kind.item, *pair) for pair in zip(value, precise, strict=True)]
    if kind.kind in ("map", "struct") and isinstance(value, dict):
        for name, field in kind.fields or zip(value, repeat(kind.item)):
            if name in value:
                value[name] = _with_decimals(field, value[name], precise[name])
    return value


def _with_midnights(kind: DataType, value: Any) -> Any:
    if kind.kind == "timestamp_ntz" and isinstance(value, str) and len(value) == len("2024-01-31"):
        return value + "T00:00:00"
    if kind.kind == "array" and isinstance(value, list):
        return [_with_midnights(kind.item, item) for item in value]
    if kind.kind in ("map", "struct") and isinstance(value, dict):
        fields, other = dict(kind.fields), kind.element or DataType("json")
        return {name: _with_midnights(fields.get(name, other), one) for name, one in value.items()}
    return value
