"""The ways in which text spells numbers, truth values and times.

Each spelling reads a whole column at once. A value that it cannot read exactly becomes null.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.codec import arrow_type
from newsreel.model.schema import DataType

_EXPONENT = r"(?:[eE][-+]?\d{1,3})?"
_GROUP_MARKS = " '\u00a0\u202f\u2009\u2019"
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    name: number
    for number, month in enumerate(_MONTHS, 1)
    for name in (month, month[:3], str(number), f"{number:02}")
} | {"sept": 9}
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})0*)?)?(?: ?(?P<half>[AaPp])[Mm])?"
    r"(?: ?(?P<zone>Z|UTC|GMT|(?P<sign>[-+])(?P<zone_hours>\d\d)"
    r"(?::?(?P<zone_minutes>\d\d)(?::(?P<zone_seconds>[0-5]\d))?)?))?)?"
)
_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_MONTH_NAME = r"(?P<month>[A-Za-z]{3,9})\.?"
_ANY_DATE = r"^\d+[-/.]\d+[-/.]\d|[A-Za-z].*[- ]\d{4}"
_ISO_TIME = r"^[1-8]\d{3}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?"
_ISO = {
    "date": r"^[1-9]\d{3}-\d\d-\d\d$",
    "timestamp_ntz": _ISO_TIME + "$",
    "timestamp": _ISO_TIME + r"(Z|[-+]\d\d:\d\d)$",
}
TIME_KINDS = ("date", "timestamp_ntz", "timestamp")


@dataclass(frozen=True)
class Spelling:
    """`read` gives numbers as plain text such as -1234.5, and other kinds as their values."""

    kind: str  # "number", "boolean", or a type of time
    style: str
    read: Callable[[pa.Array], pa.Array]

    @property
    def name(self) -> str:
        return f"{self.kind} {self.style}".strip()


def read_each(spellings: Sequence[Spelling], values: pa.Array) -> dict[str, pa.Array]:
    """By the spellings' names, leaving out those that read none of the values."""
    # Compiling the many patterns for times costs more than running them on a short column.
    is_worth_asking = sum(spelling.kind in TIME_KINDS for spelling in spellings) > 2
    if is_worth_asking and not matches(values, _ANY_DATE).true_count:
        spellings = [spelling for spelling in spellings if spelling.kind not in TIME_KINDS]
    readings = {spelling.name: spelling.read(values) for spelling in spellings}
    return {name: read for name, read in readings.items() if read.null_count < len(values)}


def matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, pattern)


def only(values: pa.Array, keep: pa.Array) -> pa.Array:
    """`values`, with null where `keep` is not true."""
    if keep.true_count == len(values):
        return values
    return pc.if_else(keep, values, pa.scalar(None, values.type))


def as_lines(texts: pa.Array) -> bytes:
    """Those that are not null, with a line break between them."""
    texts = texts.drop_null()
    as_one_list = pa.ListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(as_one_list, "\n")[0].as_buffer())


def each_or_null(
    convert: Callable[[pa.Array], pa.Array], values: pa.Array, target: pa.DataType
) -> pa.Array:
    """Arrow fails a whole column for one value, so halve it until that value is alone."""
    try:
        return convert(values)
    except (ValueError, pa.ArrowException):
        if len(values) <= 1:
            return pa.nulls(len(values), target)
    halves = values[: len(values) // 2], values[len(values) // 2 :]
    return pa.concat_arrays([each_or_null(convert, half, target) for half in halves])


def _read_number(values: pa.Array, *, point: str, group: str, zeros: bool = False) -> pa.Array:
    """Without `zeros`, 007 and +4712345678 are identifiers, not numbers."""
    whole = r"\+?\d+" if zeros else r"0|[1-9]\d*"
    fraction = rf"[{point}]\d+"
    plain = r"^-?(?:0|[1-9]\d*)" + (f"(?:{fraction})?$" if point == "." else "$")
    if not matches(values, plain).false_count:
        return values
    values = pc.replace_substring(values, "\u2212", "-")
    mark = f"[{group}{_GROUP_MARKS}]"
    digits = rf"(?:{whole}|[1-9]\d{{0,2}}(?:{mark}\d{{3}})+)"
    pattern = (
        f"^(?:(?:-?{digits}|[-+]?{digits}?{fraction}){_EXPONENT}"
        r"|\+(?:0|[1-9]\d{0,3})|NaN|nan|NAN|[-+]?(?i:inf(?:inity)?))$"
    )
    numbers = pc.replace_substring_regex(only(values, matches(values, pattern)), mark, "")
    return pc.ascii_ltrim(pc.replace_substring(numbers, point, "."), "+")


def _read_boolean(values: pa.Array) -> pa.Array:
    return only(values, matches(values, "^(?i:true|false)$")).cast(pa.bool_())


def _read_time(values: pa.Array, *, kind: str, date: str, iso: bool = False) -> pa.Array:
    target = arrow_type(DataType(kind))
    if iso and not matches(values, _ISO[kind]).false_count:
        return each_or_null(lambda part: part.cast(target), values, target)
    pattern = f"^{date}{_TIME}$"
    values = only(values, matches(values, pattern))
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    found = pc.extract_regex(values, pattern)
    parts = {
        field.name: column.fill_null("")
        for field, column in zip(found.type, found.flatten(), strict=True)
    }
    days, is_date = _days(parts)
    has_time, has_zone = (_numpy(pc.not_equal(parts[name], "")) for name in ("hour", "zone"))
    if kind == "date":
        return pa.array(days.astype(np.int32), target, mask=~is_date | has_time)
    microseconds, is_time = _microseconds(parts)
    valid = is_date & is_time & (has_zone == (kind == "timestamp"))
    moments = days * 86_400_000_000 + microseconds
    # An offset can carry the first or the last day of the calendar off its end.
    years = moments.astype("datetime64[us]").astype("datetime64[Y]").astype(np.int64) + 1970
    return pa.array(moments, target, mask=~valid | (years < 1) | (years > 9999))


def _numpy(values: pa.Array) -> np.ndarray:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _integers(digits: pa.Array) -> np.ndarray:
    return _numpy(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))


def _days(parts: dict[str, pa.Array]) -> tuple[np.ndarray, np.ndarray]:
    """Days since 1970, and which of them the calendar has."""
    year, day = _integers(parts["year"]), _integers(parts["day"])
    known = pc.index_in(pc.ascii_lower(parts["month"]), pa.array(list(_MONTH_NUMBERS)))
    month = _numpy(pa.array(list(_MONTH_NUMBERS.values())).take(known).fill_null(0))
    months = (year - 1970) * 12 + month - 1
    first, following = (
        m.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
        for m in (months, months + 1)
    )
    return first + day - 1, (year > 0) & (month > 0) & (day > 0) & (day <= following - first)


def _microseconds(parts: dict[str, pa.Array]) -> tuple[np.ndarray, np.ndarray]:
    """Microseconds since midnight UTC, and which of them a clock can show."""
    hour, minute, second, zone_hours, zone_minutes = (
        _integers(parts[name])
        for name in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    am, pm = (_numpy(pc.equal(pc.ascii_lower(parts["half"]), half)) for half in "ap")
    valid = np.where(am | pm, (hour >= 1) & (hour <= 12), hour < 24)
    valid &= (minute < 60) & (second < 60) & (zone_hours < 24) & (zone_minutes < 60)
    hour = np.where(am | pm, hour % 12 + 12 * pm, hour)
    east = (zone_hours * 60 + zone_minutes) * 60 + _integers(parts["zone_seconds"])
    east *= np.where(_numpy(pc.equal(parts["sign"], "-")), -1, 1)
    seconds = (hour * 60 + minute) * 60 + second - east
    return seconds * 1_000_000 + _integers(pc.ascii_rpad(parts["fraction"], 6, "0")), valid


_DATES = {
    "ymd": f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    "dmy": f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}",
    # Nobody puts the month first with dots, so 01.02.2024 has one reading.
    "mdy": f"{_MONTH}[-/]{_DAY}[-/]{_YEAR}",
    "day and month name": rf"{_DAY}\.?[- ]{_MONTH_NAME}[- ]{_YEAR}",
    "month name and day": f"{_MONTH_NAME} {_DAY},? {_YEAR}",
}
# In order of preference, where several read a whole column.
INFERRED = (
    Spelling("number", "point", partial(_read_number, point=".", group=",")),
    Spelling("number", "comma", partial(_read_number, point=",", group=".")),
    Spelling("boolean", "", _read_boolean),
    *(
        Spelling(kind, style, partial(_read_time, kind=kind, date=date, iso=style == "ymd"))
        for kind in TIME_KINDS
        for style, date in _DATES.items()
    ),
)
# Only for a column that --type calls a number.
ZERO_PADDED = Spelling("number", "padded", partial(_read_number, point=".", group="", zeros=True))
# For strings of JSON and Parquet, where nothing tells whether 1,234 has a decimal comma.
UNGROUPED = Spelling("number", "ungrouped", partial(_read_number, point=".", group=""))
SPELLINGS = {spelling.name: spelling for spelling in (*INFERRED, ZERO_PADDED, UNGROUPED)}
