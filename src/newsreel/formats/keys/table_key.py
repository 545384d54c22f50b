"""A keyed table's rule for which partition a row belongs to. Every writer and check shares it."""

import contextlib
import decimal
from collections.abc import Mapping
from typing import Any

import msgspec

from newsreel.formats.digits import shortest_float
from newsreel.formats.errors import RecordError
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.keys.mapping import fnv1a, key_bytes
from newsreel.formats.values import as_fields, fitter, is_protobuf
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import JSON_LINES, DataType, parse_type
from newsreel.model.table import TableRecord

_JSON = DataType("json")
_MAX_CACHED_KEYS = 1 << 16
_MAX_CACHED_KEY_LENGTH = 256


class TableKey:
    """For a record that has a `key`. Rows go by today's names, as given or as decoded.

    What is hashed is the value as the table holds it, so its spelling does not matter. `kind` is
    the key's type, or None if stored rows do not say what their key is.
    """

    def __init__(self, record: TableRecord) -> None:
        assert record.key is not None
        self.column, self.partitions = record.key, record.partitions
        self.kind: DataType | None = None
        if record.schema:
            self.kind = parse_type(record.schema.get(self.column, "json"))
        elif record.content_type in (None, JSON_LINES):
            self.kind = _JSON
        self.has_schema = record.schema is not None
        self._chosen: dict[str | int, int] = {}

    def partition_of(self, row: Any, key: Any = None) -> int:
        """An index into `partitions`. Raises RecordError, also if `key` is not the row's."""
        if self.kind is None and key is not None and not self._has_field(row):
            return self.partition_for(key)
        own = self._field(row)
        # Other types are left out because True and 1, for one, are equal but hash apart.
        is_simple = type(own) is int or (type(own) is str and len(own) <= _MAX_CACHED_KEY_LENGTH)
        partition = self._chosen.get(own) if is_simple else None
        if partition is None:
            partition = fnv1a(self.hashed(own)) % len(self.partitions)
            if is_simple and len(self._chosen) < _MAX_CACHED_KEYS:
                self._chosen[own] = partition
        is_same = key is None or (is_simple and type(key) is type(own) and key == own)
        if not is_same and self._hashed_alone(key) != self.hashed(own):
            raise RecordError(
                f"the table is partitioned by {self.column!r}, which is {own!r:.80} in this row, "
                f"so the key {key!r:.80} would put it in the wrong partition. Leave the key out."
            )
        return partition

    def partition_for(self, key: Any) -> int:
        """Where rows with this key are."""
        return fnv1a(self._hashed_alone(key)) % len(self.partitions)

    def hashed(self, value: Any) -> bytes:
        """The bytes that are hashed for a value of the key column. Raises RecordError."""
        try:
            if self.kind is not None:
                fit = fitter(self.kind, writing=False, path=self.column)
                value = _as_held(self.kind, fit(value), self.has_schema)
            return key_bytes(value)
        except RecordError:
            raise
        except (InvalidInputError, RecursionError) as error:
            reason = "is an object, which cannot be a key." if isinstance(value, dict) else None
            reason = reason or f"is of no use as a key: {error}"
            raise RecordError(f"its field {self.column!r} {reason}") from None

    def _hashed_alone(self, key: Any) -> bytes:
        """A key by itself need not be of the column's type: "7" stands for 7."""
        with contextlib.suppress(RecordError):
            return self.hashed(key)
        return key_bytes(key)

    def _field(self, row: Any) -> Any:
        if row.__class__ is dict or isinstance(row, Mapping):
            return row.get(self.column)
        if self.kind is None and self._has_field(row):
            return getattr(row, self._attribute(row))
        if self.kind is not None:
            fields = as_fields(row) if self.has_schema else loads(dumps(row))
            # A field that is unset, or left out as a default, is stored as null.
            if isinstance(fields, Mapping) and (self.column in fields or self._has_field(row)):
                return fields.get(self.column)
        remedy = "Add it." if self.kind else "Add it, or pass the key."
        raise RecordError(
            f"the table is partitioned by {self.column!r}, and a {type(row).__name__} has no such "
            f"field. {remedy}"
        )

    def _has_field(self, row: Any) -> bool:
        if is_protobuf(row):
            return self.column in row.DESCRIPTOR.fields_by_name
        is_plain = isinstance(row, bytes | str | list) or type(row) is tuple
        return isinstance(row, Mapping) or (not is_plain and hasattr(row, self._attribute(row)))

    def _attribute(self, row: Any) -> str:
        """A msgspec struct may store a field under another name."""
        if isinstance(row, msgspec.Struct) and self.column in row.__struct_encode_fields__:
            return row.__struct_fields__[row.__struct_encode_fields__.index(self.column)]
        return self.column


def _as_held(kind: DataType, value: Any, has_schema: bool) -> Any:
    """A value that fits its type, as every reader of the table gets it back."""
    if value is None:
        return None
    if kind.kind == "array":
        return [_as_held(kind.item, item, has_schema) for item in value]
    if kind.kind == "float":
        return shortest_float(value)
    if kind.kind == "json" and type(value) not in (str, int, bool):
        value = loads(dumps(value))
        # Only a number beyond doubles is parsed as a Decimal. Its digits could fill the memory.
        if _holds(value, (decimal.Decimal, dict) if has_schema else (decimal.Decimal,)):
            return dumps(_sorted(value))
    return value


def _sorted(value: Any) -> Any:
    """Objects are equal whatever the order of their keys."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value


def _holds(value: Any, kinds: tuple[type, ...]) -> bool:
    if isinstance(value, list):
        return any(_holds(item, kinds) for item in value)
    return isinstance(value, kinds)
