"""What a publisher would spell anew, and so must be right in a line that is stored as it comes."""

import datetime
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from newsreel.formats.errors import RecordError
from newsreel.formats.json.repeats import repeated_key
from newsreel.formats.json.values import dumps
from newsreel.model.schema import DataType

# Readers recurse, and how far they can depends on their caller's stack.
MAX_DEPTH = 256

_INTEGER = (int, "with no point or exponent")
_SPELLINGS: dict[str, tuple[Any, str]] = {
    "int": _INTEGER,
    "bigint": _INTEGER,
    "date": (datetime.date, "as in 2024-01-31"),
    "timestamp": (datetime.datetime, "as in 2024-01-31T12:00:00Z"),
    "timestamp_ntz": (datetime.datetime, "as in 2024-01-31T12:00:00"),
}


def check_line(line: bytes, value: Any) -> None:
    """For any line that has decoded to `value`. Raises ValueError."""
    if len(line) > 2 * MAX_DEPTH and line.count(b"[") + line.count(b"{") > MAX_DEPTH:
        level = _containers([value])
        for _ in range(MAX_DEPTH):
            nested = (one.values() if type(one) is dict else one for one in level)
            level = _containers(itertools.chain.from_iterable(nested))
        if level:
            raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
    if b"\\u" in line:
        dumps(value)  # Raises for half of a surrogate pair.


def check_keys(line: bytes, value: Any) -> None:
    """Readers would see only the last value of a repeated key."""
    if type(value) is dict and line.count(b":") == len(value):
        return
    if (key := repeated_key(line)) is not None:
        raise ValueError(f"it has the key {key!r:.80} twice. Give each value a key of its own")


def _containers(items: Iterable[Any]) -> list[Any]:
    return [one for one in items if type(one) in (list, dict)]


def spelling_check(kind: DataType, path: str = "") -> Callable[[Any], None]:
    """For values that fit `kind`. A typed reader would refuse 1.0 as an integer, for one."""
    if kind.kind == "struct":
        prefix = f"{path}." if path else ""
        spelled = ((name, field) for name, field in kind.fields if field.holds(*_SPELLINGS))
        checks = [(name, spelling_check(field, prefix + name)) for name, field in spelled]
        return functools.partial(_check_fields, checks)
    if kind.element:
        return functools.partial(_check_items, spelling_check(kind.element, path))
    return functools.partial(_check_scalar, kind.kind, path)


def _check_fields(checks: list[tuple[str, Callable[[Any], None]]], row: dict[str, Any]) -> None:
    for name, check in checks:
        if (value := row.get(name)) is not None and type(value) is not int:
            check(value)


def _check_items(check: Callable[[Any], None], items: Any) -> None:
    for item in items.values() if isinstance(items, dict) else items:
        if item is not None:
            check(item)


def _check_scalar(kind: str, path: str, value: Any) -> None:
    wanted, how = _SPELLINGS[kind]
    if kind == "timestamp_ntz" and len(value) == len("2024-01-31"):
        wanted = datetime.date  # As the writers of a column that was widened still spell it.
    try:
        msgspec.convert(value, wanted)
    except msgspec.ValidationError:
        raise RecordError(f"column {path!r} takes {kind}, so write {value!s:.80} {how}.") from None
