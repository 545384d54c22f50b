"""Durations, sizes and times as people write them."""

import contextlib
import datetime
import math
import numbers
import re
import time
from decimal import Decimal
from typing import TypeAlias

from newsreel.model.errors import InvalidInputError

# Decimals, because floats would read 4.1MB as 4,099,999 bytes and change a duration on rereading.
_SECONDS = {"ns": "1e-9", "us": "1e-6", "µs": "1e-6", "ms": "1e-3"}
_SECONDS |= {"s": "1", "m": "60", "h": "3600", "d": "86400"}
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ns|us|µs|ms|s|m|h|d)\s*")
_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_duration(text: str) -> float:
    """Seconds in a Go-style duration such as `1m30s` or `720h`; `d` means 24 hours."""
    body = text.strip()
    if body == "0":
        return 0.0
    sign = -1 if body.startswith("-") else 1
    body = body.removeprefix("-")
    if not body or _DURATION_PART.sub("", body):
        raise InvalidInputError(f"{text!r} is not a duration. Write one like 30s, 10m or 720h.")
    parts = _DURATION_PART.findall(body)
    return sign * float(sum(Decimal(number) * Decimal(_SECONDS[unit]) for number, unit in parts))


def format_duration(seconds: float) -> str:
    """The spelling that Go, and so Gazette, reads and writes."""
    whole, nanoseconds = divmod(round(Decimal(repr(abs(seconds))) * 10**9), 10**9)
    minutes, rest = divmod(whole, 60)
    hours, minutes = divmod(minutes, 60)
    text = f"{rest}.{nanoseconds:09}".rstrip("0").rstrip(".") + "s"
    if hours or minutes:
        text = f"{minutes}m{text}"
    return ("-" if seconds < 0 else "") + (f"{hours}h{text}" if hours else text)


def parse_size(text: str) -> int:
    """Bytes in a size such as `4096`, `64MiB` or `1 GB`."""
    match = _SIZE.fullmatch(text.strip())
    # Without a unit, 1.024 is more likely a thousands separator than a fraction of a byte.
    if match is None or ("." in match[1] and not match[2]):
        raise InvalidInputError(f"{text!r} is not a size. Write one like 4096, 64MiB or 1GB.")
    number, scale, binary = match.groups()
    power = "kmgt".index(scale.lower()) + 1 if scale else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_time(seconds: float) -> str:
    """A Unix time in UTC, to the second."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


Time: TypeAlias = datetime.datetime | float | str

_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_LAST_MICROS = (1 << 62) - 1


def unix_seconds(what: str, time: Time) -> float:
    """The one reading of a time that a user gives. `what` is the name that it was given under."""
    if isinstance(time, str):
        return parse_time(time)
    if isinstance(time, datetime.datetime):
        if time.utcoffset() is None:
            raise InvalidInputError(
                f"{what} is a datetime with no zone, so {time} could be local time or UTC. Write "
                "datetime.now(UTC), or add .astimezone() for local time or .replace(tzinfo=UTC)."
            )
        return time.timestamp()
    if not is_number(time):
        raise InvalidInputError(
            f"{what} must be a datetime, unix seconds or text such as '36h', not {time!r}."
        )
    return float(time)


def unix_micros(what: str, time: Time) -> int:
    """As records' times are kept. None of those is before 1970."""
    return round(min(max(0.0, unix_seconds(what, time)) * 1e6, _LAST_MICROS))


def as_datetime(micros: int) -> datetime.datetime:
    return _EPOCH + micros * _MICROSECOND


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def parse_time(text: str) -> float:
    """Unix seconds of a date, a time (UTC unless it names a zone), or an age such as 36h."""
    text = text.strip()
    with contextlib.suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d", text):
            moment = datetime.datetime.fromisoformat(text.upper())
            return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
        # A bare number could be an offset, a year or seconds.
        if text[:1].isdigit() and text[-1].isalpha():
            return time.time() - parse_duration(text)
    raise InvalidInputError(
        f"{text!r} is not a time. Write 2024-01-31, 2024-01-31T12:00:00Z, or an age such as 36h."
    )
