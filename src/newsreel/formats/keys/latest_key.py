"""The partition of a row in a table of latest rows that has no key column."""

import contextlib
from typing import Any

from newsreel import extras
from newsreel.formats.errors import RecordError
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.keys.mapping import fnv1a, key_bytes
from newsreel.formats.values import as_fields
from newsreel.model.schema import column_named, row_type
from newsreel.model.table import TableRecord

_MAX_CACHED_KEYS = 1 << 16
_MAX_CACHED_KEY_LENGTH = 256
_BARE_IN_JSON = ("boolean", "int", "bigint", "float", "double")
_PLAIN_TYPES = {"boolean": bool, "int": int, "bigint": int, "string": str}


class LatestKey:
    """What is hashed is a JSON line of the `latest_per` columns, as `identities` spells it."""

    def __init__(self, record: TableRecord) -> None:
        assert record.latest_per is not None
        schema = record.schema
        self.columns = [column_named(name, schema) for name in record.latest_per]
        self.partitions = record.partitions
        self._names = [f"c{at}" for at in range(len(self.columns))]
        self.types = {name: (schema or {}).get(name, "json") for name in self.columns}
        self.has_schema = schema is not None
        self.kind = row_type(self.types)
        self._plain = [_PLAIN_TYPES.get(kind) for kind in self.types.values()]
        self._framing = JsonFraming(
            dict(zip(self._names, self.types.values(), strict=True)) or None
        )
        self._spelled: dict[bytes, bytes] = {}

    def partition_of(self, row: Any, key: Any = None) -> int:
        """An index into `partitions`. A `key` must be those columns' value, or tuple of values."""
        if key is not None:
            values = self._values(row)
            if any(isinstance(one, dict) for one in values) or key_bytes(values) != key_bytes(key):
                raise RecordError(
                    f"the table keeps the latest row for each {self.columns}, which is "
                    f"{values!r:.80} in this row, and not {key!r:.80}. Leave the key out."
                )
        return fnv1a(self.hashed(row)) % len(self.partitions)

    def partition_for(self, key: Any) -> int:
        """Where rows with this key are. By itself, "7" stands for 7."""
        values = key if isinstance(key, tuple) else (key,)
        if self.columns and len(values) != len(self.columns):
            raise RecordError(
                f"the table is dealt by {self.columns}, so {key!r:.80} is not a whole key."
            )
        row = dict(zip(self.columns, values, strict=False))
        for name, kind in self.kind.fields:
            if kind.kind in _BARE_IN_JSON and isinstance(row[name], str):
                with contextlib.suppress(ValueError):
                    row[name] = loads(row[name])
        return self.partition_of(row)

    def hashed(self, row: Any) -> bytes:
        if not self.columns:
            return b""
        values = self._values(row)
        fields = dict(zip(self._names, values, strict=True))
        if not self.has_schema or all(map(_is_spelled_alike, values, self._plain)):
            return dumps(fields) + b"\n"
        try:
            line = self._framing.encode(fields)
        except RecordError:
            JsonFraming(self.types).encode(dict(zip(self.columns, values, strict=True)))
            raise
        if (spelled := self._spelled.get(line)) is None:
            spelled = self._by_arrow(line)
            if len(line) <= _MAX_CACHED_KEY_LENGTH and len(self._spelled) < _MAX_CACHED_KEYS:
                self._spelled[line] = spelled
        return spelled

    def _by_arrow(self, line: bytes) -> bytes:
        extras.ARROW.require()
        from newsreel.formats.arrow.codec import decode_batch, identities

        rows = decode_batch(self._framing, line, journal="", offset=0).take()
        return bytes(identities(rows, self._names)[0].as_py())

    def _values(self, row: Any) -> list[Any]:
        if not self.columns:
            return []
        if (fields := as_fields(row)) is None:
            raise RecordError(
                f"the table keeps the latest row for each {self.columns}, and a "
                f"{type(row).__name__} has no such fields."
            )
        return [fields.get(name) for name in self.columns]


def _is_spelled_alike(value: Any, plain: Any) -> bool:
    """JSON has several escapes for a control character."""
    is_plain = type(value) is plain
    return value is None or (is_plain and (plain is not str or value.isprintable()))
