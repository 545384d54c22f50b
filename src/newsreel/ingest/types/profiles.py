"""What a file's values say about each of its columns, whatever the file's format."""

import abc
import enum
import json
from collections.abc import Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.csv.document import MISSING_MARKERS
from newsreel.formats.json.inference import JSON, MARKED, JsonInference
from newsreel.formats.number_range import NUMBER_KINDS
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.blocks import Cells
from newsreel.ingest.report import FileReport, Guess, refusal
from newsreel.ingest.types.columns import STRINGS, Column, unquoted
from newsreel.ingest.types.nanoseconds import cut_text
from newsreel.ingest.types.quoting import Quoting
from newsreel.ingest.types.spellings import (
    SPELLINGS,
    TIME_KINDS,
    UNGROUPED,
    ZERO_PADDED,
    as_lines,
    matches,
    only,
)
from newsreel.ingest.types.text_profile import STRING, Parsing, TextProfile
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import DataType, merge_schemas, parse_type

_PLAIN_SPELLINGS = {
    "number": UNGROUPED.name,
    "boolean": "boolean",
    **{kind: f"{kind} ymd" for kind in TIME_KINDS},
}
_ISO_8601 = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(.*\S)?)?$"
_BIGINT = DataType("bigint")
_TIMESTAMPS = ("timestamp", "timestamp_ntz")
_STYLE_GUESSES = {
    "comma": ("a decimal comma", "--decimal"),
    "dmy": ("the day before the month", "--date-order"),
    "mdy": ("the month before the day", "--date-order"),
}


class Basis(enum.Enum):
    """Where a column's type comes from."""

    VALUES = enum.auto()
    TABLE = enum.auto()
    FLAG = enum.auto()


def widened(old: DataType, new: DataType) -> DataType | None:
    """A type that holds both, if a table may change to it from `old`."""
    try:
        return parse_type(merge_schemas({"c": str(old)}, {"c": str(new)})["c"])
    except InvalidInputError:
        return None


class Profile(abc.ABC):
    """`source` is the column's key in blocks, and `label` its name in the file."""

    def __init__(self, source: str, label: str) -> None:
        self.source = source
        self.label = label

    @property
    def place(self) -> int:
        """Its number among the file's columns, or 0 if they have no order."""
        return int(self.source) + 1 if self.source.isdecimal() else 0

    @property
    def may_be_not_finite(self) -> bool:
        """Whether its text may be words such as NaN, if other files have numbers there."""
        return False

    def allow_rounding(self) -> None:  # noqa: B027
        """Its type need not keep all its digits."""

    @abc.abstractmethod
    def add(self, column: pa.Array, lines: pa.Array) -> None: ...

    @abc.abstractmethod
    def type(self, near: DataType | None) -> DataType | None:
        """A type for its values, as like `near` as may be. None if it has no values."""

    @abc.abstractmethod
    def column(self, name: str, kind: DataType, basis: Basis, report: FileReport) -> Column:
        """How to read it as `kind`."""


class TextColumn(Profile):
    def __init__(
        self, source: str, label: str, options: IngestOptions, quoting: Quoting | None = None
    ) -> None:
        super().__init__(source, label)
        self._options = options
        self.text = TextProfile(options, markers_of(options), label=label)
        self.quoting = quoting or Quoting(label, None, "", ())

    @property
    def is_quoted_text(self) -> bool:
        """Whether its quotes make it text, whatever its values look like."""
        # Programs that quote all but numbers write a missing number as "".
        literal = self.quoting.literal - (set() if self._options.quoted == "text" else {""})
        has_literal = self._options.null is None and bool(literal)
        return has_literal or (self.quoting.is_text and self.text.has_values)

    @property
    def may_be_not_finite(self) -> bool:
        return self.text.has_only_words and not self.is_quoted_text

    def allow_rounding(self) -> None:
        self.text.may_round = True

    def add(self, column: pa.Array, lines: pa.Array) -> None:
        self.text.add(column, lines)

    def type(self, near: DataType | None) -> DataType | None:
        if near is None and (self._options.all_text or self.is_quoted_text):
            return STRING
        return self.text.parsing(near).type if self.text.has_values else None

    def column(self, name: str, kind: DataType, basis: Basis, report: FileReport) -> Column:
        if kind == STRING:
            if basis is Basis.VALUES and not self._options.all_text:
                self._explain(name, report)
            markers = sorted(self.text.markers_seen - self.quoting.literal)
            is_guessed = self._options.null is None and not self._options.all_text
            if is_guessed and self.quoting.has_bare_nulls:
                missing = ("", *sorted(self.text.markers_seen))
                column = Column(self.source, name, "string", Cells.TEXT, None, missing, True)
                return _sparing(self.quoting.literal | self.text.markers_seen, column)
            if is_guessed and markers:
                report.guesses.append(
                    Guess(f"{name!r} keeps {', '.join(markers)} as text", "--null")
                )
            missing = (*(() if self._options.all_text else ("",)), *(self._options.null or ()))
            column = Column(self.source, name, "string", Cells.TEXT, None, missing, True)
            return _sparing(self.quoting.literal, column)
        parsing = self.text.parsing(kind)
        spelling = _spelling(name, kind, parsing, self._options, report)
        proven = self.text.reads_all(parsing.spelling) and widened(kind, parsing.type) == kind
        if basis is Basis.FLAG and not proven and spelling == "number point":
            spelling = ZERO_PADDED.name
        if (kind, basis) == (_BIGINT, Basis.FLAG):
            spelling = _as_count(name, self.text, self._options, report) or spelling
        missing = ("", *sorted(self.text.markers_seen))
        proven = proven and spelling is not None and kind.kind != "float"
        if basis is Basis.VALUES and "" in self.quoting.literal:
            report.guesses.append(Guess(f'{name!r} has "" for missing values', "--quoted text"))
        # No number or time is empty, and --null speaks for quoted values too.
        literal = self.quoting.literal - {"", *(self._options.null or ())}
        column = Column(
            self.source, name, str(kind), Cells.TEXT, spelling, missing, proven and not literal
        )
        return _sparing(self.quoting.literal if kind.kind == "binary" else literal, column)

    def _explain(self, name: str, report: FileReport) -> None:
        parsing = self.text.parsing(None)
        if self.is_quoted_text and parsing.type != STRING:
            report.warnings.append(
                f"column {name!r} is kept as text, since it has quoted values. "
                "To change that, pass --quoted typed or --type."
            )
        else:
            _explain_text(name, parsing, report)


def markers_of(options: IngestOptions) -> tuple[str, ...]:
    return MISSING_MARKERS if options.null is None else options.null


def _sparing(literal: set[str], column: Column) -> Column:
    """The column, in which these markers are values where they are quoted."""
    return msgspec.structs.replace(
        column,
        missing=tuple(marker for marker in column.missing if marker not in literal),
        missing_if_bare=tuple(marker for marker in column.missing if marker in literal),
    )


class JsonColumn(Profile):
    """JSON has no dates, so its strings in ISO 8601 are tried as those. They are never numbers."""

    def __init__(self, key: str, options: IngestOptions) -> None:
        super().__init__(key, key)
        self._options = options
        self._values = JsonInference()
        self._missing = _json_markers(options.null or ())
        self._is_iso = True
        self._has_blank = False
        self.text = TextProfile(options, (), TIME_KINDS)

    @property
    def place(self) -> int:
        return 0

    @property
    def may_be_not_finite(self) -> bool:
        return True

    def allow_rounding(self) -> None:
        self.text.may_round = True

    def add(self, column: pa.Array, lines: pa.Array) -> None:
        if self._missing:
            column = only(column, pc.invert(pc.is_in(column, pa.array(self._missing))))
        self._values.add(as_lines(column))
        if self._values.kinds == {"string"} and self.text.may_be_typed:
            texts = unquoted(column)
            self._is_iso = self._is_iso and not matches(texts, _ISO_8601).false_count
            self._has_blank |= bool(pc.equal(pc.utf8_trim_whitespace(texts), "").true_count)
            self.text.add(texts, lines)

    def type(self, near: DataType | None) -> DataType | None:
        if not self._values.kinds:
            return None
        if self._is_text(near):
            # Such as 2024.1.15 may well be a version.
            is_time = near or self._is_iso or (self._options.date_order and not self._has_blank)
            return self.text.parsing(near).type if is_time else STRING
        return self._values.type(near)

    def _is_text(self, near: DataType | None) -> bool:
        may_be_time = near.kind in TIME_KINDS if near else not self._options.all_text
        return may_be_time and self._values.kinds == {"string"}

    def column(self, name: str, kind: DataType, basis: Basis, report: FileReport) -> Column:
        if kind.kind in TIME_KINDS and self._is_text(kind):
            parsing = self.text.parsing(kind)
            spelling = _spelling(name, kind, parsing, self._options, report)
            proven = self.text.reads_all(parsing.spelling) and parsing.type == kind
            proven = proven and not self._has_blank
            return Column(self.source, name, str(kind), Cells.JSON, spelling, self._missing, proven)
        kinds = " and ".join(sorted(self._values.kinds - {"json"}))
        if kind == STRING and self._is_text(None) and basis is Basis.VALUES:
            self._explain(name, report)
        elif kind == STRING and self._values.kinds - {"string"}:
            if basis is not Basis.FLAG and not self._options.all_text:
                return Column(self.source, name, "string", Cells.JSON, STRINGS, self._missing)
        elif kind == JSON and basis is Basis.VALUES and " and " in kinds:
            report.warnings.append(f"column {name!r} mixes {kinds} values, so its type is json.")
        proven = kind == STRING or widened(kind, self._values.type(kind)) == kind
        # Only where a flag or the table asks for numbers is "12" one.
        is_quoted_number = not proven and kind.kind in NUMBER_KINDS
        # Its other numbers have a decimal point whatever --decimal says.
        spelling = UNGROUPED.name if is_quoted_number else None
        if (kind, basis) == (_BIGINT, Basis.FLAG) and self._values.kinds == {"string"}:
            spelling = _as_count(name, self.text, self._options, report) or spelling
        proven = proven and not kind.holds("float")
        return Column(self.source, name, str(kind), Cells.JSON, spelling, self._missing, proven)

    def _explain(self, name: str, report: FileReport) -> None:
        parsing = self.text.parsing(None)
        if parsing.type == STRING or self.type(None) != STRING:
            _explain_text(name, parsing, report)
            return
        flag = "--null ''" if self._has_blank else f"--type {name}={parsing.type}"
        report.warnings.append(
            f"column {name!r} is kept as text, since not all of it is in ISO 8601. "
            f"To read it as {parsing.type}, pass {flag}."
        )


def _json_markers(markers: Sequence[str]) -> tuple[str, ...]:
    """The JSON texts that --null means: strings, and numbers such as -999 and NaN."""
    quoted = [json.dumps(text, ensure_ascii=plain) for text in markers for plain in (False, True)]
    bare = [MARKED.get(text, text) for text in markers if not text.startswith('"')]
    return tuple(dict.fromkeys([*quoted, *filter(None, bare)]))


class TypedColumn(Profile):
    """`stored` differs from `kind` where the file holds a time as a count of nanoseconds."""

    def __init__(self, source: str, label: str, kind: DataType, stored: DataType) -> None:
        super().__init__(source, label)
        self._kind = kind
        self._stored = stored
        self._first: pa.Array | None = None

    def add(self, column: pa.Array, lines: pa.Array) -> None:
        if self._first is None and column.null_count < len(column):
            self._first = column.take([pc.index(column.is_valid(), True).as_py()])

    def type(self, near: DataType | None) -> DataType | None:
        return self._kind if self._first is not None or self._kind != STRING else None

    def column(self, name: str, kind: DataType, basis: Basis, report: FileReport) -> Column:
        if self._kind == STRING and kind != STRING and kind.kind != "binary":
            if kind == JSON and basis is Basis.VALUES and self._first is not None:
                reason = f"another file nests it. If its text is JSON, pass --type {name}=json."
                raise refusal(report.name, reason, column=name)
            spelling = _PLAIN_SPELLINGS.get("number" if kind.kind in NUMBER_KINDS else kind.kind)
            if (kind, basis) == (_BIGINT, Basis.FLAG) and self._first is not None:
                times = (SPELLINGS[_PLAIN_SPELLINGS[one]] for one in _TIMESTAMPS)
                read = (one.name for one in times if not one.read(cut_text(self._first)).null_count)
                spelling = next(read, spelling)
            return Column(self.source, name, str(kind), Cells.TEXT, spelling)
        if (
            basis is not Basis.FLAG
            and self._first is not None
            and _counts_times(self._stored, kind)
        ):
            reason = (
                f"it has times where the table has {kind}, which may count any unit. To add them "
                f"as nanoseconds since 1970, pass --type '{name}={kind}'."
            )
            raise refusal(report.name, reason, column=name)
        return Column(self.source, name, str(kind), Cells.TYPED)


def _spelling(
    name: str, kind: DataType, parsing: Parsing, options: IngestOptions, report: FileReport
) -> str | None:
    if parsing.doubt:
        raise refusal(report.name, f"{parsing.doubt}.", column=name)
    if parsing.spelling is None:
        return None
    style = parsing.spelling.style
    if style in _STYLE_GUESSES and style not in (options.decimal, options.date_order):
        finding, flag = _STYLE_GUESSES[style]
        report.guesses.append(Guess(f"{name!r} has {finding}", flag))
    return f"{kind.kind} {style}" if kind.kind in TIME_KINDS else parsing.spelling.name


def _as_count(
    name: str, text: TextProfile, options: IngestOptions, report: FileReport
) -> str | None:
    """The spelling of a column of times, which `--type` makes nanoseconds since 1970."""
    parsing = text.parsing(None)
    if parsing.spelling is None or parsing.spelling.kind not in _TIMESTAMPS:
        return None
    return _spelling(name, DataType(parsing.spelling.kind), parsing, options, report)


def _counts_times(own: DataType, kind: DataType) -> bool:
    """Whether `kind` has a bigint anywhere that `own` has a timestamp."""
    if own.element and kind.element:
        return _counts_times(own.element, kind.element)
    fields = dict(kind.fields)
    inner = (_counts_times(field, fields[name]) for name, field in own.fields if name in fields)
    return (own.kind in _TIMESTAMPS and kind == _BIGINT) or any(inner)


def _explain_text(name: str, parsing: Parsing, report: FileReport) -> None:
    if parsing.remark:
        report.warnings.append(
            f"column {name!r} is kept as text: {parsing.remark}. "
            "To change that, see --type, --null and --bad-records."
        )
    elif parsing.doubt:
        report.warnings.append(f"column {name!r} is kept as text: {parsing.doubt}.")
