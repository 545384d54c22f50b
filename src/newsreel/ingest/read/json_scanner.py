"""Finds the records of a JSON document of any size, a piece at a time.

It looks only at brackets, commas and quotes. Whether each record is JSON is for msgspec to say.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from newsreel.formats.json.inference import with_numbers_for_not_finite
from newsreel.formats.json.repeats import repeated_key
from newsreel.ingest.read.content import PIECE_BYTES, Content, pieces, read_range
from newsreel.ingest.read.encoding import place_of
from newsreel.ingest.read.limits import MAX_NESTING, MAX_RECORD_BYTES, RECORD_TOO_LONG
from newsreel.ingest.report import RefusedFileError, refusal

TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels. Flatten them."
_OPENS = np.zeros(256, np.int8)
_OPENS[list(b"[{")], _OPENS[list(b"]}")] = 1, -1
_IS_MARK = np.zeros(256, bool)
_IS_MARK[list(b'[]{},"')] = True


class Marks(NamedTuple):
    """The brackets and commas outside strings, and how deeply the text after each is nested."""

    offsets: np.ndarray
    bytes: np.ndarray
    depths: np.ndarray


class ByteRange(NamedTuple):
    begin: int
    end: int


class Scanner:
    def __init__(self, offset: int = 0) -> None:
        self.offset = offset
        self.depth = 0
        self._in_string = False
        self._after_backslash = False

    def feed(self, piece: bytes) -> Marks:
        text = b"_" + piece[1:] if self._after_backslash else piece
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._after_backslash = text.endswith(b"\\")
        data = np.frombuffer(text, np.uint8)
        at = np.flatnonzero(_IS_MARK[data])
        is_quote = data[at] == ord('"')
        inside = (np.cumsum(is_quote) + self._in_string) % 2 == 1
        at = at[~inside & ~is_quote]
        depths = np.cumsum(_OPENS[data[at]], dtype=np.int64) + self.depth
        marks = Marks(at + self.offset, data[at], depths)
        self.offset += len(piece)
        self.depth = int(depths[-1]) if len(depths) else self.depth
        self._in_string = bool(inside[-1]) if len(inside) else self._in_string
        return marks


def refusal_at(content: Content, offset: int, reason: str) -> RefusedFileError:
    return refusal(content.name, reason, *place_of(content.file, offset))


def is_too_deep(record: bytes) -> bool:
    if len(record) <= MAX_NESTING or record.count(b"[") + record.count(b"{") <= MAX_NESTING:
        return False
    return bool(Scanner().feed(record).depths.max(initial=0) > MAX_NESTING)


_HALF_A_PAIR = re.compile(rb"(?i)\\ud[89ab][0-9a-f]{2}[^\\]")


def explain(error: Exception, text: bytes) -> tuple[int, str]:
    """Where in `text` msgspec's error lies, and what to tell the user."""
    if isinstance(error, UnicodeDecodeError):
        return 0, "these bytes are not UTF-8 text. Name the encoding with --encoding."
    message, _, place = str(error).partition(" (byte ")
    cause = message.removeprefix("JSON is malformed: ").replace("Input data was", "it is")
    offset = int(place.rstrip(")")) if place else len(text.rstrip())
    rest = text[offset:]
    if rest.startswith((b"//", b"/*", b"#")):
        cause = "JSON has no comments"
    elif rest.startswith(b"```"):
        cause = "remove the code fence"
    elif "surrogate" in cause or ("truncated" in cause and _HALF_A_PAIR.search(text)):
        cause = "it has half of a surrogate pair, as where text was cut inside an emoji"
    return offset, f"this is not valid JSON: {cause}."


class Outline(NamedTuple):
    """A document in which the integer N stands for `arrays[N]`, and numbers are their text.

    `value` is None for several documents. `repeated` is a key that one of its objects has twice.
    """

    value: object
    arrays: list[ByteRange]
    repeated: str | None = None


def outline(content: Content, piece_bytes: int = PIECE_BYTES) -> Outline:
    """Check the brackets of the whole file, and decode all that lies outside its arrays."""
    arrays = _outermost_arrays(content, piece_bytes)
    if arrays is None:
        return Outline(None, [])
    origins = []
    ends = [0, *(array.end for array in arrays)]
    begins = [*(array.begin for array in arrays), content.size]
    if sum(begins) - sum(ends) > MAX_RECORD_BYTES:
        raise refusal(content.name, RECORD_TOO_LONG, 1, 1)
    parts, length = [], 0
    for index, (begin, end) in enumerate(zip(ends, begins, strict=True)):
        origins.append((length, begin))
        stand_in = b"[%d]" % index if index < len(arrays) else b""
        parts.append(read_range(content.file, begin, end - begin) + stand_in)
        length += len(parts[-1])
    text = b"".join(parts)
    try:
        msgspec.json.decode(with_numbers_for_not_finite(text), type=msgspec.Raw)
        value = json.loads(text.decode(), parse_int=str, parse_float=str, parse_constant=str)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        at, reason = explain(error, text)
        start, origin = max(pair for pair in origins if pair[0] <= at)
        raise refusal_at(content, origin + at - start, reason) from None
    return Outline(_with_indexes(value), arrays, repeated_key(text))


def _with_indexes(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_indexes(child) for key, child in value.items()}
    return int(value[0]) if isinstance(value, list) else value


def _outermost_arrays(content: Content, piece_bytes: int) -> list[ByteRange] | None:
    """None if the file is a sequence of objects."""
    scanner = Scanner()
    edges: list[int] = []
    open_arrays = objects = 0
    for piece in pieces(content.file, size=piece_bytes):
        marks = scanner.feed(piece)
        # The records are checked one by one later; this only keeps decoders off the stack's end.
        if len(deep := marks.offsets[marks.depths > 2 * MAX_NESTING]):
            raise refusal_at(content, int(deep[0]), TOO_DEEP)
        objects += int(np.sum((marks.bytes == ord("{")) & (marks.depths == 1)))
        if objects > 1:
            return None
        steps = (marks.bytes == ord("[")).astype(np.int64) - (marks.bytes == ord("]"))
        levels = np.cumsum(steps) + open_arrays
        is_edge = ((steps == 1) & (levels == 1)) | ((steps == -1) & (levels == 0))
        edges += (marks.offsets + (steps == -1))[is_edge].tolist()
        open_arrays = int(levels[-1]) if len(levels) else open_arrays
        if len(edges) > MAX_RECORD_BYTES // 16:
            raise refusal(content.name, RECORD_TOO_LONG, 1, 1)
    if len(edges) % 2:
        raise _unclosed(content, edges[-1])
    return [ByteRange(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


def _unclosed(content: Content, begin: int) -> RefusedFileError:
    """The cause is often a quote or bracket that is missing further in."""
    text = read_range(content.file, begin, 4 * MAX_RECORD_BYTES)
    try:
        msgspec.json.decode(with_numbers_for_not_finite(text), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        if "(byte " in str(error):
            at, reason = explain(error, text)
            return refusal_at(content, begin + at, reason)
    return refusal_at(content, begin, "this array is never closed. The file may be cut short.")


def elements(
    content: Content, array: ByteRange | None, piece_bytes: int = PIECE_BYTES
) -> Iterator[tuple[int, list[bytes]]]:
    """The elements of an array, or with None the file's objects; each list with its offset.

    Each element of an array is followed by one byte, its comma, which is left out.
    """
    begin, end = (array.begin + 1, array.end - 1) if array else (0, content.size)
    scanner = Scanner(begin)
    pending = b""
    start = begin
    for piece in pieces(content.file, begin, end, piece_bytes):
        marks = scanner.feed(piece)
        cuts = marks.offsets[(marks.depths == 0) & (marks.bytes == ord("," if array else "}"))]
        pending += piece
        ends = (cuts + 1 - start).tolist()
        if ends:
            trim = 1 if array else 0
            yield start, [pending[a : b - trim] for a, b in zip([0, *ends], ends, strict=False)]
            pending, start = pending[ends[-1] :], start + ends[-1]
        if len(pending) > MAX_RECORD_BYTES:
            raise refusal_at(content, start, RECORD_TOO_LONG)
    # Nothing after the last comma is forgiven: it has one reading.
    if pending.strip():
        yield start, [pending]
