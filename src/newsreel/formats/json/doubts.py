"""Finds the values that msgspec's quick check of a row would let through changed."""

import datetime
import decimal
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from newsreel.formats.digits import keeps
from newsreel.formats.values import as_fields, has_odd_offset
from newsreel.model.schema import DataType

# For a value that msgspec has accepted, and that is not null.
Doubt: TypeAlias = Callable[[Any], bool]
# A field's name, the class of the values that need no look, and the test for the others.
Watch: TypeAlias = tuple[str, type | None, Doubt]

_SAFE: dict[str, type] = {"double": float, "timestamp_ntz": datetime.datetime}


def watches(row: DataType) -> list[Watch]:
    return [
        (name, _SAFE.get(kind.kind), _doubt(kind))
        for name, kind in row.fields
        if kind.holds(*_SCALARS)
    ]


def _doubt(kind: DataType) -> Doubt:
    if kind.fields:
        return functools.partial(_in_fields, watches(kind))
    if kind.element:
        return functools.partial(_in_items, {_SAFE.get(kind.item.kind)}, _doubt(kind.item))
    return _SCALARS[kind.kind]


def _in_fields(watched: list[Watch], value: Any) -> bool:
    fields = value if value.__class__ is dict else as_fields(value)
    if fields is None:
        return True
    for name, safe, doubt in watched:
        if (one := fields.get(name)).__class__ is not safe and one is not None and doubt(one):
            return True
    return False


def _in_items(safe: set[type | None], doubt: Doubt, value: Any) -> bool:
    items = value.values() if hasattr(value, "values") else value
    if safe.issuperset(map(type, items)):
        return False
    return any(doubt(item) for item in items if item is not None)


def _in_time(time: Any) -> bool:
    """msgspec rounds nanoseconds, and on the calendar's edge a time may not exist in UTC."""
    if isinstance(time, str):
        return (len(time) > 26 and time[20:27].isdigit()) or time[:4] in ("0001", "9999")
    return time.tzinfo is not datetime.UTC and (time.year in (1, 9999) or has_odd_offset(time))


_SCALARS: dict[str, Doubt] = {
    "double": lambda number: isinstance(number, decimal.Decimal),
    "float": lambda number: not keeps("float", number),
    "timestamp": _in_time,
    "timestamp_ntz": _in_time,
}
