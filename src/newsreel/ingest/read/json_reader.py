"""Reads JSON lines and JSON documents as columns that hold each value's own JSON text."""

import itertools
from collections.abc import Iterator
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.json.inference import (
    MAX_COLUMNS,
    values_at,
    with_marked_not_finite,
    with_numbers_for_not_finite,
)
from newsreel.formats.json.repeats import may_repeat_keys, repeated_key
from newsreel.ingest.read import json_scanner
from newsreel.ingest.read.blocks import BLOCK_CELLS, Fault, RawRows, repeat_reason
from newsreel.ingest.read.content import PIECE_BYTES, Content, pieces
from newsreel.ingest.read.encoding import UNDECODABLE_REASON, place_of, undecodable_at
from newsreel.ingest.read.json_document import choose_array
from newsreel.ingest.read.limits import MAX_RECORD_BYTES, RECORD_TOO_LONG
from newsreel.ingest.report import FileReport, refusal
from newsreel.ingest.types.spellings import only

# The column for records that are not objects, in an array of plain values.
VALUE = "value"
_SPACE = b" \t\r\n"
_Rows: TypeAlias = list[dict[str, msgspec.Raw]]
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_decode_object, _decode_objects = _OBJECT.decode, _OBJECT.decode_lines
_decode_any = msgspec.json.Decoder(msgspec.Raw).decode


class JsonReader:
    def __init__(
        self, content: Content, piece_bytes: int = PIECE_BYTES, last_counts: bool = False
    ) -> None:
        """With `last_counts`, a record that has a key twice is not a bad one."""
        self._last_counts = last_counts
        self._content = content
        self._piece_bytes = piece_bytes
        self._keys: set[str] = set()
        self._of_objects: bool | None = None
        self.position = 0

    def lines(self) -> Iterator[RawRows]:
        line, pending = 1, b""
        for piece in itertools.chain(pieces(self._content.file, size=self._piece_bytes), [b""]):
            self.position += len(piece)
            lines = (pending + piece).splitlines(keepends=True)
            # The last may be cut short, even between a CR and its LF.
            pending = lines.pop() if piece else b""
            if decoded := self._decode_clean_lines(lines, line):
                yield from self._blocks(*decoded)
            else:
                placed = [(line + i, 1, text) for i, text in enumerate(lines) if text.strip(_SPACE)]
                yield from self._blocks(*self._decode_each(placed))
            line += len(lines)
            if len(pending) > MAX_RECORD_BYTES:
                raise refusal(self._content.name, RECORD_TOO_LONG, line, 1)

    def document(self, rows_at: str | None, report: FileReport) -> Iterator[RawRows]:
        outline = json_scanner.outline(self._content, self._piece_bytes)
        array = choose_array(self._content, outline, rows_at, report)
        if array and outline.repeated is not None and not self._last_counts:
            raise refusal(self._content.name, repeat_reason(outline.repeated))
        line, column = place_of(self._content.file, array.begin + 1 if array else 0)
        for offset, texts in json_scanner.elements(self._content, array, self._piece_bytes):
            placed = []
            for text in texts:
                placed.append((line, column, text))
                line, column = _after(line, column, text)
                column += 1 if array else 0
            self.position = offset
            yield from self._blocks(*self._decode_each(placed))

    def _decode_clean_lines(self, lines: list[bytes], first: int) -> tuple[_Rows, RawRows] | None:
        """All at once, if each line is one object of modest depth."""
        try:
            texts = pc.ascii_trim(pa.array(lines, pa.binary()).cast(pa.string()), _SPACE.decode())
            # No JSON value has } and { around a line break, so these end where their lines do.
            if pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}")).false_count:
                return None
            if max(map(len, lines)) > MAX_RECORD_BYTES or self._of_objects is False:
                return None
            if any(map(json_scanner.is_too_deep, lines)):
                return None
            rows = _decode_objects(b"".join(lines))
        except (ValueError, msgspec.DecodeError):
            return None
        if len(rows) != len(lines):
            return None
        if not self._last_counts and _may_repeat_keys(lines, rows):
            return None
        self._of_objects = True
        return rows, RawRows({}, pa.array(np.arange(first, first + len(lines))), texts)

    def _decode_each(self, records: list[tuple[int, int, bytes]]) -> tuple[_Rows, RawRows]:
        """Each record comes with the line and column at which its text begins."""
        rows: _Rows = []
        lines, texts = [], []
        faults: dict[int, Fault] = {}
        for line, column, padded in records:
            text = padded.strip(_SPACE)
            indent = padded[: padded.find(text[:1])]
            row = self._decode(text)
            if isinstance(row, dict):
                lines.append(line + indent.count(b"\n") if indent else line)
            else:
                line, column = _after(line, column, indent + text[: row[0]])
                faults[len(rows)] = Fault(column, row[1])
                lines.append(line)
                row, text = {}, text.decode(errors="backslashreplace").encode()
            rows.append(row)
            texts.append(text)
        return rows, RawRows({}, pa.array(lines, pa.int64()), pa.array(texts, pa.string()), faults)

    def _blocks(self, rows: _Rows, whole: RawRows) -> Iterator[RawRows]:
        """`whole` with its columns filled in from `rows`, in parts of bounded size."""
        keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
        self._keys.update(keys)
        if len(self._keys) > MAX_COLUMNS:
            reason = (
                f"the records have more than the limit of {MAX_COLUMNS:,} different keys. "
                "Move the keys that vary into a nested object."
            )
            raise refusal(self._content.name, reason, whole.lines[-1].as_py(), 1)
        step = BLOCK_CELLS // max(len(keys), 1)
        for begin in range(0, len(rows), step):
            block = whole.slice(begin, begin + step)
            block.columns = {key: _column(rows[begin : begin + step], key) for key in keys}
            yield block

    def _decode(self, text: bytes) -> dict[str, msgspec.Raw] | tuple[int, str]:
        """A record's values by key; or where its fault lies, and why."""
        if not text.isascii():
            decoded = text.decode(errors="surrogateescape")
            if (at := undecodable_at(decoded)) is not None:
                return len(decoded[:at].encode()), UNDECODABLE_REASON
        if len(text) > MAX_RECORD_BYTES:
            return 0, RECORD_TOO_LONG
        if json_scanner.is_too_deep(text):
            return 0, json_scanner.TOO_DEEP
        try:
            row = _split(text)
        except msgspec.DecodeError:
            try:
                _decode_any(with_numbers_for_not_finite(text))
                row = _split(with_marked_not_finite(text))
            except msgspec.DecodeError as error:
                return json_scanner.explain(error, text)
        if not self._last_counts and (key := repeated_key(text)) is not None:
            return 0, repeat_reason(key)
        is_object = text.startswith(b"{")
        if self._of_objects is None:
            self._of_objects = is_object
        if self._of_objects and not is_object:
            return 0, "this record is not an object, as the first is."
        return row


def _may_repeat_keys(lines: list[bytes], rows: _Rows) -> bool:
    text = b"[%s]" % b",".join(lines)
    # Flat records need no second decoding: each of their keys ends in a quote and a colon.
    if text.count(b'":') == sum(map(len, rows)) and b" :" not in text and b"\t:" not in text:
        return False
    return may_repeat_keys(text)


def _split(text: bytes) -> dict[str, msgspec.Raw]:
    if b"\n" in text or b"\r" in text:
        _decode_any(text)
        text = msgspec.json.format(text, indent=-1)
    return _decode_object(text) if text.startswith(b"{") else {VALUE: _decode_any(text)}


def _after(line: int, column: int, text: bytes) -> tuple[int, int]:
    _, newline, last = text.rpartition(b"\n")
    width = len(last if last.isascii() else last.decode(errors="replace"))
    return (line + text.count(b"\n"), width + 1) if newline else (line, column + width)


def _column(objects: _Rows, key: str) -> pa.Array:
    """The values' JSON texts, which hold no line break, with null for JSON's null."""
    split = pc.split_pattern(pa.array([b"\n".join(values_at(objects, key))], pa.binary()), "\n")
    texts = split.values.view(pa.string())
    return only(texts, pc.not_equal(texts, "null"))
