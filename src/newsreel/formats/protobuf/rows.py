"""Gazette's fixed Protobuf frames: a magic word, a length, and a message with the UUID first.

An envelope comes next, in the field with the highest number that there is.
"""

import datetime
import functools
import struct
from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, unknown_fields
from google.protobuf.message import DecodeError

from newsreel.formats import uuids
from newsreel.formats.digits import stored_float
from newsreel.formats.envelope import NO_ENVELOPE, Envelope, from_json
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import MAX_RECORD_BYTES, PROTOBUF, Framing, register_framing
from newsreel.formats.json.values import nested_from_text, nested_to_text
from newsreel.formats.values import NESTED, is_protobuf
from newsreel.formats.varints import read_varint, varint
from newsreel.model.schema import DataType

MAGIC = b"\x66\x33\x93\x36"
UUID_TAG = b"\x0a\x10"
ENVELOPE_FIELD = (1 << 29) - 1
ENVELOPE_TAG = varint(ENVELOPE_FIELD << 3 | 2)
HEADER = struct.Struct("<4sI")
FIRST_COLUMN = 2

_Field = descriptor_pb2.FieldDescriptorProto
# Every other type is a string: a decimal's digits, or a nested value's JSON.
_WIRE_TYPES = {
    "boolean": _Field.TYPE_BOOL,
    "int": _Field.TYPE_INT64,
    "bigint": _Field.TYPE_INT64,
    "float": _Field.TYPE_FLOAT,
    "double": _Field.TYPE_DOUBLE,
    "binary": _Field.TYPE_BYTES,
    "date": _Field.TYPE_INT64,
    "timestamp": _Field.TYPE_INT64,
    "timestamp_ntz": _Field.TYPE_INT64,
}
_MICROSECOND = datetime.timedelta(microseconds=1)
_EPOCHS: dict[str, tuple[Any, datetime.timedelta]] = {
    "date": (datetime.date(1970, 1, 1), datetime.timedelta(days=1)),
    "timestamp": (datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), _MICROSECOND),
    "timestamp_ntz": (datetime.datetime(1970, 1, 1), _MICROSECOND),
}


@register_framing
class ProtobufFraming(Framing):
    """With a schema, its columns are fields 2, 3 and so on. Without, values are the user's own
    messages, or their bytes."""

    content_type = PROTOBUF

    def encode(self, value: Any, uuid: bytes | None = None) -> bytes:
        payload = self._encode_row(value) if self.schema else _serialise(value, uuid is not None)
        if uuid is not None:
            payload = UUID_TAG + uuid + payload
        return HEADER.pack(MAGIC, len(payload)) + payload

    def _encode_row(self, value: Any) -> bytes:
        row = self._fit_to_write(value)
        fields = {
            field: _to_wire(kind, row[name])
            for field, (name, kind) in zip(self._field_names, self._row.fields, strict=True)
            if row.get(name) is not None
        }
        return bytes(self._row_class(**fields).SerializeToString())

    def acknowledgement(self, uuid: bytes) -> bytes:
        return HEADER.pack(MAGIC, 18) + UUID_TAG + uuid

    def split(self, data: bytes) -> Sequence[int]:
        """Bytes that are no frame make one bad frame, up to the next magic word."""
        ends, end = [], 0
        while end + HEADER.size <= len(data):
            magic, size = HEADER.unpack_from(data, end)
            framed = magic == MAGIC and size <= MAX_RECORD_BYTES
            end = end + HEADER.size + size if framed else data.find(MAGIC, end + 1)
            if not 0 < end <= len(data):
                break
            ends.append(end)
        return ends

    def abridge(self, data: bytes) -> bytes:
        magic, size = HEADER.unpack_from(data)
        if magic == MAGIC and size <= MAX_RECORD_BYTES:
            return HEADER.pack(MAGIC, HEADER.size + size - len(data))
        # It is no frame, and its last bytes may begin the next magic word.
        return bytes(HEADER.size) + data[1 - len(MAGIC) :]

    def _seal(self, envelope: bytes) -> bytes:
        return ENVELOPE_TAG + varint(len(envelope)) + envelope

    def _enclose(self, frame: bytes, sealed: bytes) -> bytes:
        at = HEADER.size + (18 if self.uuid_of(frame) else 0)
        header = HEADER.pack(MAGIC, len(frame) - HEADER.size + len(sealed))
        return b"".join((header, frame[HEADER.size : at], sealed, frame[at:]))

    def decode(self, frame: bytes) -> tuple[Any, bytes | None]:
        return self._open(frame)[:2]

    def _open(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        if frame[: HEADER.size] != HEADER.pack(MAGIC, max(0, len(frame) - HEADER.size)):
            raise ValueError(f"{len(frame)} bytes lie here that are not a Protobuf frame")
        uuid = self.uuid_of(frame)
        payload = frame[HEADER.size + (18 if uuid else 0) :]
        envelope = NO_ENVELOPE
        if payload.startswith(ENVELOPE_TAG):
            try:
                envelope, payload = _taken_apart(payload)
            except ValueError:
                if self._is_strict:
                    raise
        return self._decode_row(payload) if self.schema else payload, uuid, envelope

    def _bare(self, frame: bytes) -> bytes:
        at = HEADER.size + (18 if self.uuid_of(frame) else 0)
        if not (frame.startswith(MAGIC) and frame.startswith(ENVELOPE_TAG, at)):
            return frame
        payload = frame[HEADER.size : at] + _taken_apart(frame[at:])[1]
        return HEADER.pack(MAGIC, len(payload)) + payload

    def _decode_row(self, payload: bytes) -> dict[str, Any]:
        message = _parse(self._row_class, payload)
        columns = dict(enumerate(self._row.fields, FIRST_COLUMN))
        row: dict[str, Any] = dict.fromkeys(self.schema or ())
        known = message.ListFields()
        for field, value in known:
            name, kind = columns[field.number]
            row[name] = self._fit_to_read[name](_from_wire(name, kind, value, self.exact))
        unknown: Any = unknown_fields.UnknownFieldSet(message)
        for field in unknown:
            # Later numbers are columns that were added since this reader began.
            if field.field_number in columns:
                name, kind = columns[field.field_number]
                raise ValueError(
                    f"field {field.field_number} does not hold {kind}, as {name!r} must"
                )
            if self._is_strict:
                raise ValueError(f"the schema has no column for its field {field.field_number}")
            if not known:
                raise ValueError("it has none of the schema's fields")
        return row

    def uuid_of(self, frame: bytes) -> bytes | None:
        stamped = frame.startswith(MAGIC) and _starts_with_stamp(frame[HEADER.size : 26])
        return frame[10:26] if stamped else None

    def _typed(self, value: Any) -> Any:
        if is_protobuf(self.type) and not self.schema:
            return _parse(self.type, value)
        return super()._typed(value)

    @functools.cached_property
    def _field_names(self) -> list[str]:
        return [field.name for field in self._row_class.DESCRIPTOR.fields]

    @functools.cached_property
    def _row_class(self) -> Any:
        file = descriptor_pb2.FileDescriptorProto(name="row.proto", syntax="proto2")
        message = file.message_type.add(name="Row")
        for number, (_, kind) in enumerate(self._row.fields, FIRST_COLUMN):
            wire_type = _WIRE_TYPES.get(kind.kind, _Field.TYPE_STRING)
            message.field.add(
                name=f"f{number}", number=number, type=wire_type, label=_Field.LABEL_OPTIONAL
            )
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        return message_factory.GetMessageClass(pool.FindMessageTypeByName("Row"))


def _taken_apart(payload: bytes) -> tuple[Envelope, bytes]:
    size, begin = read_varint(payload, len(ENVELOPE_TAG))
    if begin + size > len(payload):
        raise ValueError("it ends in the middle of its key and headers")
    return from_json(payload[begin : begin + size]), payload[begin + size :]


def _starts_with_stamp(payload: bytes) -> bool:
    return payload.startswith(UUID_TAG) and uuids.is_stamp(payload[2:18])


def _serialise(value: Any, stamped: bool) -> bytes:
    if not (is_protobuf(value) or isinstance(value, bytes)):
        raise RecordError(
            f"Protobuf without a schema takes Protobuf messages, not a {type(value).__name__}. "
            "Pass one, or add a schema to the journal's spec."
        )
    payload: bytes = value if isinstance(value, bytes) else value.SerializeToString()
    first = None if isinstance(value, bytes) else value.DESCRIPTOR.fields_by_number.get(1)
    # Gazette's reader would put the UUID in field 1, whatever that is for.
    if _starts_with_stamp(payload) or (stamped and first and first.name != "uuid"):
        raise RecordError(
            "field 1 belongs to transactions. Declare it as `bytes uuid = 1` and leave it empty."
        )
    if payload.startswith(ENVELOPE_TAG):
        raise RecordError(
            f"field {ENVELOPE_FIELD} is kept for a record's key and headers. Use another number."
        )
    return payload


def _parse(message_class: Any, payload: bytes) -> Any:
    try:
        return message_class.FromString(payload)
    except DecodeError as error:
        raise ValueError(str(error)) from None


def _to_wire(kind: DataType, value: Any) -> Any:
    if kind.kind in _EPOCHS:
        epoch, step = _EPOCHS[kind.kind]
        return (value - epoch) // step
    if kind.kind in NESTED:
        return nested_to_text(value)
    return str(value) if kind.kind == "decimal" else value


def _from_wire(name: str, kind: DataType, value: Any, exact: bool) -> Any:
    if kind.kind in _EPOCHS:
        epoch, step = _EPOCHS[kind.kind]
        try:
            return epoch + step * value
        except OverflowError:
            raise ValueError(f"column {name!r} is outside the years 1 to 9999") from None
    if kind.kind == "float":
        return stored_float(value)
    return nested_from_text(kind, value, exact) if kind.kind in NESTED else value
