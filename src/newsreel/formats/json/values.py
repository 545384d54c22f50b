"""One value to and from JSON text, without losing any of it."""

import decimal
import json
import operator
from types import NoneType
from typing import Any

import msgspec

from newsreel.formats.errors import RecordError
from newsreel.formats.values import as_fields, spell_not_finite
from newsreel.model.schema import DataType

_BOM = b"\xef\xbb\xbf"


def _builtin(value: Any) -> Any:
    """Lets through what numpy and pandas hand out, and subclasses of the basic types."""
    if hasattr(value, "tolist"):
        return spell_not_finite(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    for kind in (str, int, float):
        if isinstance(value, kind):
            return spell_not_finite(kind(value))
    if (fields := as_fields(value)) is not None:
        return spell_not_finite(fields)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


encode_finite = msgspec.json.Encoder(enc_hook=_builtin, decimal_format="number").encode
decode_any = msgspec.json.Decoder().decode
decode_exactly = msgspec.json.Decoder(float_hook=decimal.Decimal).decode


def dumps(value: Any) -> bytes:
    try:
        try:
            text = encode_finite(value)
        except (ValueError, msgspec.EncodeError):
            pass  # msgspec refuses a Decimal that is not finite.
        else:
            # Searching backwards takes half the time.
            if text.rfind(b"null") < 0 or _nulls_are_nones(value, text):
                return text
        return encode_finite(spell_not_finite(value))
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise RecordError(f"the record cannot be written as JSON: {error}.") from None


def _nulls_are_nones(value: Any, text: bytes) -> bool:
    """msgspec writes a float that is not finite as null, too."""
    return type(value) is dict and text.count(b"null") == operator.countOf(
        map(type, value.values()), NoneType
    )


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
