"""Reads a whole file before anything is appended, for its rows, types and digests."""

import re
from collections.abc import Callable, Iterable
from typing import IO

from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.blocks import Fault, RawRows, Spill
from newsreel.ingest.read.content import Content, read_range
from newsreel.ingest.read.csv_table import CsvTable
from newsreel.ingest.read.digests import RowDigests
from newsreel.ingest.read.encoding import as_utf8
from newsreel.ingest.read.json_reader import JsonReader
from newsreel.ingest.read.last_line import ends_mid_line, unfinished_bytes
from newsreel.ingest.read.limits import MAX_RECORD_BYTES
from newsreel.ingest.read.sources import FORMAT_OF_SUFFIX
from newsreel.ingest.read.typed_readers import TypedReader
from newsreel.ingest.report import FileReport, Guess, Progress, RefusedFileError, refusal
from newsreel.ingest.types.folders import folder_columns
from newsreel.ingest.types.profiles import JsonColumn, Profile, TypedColumn
from newsreel.ingest.types.text_profile import settle_styles
from newsreel.model.schema import DataType

_BINARY_FORMATS = {b"PAR1": "parquet", b"Obj\x01": "avro"}
_CSV_HEADER = rb"[^\W\d][\w ]*([,;\t|][\w .-]+)+[\r\n]"
_NOT_TABLES = {
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV",
    rb"%PDF-": "a PDF. Export the data as CSV or JSON",
    rb"SQLite format 3\0": "a SQLite database. Export a table as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it first",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "HTML or XML, perhaps from a failed download",
}


class ScannedFile:
    """One file, read to its end. `byte_digests` has at least that of its whole `size`."""

    def __init__(
        self,
        content: Content,
        byte_digests: dict[int, str],
        scratch: IO[bytes],
        options: IngestOptions,
        report: FileReport,
        progress: Progress,
    ) -> None:
        self.report = report
        self.origin = content.origin
        self.inode = content.inode
        self.modified_ns = content.modified_ns
        self.size = content.size
        self.byte_digests = byte_digests
        self.spill = Spill(scratch)
        self.ends_mid_line = self.has_line_waiting = self.has_range_index = False
        self._options = options
        self._progress = progress
        self._profiles: dict[str, Profile] = {}
        self._header: list[str] = []
        self._label_keys: list[str] = []
        self._read(content)
        if options.folder_columns:
            self._profiles |= folder_columns(
                content, self.profiles, self._label_keys, self.spill, options, report
            )
        self.row_digests = RowDigests(self._header, self.spill)

    @property
    def profiles(self) -> list[Profile]:
        return list(self._profiles.values())

    def refusal_of(self, block: RawRows, faults: dict[int, Fault]) -> RefusedFileError:
        row = min(faults)
        reason = f"{faults[row].reason} To go on without such records, pass --bad-records skip."
        return refusal(self.report.name, reason, block.lines[row].as_py(), faults[row].column)

    def _read(self, content: Content) -> None:
        start = read_range(content.file, 0, 512)
        given = self._options.format
        binary = _BINARY_FORMATS.get(start[:4])
        if start.startswith(b"PAR1") and start[4:5].decode("latin-1").isprintable():
            binary = None  # a CSV header such as PAR1,PAR2
        # Without its magic word, a file named like one of these is damaged only if it is not text.
        named = FORMAT_OF_SUFFIX.get(content.suffix) if b"\0" in start else None
        if (name := given or binary or named) in ("parquet", "avro"):
            self._note_format(name)
            self._read_typed(content, name)
            return
        for pattern, what in _NOT_TABLES.items():
            if given is None and re.match(pattern, start):
                raise refusal(content.name, f"this is {what}.")
        may_be_cut = content.is_being_written or self._options.last_line == "wait"
        with as_utf8(content, self._options.encoding, may_be_cut) as text:
            name = given or _text_format(text, self._options)
            self._note_format(name)
            if name != "json":
                self._settle_last_line(text, name)
            if not text.size and self.has_line_waiting:
                return
            if name == "csv":
                self._read_csv(text)
            else:
                self._read_json(text, name)

    def _settle_last_line(self, text: Content, name: str) -> None:
        """A last line with no line end may be half written, and a row cannot be taken back."""
        choice = self._options.last_line or ("wait" if text.is_being_written else "load")
        if choice == "wait" and (size := unfinished_bytes(text, name, self._options)):
            text.file.truncate(text.size - size)
            self.has_line_waiting = True
            self.report.warnings.append(
                "its last line has no line end yet, so it waits for a later run. If the line is "
                "whole, pass --last-line load."
            )
        else:
            self.ends_mid_line = ends_mid_line(text)

    def _note_format(self, name: str) -> None:
        if self._options.format is None:
            self.report.guesses.append(Guess(f"format {name}", "--format"))

    def _take(self, blocks: Iterable[RawRows], position: Callable[[], int], size: int) -> None:
        for block in blocks:
            if block.faults and not self._options.dead_letters:
                raise self.refusal_of(block, block.faults)
            for key, column in block.columns.items():
                if key not in self._profiles:
                    self._profiles[key] = JsonColumn(key, self._options)
                self._profiles[key].add(column, block.lines)
            self.spill.add(block)
            self._progress(f"Reading {self.report.name}", position(), size)

    def _read_typed(self, content: Content, name: str) -> None:
        reader = TypedReader(content, name, self._options, self.report)
        self._header = [label for label, _ in reader.fields]
        self._label_keys = reader.label_keys
        for index, (label, kind) in enumerate(reader.fields):
            self._profiles[str(index)] = TypedColumn(str(index), label, reader.kinds[index], kind)
        if reader.index:
            # No row spells its number, so the header must tell the file from one with others.
            self._header.append(f"{reader.index.values.start}:{reader.index.values.step}")
            self.has_range_index = True
            source, kind = str(len(reader.fields)), DataType("bigint")
            self._profiles[source] = TypedColumn(source, reader.index.label, kind, kind)
        self._take(reader, lambda: reader.position, content.size)

    def _read_json(self, text: Content, name: str) -> None:
        reader = JsonReader(text, last_counts=self._options.repeated_keys == "last")
        rows_at = self._options.rows_at
        blocks = reader.lines() if name == "jsonl" else reader.document(rows_at, self.report)
        self._take(blocks, lambda: reader.position, text.size)
        settle_styles([p.text for p in self.profiles if isinstance(p, JsonColumn)], "")

    def _read_csv(self, text: Content) -> None:
        table = CsvTable(text, self._options, self.report)
        self._header = table.names
        self._profiles = {column.source: column for column in table.columns}
        self._take(table.blocks(), lambda: table.position, text.size)
        self._profiles = {column.source: column for column in table.settle()}


def _text_format(text: Content, options: IngestOptions) -> str:
    named = FORMAT_OF_SUFFIX.get(text.suffix)
    start = read_range(text.file, 0, 1 << 16).lstrip()
    if options.rows_at is not None:
        return "json"
    if re.match(rb'\[\s*[{\]]|\{\s*["}]', start) is None:
        if named in ("json", "jsonl") and re.match(_CSV_HEADER, start):
            return "csv"
        if named in ("csv", "json", "jsonl"):
            return named
        if b"\0" in start[:1024].partition(b"\n")[0]:
            raise refusal(
                text.name, "it is not CSV, JSON, Parquet or Avro. If it is, pass --format."
            )
        return "json" if re.match(rb'\[\s*[-\d"\[]', start) else "csv"
    if start.startswith(b"["):
        return "json"
    # A document's first line is the whole of it, or leaves a bracket open for the next.
    first, *rest = [line.strip() for line in re.split(rb"[\r\n]\s*", _beginning(text), maxsplit=1)]
    if named == "jsonl":
        return "json" if first == b"{" else "jsonl"
    return "jsonl" if first.endswith(b"}") and rest and rest[0].startswith(b"{") else "json"


def _beginning(text: Content) -> bytes:
    """Enough to hold the first line and the start of the second."""
    start = read_range(text.file, 0, 1 << 16).lstrip()
    return start if b"\n" in start[:-1] else read_range(text.file, 0, MAX_RECORD_BYTES).lstrip()
