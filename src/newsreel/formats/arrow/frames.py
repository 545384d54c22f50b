"""Data frames as Arrow tables, without a change to any value."""

import datetime
from typing import Any

import pyarrow as pa

from newsreel.formats.errors import RecordError


def from_frame(frame: Any) -> Any:
    """For anything that gives an Arrow stream. Raises RecordError."""
    try:
        table = pa.table(frame)
    except (
        pa.ArrowInvalid,
        pa.ArrowTypeError,
        pa.ArrowNotImplementedError,
        OverflowError,
    ) as error:
        raise RecordError(
            f"the batch cannot be made Arrow columns: {error}. Give each column one type, or "
            "publish its rows one by one."
        ) from None
    # Among pandas' objects, Arrow goes by the first time, and cuts the others to be like it.
    for at, dtype in enumerate(frame.dtypes if hasattr(frame, "iloc") else ()):
        if dtype.kind == "O" and _holds_times(table.field(at).type):
            for given, held in zip(frame.iloc[:, at], table[at].to_pylist(), strict=True):
                _check_same(given, held, table.field(at).name)
    # Arrow makes a column of any other named index of pandas, but only notes a range.
    index: Any = frame.index if hasattr(frame, "iloc") else None
    if (
        hasattr(index, "step")
        and index.name is not None
        and str(index.name) not in table.schema.names
    ):
        table = table.append_column(str(index.name), pa.array(index.to_numpy()))
    return table


def _holds_times(kind: Any) -> bool:
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind) or any(map(_holds_times, inner))


def _check_same(given: Any, held: Any, name: str) -> None:
    if isinstance(held, dict):
        for key, field in held.items():
            _check_same(given.get(key), field, name)
    elif isinstance(held, list):
        for pair in zip(given, held, strict=True):
            _check_same(*pair, name)
    elif isinstance(held, datetime.date) and _in_utc(given) != _in_utc(held):
        raise RecordError(
            f"column {name!r} is one of Python objects, in which Arrow would change {given!s:.80} "
            f"to {held}. Give it one type of time, as pandas.to_datetime does."
        )


def _in_utc(time: Any) -> Any:
    return time.astimezone(datetime.UTC) if getattr(time, "tzinfo", None) else time
