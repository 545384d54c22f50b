"""Avro: each frame is a block of an object container file, holding one record.

A journal has no beginning that every file shares, so it cannot hold the container's header.
`header()` followed by any of the journal's files is a container that stock tools read.

A record's first field is a union of null, its UUID, and a pair of its UUID and envelope. That is
the one place that stays the same as columns are added.
"""

import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import fastavro

from newsreel.formats import uuids
from newsreel.formats.digits import stored_float
from newsreel.formats.envelope import NO_ENVELOPE, Envelope, from_json
from newsreel.formats.framing import AVRO, MAX_RECORD_BYTES, Framing, register_framing
from newsreel.formats.json.values import loads, nested_to_text
from newsreel.formats.varints import read_varint, varint
from newsreel.model.errors import InvalidInputError
from newsreel.model.formats import AVRO_FRAME
from newsreel.model.schema import DataType, Schema
from newsreel.model.table import UUID_KEY

_NAME = b"\xc3newsreel-avro"
# The version is spelled in two bytes, so that one damaged byte cannot pass for a later one.
SYNC = _NAME + bytes([AVRO_FRAME.version - 1, AVRO_FRAME.version])
ONE_RECORD = NOT_NULL = b"\x02"
NULL = b"\x00"
ENVELOPED = b"\x04"
_PAIR = {
    "type": "record",
    "name": "Envelope",
    "fields": [{"name": "uuid", "type": "Uuid"}, {"name": "envelope", "type": "string"}],
}

_SCALARS: dict[str, Any] = {
    "bigint": "long",
    "binary": "bytes",
    "json": "string",
    "date": {"type": "int", "logicalType": "date"},
    "timestamp": {"type": "long", "logicalType": "timestamp-micros"},
    "timestamp_ntz": {"type": "long", "logicalType": "local-timestamp-micros"},
}
_AVRO_ERRORS = (EOFError, IndexError, ArithmeticError, TypeError, MemoryError)


@register_framing
class AvroFraming(Framing):
    content_type = AVRO

    def __init__(
        self, schema: Schema | None = None, uuid_key: str = UUID_KEY, type: Any = None
    ) -> None:
        super().__init__(schema, uuid_key, type)
        self._holds_json, self._holds_floats = self._row.holds("json"), self._row.holds("float")
        if self.schema is None:
            raise InvalidInputError(
                "Avro records mean nothing without a schema. Add one to the spec."
            )

    def avro_schema(self) -> dict[str, Any]:
        """The records' schema: the UUID, then the columns, with names that Avro allows."""
        stamp = (self.uuid_key, DataType("uuid"))
        record: dict[str, Any] = _avro_type(
            DataType("struct", fields=(stamp, *self._row.fields)), itertools.count(), _legal_names
        )
        record["fields"][0]["type"].append(_PAIR)
        return record

    def header(self) -> bytes:
        header = io.BytesIO()
        fastavro.writer(header, self.avro_schema(), [], sync_marker=SYNC)
        return header.getvalue()

    @functools.cached_property
    def _columns(self) -> Any:
        return fastavro.parse_schema(_avro_type(self._row, itertools.count(), list))

    def encode(self, value: Any, uuid: bytes | None = None) -> bytes:
        record = io.BytesIO()
        record.write(NULL if uuid is None else NOT_NULL + uuid)
        row = self._fit_to_write(value)
        if self._holds_json:
            row = _mapped(self._row, row, "json", nested_to_text)
        fastavro.schemaless_writer(record, self._columns, row)
        return _block(record.getvalue())

    def acknowledgement(self, uuid: bytes) -> bytes:
        return _block(NOT_NULL + uuid + NULL * len(self._row.fields))

    def split(self, data: bytes) -> Sequence[int]:
        """Bytes that are no block make one bad frame, up to the end of the next sync marker."""
        ends = [0]
        while True:
            begin = ends[-1]
            marker = _record_span(data, begin)[1]
            if marker + len(SYNC) > len(data):
                return ends[1:]
            if marker < 0 or not data.startswith(SYNC, marker):
                marker = data.find(_NAME, begin, len(data) - 2)
            if marker < 0:
                return ends[1:]
            ends.append(marker + len(SYNC))

    def abridge(self, data: bytes) -> bytes:
        """Block or not, it ends with a sync marker, which its last bytes may begin."""
        return NULL + data[1 - len(SYNC) :]

    def _seal(self, envelope: bytes) -> bytes:
        return varint(len(envelope) << 1) + envelope

    def _enclose(self, frame: bytes, sealed: bytes) -> bytes:
        begin, end = read_varint(frame, 1)[1], len(frame) - len(SYNC)
        uuid = frame[begin + 1 : begin + 17] if frame[begin] else b""
        columns = frame[begin + 1 + len(uuid) : end]
        return _block(b"".join((ENVELOPED, uuid or uuids.NIL, sealed, columns)))

    def decode(self, frame: bytes) -> tuple[Any, bytes | None]:
        return self._open(frame)[:2]

    def _open(self, frame: bytes) -> tuple[Any, bytes | None, Envelope]:
        begin, end = _record_span(frame, 0)
        uuid = self.uuid_of(frame)
        if frame[end:] == SYNC and frame.startswith(ENVELOPED, begin, end):
            envelope, columns = _taken_apart(frame[begin:end])
            return self._decode_columns(columns), uuid, envelope
        if frame[end:] != SYNC or begin == end or (uuid is None and frame[begin]):
            if frame[-len(SYNC) : -2] == _NAME and frame[-2] + 1 == frame[-1]:
                AVRO_FRAME.check(frame[-1], "a record")
            raise ValueError(
                f"{len(frame)} bytes lie here that are not an Avro block of one record"
            )
        return self._decode_columns(frame[begin + (17 if uuid else 1) : end]), uuid, NO_ENVELOPE

    def _bare(self, frame: bytes) -> bytes:
        begin, end = _record_span(frame, 0)
        if frame[end:] != SYNC or not frame.startswith(ENVELOPED, begin, end):
            return frame
        uuid = self.uuid_of(frame)
        return _block((NOT_NULL + uuid if uuid else NULL) + _taken_apart(frame[begin:end])[1])

    def _decode_columns(self, data: bytes) -> Any:
        # A row from before columns were added is short, and the padding reads as their nulls.
        source = io.BytesIO(data + NULL * len(self._row.fields))
        try:
            row: Any = fastavro.schemaless_reader(source, self._columns, None)
        except _AVRO_ERRORS as error:
            raise ValueError(f"it is not a record of this schema ({error!r:.80})") from None
        padded = source.tell() - len(data)
        if padded > 0 and any(value is not None for value in list(row.values())[-padded:]):
            raise ValueError("it ends in the middle of a value")
        if padded < 0 and self._is_strict:
            raise ValueError("it has more fields than the schema has columns")
        if self._holds_json:
            row = _mapped(self._row, row, "json", lambda text: loads(text, self.exact))
        if self._holds_floats:
            row = _mapped(self._row, row, "float", stored_float)
        return {name: fit(row[name]) for name, fit in self._fit_to_read.items()}

    def uuid_of(self, frame: bytes) -> bytes | None:
        begin, end = _record_span(frame, 0)
        branch, uuid = frame[begin : begin + 1], frame[begin + 1 : begin + 17]
        stamped = branch == NOT_NULL or (branch == ENVELOPED and uuid != uuids.NIL)
        return uuid if stamped and begin + 17 <= min(end, len(frame)) else None


def _taken_apart(record: bytes) -> tuple[Envelope, bytes]:
    """Of a record that begins with a pair, the envelope and the columns."""
    size, at = read_varint(record, 17)
    if size & 1 or (stop := at + (size >> 1)) > len(record):
        raise ValueError("it ends in the middle of its key and headers")
    return from_json(record[at:stop]), record[stop:]


def _block(record: bytes) -> bytes:
    return b"".join((ONE_RECORD, varint(len(record) << 1), record, SYNC))


def _record_span(data: bytes, begin: int) -> tuple[int, int]:
    """Where the record of the block at `begin` lies, by its size; negative if it has none."""
    size = 0
    if data.startswith(ONE_RECORD, begin):
        for count, byte in enumerate(data[begin + 1 : begin + 5]):
            size |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                if size & 1 or size >> 1 > MAX_RECORD_BYTES:
                    break
                return begin + count + 2, begin + count + 2 + (size >> 1)
    return -1, -1


def _avro_type(
    kind: DataType, numbers: Iterator[int], rename: Callable[[list[str]], list[str]]
) -> Any:
    match kind.kind:
        case "struct":
            name, names = f"Record{next(numbers)}", rename([name for name, _ in kind.fields])
            types = [["null", _avro_type(field, numbers, rename)] for _, field in kind.fields]
            pairs = zip(names, types, strict=True)
            fields = [{"name": n, "type": union, "default": None} for n, union in pairs]
            return {"type": "record", "name": name, "fields": fields}
        case "array" | "map":
            inner = ["null", _avro_type(kind.item, numbers, rename)]
            return {"type": kind.kind, "items" if kind.kind == "array" else "values": inner}
        case "decimal":
            digits = {"precision": kind.precision, "scale": kind.scale}
            return {"type": "bytes", "logicalType": "decimal", **digits}
        case "uuid":
            return {"type": "fixed", "name": "Uuid", "size": 16}
    return _SCALARS.get(kind.kind, kind.kind)


def _legal_names(names: list[str]) -> list[str]:
    legal: list[str] = []
    for name in names:
        name = re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)
        while name in legal:
            name += "_"
        legal.append(name)
    return legal


def _mapped(kind: DataType, value: Any, leaf: str, convert: Callable[[Any], Any]) -> Any:
    """`value` with `convert` applied to each part that is of the type `leaf`."""
    if value is None or not kind.holds(leaf):
        return value
    if kind.kind == leaf:
        return convert(value)
    if kind.kind == "array":
        return [_mapped(kind.item, item, leaf, convert) for item in value]
    fields = dict(kind.fields)
    return {n: _mapped(kind.element or fields[n], one, leaf, convert) for n, one in value.items()}
