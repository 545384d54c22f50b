"""One value to and from JSON text, without losing any of it."""

import datetime
import decimal
import json
import operator
import re
from types import NoneType
from typing import Any

import msgspec

from newsreel.formats.errors import RecordError
from newsreel.formats.json.repeats import repeated_key
from newsreel.formats.values import as_fields, has_odd_offset, respelled
from newsreel.model.schema import DataType

_BOM = b"\xef\xbb\xbf"
CAPITAL_T = ord("T")
_has_offset = re.compile(rb"T\d\d:[\d:.]++[-+Z]").search
# JSON spells the keys 1 and "1" alike. Starting at the colon makes the search much faster.
has_number_as_key = re.compile(rb':(?<=\d":)(?<![A-Za-z_]\d":)(?<![A-Za-z_]\d\d":)').search
_DATETIME, _UTC = datetime.datetime, datetime.UTC
_PLAIN = frozenset((str, int, float, bool, NoneType))


def _builtin(value: Any) -> Any:
    """Lets through what numpy and pandas hand out, and subclasses of the basic types."""
    if hasattr(value, "tolist"):
        return respelled(_from_numpy(value))
    if hasattr(value, "isoformat"):
        return None if (text := value.isoformat()) == "NaT" else text
    for kind in (str, int, float):
        if isinstance(value, kind):
            return respelled(kind(value))
    if (fields := as_fields(value)) is not None:
        return respelled(fields)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _from_numpy(value: Any) -> Any:
    """`tolist` gives a bare count for a time that Python's types cannot hold."""
    plain, code = value.tolist(), getattr(getattr(value, "dtype", None), "char", "")
    if code not in ("M", "m", "g"):
        return plain
    if isinstance(plain, list):
        return list(value)
    if code == "g":  # A long double.
        return decimal.Decimal(str(value))
    if not isinstance(plain, int):
        return plain
    if code == "M":
        return str(value)
    if value.dtype.name != "timedelta64[ns]":
        raise TypeError(f"JSON cannot hold a {value.dtype}")
    return f"{'-' * (plain < 0)}PT{abs(plain) // 10**9}.{abs(plain) % 10**9:09}S"


encode_finite = msgspec.json.Encoder(enc_hook=_builtin, decimal_format="number").encode
decode_any = msgspec.json.Decoder().decode
decode_exactly = msgspec.json.Decoder(float_hook=decimal.Decimal).decode


def dumps(value: Any) -> bytes:
    try:
        try:
            text = encode_finite(value)
            # Searching backwards takes half the time.
            is_changed = (text.rfind(b"null") >= 0 and not _nulls_are_nones(value, text)) or (
                CAPITAL_T in text and shifts_a_time(value, text)
            )
        except (ValueError, msgspec.EncodeError):
            is_changed = True  # msgspec refuses a Decimal that is not finite.
        if is_changed:
            text = encode_finite(respelled(value))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise RecordError(f"the record cannot be written as JSON: {error}.") from None
    if has_number_as_key(text) and (key := repeated_key(text)) is not None:
        raise RecordError(f"two keys of the record are both {key!r:.80} in JSON. Rename one.")
    return text


def printed(value: Any) -> bytes:
    """As `dumps`, for what was read. No table takes half a surrogate pair, but one may hold it."""
    try:
        return dumps(value)
    except RecordError as error:
        if not isinstance(error.__context__, UnicodeEncodeError):
            raise
    if isinstance(value, dict):
        return b"{%s}" % b",".join(printed(k) + b":" + printed(v) for k, v in value.items())
    if isinstance(value, list):
        return b"[%s]" % b",".join(map(printed, value))
    return json.dumps(value).encode()


def _nulls_are_nones(value: Any, text: bytes) -> bool:
    """msgspec writes a float that is not finite as null, too."""
    return type(value) is dict and text.count(b"null") == operator.countOf(
        map(type, value.values()), NoneType
    )


def shifts_a_time(value: Any, text: bytes) -> bool:
    """Whether msgspec rounded an offset in `text`. Looking for a T first saves most calls."""
    if type(value) is dict:
        for one in value.values():
            if type(one) not in _PLAIN and not (type(one) is _DATETIME and one.tzinfo is _UTC):
                break
        else:
            return False
    return bool(_has_offset(text)) and _may_have_odd_offset(value)


def _may_have_odd_offset(value: Any) -> bool:
    if type(value) is datetime.datetime:
        return has_odd_offset(value)
    if not isinstance(value, list | tuple):
        fields = value if type(value) is dict else as_fields(value)
        if fields is None:
            return isinstance(value, set | frozenset)
        value = fields.values()
    return any(_may_have_odd_offset(one) for one in value if type(one) not in _PLAIN)


def loads(text: bytes | str, exact: bool = False) -> Any:
    """With `exact`, a number with a fraction or an exponent is a Decimal. Raises ValueError."""
    try:
        return decode_exactly(text) if exact else decode_any(text)
    except (msgspec.MsgspecError, ArithmeticError) as error:
        # Python's own json module writes bare NaN, and Windows tools start with a BOM.
        lenient = text if isinstance(text, str) else text.removeprefix(_BOM).decode()
        try:
            return json.loads(lenient, parse_float=decimal.Decimal if exact else _finite_or_exact)
        except (ValueError, ArithmeticError):
            raise ValueError(str(error)) from None


def may_hold(data: bytes, key: bytes) -> bool:
    """Whether a quoted key may occur. Searching backwards takes half the time."""
    return data.rfind(key) >= 0


def nested_to_text(value: Any) -> str:
    """A nested or json value, for framings that hold those as JSON text."""
    return dumps(value).decode()


def nested_from_text(kind: DataType, text: str, exact: bool) -> Any:
    return loads(text, exact or kind.holds("decimal"))


def _finite_or_exact(text: str) -> float | decimal.Decimal:
    number = float(text)
    return number if number - number == 0 else decimal.Decimal(text)
