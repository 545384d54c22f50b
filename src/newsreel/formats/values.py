"""Checking one value against its type. Every framing and every reader agrees through this."""

import base64
import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import math
import numbers
import operator
import re
import struct
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgspec

from newsreel.formats.digits import EXACT_INTEGERS, keeps, why_not_time
from newsreel.formats.errors import RecordError
from newsreel.model.errors import suggestion
from newsreel.model.schema import DataType

Fit: TypeAlias = Callable[[Any], Any]

NESTED = ("array", "map", "struct", "json")
INTEGER_BITS = {"int": 32, "bigint": 64}
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# An operation that would round raises instead.
EXACT = decimal.Context(prec=100, traps=[decimal.Inexact, decimal.InvalidOperation])
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_ROUNDING = decimal.Context(prec=100, traps=[decimal.InvalidOperation])
# Python reads more than this, and wrongly: 10:30.5 as 10:30:00.5, and a date's offset as its time.
_ISO_TIME = re.compile(
    r"[\dW-]{7,10}([Tt _]\d\d(:?\d\d(:?\d\d([.,]\d{1,6}+0*+(?P<finer>\d+)?)?)?)?"
    r" ?(Z|[-+]\d\d(:?[0-5]\d){0,2})?)?",
    re.ASCII,
)
_MINUTE = datetime.timedelta(minutes=1)
_HINTS = {
    "timestamp": "give a time such as 2024-01-31T12:00:00Z",
    "timestamp_ntz": "give a time such as 2024-01-31T12:00:00",
    "binary": "pass bytes, or base64 text",
}


def as_fields(value: Any) -> Mapping[str, Any] | None:
    """The fields of a mapping, dataclass, msgspec struct or Protobuf message; else None."""
    if isinstance(value, dict | Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        fields = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        return {name: field for name, field in fields if field is not msgspec.UNSET}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_protobuf(value):
        return _protobuf_fields(value)
    return None


def is_protobuf(message: Any) -> bool:
    """For a message or its class, without importing Protobuf."""
    return hasattr(message, "DESCRIPTOR") and hasattr(message, "SerializeToString")


def _protobuf_fields(message: Any) -> dict[str, Any]:
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if (field.name, field.number) == ("uuid", 1) and not value:
            continue
        if field.has_presence and not message.HasField(field.name):
            continue
        if hasattr(value, "ToDatetime"):
            # A datetime has no room for nanoseconds.
            value = value.ToJsonString() if value.nanos % 1000 else value.ToDatetime(datetime.UTC)
        elif field.is_repeated:
            value = dict(value) if isinstance(value, Mapping) else list(value)
        fields[field.name] = value
    return fields


def has_odd_offset(moment: datetime.datetime) -> bool:
    """Zones of long ago have offsets with seconds, which msgspec rounds to minutes."""
    offset = moment.utcoffset()
    return bool(offset and offset % _MINUTE)


def respelled(value: Any) -> Any:
    """`value` with what msgspec would change spelled otherwise.

    NaN and the infinities become text, and a time with an odd offset is put in UTC.
    """
    if isinstance(value, float | decimal.Decimal):
        finite = math.isfinite(value) if isinstance(value, float) else value.is_finite()
        return value if finite else str(decimal.Decimal(value))
    if isinstance(value, str | int | None):
        return value
    if type(value) is datetime.datetime:
        return value.astimezone(datetime.UTC) if has_odd_offset(value) else value
    if isinstance(value, list | tuple | set | frozenset):
        return [respelled(item) for item in value]
    if isinstance(value, msgspec.Struct):
        # As a dict it would lose its tag, or the shape of an array.
        twin = copy.copy(value)
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(twin, name, respelled(getattr(value, name)))
        return twin
    fields = as_fields(value)
    if fields is None:
        return value
    return {name: respelled(field) for name, field in fields.items()}


@functools.lru_cache(maxsize=1024)
def fitter(kind: DataType, *, writing: bool, path: str = "", rounding: bool = False) -> Fit:
    """A function from a value, or its JSON spelling, to the Python value of this type.

    It raises RecordError for one that does not fit. Writing refuses a field that the schema
    lacks; reading skips it, because the table may have gained it since the reader began.
    Writing also refuses to lose a digit, unless it is `rounding`. Reading takes what is stored.
    """
    if kind.kind == "struct":
        convert = _struct_fitter(kind, writing, path, rounding)
    elif kind.element:
        item = fitter(kind.element, writing=writing, path=path, rounding=rounding)
        convert = functools.partial(_array if kind.kind == "array" else _map, item)
    elif rounding and kind.kind in ("decimal", *INTEGER_BITS):
        convert = functools.partial(_rounded, kind)
    elif writing and not rounding and kind.kind in EXACT_INTEGERS:
        convert = functools.partial(_unrounded, kind, path)
    elif writing and kind.kind in ("timestamp", "timestamp_ntz"):
        convert = functools.partial(_new_timestamp, kind, path, rounding)
    else:
        convert = functools.partial(_SCALARS[kind.kind], kind)

    def fit(value: Any) -> Any:
        if value is None and path:
            return None
        try:
            return convert(value)
        except RecordError:
            raise
        except (TypeError, ValueError, ArithmeticError):
            raise RecordError(_misfit(kind, path, value)) from None

    return _with_shortcut(kind, fit)


def _with_shortcut(kind: DataType, fit: Fit) -> Fit:
    """Most values are already of the right type, and one test shows it."""
    if kind.kind in INTEGER_BITS:
        limit = 1 << INTEGER_BITS[kind.kind] - 1
        return lambda value: value if type(value) is int and -limit <= value < limit else fit(value)
    if kind.kind == "string":
        return lambda value: value if type(value) is str and value.isascii() else fit(value)
    if kind.kind == "double":
        return lambda value: value if type(value) is float else _quick_double(value, fit)
    return fit


def _quick_double(value: Any, fit: Fit) -> Any:
    """A broker reads the fractions of an append as Decimals, and most are as Python prints."""
    if type(value) is decimal.Decimal and value.is_finite():
        number = float(text := str(value))
        if repr(number) == text:
            return number
    return fit(value)


def _misfit(kind: DataType, path: str, value: Any) -> str:
    huge = isinstance(value, int) and value.bit_length() > 256
    shown = str(value) if isinstance(value, decimal.Decimal) else "a huge number" if huge else None
    shown = f"{shown or repr(value):.80}"
    if not path:
        return f"a row needs named columns, which {shown} does not have."
    is_time = isinstance(value, str | datetime.date) or _is_numpy_time(value)
    hint = (is_time and why_not_time(kind.kind, str(value)[:80])) or _HINTS.get(kind.kind)
    return f"column {path!r} takes {kind}, which {shown} is not{f' ({hint})' if hint else ''}."


def _struct_fitter(kind: DataType, writing: bool, path: str, rounding: bool) -> Fit:
    prefix = f"{path}." if path else ""
    fits = {
        name: fitter(field, writing=writing, path=prefix + name, rounding=rounding)
        for name, field in kind.fields
    }

    def convert(value: Any) -> dict[str, Any]:
        fields = as_fields(value)
        if fields is None:
            raise TypeError
        fitted = {name: fit(fields[name]) for name, fit in fits.items() if name in fields}
        if len(fitted) < len(fields) and (writing or not (fitted or path)):
            unknown = str(next(name for name in fields if name not in fits))
            raise RecordError(
                f"the schema has no column {prefix + unknown!r:.80}."
                + (suggestion(unknown[:80], fits) or " Add it to the schema, or leave it out.")
            )
        return fitted

    return convert


def _array(item: Fit, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError
    return [item(one) for one in value]


def _map(item: Fit, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError
    return {key: item(one) for key, one in value.items()}


def _boolean(_: DataType, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError
    return value


def _integer(kind: DataType, value: Any) -> int:
    limit = 1 << INTEGER_BITS[kind.kind] - 1
    if isinstance(value, bool) or not -limit <= value < limit:
        raise ValueError
    if isinstance(value, float | decimal.Decimal) and value == int(value):
        return int(value)
    return operator.index(value)


def _double(_: DataType, value: Any) -> float:
    if isinstance(value, str) and value in NOT_FINITE:
        return NOT_FINITE[value]
    if isinstance(value, bool) or not hasattr(value, "__float__") or _is_numpy_time(value):
        raise TypeError
    number = float(value)
    if math.isinf(number) and number != value:
        raise OverflowError
    return number


def _float(kind: DataType, value: Any) -> float:
    number = _double(kind, value)
    struct.pack("<f", number)  # Raises OverflowError past the range of 32 bits.
    return number


def _unrounded(kind: DataType, path: str, value: Any) -> float:
    number: float = _SCALARS[kind.kind](kind, value)
    if isinstance(value, int | float | decimal.Decimal):
        is_kept = keeps(kind.kind, value)
    elif isinstance(value, numbers.Integral):
        is_kept = keeps(kind.kind, int(value))
    else:  # Such as numpy's floats, and fractions.
        is_kept = not math.isfinite(number) or (value == number and keeps(kind.kind, number))
    if is_kept:
        return number
    text = f"{value!s:.80}"
    if text.lstrip("-").isdigit():
        text, remedy = f"the integer {text}", "use a bigint or decimal column"
    else:
        remedy = f"use a {'double or ' * (kind.kind == 'float')}decimal column"
    rounder = "numpy.float32" if kind.kind == "float" else "float"
    raise RecordError(
        f"column {path!r} takes {kind}, which would round {text}. To keep every digit, {remedy}. "
        f"To lose some, round it first, as {rounder}(value) does."
    )


def _rounded(kind: DataType, value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        value = _ROUNDING.quantize(value, decimal.Decimal(f"1e-{kind.scale}"))
    return _SCALARS[kind.kind](kind, value)


def _decimal(kind: DataType, value: Any) -> decimal.Decimal:
    if not isinstance(value, int | float | str | decimal.Decimal):
        raise TypeError
    if not _DECIMAL.fullmatch(str(value)):
        raise ValueError
    number = EXACT.quantize(decimal.Decimal(str(value)), decimal.Decimal(f"1e-{kind.scale}"))
    if number and number.adjusted() >= kind.precision - kind.scale:
        raise OverflowError
    return number


def _string(_: DataType, value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    if not isinstance(value, str | uuid.UUID):
        raise TypeError
    text = str(value)
    text.encode()  # Raises for half of a surrogate pair.
    return text


def _binary(_: DataType, value: Any) -> bytes:
    if isinstance(value, str):
        return base64.b64decode(value, validate=True)
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError
    return bytes(value)


def _is_numpy_time(value: Any) -> bool:
    return type(value).__name__ in ("datetime64", "timedelta64")


def _date(_: DataType, value: Any) -> datetime.date:
    if isinstance(value, str) or _is_numpy_time(value):
        return datetime.date.fromisoformat(str(value))
    if isinstance(value, datetime.datetime) or not isinstance(value, datetime.date):
        raise TypeError
    return value


def _timestamp(kind: DataType, value: Any) -> datetime.datetime:
    if type(value) is not datetime.datetime:
        if not (isinstance(value, str | datetime.date) or _is_numpy_time(value)):
            raise TypeError
        value = datetime.datetime.fromisoformat(str(value))
    moment: datetime.datetime = value
    if (moment.utcoffset() is not None) != (kind.kind == "timestamp"):
        raise ValueError
    return moment.astimezone(datetime.UTC) if moment.tzinfo else moment


def _new_timestamp(
    kind: DataType, path: str, rounding: bool, value: Any
) -> datetime.datetime | None:
    if type(value) is datetime.datetime:
        return _timestamp(kind, value)
    text = str(value)
    if text == "NaT" and not isinstance(value, str):  # The null of numpy and pandas.
        return None
    if not (spelled := _ISO_TIME.fullmatch(text)):
        raise ValueError
    moment = _timestamp(kind, value)
    if spelled["finer"] and not rounding:
        raise nanoseconds_refusal(
            kind, path, text, "a pandas Timestamp's isoformat()", "its value", 'its floor("us")'
        )
    return moment


def nanoseconds_refusal(
    kind: DataType, path: str, time: str, to_text: str, to_integer: str, to_cut: str
) -> RecordError:
    return RecordError(
        f"column {path!r} takes {kind}, which holds microseconds, and {time:.80} has nanoseconds. "
        f"To keep them, use a string column and ISO text, as from {to_text}, or a bigint column "
        f"and nanoseconds since 1970, as from {to_integer}. To lose them, cut them off first, as "
        f"{to_cut} does."
    )


_SCALARS: dict[str, Callable[[DataType, Any], Any]] = {
    "boolean": _boolean,
    "int": _integer,
    "bigint": _integer,
    "float": _float,
    "double": _double,
    "decimal": _decimal,
    "string": _string,
    "binary": _binary,
    "date": _date,
    "timestamp": _timestamp,
    "timestamp_ntz": _timestamp,
    "json": lambda _, value: value,
}
