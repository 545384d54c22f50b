"""Reads the rows of a CSV file as text.

Arrow parses each stretch that is well formed. Any other goes through the csv module, which is
slower but can say where a fault lies and carry on after it.
"""

import csv
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from newsreel.ingest.read.blocks import BLOCK_BYTES, Fault, RawRows
from newsreel.ingest.read.content import Content, read_range
from newsreel.ingest.read.csv_layout import CsvLayout, byte_length, split_lines
from newsreel.ingest.read.encoding import UNDECODABLE_REASON, undecodable_at
from newsreel.ingest.read.limits import MAX_RECORD_BYTES, RECORD_TOO_LONG
from newsreel.ingest.report import counted, refusal


class CsvReader:
    """Columns are named by position, "0" onwards, since a header may repeat a name."""

    def __init__(self, content: Content, layout: CsvLayout, block_bytes: int = BLOCK_BYTES) -> None:
        self._content = content
        self._layout = layout
        self._dialect = layout.dialect
        self._block_bytes = block_bytes
        self._keys = [str(index) for index in range(len(layout.names))]
        self._named = max((i + 1 for i, name in enumerate(layout.names) if name.strip()), default=0)
        self._line = layout.line
        self.position = layout.begin
        self.empty_rows = 0

    def __iter__(self) -> Iterator[RawRows]:
        size = self._block_bytes
        while (left := self._layout.end - self.position) > 0:
            data = read_range(self._content.file, self.position, min(size, left))
            final = size >= left
            if not final:
                # A CR at the very end may be half of a CRLF.
                data = data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
            before = self.position
            block = self._parse_well_formed(data, final) or self._parse_any(data, final)
            if self.position > before:
                size = self._block_bytes
                if block := self._without_empty_rows(block):
                    yield block
            elif size > MAX_RECORD_BYTES:
                raise refusal(self._content.name, RECORD_TOO_LONG, self._line, 1)
            else:
                size = min(size * 2, MAX_RECORD_BYTES + 1)

    def _parse_well_formed(self, data: bytes, final: bool) -> RawRows | None:
        quote = self._dialect.quote.encode()
        quoted = bool(quote) and quote in data
        if quoted and not final and data.count(quote) % 2:
            data = _before_open_quote(data, quote)
        # Arrow would drop a byte-order mark, and is lenient about quotes in the wrong place.
        if not data or self._dialect.padded or data.startswith(b"\xef\xbb\xbf"):
            return None
        if quoted and not self._has_sound_quotes(data):
            return None
        try:
            columns = self._parse_with_arrow(data)
        except pa.ArrowInvalid:
            return None
        texts = self._texts(columns)
        spans = np.ones(len(texts), np.int64)
        if quoted:
            spans += pc.count_substring_regex(texts, "\r\n|\r|\n").to_numpy()
        lines = self._line + np.cumsum(spans) - spans
        self._line += int(spans.sum())
        self.position += len(data)
        return RawRows(dict(zip(self._keys, columns, strict=True)), pa.array(lines), texts)

    def _has_sound_quotes(self, data: bytes) -> bool:
        quote, separator = (
            f"\\x{ord(character):02x}"
            for character in (self._dialect.quote, self._dialect.separator)
        )
        field = f"(?:(?:{quote}[^{quote}]*{quote})+|[^{quote}{separator}\\r\\n]*)"
        pattern = f"\\A{field}(?:[{separator}\\r\\n]{field})*\\z"
        return bool(pc.match_substring_regex(pa.scalar(data), pattern).as_py())

    def _parse_with_arrow(self, data: bytes) -> list[pa.Array]:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                column_names=self._keys, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.separator,
                quote_char=self._dialect.quote or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._keys, pa.string())),
        )
        return [column.combine_chunks() for column in table.columns]

    def _parse_any(self, data: bytes, final: bool) -> RawRows:
        lines = split_lines(data)
        rows: list[list[str] | list[None]] = []
        numbers: list[int] = []
        faults: dict[int, Fault] = {}
        raw: list[str | None] = []
        used = 0
        for end, cells in self._records(lines, final):
            text = "".join(lines[used:end])
            fault = self._fault(text, cells)
            if fault is None and cells is not None:
                rows.append((cells + [""] * (len(self._keys) - len(cells)))[: len(self._keys)])
                raw.append(None)
            elif fault is not None:
                faults[len(rows)] = fault
                rows.append([None] * len(self._keys))
                kept = text.rstrip("\r\n").encode(errors="surrogateescape")
                raw.append(kept.decode(errors="backslashreplace"))
            numbers.append(self._line + used)
            used = end
        self._line += used
        self.position += byte_length(lines[:used])
        by_column = zip(*rows, strict=True) if rows else [()] * len(self._keys)
        columns = [pa.array(column, pa.string()) for column in by_column]
        texts = pc.coalesce(pa.array(raw, pa.string()), self._texts(columns))
        named = dict(zip(self._keys, columns, strict=True))
        return RawRows(named, pa.array(numbers, pa.int64()), texts, faults)

    def _records(self, lines: list[str], final: bool) -> Iterator[tuple[int, list[str] | None]]:
        """The line after each record, and its cells; None if its quotes are wrong."""
        begin = reread = 0
        while begin < len(lines):
            start = begin
            reader = self._dialect.reader(map(lines.__getitem__, range(start, len(lines))))
            try:
                for cells in reader:
                    begin = start + reader.line_num
                    yield begin, cells
            except csv.Error as error:
                if not final and "end of data" in str(error):
                    return
                # Give up on one line only, or a stray quote would swallow the good rows after it.
                # Only so often, since every line could open a quote that runs to the end.
                reread += start + reader.line_num - begin - 1
                begin = begin + 1 if reread < 10 * len(lines) else start + reader.line_num
                yield begin, None

    def _fault(self, text: str, cells: list[str] | None) -> Fault | None:
        if cells is None:
            return Fault(
                self._field_with_wrong_quote(text),
                "a quoted value is not closed, or has text after its closing quote. Double the "
                "quotes inside it, or pass --quote none if quotes mean nothing in this file.",
            )
        if undecodable_at(text) is not None:
            index = next(i for i, cell in enumerate(cells) if undecodable_at(cell) is not None)
            return Fault(index + 1, UNDECODABLE_REASON)
        width = len(self._keys)
        is_short = len(cells) < self._named and "".join(cells).strip()
        if is_short or "".join(cells[width:]).strip():
            return Fault(
                min(len(cells), width) + 1,
                f"the row has {counted(len(cells), 'field')}, but the table has {width}. Quote "
                "values that hold the separator, or check --separator, --skip-rows and "
                "--footer-rows.",
            )
        return None

    def _field_with_wrong_quote(self, text: str) -> int:
        quote, separator = re.escape(self._dialect.quote), re.escape(self._dialect.separator)
        good = re.compile(f" *+(?:(?:{quote}[^{quote}]*+{quote})++|(?!{quote})[^{separator}]*+)")
        field, position = 1, 0
        while (match := good.match(text, position)) and text.startswith(
            self._dialect.separator, match.end()
        ):
            field, position = field + 1, match.end() + 1
        return field

    def _texts(self, columns: list[pa.Array]) -> pa.Array:
        return pc.binary_join_element_wise(*columns, self._dialect.separator)

    def _without_empty_rows(self, block: RawRows) -> RawRows:
        blank = f" \t{self._dialect.separator}"
        empty = pc.equal(pc.binary_length(pc.ascii_ltrim(block.texts, blank)), 0)
        if not empty.true_count:
            return block
        # A quoted separator is a value, though the row's text is then nothing but separators.
        separators = pc.count_substring(block.texts, self._dialect.separator).to_numpy()
        empty = empty.to_numpy(zero_copy_only=False) & (separators < len(self._keys))
        self.empty_rows += int(empty.sum())
        kept = np.flatnonzero(~empty)
        return RawRows(
            {key: column.take(kept) for key, column in block.columns.items()},
            block.lines.take(kept),
            block.texts.take(kept),
            {int(np.searchsorted(kept, row)): fault for row, fault in block.faults.items()},
        )


def _before_open_quote(data: bytes, quote: bytes) -> bytes:
    """Drop last lines until the quotes pair up."""
    end = len(data)
    for _ in range(1000):
        start = data.rfind(b"\n", 0, max(data.rfind(quote, 0, end), 0)) + 1
        if data.count(quote, start, end) % 2:
            return data[:start]
        end = start
    return b""
