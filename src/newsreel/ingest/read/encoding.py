"""Turns a text file into UTF-8: from what its byte-order mark says, or `--encoding`."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from newsreel.ingest.read.content import Content, pieces, read_range, scratch_file, write_scratch
from newsreel.ingest.report import refusal
from newsreel.model.decoding import marked_encoding

_UNDECODABLE = re.compile("[\udc80-\udcff]")
UNDECODABLE_REASON = (
    "these bytes are not text in the file's encoding. Name the right one with --encoding."
)
_NOT_UTF8 = (
    "this is not UTF-8 text. Name its encoding with --encoding, such as windows-1252, "
    "windows-1250, shift_jis or utf-16-le. If it is UTF-8 with damaged rows, pass --encoding utf-8 "
    "and --bad-records skip."
)

# Bytes that cannot be decoded become a byte that is never UTF-8, so their row can be found.
_KEEP_AS_INVALID = "newsreel-keep-as-invalid"
codecs.register_error(_KEEP_AS_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


def undecodable_at(text: str) -> int | None:
    """Where text decoded with `surrogateescape` first holds a byte that was not UTF-8."""
    match = None if text.isascii() else _UNDECODABLE.search(text)
    return match.start() if match else None


@contextlib.contextmanager
def as_utf8(content: Content, encoding: str | None, may_be_cut: bool) -> Iterator[Content]:
    """The same text in UTF-8, with no byte-order mark.

    Only where the encoding is stated are bytes that break it a fault of single rows. A file
    that `may_be_cut` may end in half a character.
    """
    encoding = marked_encoding(read_range(content.file, 0, 4)) or encoding
    if encoding is None:
        _check_utf8(content, may_be_cut)
    if encoding is None or codecs.lookup(encoding).name == "utf-8":
        yield content
        return
    with scratch_file() as copy:
        try:
            for text in codecs.iterdecode(pieces(content.file), encoding, _KEEP_AS_INVALID):
                write_scratch(copy, text.encode(errors="surrogateescape"))
        except UnicodeError as error:
            reason = f"it is not {encoding}: {error}. Check --encoding."
            raise refusal(content.name, reason) from None
        yield replace(content, file=copy)


def place_of(file: IO[bytes], offset: int) -> tuple[int, int]:
    """The line and column of a byte of a UTF-8 file, counted from 1."""
    line, column = 1, 1
    for piece in pieces(file, end=offset):
        line += piece.count(b"\n")
        _, newline, last = piece.rpartition(b"\n")
        column = (1 if newline else column) + len(last.decode(errors="ignore"))
    return line, column


def _check_utf8(content: Content, may_be_cut: bool) -> None:
    # UTF-16 with no mark may be valid UTF-8, but has a NUL in or just after its first line.
    if re.match(rb"[^\n]*\n?\0", read_range(content.file, 0, 1024)):
        raise refusal(content.name, _NOT_UTF8, 1, 1)
    decoder, end = codecs.getincrementaldecoder("utf-8")(), 0
    try:
        for piece in pieces(content.file):
            end += len(piece)
            decoder.decode(piece, final=end == content.size and not may_be_cut)
    except UnicodeDecodeError as error:
        place = place_of(content.file, end - len(error.object) + error.start)
        raise refusal(content.name, _NOT_UTF8, *place) from None
