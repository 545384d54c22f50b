"""The `key=label` folders that rows go to.

Engines make a column of each key, guess its type, and let it replace or clash with a column of
that name in the files. So no key is a column's name, and values are only ever read from the files.
"""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.model.errors import InvalidInputError, LimitExceededError, suggestion
from newsreel.model.schema import Schema

MAX_FOLDERS_A_STEP = 10_000
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# pandas cannot read a folder that is named with Hive's marker.
NULL_LABEL = "NULL"
# With a suffix and escapes, they stay within the 255 bytes of a name.
_MAX_KEY_BYTES = 100
_MAX_LABEL_BYTES = 120
_UNITS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H"}
_BY_UNIT = re.compile(rf"({'|'.join(_UNITS)})\s*\((.+)\)", re.IGNORECASE | re.DOTALL)
_PLAIN_TYPES = ("string", "int", "bigint", "boolean", "date")
_TIME_TYPES = ("date", "timestamp", "timestamp_ntz")
_ESCAPED = set("\"#%'*/:=?\\{}[]^")
_SPELLED_EXACTLY = re.compile(r"true|false|0|-?[1-9][0-9]{0,18}")
_WORDS_OF_OTHER_TYPES = ("null", "true", "false", "nan", "inf", "infinity", "epoch")


@dataclasses.dataclass(frozen=True)
class PartitionKey:
    column: str
    unit: str | None = None

    @classmethod
    def parse(cls, text: str, schema: Schema) -> Self:
        match = None if text in schema else _BY_UNIT.fullmatch(text.strip())
        key = cls(text)
        if match:
            key = cls(match[2] if match[2] in schema else match[2].strip(), match[1].lower())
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
        return key

    def __str__(self) -> str:
        return f"{self.unit}({self.column})" if self.unit else self.column

    def values(self, rows: Any) -> Any:
        column = rows.column(self.column)
        if self.unit is None:
            return column.cast(pa.string())
        return pc.strftime(column.cast(pa.timestamp("us")), _UNITS[self.unit])

    def label(self, value: str | None) -> str:
        """In quotes wherever an engine's guess of its type could make it another value."""
        if value is None:
            return NULL_LABEL
        if self.unit:
            return value
        escaped = list(map(_escaped, value[: _MAX_LABEL_BYTES + 1]))
        label = _within(_MAX_LABEL_BYTES, escaped)
        if label != "".join(escaped):
            return f"%27{label}%27~{_digest([value])[:8]}"
        return label if _needs_no_quotes(value) else f"%27{label}%27"


class Part(NamedTuple):
    """Rows of the same partition values. `folder` is empty or ends in "/".

    A file system may take two labels for one, as macOS does `Oslo` and `oslo`, so the names of
    files end in a `tag` of the values. Times need none.
    """

    folder: str
    tag: str
    rows: Any

    def path(self, stem: str) -> str:
        return f"{self.folder}{stem}{self.tag}.parquet"


def folder_keys(keys: Sequence[PartitionKey], columns: Iterable[str]) -> list[str]:
    """Names that no engine hides, decodes, or takes for one of these columns."""
    taken, names = set(map(str.casefold, columns)), []
    for key in keys:
        plain = "".join(char if _escaped(char) == char else "_" for char in key.column)
        name = f"{_within(_MAX_KEY_BYTES, plain.lstrip('_. ')) or 'column'}_{key.unit or 'part'}"
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        names.append(name)
    return names


def folder_of(names: Iterable[str], labels: Iterable[str]) -> str:
    return "".join(f"{name}={label}/" for name, label in zip(names, labels, strict=False))


def split(rows: Any, keys: Sequence[PartitionKey], names: Sequence[str]) -> Iterator[Part]:
    """Each part keeps its rows' order. `names` are the folders' keys."""
    if not keys:
        yield Part("", "", rows)
        return
    values = {str(place): key.values(rows) for place, key in enumerate(keys)}
    numbered = pa.table({**values, "row": np.arange(rows.num_rows)})
    groups = numbered.group_by(list(values), use_threads=False).aggregate([("row", "list")])
    if groups.num_rows > MAX_FOLDERS_A_STEP:
        raise LimitExceededError(
            f"{rows.num_rows:,} rows would go to {groups.num_rows:,} folders, and the limit is "
            f"{MAX_FOLDERS_A_STEP:,}. Partition by something with fewer values, with --rebuild."
        )
    found = zip(*(groups.column(name).to_pylist() for name in values), strict=True)
    for each, members in zip(found, groups.column("row_list"), strict=True):
        yield Part(
            folder_of(names, map(PartitionKey.label, keys, each)),
            "" if all(key.unit for key in keys) else f"-{_digest(each)}",
            rows.take(members.values),
        )


def _digest(values: Sequence[str | None]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _needs_no_quotes(text: str) -> bool:
    if text.endswith("._COPYING_"):  # Spark skips such a folder, as one that Hadoop is copying.
        return False
    if _SPELLED_EXACTLY.fullmatch(text):
        return True
    with contextlib.suppress(ValueError):
        return datetime.date.fromisoformat(text).isoformat() == text
    return text[:1].isalpha() and text.strip().lower() not in _WORDS_OF_OTHER_TYPES


def _escaped(char: str) -> str:
    # Letters beyond ASCII stay as they are, because Spark would decode each of their bytes alone.
    if char in _ESCAPED or not char.isprintable():
        return "".join(f"%{byte:02X}" for byte in char.encode())
    return char


def _within(size: int, pieces: Iterable[str]) -> str:
    """As many of the first pieces as fit in so many bytes."""
    kept = ""
    for piece in pieces:
        if len((kept + piece).encode()) > size:
            break
        kept += piece
    return kept
