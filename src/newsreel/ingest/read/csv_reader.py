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

from newsreel.formats.arrow.buffers import Numbers
from newsreel.ingest.read.blocks import BLOCK_BYTES, Fault, RawRows
from newsreel.ingest.read.content import Content, read_range
from newsreel.ingest.read.csv_layout import CsvLayout, byte_length, split_lines
from newsreel.ingest.read.encoding import UNDECODABLE_REASON, undecodable_at
from newsreel.ingest.read.limits import MAX_RECORD_BYTES, RECORD_TOO_LONG
from newsreel.ingest.report import counted, refusal

# A block, and which of its rows have fewer fields than the table.
_Parsed = tuple[RawRows, Numbers]
_BACKSLASH = (
    "the row is broken, and has a backslash before a quote, which does not escape it. Write the "
    'file with such quotes doubled, as Spark does with option("escape", \'"\').'
)


class CsvReader:
    """Columns are named by position, "0" onwards, since a header may repeat a name.

    A row with no values is left out if it has too few fields to be a record, or if `skip_empty`.
    """

    def __init__(
        self,
        content: Content,
        layout: CsvLayout,
        block_bytes: int = BLOCK_BYTES,
        *,
        skip_empty: bool = False,
    ) -> None:
        self._content = content
        self._layout = layout
        self._dialect = layout.dialect
        self._block_bytes = block_bytes
        self._keys = [str(index) for index in range(len(layout.names))]
        self._named = max((i + 1 for i, name in enumerate(layout.names) if name.strip()), default=0)
        self._line = layout.line
        self._skip_empty = skip_empty
        self.position = layout.begin
        self.skipped_rows = 0
        # The first lines of the records with no values that were kept: with no quotes, and with.
        self.null_row: int | None = None
        self.quoted_empty_row: int | None = None

    def __iter__(self) -> Iterator[RawRows]:
        size = self._block_bytes
        while (left := self._layout.end - self.position) > 0:
            data = read_range(self._content.file, self.position, min(size, left))
            final = size >= left
            if not final:
                # A CR at the very end may be half of a CRLF.
                data = data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
            before = self.position
            parsed = self._parse_well_formed(data, final) or self._parse_any(data, final)
            if self.position > before:
                size = self._block_bytes
                if block := self._without_empty_rows(*parsed):
                    yield block
            elif size > MAX_RECORD_BYTES:
                raise refusal(self._content.name, RECORD_TOO_LONG, self._line, 1)
            else:
                size = min(size * 2, MAX_RECORD_BYTES + 1)

    def _parse_well_formed(self, data: bytes, final: bool) -> _Parsed | None:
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
        block = RawRows(dict(zip(self._keys, columns, strict=True)), pa.array(lines), texts)
        if not (quoted or self._blank(block).any()):
            return block, np.zeros(len(block), bool)
        is_short, in_quotes = self._find_fields(data, len(block))
        block.quoted = self._masks(in_quotes)
        return block, is_short

    def _find_fields(self, data: bytes, rows: int) -> tuple[Numbers, Numbers]:
        """Which rows are blank lines, and which cells are quoted. Arrow tells neither."""
        raw = np.frombuffer(data + b"\n", np.uint8)
        is_quote = raw == (ord(self._dialect.quote) if self._dialect.quote else -1)
        is_line_end = raw == ord("\n")
        if b"\r" in data:
            is_line_end[:-1] |= (raw[:-1] == ord("\r")) & ~is_line_end[1:]
        is_end = is_line_end | (raw == ord(self._dialect.separator))
        ends = np.flatnonzero(is_end & ~_is_odd_so_far(is_quote))
        opens = np.concatenate((is_quote[:1], is_quote[1:][ends[:-1]]))
        widths = np.diff(np.flatnonzero(is_line_end[ends])[:rows], prepend=-1)
        is_short = widths < len(self._keys)
        if not is_short.any():
            return is_short, opens[: widths.sum()].reshape(rows, -1)
        in_quotes = np.zeros((rows, len(self._keys)), bool)
        whole = opens[: widths.sum()][np.repeat(~is_short, widths)]
        in_quotes[~is_short] = whole.reshape(-1, len(self._keys))
        return is_short, in_quotes

    def _masks(self, in_quotes: Numbers) -> dict[str, pa.Array]:
        by_column = zip(self._keys, np.ascontiguousarray(in_quotes.T), strict=True)
        return {key: pa.array(mask) for key, mask in by_column if mask.any()}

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

    def _parse_any(self, data: bytes, final: bool) -> _Parsed:
        lines = split_lines(data)
        rows: list[list[str] | list[None]] = []
        numbers: list[int] = []
        faults: dict[int, Fault] = {}
        raw: list[str | None] = []
        is_short: list[bool] = []
        in_quotes: list[tuple[int, list[bool]]] = []
        used = 0
        for end, cells in self._records(lines, final):
            text = "".join(lines[used:end])
            fault = self._fault(text, cells)
            is_short.append(max(len(cells or ()), 1) < len(self._keys))
            if fault is None and cells is not None:
                if self._dialect.quote and self._dialect.quote in text:
                    in_quotes.append((len(rows), self._dialect.quoted(text, cells)))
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
        matrix = np.zeros((len(rows), len(self._keys)), bool)
        for row, quoted in in_quotes:
            matrix[row, : len(quoted)] = quoted[: len(self._keys)]
        block = RawRows(named, pa.array(numbers, pa.int64()), texts, faults, self._masks(matrix))
        return block, np.array(is_short, bool)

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
        if self._dialect.quote and f"\\{self._dialect.quote}" in text and self._is_broken(cells):
            return Fault(self._field_with_wrong_quote(text), _BACKSLASH)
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

    def _is_broken(self, cells: list[str] | None) -> bool:
        return cells is None or bool("".join(cells[len(self._keys) :]).strip())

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

    def _blank(self, block: RawRows) -> Numbers:
        blank = f" \t{self._dialect.separator}"
        return pc.binary_length(pc.ascii_ltrim(block.texts, blank)).to_numpy() == 0  # type: ignore[no-any-return]

    def _without_empty_rows(self, block: RawRows, is_short: Numbers) -> RawRows:
        empty = self._blank(block)
        if not empty.any():
            return block
        # A quoted separator is a value, though the row's text is then nothing but separators.
        separators = pc.count_substring(block.texts, self._dialect.separator).to_numpy()
        empty &= separators < len(self._keys)
        if not self._skip_empty:
            has_quotes = np.zeros(len(block), bool)
            for mask in block.quoted.values():
                has_quotes |= mask.to_numpy(zero_copy_only=False)
            lines = block.lines.to_numpy()
            bare, quoted = (lines[empty & ~is_short & one] for one in (~has_quotes, has_quotes))
            self.null_row = self.null_row or next(map(int, bare), None)
            self.quoted_empty_row = self.quoted_empty_row or next(map(int, quoted), None)
            empty &= is_short
        self.skipped_rows += int(empty.sum())
        return block.where(~empty)


def _is_odd_so_far(flags: Numbers) -> Numbers:
    """As `logical_xor.accumulate`, but eight flags at a time."""
    bits = np.packbits(flags)
    for shift in (1, 2, 4):
        bits ^= bits >> shift
    bits[1:] ^= np.bitwise_xor.accumulate(bits[:-1] & 1) * np.uint8(0xFF)
    return np.unpackbits(bits, count=len(flags)).view(bool)


def _before_open_quote(data: bytes, quote: bytes) -> bytes:
    """Drop last lines until the quotes pair up."""
    end = len(data)
    for _ in range(1000):
        start = data.rfind(b"\n", 0, max(data.rfind(quote, 0, end), 0)) + 1
        if data.count(quote, start, end) % 2:
            return data[:start]
        end = start
    return b""
