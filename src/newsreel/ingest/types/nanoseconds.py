"""Times that may be finer than a table's microseconds: cut short, as text, or as a count."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import TEXT, concat, keep_where
from newsreel.formats.arrow.nested import parts_of, with_parts
from newsreel.ingest.types.spellings import matches, only

# Parquet's INT96 has nanoseconds in any year, which no type of Arrow's holds. This pair does.
_PAIR = ["newsreel:microseconds", "newsreel:nanoseconds"]
FINER = r":\d\d[.,]\d{6}0*[1-9]"
_MOST_MICROSECONDS = 2**63 // 1000


def are_times(column: pa.Array) -> bool:
    is_pair = pa.types.is_struct(column.type) and column.type.names == _PAIR
    return bool(is_pair or pa.types.is_timestamp(column.type))


def joined(coarse: pa.Array, fine: pa.Array) -> pa.Array:
    """A column from two readings: in microseconds, and in nanoseconds that may have wrapped."""
    if coarse.type == fine.type:
        return coarse
    if parts := parts_of(coarse):
        pairs = zip(parts, parts_of(fine), strict=True)
        return with_parts(coarse, [joined(one, other) for (_, one), (_, other) in pairs])
    rest = _ticks(fine) - _ticks(coarse) * 1000  # This wraps in the same way.
    if not rest.any():
        return coarse
    return pa.StructArray.from_arrays([coarse, pa.array(rest)], _PAIR, mask=coarse.is_null())


def split(times: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The times, cut to the microsecond, and the nanoseconds that each has beyond that."""
    if pa.types.is_struct(times.type):
        coarse, rest = times.flatten()
        return coarse, _ticks(rest)
    target = pa.timestamp("us", times.type.tz)
    if times.type.unit != "ns":
        return times.cast(target), np.zeros(len(times), np.int64)
    whole, rest = np.divmod(_ticks(times), 1000)
    return keep_where(times.is_valid(), pa.array(whole, target)), rest


def as_text(times: pa.Array, rest: np.ndarray) -> pa.Array:
    """ISO 8601, with nine digits after the point."""
    coarse = np.datetime_as_string(_ticks(times).view("datetime64[us]"))
    last = pc.ascii_lpad(pa.array(rest).cast(TEXT), 3, "0")
    text = concat(pa.array(coarse, TEXT), last, "Z" if times.type.tz else "")
    return keep_where(times.is_valid(), text.cast(pa.string()))


def as_count(times: pa.Array, rest: np.ndarray) -> pa.Array:
    """Nanoseconds since 1970, or null where a bigint cannot hold them."""
    ticks = _ticks(times)
    counts = ticks * 1000 + rest
    fits = (np.abs(ticks) <= _MOST_MICROSECONDS + 1) & ((counts < 0) == (ticks < 0))
    return keep_where(times.is_valid(), pa.array(counts, mask=~fits))


def are_finer(texts: pa.Array) -> pa.Array:
    """Which of them spell a time with more than whole microseconds."""
    return matches(texts, FINER)


def cut_text(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"(:\d\d[.,]\d{6})\d+", r"\1")


def split_text(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """As `split`, for spelled times. One that is finer than a nanosecond becomes null."""
    digits = pc.struct_field(pc.extract_regex(texts, r":\d\d[.,]\d{6}(?P<rest>\d{1,3})"), "rest")
    rest = pc.ascii_rpad(digits.fill_null(""), 3, "0").cast(pa.int64())
    is_whole = pc.invert(matches(texts, r":\d\d[.,]\d{9}0*[1-9]"))
    return cut_text(only(texts, is_whole)), _ticks(rest)


def _ticks(column: pa.Array) -> np.ndarray:
    return np.asarray(column.view(pa.int64()).fill_null(0).to_numpy())
