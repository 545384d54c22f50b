"""Finds a key that a JSON object has twice, of which decoders would keep only the last value."""

import json
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class _RepeatedError(Exception):
    pass


def repeated_key(text: bytes) -> str | None:
    """At any depth of `text`, which is valid JSON but for bare NaN."""
    if not may_repeat_keys(text):
        return None
    try:
        json.loads(text, object_pairs_hook=_check, parse_int=str, parse_float=str)
    except _RepeatedError as error:
        return str(error)
    return None


def may_repeat_keys(text: bytes) -> bool:
    """Much faster. Each key has a colon, so one that is lost in decoding takes a colon with it."""
    colons = text.count(b":")
    if b"\\u003" in text:
        colons += text.count(b"\\u003a") + text.count(b"\\u003A")
    try:
        return _encode(_decode(text)).count(b":") != colons
    except (ValueError, msgspec.MsgspecError):
        return True


def first_repeat(keys: list[str]) -> str | None:
    seen = set()
    for key in keys:
        if key in seen:
            return key
        seen.add(key)
    return None


def _check(pairs: list[tuple[str, Any]]) -> None:
    if (key := first_repeat([key for key, _ in pairs])) is not None:
        raise _RepeatedError(key)
