"""Works out where the table lies in a CSV file, and what separates its fields."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from newsreel.formats.csv.document import TOTAL
from newsreel.formats.json.inference import MAX_COLUMNS
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, pieces, read_range
from newsreel.ingest.read.csv_header import (
    FENCE,
    NO_VALUES,
    NUMBER,
    Row,
    are_surely_titles,
    count_title_rows,
    holds_only_markers,
    second_header_at,
    value_in_header,
)
from newsreel.ingest.read.encoding import UNDECODABLE_REASON, undecodable_at
from newsreel.ingest.read.limits import MAX_RECORD_BYTES, RECORD_TOO_LONG
from newsreel.ingest.report import FileReport, Guess, counted, refusal, shown
from newsreel.model.units import format_size

_SEPARATORS = (",", ";", "\t", "|")
_SAMPLE_BYTES = 256 << 10
_SAMPLE_ROWS = 200
_TOTAL = re.compile(TOTAL)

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
    titles = count_title_rows(rows) if options.skip_rows is None else 0
    if title := next((row for row in rows[:titles] if row.filled), None):
        if not are_surely_titles(rows, titles):
            raise refusal(
                content.name,
                "this is a title, or the start of the table. Pass --skip-rows "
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
    names, used = _header(content, rows, skipped, options, report)
    try:
        list(dialect.reader(iter(lines[first.first_line : used])))
    except csv.Error:
        reason = "a quote in the header is not closed. Close it, or pass --quote none."
        raise refusal(content.name, reason, skipped + first.first_line + 1, 1) from None
    if options.header is False and options.empty_rows != "skip" and title is None:
        used = 0  # The table may start with rows of nulls.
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


def _rows(lines: list[str], dialect: CsvDialect) -> list[Row]:
    reader = dialect.reader(iter(lines), strict=False)
    rows: list[Row] = []
    for cells in itertools.islice(reader, _SAMPLE_ROWS):
        first, end = rows[-1].end_line if rows else 0, reader.line_num
        rows.append(Row(cells, dialect.quoted("".join(lines[first:end]), cells), first, end))
    return rows


def _guess_separator(content: Content, lines: list[str], options: IngestOptions) -> str:
    """The one that splits the header, and gives the most rows the header's width."""
    quote, scores = options.quote, {}
    for separator in _SEPARATORS:
        rows = _rows(lines, CsvDialect(separator, quote, padded=True)) if separator != quote else []
        titles = count_title_rows(rows) if options.skip_rows is None else 0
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
    return ";" if values and all(map(NUMBER.fullmatch, values)) else ","


def _header(
    content: Content, rows: list[Row], skipped: int, options: IngestOptions, report: FileReport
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
    if options.units_rows is None and (field := second_header_at(rows)):
        raise refusal(
            content.name,
            f"this row looks like a second header. Pass --skip-rows {skipped + rows[1].first_line} "
            "if it names the columns, --units-rows 1 to leave it out, or --units-rows 0 to "
            "keep it.",
            skipped + rows[1].first_line + 1,
            field,
        )
    if options.units_rows is None and rows[1:] and holds_only_markers(rows[1]):
        report.warnings.append(
            f"line {skipped + rows[1].first_line + 1} has no values, and is kept as a row. "
            "If it is part of the header, pass --units-rows 1."
        )
    if options.header is None:
        if (at := value_in_header(first, below)) is not None:
            raise refusal(
                content.name,
                f"{shown(first.cells[at])} looks like a value, not the name of a column. "
                "Pass --no-header if the file has no header, or --header if this is it.",
                line,
                at + 1,
            )
        report.guesses.append(Guess(f"header on line {line}", "--skip-rows, --no-header"))
    return first.cells, first.end_line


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
            cell[:1].isalpha() and cell not in NO_VALUES for cell in cells
        )
        is_quoted = cells[-1] != labels[-1]
        is_value = is_quoted and (has_bare_words or not re.search(r"\d", lines[filled[-1]]))
        if labels[-1] == FENCE and read_range(content.file, 0, 3) == FENCE.encode():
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
    if not filled:
        return content.size
    if not footer:
        trailing = lines[filled[-1] + 1 :]
        if not trailing or quotes_names or options.empty_rows or not _is_padding(trailing, dialect):
            return content.size
        report.guesses.append(Guess("the empty rows at the end are no rows", "--empty-rows"))
        return content.size - byte_length(trailing)
    if footer > len(filled) and start > begin:
        raise refusal(content.name, f"a footer is at most {format_size(_SAMPLE_BYTES)} long.")
    return start + byte_length(lines[: filled[-min(footer, len(filled))]])


def _is_padding(lines: list[str], dialect: CsvDialect) -> bool:
    """Editors leave blank lines at the end, and spreadsheets, known by CRLF or `;`, blank rows."""
    is_spreadsheet = dialect.separator == ";" or lines[0].endswith("\r\n")
    return is_spreadsheet or not any(dialect.separator in line for line in lines)
