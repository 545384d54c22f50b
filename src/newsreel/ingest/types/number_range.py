"""Which type holds a set of numbers without changing any of them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.ingest.types.spellings import matches
from newsreel.model.schema import MAX_PRECISION, DataType

NUMBER_KINDS = ("int", "bigint", "float", "double", "decimal")
# A double keeps any 15 digits. Programs print doubles with up to 17.
_SAFE_DIGITS, _PRINTED_DIGITS = 15, 17
_SAFE_FLOAT_DIGITS = 6


class NumberRange:
    def __init__(self) -> None:
        self.has_point = False
        self.has_negative = False
        self._whole_digits = 0
        self._scale = 0
        self._bits = 32
        self._needs_float = False  # an exponent, NaN or an infinity
        self._float_rounds = False
        self.double_rounds = False

    def add(self, numbers: pa.Array) -> None:
        """Take in numbers spelt as in -1234.5e3."""
        numbers = numbers.drop_null()
        floating = matches(numbers, "[a-zA-Z]")
        if floating.true_count:
            self._add_floating(numbers.filter(floating))
            numbers = numbers.filter(pc.invert(floating))
        if not len(numbers):
            return
        self.has_negative |= bool(pc.starts_with(numbers, "-").true_count)
        digits = pc.ascii_ltrim(numbers, "-0")
        point = pc.find_substring(digits, ".").to_numpy()
        has_point = point >= 0
        whole = np.where(has_point, point, _lengths(digits))
        scale = np.where(has_point, _lengths(pc.ascii_rtrim(digits, "0")) - point - 1, 0)
        significant = np.where(whole > 0, whole + scale, _lengths(pc.ascii_trim(digits, ".0")))
        limit = np.where(whole >= _SAFE_DIGITS - 1, _SAFE_DIGITS, _PRINTED_DIGITS)
        self.double_rounds |= bool((significant > limit).any())
        self._float_rounds |= bool(significant.max() > _SAFE_FLOAT_DIGITS)
        self.has_point |= bool(has_point.any())
        self._whole_digits = max(self._whole_digits, int(whole.max()))
        self._scale = max(self._scale, int(scale.max()))
        if not self._scale:
            self._add_bits(numbers.filter(whole > 9))

    def _add_floating(self, numbers: pa.Array) -> None:
        self._needs_float = self.has_point = True
        numbers = numbers.filter(matches(numbers, "[1-9].*[eE]"))
        sizes = np.abs(numbers.cast(pa.float64()).to_numpy())
        self.double_rounds |= bool((np.isinf(sizes) | (sizes == 0)).any())
        self._float_rounds |= bool(
            matches(numbers, rf"(\d\.?){{{_SAFE_FLOAT_DIGITS + 1}}}").true_count
        )

    def _add_bits(self, numbers: pa.Array) -> None:
        if not len(numbers):
            return
        if self.has_point:
            numbers = pc.replace_substring_regex(numbers, r"\.0*$", "")
        try:
            span = pc.min_max(numbers.cast(pa.int64())).as_py()
            bits = 32 if -(1 << 31) <= span["min"] <= span["max"] < 1 << 31 else 64
        except pa.ArrowInvalid:
            bits = 128
        self._bits = max(self._bits, bits)

    def rounds(self, kind: DataType) -> bool:
        """Whether `kind` is a float or a double that may not keep all their digits."""
        if kind.kind == "float":
            return self._float_rounds or self.double_rounds
        return kind.kind == "double" and self.double_rounds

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


def _lengths(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_length(texts).to_numpy())
