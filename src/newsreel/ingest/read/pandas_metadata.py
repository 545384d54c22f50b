"""What pandas keeps only in the metadata of a Parquet file."""

import json
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from newsreel.model.errors import InvalidInputError

_EXTENSION = b"ARROW:extension:name"


class RangeIndex(NamedTuple):
    label: str
    values: range

    def column(self, first: int, count: int) -> pa.Array:
        some = self.values[first : first + count]
        return pa.array(np.fromiter(some, np.int64, len(some)))


class _Range(msgspec.Struct):
    name: Any
    start: int
    stop: int
    step: int


class _Metadata(msgspec.Struct):
    index_columns: list[str | _Range] = []


def named_range_index(schema: pa.Schema) -> RangeIndex | None:
    """An index of evenly spaced integers has no column. With no name, it only counts the rows."""
    text = (schema.metadata or {}).get(b"pandas")
    for index in msgspec.convert(json.loads(text), _Metadata).index_columns if text else ():
        if isinstance(index, _Range) and index.name is not None:
            # As pandas does for a stored index whose name a column has.
            label = "__index_level_0__" if str(index.name) in schema.names else str(index.name)
            return RangeIndex(label, range(index.start, index.stop, index.step))
    return None


def check_not_periods(field: pa.Field) -> None:
    """Their integers mean nothing without the metadata. pandas, once imported, gives the type."""
    name = getattr(field.type, "extension_name", "").encode()
    if b"pandas.period" in (name, (field.metadata or {}).get(_EXTENSION)):
        raise InvalidInputError(
            f"column {field.name!r} has pandas periods, which a table cannot hold. Write it after "
            "to_timestamp() or astype(str)."
        )
