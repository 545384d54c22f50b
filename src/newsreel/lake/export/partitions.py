"""The `name=value` folders that rows go to, spelled as Hive, Spark and DuckDB read them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.model.errors import InvalidInputError, LimitExceededError, suggestion
from newsreel.model.schema import Schema

MAX_FOLDERS_A_STEP = 10_000
_MAX_NAME_BYTES = 255
_UNITS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H"}
_BY_UNIT = re.compile(rf"({'|'.join(_UNITS)})\s*\((.+)\)", re.IGNORECASE)
_PLAIN_TYPES = ("string", "int", "bigint", "boolean", "date")
_TIME_TYPES = ("date", "timestamp", "timestamp_ntz")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_ESCAPED = set("\"#%'*/:=?\\{}[]^")


@dataclasses.dataclass(frozen=True)
class PartitionKey:
    column: str
    unit: str | None = None

    @classmethod
    def parse(cls, text: str, schema: Schema) -> Self:
        match = None if text in schema else _BY_UNIT.fullmatch(text.strip())
        key = cls(match[2].strip(), match[1].lower()) if match else cls(text)
        if key.column not in schema:
            hint = " Repeat the flag for each column." if "," in text else ""
            raise InvalidInputError(
                f"cannot partition by {key.column!r}, which is not a column."
                + (hint or suggestion(key.column, schema))
            )
        kind = schema[key.column]
        if kind not in (_TIME_TYPES if key.unit else _PLAIN_TYPES):
            raise InvalidInputError(
                f"cannot partition by {text!r}, because that column is a {kind}. Use text, a whole "
                "number, a boolean or a date, or the year, month, day or hour of a time, as in "
                "'day(time)'."
            )
        if key.unit and key.name.casefold() in map(str.casefold, schema):
            raise InvalidInputError(f"{text!r} would hide the column {key.name!r}. Use that.")
        return key

    def __str__(self) -> str:
        return f"{self.unit}({self.column})" if self.unit else self.column

    @property
    def name(self) -> str:
        return f"{self.column}_{self.unit}" if self.unit else self.column

    def values(self, rows: Any) -> Any:
        column = rows.column(self.column)
        if self.unit is None:
            return column.cast(pa.string())
        return pc.strftime(column.cast(pa.timestamp("us")), _UNITS[self.unit])

    def folder(self, value: str | None) -> str:
        name = f"{_escaped(self.name)}={_escaped(value) if value else _NO_VALUE}"
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise LimitExceededError(
                f"the {self.name} {value!r:.60}… is too long for a folder's name. "
                "Partition by another column, with --rebuild."
            )
        return name


def split(rows: Any, keys: Sequence[PartitionKey]) -> Iterator[tuple[str, Any]]:
    """Each folder, which is empty or ends in "/", with its rows in their order."""
    if not keys:
        yield "", rows
        return
    values = {str(place): key.values(rows).fill_null("") for place, key in enumerate(keys)}
    numbered = pa.table({**values, "row": np.arange(rows.num_rows)})
    groups = numbered.group_by(list(values), use_threads=False).aggregate([("row", "list")])
    if groups.num_rows > MAX_FOLDERS_A_STEP:
        raise LimitExceededError(
            f"{rows.num_rows:,} rows would go to {groups.num_rows:,} folders, and the limit is "
            f"{MAX_FOLDERS_A_STEP:,}. Partition by something with fewer values, with --rebuild."
        )
    found = zip(*(groups.column(name).to_pylist() for name in values), strict=True)
    folders = [
        "".join(f"{k.folder(v)}/" for k, v in zip(keys, each, strict=True)) for each in found
    ]
    for folder, members in zip(folders, groups.column("row_list"), strict=True):
        yield folder, rows.take(members.values)


def _escaped(text: str) -> str:
    # Letters beyond ASCII stay as they are, because Spark would decode each of their bytes alone.
    return "".join(
        "".join(f"%{byte:02X}" for byte in char.encode())
        if char in _ESCAPED or not char.isprintable()
        else char
        for char in text
    )
