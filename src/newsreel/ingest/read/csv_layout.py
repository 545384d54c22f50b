"""Works out where the table lies in a CSV file, and what separates its fields."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from newsreel.formats.csv.document import MISSING_MARKERS, TOTAL
from newsreel.formats.json.inference import MAX_COLUMNS
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, pieces, read_range
from newsreel.ingest.read.encoding import UNDECODABLE_REASON, undecodable_at
from newsreel.ingest.read.limits import MAX_RECORD_BYTES, RECORD_TOO_LONG
from newsreel.ingest.report import FileReport, Guess, counted, refusal, shown
from newsreel.model.units import format_size

_SEPARATORS = (",", ";", "\t", "|")
_SAMPLE_BYTES = 256 << 10
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(TOTAL)
_NO_VALUES = ("", *MISSING_MARKERS, "NaN", "Infinity", "-Infinity")
_FENCE = "```"

# The csv module has one limit for the whole process, so only ever raise it.
csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    quote: str
    padded: bool = False  # a space follows each separator

    def reader(self, lines: Iterator[str], *, strict: bool = True) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )

    def quoted(self, record: str, cells: list[str]) -> list[bool]:
        """Which of a record's cells were in quotes."""
        flags, at = [], 0
        for cell in cells:
            while self.padded and record.startswith(" ", at):
                at += 1
            flags.append(bool(self.quote) and record.startswith(self.quote, at))
            at += len(cell) + 1 + (2 + cell.count(self.quote) if flags[-1] else 0)
        return flags


@dataclass(frozen=True)
class CsvLayout:
    """The rows lie from byte `begin`, which is on `line`, to byte `end`.

    `quoted_names` says which names were in quotes, and is None if there is no header.
    """

    dialect: CsvDialect
    names: list[str]
    begin: int
    end: int
    line: int
    quoted_names: list[bool] | None = None


class _Row(NamedTuple):
    cells: list[str]
    quoted: list[bool]
    first_line: int  # counted from 0
    end_line: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def kinds(self) -> list[str]:
        return [_kind(cell.strip()) for cell in self.cells]

    @property
    def could_be_header(self) -> bool:
        values = [cell.strip() for cell in self.cells if _kind(cell.strip()) != "text"]
        are_years = len(values) > 1 and all(map(_YEAR.fullmatch, values))
        return self.filled > 0 and (not values or (are_years and values == sorted(set(values))))

    @property
    def quotes_its_values(self) -> bool:
        """Whether its numbers and dates are all in quotes that no comma calls for."""
        cells = zip(self.cells, self.quoted, self.kinds, strict=True)
        return all(quoted and "," not in cell for cell, quoted, kind in cells if kind != "text")


def split_lines(data: bytes) -> list[str]:
    """Lines with their ends, which are LF, CRLF or CR. Bytes that are not UTF-8 are kept."""
    return io.StringIO(data.decode(errors="surrogateescape"), newline="").readlines()


def byte_length(lines: list[str]) -> int:
    return len("".join(lines).encode(errors="surrogateescape"))


def find_layout(content: Content, options: IngestOptions, report: FileReport) -> CsvLayout:
    begin, skipped = _skip_lines(content, 0, options.skip_rows or 0)
    lines = _sample(content, begin, skipped)
    declared = re.fullmatch(r'"?sep=([\t -~])"?\s*', lines[0]) if lines else None
    if declared:
        begin, skipped, lines = begin + byte_length(lines[:1]), skipped + 1, lines[1:]
    separator = options.separator or (
        declared[1] if declared else _guess_separator(content, lines, options)
    )
    if options.separator is None:
        report.guesses.append(Guess(f"separator {separator!r}", "--separator"))
    dialect = CsvDialect(separator, options.quote)
    rows = _rows(lines, dialect)
    if not any(row.filled for row in rows):
        raise refusal(content.name, "it has no header and no rows. Check how it was exported.")
    titles = _count_title_rows(rows) if options.skip_rows is None else 0
    if title := next((row for row in rows[:titles] if row.filled), None):
        if not _are_surely_titles(rows, titles):
            raise refusal(
                content.name,
                f"this is a title, or the start of the table. Pass --skip-rows "
                f"{rows[titles].first_line} for a title; else --skip-rows 0, and if the table has "
                "one column, a --separator that the file lacks.",
                skipped + title.first_line + 1,
                1,
            )
        report.warnings.append(
            f"skipped {counted(rows[titles].first_line, 'line')} above the header, starting with "
            f"{shown(lines[title.first_line].strip())}. To change that, pass --skip-rows."
        )
    first = next(row for row in rows[titles:] if row.filled)
    if separator != " " and all(cell.startswith(" ") for cell in first.cells[1:] or [""]):
        dialect = CsvDialect(separator, options.quote, padded=True)
    rows = [row for row in _rows(lines, dialect) if row.first_line >= first.first_line]
    if options.header is False and options.empty_rows != "skip" and title is None:
        # With no header, the table may start with rows of nulls.
        start = 0
    else:
        start = first.first_line
    names, used = _header(content, rows, skipped, options, report)
    try:
        list(dialect.reader(iter(lines[first.first_line : used])))
    except csv.Error:
        reason = "a quote in the header is not closed. Close it, or pass --quote none."
        raise refusal(content.name, reason, skipped + first.first_line + 1, 1) from None
    used = min(used, start) if options.header is False else used
    begin, units = _skip_lines(content, begin + byte_length(lines[:used]), options.units_rows or 0)
    quoted_names = None if options.header is False else rows[0].quoted
    end = _end_of_rows(content, begin, dialect, all(rows[0].quoted), options, report)
    return CsvLayout(dialect, names, begin, end, skipped + used + units + 1, quoted_names)


def _skip_lines(content: Content, begin: int, count: int) -> tuple[int, int]:
    skipped = 0
    while skipped < count and (lines := _sample(content, begin, skipped)[: count - skipped]):
        begin, skipped = begin + byte_length(lines), skipped + len(lines)
    return begin, skipped


def _sample(content: Content, begin: int, skipped: int) -> list[str]:
    """Whole lines from `begin` on: at least two, if the file has them."""
    data = b""
    for piece in pieces(content.file, begin, size=_SAMPLE_BYTES):
        data += piece
        if data.count(b"\n") > 2 or data.count(b"\r") > 2 or len(data) > 2 * MAX_RECORD_BYTES:
            break
    lines = split_lines(data)
    if lines and len(lines[0]) > MAX_RECORD_BYTES:
        raise refusal(content.name, RECORD_TOO_LONG, skipped + 1, 1)
    return lines if begin + len(data) == content.size or len(lines) == 1 else lines[:-1]


def _rows(lines: list[str], dialect: CsvDialect) -> list[_Row]:
    reader = dialect.reader(iter(lines), strict=False)
    rows: list[_Row] = []
    for cells in itertools.islice(reader, _SAMPLE_ROWS):
        first, end = rows[-1].end_line if rows else 0, reader.line_num
        rows.append(_Row(cells, dialect.quoted("".join(lines[first:end]), cells), first, end))
    return rows


def _kind(cell: str) -> str:
    return "date" if _DATE.fullmatch(cell) else "number" if _NUMBER.fullmatch(cell) else "text"


def _guess_separator(content: Content, lines: list[str], options: IngestOptions) -> str:
    """The one that splits the header, and gives the most rows the header's width."""
    quote, scores = options.quote, {}
    for separator in _SEPARATORS:
        rows = _rows(lines, CsvDialect(separator, quote, padded=True)) if separator != quote else []
        titles = _count_title_rows(rows) if options.skip_rows is None else 0
        rows = [row for row in rows[titles:] if row.filled]
        if rows and len(rows[0].cells) > 1:
            width = len(rows[0].cells)
            # Splitting at the wrong character leaves the real quotes inside the cells.
            strays = sum(
                bool(quote) and quote in cell and not quoted
                for row in rows
                for cell, quoted in zip(row.cells, row.quoted, strict=True)
            )
            scores[separator] = (not strays, sum(len(row.cells) == width for row in rows))
    best = [separator for separator in scores if scores[separator] == max(scores.values())]
    if content.suffix in (".tsv", ".tab") and (not best or "\t" in scores):
        return "\t"
    if len(best) > 1 and "\t" not in best:
        raise refusal(
            content.name,
            f"both {best[0]!r} and {best[1]!r} split it into even columns. "
            "Say which separates the fields with --separator.",
        )
    if best:
        return "\t" if "\t" in best else best[0]
    # One column. If its values hold decimal commas, those must not split them.
    values = [line.strip() for line in lines[1:_SAMPLE_ROWS] if "," in line]
    return ";" if values and all(map(_NUMBER.fullmatch, values)) else ","


def _count_title_rows(rows: list[_Row]) -> int:
    """How many rows lie above the header: lone cells, or anything that an empty row sets off."""
    widths = collections.Counter(len(row.cells) for row in rows if row.filled and row.cells[1:])
    if not widths:
        return 0
    width = max(widths, key=lambda width: (widths[width], width))
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        above = [title for title in rows[:index] if title.filled]
        # An index has no name, where a title would start in the first cell.
        has_index = not row.cells[0].strip() and row.filled == width - 1 if row.cells else False
        if has_index and not above and len(row.cells) == width and row.could_be_header:
            return index
        if len(row.cells) != width or row.filled < 2:
            continue
        if not above:
            if row.could_be_header or row.quotes_its_values or row.filled == width > 2:
                return index
            continue
        are_lone = all(title.filled == 1 for title in above)
        are_narrow = all(len(title.cells) < width for title in above)
        is_set_off = not rows[index - 1].filled
        are_partial = all(title.filled < row.filled for title in above)
        if row.could_be_header and (are_lone or (is_set_off and are_partial)):
            return index
        if is_set_off and are_lone and are_narrow:
            return index
        if row.could_be_header and is_set_off and not above[0].could_be_header:
            return index
    return 0


def _are_surely_titles(rows: list[_Row], count: int) -> bool:
    """Otherwise they may be a header and rows, which skipping would lose."""
    header, *below = (row for row in rows[count:] if row.filled)
    titles = [row for row in rows[:count] if row.filled]
    if all(title.cells[0].startswith(("#", _FENCE)) for title in titles):
        return True
    if any(title.filled >= header.filled for title in titles):
        return False
    are_narrow = all(len(title.cells) < len(header.cells) or title.filled == 1 for title in titles)
    return (are_narrow and not rows[count - 1].filled) or _has_word_above_values(header, below)


def _has_word_above_values(row: _Row, below: list[_Row]) -> bool:
    """Whether it has text in a column that otherwise holds numbers or dates."""
    columns = zip(row.cells, *(other.cells for other in below), strict=False)
    for name, *cells in (map(str.strip, column) for column in columns):
        kinds = {_kind(cell) for cell in cells if cell not in _NO_VALUES}
        if kinds and "text" not in kinds and _kind(name) == "text" and name not in _NO_VALUES:
            return True
    return False


def _value_in_header(first: _Row, below: list[_Row]) -> int | None:
    """The first of its fields that is a number or a date like those below, if it may be a row."""
    if first.could_be_header or _has_word_above_values(first, [row for row in below if row.filled]):
        return None
    typed = [at for at, kind in enumerate(first.kinds) if kind != "text"]
    others = [
        (at, _kind(row.cells[at].strip()), row.quoted[at])
        for row in below
        for at in typed
        if at < len(row.cells) and row.cells[at].strip() not in _NO_VALUES
    ]
    are_all_quoted = all(first.quoted) and all(quoted for _, _, quoted in others)
    if first.quotes_its_values and (not are_all_quoted or (below and not others)):
        return None
    kinds = first.kinds
    alike = (at for at, kind, _ in others if kind == kinds[at])
    return min(alike, default=None) if others else typed[0]


def _header(
    content: Content, rows: list[_Row], skipped: int, options: IngestOptions, report: FileReport
) -> tuple[list[str], int]:
    """The names of the columns, and the number of sampled lines that precede the rows."""
    first, *below = rows
    rows = [row for row in rows if row.filled]
    line = skipped + first.first_line + 1
    if len(first.cells) > MAX_COLUMNS:
        reason = f"it has more than the limit of {MAX_COLUMNS:,} columns. Check --separator."
        raise refusal(content.name, reason, line, MAX_COLUMNS + 1)
    if options.header is False:
        return [f"column_{index + 1}" for index in range(len(first.cells))], first.first_line
    for index, name in enumerate(first.cells):
        if undecodable_at(name) is not None:
            raise refusal(content.name, UNDECODABLE_REASON, line, index + 1)
    if options.units_rows is None and (field := _second_header_at(rows)):
        raise refusal(
            content.name,
            f"this row looks like a second header. Pass --skip-rows {skipped + rows[1].first_line} "
            "if it names the columns, --units-rows 1 to leave it out, or --units-rows 0 to "
            "keep it.",
            skipped + rows[1].first_line + 1,
            field,
        )
    if options.units_rows is None and rows[1:] and _holds_only_markers(rows[1]):
        report.warnings.append(
            f"line {skipped + rows[1].first_line + 1} has no values, and is kept as a row. "
            "If it is part of the header, pass --units-rows 1."
        )
    if options.header is None:
        if (at := _value_in_header(first, below)) is not None:
            raise refusal(
                content.name,
                f"{shown(first.cells[at])} looks like a value, not the name of a column. "
                "Pass --no-header if the file has no header, or --header if this is it.",
                line,
                at + 1,
            )
        report.guesses.append(Guess(f"header on line {line}", "--skip-rows, --no-header"))
    return first.cells, first.end_line


def _holds_only_markers(row: _Row) -> bool:
    """As a row of units does, where "-" stands for none."""
    cells = {cell.strip() for cell in row.cells}
    return len(row.cells) > 1 and not any(row.quoted) and cells <= {"", *MISSING_MARKERS}


def _second_header_at(rows: list[_Row]) -> int | None:
    """The first field of the second row that has words, above columns of numbers or dates."""
    if len(rows) < 4 or not rows[1].could_be_header:
        return None
    below = zip(*(row.kinds for row in rows[2:]), strict=False)
    typed = [index for index, kinds in enumerate(below) if "text" not in kinds]
    if not all(all(row.quoted) for row in rows):
        is_quoted = [all(flags) for flags in zip(*(row.quoted for row in rows[2:]), strict=False)]
        typed = [at for at in typed if not is_quoted[at] or "," in rows[2].cells[at]]
    cells = [cell.strip() for cell in rows[1].cells] + [""] * len(rows[2].cells)
    worded = [index for index in typed if cells[index] not in _NO_VALUES]
    return worded[0] + 1 if worded and len(typed) > 1 and rows[1].kinds != rows[2].kinds else None


def _end_of_rows(
    content: Content,
    begin: int,
    dialect: CsvDialect,
    quotes_names: bool,
    options: IngestOptions,
    report: FileReport,
) -> int:
    start = max(begin, content.size - _SAMPLE_BYTES)
    lines = split_lines(read_range(content.file, start, _SAMPLE_BYTES))
    blank = f" \t\r\n{dialect.separator}"
    filled = [index for index, line in enumerate(lines) if line.strip(blank)]
    footer = options.footer_rows
    if footer is None and filled:
        cells = [lines[index].strip(blank).split(dialect.separator)[0].strip() for index in filled]
        labels = [cell.strip(f" {dialect.quote}") for cell in cells]
        # Where other words are bare, quotes say that this one is a value.
        has_bare_words = not quotes_names or any(
            cell[:1].isalpha() and cell not in _NO_VALUES for cell in cells
        )
        is_quoted = cells[-1] != labels[-1]
        is_value = is_quoted and (has_bare_words or not re.search(r"\d", lines[filled[-1]]))
        if labels[-1] == _FENCE and read_range(content.file, 0, 3) == _FENCE.encode():
            report.guesses.append(Guess("the closing code fence is no row", "--footer-rows"))
            footer = 1
        elif (
            not is_value
            and _TOTAL.fullmatch(labels[-1])
            and labels.count(labels[-1]) == 1 < len(labels)
        ):
            raise refusal(
                content.name,
                f"the last row, {shown(lines[filled[-1]].strip())}, looks like a total of the "
                "others. Pass --footer-rows 1 to leave it out, or --footer-rows 0 to keep it.",
            )
    if not footer or not filled:
        return content.size
    if footer > len(filled) and start > begin:
        raise refusal(content.name, f"a footer is at most {format_size(_SAMPLE_BYTES)} long.")
    return start + byte_length(lines[: filled[-min(footer, len(filled))]])
