"""What a record carries beside its value. Each framing has a place for this one JSON object:

    {"v":1,"key":"oslo","headers":[["trace",{"bytes":"AAE="}]],"ts":1700000000000000}

`ts` is for a producer's own time, in Unix microseconds. Whatever changes the meaning of the
record's value, such as a deletion, needs the next version.
"""

import base64
import datetime
import decimal
import operator
import uuid
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, cast

import msgspec

from newsreel.formats.errors import RecordError
from newsreel.formats.headers import NO_HEADERS, Headers, Value, checked_headers
from newsreel.formats.json.values import loads, printed
from newsreel.model.errors import InvalidInputError
from newsreel.model.formats import ENVELOPE


class Envelope(NamedTuple):
    key: Any = None
    headers: Headers = NO_HEADERS
    ts: int | None = None


NO_ENVELOPE = Envelope()


class KeyOnly(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual envelope, which msgspec reads in bulk. It stands in for an `Envelope`."""

    v: Literal[1]
    key: str | int
    headers: ClassVar[Headers] = NO_HEADERS
    ts: ClassVar[None] = None


class _Texts(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual one with headers."""

    v: Literal[1]
    headers: Annotated[tuple[tuple[str, str | None], ...], msgspec.Meta(min_length=1)]
    key: str | int | None = None


class _Stored(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    v: Literal[1]
    key: Any = None
    headers: tuple[tuple[str, str | dict[Literal["bytes"], bytes] | None], ...] = ()
    ts: int | None = None


# For a record with no envelope among some that have. msgspec passes an instance as it is.
ABSENT = KeyOnly(1, cast(str, None))

_KEYS_ONLY = list[KeyOnly]
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_decode_key_only = msgspec.json.Decoder(KeyOnly).decode
_KEY_ONLY = b'{"v":%d,"key":%%s}' % ENVELOPE.version
# JSON readers lose the digits of larger integers.
_INTEGER_LIMIT = 1 << 63
# A key that JSON has no type for is an object with one member, which names its type.
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "text": lambda text: base64.b64decode(text, validate=True).decode(errors="surrogatepass"),
    "int": int,
    "float": float,
    "decimal": decimal.Decimal,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "uuid": uuid.UUID,
    "object": lambda text: msgspec.convert(loads(text), dict),
}


def to_json(
    key: Any = None, headers: Iterable[tuple[str, Value]] = (), ts: int | None = None
) -> bytes:
    """No bytes if there is nothing to carry. Raises RecordError for headers that cannot be."""
    is_plain = key.isascii() if type(key) is str else type(key) is int and abs(key) < _INTEGER_LIMIT
    if is_plain and not headers and ts is None:
        return _KEY_ONLY % _encode(key)
    stored: dict[str, Any] = {"v": ENVELOPE.version}
    if key is not None:
        stored["key"] = key if is_plain else spelled_key(key)
    if headers:
        stored["headers"] = spelled_headers(headers)
    if ts is not None:
        stored["ts"] = ts
    try:
        return _encode(stored) if len(stored) > 1 else b""
    except UnicodeEncodeError:
        raise RecordError("a header is not valid text. Pass its value as bytes.") from None


def spelled_headers(headers: Iterable[tuple[str, Value]]) -> list[tuple[str, Any]]:
    return [(str.__str__(name), _spelled_value(value)) for name, value in headers]


def _spelled_value(value: str | bytes | None) -> Any:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return None if value is None else str.__str__(value)


def spelled_key(key: Any) -> Any:
    """What JSON holds for it."""
    match key:
        case str():
            try:
                return key.encode().decode()
            except UnicodeEncodeError:
                return {"text": base64.b64encode(key.encode(errors="surrogatepass")).decode()}
        case bytes() | bytearray() | memoryview():
            return _spelled_value(bytes(key))
        case None | bool():
            return key
        case float():
            return {"float": repr(float(key))}
        case decimal.Decimal():
            return {"decimal": str(key)}
        case datetime.date():
            return {"datetime" if isinstance(key, datetime.datetime) else "date": key.isoformat()}
        case uuid.UUID():
            return {"uuid": str(key)}
        case tuple():
            return list(map(spelled_key, key))
        case list():
            return {"list": list(map(spelled_key, key))}
        case dict():  # Only a column of type json gives one.
            return {"object": printed(key).decode()}
        case _ if hasattr(key, "__index__"):
            number = int(operator.index(key))
            return number if -_INTEGER_LIMIT <= number < _INTEGER_LIMIT else {"int": str(number)}
    raise InvalidInputError(
        f"a {type(key).__name__} cannot be a key. Use text, bytes, a number, a date or a tuple."
    )


def from_json(text: bytes) -> Envelope:
    """Raises as `from_object` does."""
    try:
        return Envelope(_decode_key_only(text).key)
    except msgspec.ValidationError:
        pass
    except msgspec.DecodeError as error:
        raise ValueError(f"its key and headers are not JSON: {error}") from None
    return from_object(_decode(text))


def from_objects(found: list[Any]) -> list[Any]:
    """Some may be ABSENT. Raises as `from_object` does."""
    try:
        return msgspec.convert(found, _KEYS_ONLY)
    except msgspec.ValidationError:
        return [NO_ENVELOPE if one is ABSENT else from_object(one) for one in found]


def from_object(found: Any) -> Envelope:
    """Raises ValueError if it is no envelope, and NewerFormatError for a later release's."""
    if type(found) is dict and "headers" in found:
        try:
            usual = msgspec.convert(found, _Texts)
            return Envelope(usual.key, checked_headers(usual.headers))
        except msgspec.ValidationError:
            pass
    if type(found) is dict and type(version := found.get("v")) is int:
        ENVELOPE.check(version, "what a record carries")
    try:
        stored = msgspec.convert(found, _Stored)
        if len(found) == 1:
            raise ValueError("it holds nothing")
        pairs = [(n, one["bytes"] if isinstance(one, dict) else one) for n, one in stored.headers]
        return Envelope(_key(stored.key), Headers(pairs) if pairs else NO_HEADERS, stored.ts)
    except (ValueError, KeyError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"its key and headers are malformed: {error!s:.200}") from None


def _key(found: Any) -> Any:
    if found is None or isinstance(found, (str, int)):
        return found
    if isinstance(found, list):
        return tuple(map(_key, found))
    if isinstance(found, dict) and len(found) == 1:
        [(kind, text)] = found.items()
        if kind == "list" and isinstance(text, list):
            return list(map(_key, text))
        if kind in _FROM_TEXT and isinstance(text, str):
            return _FROM_TEXT[kind](text)
    if isinstance(found, float | decimal.Decimal):
        raise ValueError(f'a key with a fraction is spelled {{"float": "{found!s:.80}"}}')
    raise ValueError(f"{found!r:.80} is not a key")
