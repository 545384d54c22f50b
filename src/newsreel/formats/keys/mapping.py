"""Which partition a key belongs to. The hash and both rules are Gazette's."""

import datetime
import decimal
import functools
import operator
import uuid
from collections.abc import Sequence
from typing import Any

from newsreel.model.errors import InvalidInputError, suggestion

MAPPINGS = ("modulo", "rendezvous", "random")
FNV_START = 0x811C9DC5
FNV_PRIME = 0x01000193


def check_mapping(mapping: str) -> None:
    if mapping not in MAPPINGS:
        raise InvalidInputError(
            f"{mapping!r} is not a key mapping. Use one of {', '.join(MAPPINGS)}."
            + suggestion(str(mapping), MAPPINGS)
        )


def fnv1a(data: bytes) -> int:
    digest = FNV_START
    for byte in data:
        digest = (digest ^ byte) * FNV_PRIME & 0xFFFFFFFF
    return digest


def key_bytes(key: Any) -> bytes:
    """What is hashed. Equal numbers give equal bytes, so 7, 7.0 and "7" share a partition."""
    match key:
        case str():
            return key.encode(errors="surrogatepass")
        case bytes() | bytearray() | memoryview():
            return bytes(key)
        case None:
            return b""
        case bool():
            return b"true" if key else b"false"
        case float():
            return b"%d" % key if key.is_integer() else key_bytes(decimal.Decimal(str(key)))
        case decimal.Decimal():
            text = f"{key:f}" if key else "0"
            return (text.rstrip("0").rstrip(".") if "." in text else text).encode()
        case datetime.datetime() if key.tzinfo:
            return key.astimezone(datetime.UTC).isoformat().replace("+00:00", "Z").encode()
        # A column of dates may be widened to one of times.
        case datetime.datetime() if key.time() == datetime.time.min:
            return key_bytes(key.date())
        case datetime.date():
            return key.isoformat().encode()
        case uuid.UUID():
            return str(key).encode()
        case tuple() | list():
            return b"\0".join(map(key_bytes, key))
        case _ if hasattr(key, "__index__"):
            return b"%d" % operator.index(key)
    raise InvalidInputError(
        f"a {type(key).__name__} cannot be a key. Use text, bytes, a number, a date or a tuple."
    )


@functools.lru_cache(maxsize=1 << 14)
def journal_hash(name: str) -> int:
    return fnv1a(name.encode())


def partition_of(key: Any, journals: Sequence[str], mapping: str = "modulo") -> int:
    """An index into `journals`, which are in ascending order of name."""
    digest = fnv1a(key_bytes(key))
    if mapping == "modulo":
        return digest % len(journals)
    check_keyed_mapping(mapping)
    weights = [digest ^ journal_hash(name) for name in journals]
    return weights.index(max(weights))


def check_keyed_mapping(mapping: str) -> None:
    check_mapping(mapping)
    if mapping == "random":
        raise InvalidInputError("random mapping takes no key. Use modulo or rendezvous.")
