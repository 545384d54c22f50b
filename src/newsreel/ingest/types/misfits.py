"""Says why a value does not fit its column, and what to do about it."""

import contextlib
import re

import pyarrow as pa

from newsreel.formats.digits import why_not_time
from newsreel.ingest.report import shown
from newsreel.ingest.types.nanoseconds import FINER
from newsreel.ingest.types.rounding import with_times_as_text
from newsreel.model.schema import DataType


def texts_of(values: pa.Array) -> list[str]:
    """For messages. Times have all their digits."""
    with contextlib.suppress(ValueError, pa.ArrowException):
        values = with_times_as_text(values)
    try:
        if pa.types.is_nested(values.type):
            return list(map(str, values.to_pylist()))
        return list(values.cast(pa.string()).to_pylist())
    except (ValueError, OverflowError, pa.ArrowException):
        return [f"a value of type {values.type}"] * len(values)


def why_misfit(text: str, kind: DataType, spelling: str | None, has_markers: bool) -> str:
    """For a value that no rounding would make fit."""
    cause = why_not_time(kind.kind, text.strip(' "'))
    if kind.kind == "bigint" and (spelling or "").startswith("timestamp"):
        cause = "as a time, it must be whole nanoseconds in the years 1678 to 2261"
    markers = " name a marker of missing values with --null," * has_markers
    return (
        f"{shown(text)} does not fit the column's type, {kind}{cause and ': '}{cause}. "
        f"Correct it,{markers} or use another table."
    )


def why_rounded(text: str, name: str, kind: DataType) -> str:
    """For a value that would fit if it lost digits."""
    if kind.holds("timestamp", "timestamp_ntz") and re.search(FINER, text):
        keep = (
            f"--type {name}=string for ISO text or --type {name}=bigint for nanoseconds since 1970"
            if not (kind.fields or kind.element)
            else "a --type that has string in place of the timestamp"
        )
        return (
            f"{shown(text)} has nanoseconds, and the column's type, {kind}, holds microseconds. "
            f"To keep them, make the column with {keep}. To cut them off, pass --round {name}."
        )
    if kind.kind in ("int", "bigint") and re.fullmatch(r"\d+[eE]\d+", text.strip()):
        return (
            f"{shown(text)} may be an id, and the column's type is {kind}. If it is, load a new "
            f"table with --type {name}=string. If it is a number, pass --round {name}."
        )
    what = "the integer " if text.strip().lstrip("-").isdigit() else ""
    return (
        f"the column's type, {kind}, would round {what}{shown(text)}. To keep every digit, give "
        f"the column a type that holds them with --type, such as a decimal in a new table. To "
        f"allow the rounding, pass --round {name}."
    )
