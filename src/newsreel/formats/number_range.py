"""Which type holds a set of numbers without changing any of them."""

import functools
import itertools
import operator
import re
from decimal import Decimal
from typing import NamedTuple

import msgspec

from newsreel.formats.digits import keeps
from newsreel.model.schema import MAX_PRECISION, DataType

NUMBER_KINDS = ("int", "bigint", "float", "double", "decimal")
# A double keeps any 15 digits. Programs print doubles with up to 17.
_SAFE_DIGITS, _PRINTED_DIGITS = 15, 17
# Nearer to zero, doubles have fewer digits.
_SAFE_SCALE = 300
# Numbers with their zeros and signs in the same places have one shape, and a column has few shapes.
_TO_SHAPE = bytes.maketrans(b"23456789E", b"11111111e")
_decode_doubles = msgspec.json.Decoder(float).decode_lines
_decode_integers = msgspec.json.Decoder(int).decode_lines
_encode_lines = msgspec.json.Encoder().encode_lines


class _Digits(NamedTuple):
    """Those before any exponent. `floating` is for an exponent, NaN or an infinity."""

    whole: int
    scale: int
    significant: int
    has_point: bool
    floating: bool


class NumberRange:
    def __init__(self) -> None:
        self.has_point = False
        self.has_negative = False
        self._whole_digits = 0
        self._scale = 0
        self._bits = 32
        self._needs_float = False
        self.double_rounds = False

    def add(self, lines: bytes) -> None:
        """Take in numbers spelt as in -1234.5e3, one on each line."""
        self.has_negative |= lines.startswith(b"-") or b"\n-" in lines
        is_doubtful, whole = False, 0
        for digits in set(map(_digits_of, set(lines.translate(_TO_SHAPE).split()))):
            self.has_point |= digits.has_point or digits.floating
            is_doubtful |= digits.significant > (0 if digits.floating else _SAFE_DIGITS)
            if digits.floating:
                self._needs_float = True
                continue
            is_doubtful |= digits.scale > _SAFE_SCALE
            limit = _SAFE_DIGITS if digits.whole >= _SAFE_DIGITS - 1 else _PRINTED_DIGITS
            self.double_rounds |= digits.significant > limit
            self._whole_digits = max(self._whole_digits, digits.whole)
            self._scale = max(self._scale, digits.scale)
            whole = max(whole, min(digits.whole, MAX_PRECISION))
        if is_doubtful and not self.double_rounds:
            self.double_rounds = not _are_doubles(lines)
        if not (self._scale or self._needs_float):
            fewest, most = (_bits_of(n) for n in (10**whole // 10, 10**whole - 1))
            if most > self._bits:
                self._bits = max(self._bits, most if fewest == most else _bits_for(lines))

    def type(self, near: DataType | None) -> DataType | None:
        """A type for all the numbers, as like `near` as may be. None if only text holds them."""
        wanted = near.kind if near else ""
        are_whole = not (self._scale or self._needs_float)
        if wanted in ("float", "double") and not self.double_rounds:
            return near
        if wanted == "decimal" and not self._needs_float:
            return self._decimal()
        if are_whole and (wanted in ("int", "bigint") or not self.has_point):
            if self._bits > 64:
                return None
            if wanted not in ("float", "double"):
                return DataType("int" if (wanted, self._bits) == ("int", 32) else "bigint")
        if not self.double_rounds:
            return DataType("double")
        return None if self._needs_float else self._decimal()

    def _decimal(self) -> DataType | None:
        precision = max(self._whole_digits + self._scale, 1)
        return DataType("decimal", precision, self._scale) if precision <= MAX_PRECISION else None


@functools.lru_cache(maxsize=1 << 14)
def _digits_of(shape: bytes) -> _Digits:
    if shape[-1:].isalpha():
        return _Digits(0, 0, 0, False, True)
    mantissa, exponent, _ = shape.lstrip(b"-0").partition(b"e")
    whole, point, fraction = mantissa.partition(b".")
    fraction = fraction.rstrip(b"0")
    significant = len((whole + fraction).lstrip(b"0"))
    return _Digits(len(whole), len(fraction), significant, bool(point), bool(exponent))


def _bits_of(number: int) -> int:
    return 32 if number < 1 << 31 else 64 if number < 1 << 63 else 128


def _bits_for(lines: bytes) -> int:
    """The width of an integer that holds these, whose fractions are all zero."""
    if b"." in lines:
        lines = re.sub(rb"(?m)^-?\.0*$|\.0*$", b"", lines)
    numbers = _decode_integers(lines)
    return _bits_of(max(max(numbers), ~min(numbers)))


def _are_doubles(lines: bytes) -> bool:
    """Whether each number is what some double prints as, and so loses nothing by being one."""
    texts = lines.split()
    try:
        doubles = _decode_doubles(lines)
    except msgspec.DecodeError:
        doubles = list(map(float, texts))  # Such as .5, NaN or 1e999.
    # Most programs print the fewest digits that tell a double apart, as this does.
    differ = map(operator.ne, texts, _encode_lines(doubles).split())
    others = itertools.compress(zip(texts, doubles, strict=True), differ)
    return all(itertools.starmap(_prints_as, others))


def _prints_as(text: bytes, double: float) -> bool:
    return b"%.17g" % double == text or keeps("double", Decimal(text.decode()))
