"""Reads Parquet and Avro, whose columns come with their types."""

import contextlib
import functools
import itertools
import re
import struct
import uuid
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import list_parts
from newsreel.formats.arrow.codec import arrow_type, from_arrow_schema
from newsreel.formats.arrow.nested import parts_of, with_parts
from newsreel.formats.arrow.repeats import repeated_keys
from newsreel.formats.arrow.types import FOLDER_KEYS_METADATA, conform
from newsreel.formats.json.columns_out import json_text
from newsreel.formats.json.inference import JSON, MAX_COLUMNS, MAX_STRUCT_DEPTH
from newsreel.formats.json.repeats import repeated_key
from newsreel.formats.json.values import dumps
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read import json_scanner
from newsreel.ingest.read.blocks import BLOCK_BYTES, BLOCK_CELLS, Fault, RawRows, repeat_reason
from newsreel.ingest.read.content import Content
from newsreel.ingest.read.limits import (
    MAX_RECORD_BYTES,
    RECORD_TOO_LONG,
    too_large,
    unpacked_limit,
)
from newsreel.ingest.read.pandas_metadata import RangeIndex, check_not_periods, named_range_index
from newsreel.ingest.report import FileReport, RefusedFileError, refusal
from newsreel.ingest.types import nanoseconds
from newsreel.ingest.types.rounding import with_times_as_text
from newsreel.ingest.types.spellings import each_or_null, only
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import MAX_PRECISION, DataType, parse_type

# Columns as they are spelled, and with every digit; and by row, repeated keys that they lack.
_Batch: TypeAlias = tuple[list[pa.Array], list[pa.Array], dict[int, str]]
_Opened: TypeAlias = tuple[list[tuple[str, DataType]], list[DataType], Iterator[_Batch]]

_AVRO_ROWS = 8192
_AVRO_TYPES = {
    **{name: name for name in ("boolean", "int", "float", "double", "string", "date")},
    **dict.fromkeys(("enum", "null", "uuid", "time-millis", "time-micros"), "string"),
    **dict.fromkeys(("bytes", "fixed"), "binary"),
    **dict.fromkeys(("timestamp-millis", "timestamp-micros"), "timestamp"),
    **dict.fromkeys(("local-timestamp-millis", "local-timestamp-micros"), "timestamp_ntz"),
    "long": "bigint",
}
_WITH_NANOS = _AVRO_TYPES | {
    "timestamp-nanos": "timestamp",
    "local-timestamp-nanos": "timestamp_ntz",
}
_DAMAGE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, ArithmeticError, MemoryError),
    *(RecursionError, struct.error, zlib.error, pa.ArrowException),
)


class TypedReader:
    """Columns are named by position. `fields` has their names and the types that spell a row.

    Digests are made of that spelling, so it never changes: it has Avro's nanoseconds as integers,
    and INT96 cut to microseconds. Blocks have every digit, and `kinds` has their columns' types.
    """

    def __init__(
        self, content: Content, format_name: str, options: IngestOptions, report: FileReport
    ) -> None:
        self._report = report
        self._last_counts = options.repeated_keys == "last"
        # A column that the file has only in its metadata. It follows those of `fields`.
        self.index: RangeIndex | None = None
        self._content = content
        self._format = format_name
        self._limit = unpacked_limit(content.size, options.max_size)
        self.position = 0
        # The keys of an export's folders, which only label what its columns hold.
        self.label_keys: list[str] = []
        content.file.seek(0)
        with self._reading():
            opener = self._open_parquet if format_name == "parquet" else self._open_avro
            self.fields, self.kinds, self._batches = opener()
        if len(self.fields) > MAX_COLUMNS:
            raise refusal(content.name, f"it has more than the limit of {MAX_COLUMNS:,} columns.")

    def __iter__(self) -> Iterator[RawRows]:
        row = unpacked = 0
        with self._reading():
            for spelled, columns, repeats in self._batches:
                texts = self._texts(spelled)
                sizes = pc.binary_length(texts).to_numpy()
                if sizes.max(initial=0) > MAX_RECORD_BYTES:
                    raise refusal(
                        self._content.name, RECORD_TOO_LONG, row + int(sizes.argmax()) + 1
                    )
                unpacked += int(sizes.sum())
                if unpacked > self._limit:
                    raise too_large(self._content.name, self._limit)
                lines = pa.array(np.arange(row + 1, row + len(texts) + 1))
                faults = self._faults(columns, repeats)
                if self.index:
                    columns = [*columns, self.index.column(row, len(texts))]
                row += len(texts)
                yield RawRows({str(i): one for i, one in enumerate(columns)}, lines, texts, faults)

    def _faults(self, columns: list[pa.Array], repeats: dict[int, str]) -> dict[int, Fault]:
        faults = {}
        if not self._last_counts:
            faults = {row: Fault(None, repeat_reason(key)) for row, key in repeats.items()}
        for (name, kind), column in zip(self.fields, columns, strict=True):
            for row, key in {} if self._last_counts else repeated_keys(column).items():
                faults.setdefault(row, Fault(name, repeat_reason(key)))
            for row, text in _json_texts(column, kind, np.arange(len(column))):
                if reason := self._fault_in_json(text):
                    faults.setdefault(row, Fault(name, reason))
        return faults

    def _fault_in_json(self, text: bytes) -> str | None:
        if json_scanner.is_too_deep(text):
            return json_scanner.TOO_DEEP
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except msgspec.DecodeError as error:
            return json_scanner.explain(error, text)[1]
        key = None if self._last_counts else repeated_key(text)
        return None if key is None else repeat_reason(key)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RefusedFileError:
            raise
        except InvalidInputError as error:
            raise refusal(self._content.name, str(error)) from None
        except Exception as error:
            if isinstance(error, OverflowError) and re.search("date|days|C int", str(error)):
                reason = "it has a date or a time outside the years 1 to 9999. Write that as text."
                raise refusal(self._content.name, reason) from None
            if isinstance(error, pa.ArrowNotImplementedError):
                cause = str(error).rstrip(".")[:200]
                reason = f"Arrow cannot read it: {cause}. Write it with plainer types."
                raise refusal(self._content.name, reason) from None
            if not isinstance(error, _DAMAGE) and "fastavro" not in type(error).__module__:
                raise
            raise refusal(
                self._content.name,
                f"cannot read it as {self._format.title()}: {str(error).rstrip('.')[:200]}. "
                "It may be damaged or cut short; get a new copy.",
            ) from None

    def _texts(self, columns: list[pa.Array]) -> pa.Array:
        """Each row as a JSON array."""
        cells = []
        for (name, kind), column in zip(self.fields, columns, strict=True):

            def spell(part: pa.Array, name: str = name, kind: DataType = kind) -> pa.Array:
                return json_text(conform(part, kind, name), kind, name).cast(pa.string())

            fitting = column
            if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
                # Much faster than to find them one by one.
                fitting = only(column, pa.array(nanoseconds.split(column)[1] == 0))
            text = each_or_null(spell, fitting, pa.string())
            if text.null_count > column.null_count and pa.types.is_temporal(column.type):
                text = pc.coalesce(text, column.cast(pa.string()))
            elif text.null_count > column.null_count and kind.holds("timestamp", "timestamp_ntz"):
                # As null, rows that differ would pass for the same.
                text = pc.coalesce(text, each_or_null(_with_every_digit, column, pa.string()))
            cells.append(text.fill_null("null"))
        return pc.binary_join_element_wise("[", pc.binary_join_element_wise(*cells, ","), "]", "")

    def _open_parquet(self) -> _Opened:
        import pyarrow.parquet

        opened = functools.partial(
            pyarrow.parquet.ParquetFile, self._content.file, buffer_size=1 << 16, pre_buffer=False
        )
        # Spark's INT96 timestamps overflow as nanoseconds outside the years 1677 to 2262.
        file = opened(coerce_int96_timestamp_unit="us")
        keys = (file.metadata.metadata or {}).get(FOLDER_KEYS_METADATA, b"[]")
        self.label_keys = msgspec.json.decode(keys, type=list[str])
        leaves = list(map(file.schema.column, range(len(file.schema))))
        for leaf in leaves:
            if leaf.converted_type == "INTERVAL":  # Arrow would give its twelve bytes.
                raise InvalidInputError(
                    f"column {leaf.path!r} is an interval, which a table cannot hold. Cast it to a "
                    "number or to text."
                )
        has_int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        if sum(group.total_byte_size for group in groups) > self._limit:
            raise too_large(self._content.name, self._limit)
        fields = [(field.name, _parquet_type(field)) for field in file.schema_arrow]
        index = named_range_index(file.schema_arrow)
        if index and len(index.values) == file.metadata.num_rows:
            self.index = index
        elif index:
            self._report.warnings.append(
                f"it was cut from a data frame with the index {index.label!r}, but does not hold "
                "that index. To keep it, write the file with index=True."
            )
        row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
        rows = min(BLOCK_BYTES // (row_bytes + 1), BLOCK_CELLS // max(len(fields), 1), 16_384)

        def batches() -> Iterator[_Batch]:
            done = 0
            finer = opened().iter_batches(max(rows, 1), use_threads=False) if has_int96 else None
            for batch in file.iter_batches(max(rows, 1), use_threads=False):
                done += batch.num_rows
                self.position = self._content.size * done // max(file.metadata.num_rows, 1)
                spelled = columns = list(map(_plain, batch.columns))
                if finer is not None:
                    fine = map(_plain, next(finer).columns)
                    columns = list(map(nanoseconds.joined, spelled, fine))
                yield spelled, columns, {}

        return fields, [kind for _, kind in fields], batches()

    def _open_avro(self) -> _Opened:
        from newsreel.ingest.read.avro_records import AvroRecords

        file = AvroRecords(self._content.file)
        reader = iter(file)
        whole = _avro_type(file.schema, _AVRO_TYPES, {}, depth=0)
        fields = list(whole.fields) or [("value", whole)]
        timed = _avro_type(file.schema, _WITH_NANOS, {}, depth=0)
        kinds = [kind for _, kind in timed.fields] or [timed]

        def batches() -> Iterator[_Batch]:
            count = 1
            while records := list(itertools.islice(reader, count)):
                rows = [one if whole.fields else {"value": one} for one, _ in records]
                repeats = {row: key for row, (_, key) in enumerate(records) if key is not None}
                self.position = self._content.file.tell()
                spelled = columns = _avro_columns(rows, fields, str)
                if file.has_binary_uuids:
                    columns = _avro_columns(rows, fields, _avro_text)
                yield spelled, list(map(_with_times, columns, kinds)), repeats
                # The file does not say how large its rows are, so go by those so far.
                row_bytes = sum(column.nbytes for column in columns) // len(rows) + 1
                count = max(1, min(count * 8, _AVRO_ROWS, BLOCK_BYTES // row_bytes))

        return fields, kinds, batches()


def _json_texts(column: pa.Array, kind: DataType, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """The values of type json at any depth, each with its row."""
    if kind == JSON:
        texts = zip(rows.tolist(), column.cast(pa.large_binary()).to_pylist(), strict=True)
        yield from ((row, text) for row, text in texts if text is not None)
    elif kind.holds("json"):
        inner = np.repeat(rows, np.diff(list_parts(column)[0])) if kind.element else rows
        kinds = [field for _, field in kind.fields] or [kind.item]
        for (_, part), field in zip(parts_of(column), kinds, strict=True):
            yield from _json_texts(_plain(part), field, inner)


def _with_every_digit(nested: pa.Array) -> pa.Array:
    nested = with_times_as_text(nested)
    kind = _parquet_type(pa.field("value", nested.type))
    return json_text(conform(nested, kind, ""), kind, "").cast(pa.string())


def _parquet_type(field: pa.Field) -> DataType:
    check_not_periods(field)
    if isinstance(field.type, pa.UuidType):
        return DataType("string")
    name = field.name.replace("\0", "") or "unnamed"
    return parse_type(from_arrow_schema(pa.schema([field.with_name(name)]))[name])


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if isinstance(column.type, pa.BaseExtensionType):
        return _plain(column.storage)
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary_decode())
    is_text = column.type in (pa.large_string(), pa.string_view()) or pa.types.is_time(column.type)
    return column.cast(pa.string()) if is_text else column


def _avro_type(
    schema: Any, types: dict[str, str], named: dict[str, DataType], depth: int
) -> DataType:
    """A union of several types, or a record that holds itself, becomes json."""
    if isinstance(schema, list):
        kinds = [_avro_type(branch, types, named, depth) for branch in schema if branch != "null"]
        return kinds[0] if len(kinds) == 1 else JSON
    if isinstance(schema, str):
        return parse_type(types[schema]) if schema in types else named.get(schema, JSON)
    base, logical = schema["type"], schema.get("logicalType")
    if logical == "duration":
        raise InvalidInputError("it has a duration, which a table cannot hold. Write it as text.")
    if logical == "decimal":
        kind = DataType("decimal", schema["precision"], schema.get("scale", 0))
        kind = kind if kind.precision <= MAX_PRECISION else JSON
    elif base in ("record", "array", "map") and depth > MAX_STRUCT_DEPTH:
        kind = JSON
    elif base == "record":
        fields = [
            (f["name"], _avro_type(f["type"], types, named, depth + 1)) for f in schema["fields"]
        ]
        kind = DataType("struct", fields=tuple(fields)) if fields else JSON
    elif base in ("array", "map"):
        inner = schema["items" if base == "array" else "values"]
        kind = DataType(base, element=_avro_type(inner, types, named, depth + 1))
    else:
        kind = _avro_type(logical if logical in types else base, types, named, depth)
    if "name" in schema:
        named[schema["name"]] = kind
    return kind


def _with_times(column: pa.Array, kind: DataType) -> pa.Array:
    """With timestamps for the counts of nanoseconds, which fastavro leaves as they are."""
    if column.type == arrow_type(kind):
        return column
    if not (parts := parts_of(column)):
        return column.view(pa.timestamp("ns", arrow_type(kind).tz))
    kinds = [field for _, field in kind.fields] or [kind.item]
    return with_parts(column, list(map(_with_times, (part for _, part in parts), kinds)))


def _avro_text(value: Any) -> str:
    """fastavro decodes a UUID only from a string."""
    return str(uuid.UUID(bytes=value) if isinstance(value, bytes) else value)


def _avro_columns(
    rows: list[Any], fields: list[tuple[str, DataType]], text: Callable[[Any], str]
) -> list[pa.Array]:
    return [
        pa.array([_avro_value(row[name], kind, text) for row in rows], arrow_type(kind))
        for name, kind in fields
    ]


def _avro_value(value: Any, kind: DataType, text: Callable[[Any], str]) -> Any:
    if value is None:
        return None
    match kind.kind:
        case "json":
            return dumps(value).decode()
        case "string":
            return text(value)
        case "array":
            return [_avro_value(item, kind.item, text) for item in value]
        case "map":
            return [(key, _avro_value(item, kind.item, text)) for key, item in value.items()]
        case "struct":
            return {name: _avro_value(value[name], field, text) for name, field in kind.fields}
    return value
