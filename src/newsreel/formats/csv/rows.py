"""CSV as Gazette writes it: RFC 4180 quoting, no header, and any UUID as the first field.

An envelope is one more field at the end.
"""

import base64
import contextlib
import decimal
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from newsreel.formats import uuids
from newsreel.formats.envelope import NO_ENVELOPE, Envelope, from_json
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import CSV, NOTHING, Framing, register_framing
from newsreel.formats.json.values import nested_from_text, nested_to_text
from newsreel.formats.values import NESTED, as_fields, is_protobuf
from newsreel.model.schema import DataType

# Fields that could pass for a UUID, a byte order mark or Postgres's end of data are quoted too.
NEEDS_QUOTES = '[",\r\n]|^[ \t\ufeff]|^\\\\\\.$|^[0-9a-fA-F]{8}-[0-9a-fA-F-]{27}$'
_needs_quotes = re.compile(NEEDS_QUOTES).search
# Writers quote any text that begins with a space, so no value can pass for this.
ENVELOPE_MARK = b", _newsreel:"
_ENVELOPE = re.compile(rb'%s([^",\r\n]*)\r?\n' % ENVELOPE_MARK)
_ANY_FIELD = rb'(?:"(?:[^"]++|"")*+"[^,\n]*+|[^,\n"][^,\n]*+|)'
_ROW = re.compile(rb"%s(?:,%s)*+\n" % (_ANY_FIELD, _ANY_FIELD))
_WHOLE_FIELDS = re.compile(rb"(?:%s,)*+" % _ANY_FIELD)
_QUOTED_SO_FAR = re.compile(rb'"(?:[^"]++|"")*+("?)')
_FIELD = re.compile(r'(?:"((?:[^"]++|"")*+)")?([^,]*+),')
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.ASCII | re.I)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


@register_framing
class CsvFraming(Framing):
    """With a schema, values are dicts and a bare empty field is null. Without, lists of text."""

    content_type = CSV
    _width = 0

    def encode(self, value: Any, uuid: bytes | None = None) -> bytes:
        if self.schema:
            row = self._fit_to_write(value)
            fields = [_field(row.get(name), kind.kind in NESTED) for name, kind in self._row.fields]
        else:
            fields = ["" if item == "" else _field(item, False) for item in _items(value)]
            self._width = len(fields)
        if uuid is not None:
            fields.insert(0, uuids.to_text(uuid))
        # A lone empty field would be a blank line, which readers skip.
        line = ",".join(fields) or ("," if self.schema else '""')
        try:
            return line.encode() + b"\n"
        except UnicodeEncodeError as error:
            raise RecordError(f"the record is not valid text: {error}.") from None

    def acknowledgement(self, uuid: bytes) -> bytes:
        padding = "," * (len(self._row.fields) or self._width)
        return f"{uuids.to_text(uuid)}{padding}\n".encode()

    def split(self, data: bytes) -> Sequence[int]:
        if b'"' not in data:
            return [match.end() for match in re.finditer(b"\n", data)]
        ends = [0]
        while match := _ROW.match(data, ends[-1]):
            ends.append(match.end())
        return ends[1:]

    def abridge(self, data: bytes) -> bytes:
        """All that matters is whether its last field has begun, and is within quotes."""
        whole = _WHOLE_FIELDS.match(data)
        begin = whole.end() if whole else 0
        if quoted := _QUOTED_SO_FAR.fullmatch(data, begin):
            return b'"x' + quoted[1]
        return b"x" if begin < len(data) else b"x,"

    def _seal(self, envelope: bytes) -> bytes:
        return b"%s%s\n" % (ENVELOPE_MARK, base64.b64encode(envelope))

    def _enclose(self, frame: bytes, sealed: bytes) -> bytes:
        # The envelope's own comma keeps a lone null from being a blank line.
        return sealed if frame == b",\n" and len(self._row.fields) == 1 else frame[:-1] + sealed

    def decode(self, frame: bytes) -> tuple[Any, bytes | None]:
        return self._open(frame)[:2]

    def _open(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        envelope = NO_ENVELOPE
        if frame.rfind(ENVELOPE_MARK) >= 0:
            try:
                frame, envelope = self._taken_apart(frame)
            except ValueError as error:
                if self._is_strict:
                    raise ValueError(
                        "its last field is marked as a key and headers, so quote a value of your "
                        f"own. Otherwise, {error}"
                    ) from None
        return *self._decode_row(frame), envelope

    def _bare(self, frame: bytes) -> bytes:
        return self._taken_apart(frame)[0]

    def _taken_apart(self, frame: bytes) -> tuple[bytes, Envelope]:
        if not (match := _ENVELOPE.fullmatch(frame, max(0, frame.rfind(ENVELOPE_MARK)))):
            return frame, NO_ENVELOPE
        row = frame[: match.start()] or (b"," if self.schema else b'""')
        return row + b"\n", from_json(base64.b64decode(match[1], validate=True))

    def _decode_row(self, frame: bytes) -> tuple[Any, bytes | None]:
        line = frame.decode().removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
        if not line:
            return NOTHING, None
        fields, uuid = _fields(line), self.uuid_of(frame)
        if uuid is not None:
            del fields[0]
        if not self.schema:
            return [field or "" for field in fields], uuid
        columns = self._row.fields
        if any(field is not None for field in fields[len(columns) :]):
            raise ValueError(f"it has {len(fields)} fields, and the schema {len(columns)} columns")
        fields += [None] * (len(columns) - len(fields))
        pairs = zip(columns, fields, strict=False)
        return {name: self._value(name, kind, text) for (name, kind), text in pairs}, uuid

    def _value(self, name: str, kind: DataType, text: str | None) -> Any:
        if text is None or kind.kind == "string":
            return text
        if not text and kind.kind != "binary":
            return None
        if kind.kind in NESTED:
            return self._fit_to_read[name](nested_from_text(kind, text, self.exact))
        return self._fit_to_read[name](_scalar(kind.kind, text))

    def uuid_of(self, frame: bytes) -> bytes | None:
        if frame[8:9] == b"-" and frame[36:37] in b",\r\n":
            with contextlib.suppress(ValueError):
                uuid = uuids.from_text(frame[:36].decode())
                return uuid if uuids.is_stamp(uuid) else None
        return None

    def _typed(self, value: Any) -> Any:
        if self.schema or is_protobuf(self.type):
            return super()._typed(value)
        with contextlib.suppress(TypeError):
            kind: Any = msgspec.inspect.type_info(self.type)
            if hasattr(kind, "fields") and not getattr(kind, "array_like", False):
                names = [field.encode_name for field in kind.fields]
                optional = {f.encode_name for f in kind.fields if hasattr(f.type, "includes_none")}
                pairs = zip(names, value, strict=True)
                value = {name: (text or None) if name in optional else text for name, text in pairs}
        return msgspec.convert(value, self.type, strict=False)

    def _unfinished(self, tail: bytes) -> str:
        return super()._unfinished(tail) and "it lacks a closing quote or a final newline"


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple) and value:
        return value
    if not isinstance(value, dict) and (fields := as_fields(value)):
        return list(fields.values())
    raise RecordError(
        "CSV without a schema takes a list, a tuple or a typed message, because nothing else "
        "gives the columns an order. Pass one, or add a schema to the journal's spec."
    )


def _field(value: Any, nested: bool) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    text = value if isinstance(value, str) and not nested else nested_to_text(value)
    if text[:1] == '"' and not (nested or isinstance(value, str)):
        text = text[1:-1]  # A date, bytes or NaN, as JSON spells it.
    return '"' + text.replace('"', '""') + '"' if not text or _needs_quotes(text) else text


def field_count(frame: bytes) -> int:
    """With any UUID, and without any envelope."""
    return len(_fields(frame.decode(errors="replace"))) - has_envelope(frame)


def has_envelope(frame: bytes) -> bool:
    return _ENVELOPE.fullmatch(frame, max(0, frame.rfind(ENVELOPE_MARK))) is not None


def _fields(line: str) -> list[str | None]:
    if '"' not in line:
        return [field or None for field in line.split(",")]
    return [
        (match[2] or None) if match[1] is None else match[1].replace('""', '"') + match[2]
        for match in _FIELD.finditer(line + ",")
    ]


def _scalar(kind: str, text: str) -> Any:
    """The value that JSON would hold for this text."""
    if kind == "boolean":
        return _BOOLEANS.get(text.lower(), text)
    if kind in ("int", "bigint") and text.isdigit() and text.isascii():
        return int(text)
    if kind in ("int", "bigint", "float", "double") and _NUMBER.fullmatch(text):
        with contextlib.suppress(ArithmeticError):
            return decimal.Decimal(text)
    return text
