"""Reads a CSV file into its columns' profiles, and settles what only the whole file can tell."""

from collections.abc import Iterator

from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.blocks import RawRows
from newsreel.ingest.read.content import Content
from newsreel.ingest.read.csv_layout import find_layout
from newsreel.ingest.read.csv_reader import CsvReader
from newsreel.ingest.read.csv_repeats import without_headers
from newsreel.ingest.report import FileReport, Guess, counted, refusal
from newsreel.ingest.types.profiles import TextColumn, markers_of
from newsreel.ingest.types.quoting import Quoting
from newsreel.ingest.types.text_profile import settle_styles


class CsvTable:
    def __init__(self, text: Content, options: IngestOptions, report: FileReport) -> None:
        self._options = options
        self._report = report
        self._layout = layout = find_layout(text, options, report)
        self._reader = CsvReader(text, layout, skip_empty=options.empty_rows == "skip")
        self.names = layout.names
        self.columns = []
        for place, name in enumerate(layout.names):
            is_quoted = layout.quoted_names[place] if layout.quoted_names else None
            quoting = Quoting(name, is_quoted, layout.dialect.separator, markers_of(options))
            self.columns.append(TextColumn(str(place), name, options, quoting))

    @property
    def position(self) -> int:
        return self._reader.position

    def blocks(self) -> Iterator[RawRows]:
        for read in self._reader:
            action = self._options.repeated_headers
            block = without_headers(read, self._layout, action, self._report.name)
            if not block:
                continue
            for column in self.columns:
                column.quoting.add(block.columns[column.source], block.quoted.get(column.source))
            yield block

    def settle(self) -> list[TextColumn]:
        """Its columns, without those that a separator at the end of each line leaves."""
        reader, options = self._reader, self._options
        columns = [
            column
            for column in self.columns
            if column.label.strip() or column.text.has_values or column.text.markers_seen
        ]
        quotings = [column.quoting for column in columns]
        quotes_all = Quoting.settle(quotings, options.quoted, reader.null_row is not None)
        if quotes_all and options.quoted is None:
            self._report.guesses.append(Guess("every value quoted, whatever its type", "--quoted"))
        if options.empty_rows is None:
            self._check_empty_rows(quotes_all)
        if reader.skipped_rows:
            self._report.warnings.append(f"skipped {counted(reader.skipped_rows, 'empty row')}.")
        quoted = [column.text for column in columns if column.is_quoted_text]
        settle_styles([column.text for column in columns], self._layout.dialect.separator, quoted)
        return columns

    def _check_empty_rows(self, quotes_all: bool) -> None:
        """A spreadsheet's blank row is written as a row of nulls is, but under bare names."""
        line = self._reader.null_row
        if line and all(self._layout.quoted_names or [False]):
            self._report.guesses.append(Guess(f"line {line} is a row of nulls", "--empty-rows"))
        elif line := line or (self._reader.quoted_empty_row if quotes_all else None):
            raise refusal(
                self._report.name,
                "this row has no values. Pass --empty-rows keep if such are rows of nulls, or "
                "--empty-rows skip if they only leave space.",
                line,
                1,
            )
