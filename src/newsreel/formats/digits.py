"""Whether a float or a double keeps a number's digits, and why a time fits no column."""

import math
import re
import struct
from decimal import Decimal

# Up to here, these types hold every integer.
EXACT_INTEGERS = {"float": 1 << 24, "double": 1 << 53}

_FLOAT = struct.Struct("<f")
_LEAST_NORMAL_FLOAT = 2.0**-126
_TOO_LARGE = 2.0**128 - 2.0**103
_TO_SHAPE = bytes.maketrans(b"123456789.E", b"0000000000e")
_CLOCK = re.compile(r"\d[Tt ,]+(\d\d?):\d\d(?::(\d\d)(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b)? ?(.*)")
_OFFSET = re.compile(r"[Zz]|UTC|GMT|[-+][\d:]+")


def keeps(kind: str, number: int | float | Decimal) -> bool:
    """Whether a "float" or a "double" gives the number back.

    No binary number is 0.1, so a fraction is kept if the nearest one prints as it. An integer
    counts things or names them, and must be held exactly.
    """
    if kind == "float" and type(number) is float and _has_six_digits(number):
        return True
    try:
        double = float(number)
        held = double if kind == "double" else _single(double)
    except OverflowError:
        return False
    if isinstance(number, Decimal):
        text = str(number)
        if text.lstrip("-").isdigit():
            return number == Decimal(held)
        if not _prints_as(text, double):
            return False
    elif isinstance(number, int):
        return number == held
    return held == double or math.isnan(double) or _is_shortest_float(double)


def may_be_beyond_double(text: bytes) -> bool:
    """Whether it has a run of over 15 digits, or an exponent of three."""
    shape = text.translate(_TO_SHAPE, b"+-")
    return shape.rfind(b"0" * 16) >= 0 or shape.rfind(b"0e000") >= 0


def _has_six_digits(number: float) -> bool:
    return 1e-37 < abs(number) < 1e38 and float(f"{number:.6g}") == number


def _single(number: float) -> float:
    return float(_FLOAT.unpack(_FLOAT.pack(number))[0])


def _prints_as(text: str, double: float) -> bool:
    """With the fewest digits that tell it apart, or with more, as printf's %.17g gives."""
    if text == repr(double) or text[-1].isalpha():
        return True
    given, count = Decimal(text), _significant(text)
    return given == Decimal(repr(double)) or given == Decimal(f"{double:.{count}g}")


def _significant(text: str) -> int:
    return len(text.lower().partition("e")[0].replace(".", "").strip("-0"))


def _is_shortest_float(number: float) -> bool:
    shortest = shortest_float(number)
    if shortest == number:
        return True
    # Above a power of two floats lie wider apart, and fewer digits than printf's may name one.
    is_at_step = abs(math.frexp(_single(number))[0]) == 0.5
    return is_at_step and _significant(repr(number)) < _significant(repr(shortest))


def shortest_float(number: float) -> float:
    """The fewest digits that give the same 32 bits, so that the float 0.1 is 0.1."""
    bits = _FLOAT.pack(number)
    [single] = _FLOAT.unpack(bits)
    # A float keeps any six digits, and %g leaves out the zeros among them.
    for digits in range(6 if abs(single) >= _LEAST_NORMAL_FLOAT else 1, 10):
        short = float(f"{single:.{digits}g}")
        if abs(short) < _TOO_LARGE and _FLOAT.pack(short) == bits:
            return short
    return number


def stored_float(number: float) -> float:
    """32 bits as their writer will have spelled them: a whole number exactly, others briefly."""
    return number if EXACT_INTEGERS["float"] <= abs(number) < 1 << 63 else shortest_float(number)


def why_not_time(kind: str, text: str) -> str:
    """What keeps a spelled time out of a column of dates or timestamps, if that is plain."""
    if kind not in ("date", "timestamp", "timestamp_ntz"):
        return ""
    if re.match(r"0000-|[-+]?\d{5,}-\d\d-|-\d{4}-|<value out of range", text):
        return "it is outside the years 1 to 9999"
    clock = _CLOCK.search(text)
    hour, second, zone = clock.groups() if clock else ("", "", "")
    if kind == "date":
        return "it has a time of day" if clock else ""
    if hour == "24":
        return "the hour 24 must be written as 00 of the next day"
    if second == "60":
        return "no table holds a leap second"
    if zone and not _OFFSET.fullmatch(zone):
        return "its time zone must be Z or an offset, such as +01:00"
    if kind == "timestamp_ntz":
        return "it has a time zone, and the column takes none" if zone else ""
    if zone:
        is_at_edge = text.startswith(("0001-01-01", "9999-12-31"))
        return "in UTC it is outside the years 1 to 9999" if is_at_edge else ""
    is_time = clock or re.fullmatch(r"\d{4}-\d\d-\d\d", text)
    return "it needs a time zone, as in 2024-01-31T12:00:00Z" if is_time else ""
