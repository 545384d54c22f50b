"""Finds the record at the end of a file that its writer may not have finished."""

import re

import msgspec

from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, pieces, read_range
from newsreel.ingest.read.limits import MAX_RECORD_BYTES


def ends_mid_line(text: Content) -> bool:
    return read_range(text.file, max(text.size - 1, 0), 1) not in b"\r\n"


def unfinished_bytes(text: Content, name: str, options: IngestOptions) -> int:
    """Those after the last line end, or of a CSV row that stops inside a quoted value."""
    tail = read_range(text.file, max(text.size - MAX_RECORD_BYTES, 0), MAX_RECORD_BYTES)
    end = _line_start(tail, len(tail))
    if name == "jsonl":
        return 0 if _is_whole_object(tail[end:]) else len(tail) - end
    if quote := options.quote.encode():
        quotes = sum(piece.count(quote) for piece in pieces(text.file)) - tail.count(quote, end)
        if quotes % 2:
            end = _open_row_start(tail[:end], quote, options.separator or ",;\t|")
    return len(tail) - end


def _line_start(data: bytes, at: int) -> int:
    newline = data.rfind(b"\n", 0, at)
    return max(newline, data.rfind(b"\r", newline + 1, at)) + 1


def _open_row_start(lines: bytes, quote: bytes, separators: str) -> int:
    """Their end, if the odd quote opens no value, as in 5" nails."""
    opening = lines.replace(quote * 2, b"__").rfind(quote)
    while opening > 0 and lines[opening - 1 : opening] == quote:
        opening -= 1
    if opening < 0 or not re.fullmatch(
        rb"[\r\n%s]?" % re.escape(separators.encode()), lines[max(opening - 1, 0) : opening]
    ):
        return len(lines)
    start = _line_start(lines, opening)
    quotes = lines.count(quote, start, opening)
    while start and quotes % 2:
        end, start = start, _line_start(lines, start - 1)
        quotes += lines.count(quote, start, end)
    return start


def _is_whole_object(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True
