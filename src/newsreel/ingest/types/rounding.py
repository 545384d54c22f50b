"""The changes to numbers and times that `--round` and `--type` allow."""

from decimal import Decimal

import pyarrow as pa

from newsreel.formats.arrow.buffers import TEXT
from newsreel.formats.arrow.nested import parts_of, with_parts
from newsreel.formats.arrow.types import arrow_type, cast_exactly, conform, would_round
from newsreel.formats.digits import EXACT_INTEGERS
from newsreel.formats.number_range import NUMBER_KINDS
from newsreel.formats.values import fitter
from newsreel.ingest.types import nanoseconds
from newsreel.ingest.types.spellings import each_or_null, only
from newsreel.model.schema import DataType


def rounded(numbers: pa.Array, kind: DataType) -> pa.Array:
    """The nearest of `kind` to numbers or their texts. Raises ValueError if one is too large."""
    texts = numbers.cast(TEXT)
    if kind.kind in EXACT_INTEGERS:
        return cast_exactly(texts, kind)
    fit = fitter(kind, writing=True, path="value", rounding=True)
    return pa.array([text and fit(Decimal(text)) for text in texts.to_pylist()], arrow_type(kind))


def without_rounded(numbers: pa.Array, kind: DataType) -> pa.Array:
    """With null for those that a float or a double would change."""
    if kind.kind not in EXACT_INTEGERS:
        return numbers
    return only(numbers, pa.array(~would_round(numbers, kind)))


def from_typed(given: pa.Array, kind: DataType, rounds: bool) -> pa.Array:
    """A column of Parquet or Avro as `kind`, with null for the values that do not fit."""

    def whole(part: pa.Array) -> pa.Array:
        return conform(_adapted(part, kind, rounds), kind, "")

    def scalars(part: pa.Array) -> pa.Array:
        return conform(_scalars(part, kind, rounds), kind, "")

    # A scalar's misfits are found all at once, since every one of a column may be such.
    is_nested = kind.fields or kind.element
    return each_or_null(whole if is_nested else scalars, given, arrow_type(kind))


def with_times_as_text(column: pa.Array) -> pa.Array:
    if nanoseconds.are_times(column):
        return nanoseconds.as_text(*nanoseconds.split(column))
    parts = [with_times_as_text(part) for _, part in parts_of(column)]
    return with_parts(column, parts) if parts else column


def _adapted(column: pa.Array, kind: DataType, rounds: bool) -> pa.Array:
    """Raises ValueError if a value anywhere inside it does not fit."""
    if nanoseconds.are_times(column) or not (parts := parts_of(column)):
        values = _scalars(column, kind, rounds)
        if values.null_count > column.null_count:
            raise ValueError("a value would change")
        return values
    kinds: dict[str | None, DataType | None] = {None: kind.element, **dict(kind.fields)}
    inner = [_adapted(part, k, rounds) if (k := kinds.get(name)) else part for name, part in parts]
    return with_parts(column, inner)


def _scalars(column: pa.Array, kind: DataType, rounds: bool) -> pa.Array:
    """Ready for `conform`, with null for those that would lose digits and may not."""
    if nanoseconds.are_times(column):
        times, rest = nanoseconds.split(column)
        if kind.kind == "string":
            return nanoseconds.as_text(times, rest)
        if kind.kind == "bigint":
            return nanoseconds.as_count(times, rest)
        return times if rounds else only(times, pa.array(rest == 0))
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    are_numbers = kind.kind in NUMBER_KINDS and any(test(column.type) for test in tests)
    if not are_numbers or column.type == arrow_type(kind):
        return column
    return rounded(column, kind) if rounds else without_rounded(column, kind)
