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

from newsreel.formats.errors import RecordError
from newsreel.model.errors import suggestion
from newsreel.model.schema import DataType

Fit: TypeAlias = Callable[[Any], Any]

NESTED = ("array", "map", "struct", "json")
INTEGER_BITS = {"int": 32, "bigint": 64}
# Up to here, these types hold every integer.
EXACT_INTEGERS = {"float": 1 << 24, "double": 1 << 53}
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# An operation that would round raises instead.
EXACT = decimal.Context(prec=100, traps=[decimal.Inexact, decimal.InvalidOperation])
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_HINTS = {
    "timestamp": " (it needs a time zone, as in 2024-01-31T12:00:00Z)",
    "timestamp_ntz": " (it takes no time zone, as in 2024-01-31T12:00:00)",
    "binary": " (pass bytes, or base64 text)",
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
            value = value.ToDatetime(datetime.UTC)
        elif field.is_repeated:
            value = dict(value) if isinstance(value, Mapping) else list(value)
        fields[field.name] = value
    return fields


def spell_not_finite(value: Any) -> Any:
    """`value` with NaN and the infinities as text, since JSON has no number for them."""
    if isinstance(value, float | decimal.Decimal):
        finite = math.isfinite(value) if isinstance(value, float) else value.is_finite()
        return value if finite else str(decimal.Decimal(value))
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return [spell_not_finite(item) for item in value]
    if isinstance(value, msgspec.Struct):
        # As a dict it would lose its tag, or the shape of an array.
        twin = copy.copy(value)
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(twin, name, spell_not_finite(getattr(value, name)))
        return twin
    fields = as_fields(value)
    if fields is None:
        return value
    return {name: spell_not_finite(field) for name, field in fields.items()}


@functools.lru_cache(maxsize=1024)
def fitter(kind: DataType, *, writing: bool, path: str = "") -> Fit:
    """A function from a value, or its JSON spelling, to the Python value of this type.

    It raises RecordError for one that does not fit. Writing refuses a field that the schema
    lacks; reading skips it, because the table may have gained it since the reader began.
    """
    if kind.kind == "struct":
        convert = _struct_fitter(kind, writing, path)
    elif kind.element:
        item = fitter(kind.element, writing=writing, path=path)
        convert = functools.partial(_array if kind.kind == "array" else _map, item)
    elif writing and kind.kind in EXACT_INTEGERS:
        convert = functools.partial(_unrounded, kind, path)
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
        return lambda value: value if type(value) is float else fit(value)
    return fit


def _misfit(kind: DataType, path: str, value: Any) -> str:
    huge = isinstance(value, int) and value.bit_length() > 256
    shown = str(value) if isinstance(value, decimal.Decimal) else "a huge number" if huge else None
    shown = f"{shown or repr(value):.80}"
    if not path:
        return f"a row needs named columns, which {shown} does not have."
    return f"column {path!r} takes {kind}, which {shown} is not{_HINTS.get(kind.kind, '')}."


def _struct_fitter(kind: DataType, writing: bool, path: str) -> Fit:
    prefix = f"{path}." if path else ""
    fits = {name: fitter(field, writing=writing, path=prefix + name) for name, field in kind.fields}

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
    if isinstance(value, bool) or not hasattr(value, "__float__"):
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
    """A number that is given as an integer counts things or names them, so each digit matters."""
    number: float = _SCALARS[kind.kind](kind, value)
    if EXACT_INTEGERS[kind.kind] <= abs(number) < math.inf:
        is_decimal = isinstance(value, decimal.Decimal)
        if value.as_tuple().exponent == 0 if is_decimal else isinstance(value, numbers.Integral):
            [held] = (
                [number] if kind.kind == "double" else struct.unpack("f", struct.pack("f", number))
            )
            if int(held) != int(value):
                raise RecordError(
                    f"column {path!r} takes {kind}, which would round the integer {value!s:.80}. "
                    "Use a bigint or decimal column, or give the number with a decimal point."
                )
    return number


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


def _date(_: DataType, value: Any) -> datetime.date:
    if isinstance(value, str):
        return datetime.date.fromisoformat(value)
    if isinstance(value, datetime.datetime) or not isinstance(value, datetime.date):
        raise TypeError
    return value


def _timestamp(kind: DataType, value: Any) -> datetime.datetime:
    if not isinstance(value, str | datetime.date):
        raise TypeError
    moment = datetime.datetime.fromisoformat(str(value))
    if (moment.tzinfo is not None) != (kind.kind == "timestamp"):
        raise ValueError
    return moment.astimezone(datetime.UTC) if moment.tzinfo else moment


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
