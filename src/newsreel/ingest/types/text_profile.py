"""Learns, over a whole file, how a column of text can be read."""

import functools
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.number_range import NUMBER_KINDS, NumberRange
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.report import shown
from newsreel.ingest.types.names import words_of
from newsreel.ingest.types.nanoseconds import are_finer, cut_text
from newsreel.ingest.types.spellings import INFERRED, Spelling, as_lines, matches, read_each
from newsreel.model.schema import DataType

STRING = DataType("string")
# Pairs of styles that can read one text as two values, and the flag that chooses.
RIVALS = {"point": "comma", "comma": "point", "dmy": "mdy", "mdy": "dmy"}
_FLAGS = {
    "point": "--decimal point or --decimal comma",
    "dmy": "--date-order dmy or --date-order mdy",
}
_CLEARLY_TEXT = 20
_VERSION = r"^(0|[1-9]\d?)\.(0|[1-9]\d?)$"
_VERSION_NAMES = {"version", "versions", "ver", "release", "firmware"}
_AMOUNT_NAMES = {
    *("price", "amount", "cost", "total", "fee", "fare", "tax", "tip", "balance", "discount"),
    *("rate", "ratio", "percent", "score", "value", "weight", "height", "length", "width"),
    *("distance", "temp", "temperature", "usd", "eur", "gbp"),
}
# Text that its owner probably thinks of as numbers or times.
_NEARLY_TYPED = {
    r"^-?[$€£¥] ?-?\d[\d.,]*$|^-?\d[\d.,]* ?[%$€£¥]$": "has a unit beside its number",
    r"^\d\d?[-/]\d\d?[-/]\d\d( |$)": "has a year of two digits",
    r"^\d{4}-\d\d-\d\d[T ]\d\d:": "is not a time of day with a known offset",
}


@dataclass
class _Candidate:
    spelling: Spelling
    fits: int = 0
    misses: int = 0
    first_miss: tuple[int, str] | None = None
    numbers: NumberRange = field(default_factory=NumberRange)


class _Codes:
    """Tells ids, words and versions from the numbers that they can be read as."""

    def __init__(self, label: str) -> None:
        # Values alone cannot tell the price 3.10 from the version, but a name often does.
        words = words_of(label)
        self._is_named_version = bool(words) and words[-1] in _VERSION_NAMES
        self._is_named_amount = not _AMOUNT_NAMES.isdisjoint(words)
        self._dotted: str | None = None
        self._code: str | None = None
        self._has_digits = self._has_sure_number = False
        # None once a value is seen that is no version.
        self._versions: set[str] | None = set()
        self._first = ""

    def add(self, values: pa.Array) -> None:
        self._first = self._first or values[0].as_py()
        self._has_digits = self._has_digits or bool(matches(values, r"\d|^NaN$|^-").true_count)
        if not self._has_sure_number:
            self._has_sure_number = bool(matches(values, "[-+.,\u2212]").true_count)
            codes = values.filter(matches(values, r"^\d+[eE]\d+$"))
            self._code = self._code or (codes[0].as_py() if len(codes) else None)
        if self._is_named_version and not self._dotted:
            dotted = values.filter(matches(values, r"^\d+\.\d+$"))
            self._dotted = dotted[0].as_py() if len(dotted) else None
        if self._versions is not None:
            are_versions = not matches(values, _VERSION).false_count
            self._versions = self._versions | {*values.to_pylist()} if are_versions else None

    @property
    def are_words(self) -> bool:
        return bool(self._first) and not self._has_digits

    @property
    def remark(self) -> str:
        if not self._has_digits:
            return f"{shown(self._first)} may be a word"
        if self._code and not self._has_sure_number:
            return f"{shown(self._code)} may be an id"
        if self._dotted:
            return f"{shown(self._dotted)} may be a version"
        versions = set() if self._is_named_amount else self._versions or set()
        for version in sorted(one for one in versions if re.search(r"\.\d0$", one)):
            # 1.20 beside 1.2 would become one value, and 1.10 would come before 1.9.
            shorter = range(10) if version.endswith(".10") else [version[-2]]
            if any(f"{version[:-2]}{minor}" in versions for minor in shorter):
                return f"{shown(version)} may be a version"
        return ""


@dataclass(frozen=True)
class Parsing:
    """`type` holds every value. With a `doubt`, `spelling` is only one of two that might do."""

    type: DataType
    spelling: Spelling | None = None
    doubt: str = ""
    remark: str = ""


class TextProfile:
    def __init__(
        self,
        options: IngestOptions,
        markers: Sequence[str],
        kinds: Iterable[str] | None = None,
        label: str = "",
    ) -> None:
        ruled_out = {RIVALS[style] for style in (options.decimal, options.date_order) if style}
        self._spellings = [
            spelling
            for spelling in INFERRED
            if spelling.style not in ruled_out and (kinds is None or spelling.kind in kinds)
        ]
        self._candidates = [_Candidate(spelling) for spelling in self._spellings]
        self._markers = pa.array(["", *markers], pa.string())
        self._read_two_ways: dict[str, str] = {}
        self._has_comma = self._like_telephone = False
        self._codes = _Codes(label)
        self.markers_seen: set[str] = set()
        self.has_values = False
        self._remark = ""
        # A time with nanoseconds, if there is one. Spellings are tried without those digits.
        self._finer = ""
        self.may_round = False
        # Styles that the rest of the file, or a flag, speaks for.
        self.favoured = {style for style in (options.decimal, options.date_order) if style}

    @property
    def may_be_typed(self) -> bool:
        return bool(self._candidates)

    @property
    def has_only_words(self) -> bool:
        """Such as nan, which is a number if another file has numbers in the column."""
        return self._codes.are_words

    def add(self, column: pa.Array, lines: pa.Array) -> None:
        distinct = pc.unique(column).drop_null()
        values = pc.utf8_trim_whitespace(distinct)
        is_marker = pc.is_in(values, self._markers)
        if is_marker.true_count:
            self.markers_seen.update(filter(None, values.filter(is_marker).to_pylist()))
            distinct, values = (part.filter(pc.invert(is_marker)) for part in (distinct, values))
        if not len(values):
            return
        if not self.has_values:
            self._remark = _why_not_typed(values[0].as_py()[:200])
        self.has_values = True

        @functools.cache
        def place(index: int) -> tuple[int, str]:
            return lines[pc.index(column, distinct[index]).as_py()].as_py(), distinct[index].as_py()

        may_be_times = any(c.spelling.kind.startswith("timestamp") for c in self._candidates)
        if may_be_times and (is_finer := are_finer(values)).true_count:
            self._finer = self._finer or values.filter(is_finer)[0].as_py()
            values = cut_text(values)
        readings = read_each([candidate.spelling for candidate in self._candidates], values)
        for candidate in self._candidates:
            read = readings.get(candidate.spelling.name)
            misses = len(values) if read is None else read.null_count
            candidate.fits += len(values) - misses
            candidate.misses += misses
            if misses and candidate.first_miss is None:
                first_null = 0 if read is None else pc.index(read.is_null(), True).as_py()
                candidate.first_miss = place(first_null)
            if read is not None and candidate.spelling.kind == "number":
                candidate.numbers.add(as_lines(read))
        self._compare_rivals(values, readings)
        self._drop_hopeless()

    def _compare_rivals(self, values: pa.Array, readings: dict[str, pa.Array]) -> None:
        for candidate in self._candidates:
            kind, style = candidate.spelling.kind, candidate.spelling.style
            own, rival = (readings.get(f"{kind} {one}") for one in (style, RIVALS.get(style)))
            if own is not None and rival is not None and kind not in self._read_two_ways:
                differ = pc.not_equal(own, rival)
                if differ.true_count:
                    self._read_two_ways[kind] = values.filter(differ)[0].as_py()
        if any(candidate.spelling.kind == "number" for candidate in self._candidates):
            self._has_comma |= bool(pc.match_substring(values, ",").true_count)
            self._like_telephone |= bool(matches(values, r"^\+|\d \d").true_count)
            self._codes.add(values)

    def _drop_hopeless(self) -> None:
        best = max((candidate.fits for candidate in self._candidates), default=0)
        self._candidates = [
            candidate
            for candidate in self._candidates
            if 2 * candidate.fits >= best and (best or candidate.misses < _CLEARLY_TEXT)
        ]

    def proven_style(self) -> str | None:
        """The style that reads all of this column, if its rival does not."""
        styles = [c.spelling.style for c in self._candidates if not c.misses and c.fits]
        style = styles[0] if styles else ""
        if style not in RIVALS or RIVALS[style] in styles:
            return None
        return style if style != "comma" or self._has_comma else None

    def parsing(self, near: DataType | None) -> Parsing:
        """How to read the column, for a type like `near` if that is given."""
        kind = "number" if near and near.kind in NUMBER_KINDS else near.kind if near else None
        kinds = ("date", "timestamp_ntz") if kind == "date" else (kind,)
        fallback = next((s for s in self._spellings if s.kind == kind), None)
        if not self.has_values:
            return Parsing(near or STRING, fallback)
        candidates = [c for c in self._candidates if kind is None or c.spelling.kind in kinds]
        if not candidates:
            return Parsing(STRING, fallback, remark=self._remark)
        best = min(candidates, key=lambda c: (c.misses, self._is_outvoted(c.spelling.style)))
        doubt = self._doubt(best, candidates)
        if best.first_miss and (near is None or not best.fits):
            line, value = best.first_miss
            noun = best.spelling.kind.removesuffix("_ntz")
            remark = f"line {line} has {shown(value)}, which is not a {noun} like the others"
            remark = remark if best.fits >= best.misses and not value.isdigit() else self._remark
            return Parsing(STRING, best.spelling, doubt, remark)
        if doubt:
            return Parsing(STRING, best.spelling, doubt)
        if self._finer and near is None and not self.may_round:
            remark = f"{shown(self._finer)} has nanoseconds, which only --round may cut off"
            return Parsing(STRING, best.spelling, remark=remark)
        if best.spelling.kind != "number":
            return Parsing(DataType(best.spelling.kind), best.spelling)
        takes_codes = near and (near.kind in ("float", "double", "decimal") or self.has_only_words)
        if not takes_codes and self._codes.remark:
            return Parsing(STRING, best.spelling, remark=self._codes.remark)
        if near is None and self._is_identifier(best):
            return Parsing(STRING, best.spelling)
        if number_type := best.numbers.type(near):
            return Parsing(number_type, best.spelling)
        return Parsing(STRING, best.spelling, remark="no type of number keeps all its digits")

    def reads_all(self, spelling: Spelling | None) -> bool:
        if self._finer:
            return False
        return not self.has_values or any(
            candidate.spelling is spelling and not candidate.misses
            for candidate in self._candidates
        )

    def _is_outvoted(self, style: str) -> bool:
        return style not in self.favoured and RIVALS.get(style) in self.favoured

    def _doubt(self, best: _Candidate, candidates: list[_Candidate]) -> str:
        kind, style = best.spelling.kind, best.spelling.style
        example = self._read_two_ways.get(kind)
        rival = f"{kind} {RIVALS.get(style)}"
        is_tied = any(c.spelling.name == rival and c.misses == best.misses for c in candidates)
        if example is None or not is_tied or self._is_outvoted(RIVALS[style]):
            return ""
        if style == "point" and "." in example and "plain point" in self.favoured:
            return ""
        return f"{shown(example)} can be read in two ways. Pass {_FLAGS[style]}"

    def _is_identifier(self, best: _Candidate) -> bool:
        """Such as +47, 912 345 678 and 192.168.100.200."""
        if best.numbers.has_point or best.numbers.has_negative:
            return False
        return self._like_telephone or (
            best.spelling.style == "comma" and "comma" not in self.favoured
        )


def _why_not_typed(value: str) -> str:
    causes = (cause for pattern, cause in _NEARLY_TYPED.items() if re.match(pattern, value))
    return next((f"{shown(value)} {cause}" for cause in causes), "")


def settle_styles(
    profiles: Sequence[TextProfile], separator: str, silent: Container[TextProfile] = ()
) -> None:
    """A file writes numbers and dates one way, so a clear column settles the unclear ones."""
    voters = (profile for profile in profiles if profile not in silent)
    styles = {style for profile in voters if (style := profile.proven_style())}
    if separator != ";" and "comma" not in styles:
        styles.add("plain point")  # 1.234 is a fraction, though 1,234 may be either
    if separator == "," and "comma" in styles:
        styles.add("point")  # too weak a sign to turn 1.234 into thousands
    for profile in profiles:
        profile.favoured |= styles - {RIVALS[style] for style in profile.favoured}
